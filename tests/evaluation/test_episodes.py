"""Each episode is what a fresh env gives, whatever the slots, clients and faults."""

import itertools
import math
import random
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, ClientLost, Recording, Unsupported
from stepwire.evaluation import _runner, evaluate
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from tests.helpers.evaluated import Worn, in_process, rows_of, served, steer
from tests.helpers.faults import Client, Crash, each_client, kill
from tests.helpers.support import address, log_rows, pids

SEEDS = [5, 3, 3, *range(10, 24)]
EXPECTED = in_process(Worn, lambda seed: steer, SEEDS)


def doing(at, action):
    """`steer`, which does something else first in those calls."""
    calls = itertools.count()

    def policy(observations, rows):
        if next(calls) in at:
            action()
        return steer(observations)

    return policy


@pytest.mark.parametrize("sizes", [[1], [3], [2, 1, 4], [20]])
def test_the_rows_are_those_of_fresh_envs(sizes, link):
    with served(Worn, sizes, link, verify=True) as server:
        assert rows_of(evaluate(server, steer, SEEDS)) == EXPECTED
        assert rows_of(evaluate(server, steer, SEEDS[:2])) == EXPECTED[:2]


def test_reused_envs_are_only_reset():
    with served(Worn, [2]) as server:
        assert rows_of(evaluate(server, steer, SEEDS, reuse_envs=True)) != EXPECTED
    with served(partial(Worn, wear=0), [2]) as server:
        assert rows_of(evaluate(server, steer, SEEDS, reuse_envs=True)) == EXPECTED


def test_a_client_that_cannot_rebuild_needs_the_user_s_choice():
    def make():
        mode = gymnasium.vector.AutoresetMode.DISABLED
        return gymnasium.vector.SyncVectorEnv([partial(Worn, wear=0)] * 3, autoreset_mode=mode)

    with served(make, [3, 3]) as server:
        with pytest.raises(Unsupported, match=r"make it again.*pass reuse_envs=True"):
            evaluate(server, steer, SEEDS)
        for options in None, {"task": "one for all"}:
            result = evaluate(server, steer, SEEDS, options=options, reuse_envs=True)
            assert rows_of(result) == EXPECTED


def test_a_free_slot_takes_the_next_episode_at_once():
    told = []

    def policy(observations, rows):
        assert observations[:, 1].tolist() == rows.steps.tolist()
        assert rows.first.tolist() == (rows.steps == 0).tolist()
        assert rows.options == [options[each] for each in rows.episodes]
        told.append(dict(zip(rows.slots.tolist(), rows.seeds.tolist(), strict=True)))
        return steer(observations)

    options, large = [{"length": each} for each in (4, 1, 1, 1)], 2**64 - 1
    with served(Worn, [2]) as server:
        evaluate(server, policy, [7, 8, large, 9], options=options)
    assert told == [{0: 7, 1: 8}, {0: 7, 1: large}, {0: 7, 1: 9}, {0: 7}]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("policy", ["truncate", "replay"])
def test_crashes_change_no_row(policy, reuse):
    fuse, options = [], {"task": "needed"}
    make = partial(Worn, wear=0 if reuse else 0.01, fuse=fuse, needs_task=True)
    crashing = doing({0, 4, 5, 19}, lambda: fuse.append(Crash()))
    with served(make, [3], on_client_lost=policy) as server:
        result = evaluate(server, crashing, SEEDS, options=options, reuse_envs=reuse)
        assert rows_of(result) == EXPECTED
        assert each_client(server, "restarts") == [4]


@pytest.mark.parametrize("policy", ["truncate", "replay"])
def test_a_killed_process_changes_no_row(policy):
    with BridgeServer(4, launcher=Local(Worn, 2), on_client_lost=policy) as server:
        result = evaluate(server, doing({9}, lambda: kill(pids(server)[1])), SEEDS)
        assert (rows_of(result), each_client(server, "restarts")) == (EXPECTED, [0, 1])


class Drawing(Worn):
    """It draws on the global generators at every turn, and the option "seeds" has it seed them."""

    def __init__(self):
        super().__init__()
        self.worn = random.random()

    def reset(self, *, seed=None, options=None):
        if options["seeds"]:
            np.random.seed(seed)
            random.seed(seed)
            self.worn = 0
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action + np.random.normal() + random.random())


def test_envs_that_share_a_process_do_not_share_its_generators(caplog):
    def rows(slots, policy=steer, **options):
        with BridgeServer(slots, launcher=Local(Drawing, 1), **options) as server:
            servers.append(server)
            return rows_of(evaluate(server, policy, SEEDS, options=given))

    servers, given = [], [{"seeds": at < 8} for at in range(len(SEEDS))]
    alone = rows(1)
    assert alone[:8] == in_process(Drawing, lambda seed: steer, SEEDS[:8], given[:8])
    assert rows(3, doing({20}, lambda: kill(*pids(servers[-1]))), on_client_lost="replay") == alone
    assert "repeating its envs' whole history" in caplog.text
    assert "draw from one generator" not in caplog.text


def test_a_recorded_evaluation_is_lived_again_with_each_env_s_generators(tmp_path):
    path = tmp_path / "run.rec"
    with BridgeServer(3, launcher=Local(Drawing, 1), recording=path) as server:
        result = evaluate(server, steer, SEEDS, options={"seeds": False})
    recording = Recording(path)
    lived = [sum(each.rewards.tolist()) for each in recording.replay(Drawing)]
    assert sorted(lived) == sorted(result.returns)
    *_, last = recording.episodes()
    assert [each.episode for each in recording.replay(Drawing, [last])] == [last]


