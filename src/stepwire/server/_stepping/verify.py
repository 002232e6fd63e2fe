"""Compares what the trainer gave and is handed with what the envs took and gave."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepwire._errors import Diverged
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire.server._client_info import ClientInfo
from stepwire.server._state import Seat
from stepwire.server._stepping.requests import PendingStep


class Verifier:
    def __init__(self, observations: Layout, actions: Layout, seats: Sequence[Seat[ClientInfo]]):
        self._observations, self._actions, self._seats = observations, actions, seats
        self._given: list[int] = []

    def gave(self, order: PendingStep) -> None:
        """Digest the trainer's actions now, since it may change them before the answer."""
        count, columns = order.shape[0], order.columns
        self._given = [0] * count
        if columns is not None:
            steps = [columns]
            if len(order.shape) > 1:
                steps = [[column[:, at] for column in columns] for at in range(order.shape[1])]
            for step in steps:
                self._given = digests.digest_rows(self._actions, step, self._given)
            self._given = digests.of_those_that_step(self._given, order.ops)

    def attested(
        self, replies: Sequence[m.Result], length: int, step: int, skip: list[int]
    ) -> None:
        """Take the clients' digests. The slots in `skip` show no env's data."""
        data = b"".join([reply.digests for reply in replies])
        self._expected = np.frombuffer(data, digests.record_type(length))
        self._step, self._skip = step, skip

    def check(
        self,
        observations: Any,
        finals: Mapping[int, Any],
        shown: tuple[Array | None, Array | None, Array | None],
        folded: bool = False,
    ) -> None:
        """`shown` is the rewards and both flags, or None for what the trainer does not see.

        With `folded`, termination hides truncation and rewards are float32, as in SB3.
        """
        layout, expected = self._observations, self._expected
        outcomes = [
            expected["steps"][name] if each is None else each
            for name, each in zip(digests.OUTCOMES, shown, strict=True)
        ]
        ends = {slot: digests.digest(layout, final) for slot, final in finals.items()}
        found = digests.records(layout, self._given, observations, ends, outcomes)
        if folded or self._skip:
            expected = expected.copy()
            if folded:
                steps = expected["steps"]
                steps["reward"] = steps["reward"].astype(np.float32)
                steps["truncated"] &= ~steps["terminated"]
            expected[self._skip] = found[self._skip]
        difference = digests.first_difference(expected, found)
        if difference:
            slot, field = difference
            client = next(seat.client for seat in self._seats if slot in seat.slots)
            sides = ("the trainer gave", "took") if field == "action" else ("arrived", "gave")
            raise client.error(
                Diverged,
                f"failed verification at step {self._step}: the {field} that {sides[0]} is not "
                f"what the env {sides[1]}. Look at what lies between them: proxies, memory, "
                "or code that changes arrays in place.",
                self._step,
                slot,
            )
