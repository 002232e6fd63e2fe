"""Compares what the trainer gave and is handed with what the envs took and gave."""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._errors import Diverged
from stepwire._wire import digests
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.sub_steps import FINAL_OR_EARLIER
from stepwire.server._batch import Batch, SubSteps
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._state import PendingStep, Seat

Outcomes = tuple[Array | None, Array | None, Array | None]


class Verifier:
    """It owns the digests of the last step: the trainer's actions, and the clients' records."""

    def __init__(self, seats: Sequence[Seat], observations: Layout, actions: Layout) -> None:
        self._seats = seats
        self._observations, self._actions = observations, actions
        self._noted: dict[int, int] = {}  # by slot, since some may be in flight while others return

    def note_actions(self, pending: PendingStep) -> None:
        """Digest them now, since the trainer may change them before the answer."""
        given, columns, ops = [0] * pending.shape[0], pending.actions, pending.ops
        if columns is not None:
            steps = [columns]
            if len(pending.shape) > 1:
                steps = [[column[:, at] for column in columns] for at in range(pending.shape[1])]
            for step in steps:
                given = digests.digest_rows(self._actions, step, given)
            if ops is not None and pending.slots:
                ops = ops[pending.slots]
            given = digests.of_those_that_step(given, ops)
        self._noted.update(zip(pending.slots or range(len(given)), given, strict=True))

    def check_batch(
        self, batch: Batch, rows: ClientBatch, slots: Sequence[int] | None, step: int | None
    ) -> None:
        """`rows` is what the batch was made from. A first-ready one has `slots`, and no `step`."""
        self._slots = range(len(batch.rewards)) if slots is None else slots
        self._given = [*map(self._noted.__getitem__, self._slots)]
        self._expected = digests.read_records(rows.digests, math.prod(batch.rewards.shape[1:]))
        self._step, self._stand_ins = step, list(rows.stand_ins)
        self._covers_earlier = False
        if batch.rewards.shape[1:] > (1,) and batch.sub_steps:
            self._expected, self._covers_earlier = self._expected.copy(), True
            self._expected["final observation"] ^= self._digests_of_earlier(batch.sub_steps)
        finals = {slot: final[0] for slot, final in batch.finals.items()}
        self.check(batch.observations, finals, (batch.rewards, batch.terminated, batch.truncated))

    def _digests_of_earlier(self, told: SubSteps) -> Array:
        layout, found = self._observations, [0] * len(told.successes)
        for observations in told.observations:
            found = digests.digest_rows(layout, layout.split(observations), found)
        return np.array(list(map(xxh3_64_intdigest, told.successes[:, :-1].copy(), found)), "<u8")

    def note_joined(self, batch: Batch, lost: list[int]) -> None:
        """The last few batches, which have each been checked, are handed over as this one."""
        last, outcomes = self._expected, (batch.rewards, batch.terminated, batch.truncated)
        self._expected = np.zeros(len(last), digests.record_type(batch.rewards.shape[1]))
        for name in digests.HASHED:
            self._expected[name] = last[name]
        for name, outcome in zip(digests.OUTCOMES, outcomes, strict=True):
            self._expected["steps"][name] = outcome
        self._stand_ins += lost

    def check(
        self, observations: Any, finals: Mapping[int, Any], shown: Outcomes, folded: bool = False
    ) -> None:
        """`shown` is the rewards and both flags, or None for what the trainer does not see.

        With `folded`, termination hides truncation and rewards are float32, as in SB3.
        """
        layout, expected, ends = self._observations, self._expected, {}
        for slot, final in finals.items():
            ends[self._slots.index(slot)] = digests.digest(layout, final)
        given: Any = shown
        if not folded and all(map(isinstance, shown, repeat(np.ndarray))) and given[0].ndim == 1:
            quick = digests.step_records(layout, self._given, observations, ends, given)
            if quick == expected.tobytes():
                return
        outcomes = [
            expected["steps"][name] if each is None else each
            for name, each in zip(digests.OUTCOMES, shown, strict=True)
        ]
        found = digests.records(layout, self._given, observations, ends, outcomes)
        if folded or self._stand_ins:
            expected = expected.copy()
            if folded:
                steps = expected["steps"]
                steps["reward"] = steps["reward"].astype(np.float32)
                steps["truncated"] &= ~steps["terminated"]
            expected[self._stand_ins] = found[self._stand_ins]
        if difference := digests.first_difference(expected, found):
            slot, field = self._slots[difference[0]], difference[1]
            if field == "final observation" and self._covers_earlier:
                field = FINAL_OR_EARLIER
            seat = next(seat for seat in self._seats if slot in seat.slots)
            step = seat.step if self._step is None else self._step
            sides = ("the trainer gave", "took") if field == "action" else ("arrived", "gave")
            error = seat.error(
                Diverged,
                f"failed verification at step {step}: the {field} that {sides[0]} is not "
                f"what the env {sides[1]}. Look at what lies between them: proxies, memory, "
                "or code that changes arrays in place.",
                step,
                slot,
            )
            error.field = field
            raise error
