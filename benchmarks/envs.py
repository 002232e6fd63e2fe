"""The envs that are stepped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIZES = {
    "17 floats": spaces.Box(-np.inf, np.inf, (17,), np.float32),
    "84x84x4": spaces.Box(0, 255, (84, 84, 4), np.uint8),
    "2x224x224x3": spaces.Box(0, 255, (2, 224, 224, 3), np.uint8),
}


class NearFree(gymnasium.Env[Any, Any]):
    """Does no work, so that all the time goes to moving its data. Episodes last 1,000 steps."""

    action_space = spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, size: str) -> None:
        self.observation_space = SIZES[size]
        self.observation = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return self.observation, {}

    def step(self, action: Any) -> Any:
        self.t += 1
        return self.observation, 1.0, False, self.t == 1000, {}


class WithInfos(NearFree):
    """With five scalars in each step's info, of the types that MuJoCo and Atari envs give."""

    def step(self, action: Any) -> Any:
        *outcome, _ = super().step(action)
        x = np.float64(self.t)
        return *outcome, {"x": x, "v": x, "forward": x, "cost": np.float32(1), "lives": 3}


class NewKeys(NearFree):
    """Its info has a key that it has never had before, on every step."""

    steps = 0

    def step(self, action: Any) -> Any:
        self.steps += 1
        return *super().step(action)[:4], {f"key {self.steps}": 1.0}


def half_cheetah() -> Any:
    return gymnasium.make("HalfCheetah-v5")


def atari(game: str = "Breakout", preprocess: bool = True) -> Any:
    """As it is usually trained on: 84x84 grey, four frames skipped and four stacked."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if not preprocess:
        return gymnasium.make(f"ALE/{game}-v5")
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


ENVS: dict[str, Callable[[], Any]] = {
    "17 floats": partial(NearFree, "17 floats"),
    "five infos": partial(WithInfos, "17 floats"),
    "CartPole": partial(gymnasium.make, "CartPole-v1"),
    "Pendulum": partial(gymnasium.make, "Pendulum-v1"),
    "HalfCheetah": half_cheetah,
    "84x84x4": partial(NearFree, "84x84x4"),
    "2x224x224x3": partial(NearFree, "2x224x224x3"),
}
