"""Joins the clients' columns into one batch."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from stepwire._wire.arrays import Array
from stepwire._wire.columns import Columns
from stepwire._wire.layout import Layout
from stepwire.server._batch import Batch, InfoColumns
from stepwire.server._state import Seat
from stepwire.server._stepping.buffers import BatchBuffers

_FLOAT, _BOOL = np.dtype("<f8"), np.dtype(bool)
_array, _join = np.ndarray, bytearray().join  # what it joins is writable
_REWARDS, _TERMINATED, _TRUNCATED = map(attrgetter, ("rewards", "terminated", "truncated"))


def assemble(
    layout: Layout,
    replies: Mapping[Seat, Columns],
    shape: tuple[int, ...],
    buffers: BatchBuffers | None,
) -> Batch:
    """With `buffers`, the chosen one becomes the batch, and may hold some clients' rows already."""
    infos: InfoColumns | None = None
    finals, observations = {}, []
    for seat, reply in replies.items():
        observations.append(reply.observations)
        if reply.info_rows or reply.infos:
            infos = infos or InfoColumns({}, {})
            _add_infos(infos, seat, reply)
        for final in reply.finals:
            finals[seat.start + final.env] = final.observation, final.info

    columns: list[Any] = []
    chosen = buffers.take() if buffers else None
    for leaf, parts in zip(layout.leaves, zip(*observations, strict=False), strict=False):
        if not leaf.fixed:
            columns.append(tuple(value for part in parts for value in part.read()))
        elif chosen is None:
            columns.append(_array((shape[0], *leaf.shape), leaf.dtype, _join(parts)))
        else:
            columns.append(column := chosen[len(columns)])
            for seat, part in zip(replies, parts, strict=False):
                if part is not None:
                    column[seat.rows] = _array((seat.size, *leaf.shape), leaf.dtype, part)
    rewards, terminated, truncated = join_outcomes(replies.values(), shape)
    return Batch(layout.join(columns), rewards, terminated, truncated, infos or {}, finals, {})


def _add_infos(infos: InfoColumns, seat: Seat, reply: Columns) -> None:
    for shape, envs, rows in reply.info_rows:
        slots = seat.slots if len(envs) == seat.size else [seat.start + env for env in envs]
        if group := infos.rows.get(shape):
            group[0].extend(slots)
            group[1].append(rows)
        else:
            infos.rows[shape] = list(slots), [rows]
    if reply.infos:
        infos.values.update({seat.start + env: reply.infos[env] for env in sorted(reply.infos)})


def join_outcomes(replies: Collection[Any], shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The rewards and both flags."""
    return (
        _array(shape, _FLOAT, _join(map(_REWARDS, replies))),
        _array(shape, _BOOL, _join(map(_TERMINATED, replies))),
        _array(shape, _BOOL, _join(map(_TRUNCATED, replies))),
    )
