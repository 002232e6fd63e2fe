"""Columns of actions and observations on their way to and from the native dialect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwire._errors import ProtocolError
from stepwire._wire import values
from stepwire._wire.arrays import Buffer, parse_dtype, raw_bytes
from stepwire._wire.layout import Layout
from stepwire._wire.messages import Column, Compressed

# Below this size a copy into the header is cheaper than a buffer of its own.
INLINE_BYTES = 16 << 10


def check_actions(layout: Layout, actions: Any, batch: tuple[int, ...]) -> list[Any]:
    """The trainer's actions as columns. Arrays keep their dtype, as they would in-process."""
    columns = []
    for leaf, column in zip(layout.leaves, layout.split(actions), strict=True):
        if leaf.fixed:
            column = leaf.numbers(column, batch)
            if column.dtype != leaf.dtype and not isinstance(leaf.space, spaces.Box):
                leaf.conform(column, batch)
        elif len(batch) > 1:
            raise ValueError(f"{leaf.name} is a {leaf.space}, which cannot be sent in chunks")
        elif isinstance(column, str) or not hasattr(column, "__len__") or len(column) != batch[0]:
            raise ValueError(f"{leaf.name} must be a sequence of {batch[0]}, one for each slot")
        columns.append(column)
    return columns


def pack_actions(
    layout: Layout, columns: Sequence[Any], rows: slice, cast: bool, depth: int
) -> list[Column | list[Any]]:
    """One client's rows. With `cast`, arrays are put in their space's dtype."""
    packed: list[Column | list[Any]] = []
    for leaf, column in zip(layout.leaves, columns, strict=True):
        part = column[rows]
        if leaf.fixed:
            if cast:
                part = leaf.conform(part, part.shape[: part.ndim - len(leaf.shape)])
            packed.append(Column(part.dtype.str, part.tobytes()))
        else:
            packed.append([values.pack(value, depth) for value in part])
    return packed


def unpack_actions(
    layout: Layout, packed: Sequence[Column | list[Any]], batch: tuple[int, ...], depth: int
) -> list[Any]:
    """Fresh, writable columns: an env may keep or change its action."""
    pairs = zip(layout.leaves, packed, strict=True)
    return [_unpack_column(part, batch + leaf.shape, depth) for leaf, part in pairs]


def unpack_rows(
    layout: Layout, packed: Sequence[Column | list[Any]], count: int, depth: int
) -> Any:
    """Each env's action in a step."""
    if layout.plain:
        return _unpack_column(packed[0], (count, *layout.plain.shape), depth)
    return layout.rows(unpack_actions(layout, packed, (count,), depth), count)


def _unpack_column(part: Column | list[Any], shape: tuple[int, ...], depth: int) -> Any:
    if isinstance(part, list):
        return [values.unpack(value, depth) for value in part]
    return np.ndarray(shape, parse_dtype(part.dtype), bytearray(part.data))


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
    layout: Layout, entries: list[Any], rest: Sequence[Buffer], count: int, placed: bool, depth: int
) -> None:
    """Replace each entry by its bytes or values. One that is in shared memory stays None."""
    if len(entries) != len(layout.leaves):
        raise ProtocolError(f"it sent {len(entries)} observation leaves, not {len(layout.leaves)}")
    rest = list(rest)
    for index, leaf in enumerate(layout.leaves):
        entry, size = entries[index], leaf.nbytes * count
        kind = type(entry)
        if not leaf.fixed:
            if kind is not list or len(entry) != count:
                raise ProtocolError(f"{leaf.name} must be a list of {count} values")
            entries[index] = [values.unpack(value, depth) for value in entry]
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
                f"and shape {leaf.shape} have {size}"
            )
        entries[index] = entry
    if rest:
        raise ProtocolError("bytes follow the last buffer that the header names")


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
