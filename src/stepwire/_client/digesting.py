"""Digests what one env takes and gives, right beside it, for verification and replay."""

import struct
from typing import Any

from stepwire._wire import values
from stepwire._wire.digests import HASHES, SUB_STEP, digest
from stepwire._wire.layout import Layout

_NO_STEP = SUB_STEP.pack(0.0, False, False)


class DigestingEnv:
    """Stands in for an env's `step` and `reset`, and owns the digests of the open request."""

    def __init__(self, env: Any, observations: Layout, actions: Layout, replay: bool) -> None:
        self._env, self._observations, self._actions = env, observations, actions
        self._replay = replay
        self.begin()

    def begin(self) -> None:
        self._action = self._observation = self._final = 0
        self._steps = b""
        self.generator: Any = None  # the env's random state before its reset, if it had one

    def step(self, action: Any) -> Any:
        self._action = digest(self._actions, action, self._action, False)
        result = self._env.step(action)
        try:
            observation, reward, terminated, truncated, _ = result
            self._steps += SUB_STEP.pack(reward, terminated, truncated)
        except (TypeError, ValueError, struct.error):
            return result  # for the caller to say what is wrong with it
        self._observation = digest(self._observations, observation)
        return result

    def reset(self, **arguments: Any) -> Any:
        if self._steps:
            self._final = self._observation
        if self._replay:
            self.generator = values.PLAIN.pack(self._env.unwrapped.np_random)
        result = observation, _ = self._env.reset(**arguments)
        self.saw(observation)
        return result

    def saw(self, observation: Any) -> None:
        self._observation = digest(self._observations, observation)

    def record(self, length: int) -> bytes:
        hashes = HASHES.pack(self._action, self._observation, self._final)
        return hashes + (self._steps or _NO_STEP * length)
