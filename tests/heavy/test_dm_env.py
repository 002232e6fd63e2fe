"""Real dm_env environments, against their own time steps. `make test-envs` runs it."""

import os
import signal

import dm_env
import numpy as np
import pytest
from dm_control import suite
from dm_env import specs
from gymnasium import spaces

from stepwire import BridgeError, adapt
from stepwire.gym import BridgeEnv
from stepwire.launch import Local
from tests.helpers.support import assert_same, pids


class Corridor(dm_env.Environment):
    """It ends at a wall, or with a discount after four steps."""

    def seed(self, seed):
        self.np_random = np.random.RandomState(seed)

    def observation_spec(self):
        eyes = specs.Array((2,), np.float32), specs.BoundedArray((), np.int32, 0, 9)
        return {"place": specs.Array((), np.float64), "eyes": eyes}

    def action_spec(self):
        return specs.DiscreteArray(2)

    def _observe(self):
        eyes = self.np_random.rand(2).astype(np.float32), np.array(self.t, np.int32)
        return {"place": np.array(self.place), "eyes": eyes}

    def reset(self):
        self.place, self.t = self.np_random.rand(), 0
        return dm_env.restart(self._observe())

    def step(self, action):
        self.place, self.t = self.place + action, self.t + 1
        if self.place > 3:
            return dm_env.termination(1.0, self._observe())
        return (dm_env.truncation if self.t == 4 else dm_env.transition)(0.5, self._observe())


def seeded_corridor():
    env = Corridor()
    env.seed(5)
    return env


def cartpole(random=None):
    return suite.load("cartpole", "balance", {"time_limit": 0.07, "random": random})


@pytest.mark.parametrize(
    ("make", "make_seeded", "ends"),
    [
        (Corridor, seeded_corridor, {(True, False), (False, True)}),
        (cartpole, lambda: cartpole(5), {(False, True)}),
    ],
    ids=["plain", "dm_control"],
)
def test_it_gives_its_own_time_steps_also_across_a_kill(closing, make, make_seeded, ends):
    env = closing(BridgeEnv(launcher=Local(make), on_client_lost="replay", verify=True))
    local, seen_ends = make_seeded(), set()
    env.action_space.seed(0)

    def compare(seen, timestep):
        for key, value in timestep.observation.items():
            np.testing.assert_equal(seen[key], value)

    compare(env.reset(seed=5)[0], local.reset())
    for step in range(40):
        if step == 17:
            os.kill(*pids(env.server), signal.SIGKILL)
        action = env.action_space.sample()
        (seen, reward, *flags, _), timestep = env.step(action), local.step(action)
        compare(seen, timestep)
        last, discounted = timestep.last(), bool(timestep.discount)
        assert (reward, flags) == (timestep.reward, [last and not discounted, last and discounted])
        if last:
            seen_ends.add(tuple(flags))
            compare(env.reset()[0], local.reset())
    assert seen_ends == ends


def test_its_specs_become_spaces_in_their_order():
    space = adapt(Corridor()).observation_space
    assert_same(list(space), ["place", "eyes"])
    assert space["eyes"][1] == spaces.Box(0, 9, (), np.int32)


def test_a_spec_that_has_no_space_is_refused():
    env = Corridor()
    env.observation_spec = lambda: specs.StringArray(())
    with pytest.raises(BridgeError, match="no Gymnasium space for StringArray"):
        adapt(env)
