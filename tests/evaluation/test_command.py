"""`stepwire eval`."""

import json
import re
import sys

import pytest

from stepwire._cli import main
from tests.helpers.evaluated import Kitchen, PolicyServer, Worn, by_chunks, in_process, infer, steer
from tests.helpers.support import STEPWIRE

HELPERS = "tests.helpers.evaluated"


def returns_in(path):
    return [float(line.split(",")[3]) for line in path.read_text().splitlines()[1:]]


def test_a_server_is_evaluated_on_each_task(spawn, closing, tmp_path):
    tasks, path = [{"task": "stir"}, {"task": "pour it"}], tmp_path / "eval.csv"
    process = spawn(
        *(*STEPWIRE, "eval", f"{HELPERS}:Kitchen", "--policy", closing(PolicyServer()).address),
        *("--to-request", f"{HELPERS}:to_request", "--actions-per-chunk", 4, "--json"),
        *("--episodes", 2, "--first-seed", 5, "--num-envs", 2, "--results", path),
        *(word for task in tasks for word in ("--options", json.dumps(task))),
    )
    summary = json.loads(process.stdout.read().splitlines()[-1])
    expected = in_process(
        Kitchen, by_chunks(infer, 4), [5, 6] * 2, sorted(tasks * 2, key=tasks.index)
    )
    assert (process.wait(), returns_in(path)) == (0, [row[0] for row in expected])
    assert (summary["episodes"], summary["errors"]) == (4, 0)
    assert summary["tasks"]["stir"]["mean_return"] == (expected[0][0] + expected[1][0]) / 2


def test_clients_may_come_by_themselves(spawn, client, tmp_path):
    process = spawn(
        *(*STEPWIRE, "eval", "--policy", f"{HELPERS}:steer", "--listen", "ws://127.0.0.1:0"),
        *("--episodes", 3, "--results", tmp_path / "eval.csv"),
    )
    client(f"{HELPERS}:Worn", re.search(r"ws:[^:]+:\d+", process.stdout.readline())[0])
    assert "3 episodes, success " in process.stdout.read() and process.wait() == 0
    expected = in_process(Worn, lambda seed: steer, range(3))
    assert returns_in(tmp_path / "eval.csv") == [row[0] for row in expected]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--policy a:b", "Name an ENV"),
        ("CartPole-v1 --policy model", "must be an SB3 .zip file, module:function or ws://"),
        ("CartPole-v1 --policy gone.zip", "Cannot use the policy gone.zip"),
        ("CartPole-v1 --policy no_such_module:act", "Cannot import"),
        ("CartPole-v1 --policy json:act", "nothing named 'act'"),
        (
            "CartPole-v1 --policy json:loads --actions-per-chunk 2",
            "is for a --policy that is a server",
        ),
        ("CartPole-v1 --policy http://127.0.0.1:1", "is like ws://"),
    ],
)
def test_a_wrong_call_is_explained(words, message, capsys, monkeypatch):
    monkeypatch.setattr("stepwire._cli.eval.unwind_on_sigterm", lambda: None)
    monkeypatch.setattr("sys.path", sys.path.copy())
    assert main(["eval", *words.split()]) == 1
    assert message in capsys.readouterr().err
