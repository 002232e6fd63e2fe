"""Evaluation of an env that hides state, and openpi's own client. Run by `make test-evaluation`.

With EVALUATION_SEEDS=60 EVALUATION_STEPS=1600 in the environment, it runs whole episodes.
"""

import os
import signal
from functools import cache, partial

import gymnasium
import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from stepwire import BridgeServer
from stepwire.evaluation import OpenPI, evaluate
from stepwire.launch import Local
from tests.helpers.evaluated import (
    Kitchen,
    PolicyServer,
    by_chunks,
    in_process,
    rows_of,
    served,
    to_request,
)
from tests.helpers.faults import each_client, kill
from tests.helpers.support import STEPWIRE, pids, until

pytestmark = pytest.mark.timeout(900)

WALKER = "BipedalWalker-v3"
SEEDS = range(int(os.environ.get("EVALUATION_SEEDS", 24)))
STEPS = int(os.environ.get("EVALUATION_STEPS", 120))
MIDDLE = len(SEEDS) * 2 // 3


def walk(observations, rows=None):
    """Each action is worked out from its own row alone, by exact operations."""
    mixed = observations[..., 4:14:3] * np.float32(-2) + observations[..., 5:15:3] * np.float32(0.5)
    return np.clip(mixed + observations[..., :4], -1, 1)


def walk_and_stall(observations, rows):
    """For an evaluator that is to be killed in mid-run, however slow its killer is."""
    if (marker := os.environ.get("STALL")) and MIDDLE in rows.seeds[rows.steps == 5]:
        open(marker, "w").close()
        signal.pause()
    return walk(observations)


@cache
def fresh():
    make = partial(gymnasium.make, WALKER, max_episode_steps=STEPS)
    return in_process(make, lambda seed: walk, SEEDS)


def assert_fresh(path):
    """Every row, as bytes."""
    rows = [line.rpartition(b",")[0] for line in path.read_bytes().splitlines()[1:]]
    expected = zip(SEEDS, fresh(), strict=True)
    assert rows == [f"{n},{n},,{total!r},{length},,".encode() for n, (total, length, _) in expected]


@pytest.mark.parametrize(("slots", "clients"), [(1, 1), (3, 3), (8, 2)])
def test_the_walker_gives_the_rows_of_fresh_envs(slots, clients, tmp_path):
    with BridgeServer(slots, launcher=Local(WALKER, clients)) as server:
        evaluate(server, walk, SEEDS, max_steps=STEPS, results=tmp_path / "eval.csv")
    assert_fresh(tmp_path / "eval.csv")


def test_reused_walkers_give_other_rows():
    with BridgeServer(1, launcher=Local(WALKER)) as server:
        assert rows_of(evaluate(server, walk, SEEDS, max_steps=STEPS, reuse_envs=True)) != fresh()


@pytest.mark.parametrize("on_client_lost", ["truncate", "replay"])
def test_a_killed_client_changes_no_row(on_client_lost, tmp_path):
    def policy(observations, rows):
        if victims and MIDDLE in rows.seeds[rows.steps == 5]:
            kill(victims.pop()[rows.slots[rows.seeds == MIDDLE].item() // 4])
        return walk(observations)

    with BridgeServer(8, launcher=Local(WALKER, 2), on_client_lost=on_client_lost) as server:
        server.wait()
        victims = [pids(server)]
        evaluate(server, policy, SEEDS, max_steps=STEPS, results=tmp_path / "eval.csv")
        assert sum(each_client(server, "restarts")) == 1
    assert_fresh(tmp_path / "eval.csv")


def test_a_killed_evaluator_goes_on(spawn, tmp_path):
    path, marker = tmp_path / "eval.csv", tmp_path / "stalled"
    command = *STEPWIRE, "eval", WALKER, "--policy", "tests.heavy.test_evaluation:walk_and_stall"
    command += "--episodes", len(SEEDS), "--max-steps", STEPS, "--results", path
    first = spawn(*command, "--num-envs", 3, STALL=str(marker))
    until(marker.exists, 800)
    first.kill()
    first.wait()
    assert MIDDLE - 2 <= len(path.read_text().splitlines()) - 1 < len(SEEDS)
    second = spawn(*command, "--num-envs", 2)
    assert f"{len(SEEDS)} episodes, return" in second.stdout.read()
    assert_fresh(path)


def test_openpi_s_own_client_sends_the_same_bytes_and_gets_the_same_actions(closing):
    host, tasks = closing(PolicyServer()), [{"task": "open the café"}, {"task": "stir"}] * 3
    theirs = WebsocketClientPolicy("127.0.0.1", host.port, api_key="key")
    assert theirs.get_server_metadata() == {"pid": os.getpid()}
    expected = in_process(Kitchen, by_chunks(theirs.infer, 5), range(6), tasks)
    their_last = host.messages[-1]
    with served(Kitchen, [1]) as server:
        ours = OpenPI(host.address, to_request, 5, api_key="key")
        assert rows_of(evaluate(server, ours, range(6), options=tasks)) == expected
    assert host.messages[-1] == their_last
    assert [each.headers["Authorization"] for each in host.handshakes] == ["Api-Key key"] * 2
    with pytest.raises(RuntimeError, match="KeyError"):
        theirs.infer({})
