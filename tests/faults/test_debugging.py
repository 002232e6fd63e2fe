"""No deadline passes while a client stands at a debugger's prompt, and that time never counts.

The clock is moved on by the tests, so that a slow machine uses up none of a deadline.
"""

import contextlib
import sys
import threading
import time

import numpy as np
import pytest

from stepwire import BridgeServer, BridgeTimeout, ClientLost
from stepwire.gym import BridgeVectorEnv
from tests.helpers.envs import Counter
from tests.helpers.raw import RawClient
from tests.helpers.support import address, until
from tests.helpers.threads import Threads

STILL = np.zeros((1, 1), np.float32)
DEADLINE = 60


class Clock:
    def __init__(self):
        self._real, self._ahead = time.monotonic, 0

    def __call__(self):
        return self._real() + self._ahead

    def pass_the_deadline(self):
        self._ahead += DEADLINE * 1.5


@pytest.fixture
def clock(monkeypatch):
    """In place of `time.monotonic`, under every name that stepwire has for it."""
    clock, real = Clock(), time.monotonic
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("stepwire.")]
    for module in time, *ours:
        for name in [name for name, value in vars(module).items() if value is real]:
            monkeypatch.setattr(module, name, clock)
    return clock


class Debugged(Threads):
    """Its fleet says that it is being debugged during `at_prompt`."""

    def __init__(self, clock, in_factory=False):
        self.clock, self.in_factory = clock, in_factory
        self._prompting, self._looks = False, 0
        super().__init__(self.make)

    def start(self, plan):
        fleet = super().start(plan)
        fleet.is_being_debugged = self._look
        return fleet

    def _look(self):
        self._looks += 1
        return self._prompting

    def _let_the_server_look(self):
        """It asks up to three times in one round, and checks its deadlines in between."""
        enough = self._looks + 6
        until(lambda: self._looks > enough)

    @contextlib.contextmanager
    def at_prompt(self):
        self._prompting = True
        self._let_the_server_look()
        yield
        self._prompting = False
        self._let_the_server_look()

    def pass_the_deadline(self):
        self.clock.pass_the_deadline()
        self._let_the_server_look()

    def outlast_the_deadline(self):
        with self.at_prompt():
            self.pass_the_deadline()

    def make(self):
        if self.in_factory:
            self.outlast_the_deadline()
        env = Counter()
        step = env.step
        env.step = lambda action: (self.in_step(), step(action))[1]
        return env

    in_step = outlast_the_deadline


@pytest.mark.parametrize("deadline", ["timeout", "step_timeout", "step_wait"])
def test_a_step_outlasts_its_deadline_at_a_prompt_and_only_there(clock, closing, deadline):
    launcher, options = Debugged(clock), {} if deadline == "step_wait" else {deadline: DEADLINE}
    envs = closing(BridgeVectorEnv(1, launcher=launcher, **{"timeout": None, **options}))
    envs.reset()
    raised = threading.Event()

    def step():
        envs.step_async(STILL)
        return envs.step_wait(None if options else DEADLINE)

    def hang():
        while not raised.wait(0.05) and not envs.server._run.core.ending:
            clock.pass_the_deadline()

    assert step()[0].tolist() == [[1]]
    launcher.in_step = hang
    try:
        with pytest.raises((BridgeTimeout, ClientLost), match=f"{DEADLINE} s"):
            step()
    finally:
        raised.set()


def test_joining_waits_quietly_for_a_factory_at_a_prompt(clock, closing, capsys, caplog):
    closing(BridgeServer(1, launcher=Debugged(clock, in_factory=True), timeout=DEADLINE)).wait()
    assert capsys.readouterr().err == caplog.text == ""


def test_a_link_that_is_down_is_waited_for_during_a_prompt(clock, closing):
    launcher = Debugged(clock)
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
        launcher.pass_the_deadline()
    assert seat.presence.name == "AWAY"
    launcher.pass_the_deadline()
    until(lambda: seat.presence.name == "LOST")
