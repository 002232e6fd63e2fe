"""The way of a step through the server: from the trainer's actions to the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from stepwire._errors import ProtocolError
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire.server._batch import Batch, batch_of
from stepwire.server._dialects.client_batch import ClientBatch, repeated
from stepwire.server._event_loop import EventLoop
from stepwire.server._recovery.playing import remote_error
from stepwire.server._state import Core, PendingStep, Phase, Seat, Span, event_of
from stepwire.server._stepping import chunk_parts
from stepwire.server._stepping.assembly import assemble, join, join_observations
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.counting import Counting, add_unpadded
from stepwire.server._stepping.recorder import Recorder
from stepwire.server._stepping.requests import RequestBuilder
from stepwire.server._stepping.table import Form
from stepwire.server._stepping.verify import Verifier
from stepwire.server._tables import Seating


class Stepper:
    """Sends resets, steps and chunks, and makes their batches. It owns the batches' buffers.

    The seats at the table are asked and answered together. Any other has a request and a reply of
    its own, and its rows are joined to theirs.
    """

    def __init__(
        self,
        core: Core,
        loop: EventLoop,
        requests: RequestBuilder,
        counting: Counting,
        observations: Layout,
        verifier: Verifier | None,
        buffers: BatchBuffers | None,
        end_after: Callable[[BaseException], None],
        recorder: Recorder | None = None,
    ) -> None:
        """`end_after` hears of every error that comes once a request may have left."""
        self._core, self._loop, self._clients = core, loop, loop.clients
        self._tables, self._requests = loop.clients.tables, requests
        self.counting, self._episodes = counting, counting.episodes
        self._layout, self.verifier, self._buffers = observations, verifier, buffers
        self._end_after, self._shape = end_after, (core.num_envs,)
        self._has_agents = core.seats[0].client.agents is not None
        self._recorder, self._prepares = recorder, bool(verifier or recorder or buffers)
        # The shape and dtype of the observations, if they are one small array.
        plain = None if buffers else observations.plain
        self._small: Any = plain and (core.num_envs, *plain.shape)
        self._dtype: Any = plain and plain.dtype

    # Before anything is sent. A mistake in the arguments leaves the run as it was.

    def step(self, actions: Any, mask: Any, autoreset: str) -> None:
        seating, episodes = self._tables.seating, self._episodes
        if type(actions) is ndarray and (autoreset, actions.dtype, actions.shape) == seating.usual:
            columns = [actions.copy()]
        else:
            columns = self._requests.check_step(actions, self._core.num_envs, autoreset)
            seating = self._seating(columns, autoreset)
        pending = PendingStep(
            self._shape, {}, columns, autoreset == "same_step", episodes.step + 1, seating.together
        )
        if mask is not None or episodes.over:
            self._requests.choose_ops(pending, mask, autoreset)
            self._share(pending, seating, mask is not None)
        elif seating.apart:
            self._share(pending, seating, False)
        self.send(pending)

    def step_some(self, actions: Any, slots: Any, mask: Any, autoreset: str) -> PendingStep:
        pending = self._requests.step_some(actions, slots, mask, autoreset)
        pending.fits_table = bool(self._seating(pending.actions, autoreset).together)
        return pending

    def chunk(self, pending: PendingStep) -> None:
        """From `RequestBuilder.chunk` or `part`."""
        seating = self._tables.on_links
        if not pending.every_step and all(map(_fits_a_column, pending.seeds or ())):
            keys = pending.success_keys if pending.shape[1] > 1 else ()
            seating = self._seating(pending.actions, "", pending.shape[1], keys)
        pending.together = seating.together
        self._share(pending, seating, False)
        self.send(pending)

    def _seating(self, columns: Any, *rest: Any) -> Seating:
        if self._clients.max_concurrency:
            return self._tables.on_links
        dtypes = tuple([getattr(column, "dtype", None) for column in columns])
        return self._tables.seating_for(Form(dtypes, *rest))

    def _share(self, pending: PendingStep, seating: Seating, is_masked: bool) -> None:
        """Give the seats that are not asked together their own requests."""
        if is_masked and pending.ops is not None and m.SKIP in pending.ops.tobytes():
            pending.fits_table, pending.together = bool(pending.together), ()
            self._core.divide()
        self._requests.share(pending, seating.apart if pending.together else self._core.seats)

    # The request.

    def send(self, pending: PendingStep) -> None:
        try:
            if self._prepares or not pending.together:
                self.prepare(pending)
            self._core.begin_step(pending)
            if pending.together:
                self._tables.seating.ask(pending.actions, pending)
            if pending.requests:
                self._clients.ask_for_step(pending)
        except BaseException as error:
            self._end_after(error)
            raise

    def prepare(self, pending: PendingStep) -> None:
        if self.verifier:
            self.verifier.note_actions(pending)
            pending.is_plain = False
        if self._recorder:
            self._recorder.note_actions(pending)
            pending.is_plain = False
        if buffers := self._buffers:
            buffers.choose()
            pending.into = buffers.offsets(0) if buffers.region else None
            for seat, request in pending.requests.items():
                # Observations that are only repeated come in the message, where they can be kept.
                if request.ops is None or any(request.ops):
                    self._clients.aim(seat, request, buffers)
        if self._core.any_lost and not self._core.policy.replaces:
            self._raise_loss(pending.step)

    def _raise_loss(self, step: int) -> None:
        """No env takes a step once the run is known to be over. Asking a lost seat gives it up."""
        seat = next(seat for seat in self._core.seats if seat.phase is Phase.VACANT)
        self._clients.ask({seat: m.Reset()}, step)
        self._loop.wait_for_answers()

    # The answers.

    def receive(self) -> Batch:
        """Of the pending step. Raises RemoteError if an env has raised."""
        pending: Any = self._core.pending
        try:
            try:
                rows = pending.together and (
                    self._tables.seating.take() or self._wait_once(pending)
                )
            except ProtocolError:  # waiting finds out whose fault that is
                rows = None
            if not rows:
                shared = self._wait(pending)
                if pending.requests or not shared:
                    return self._finish_parts(pending, shared)
                (rows,) = shared
            self._core.end_step((rows,))
            if self._small:
                observations = ndarray(self._small, self._dtype, bytearray(rows.observations[0]))
            else:
                parts = {pending.together[0]: rows}
                observations = join_observations(
                    self._layout, parts, pending.shape[0], self._buffers
                )
            batch = batch_of(rows, pending.shape, observations)
            if rows.has_ends or not pending.is_plain:
                self._check_and_count(pending, batch, rows, {pending.together[0]: rows})
            else:
                self._episodes.go_on(batch.rewards)
            return batch
        except BaseException as error:
            self._end_after(error)
            raise

    def _wait_once(self, pending: PendingStep) -> ClientBatch | None:
        if pending.requests:
            return None
        table = self._tables.table
        self._loop.wait_once(table.watched)
        if not pending.together:
            return None
        if rows := table.take(table.whole):
            table.note_times()
        return rows  # type: ignore[no-any-return]

    def _wait(self, pending: PendingStep) -> list[ClientBatch]:
        """For all answers. Returns those of the groups that are still together by then."""
        while True:
            self._loop.wait_for_answers()
            if not pending.together:
                return []
            if shared := self._tables.take_together():
                return shared

    def _finish_parts(self, pending: PendingStep, shared: Sequence[ClientBatch]) -> Batch:
        replies = self._core.collect(pending.requests)
        self._core.end_step(shared, event_of(replies))
        parts: dict[Span, Any] = replies  # type: ignore[assignment]
        if shared or len(replies) < len(self._core.seats):
            parts = self._in_order({**dict(zip(pending.together, shared, strict=True)), **parts})
        for seat, reply in replies.items():
            if type(reply) is not ClientBatch:
                self.give_up(pending, parts)
                when = "in a reset" if pending.actions is None else "in a step"
                raise remote_error(seat, reply, when)
            if reply.notices or reply.cut or reply.agent_ends or reply.finals:
                self.counting.take_note(seat, reply, pending.shape[1:] > (1,))
        rows, count = join(parts), self._core.num_envs
        observations = join_observations(self._layout, parts, count, self._buffers)
        batch = batch_of(rows, pending.shape, observations)
        if self._has_agents:
            add_unpadded(batch, replies)
        self._check_and_count(pending, batch, rows, parts)
        return batch

    def give_up(self, pending: PendingStep, parts: Mapping[Any, Any]) -> None:
        """There will be no batch. What is known to have happened is recorded and counted."""
        if self._recorder:
            self._recorder.note_step(pending, parts)
        self.counting.abandon(pending, parts)

    def _in_order(self, parts: Mapping[Span, Any]) -> dict[Span, Any]:
        """With a part for each seat that was not asked."""
        starts, ordered, stop = {span.start: span for span in parts}, dict[Span, Any](), 0
        for seat in self._core.seats:
            if seat.start >= stop:
                span = starts.get(seat.start, seat)
                ordered[span] = parts[span] if span in parts else repeated(seat.last, seat.size)
                stop = span.slots.stop
        return ordered

    def _check_and_count(
        self, pending: PendingStep, batch: Batch, rows: ClientBatch, parts: Mapping[Any, Any]
    ) -> None:
        if self._recorder:
            self._recorder.note_step(pending, parts, rows)
        if pending.success_keys or pending.every_step:
            batch.sub_steps = chunk_parts.gather(self._layout, pending, parts, batch)
        if self.verifier:
            self.verifier.check_batch(batch, rows, None, pending.step)
        if pending.actions is None:
            self.counting.count_reset(pending.requests)
        else:
            self.counting.count_step(pending, batch)

    def run_in_parts(self, whole: PendingStep) -> Batch:
        def run_part(at: int, ended: Array) -> Batch:
            self.chunk(self._requests.part(whole, at, ended))
            return self.receive()

        batch, lost = chunk_parts.run_in_parts(self._layout, whole, run_part)
        if self.verifier:
            self.verifier.note_joined(batch, lost)
        return batch

    def finish_some(self, requests: Mapping[Seat, m.Advance], replies: dict[Seat, Any]) -> Batch:
        """A first-ready batch, with the rows of these seats in this order. None has failed."""
        slots: list[int] = []
        for seat, reply in replies.items():
            slots += seat.slots
            if reply.notices or reply.cut or reply.agent_ends:
                self.counting.take_note(seat, reply, False)
            if self._buffers and None in reply.observations:  # it was sent in a whole step
                reply.observations = self._buffers.copy_out(seat.rows, reply.observations)
        batch, rows = assemble(self._layout, replies, (len(slots),))
        batch.slots = np.array(slots)
        if rows.info_rows:
            rows.info_rows.slots = slots
        if self._has_agents:
            add_unpadded(batch, replies)
        if self.verifier:
            self.verifier.check_batch(batch, rows, slots, None)
        self.counting.count_some(requests, batch)
        return batch


def _fits_a_column(seed: Any) -> bool:
    return seed is None or (type(seed) is int and seed < 1 << 63)
