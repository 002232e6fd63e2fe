"""The envs that are stepped."""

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
