"""What a step returns, and how the clients' replies become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire.server._state import Seat
from stepwire.server._stepping.buffers import BatchBuffers

_FLOAT, _BOOL = np.dtype("<f8"), np.dtype(bool)
_array, _join = np.ndarray, bytearray().join  # what it joins is writable
# With these, no Python runs for each client.
_FIRST, _OBSERVATIONS, _REWARDS = itemgetter(0), attrgetter("observations"), attrgetter("rewards")
_TERMINATED, _TRUNCATED = attrgetter("terminated"), attrgetter("truncated")


class Episode(NamedTuple):
    reward: float
    length: int
    seconds: float


@dataclass(slots=True)
class Batch:
    """One reset, step or chunk of all slots. Everything in it is the trainer's to keep or change.

    The dicts are keyed by slot, and leave out the slots that have nothing to say.
    """

    observations: Any  # batched as by a Gymnasium vector env
    rewards: Array  # float64 [slots], or [slots, sub-steps] after a chunk; so are the flags
    terminated: Array
    truncated: Array
    infos: dict[int, dict[Any, Any]]  # those that go with `observations`
    finals: dict[int, tuple[Any, dict[Any, Any]]]  # the observation and info before an autoreset
    episodes: dict[int, Episode]  # those that ended


def assemble(
    layout: Layout,
    seats: Sequence[Seat[Any]],
    replies: Sequence[m.Result],
    shape: tuple[int, ...],
    buffers: BatchBuffers | None,
) -> Batch:
    observations = join_observations(layout, seats, replies, shape[0], buffers)
    batch = Batch(observations, *outcomes(replies, shape), {}, {}, {})
    for index, reply in enumerate(replies):
        if reply.infos:
            numbered = enumerate(reply.infos, seats[index].start)
            batch.infos.update({slot: info for slot, info in numbered if info})
        if reply.finals:
            start = seats[index].start
            batch.finals.update({start + f.env: (f.observation, f.info) for f in reply.finals})
    return batch


def join_observations(
    layout: Layout,
    seats: Sequence[Seat[Any]],
    replies: Sequence[m.Result],
    count: int,
    buffers: BatchBuffers | None,
) -> Any:
    """With `buffers`, the chosen one becomes the batch, and may hold some rows already."""
    if buffers is None and (leaf := layout.plain):
        data = _join(map(_FIRST, map(_OBSERVATIONS, replies)))
        return _array((count, *leaf.shape), leaf.dtype, data)
    slab = buffers.take() if buffers else None
    columns: list[Any] = []
    for index, leaf in enumerate(layout.leaves):
        parts: list[Any] = [reply.observations[index] for reply in replies]
        if not leaf.fixed:
            columns.append(tuple(value for part in parts for value in part))
        elif slab is None:
            columns.append(_array((count, *leaf.shape), leaf.dtype, _join(parts)))
        else:
            columns.append(slab[index])
            for at, part in enumerate(parts):
                if part is not None:
                    rows = slab[index][seats[at].rows]
                    rows[:] = _array(rows.shape, leaf.dtype, part)
    return layout.join(columns)


def outcomes(replies: Sequence[m.Outcome], shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    return (
        _array(shape, _FLOAT, _join(map(_REWARDS, replies))),
        _array(shape, _BOOL, _join(map(_TERMINATED, replies))),
        _array(shape, _BOOL, _join(map(_TRUNCATED, replies))),
    )
