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
_join = bytearray().join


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
    columns: list[Any] = []
    for index, leaf in enumerate(layout.leaves):
        parts: list[Any] = [reply.observations[index] for reply in replies]
        if not leaf.fixed:
            columns.append(tuple(value for part in parts for value in part))
        elif slab is None:
            columns.append(np.ndarray((shape[0], *leaf.shape), leaf.dtype, _join(parts)))
        else:
            column = slab[index]
            for seat, part in zip(seats, parts, strict=True):
                if part is not None:
                    rows = column[seat.start : seat.start + seat.size]
                    rows[:] = np.ndarray(rows.shape, leaf.dtype, part)
            columns.append(column)
    batch = Batch(layout.join(columns), *outcomes(replies, shape), {}, {}, {})
    for seat, reply in zip(seats, replies, strict=True):
        if reply.infos:
            batch.infos.update({s: info for s, info in enumerate(reply.infos, seat.start) if info})
        for final in reply.finals or ():
            batch.finals[seat.start + final.env] = final.observation, final.info
    return batch


def outcomes(replies: Sequence[m.Outcome], shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    return (
        np.ndarray(shape, _FLOAT, _join([reply.rewards for reply in replies])),
        np.ndarray(shape, _BOOL, _join([reply.terminated for reply in replies])),
        np.ndarray(shape, _BOOL, _join([reply.truncated for reply in replies])),
    )


def blank(count: int) -> dict[str, Any]:
    """The rewards and flags of envs that did nothing."""
    return {"rewards": bytes(8 * count), "terminated": bytes(count), "truncated": bytes(count)}
