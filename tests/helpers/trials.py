"""Envs whose success is rare and brief."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.helpers.envs import Sampler

LIMIT = 16
ROBOT = spaces.Dict(
    arm=spaces.Box(-1, 1, (2,), np.float32),
    camera=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    task=spaces.Text(9),
)


class Robot(Sampler):
    def __init__(self):
        super().__init__(ROBOT, ends=0.06)

    def _observe(self):
        """Mostly black, so that it can be compressed."""
        camera = np.zeros((40, 40, 3), np.uint8)
        camera[0] = self.np_random.integers(256, size=(40, 3))
        arm = self.np_random.random(2, np.float32)
        return {"arm": arm, "camera": camera, "task": f"task{self.np_random.integers(99)}"}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": bool(result[1] > 1), "paid": result[1]} if result[1] > 0 else {}


class FlyBy(gymnasium.Env):
    """A point passes along a line, and succeeds only for the one step that it is at the goal.

    It mentions success only when it has some, and writes each observation over the last.
    """

    observation_space = spaces.Box(-99, 99, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, terminates=False):
        self.terminates, self.state = terminates, np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0, self.np_random.integers(2, 25), self.np_random.random()
        return self.state, {}

    def step(self, action):
        self.state[0] += action[0]
        there = bool(self.state[0] == self.state[1])
        info = {"success": True} if there else {}
        return self.state, float(there), there and self.terminates, False, info


def in_process(seed, terminates=False):
    """One trial of a policy that always moves on: its first observation, and whether it won."""
    env = FlyBy(terminates)
    start = tuple(env.reset(seed=seed)[0].tolist())
    return start, any(env.step(np.ones(1, np.float32))[4] for _ in range(LIMIT))
