"""Adapters with habits of their own record what the episode log says of their runs."""

import numpy as np
import pytest

from stepwire import Recording
from stepwire.gym import BridgeEnv, BridgePool
from stepwire.rlinf import RLinfEnv
from tests.helpers.faults import Walk
from tests.helpers.support import log_rows
from tests.helpers.threads import Threads


def assert_lived_as_logged(path, log):
    lived = Recording(path).replay(Walk)
    rows = [(*each.episode[:3], sum(each.rewards.tolist()), len(each.actions)) for each in lived]
    assert sorted((*row[:3], round(row[3], 6), row[4]) for row in rows) == sorted(log_rows(log))
    assert len(rows) > 3


@pytest.fixture
def files(tmp_path):
    return {"recording": tmp_path / "run.rec", "episode_log": tmp_path / "log.csv"}


@pytest.mark.parametrize("auto_reset", [True, False])
@pytest.mark.parametrize("ignore", [True, False])
def test_each_of_rlinf_s_instances_has_its_own(tmp_path, files, auto_reset, ignore):
    ending = {"auto_reset": auto_reset, "ignore_terminations": ignore, "max_episode_steps": 5}
    env = RLinfEnv({"launcher": Threads(Walk, 2), **ending, **files}, 4, 1, 2)
    for _ in range(2):
        env.reset()
        for length in (1, 4, 3, 3, 7):
            env.chunk_step(np.full((4, length, 2), 0.5, np.float32))
    env.close()
    assert_lived_as_logged(tmp_path / "run-1.rec", tmp_path / "log-1.csv")


def test_a_pool(files):
    pool = BridgePool(4, batch_size=2, seed=0, launcher=Threads(Walk, 4), **files)
    pool.async_reset()
    for _ in range(80):
        pool.send(np.ones((2, 2)), pool.recv()[-1]["env_id"])
    pool.close()
    assert_lived_as_logged(*files.values())


def test_one_env(files):
    with BridgeEnv(launcher=Threads(Walk), **files) as env:
        env.reset(seed=0)
        for _ in range(60):
            if any(env.step(np.ones(2))[2:4]):
                env.reset()
    assert_lived_as_logged(*files.values())
