"""`Command`, the variables that every launcher sets, and a launcher of the user's own."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest

from stepwire import BridgeError, BridgeServer, BridgeTimeout, ClientLost, run_client
from stepwire.launch import Command, Local
from stepwire.server._joining import prompt
from tests.helpers import manual
from tests.helpers.envs import Counter
from tests.helpers.faults import Client, time_the_next_hang
from tests.helpers.launching import Holder, gone
from tests.helpers.support import ROOT, address, assert_same, pids, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they run sh, and read /proc")

# Clients that share no code with stepwire, start quickly, have two envs, and name no first slot.
PATHS = f"PYTHONPATH={shlex.quote(f'{ROOT}:{Path(msgpack.__file__).parents[1]}')}"
PYTHON = f"env {PATHS} {shlex.quote(sys.executable)} -Sc"
FEATURES = "same_step seed mask reset_mask call any_dtype digest replay"
SIM = f"{PYTHON} 'import tests.helpers.faulty_client' '' {FEATURES}"
PLUGRL = f"{PYTHON} 'import tests.helpers.faulty_plugrl_client' '' {{num_envs}}"


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def shell(script, clients=1, **options):
    return Command(["sh", "-c", script], clients, **options)


def numbers(name, count):
    """Those that a script writes to a file, a line each, once there are that many."""
    until(lambda: Path(name).exists() and Path(name).read_text().count("\n") >= count)
    return [int(line) for line in Path(name).read_text().split()]


def failure(launcher, num_envs=1, kind=BridgeError, **options):
    with pytest.raises(kind) as caught, BridgeServer(num_envs, launcher=launcher, **options) as run:
        run.reset()
    return str(caught.value)


def test_arguments_and_variables_are_filled_in_and_meet_no_shell():
    program = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]), "
        "file=open('told {index}', 'w'), flush=True); os.system('echo 0 >> done; sleep 600')"
    )
    words = '{"a": {"b": {index}}}', "{{index}} ${index} {x} {} {", "$(touch ran); *", "{address}"
    command = [Path(sys.executable), "-Sc", program, *words, "{first_slot}+{num_envs}", 7]
    with BridgeServer(5, launcher=Command(command, 2, environ={"GPU": "gpu{index}"})) as server:
        numbers("done", 2)
        (where,) = server.addresses
        for child in psutil.Process().children():  # to spare the wait for them
            child.send_signal(signal.SIGALRM)
    (_, first), (arguments, second) = (json.loads(Path(f"told {n}").read_text()) for n in (0, 1))
    assert arguments == [
        '{"a": {"b": 1}}',
        "{index} ${index} {x} {} {",
        words[2],
        where,
        "3+2",
        "7",
    ]
    names = "CLIENT_INDEX", "FIRST_SLOT", "NUM_ENVS", "CONNECT"
    assert [second[f"STEPWIRE_{name}"] for name in names] == ["1", "3", "2", where]
    assert (first["GPU"], second["GPU"], first["STEPWIRE_NUM_ENVS"]) == ("gpu0", "gpu1", "3")
    assert where.startswith("ws://127.0.0.1:") and len(first["STEPWIRE_TOKEN"]) > 32


def test_a_stranger_is_refused_and_a_chosen_token_is_passed_on():
    with BridgeServer(2, launcher=shell(f"exec {SIM}")) as server:
        assert "token is missing or wrong" in str(Client(Counter, server.addresses[0]).outcome())
        server.reset()
    assert "| mine" in failure(shell("echo $STEPWIRE_TOKEN"), token="mine")


@pytest.mark.parametrize("client", [SIM, PLUGRL], ids=["native", "plugrl"])
def test_a_program_that_names_no_slot_gets_its_own_whenever_it_joins(client):
    script = f"echo $$ > pid{{index}}; until [ -e go{{index}} ]; do sleep 0.01; done; exec {client}"
    options = {"action_space": Counter.action_space}
    with BridgeServer(4, launcher=shell(script, 2), **options) as server:
        Path("go1").touch()
        until(lambda: server.status()["clients"])
        Path("go0").touch()
        server.reset()
        os.kill(*numbers("pid1", 1), signal.SIGKILL)
        with pytest.raises(ClientLost, match="signal 9") as caught:
            server.step(np.zeros((4, 1)))
        assert caught.value.slots == (2, 3)


def test_a_program_that_serves_other_slots_than_its_own_is_named():
    said = failure(shell(f"exec {SIM}"), 3)
    assert re.search("started to serve slots 0-2, but offers 2 envs.*STEPWIRE_NUM_ENVS", said)


def test_killed_and_hung_programs_are_replaced_once_all_their_processes_have_gone(caplog):
    script = f"""
        for old in $(cat helpers); do kill -0 $old 2>/dev/null && touch overlap; done
        setsid sleep 600 & echo $! >> helpers
        echo "started on $GPU"
        {SIM} & echo $! >> sims
        wait $!
    """

    def run(disturb):
        launcher = shell(script, environ=lambda index: {"GPU": gpus.pop()})
        with BridgeServer(2, launcher=launcher, on_client_lost="replay", verify=True) as server:
            seen = [server.reset(1).observations]
            for step in range(9):
                disturb(server, step)
                seen.append(server.step([[0.5], [0.25]]).observations)
            return seen

    def disturb(server, step):
        if step == 2:
            os.kill(numbers("sims", 2)[-1], signal.SIGKILL)
        elif step == 6:
            os.kill(numbers("sims", 3)[-1], signal.SIGSTOP)
            time_the_next_hang(server, 1)

    gpus = [7, 3]
    assert_same(run(lambda server, step: None), run(disturb))
    assert gone(numbers("sims", 4) + numbers("helpers", 4)) and not Path("overlap").exists()
    assert caplog.text.count("| started on 7") == 2 and "step_timeout" in caplog.text


def test_a_program_whose_envs_fail_the_quick_way_is_exchanged_for_a_new_one(closing, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = [sys.executable, "-m", "stepwire", "client", "tests.helpers.faults:Ageing"]
    saved, loaded = (
        closing(BridgeServer(1, launcher=Command(words), checkpoints=True)) for _ in "ab"
    )
    saved.reset(0), saved.step([[0, 0]]), saved.reset(), loaded.wait()
    first = pids(loaded)
    loaded.load_state_dict(saved.state_dict())
    assert_same(*(each.step([[0, 0]]).observations for each in (loaded, saved)))
    assert pids(loaded) != first and loaded.status()["clients"][0]["restarts"] == 0


def test_a_hung_program_is_lost_with_its_output():
    launcher = shell(f"echo $$ > pid; echo stuck in the solver; exec {SIM}")
    with BridgeServer(2, launcher=launcher) as server:
        server.reset()
        until(lambda: "stuck in the solver" in server._run.clients.output(0))
        server._run.options["timeout"] = 0.1
        os.kill(*numbers("pid", 1), signal.SIGSTOP)
        with pytest.raises(BridgeTimeout, match=r"\| stuck in the solver"):
            server.step([[0], [0]])
    assert gone(numbers("pid", 1))


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo no display >&2; exit 3", "exited with status 3\n.*\n  \\| no display$"),
        ("echo usage: sim", "it has stopped\n.*\n  \\| usage: sim$"),
        ("kill -SEGV $$", r"killed by signal 11 \(Segmentation fault\)$"),
        (r"printf '\033[2J\377 bad'; exit 1", r"\| \\x1b\[2J\ufffd bad$"),
        ("seq 300000; exit 1", r"output:\n  \| 299971\n(.*\n)*  \| 300000$"),
        ("head -c 9000000 /dev/zero | tr '\\0' x; exit 1", r"\| x{150} \[...\] x{150}$"),
        ("cat; yes | head -1; exit 1", r"output:\n  \| y$"),  # no input, and SIGPIPE as usual
    ],
)
def test_a_program_that_exits_at_once_shows_the_end_of_its_output(script, said):
    assert re.search(said, failure(shell(script)))


def test_variables_that_would_break_a_python_are_only_the_programs():
    launcher = shell("echo $PYTHONHOME", environ={"PYTHONHOME": "/its/own"})
    assert failure(launcher).endswith("| /its/own")


def test_a_program_that_floods_and_never_connects_is_shown_and_ended(monkeypatch, caplog):
    monkeypatch.setattr(prompt, "_LAUNCHER_PATIENCE", 0)
    launcher = shell("yes retrying | head -c 900000; echo $$ > pid; exec sleep 600")
    with BridgeServer(1, launcher=launcher, timeout=0.1) as server:
        (pid,) = numbers("pid", 1)
        assert os.stat(f"/proc/{psutil.Process(pid).ppid()}/fd/1").st_size < 20_000
        with pytest.raises(BridgeTimeout, match=r"(?s)connect to STEPWIRE_CONNECT.*\| retrying"):
            server.reset()
    assert "| retrying" in caplog.text and gone([pid])


@pytest.mark.parametrize("victim", ["trainer", "watcher"])
def test_grandchildren_end_when_a_process_above_them_is_killed(victim, spawn, tmp_path):
    script = "trap '' TERM; (sleep 600 & echo $! >> pids; wait) & echo $$ >> pids; wait"
    if victim == "watcher":
        with BridgeServer(1, launcher=shell(script)) as server:
            processes = numbers("pids", 2)
            (watcher,) = {psutil.Process(pid).ppid() for pid in processes} & {
                child.pid for child in psutil.Process().children()
            }
            os.kill(watcher, signal.SIGKILL)
            with pytest.raises(BridgeError, match="signal 9"):
                server.reset()
    else:
        program = (
            "import stepwire, stepwire.launch as launch; "
            f"stepwire.BridgeServer(1, launcher=launch.Command(['sh', '-c', {script!r}])).reset()"
        )
        trainer = spawn(sys.executable, "-c", program, cwd=tmp_path)
        processes = numbers("pids", 2)
        trainer.kill()
    until(lambda: gone(processes))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("no-such-simulator", "not on PATH. Install it"),
        ("./missing", "there is no file /.*/missing"),
        ("./sim --fast", "an item of its own"),
        ("./notes", "not executable"),
        ("./", "a folder"),
        ("sim", "write './sim'"),
        (Path("sim"), "Cannot run /.*/sim: No such file.*#!"),
    ],
)
def test_a_program_that_cannot_be_run_says_why(name, said):
    Path("notes").touch()
    Path("sim").write_text("#!/no/such/interpreter\n")
    Path("sim").chmod(0o755)
    assert re.search(said, failure(Command([name])))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Command("./sim --fast"), "must be a list"),
        (lambda: Command([]), "must be a list"),
        (lambda: Command(["sh", None]), r"command\[1\] must be text"),
        (lambda: Command(["sh", "a\0"]), "null character"),
        (lambda: Command(["sh"], 0), "clients must be"),
        (lambda: Command(["sh"], 2), "2 clients cannot share 1 envs"),
        (lambda: Command(["sh"], environ=["A=1"]), "environ must be a mapping"),
        (lambda: Command(["sh"], environ=lambda index: None), "gave a NoneType"),
        (lambda: Local(Counter, environ={"A=": "1"}), "cannot be a variable's name"),
        (lambda: Local(Counter, environ={"A": None}), r"environ\['A'\] must be text"),
        (lambda: Local(Counter, environ={"STEPWIRE_NUM_ENVS": 1}), "sets itself"),
    ],
)
def test_bad_arguments_are_refused(make, said):
    with pytest.raises((TypeError, ValueError), match=said):
        BridgeServer(1, launcher=make())


class Placed(Holder):
    def __init__(self):
        super().__init__()
        self.slot = os.environ.get("STEPWIRE_SLOT")

    def started_with(self, name):
        return psutil.Process().environ()[name]


def test_locals_clients_and_their_replacements_start_with_their_variables(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "default")
    environ = {"GPU": "{index}", "PYTHONWARNINGS": "ignore"}
    launcher = Local(Placed, 2, environ=environ)
    with BridgeServer(3, launcher=launcher, on_client_lost="replay") as server:
        server.reset(0)
        os.kill(lost := pids(server)[1], signal.SIGKILL)
        server.step([[0]] * 3)
        assert lost not in pids(server)
        names = "GPU", "STEPWIRE_CLIENT_INDEX", "STEPWIRE_FIRST_SLOT", "STEPWIRE_NUM_ENVS"
        told = ["".join(server.call("call", "started_with", [name])) for name in names]
        assert told == ["001", "001", "002", "221"]
        assert server.call("get", "slot") == ["0", "1", "2"]
        assert server.call("call", "getenv", ["STEPWIRE_SLOT"]) == [None] * 3
        assert server.call("call", "getenv", ["PYTHONWARNINGS"]) == ["ignore"] * 3


def test_the_variables_mean_nothing_to_a_client_of_another_address(monkeypatch):
    monkeypatch.setenv("STEPWIRE_CONNECT", address("shm"))
    monkeypatch.setenv("STEPWIRE_NUM_ENVS", "many")
    with pytest.raises(ValueError, match="STEPWIRE_NUM_ENVS must be a whole number"):
        run_client(Counter)
    with BridgeServer(1, listen=address("shm")) as server:
        Client(Placed, server.addresses[0])
        assert server.call("get", "slot") == [None]


def test_the_manuals_launcher_starts_replaces_and_reports():
    classes = manual.example("running/command.md", "Write a launcher").partition("\nlauncher =")[0]
    exec(classes, names := {})
    launcher = names["Subprocesses"](["sh", "-c", f"echo $$ >> sims; exec {SIM}"], 2)
    with BridgeServer(4, launcher=launcher, on_client_lost="replay") as server:
        first = server.reset(1).observations
        os.kill(numbers("sims", 2)[0], signal.SIGKILL)
        assert_same(server.step(np.zeros((4, 1))).observations[:, 0], first[:, 0])
    assert "it exited with 1" in failure(names["Subprocesses"](["false"], 1))
