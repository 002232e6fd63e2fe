"""Joins the answers for several runs of slots into the columns of one batch."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.observations import ValueColumn
from stepwire.server._batch import Batch, batch_of
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._info_columns import NO_ROWS, InfoColumns, Infos, KnownLayouts, join_layouts
from stepwire.server._state import Span
from stepwire.server._stepping.buffers import BatchBuffers

Parts = Mapping[Any, ClientBatch]  # by `Span`, in the order of the batch's rows

_FLOAT, _BOOL = np.dtype("<f8"), np.dtype(bool)
_array, _join = np.ndarray, bytearray().join  # what it joins is writable
_OBSERVATIONS = attrgetter("observations")
_OUTCOMES = attrgetter("rewards", "terminated", "truncated")
_COLUMNS = attrgetter("rewards", "terminated", "truncated", "digests")
_joined_layouts: KnownLayouts[Any] = KnownLayouts(join_layouts)


def assemble(layout: Layout, parts: Parts, shape: tuple[int, ...]) -> tuple[Batch, ClientBatch]:
    """The batch, and the joined columns that it is made from."""
    rows = join(parts)
    return batch_of(rows, shape, join_observations(layout, parts, shape[0], None)), rows


def join(parts: Parts) -> ClientBatch:
    """All but the observations. Its finals name their slots, and its stand-ins their rows."""
    columns = zip(*map(_COLUMNS, parts.values()), strict=False) if parts else [()] * 4
    rewards, terminated, truncated, digests = map(b"".join, columns)
    rows = ClientBatch(0, rewards, terminated, truncated, [], digests)
    first, has_infos = 0, False
    for span, part in parts.items():
        has_infos = has_infos or part.info_rows is not None or bool(part.infos)
        if part.finals:
            rows.finals = [*rows.finals, *_by_slot(part.finals, span)]
        if part.stand_ins:
            rows.stand_ins = [*rows.stand_ins, *(first + env for env in part.stand_ins)]
        first += span.size
    if has_infos:
        rows.info_rows = _join_infos(parts)
    return rows


def _by_slot(finals: Sequence[m.Final], span: Span) -> list[m.Final]:
    return [m.Final(span.start + each.env, each.observation, each.info) for each in finals]


def _join_infos(parts: Parts) -> InfoColumns:
    values: Infos = {}
    layouts, data, first = [], [], 0
    for span, part in parts.items():
        if part.info_rows is None:
            layouts.append(span.size)
        else:
            layouts.append(part.info_rows.layout)
            data.append(part.info_rows.data)
        if part.infos:
            values |= {first + env: part.infos[env] for env in sorted(part.infos)}
        first += span.size
    return InfoColumns(_joined_layouts[(*layouts,)] or NO_ROWS, b"".join(data), values)


def join_observations(
    layout: Layout, parts: Parts, count: int, buffers: BatchBuffers | None
) -> Any:
    """With `buffers`, the chosen one becomes the batch, and may hold some parts' rows already."""
    columns: list[Any] = []
    chosen, each = buffers and buffers.take(), parts.values()
    for index, leaf in enumerate(layout.leaves):
        pieces = map(itemgetter(index), map(_OBSERVATIONS, each))
        if not leaf.fixed:
            columns.append(tuple(chain.from_iterable(map(ValueColumn.read, pieces))))
        elif not chosen:
            columns.append(_array((count, *leaf.shape), leaf.dtype, _join(pieces)))
        else:
            columns.append(chosen[index])
            for span in parts:
                if (piece := next(pieces)) is not None:
                    chosen[index][span.rows] = _array((span.size, *leaf.shape), leaf.dtype, piece)
    return columns[0] if layout.bare else layout.join(columns)


def join_outcomes(replies: Collection[Any], shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The rewards and both flags."""
    rewards, terminated, truncated = map(_join, zip(*map(_OUTCOMES, replies), strict=False))
    return (
        _array(shape, _FLOAT, rewards),
        _array(shape, _BOOL, terminated),
        _array(shape, _BOOL, truncated),
    )
