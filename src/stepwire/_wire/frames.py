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
from stepwire._wire.arrays import Buffer, decode, parse_dtype
from stepwire._wire.layout import Layout
from stepwire._wire.shapes import Node

MARK = bytes(4)
# The mark, the size of the extras, seq, seconds, and whether the observations are in the batch.
REPLY_HEAD = struct.Struct("<4sIQd?7x")
_SEEDS = msgspec.msgpack.Decoder(list[Any])


class Extras(msgspec.Struct, omit_defaults=True):
    """What a reply holds beyond its columns. Most replies have none."""

    shapes: list[Node] = []
    observations: list[bytes | int | m.Compressed | list[Any] | None] | None = None
    infos: list[Any] | None = None
    finals: list[m.Final] | None = None
    generators: list[tuple[int, Any]] | None = None
    dropped: list[str] | None = None
    notices: list[str] | None = None


EXTRAS = msgspec.msgpack.Decoder(Extras)


def reply_columns(size: int, length: int, digested: bool) -> list[int]:
    """The bytes of the rewards, both flags, the infos' shapes, the finals' and the digests."""
    count, record = size * length, digests.record_type(length).itemsize
    return [8 * count, count, count, size, 2 * size, size * record * digested]


@lru_cache(maxsize=64)
def _dtype_field(typestr: str) -> bytes:
    return typestr.encode().ljust(4, b"\0")


@lru_cache(maxsize=64)
def _read_dtype_field(field: bytes) -> tuple[str, int]:
    typestr = field.rstrip(b"\0").decode(errors="replace")
    return typestr, parse_dtype(typestr).itemsize


class RequestFrames:
    """Writes and reads the steps and chunks of one client, if its actions are all arrays."""

    def __init__(self, size: int, observations: Layout, actions: Layout) -> None:
        # The mark, a chunk's length, seq, autoreset, quiet, spin, whether `into` follows, ops.
        self._head = struct.Struct(f"<4sIQ????{size}s")
        self._into = struct.Struct(f"<{len(observations.leaves)}Q")
        self._counts = [size * math.prod(leaf.shape) for leaf in actions.leaves]
        self._all_step = bytes([m.STEP]) * size

    def write(self, request: m.Step | m.Chunk) -> bytes:
        into, stepping = request.into, isinstance(request, m.Step)
        message: Any = request
        parts = [
            self._head.pack(
                MARK,
                0 if stepping else message.length,
                request.seq,
                stepping and message.autoreset,
                request.quiet,
                request.spin,
                into is not None,
                request.ops or self._all_step,
            )
        ]
        if into is not None:
            parts.append(self._into.pack(*into))
        for column in message.actions:
            parts += _dtype_field(column.dtype), column.data
        if not stepping:
            parts += message.reset_if, m.to_msgpack(message.seeds) if message.seeds else b""
        return b"".join(parts)

    def read(self, data: Buffer) -> m.Step | m.Chunk:
        at, into = self._head.size, None
        try:
            _, length, seq, autoreset, quiet, spin, placed, ops = self._head.unpack_from(data)
            if placed:
                into, at = list(self._into.unpack_from(data, at)), at + self._into.size
        except struct.error:
            raise ProtocolError("a request's frame is cut short") from None
        actions: list[Any] = []
        for count in self._counts:
            typestr, width = _read_dtype_field(bytes(data[at : at + 4]))
            start, at = at + 4, at + 4 + count * width * (length or 1)
            actions.append(m.Column(typestr, data[start:at]))  # type: ignore[arg-type]
        end = at + len(ops) if length else at
        if end > len(data):
            raise ProtocolError("a request's frame is cut short")
        request: m.Step | m.Chunk
        if length:
            seeds = decode(_SEEDS, data[end:]) if end < len(data) else None
            request = m.Chunk(actions, length, bytes(data[at:end]), seeds)
        else:
            request = m.Step(actions, autoreset)
        request.seq, request.into, request.quiet, request.spin = seq, into, quiet, spin
        if ops != self._all_step:
            request.ops = ops
        return request
