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


class ReplyBuilder:
    """Everything is copied as it is given, since envs reuse their arrays and dicts.

    The reply is made of views of what the envs write to, so that a usual step has nothing to pack.
    """

    def __init__(self, layout: Layout, size: int, depth: int, compress: bool) -> None:
        self.layout, self.size, self.depth = layout, size, depth
        self._compress = compress
        self._own: list[Any] = [
            np.zeros((size, *leaf.shape), leaf.dtype) if leaf.fixed else [None] * size
            for leaf in layout.leaves
        ]
        self._packed = columns.pack_observations(self._own, compress=False)
        self._placed: list[Any] = [own if type(own) is list else None for own in self._own]
        self._dropped: list[str] = []
        self._memory: Any = None
        self._shared: dict[tuple[int, ...], list[Any]] = {}
        self._reported = 0
        self._resize(1)

    def begin(self, length: int, into: list[int] | None, memory: Any) -> None:
        if length != self._length:
            self._resize(length)
        self.rewards[:] = self._no_rewards
        self.terminated[:] = self.truncated[:] = self._no_flags
        reply = self.reply
        reply.infos = reply.finals = reply.dropped = None
        self.columns = self._own if into is None else self._columns_in(memory, tuple(into))

    def _resize(self, length: int) -> None:
        count = self.size * length
        self._no_rewards, self._no_flags = array("d", bytes(8 * count)), bytes(count)
        self.rewards = self._no_rewards[:]
        self.terminated, self.truncated = bytearray(count), bytearray(count)
        self.outcome: dict[str, Any] = {
            "rewards": memoryview(self.rewards).cast("B"),
            "terminated": self.terminated,
            "truncated": self.truncated,
        }
        self.reply = m.Result(seq=0, **self.outcome)
        self._length = length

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
        reply = self.reply
        if reply.infos is None:
            reply.infos = [None] * self.size
        reply.infos[env] = self._pack_info(info)

    def put_final(self, env: int, observation: Any, info: Any) -> None:
        self.layout.check(observation)
        reply = self.reply
        if reply.finals is None:
            reply.finals = []
        try:
            packed = values.pack(observation, self.depth)
        except values.CannotTravel:  # it is only like an array, as a tensor or LazyFrames is
            pairs = zip(self.layout.leaves, self.layout.split(observation), strict=True)
            parts = [np.asarray(part) if leaf.fixed else part for leaf, part in pairs]
            packed = values.pack(self.layout.join(parts), self.depth)
        reply.finals.append(m.Final(env, packed, self._pack_info(info or {})))

    def _pack_info(self, info: Any) -> Any:
        if not isinstance(info, dict):
            raise TypeError(f"the env's info is a {type(info).__name__}, and must be a dict")
        return values.pack_info(info, self._drop, self.depth)

    def _drop(self, key: str) -> None:
        if key not in self._dropped and len(self._dropped) < _MAX_DROPPED:
            self._dropped.append(key)

    def finish(self, request: m.Advance) -> Sequence[Buffer]:
        """Complete the reply. Returns the raw buffers that follow it."""
        reply = self.reply
        reply.seq = request.seq
        if self._dropped:
            reply.dropped = self._dropped[self._reported :] or None
            self._reported = len(self._dropped)
        buffers: Sequence[Buffer] = ()
        if request.quiet:
            reply.observations = []
        elif request.into is not None:
            reply.observations = self._placed
        elif self._compress:
            reply.observations, buffers = columns.pack_observations(self._own, compress=True)
        else:
            reply.observations, buffers = self._packed
        return buffers
