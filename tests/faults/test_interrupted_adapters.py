"""Wherever Ctrl-C lands in an adapter's step, no step follows from what the trainer missed."""

import contextlib
import random
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

from stepwire.gym import BridgeEnv, BridgePool
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter
from tests.helpers.interrupting import interrupted_at
from tests.helpers.threads import Threads

ONE = np.zeros((1, 1), np.float32)
LONG = Threads(partial(Counter, 1000))


def check_interrupted_steps(env, action):
    env.reset()
    chance, lines, refusals = random.Random(0), interrupted_at(0, env.step, action)[1], 0
    for trial in range(200):
        env.reset()
        earliest = lines - 5 if trial % 2 else 1  # the last lines come after the hold has ended
        interrupted, count = interrupted_at(chance.randint(earliest, lines), env.step, action)
        if not interrupted:
            lines = count
        elif env.server.call("get", "t") == [1]:
            with pytest.raises(ResetNeeded):
                env.step(action)
            refusals += 1
        else:
            with contextlib.suppress(ResetNeeded):
                env.step(action)
    assert refusals > 10


@pytest.mark.parametrize(
    ("kind", "action"), [(BridgeEnv, ONE[0]), (BridgePool, ONE), (BridgeVecEnv, ONE)]
)
def test_a_step_that_was_not_seen_needs_a_reset(closing, kind, action):
    check_interrupted_steps(closing(kind(num_envs=1, launcher=LONG, verify=True)), action)


def test_sb3_resets_between_the_halves_of_a_step(closing):
    env = closing(BridgeVecEnv(1, launcher=LONG))
    env.reset()
    env.step_async(ONE)
    assert env.reset().tolist() == [[0]]
    assert env.get_attr("steps") == [1]
