"""Sheets: the memory into which a client writes what its envs give, a column for each field."""

import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from stepwire._client.serving.earlier import EarlierSteps
from stepwire._wire import frames
from stepwire._wire import messages as m
from stepwire._wire.arrays import raw_bytes
from stepwire._wire.layout import Layout


class Sheet:
    """Views of the columns that every reply has. In this order they are a frame's fixed part."""

    def __init__(
        self,
        memory: Any,
        at: Mapping[str, int],
        observations: list[Any],
        size: int,
        length: int,
        digested: bool,
    ) -> None:
        """`observations` has an array for each fixed leaf, and a list for any other."""
        widths = frames.reply_widths(length, digested)
        places = [slice(at[name], at[name] + size * width) for name, width in widths.items()]
        self.fixed = [memoryview(memory)[place] for place in places]
        rewards, terminated, truncated, *schemas, self.digests = self.fixed
        self.outcomes: Any = rewards.cast("d"), terminated, truncated
        self.info_schemas, self.final_schemas, self.final_info_schemas = schemas
        self.length, self.observations = length, observations
        self.raw = [
            raw_bytes(each) for each in observations if type(each) is not list and each.size
        ]
        # The arguments of a `map` that zeroes what a request may leave unwritten.
        zeros = [bytes(len(view)) for view in self.fixed[:-1]]
        self.clearing: Any = memory.__setitem__, places[:-1], zeros

    @staticmethod
    def private(layout: Layout, size: int, length: int, digested: bool) -> "Sheet":
        """In this process's own memory, from where the reply goes on the link."""
        widths = frames.reply_widths(length, digested)
        *starts, total = accumulate((size * width for width in widths.values()), initial=0)
        observations = [
            np.zeros((size, *leaf.shape), leaf.dtype) if leaf.fixed else [None] * size
            for leaf in layout.leaves
        ]
        memory, at = bytearray(total), dict(zip(widths, starts, strict=True))
        sheet = Sheet(memory, at, observations, size, length, digested)
        sheet.fixed, sheet.clearing = [memoryview(memory)], _all_of(memory)
        return sheet


def _all_of(memory: bytearray) -> Any:
    return memory.__setitem__, [slice(None)], [bytes(len(memory))]


class TableSheet(Sheet):
    """A client's rows of the table, which also has room for infos and final observations."""

    def __init__(
        self, memory: Any, laid: m.Table, layout: Layout, size: int, digested: bool
    ) -> None:
        observations = [
            np.ndarray((size, *leaf.shape), leaf.dtype, memory, offset)
            for leaf, offset in zip(layout.leaves, laid.observations, strict=True)
        ]
        super().__init__(memory, laid.at, observations, size, laid.length or 1, digested)
        self._memory, self._at = memory, laid.at
        self._info_bytes, self._final_bytes = laid.info_bytes, laid.final_bytes
        self._seconds: Any = memoryview(memory)[laid.at["seconds"] :][:8].cast("d")
        self._infos = memoryview(memory)[laid.at["infos"] :]
        self._put_infos = struct.Struct(f"{laid.info_bytes}s" * size).pack_into

    def put(
        self,
        seconds: float,
        infos: Sequence[bytes],
        finals: Mapping[int, tuple[bytes, bytes]],
        earlier: EarlierSteps | None,
    ) -> bool:
        """Write the rest of the reply. Returns False if a row is too long for its room."""
        self._seconds[0] = seconds
        if any(infos):
            if max(map(len, infos)) > self._info_bytes:
                return False
            self._put_infos(self._infos, 0, *infos)
        for env, (observation, info) in finals.items() if finals else ():
            if len(observation) > self._final_bytes or len(info) > self._info_bytes:
                return False
            self._write("finals", env * self._final_bytes, observation)
            self._write("final_infos", env * self._info_bytes, info)
        if earlier is not None:
            self._write("successes", 0, earlier.successes)
        return True

    def _write(self, column: str, offset: int, data: bytes | bytearray) -> None:
        start = self._at[column] + offset
        self._memory[start : start + len(data)] = data
