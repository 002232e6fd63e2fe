"""The dead are noticed, the slow are not taken for dead, and the log survives both."""

import os
import signal
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from stepwire import BridgeError, BridgeServer
from tests.helpers.envs import Counter
from tests.helpers.faults import Client, Walk, each_client, kill
from tests.helpers.proxy import Proxy
from tests.helpers.support import LINKS, address, log_rows, until

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
KEEPALIVE = 1.0
# It steps for ever, and reports each step.
TRAINER = f"""
import os, sys, time
from stepwire import BridgeServer
from tests.helpers.faults import each_client
from tests.helpers.support import LINKS, address

listen = list(map(address, LINKS))
server = BridgeServer(len(LINKS), listen=listen, keepalive={KEEPALIVE}, episode_log=sys.argv[1])
print(*server.addresses, flush=True)
server.reset()
if sys.argv[2] == "fork" and not os.fork():
    time.sleep(100)
    os._exit(0)
while True:
    server.step([[0]] * len(LINKS))
    print("stepped", server.status()["step"], sum(each_client(server, "reconnects")), flush=True)
"""


@pytest.fixture
def run(spawn, tmp_path):
    """A trainer's process that steps for ever, and its addresses, one on each link."""

    def start(manner="plain"):
        trainer = spawn(sys.executable, "-c", TRAINER, tmp_path / "log.csv", manner)
        return trainer, trainer.stdout.readline().split()

    return start


def progress(trainer, beyond):
    """The step and the count of reconnects, from the first report after that step."""
    for line in trainer.stdout:
        if line.startswith("stepped") and int(line.split()[1]) > beyond:
            return tuple(map(int, line.split()[1:]))
    raise AssertionError("the trainer has ended")


@posix
def test_a_pause_of_three_periods_on_either_side_disconnects_nobody(run, client, tmp_path):
    trainer, addresses = run()
    clients = [
        client("tests.helpers.envs:Counter", each, "--keepalive", KEEPALIVE) for each in addresses
    ]
    progress(trainer, 3)
    for paused in ([trainer], clients):
        for process in paused:
            process.send_signal(signal.SIGSTOP)
        time.sleep(3 * KEEPALIVE)
        reached = log_rows(tmp_path / "log.csv")[-1][0]
        for process in paused:
            process.send_signal(signal.SIGCONT)
        assert progress(trainer, reached + 10)[1] == 0


def test_a_slow_env_and_a_trainer_that_learns_are_not_taken_for_dead(closing):
    timing = {"keepalive": 0.4, "reconnect_timeout": 0}
    server = closing(BridgeServer(len(LINKS), listen=list(map(address, LINKS)), **timing))
    for each in server.addresses:
        Client(Walk, each, **timing)
    server.reset()
    time.sleep(8 * timing["keepalive"])
    server.call("set", "delay", [8 * timing["keepalive"]] * len(LINKS))
    server.step(np.zeros((len(LINKS), 2)))
    assert not any(each_client(server, "reconnects"))


@pytest.mark.parametrize("link", ["ws", "tcp"])
def test_a_client_notices_silence_and_resumes_when_it_ends(link, closing, caplog):
    """For the trainer it is the kernel that notices, which tests/heavy/test_network.py shows."""
    caplog.set_level("INFO", "stepwire")
    server = closing(BridgeServer(1, listen=address(link)))
    proxy = closing(Proxy(server.addresses[0]))
    Client(Counter, proxy.address, keepalive=0.3)
    server.reset()
    proxy.silent = True
    server.send([[0]])
    until(lambda: "Reconnecting" in caplog.text)
    proxy.silent = False
    proxy.hang_up()
    assert server.recv().observations.tolist() == [[1]]


@posix
def test_a_killed_trainer_orphans_no_client_and_loses_no_row(run, closing, tmp_path):
    trainer, addresses = run()
    clients = [Client(Counter, each, reconnect_timeout=0.2) for each in addresses]
    step, _ = progress(trainer, 30)
    trainer.kill()
    for client in clients:
        assert "raise --reconnect-timeout" in str(client.outcome())
    before = log_rows(log := tmp_path / "log.csv")
    assert len(before) >= step // 3 * len(LINKS)
    with log.open("a") as file:
        file.write("99,0,")  # as if the machine had gone down in a write
    server = closing(BridgeServer(1, listen=addresses[-1], episode_log=log))
    Client(Counter, addresses[-1])
    server.reset()
    for _ in range(3):
        server.step([[0]])
    last = before[-1][0]
    assert log_rows(log) == [*before, (last + 3, 0, last // 3 + 1, 3.0, 3)]


@pytest.mark.skipif("shm" not in LINKS, reason="needs shm://")
def test_a_fork_that_outlives_the_trainer_keeps_no_client_waiting(run, caplog):
    caplog.set_level("INFO", "stepwire")
    trainer, addresses = run("fork")
    clients = [Client(Counter, each, keepalive=0.3, reconnect_timeout=0) for each in addresses]
    progress(trainer, 0)
    (fork,) = psutil.Process(trainer.pid).children()
    try:
        trainer.kill()
        until(lambda: all(f"The link to {each} is down" in caplog.text for each in addresses))
    finally:
        kill(fork.pid)
    assert all(isinstance(client.outcome(), BridgeError) for client in clients)


@posix
def test_a_full_disk_ends_the_run_with_the_rows_that_did_not_fit(run, tmp_path):
    trainer, addresses = run()
    psutil.Process(trainer.pid).rlimit(psutil.RLIMIT_FSIZE, (200, 200))
    clients = [Client(partial(Counter, length=1), each) for each in addresses]
    output = trainer.communicate(timeout=60)[0]
    assert "BridgeError: Cannot write to the episode log" in output
    assert [client.outcome() for client in clients] == [None] * len(LINKS)
    rows = log_rows(tmp_path / "log.csv")
    step, slot = divmod(len(rows), len(LINKS))
    assert f"{step + 1},{slot},{step + 1},1.000000,1" in output


def test_joins_and_leaves_leave_nothing_behind(link, spawn):
    """In a process of its own, where no other test's threads and sockets come and go."""
    code = f"from tests.helpers.faults import joins_and_leaves as run; run('{link}', 5, 20)"
    process = spawn(sys.executable, "-c", code)
    output = process.communicate(timeout=100)[0]
    assert process.returncode == 0, output
