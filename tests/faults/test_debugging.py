"""No deadline passes while a client stands at a debugger's prompt, and that time never counts."""

import contextlib
import threading
import time

import numpy as np
import pytest

from stepwire import BridgeServer, BridgeTimeout, ClientLost
from stepwire.gym import BridgeVectorEnv
from stepwire.server._joining import prompt
from tests.helpers.envs import Counter
from tests.helpers.raw import RawClient
from tests.helpers.support import address, until
from tests.helpers.threads import Threads

STILL = np.zeros((1, 1), np.float32)
DEADLINE = 0.6


class Debugged(Threads):
    """Its fleet says that it is being debugged during `at_prompt`."""

    def __init__(self, in_factory=False):
        self.prompting = threading.Event()
        self.in_factory = in_factory
        super().__init__(self.make)

    def start(self, plan):
        fleet = super().start(plan)
        fleet.is_being_debugged = self.prompting.is_set
        return fleet

    @contextlib.contextmanager
    def at_prompt(self):
        self.prompting.set()
        yield
        self.prompting.clear()

    def outlast_the_deadline(self):
        with self.at_prompt():
            time.sleep(DEADLINE * 1.5)
        time.sleep(DEADLINE / 6)  # in which the server looks at its deadlines

    def make(self):
        if self.in_factory:
            self.outlast_the_deadline()
        env = Counter()
        step = env.step
        env.step = lambda action: (self.in_step(), step(action))[1]
        return env

    in_step = outlast_the_deadline


@pytest.mark.parametrize("deadline", ["timeout", "step_timeout", "step_wait"])
def test_a_step_outlasts_its_deadline_at_a_prompt_and_only_there(closing, deadline):
    launcher, options = Debugged(), {} if deadline == "step_wait" else {deadline: DEADLINE}
    with launcher.at_prompt():  # a busy machine may take that long to join
        envs = closing(BridgeVectorEnv(1, launcher=launcher, **options))
        envs.reset()

    def step():
        envs.step_async(STILL)
        return envs.step_wait(None if options else DEADLINE)

    assert step()[0].tolist() == [[1]]
    launcher.in_step = lambda: time.sleep(DEADLINE * 2)
    with pytest.raises((BridgeTimeout, ClientLost), match=f"{DEADLINE} s"):
        step()


def test_joining_waits_quietly_for_a_factory_at_a_prompt(closing, capsys, monkeypatch):
    monkeypatch.setattr(prompt, "_LAUNCHER_PATIENCE", DEADLINE)
    closing(BridgeServer(1, launcher=Debugged(in_factory=True), timeout=DEADLINE)).wait()
    assert capsys.readouterr().err == ""


def test_a_link_that_is_down_is_waited_for_during_a_prompt(closing):
    launcher = Debugged()
    launcher._jobs = lambda *_: []
    launcher.makes_token = False
    options = {"listen": address("ws"), "reconnect_timeout": DEADLINE}
    server = closing(BridgeServer(1, launcher=launcher, **options))
    client = RawClient(server.addresses[0], features=["same_step", "resume"])
    server.wait()
    server._run.start()
    (seat,) = server._run.core.seats
    with launcher.at_prompt():
        client.close()
        until(lambda: seat.presence.name == "AWAY")
        launcher.outlast_the_deadline()
    assert seat.presence.name == "AWAY"
    until(lambda: seat.presence.name == "LOST")
