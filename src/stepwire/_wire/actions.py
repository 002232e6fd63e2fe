"""Columns of actions, from the trainer's arrays to each env's own action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwire._wire.arrays import parse_dtype, typestr_of
from stepwire._wire.layout import Layout
from stepwire._wire.messages import ActionArray
from stepwire._wire.values import Codec

_copy: Any = np.ndarray.copy


def check_actions(layout: Layout, actions: Any, batch: tuple[int, ...]) -> list[Any]:
    """The trainer's actions as columns. Arrays keep their dtype, as they would in-process."""
    columns = layout.split(actions)
    for index, leaf in enumerate(layout.leaves):
        column = columns[index]
        if leaf.fixed:
            column = columns[index] = leaf.numbers(column, batch)
            if column.dtype is not leaf.dtype and not isinstance(leaf.space, spaces.Box):
                leaf.conform(column, batch)
        elif len(batch) > 1:
            raise ValueError(f"{leaf.name} is a {leaf.space}, which cannot be sent in chunks")
        elif isinstance(column, str) or not hasattr(column, "__len__") or len(column) != batch[0]:
            raise ValueError(f"{leaf.name} must be a sequence of {batch[0]}, one for each slot")
    return columns


def batch_rows(layout: Layout, rows: Sequence[Any]) -> Any:
    """Several envs' or agents' actions as one batch, unless that would change some of them."""
    for leaf, *parts in zip(layout.leaves, *map(layout.split, rows), strict=True):
        dtypes = {np.asarray(part).dtype for part in parts} if leaf.dtype.kind == "f" else set()
        if any(each.kind == "f" and each != np.result_type(*dtypes) for each in dtypes):
            raise ValueError(
                f"the {leaf.name}s travel as one array, which would change some of them. Give "
                f"all of them one dtype, such as {leaf.dtype}"
            )
    return layout.batch(rows)


def pack_actions(
    layout: Layout, columns: Sequence[Any], rows: slice | list[int], cast: bool, codec: Codec
) -> list[ActionArray | list[Any]]:
    """One client's rows. With `cast`, arrays are put in their space's dtype."""
    packed: list[ActionArray | list[Any]] = []
    for index, leaf in enumerate(layout.leaves):
        column = columns[index]
        if leaf.fixed:
            part = column[rows]
            if cast:
                part = leaf.conform(part, part.shape[: part.ndim - len(leaf.shape)])
            packed.append(ActionArray(typestr_of(part.dtype), part.tobytes()))
        else:
            part = column[rows] if isinstance(rows, slice) else [column[row] for row in rows]
            packed.append(codec.pack_each(part))
    return packed


def unpack_actions(
    layout: Layout, packed: Sequence[ActionArray | list[Any]], batch: tuple[int, ...], codec: Codec
) -> list[Any]:
    """Fresh, writable columns: an env may keep or change its action."""
    if type(packed) is tuple:  # of views of the table
        return [*map(_copy, packed)]
    columns: list[Any] = []
    for index, leaf in enumerate(layout.leaves):
        part = packed[index]
        if type(part) is ActionArray:
            dtype = parse_dtype(part.dtype)
            columns.append(np.ndarray(batch + leaf.shape, dtype, bytearray(part.data)))
        else:
            columns.append(codec.unpack_each(part))  # type: ignore[arg-type]
    return columns
