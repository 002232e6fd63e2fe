"""Digests what one env takes and gives, right beside it, for verification and replay."""

import struct
from collections.abc import Callable
from typing import Any

from numpy import ndarray
from xxhash import xxh3_64_intdigest as _hash

from stepwire._client.fingerprints.taking import Fingerprinter
from stepwire._wire import messages as m
from stepwire._wire.digests import HASHES, SMALL, SUB_STEP, digest
from stepwire._wire.layout import Layout

_NO_STEP = SUB_STEP.pack(0.0, False, False)


class DigestingEnv:
    """Stands in for an env's `step` and `reset`, and owns the digests of the open request."""

    def __init__(
        self,
        env: Any,
        observations: Layout,
        actions: Layout,
        save: Callable[[], Any],
        fingerprinter: Fingerprinter | None,
    ) -> None:
        """`save` gives what a replay must restore before a reset, or None."""
        self._env, self._observations, self._actions = env, observations, actions
        # With these, the usual values are digested without a call of `digest`.
        self._action_is_plain, plain = actions.plain is not None, observations.plain
        self._small_dtype = plain.dtype if plain and plain.nbytes < SMALL else None
        self._save, self._fingerprinter = save, fingerprinter
        self.fingerprint: m.Fingerprint | None = None  # from just after its last reset
        self.begin()

    def begin(self) -> None:
        self._action = self._observation = self._final = 0
        self.earlier = 0  # the digest of what a chunk tells of its sub-steps before the last
        self._steps = b""
        self.generator: Any = None  # the env's saved state from before its reset, if it had one

    def step(self, action: Any) -> Any:
        if self._action_is_plain:
            self._action = _hash(action.tobytes(), self._action)
        else:
            self._action = digest(self._actions, action, self._action, False)
        result = self._env.step(action)
        try:
            observation, reward, terminated, truncated, _ = result
            self._steps += SUB_STEP.pack(reward, terminated, truncated)
        except (TypeError, ValueError, struct.error):
            return result  # for the caller to say what is wrong with it
        if type(observation) is ndarray and observation.dtype is self._small_dtype:
            self._observation = _hash(observation.tobytes())
        else:
            self._observation = digest(self._observations, observation)
        return result

    def reset(self, **arguments: Any) -> Any:
        if self._steps:
            self._final = self._observation
        self.generator = self._save()
        if self._fingerprinter:
            result, self.fingerprint = self._fingerprinter.across(self._env.reset, arguments)
        else:
            result = self._env.reset(**arguments)
        if isinstance(result, (tuple, list)) and len(result) == 2:  # else the caller says so
            self.saw(result[0])
        return result

    def saw(self, observation: Any) -> None:
        self._observation = digest(self._observations, observation)

    def record(self, length: int) -> bytes:
        hashes = HASHES.pack(self._action, self._observation, self._final ^ self.earlier)
        return hashes + (self._steps or _NO_STEP * length)
