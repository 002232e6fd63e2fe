"""The commands, as a user runs them."""

import json
import os
import pty
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from stepwire import BridgeServer
from stepwire._cli import main
from stepwire._cli.status import table
from stepwire.launch import Local
from tests.helpers.envs import Counter
from tests.helpers.support import STEPWIRE, address, log_rows, reserved_address, until
from tests.helpers.threads import Threads


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("client Pendulam-v1", "Did you mean: `Pendulum`"),
        ("client nowhere:make", "No module named 'nowhere'"),
        ("client os:getcwd", "not a Gymnasium env"),
        ("client Pendulum-v1 --env-kwargs {g:1}", "not JSON"),
        ("client Pendulum-v1 --env-kwargs [1]", "JSON object"),
        ('client Pendulum-v1 --env-kwargs {"gravity":1}', "gravity"),
        ("client Pendulum-v1 --num-envs 0", "at least 1"),
        ("client Pendulum-v1 --connect trainer:8800", "use ws://HOST:PORT"),
        ("client Pendulum-v1 --tls-ca x.pem", "is for wss://"),
        ("client Pendulum-v1 --num 2", "unrecognized"),
        ("client Pendulum-v1 --connect NOBODY --connect-timeout 0", "No stepwire server answered"),
        ("status NOBODY", "No stepwire server answers"),
        ("demo --steps many", "whole number"),
        ("plot missing.csv", "missing.csv"),
        ("train", "invalid choice"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(spawn, closing, words, complaint):
    process = spawn(*STEPWIRE, *words.replace("NOBODY", reserved_address(closing)).split())
    output = process.stdout.read()
    assert process.wait() in (1, 2)
    assert complaint in output
    assert "Traceback" not in output


def test_a_factory_in_the_working_folder_gets_its_kwargs_and_needs_no_torch(
    closing, spawn, tmp_path
):
    (tmp_path / "mine.py").write_text(
        "import sys\n"
        "from tests.helpers.envs import Counter\n"
        "class Mine(Counter):\n"
        "    def loaded(self): return sorted(sys.modules)\n"
    )
    server = closing(BridgeServer(2, listen=address("tcp")))
    command = [os.path.join(os.path.dirname(sys.executable), "stepwire"), "client", "mine:Mine"]
    flags = ["--num-envs", 2, "--env-kwargs", '{"length": 9}']
    spawn(*command, *flags, cwd=tmp_path, STEPWIRE_CONNECT=server.addresses[0])
    assert server.call("get", "length") == [9, 9]
    assert not {"torch", "stepwire.server", "websockets"} & set(server.call("call", "loaded")[0])


def test_a_module_s_own_env_id_is_found(closing, client):
    server = closing(BridgeServer(1, port=0))
    client("gymnasium.envs:CartPole-v1", server.addresses[0])
    assert server.call("get", "spec")[0].id == "CartPole-v1"


def test_the_demo_trains_and_reports_from_its_log(spawn, tmp_path):
    process = spawn(*STEPWIRE, "demo", "--steps", 100, cwd=tmp_path)
    output = process.stdout.read()
    assert process.wait() == 0, output
    returns = [row[3] for row in log_rows(tmp_path / "runs/demo-1/episodes.csv")]
    assert f"last 16 episodes: {np.mean(returns[-16:]):.0f}" in output
    assert "4096/4096" in output
    assert (tmp_path / "runs/demo-1/episodes.png").read_bytes().startswith(b"\x89PNG")


class Slow(Counter):
    def step(self, action):
        time.sleep(0.2)
        return super().step(action)


def test_status_shows_the_straggler_takes_no_slot_and_needs_the_token(
    link, closing, capsys, monkeypatch
):
    launcher = Threads([Counter, partial(Slow, reward=2.0)], 2)
    server = closing(BridgeServer(listen=address(link), launcher=launcher, token="sesame"))
    server.reset()
    for _ in range(3):
        server.step(np.zeros((2, 1)))
    assert main(["status", server.addresses[0]]) == 1
    assert "token" in capsys.readouterr().err

    monkeypatch.setenv("STEPWIRE_TOKEN", "sesame")
    assert main(["status", server.addresses[0], "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures.keys() == server.status().keys()
    assert (figures["step"], figures["filled"], figures["recent_returns"]) == (3, 2, [3, 6])
    assert figures["clients"][1]["env_ms"] >= 150

    while sum(map(server.status()["clients"][0].get, ("env_ms", "link_ms"))) > 100:
        # The machine has held up the quick client, so its mean needs more steps.
        for _ in range(3):
            server.step(np.zeros((2, 1)))
    assert main(["status", server.addresses[0]]) == 0
    *_, quick, slow = capsys.readouterr().out.splitlines()
    assert (quick.endswith("slowest"), slow.endswith("<- slowest")) == (False, True)
    assert server.step(np.zeros((2, 1))).observations.tolist() == [[1], [1]]


def test_status_keeps_a_client_s_name_from_the_terminal(closing):
    server = closing(BridgeServer(1, launcher=Threads(Counter)))
    server.wait()
    figures = server.status()
    figures["clients"][0]["name"] = "\x1b]0;owned\x07\n"
    assert all(line.isprintable() for line in table(figures).split("\n"))


def test_status_in_a_terminal_is_live_until_the_run_ends(closing):
    server = closing(BridgeServer(1, launcher=Local(Counter)))
    server.reset()
    ours, theirs = pty.openpty()
    command = [*STEPWIRE, "status", server.addresses[0], "--interval", "0.1"]
    with subprocess.Popen(command, stdout=theirs) as process, open(ours, "rb", 0) as screen:
        shown = bytearray()

        def shows(pattern):
            shown.extend(screen.read(4096))
            return re.search(pattern, shown)

        try:
            until(lambda: shows(rb"step 0,"))
            server.step(np.zeros((1, 1)))
            until(lambda: shows(rb"step 1,"))
        finally:
            server.close()
        until(lambda: shows(rb"The run has ended"))
        process.wait()  # before the terminal closes, since the line's end may be yet to come
    os.close(theirs)
    assert process.returncode == 0


BARE = """
import os, select, signal, socket, sys
import gymnasium, zmq  # they choose their own ways by the platform

for module, names in [
    (select, "epoll poll"),
    (os, "fork killpg memfd_create sched_getaffinity"),
    (signal, "SIGKILL SIGHUP"),
    (socket, "send_fds recv_fds TCP_USER_TIMEOUT"),
]:
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = None
from stepwire._cli import main

sys.exit(main())
"""


@pytest.mark.parametrize("scheme", ["tcp", "ws"])
def test_the_client_needs_none_of_what_windows_lacks(closing, spawn, scheme):
    server = closing(BridgeServer(1, listen=address(scheme)))
    flags = "client", "tests.helpers.envs:Counter", "--connect", server.addresses[0]
    process = spawn(sys.executable, "-c", BARE, *flags)
    server.call("set", "large", [bytes(20 << 20)])  # so that sending has to wait for room
    assert server.call("get", "large") == [bytes(20 << 20)]
    server.close()
    assert process.wait() == 0
