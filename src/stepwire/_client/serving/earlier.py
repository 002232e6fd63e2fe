"""Collects what a chunk's sub-steps before the last give, for the feature `sub_steps`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._wire import messages as m
from stepwire._wire.digests import digest
from stepwire._wire.layout import Layout
from stepwire._wire.observations import pack_observations
from stepwire._wire.sub_steps import success_in
from stepwire._wire.values import Codec


class EarlierSteps:
    """It owns copies of what one chunk asks for, with a row for each env and earlier sub-step."""

    def __init__(
        self,
        request: m.Chunk,
        size: int,
        layout: Layout,
        codec: Codec,
        pack_info: Callable[[Any], Any],
        digested: bool,
    ) -> None:
        self._layout, self._codec, self._pack_info = layout, codec, pack_info
        self._keys, self._steps = request.success_keys, request.length - 1
        self._digests_observations = digested and request.every_step
        self._keeps_observations = request.every_step and not request.quiet
        count = size * self._steps
        self.successes, self._digests = bytearray(count), [0] * size
        self._columns: list[Any] = []
        self._infos: list[Any] = []
        if self._keeps_observations:
            self._infos = [None] * count
            self._columns = [
                np.zeros((count, *leaf.shape), leaf.dtype) if leaf.fixed else [None] * count
                for leaf in layout.leaves
            ]

    def put(self, env: int, sub_step: int, observation: Any, info: Any) -> None:
        if sub_step == self._steps:  # the reply itself has the last one
            return
        row, layout = env * self._steps + sub_step, self._layout
        if info and isinstance(info, dict):
            self.successes[row] = success_in(info, self._keys)
        if self._digests_observations:
            self._digests[env] = digest(layout, observation, self._digests[env])
        if self._keeps_observations:
            parts = layout.split(observation)
            for leaf, column, part in zip(layout.leaves, self._columns, parts, strict=True):
                column[row] = leaf.conform(part) if leaf.fixed else self._codec.pack(part)
            if info:
                self._infos[row] = self._pack_info(info)

    def digest(self, env: int) -> int:
        successes = self.successes[env * self._steps : (env + 1) * self._steps]
        return xxh3_64_intdigest(successes, self._digests[env])

    def finish(self, compress: bool) -> m.Earlier | None:
        """None if there is nothing to tell."""
        if not self._keeps_observations:
            return m.Earlier(bytes(self.successes)) if any(self.successes) else None
        entries, buffers = pack_observations(self._columns, compress)
        return m.Earlier(bytes(self.successes), entries, list[Any](buffers), self._infos)
