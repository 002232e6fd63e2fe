"""stepwire as a new user gets it."""

import os
import shlex
import subprocess
import sys

import pytest

from stepwire import BridgeServer
from tests.helpers.manual import blocks
from tests.helpers.support import ROOT, address, log_rows

pytestmark = pytest.mark.timeout(900)

README = ROOT / "README.md"


def run(*command, cwd=None, **variables):
    words, environment = [str(word) for word in command], {**os.environ, **variables}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_empty_environment_runs_the_client_and_with_one_extra_the_demo(tmp_path, spawn):
    venv = tmp_path / "venv"
    stepwire, install = venv / "bin/stepwire", [venv / "bin/pip", "install", "-q", "--no-compile"]
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", venv)
    run(*install, wheel)
    assert "torch" not in run(venv / "bin/pip", "list")
    with BridgeServer(2, listen=address("tcp")) as server:
        flags = "--num-envs", 2, "--connect", server.addresses[0]
        client = spawn(stepwire, "client", "Pendulum-v1", *flags, cwd=tmp_path, PYTHONPATH="")
        assert server.reset().observations.shape == (2, 3)
    assert client.wait() == 0
    refusal = spawn(stepwire, "demo", cwd=tmp_path, PYTHONPATH="")
    assert "needs the extra 'sb3'" in refusal.stdout.read()

    run("make", f"VENV={venv}", f"PYTHON={sys.executable}", venv / ".torch", cwd=ROOT, MAKEFLAGS="")
    run(*install, f"{wheel}[sb3]")
    assert "Mean return of the last" in run(stepwire, "demo", "--steps", 1, cwd=tmp_path)

    run(venv / "bin/pip", "uninstall", "-qy", "stepwire")
    run(*install, f"stepwire[sb3] @ git+file://localhost{ROOT}")
    run(stepwire, "demo", cwd=tmp_path)
    returns = [row[3] for row in log_rows(tmp_path / "runs/demo-2/episodes.csv")]
    assert (sum(returns[-16:]) - sum(returns[:16])) / 16 >= 700


def test_the_readme_s_code_runs(tmp_path, spawn):
    """Its `make` and `pip` commands are what CI and the test above run."""
    commands = [line for block in blocks(README, "sh") for line in block.splitlines()]
    ours = [shlex.split(line, comments=True) for line in commands if line.startswith("stepwire ")]
    assert all(line.startswith(("make ", "pip install ", "stepwire ")) for line in commands)
    launched, listening = blocks(README, "python")
    plot, client = ours
    program = os.path.join(os.path.dirname(sys.executable), "stepwire")

    run(sys.executable, "-c", launched, cwd=tmp_path)
    assert len(log_rows(tmp_path / "episodes.csv")) >= 16
    run(program, *plot[1:], cwd=tmp_path)
    assert (tmp_path / "episodes.png").exists()

    serving = spawn(program, *client[1:], cwd=tmp_path)
    assert "(8, 3)" in run(sys.executable, "-c", listening, cwd=tmp_path)
    assert serving.wait() == 0
