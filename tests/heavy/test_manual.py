"""The tutorial and the pages' examples, run as a reader would. Loopback is the second machine.

Examples that need other packages are run by those packages' suites.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.manual import blocks, example, sections
from tests.helpers.support import ROOT, log_rows, reserved_port, until

pytestmark = pytest.mark.timeout(400)

MAKE_TOKEN = blocks("running/security.md", "sh")[0]
PLUGRL_CLIENT = ROOT / "tests/helpers/plugrl_client.py"
# Begins the tutorial's script. Between two checkpoints it renames "hold", and waits while that is.
HOLDING = """
import os, time, stable_baselines3

def train_when_let_go(model, train=stable_baselines3.PPO.train):
    if model.num_timesteps >= 1536 and os.path.exists("hold"):
        os.rename("hold", "held")
        while os.path.exists("held"):
            time.sleep(0.01)
    train(model)

stable_baselines3.PPO.train = train_when_let_go
"""


class Desk:
    """A reader's folder and terminals. Hosts become loopback, and port 8800 a free one."""

    def __init__(self, folder, port):
        self.folder, self._port, self._processes = folder, str(port), []

    def _here(self, code):
        return re.sub(r"0\.0\.0\.0|(trainer|rig)\.example", "127.0.0.1", code).replace(
            "8800", self._port
        )

    def save(self, name, code):
        (self.folder / name).write_text(self._here(code))

    def start(self, command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.Popen(
            ["bash", "-ec", self._here(command)],
            cwd=self.folder,
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def run(self, command):
        return finish(self.start(command))

    def close(self):
        for process in self._processes:
            kill(process)
            process.stdout.close()


def finish(process):
    output = process.stdout.read()
    assert process.wait() == 0, output
    return output


def kill(process):
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def desk(tmp_path, closing):
    return closing(Desk(tmp_path, reserved_port(closing)))


def opening(page, language):
    return blocks(page, language, sections(page)[0][0])


@pytest.mark.parametrize(
    "page",
    [
        "trainers/sb3.md",
        "trainers/gymnasium.md",
        "trainers/first-ready.md",
        "trainers/single-env.md",
        "trainers/own-adapter.md",
        "trainers/grpo-in-sandbox.md",
        "envs/values.md",
        "envs/batched.md",
        "envs/check.md",
        "running/launchers.md",
        "running/debugging.md",
        "running/local.md",
        "running/faults.md",
        "running/replay.md",
        "running/verify.md",
        "running/episode-log.md",
        "running/evaluation.md",
    ],
)
def test_a_page_s_opening_example_prints_what_the_page_says(desk, page):
    """Each of its blocks gets a terminal."""
    commands = opening(page, "sh")
    for code in opening(page, "python"):
        desk.save("example.py", code)
        commands.insert(0, "python example.py")
    assert commands
    output = "".join(map(finish, [desk.start(command) for command in commands]))
    for shown in opening(page, "text"):
        assert shown in output


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("trainers/gymnasium.md", "Wrappers"),
        ("trainers/single-env.md", "The old gym API"),
        ("trainers/own-adapter.md", "What an adapter can use"),
        ("trainers/own-adapter.md", "Learn the port before the clients start"),
        ("running/checkpoints.md", "Saving and loading the envs"),
    ],
)
def test_a_later_example_runs(desk, page, heading):
    desk.save("example.py", example(page, heading))
    desk.run("python example.py")


@pytest.mark.parametrize("page", ["envs/plugrl.md", "envs/plugrl-bridges.md"])
def test_an_example_trains_on_a_plugrl_client(desk, page):
    desk.save("example.py", example(page))
    client = desk.start(f"python {PLUGRL_CLIENT} ws://127.0.0.1:8800 --env Pendulum-v1")
    desk.run("python example.py")
    finish(client)


def test_clients_started_by_hand_serve_the_trainer(desk):
    page = "running/machines.md"
    desk.run(MAKE_TOKEN)
    desk.save("train.py", example(page).replace("4096", "1"))
    for process in [desk.start(command) for command in opening(page, "sh")]:
        finish(process)


def start_host(desk, command):
    host = desk.start(command)
    assert "Serving" in host.stdout.readline()
    return host


@pytest.mark.parametrize(
    ("page", "variables"),
    [("running/hosts.md", "STEPWIRE_TOKEN=$(cat token)"), ("running/sweeps.md", "")],
)
def test_an_example_on_a_host_prints_what_the_page_says(desk, page, variables):
    desk.run(MAKE_TOKEN)
    desk.save("example.py", example(page))
    start_host(desk, *opening(page, "sh"))
    (shown,) = opening(page, "text")
    assert shown in desk.run(f"{variables} python example.py")


