"""Small envs whose every output can be predicted."""

import copy
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step in the episode, pays `reward`, and ends at `length` with these flags."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3, terminated=True, truncated=False, reward=1.0):
        self.length, self.flags, self.reward = length, (terminated, truncated), reward
        self.t = self.steps = self.resets = 0
        self.last_action = self.last_seed = self.last_options = None
        self.pid = os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last_seed, self.last_options = 0, seed, options
        self.resets += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        self.last_action = action
        flags = self.flags if self.t >= self.length else (False, False)
        return np.full(1, self.t, np.float32), self.reward, *flags, {}


class Troubled(Counter):
    """A Counter that can be told, through `trouble`, what to do on its next step or reset.

    "raise", "exit", or the path of a file that it creates, and is frozen until that is deleted.
    """

    trouble = None

    def _act_up(self):
        trouble, self.trouble = self.trouble, None
        if trouble == "raise":
            raise ZeroDivisionError("the simulator fell over")
        if trouble == "exit":
            os._exit(3)
        if trouble:
            Path(trouble).touch()
            while Path(trouble).exists():
                time.sleep(0.01)

    def reset(self, **arguments):
        self._act_up()
        return super().reset(**arguments)

    def step(self, action):
        self._act_up()
        return super().step(action)


class Sampler(gymnasium.Env):
    """Draws everything from its np_random, for any spaces, and echoes each action in its info."""

    def __init__(self, observation_space=None, action_space=None, ends=0.2):
        default = spaces.Box(-1, 1, (3,), np.float32)
        self.observation_space = copy.deepcopy(
            default if observation_space is None else observation_space
        )
        self.action_space = copy.deepcopy(default if action_space is None else action_space)
        self.ends = ends
        self.history = []

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.history.append(("reset", seed, copy.deepcopy(options)))
        return self._observe(), {"start": self.np_random.random()}

    def step(self, action):
        action = _sorted(action)
        self.history.append(("step", action))
        terminated, truncated, chatty = (
            self.np_random.random(3) < [self.ends, self.ends, 0.5]
        ).tolist()
        info = {"took": [action], "deep": {"n": len(self.history)}} if chatty else {}
        return self._observe(), self.np_random.normal(), terminated, truncated, info


def _sorted(action):
    """A copy with sorted keys: SyncVectorEnv sorts an action's, where the bridge keeps them."""
    if isinstance(action, dict):
        return {key: _sorted(action[key]) for key in sorted(action)}
    return tuple(map(_sorted, action)) if type(action) is tuple else copy.deepcopy(action)
