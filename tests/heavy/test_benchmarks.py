"""Every contender of the benchmarks still runs. No time is judged. Run by `make test-bench`."""

import subprocess
import sys

import pytest

from tests.helpers.support import ROOT

pytestmark = pytest.mark.timeout(600)


def benchmark(name, *arguments):
    """Its output, without the padding of its tables."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return " ".join(subprocess.check_output(command, cwd=ROOT, text=True).split())


def test_steps_have_a_table_and_a_chart(tmp_path):
    chosen = "--envs", "84x84x4", "CartPole", "--only", r"\([012]\)"
    chart = tmp_path / "chart.png"
    table = benchmark("steps", "--rounds", "1", "--turn", "0.01", *chosen, "--chart", chart)
    assert "| stepwire shm, replay (2) |" in table
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bytecodes_have_a_table():
    assert "| 1 | 2 | 16 | 64 |" in benchmark("bytecodes")


def test_start_up_has_a_table():
    assert "BridgeVectorEnv" in benchmark(
        "start", "--rounds", "1", "--envs", "2", "--only", "Vector"
    )


def test_the_history_has_a_table():
    assert "| HalfCheetah-v5 | 6,400 |" in benchmark("history", "--steps", "6400")


def test_the_host_has_a_table():
    assert "| CartPole | 2 |" in benchmark(
        "host", "--rounds", "1", "--turn", "0.01", "--envs", "CartPole"
    )


def test_evaluation_has_a_table():
    table = benchmark("evaluation", "--rounds", "1", "--per-env", "1", "--steps", "free")
    assert "| A step | evaluate_policy | evaluate | evaluate, batched |" in table