def test_by_default_a_lost_client_stops_it_and_finished_episodes_stay():
    with BridgeServer(1, launcher=Local(Worn)) as server, pytest.raises(ClientLost) as caught:
        at = EXPECTED[0][1] + EXPECTED[1][1]
        evaluate(server, doing({at}, lambda: kill(pids(server)[0])), SEEDS)
    assert rows_of(caught.value.result_so_far) == EXPECTED[:2]


@pytest.mark.parametrize("sizes", [[1], [3]])
def test_an_episode_that_ends_its_client_is_an_error_and_drags_down_no_other(sizes):
    options = [{"length": 6}, {"length": 6, "crash_at": 2}, {"length": 6}, {"length": 6}]
    with served(Worn, sizes, on_client_lost="truncate") as server:
        result = evaluate(server, steer, range(4), options=options)
    assert [bool(each) for each in result.errors] == [False, True, False, False]
    expected = in_process(Worn, lambda seed: steer, [0, 2, 3], options[:1] * 3)
    assert [rows_of(result)[at] for at in (0, 2, 3)] == expected


@pytest.mark.parametrize("sizes", [[1], [2, 2], [30]])
@pytest.mark.parametrize("on_env_error", ["raise", "truncate"])
def test_an_env_s_error_is_kept_apart_from_failures(sizes, on_env_error):
    raising = {1: 0, 4: 2, 16: 1}
    options = [{"raise_at": raising.get(at)} for at in range(len(SEEDS))]
    with served(Worn, sizes, on_env_error=on_env_error) as server:
        result = evaluate(server, steer, SEEDS, options=options)
    for at, (row, error) in enumerate(zip(rows_of(result), result.errors, strict=True)):
        if at in raising:
            assert error == r"ValueError: =the arm\nfell off"
            assert math.isnan(row[0]) and row[1:] == (max(0, raising[at] - 1), None)
        else:
            assert (row, error) == (EXPECTED[at], None)
    scored = [row for at, row in enumerate(EXPECTED) if at not in raising]
    assert result.success_rate == np.mean([row[2] for row in scored])
    assert result.mean_return == np.mean([row[0] for row in scored])
    assert "3 errors left out" in str(result)


def test_success_is_never_inferred():
    with served("CartPole-v1", [2]) as server:
        result = evaluate(server, lambda observations, rows: [0] * len(rows), range(3))
    assert (result.successes, result.success_rate) == ([None] * 3, None)
    assert "success" not in str(result)


def test_an_endless_env_needs_a_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(_runner, "LONGEST_EPISODE", 30)
    endless, log = {"length": -1}, tmp_path / "log.csv"
    with served(Worn, [2], episode_log=log) as server:
        with pytest.raises(BridgeError, match=r"seed 0 has not ended in 30 steps. Pass max_steps"):
            evaluate(server, steer, range(3), options=endless)
        result = evaluate(server, steer, range(3), options=endless, max_steps=40)
    assert rows_of(result) == in_process(Worn, lambda seed: steer, range(3), [{"length": 40}] * 3)
    assert [row[4] for row in log_rows(log)] == [40] * 3


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_what_stops_it_loses_no_finished_episode(error, tmp_path):
    def stop():
        return signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    def noting(observations, rows):
        run_again.update(rows.episodes.tolist())
        return steer(observations)

    path, run_again = tmp_path / "eval.csv", set()
    with served(Worn, [3]) as server:
        with pytest.raises(error) as caught:
            evaluate(server, doing({12}, stop), SEEDS, results=path)
        done = {int(line.split(",")[0]) for line in path.read_text().splitlines()[1:]}
        assert rows_of(caught.value.result_so_far) == [EXPECTED[at] for at in sorted(done)] != []
        assert rows_of(evaluate(server, noting, SEEDS, results=path)) == EXPECTED
    assert run_again == set(range(len(SEEDS))) - done


def test_an_adapter_must_be_reset_afterwards(closing):
    envs = closing(BridgeVectorEnv(served(Worn, [2])))
    envs.reset(seed=0)
    assert rows_of(evaluate(envs, steer, SEEDS)) == EXPECTED
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(np.zeros((2, 1), np.float32))
    envs.reset(seed=0)
    envs.step(np.zeros((2, 1), np.float32))
    with pytest.raises(TypeError, match="not a ClipReward"):
        evaluate(gymnasium.wrappers.vector.ClipReward(envs, 0, 1), steer, SEEDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 5}, "a seed for each episode"),
        ({"seeds": []}, "at least one seed"),
        ({"seeds": itertools.count()}, "at most 1,000,000"),
        ({"seeds": [1, None]}, "a seed must be a whole number"),
        ({"seeds": [-1]}, "a seed must be a whole number"),
        ({"options": [{}]}, "one for each of the 2 seeds"),
        ({"options": ["a", "b"]}, "must be a dict, not a str"),
        ({"videos": "failed"}, "videos must be"),
        ({"videos": True}, "videos must be"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"reuse_envs": "no"}, "True or False"),
        ({"policy": "model.zip"}, "policy must be a function"),
    ],
)
def test_a_wrong_argument_is_explained_and_writes_nothing(arguments, message, tmp_path):
    with BridgeServer(1, listen=address("ws")) as server:
        Client(Worn, server.addresses[0])
        server.wait()
        with pytest.raises((TypeError, ValueError), match=message):
            given = {"policy": steer, "seeds": [1, 2], "results": tmp_path / "a.csv"} | arguments
            evaluate(server, **given)
    assert list(tmp_path.iterdir()) == []
