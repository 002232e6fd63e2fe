"""Memory for large batches. Clients on shm:// write into it, and ws:// receives into it.

A slab is reused only once every array that was made from it is gone. Any view of an array, a
torch tensor included, keeps it alive.
"""

import contextlib
import logging
import mmap
import weakref
from itertools import accumulate
from typing import Any

import numpy as np

from stepwire._links import forks
from stepwire._links.region import Region
from stepwire._wire.layout import Layout
from stepwire._wire.observations import INLINE_BYTES

log = logging.getLogger("stepwire")

_MOST_SLABS = 4
_MOST_BYTES = 1 << 30
_ALIGN = 64


class BatchBuffers:
    """It owns the slabs, and knows which of them the trainer still holds."""

    def __init__(self, layout: Layout, num_envs: int, region: Region | None) -> None:
        self._leaves, self._num_envs = layout.leaves, num_envs
        sizes = [-(-leaf.nbytes * num_envs // _ALIGN) * _ALIGN for leaf in layout.leaves]
        *self._offsets, self._size = accumulate(sizes, initial=0)
        count = min(_MOST_SLABS, _MOST_BYTES // self._size)
        self._lent: list[list[weakref.ref[Any]]] = [[] for _ in range(count + 1)]
        self._known: dict[tuple[int, int], list[int]] = {}
        self._rooms: dict[tuple[int, int], list[memoryview]] = {}
        self._spare = count  # never lent: what lands there is copied
        self._next = self._spare
        self.region = region
        total = self._size * (count + 1)
        if region:
            try:
                region.reserve(total)
                self._memory: Any = region.memory
                forks.keep_private(self._memory, self._lent)
            except OSError as error:
                log.warning("No shared memory for observations (%s); using the socket.", error)
                self.region = None
        if not self.region:
            self._memory = mmap.mmap(-1, total, access=mmap.ACCESS_COPY)

    @classmethod
    def if_large(
        cls, layout: Layout, num_envs: int, region: Region | None
    ) -> "BatchBuffers | None":
        """A small batch is cheaper to send in the message and to allocate anew."""
        with contextlib.suppress(OSError):  # there is no address space for them, so make copies
            if layout.nbytes * num_envs >= INLINE_BYTES:
                return cls(layout, num_envs, region)
        return None

    def choose(self) -> None:
        """Pick the slab for the next batch."""
        slab = 0
        while slab < self._spare and any(map(_alive, self._lent[slab])):
            slab += 1
        self._next = slab

    def offsets(self, first_slot: int, slab: int | None = None) -> list[int]:
        """Where each leaf's rows from that slot on lie, by default in the chosen slab."""
        key = self._next if slab is None else slab, first_slot
        if key not in self._known:
            self._known[key] = [
                key[0] * self._size + offset + leaf.nbytes * first_slot
                for leaf, offset in zip(self._leaves, self._offsets, strict=True)
            ]
        return self._known[key]

    def rooms(self, rows: slice) -> list[memoryview]:
        """The bytes of those rows in the chosen slab, or none if that is not going to be read."""
        if self._next == self._spare and not self.region:
            return []
        key = self._next, rows.start
        if key not in self._rooms:
            edges = zip(self.offsets(rows.start), self.offsets(rows.stop), strict=True)
            view = memoryview(self._memory)
            self._rooms[key] = [view[start:stop] for start, stop in edges if start < stop]
        return self._rooms[key]

    def first_offsets(self, first_slot: int) -> list[int]:
        """`offsets` in the first slab."""
        return self.offsets(first_slot, 0)

    def copy_out(self, rows: slice, parts: list[Any]) -> list[Any]:
        """A reply's observations, with the bytes of those that it wrote into the chosen slab."""
        starts, stops = self.offsets(rows.start), self.offsets(rows.stop)
        return [
            self._memory[start:stop] if part is None else part
            for part, start, stop in zip(parts, starts, stops, strict=True)
        ]

    def take(self) -> list[Any]:
        """The chosen slab, as an array for each fixed leaf."""
        columns: list[Any] = []
        lent = self._lent[self._next] = []
        for index, offset in enumerate(self.offsets(0)):
            leaf, column = self._leaves[index], None
            if leaf.fixed:
                column = np.ndarray((self._num_envs, *leaf.shape), leaf.dtype, self._memory, offset)
                lent.append(weakref.ref(column))
                if self._next == self._spare:
                    column = column.copy() if self.region else np.empty_like(column)
            columns.append(column)
        return columns


def _alive(reference: "weakref.ref[Any]") -> bool:
    return reference() is not None
