"""Collects what the envs give during one request, and makes the reply."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwire._wire import columns, values
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.layout import Layout

_MAX_DROPPED = 100
_NO_REWARD = array("d", [0.0])


class Sheet:
    """Everything is copied as it is given, since envs reuse their arrays and dicts."""

    def __init__(self, layout: Layout, size: int) -> None:
        self.layout, self.size = layout, size
        self.depth = values.MAX_DEPTH
        self.compress = False
        self._own: list[Any] = [
            np.zeros((size, *leaf.shape), leaf.dtype) if leaf.fixed else [None] * size
            for leaf in layout.leaves
        ]
        self._placed: list[Any] = [own if type(own) is list else None for own in self._own]
        self._dropped: list[str] = []
        self._reported = 0
        self._memory: Any = None
        self._shared: dict[tuple[int, ...], list[Any]] = {}
        self.begin(1, None, None)

    def begin(self, length: int, into: list[int] | None, memory: Any) -> None:
        count = self.size * length
        self.rewards = _NO_REWARD * count
        self.terminated, self.truncated = bytearray(count), bytearray(count)
        self.infos: list[Any] | None = None
        self.finals: list[m.Final] | None = None
        self.columns = self._own if into is None else self._columns_in(memory, tuple(into))

    def _columns_in(self, memory: Any, offsets: tuple[int, ...]) -> list[Any]:
        if memory is not self._memory:
            self._memory, self._shared = memory, {}
        if offsets not in self._shared:
            self._shared[offsets] = [
                np.ndarray(own.shape, own.dtype, memory, offset) if leaf.fixed else own
                for leaf, own, offset in zip(self.layout.leaves, self._own, offsets, strict=True)
            ]
        return self._shared[offsets]

    def put(self, env: int, observation: Any) -> None:
        parts = self.layout.split(observation)
        for leaf, column, part in zip(self.layout.leaves, self.columns, parts, strict=True):
            column[env] = leaf.conform(part) if leaf.fixed else values.pack(part, self.depth)

    def put_all(self, observations: Any) -> None:
        parts = self.layout.split(observations)
        for leaf, column, part in zip(self.layout.leaves, self.columns, parts, strict=True):
            if leaf.fixed:
                column[:] = leaf.conform(part, (self.size,))
            else:
                column[:] = [values.pack(value, self.depth) for value in part]

    def put_info(self, env: int, info: Any) -> None:
        if self.infos is None:
            self.infos = [None] * self.size
        self.infos[env] = self._pack_info(info)

    def put_final(self, env: int, observation: Any, info: Any) -> None:
        self.layout.check(observation)
        if self.finals is None:
            self.finals = []
        packed = values.pack(observation, self.depth)
        self.finals.append(m.Final(env, packed, self._pack_info(info or {})))

    def _pack_info(self, info: Any) -> Any:
        if not isinstance(info, dict):
            raise TypeError(f"the env's info is a {type(info).__name__}, and must be a dict")
        return values.pack_info(info, self._drop, self.depth)

    def _drop(self, key: str) -> None:
        if key not in self._dropped and len(self._dropped) < _MAX_DROPPED:
            self._dropped.append(key)

    def result(self, request: m.Advance) -> tuple[m.Result, Sequence[Buffer]]:
        result = m.Result(seq=request.seq, infos=self.infos, finals=self.finals)
        if type(request) is not m.Reset:
            self.fill(result)
        if len(self._dropped) > self._reported:
            result.dropped, self._reported = self._dropped[self._reported :], len(self._dropped)
        if request.quiet:
            return result, ()
        if self.columns is not self._own:
            result.observations = self._placed
            return result, ()
        result.observations, buffers = columns.pack_observations(self._own, self.compress)
        return result, buffers

    def fill(self, outcome: m.Outcome) -> None:
        outcome.rewards = self.rewards.tobytes()
        outcome.terminated, outcome.truncated = bytes(self.terminated), bytes(self.truncated)
