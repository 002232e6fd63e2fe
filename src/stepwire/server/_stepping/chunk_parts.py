"""A chunk's `SubSteps`: from the clients' replies, or from running it one sub-step at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.sub_steps import success_in
from stepwire.server._batch import Batch, SubSteps
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._info_columns import Infos
from stepwire.server._state import PendingStep, Seat


def gather(
    layout: Layout, pending: PendingStep, replies: Mapping[Any, ClientBatch], batch: Batch
) -> SubSteps:
    """`replies` is by seat or group."""
    successes, steps = np.zeros(pending.shape, np.uint8), pending.shape[1] - 1
    last_infos = {**batch.infos, **{slot: final[1] for slot, final in batch.finals.items()}}
    for slot, info in last_infos.items():
        successes[slot, -1] = success_in(info, pending.success_keys)
    for seat, reply in replies.items():
        if reply.earlier and reply.earlier.successes:
            told = np.frombuffer(reply.earlier.successes, np.uint8)
            successes[seat.rows, :-1] = told.reshape(seat.size, steps)
        elif steps and reply.finals and type(seat) is Seat and seat.client.dialect.resets_itself:
            # Its one env has stopped at the episode's end, so its info is of that sub-step.
            ends = batch.terminated[seat.start] | batch.truncated[seat.start]
            successes[seat.start] = successes[seat.start, -1] * ends
    if not (pending.every_step and steps):
        return SubSteps(successes, [], [])
    return SubSteps(successes, _observations(layout, replies, batch), _infos(replies, steps))


def _observations(layout: Layout, replies: Mapping[Seat, ClientBatch], batch: Batch) -> list[Any]:
    count, steps = len(batch.rewards), batch.rewards.shape[1] - 1
    columns = [np.empty((steps, count, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
    for seat, reply in replies.items():
        sent = reply.earlier.observations if reply.earlier else ()
        for leaf, column, part in zip(layout.leaves, columns, sent, strict=False):
            rows = np.frombuffer(part, leaf.dtype) if leaf.fixed else _objects(part.read())
            column[:, seat.rows] = rows.reshape(seat.size, steps, *leaf.shape).swapaxes(0, 1)
        for slot in (seat.start + env for env in reply.stand_ins):  # a lost env stands still
            final = batch.finals.get(slot)
            still = layout.split(final[0] if final else layout.row(batch.observations, slot))
            for leaf, column, part in zip(layout.leaves, columns, still, strict=True):
                column[:, slot] = part if leaf.fixed else _objects([part])
    pairs = list(zip(layout.leaves, columns, strict=True))
    return [
        layout.join([column[at] if leaf.fixed else tuple(column[at]) for leaf, column in pairs])
        for at in range(steps)
    ]


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def _infos(replies: Mapping[Seat, ClientBatch], steps: int) -> list[Infos]:
    infos: list[Infos] = [{} for _ in range(steps)]
    for seat, reply in replies.items():
        for row, info in enumerate(reply.earlier.infos if reply.earlier else ()):
            if info:
                infos[row % steps][seat.start + row // steps] = info
    return infos


def run_in_parts(
    layout: Layout, whole: PendingStep, run_part: Callable[[int, Array], Batch]
) -> tuple[Batch, list[int]]:
    """The chunk's batch from a round trip for each sub-step, and the slots that were lost in it.

    `run_part` takes the sub-step's number, and a mask of the episodes that have ended before it.
    """
    parts: list[Batch] = []
    ended = np.zeros(whole.shape[0], bool)
    for at in range(whole.shape[1]):
        parts.append(part := run_part(at, ended))
        ended |= (part.truncated | part.terminated & (not whole.ignore_terminations))[:, 0]
    *earlier, batch = parts
    batch.rewards = np.hstack([part.rewards for part in parts])
    batch.terminated = np.hstack([part.terminated for part in parts])
    batch.truncated = np.hstack([part.truncated for part in parts])
    batch.episodes = {slot: each for part in parts for slot, each in part.episodes.items()}
    successes = np.hstack([part.sub_steps.successes for part in parts if part.sub_steps])
    kept = earlier if whole.every_step else []
    batch.sub_steps = SubSteps(
        successes, [part.observations for part in kept], [part.infos for part in kept]
    )

    # A replacement's env has run the rest of the chunk, which is no part of the lost episode.
    lost: list[int] = []
    for at, part in enumerate(earlier):
        for slot, info in part.infos.items():
            if info.get("client_lost") is True and slot not in lost:
                lost.append(slot)
                batch.rewards[slot, at:] = batch.terminated[slot, at:] = successes[slot, at:] = 0
                if slot in batch.finals:
                    batch.finals[slot] = layout.row(part.observations, slot), info
                else:
                    batch.infos[slot] = info
    return batch, lost
