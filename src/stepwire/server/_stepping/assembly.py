"""Joins the clients' columns into one batch."""

from collections.abc import Collection, Mapping
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.observations import ValueColumn
from stepwire.server._batch import Batch
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._info_columns import InfoColumns
from stepwire.server._state import Seat
from stepwire.server._stepping.buffers import BatchBuffers

_FLOAT, _BOOL = np.dtype("<f8"), np.dtype(bool)
_array, _join = np.ndarray, bytearray().join  # what it joins is writable
_OBSERVATIONS = attrgetter("observations")
_REWARDS, _TERMINATED, _TRUNCATED = map(attrgetter, ("rewards", "terminated", "truncated"))


def assemble(
    layout: Layout,
    replies: Mapping[Seat, ClientBatch],
    shape: tuple[int, ...],
    buffers: BatchBuffers | None,
) -> Batch:
    """With `buffers`, the chosen one becomes the batch, and may hold some clients' rows already."""
    infos: Any = {}
    finals, each = {}, replies.values()
    for seat, reply in replies.items():
        if reply.info_rows or reply.infos:
            infos = infos or InfoColumns({}, {})
            _add_infos(infos, seat, reply)
        if reply.finals:
            for final in reply.finals:
                finals[seat.start + final.env] = final.observation, final.info

    columns: list[Any] = []
    chosen = buffers.take() if buffers else None
    for index, leaf in enumerate(layout.leaves):
        parts = map(itemgetter(index), map(_OBSERVATIONS, each))
        if not leaf.fixed:
            columns.append(tuple(chain.from_iterable(map(ValueColumn.read, parts))))
        elif chosen is None:
            columns.append(_array(shape[:1] + leaf.shape, leaf.dtype, _join(parts)))
        else:
            columns.append(chosen[index])
            for seat in replies:
                if (part := next(parts)) is not None:
                    chosen[index][seat.rows] = _array((seat.size, *leaf.shape), leaf.dtype, part)
    rewards, terminated, truncated = join_outcomes(each, shape)
    return Batch(layout.join(columns), rewards, terminated, truncated, infos, finals, {})


def _add_infos(infos: InfoColumns, seat: Seat, reply: ClientBatch) -> None:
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
