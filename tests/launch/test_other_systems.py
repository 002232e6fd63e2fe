"""How clients end, and leave nothing, on Windows and macOS. Other tests show that for Linux."""

import os
import subprocess
import sys

import pytest

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire._processes import lookup
from stepwire.launch import Command, Local
from tests.helpers.launching import Holder, gone
from tests.helpers.support import ROOT, STEPWIRE, address, client_environment, until

pytestmark = pytest.mark.skipif(sys.platform == "linux", reason="it is for other systems")


class Simulated(Holder):
    def start_helper(self):
        self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        return self.helper.pid


def command():
    return Command([*STEPWIRE, "client", f"{__name__}:Simulated"], environ={"PYTHONPATH": ROOT})


def processes(server):
    return [*server.call("get", "pid"), *server.call("call", "start_helper")]


@pytest.mark.parametrize("launcher", [lambda: Local(Simulated), command], ids=["Local", "Command"])
def test_what_a_client_started_ends_when_it_is_killed_or_the_run_ends(launcher):
    with BridgeServer(1, launcher=launcher(), on_client_lost="truncate") as server:
        server.reset()
        first = processes(server)
        os.kill(first[0], 9)
        until(lambda: gone(first))
        assert server.step([[0.0]]).truncated.tolist() == [True]
        second = processes(server)
    until(lambda: gone(second))


def test_a_program_s_status_and_last_words_are_reported():
    program = "print('x' * 10**6, 'no licence'); raise SystemExit(7)"
    with pytest.raises(BridgeError, match=r"(?s)status 7.*no licence"):
        BridgeServer(1, launcher=Command([sys.executable, "-c", program])).wait()


TRAINER = f"""
import os, signal, sys, time
from {__name__} import *

with BridgeServer(1, launcher=eval(sys.argv[1])) as server:
    print(*processes(server), flush=True)
    if sys.argv[2] == "kill":
        os.kill(os.getpid(), 9)
    try:
        os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
        time.sleep(60)
    except KeyboardInterrupt:
        print(*server.call("get", "pid"))
"""


def train(launcher, ending):
    """The lines that the trainer prints. It has a terminal's group or a console of its own."""
    done = subprocess.run(
        [sys.executable, "-c", TRAINER, launcher, ending],
        env=client_environment(),
        stdout=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    return [list(map(int, line.split())) for line in done.stdout.splitlines()]


def test_local_s_client_closes_its_env_and_ends_when_the_trainer_is_killed(tmp_path):
    (started,) = train(f"Local(Simulated, env_kwargs={{'folder': {str(tmp_path)!r}}})", "kill")
    until(lambda: gone(started))
    assert (tmp_path / f"closed {started[0]}").exists()


def test_a_program_ends_when_the_trainer_is_killed():
    (started,) = train("command()", "kill")
    until(lambda: gone(started))


def test_ctrl_c_reaches_only_the_trainer():
    started, still_there = train("Local(Simulated)", "interrupt")
    assert still_there == started[:1]
    until(lambda: gone(started))


def test_a_client_that_was_started_by_hand_is_missed_without_a_wait(client, link):
    with BridgeServer(1, listen=address(link), reconnect_timeout=3600) as server:
        process = client(f"{__name__}:Simulated", server.addresses[0])
        server.reset()
        (pid,) = server.call("get", "pid")
        assert not lookup.has_ended(lookup.machine(), pid)
        process.kill()
        with pytest.raises(ClientLost, match="its process has ended"):
            server.step([[0.0]])
