"""Small envs whose every output can be predicted."""

import copy
import os
import time
from collections import OrderedDict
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


# Values that an info may hold. Under one key, any of the first few can be batched with any other.
_NUMBERS = [int, float, np.float64, np.float32, np.int16, np.uint8]
_OTHERS = [
    lambda n: bool(n % 2),
    lambda n: np.bool_(n % 2),
    lambda n: np.float16(n),
    lambda n: np.complex64(n + 1j),
    lambda n: None,
    lambda n: f"text {n}",
    lambda n: np.full((2, 3), n, np.int32).T,
    lambda n: np.array(n, ">f4"),
    lambda n: np.zeros(0),
    lambda n: (n, np.float32(n), [None, 0.5]),
    lambda n: [n] * (n % 3),
    lambda n: np.frombuffer(b"\1\0\x80\x7f", np.float32)[0],  # a signalling NaN
]


class Informer(Sampler):
    """Its infos' keys, order, types and nesting change from step to step, and from slot to slot.

    With `wild`, one key also holds values that a Gymnasium vector env cannot batch together.
    """

    def __init__(self, seed=0, wild=False, **arguments):
        super().__init__(**arguments)
        self.chance, self.wild, self.habit = np.random.default_rng(seed), wild, seed

    def _info(self, depth=2):
        # Half of the time it keeps the last shape, with other numbers.
        self.habit += depth == 2 and bool(self.chance.random() < 0.5)
        form, info = np.random.default_rng([self.habit % 23, depth]), {}
        for at in form.permutation(len(_OTHERS) + 4)[: form.integers(5)].tolist():
            number = int(self.chance.integers(100))
            if at < len(_OTHERS):
                info[f"kind {at}"] = _OTHERS[at](number)
            elif at == len(_OTHERS) and depth:
                info["inner"] = self._info(depth - 1)
            else:
                info[f"number {at % 2}"] = _NUMBERS[form.integers(len(_NUMBERS))](number)
        if self.wild:
            kinds = [*_OTHERS, lambda n: 1 << 70 * (n % 2), lambda n: OrderedDict(b=n, a={})]
            info["wild"] = kinds[self.chance.integers(len(kinds))](int(self.chance.integers(9)))
        return info

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self._info()

    def step(self, action):
        return *super().step(action)[:4], self._info()


def _sorted(action):
    """A copy with sorted keys: SyncVectorEnv sorts an action's, where the bridge keeps them."""
    if isinstance(action, dict):
        return {key: _sorted(action[key]) for key in sorted(action)}
    return tuple(map(_sorted, action)) if type(action) is tuple else copy.deepcopy(action)
