"""BridgePool, as a loop that was written for EnvPool uses it."""

from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

from stepwire import BridgeServer
from stepwire.gym import BridgePool
from tests.helpers.faults import Client
from tests.helpers.support import LINKS, ROOT, address, assert_same, without_wait_notices

lake = partial(gymnasium.make, "FrozenLake-v1")


@pytest.fixture
def lakes(closing):
    def start(sizes, **options):
        server = closing(BridgeServer(sum(sizes), listen=address(LINKS[0])))
        for size in sizes:
            Client([lake] * size, server.addresses[0])
        return BridgePool(server, **options)

    return start


@pytest.mark.parametrize("batch_size", [2, 4, 6])
def test_each_row_is_its_env_s_next_with_its_info(lakes, batch_size):
    pool, envs = lakes([2, 2, 2], batch_size=batch_size, seed=7), [lake() for _ in range(6)]
    due = {at: (0, *env.reset(seed=7 + at), 0, False) for at, env in enumerate(envs)}
    pool.action_space.seed(0)
    pool.async_reset()
    for _ in range(80):
        observations, rewards, terminated, truncated, info = pool.recv()
        assert (len(observations), rewards.dtype, info["env_id"].dtype) == (batch_size, "f4", "i4")
        actions = np.array([pool.action_space.sample() for _ in range(batch_size)])
        pool.send(actions, info["env_id"])
        for row, at in enumerate(info["env_id"]):
            elapsed, observation, own, reward, ended = due[at]
            assert (observations[row], rewards[row]) == (observation, reward)
            assert (info["elapsed_step"][row], info["prob"][row]) == (elapsed, own["prob"])
            assert (terminated[row] or truncated[row]) == ended
            if ended:
                due[at] = 0, *envs[at].reset(), 0, False
            else:
                observation, reward, *flags, own = envs[at].step(actions[row])
                due[at] = elapsed + 1, observation, own, reward, any(flags)


def test_some_envs_are_reset_while_others_are_in_flight(lakes):
    pool = lakes([2, 2], batch_size=2)
    assert pool.reset(seed=0)[1]["env_id"].tolist() == [0, 1, 2, 3]
    pool.send(np.ones(2, int), np.array([0, 1]))
    observations, info = pool.reset(np.array([3]))
    assert_same([observations, info["env_id"]], [np.zeros(1, np.int64), np.array([3], np.int32)])
    pool.async_reset()
    assert not pool.recv()[4]["elapsed_step"].any()


@pytest.mark.parametrize(("sizes", "batch_size"), [([2, 2], 3), ([1, 2], 2)])
def test_a_batch_size_that_the_clients_cannot_make_up_is_refused(lakes, sizes, batch_size):
    with pytest.raises(ValueError, match=f"travel together.*clients={sum(sizes)}"):
        lakes(sizes, batch_size=batch_size)


# Begins the example, which then waits after each line that it prints while there is a file "hold".
HOLDING = """
import os, time

def print(*words, print=print, **options):
    print(*words, **options)
    while os.path.exists("hold"):
        time.sleep(0.01)
"""


def test_the_example_repeats_its_weights_under_other_delays_and_a_kill(spawn, tmp_path):
    copy, hold = tmp_path / "example.py", tmp_path / "hold"
    copy.write_text(HOLDING + (ROOT / "examples/pool_reinforce.py").read_text())
    example = partial(spawn, *without_wait_notices(copy), "--batches", 700, cwd=tmp_path)
    first = example("--record-order", tmp_path / "order", "--delay", 0.0005).stdout.readlines()
    hold.touch()
    second = example("--follow-order", tmp_path / "order", "--delay", 0.002)
    assert second.stdout.readline() == first[0]
    family = psutil.Process(second.pid).children(recursive=True)
    next(each for each in family if not each.children()).kill()  # the others supervise
    hold.unlink()
    rest = second.stdout.readlines()
    assert any("has taken the lost client's place" in line for line in rest)
    assert rest[-1] == first[-1] and first[-1].startswith("weights")
