"""What a step returns, and how the clients' replies become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepwire._lockstep import Seat
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout

_FLOAT, _BOOL = np.dtype("<f8"), np.dtype(bool)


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
    slab: Sequence[Any] | None,
) -> Batch:
    """With a `slab`, its arrays become the batch's, and hold some clients' rows already."""
    if slab is None and layout.plain:
        data = bytearray()
        for reply in replies:
            data += reply.observations[0]  # type: ignore[arg-type]
        observations = np.ndarray(shape[:1] + layout.plain.shape, layout.plain.dtype, data)
    else:
        observations = layout.join(_columns(layout, seats, replies, shape[0], slab))
    rewards, terminated, truncated = outcomes(replies, shape)
    batch = Batch(observations, rewards, terminated, truncated, {}, {}, {})
    for index, reply in enumerate(replies):
        if reply.infos:
            numbered = enumerate(reply.infos, seats[index].start)
            batch.infos.update({slot: info for slot, info in numbered if info})
        if reply.finals:
            start = seats[index].start
            batch.finals.update({start + f.env: (f.observation, f.info) for f in reply.finals})
    return batch


def _columns(
    layout: Layout,
    seats: Sequence[Seat[Any]],
    replies: Sequence[m.Result],
    count: int,
    slab: Sequence[Any] | None,
) -> list[Any]:
    columns: list[Any] = []
    for index, leaf in enumerate(layout.leaves):
        parts: list[Any] = [reply.observations[index] for reply in replies]
        if not leaf.fixed:
            columns.append(tuple(value for part in parts for value in part))
        elif slab is None:
            columns.append(np.ndarray((count, *leaf.shape), leaf.dtype, bytearray().join(parts)))
        else:
            columns.append(slab[index])
            for at, part in enumerate(parts):
                if part is not None:
                    rows = slab[index][seats[at].rows]
                    rows[:] = np.ndarray(rows.shape, leaf.dtype, part)
    return columns


def outcomes(replies: Sequence[m.Outcome], shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    rewards, terminated, truncated = bytearray(), bytearray(), bytearray()
    for reply in replies:
        rewards += reply.rewards
        terminated += reply.terminated
        truncated += reply.truncated
    array = np.ndarray
    return (
        array(shape, _FLOAT, rewards),
        array(shape, _BOOL, terminated),
        array(shape, _BOOL, truncated),
    )