def test_a_client_with_the_token_joins(desk):
    page = "running/security.md"
    desk.run(MAKE_TOKEN)
    desk.save("example.py", example(page))
    client = desk.start(opening(page, "sh")[1])
    desk.run("python example.py")
    finish(client)


def test_several_clients_serve_one_trainer(desk):
    page = "running/machines.md"
    desk.save("train.py", example(page).replace("4096", "1"))
    clients = desk.start(*blocks(page, "sh", "Several clients"))
    desk.run("python train.py ws://127.0.0.1:8800")
    assert finish(clients).count("Joined the run") == 2


@pytest.mark.parametrize("heading", ["CURVE on `tcp://`", "TLS on `wss://`"])
def test_a_client_joins_over_an_encrypted_link(desk, heading):
    page, token = "running/security.md", "STEPWIRE_TOKEN=secret"
    # A certificate names a host, and not an IP address.
    commands = [
        each.replace("trainer.example", "localhost") for each in blocks(page, "sh", heading)
    ]
    make_keys, serve = commands
    desk.run(make_keys)
    desk.save("example.py", re.sub(r"envs = .*\n", example(page, heading), example(page)))
    client = desk.start(f"{token} {serve}")
    desk.run(f"{token} python example.py")
    finish(client)


def test_the_check_passes_the_tests_plugrl_client(desk):
    (command,) = blocks("envs/check.md", "sh", "A PlugRL client")
    assert re.search(r"passed +reuse-feedback-obs", desk.run(f"cd {ROOT}; {command}"))


def test_status_shows_the_example_s_run(desk):
    desk.save("example.py", example("running/status.md"))
    desk.start("python example.py")
    (command,) = opening("running/status.md", "sh")
    until(lambda: "12 of 12 slots filled" in desk.start(command).stdout.read(), 120)


def test_the_example_s_log_is_plotted(desk):
    desk.save("example.py", example("running/episode-log.md"))
    desk.run("python example.py")
    desk.run(*blocks("running/episode-log.md", "sh", "Plotting"))
    assert (desk.folder / "runs/a/episodes.png").exists()
    assert (desk.folder / "compare.png").exists()


def edited(script, heading):
    """The script after the diff in that section of the tutorial."""
    for hunk in blocks("tutorial.md", "diff", heading)[0].split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def test_every_run_of_the_tutorial_has_the_same_fingerprint(desk):
    """Its runs are cut short: a reader needs more time in which to kill them than a test does."""
    log = desk.folder / "episodes.csv"

    def save(script):
        assert "30_720" in script
        desk.save("train.py", script.replace("30_720", "3_072"))
        log.unlink(missing_ok=True)

    def fingerprint(output):
        return re.search(r"Fingerprint: (\d+)", output)[1]

    @contextlib.contextmanager
    def in_mid_run(command):
        """That is after the second checkpoint, and after episodes that it does not hold."""
        (desk.folder / "hold").touch()
        trainer = desk.start(command)
        until((desk.folder / "held").exists, 200)
        yield trainer
        (desk.folder / "held").unlink()

    script = example("tutorial.md")
    save(script)
    expected = fingerprint(desk.run("python train.py"))

    save(script := edited(script, "Swap in the bridge"))
    assert fingerprint(desk.run("python train.py")) == expected

    remote = "Move the envs to a second machine"
    save(script := edited(script, remote))
    make_token, serve, train = blocks("tutorial.md", "sh", remote)
    desk.run(make_token)
    host = start_host(desk, serve)
    assert fingerprint(desk.run(train)) == expected
    episodes = log_rows(log)

    save(script := HOLDING + edited(script, "Kill a client"))
    assert any("is over" in line for line in host.stdout)
    with in_mid_run(train) as trainer:
        os.kill(int(re.search(r"is process (\d+)", host.stdout.readline())[1]), signal.SIGKILL)
    output = finish(trainer)
    (shown,) = blocks("tutorial.md", "text", "Kill a client")
    assert re.sub(r"\d+", "N", shown) in re.sub(r"\d+", "N", output)
    assert (fingerprint(output), log_rows(log)) == (expected, episodes)

    save(edited(script, "Kill the trainer"))
    with in_mid_run(train) as trainer:
        kill(trainer)
    assert (fingerprint(desk.run(train)), log_rows(log)) == (expected, episodes)
    assert log.with_suffix(".csv.undone").exists()
