"""Frames: the fixed layout of a step's request and reply, with the feature `columns`.

A frame begins with four zero bytes, where any other message has its header's length. Both sides
work out the layout from the client's spaces and its number of envs. docs/protocol.md is the
specification.
"""

import math
import struct
from functools import lru_cache
from typing import Any

import msgspec

from stepwire._errors import ProtocolError
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import decode, parse_dtype
from stepwire._wire.layout import Layout
from stepwire._wire.schemas import Node

MARK = bytes(4)
# The mark, the size of the extras, seq, seconds, and whether the observations are in the batch.
REPLY_HEAD = struct.Struct("<4xIQd?7x")
_CUT_SHORT = "a request's frame is cut short"
_SEEDS = msgspec.msgpack.Decoder(list[Any])


class Extras(msgspec.Struct, omit_defaults=True):
    """What a reply holds beyond its columns. Most replies have none."""

    schemas: list[Node] = msgspec.field(default_factory=list, name="shapes")
    observations: list[bytes | int | m.Compressed | list[Any] | None] | None = None
    infos: list[Any] | None = None
    finals: list[m.Final] | None = None
    earlier: m.Earlier | None = None
    saved_states: list[tuple[int, Any]] | None = m.saved_states_field()
    fingerprints: list[m.Fingerprint] | None = None
    errors: list[tuple[int, str]] | None = None
    agent_ends: list[m.AgentEnd] | None = None
    others: list[tuple[int, Any]] | None = None
    dropped: list[str] | None = None
    notices: list[str] | None = None


EXTRAS = msgspec.msgpack.Decoder(Extras)


def reply_widths(length: int, digested: bool) -> dict[str, int]:
    """The columns that every reply has, in a frame's order, each with its bytes for one env."""
    return {
        "rewards": 8 * length,
        "terminated": length,
        "truncated": length,
        "info_schemas": 1,
        "final_schemas": 1,
        "final_info_schemas": 1,
        "digests": digests.record_type(length).itemsize * digested,
    }


class RequestFrames:
    """Writes and reads the steps and chunks of one client, if its actions are all arrays."""

    def __init__(self, size: int, observations: Layout, actions: Layout) -> None:
        # The mark, a chunk's length, seq, autoreset, quiet, spin, whether `into` follows, the ops
        # and the actions' dtypes.
        self._head = struct.Struct(f"<4xIQ????{size}s{4 * len(actions.leaves)}s")
        self._into = struct.Struct(f"<{len(observations.leaves)}Q")
        self._counts = [size * math.prod(leaf.shape) for leaf in actions.leaves]
        self._all_step = bytes([m.STEP]) * size
        self._places = lru_cache(maxsize=16)(self._find_places)

    def write(self, request: Any) -> bytes:
        """Any request that has no frame is written as msgpack."""
        if type(request) is m.Step:
            length, autoreset, tail = 0, request.autoreset, b""
        elif type(request) is m.Chunk and not (request.success_keys or request.every_step):
            length, autoreset = request.length, False
            tail = request.reset_if + (m.to_msgpack(request.seeds) if request.seeds else b"")
        else:
            return m.pack_message(request)
        dtypes, into = "", request.into
        data = self._into.pack(*into) if into else b""
        for column in request.actions:
            dtypes += column.dtype.ljust(4, "\0")
            data += column.data
        ops = request.ops or self._all_step
        flags = autoreset, request.quiet, request.spin, into
        return self._head.pack(length, request.seq, *flags, ops, dtypes.encode()) + data + tail

    def _find_places(
        self, dtypes: bytes, length: int, placed: bool
    ) -> tuple[list[tuple[str, slice]], int]:
        """Each action column's dtype and where it lies, and where the last one ends."""
        places, at = [], self._head.size + self._into.size * placed
        for index, count in enumerate(self._counts):
            typestr = dtypes[4 * index : 4 * index + 4].rstrip(b"\0").decode(errors="replace")
            start, at = at, at + count * parse_dtype(typestr).itemsize * (length or 1)
            places.append((typestr, slice(start, at)))
        return places, at

    def read(self, data: Any) -> m.Step | m.Chunk:
        try:
            length, seq, autoreset, quiet, spin, placed, ops, dtypes = self._head.unpack_from(data)
        except struct.error:
            raise ProtocolError(_CUT_SHORT) from None
        places, end = self._places(dtypes, length, placed)
        if end > len(data):
            raise ProtocolError(_CUT_SHORT)
        actions: list[Any] = []
        for typestr, place in places:
            actions.append(m.ActionArray(typestr, data[place]))
        into = list(self._into.unpack_from(data, self._head.size)) if placed else None
        if ops == self._all_step:
            ops = None
        if not length:
            return m.Step(actions, autoreset, seq=seq, ops=ops, into=into, quiet=quiet, spin=spin)
        reset_if, rest = bytes(data[end:][: len(self._all_step)]), data[end + len(self._all_step) :]
        if len(reset_if) < len(self._all_step):
            raise ProtocolError(_CUT_SHORT)
        seeds = decode(_SEEDS, rest) if rest else None
        return m.Chunk(
            actions, length, reset_if, seeds, seq=seq, ops=ops, into=into, quiet=quiet, spin=spin
        )
