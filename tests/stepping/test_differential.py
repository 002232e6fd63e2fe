"""The bridge against SyncVectorEnv and DummyVecEnv, bit for bit."""

import contextlib
import copy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import strategies
from tests.helpers.envs import Informer, Sampler
from tests.helpers.support import address, assert_same, log_rows
from tests.helpers.threads import Threads

STEPS = 12
runs = st.fixed_dictionaries(
    {
        "ends": st.lists(st.sampled_from([0, 0.2, 0.6, 1]), min_size=1, max_size=4),
        "clients": st.integers(1, 3),
        "seed": st.integers(0, 1 << 40),
        "informer": st.booleans(),  # whether infos change their keys, types and nesting
        "verify": st.booleans(),
        "compression": st.sampled_from([None, "lz4"]),
    }
)


@contextlib.contextmanager
def both(adapter, oracle, link, observations, actions, run, **shared):
    makers = [partial(Sampler, observations, actions, ends) for ends in run["ends"]]
    if run["informer"]:
        spaces = {"observation_space": observations, "action_space": actions}
        wild = adapter is BridgeVecEnv
        makers = [
            partial(Informer, run["seed"] + slot // 2, wild, ends=ends, **spaces)
            for slot, ends in enumerate(run["ends"])
        ]
    launcher = Threads(makers, min(run["clients"], len(makers)))
    options = {name: run[name] for name in ("verify", "compression")}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        bridge = adapter(
            listen=address(link), launcher=launcher, episode_log=log, **options, **shared
        )
        with contextlib.closing(bridge), contextlib.closing(oracle(makers, **shared)) as local:
            yield bridge, local, log


class Tally:
    """The log that a run should leave, worked out from what the oracle returned."""

    def __init__(self, count):
        self.rewards, self.rows, self.step = [[] for _ in range(count)], [], 0

    def add(self, rewards, ends, idle):
        self.step += 1
        for slot in np.flatnonzero(~idle).tolist():
            mine = self.rewards[slot]
            mine.append(float(rewards[slot]))
            if ends[slot]:
                number = 1 + sum(row[1] == slot for row in self.rows)
                total = float(f"{np.cumsum(mine)[-1]:.6f}")
                self.rows.append((self.step, slot, number, total, len(mine)))
                mine.clear()


@pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
@settings(max_examples=20)
@given(strategies.any_space, strategies.any_space, runs)
def test_gymnasium_adapter_equals_sync_vector_env(link, mode, observations, actions, run):
    pair = both(
        BridgeVectorEnv, SyncVectorEnv, link, observations, actions, run, autoreset_mode=mode
    )
    with pair as (bridge, local, log):
        count, random = local.num_envs, np.random.default_rng(run["seed"])
        assert bridge.observation_space == local.observation_space
        assert bridge.action_space == local.action_space
        assert bridge.action_space.seed(run["seed"]) == local.action_space.seed(run["seed"])
        kept, tally, ended = [], Tally(count), np.zeros(count, bool)

        def each(name, *args, **kwargs):
            kept.append(
                [
                    getattr(e, name)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
                    for e in (bridge, local)
                ]
            )
            return kept[-1][1]

        each("reset", seed=run["seed"], options={"level": (1, 2.5)})
        for _ in range(STEPS):
            mask = (random.random(count) < 0.1) | (ended & (mode == AutoresetMode.DISABLED))
            if mask.any():
                seeds = [None if random.random() < 0.5 else slot for slot in range(count)]
                each("reset", seed=seeds, options={"reset_mask": mask})
                ended = ended & ~mask
                for slot in np.flatnonzero(mask):
                    tally.rewards[slot].clear()
            _, rewards, terminated, truncated, _ = each("step", local.action_space.sample())
            tally.add(rewards, terminated | truncated, ended & (mode == AutoresetMode.NEXT_STEP))
            ended = terminated | truncated
        # Each env was given the same actions and seeds, and reset as often.
        each("get_attr", "history")
        # Compared only now, so that a later step would have spoiled an array that it reused.
        for ours, theirs in kept:
            assert_same(ours, theirs)
        assert log_rows(log) == tally.rows


@settings(max_examples=20)
@given(strategies.sb3_space, strategies.fixed, runs)
def test_sb3_adapter_equals_dummy_vec_env(link, observations, actions, run):
    with both(BridgeVecEnv, DummyVecEnv, link, observations, actions, run) as (bridge, local, log):
        assert (bridge.observation_space, bridge.action_space) == (observations, actions)
        actions.seed(run["seed"])
        kept, episodes = [], []
        for step in range(STEPS):
            if step % 8 == 0:
                for env in (bridge, local) if step == 0 else ():
                    env.seed(run["seed"])
                    env.set_options({"level": 3})
                kept.append((bridge.reset(), local.reset()))
            batch = np.array([actions.sample() for _ in range(local.num_envs)])
            ours, theirs = bridge.step(batch.copy()), local.step(batch)
            episodes += [ours[3][slot].pop("episode") for slot in np.flatnonzero(theirs[2])]
            kept += [(ours, theirs), copy.deepcopy((bridge.reset_infos, local.reset_infos))]
        for ours, theirs in [*kept, (bridge.get_attr("history"), local.get_attr("history"))]:
            assert_same(ours, theirs)
        assert [(e["r"], e["l"]) for e in episodes] == [row[3:] for row in log_rows(log)]
