"""Columns of observations as the entries of a `result`, and the raw buffers that follow it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwire._errors import ProtocolError, Topic
from stepwire._wire.arrays import Buffer, raw_bytes, size_topic
from stepwire._wire.layout import Layout
from stepwire._wire.messages import Compressed
from stepwire._wire.values import Codec

# Below this size a copy into the message is cheaper than a buffer of its own.
INLINE_BYTES = 16 << 10


class ValueColumn:
    """The observations of a leaf that is no array. It hands out each env's value only once.

    The trainer may change what it is given, so whoever reads them later gets fresh ones.
    """

    def __init__(self, packed: list[Any], codec: Codec) -> None:
        self.packed, self._codec = packed, codec
        self._unread: list[Any] | None = codec.unpack_each(packed)

    def read(self) -> list[Any]:
        unread, self._unread = self._unread, None
        return self._codec.unpack_each(self.packed) if unread is None else unread


def pack_observations(columns: Sequence[Any], compress: bool) -> tuple[list[Any], list[Buffer]]:
    """The header's entries, and the raw buffers that follow it.

    Unless they are compressed they are views, which show whatever the columns come to hold.
    """
    entries: list[Any] = []
    buffers: list[Buffer] = []
    for column in columns:
        if not isinstance(column, np.ndarray):
            entries.append(column)
        elif len(raw := raw_bytes(column)) < INLINE_BYTES:
            entries.append(raw)
        else:
            small = _lz4().compress(raw, store_size=False) if compress else raw
            shrank = len(small) < len(raw)
            entries.append(Compressed(len(small)) if shrank else len(raw))
            buffers.append(small if shrank else raw)
    return entries, buffers


def unpack_observations(
    layout: Layout,
    entries: list[Any],
    rest: Sequence[Buffer],
    count: int,
    placed: bool,
    codec: Codec,
) -> list[Any]:
    """Each entry as its bytes or values. One that is in shared memory stays None."""
    if len(entries) != len(layout.leaves):
        raise ProtocolError(
            f"it sent {len(entries)} observation leaves, not {len(layout.leaves)}", Topic.SHAPES
        )
    rest = list(rest)
    for index, leaf in enumerate(layout.leaves):
        entry, size = entries[index], leaf.nbytes * count
        kind = type(entry)
        if not leaf.fixed:
            if kind is not list or len(entry) != count:
                raise ProtocolError(f"{leaf.name} must be a list of {count} values", Topic.SHAPES)
            entries[index] = ValueColumn(entry, codec)
            continue
        if kind is int:
            entry = _take(rest, entry)
        elif kind is Compressed:
            entry = _decompress(_take(rest, entry.lz4), size)
        elif entry is None and placed:
            continue
        elif kind is not bytes:
            raise ProtocolError(f"{leaf.name} must be raw bytes")
        if len(entry) != size:
            raise ProtocolError(
                f"{leaf.name} has {len(entry)} bytes, but {count} of dtype {leaf.dtype} "
                f"and shape {leaf.shape} have {size}",
                size_topic(len(entry), count * math.prod(leaf.shape), leaf.dtype.itemsize),
            )
        entries[index] = entry
    if rest:
        raise ProtocolError("bytes follow the last buffer that the header names")
    return entries


def _take(rest: list[Buffer], size: int) -> Buffer:
    if not rest or not 0 <= size <= len(rest[0]):
        raise ProtocolError("the header names a buffer that does not follow it")
    piece = memoryview(rest.pop(0))
    if size < len(piece):
        rest.insert(0, piece[size:])
    return piece[:size]


def _decompress(data: Buffer, size: int) -> Any:
    try:
        return _lz4().decompress(data, uncompressed_size=size)
    except (_lz4().LZ4BlockError, ValueError, OverflowError):
        raise ProtocolError("a compressed buffer is corrupt or of the wrong size") from None


def _lz4() -> Any:
    import lz4.block

    return lz4.block
