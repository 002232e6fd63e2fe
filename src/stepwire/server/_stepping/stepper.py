"""The two ends of a step: what is done before it is sent, and what becomes of its replies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepwire._errors import Unsupported, name_slots
from stepwire._links.region import Region
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.columns import Columns, idle_columns
from stepwire._wire.layout import Layout
from stepwire.server._batch import Batch, Episode
from stepwire.server._notices import Notices
from stepwire.server._recovery.policy import remote_error
from stepwire.server._state import PendingStep, Seat
from stepwire.server._stepping.assembly import assemble, join_outcomes
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.verify import Verifier


class Stepper:
    """It owns the batch's buffers. Verification and the episode count see each step only here."""

    def __init__(
        self,
        seats: list[Seat],
        observations: Layout,
        episodes: Episodes,
        verifier: Verifier | None,
        notices: Notices,
        region_of: Callable[[Seat], Region | None],
    ) -> None:
        """`region_of` gives the memory that a seat's client may write observations into, if any."""
        self._seats, self._layout, self._episodes = seats, observations, episodes
        self.verifier, self._region_of = verifier, region_of
        region = next(filter(None, map(region_of, seats)), None)
        self._buffers = BatchBuffers.if_large(observations, seats[-1].slots.stop, region)
        self._notices = notices

    def prepare(self, pending: PendingStep) -> None:
        pending.step = self._episodes.step + (pending.actions is not None)
        if self.verifier:
            self.verifier.note_actions(pending)
        if buffers := self._buffers:
            buffers.choose()
            for seat, request in pending.requests.items():
                # Observations that are only repeated come in the message, where they can be kept.
                moves = request.ops is None or any(request.ops)
                if moves and buffers.region and self._region_of(seat) is buffers.region:
                    request.into = buffers.offsets(seat.start)

    def finish(self, pending: PendingStep, replies: dict[Seat, Any]) -> Batch:
        """Raises RemoteError if an env has raised."""
        for seat, reply in replies.items():
            if type(reply) is not Columns:
                self.abandon(pending, replies)
                when = "in a reset" if pending.actions is None else "in a step"
                raise remote_error(seat, reply, when)
            if reply.notices:
                self._notices.warn(f"Client {seat}", reply.notices)
            if reply.cut:
                self._end_cut_episodes(seat, reply)
        if len(replies) < len(self._seats):
            replies = {seat: replies.get(seat) or _repeated(seat) for seat in self._seats}
        batch = assemble(self._layout, replies, pending.shape, self._buffers)
        if self.verifier:
            self.verifier.check_batch(batch, replies, pending.step)
        if pending.actions is None:
            self._count_reset(pending)
        else:
            self._count_step(pending, batch)
        return batch

    def _end_cut_episodes(self, seat: Seat, reply: Columns) -> None:
        """They end unfinished, so they are not logged."""
        for env in reply.cut:
            self._episodes.end(seat.start + env)

    def _count_reset(self, pending: PendingStep) -> None:
        # A client that resets itself has only shown where it is, and its episode goes on.
        over, ops = self._episodes.over, pending.ops
        self._episodes.restart(
            [
                slot
                for seat in pending.requests
                for slot in seat.slots
                if (ops is None or ops[slot])
                and (slot in over or not seat.client.dialect.resets_itself)
            ]
        )

    def _count_step(self, pending: PendingStep, batch: Batch) -> None:
        episodes, ops = self._episodes, pending.ops
        active = None if ops is None else ops == m.STEP
        outcomes = batch.rewards, batch.terminated, batch.truncated
        batch.episodes = finished = self._count(pending, outcomes, active)
        if batch.finals:
            episodes.restart(batch.finals)
        if ops is not None:
            episodes.restart((ops == m.RESET).nonzero()[0].tolist())
        if finished:
            episodes.write()
            if pending.limit and pending.autoreset and (stuck := episodes.over & finished.keys()):
                raise Unsupported(
                    f"The episode in {name_slots(sorted(stuck))} has reached "
                    f"max_episode_steps ({pending.limit}), but its client resets itself and cannot "
                    "be told to. Raise max_episode_steps to the env's own limit."
                )

    def _count(self, pending: PendingStep, outcomes: Any, active: Any) -> dict[int, Episode]:
        """Count each sub-step, and return the episodes that ended. A step limit truncates."""
        episodes, (rewards, terminated, truncated) = self._episodes, outcomes
        if rewards.ndim == 1:
            return episodes.count(rewards, terminated, truncated, active)
        finished: dict[int, Episode] = {}
        counted = terminated & (not pending.ignore_terminations)
        for at in range(rewards.shape[1]):
            if pending.limit is not None:
                truncated[:, at] |= episodes.elapsed + 1 >= pending.limit
            finished |= episodes.count(rewards[:, at], counted[:, at], truncated[:, at], active)
        return finished

    def abandon(self, pending: PendingStep, replies: Mapping[Seat, Any]) -> None:
        """Give up a step, and log the episodes that it is known to have finished."""
        if pending.actions is None:
            return
        length = int(np.prod(pending.shape[1:]))
        heard, parts = np.zeros(pending.shape[0], bool), []
        for seat in self._seats:
            reply = replies.get(seat)
            if reply is None or len(reply.terminated) != seat.size * length:
                parts.append(idle_columns(0, seat.size * length, []))
                continue
            parts.append(reply)
            heard[seat.rows] = True
            if isinstance(reply, Columns):
                self._end_cut_episodes(seat, reply)
            elif pending.limit:
                # Envs that did not step have no flags set, but would seem to reach the limit.
                _, terminated, truncated = join_outcomes([reply], (seat.size, length))
                unsure = slice(reply.env, None)
                heard[seat.rows][unsure] = (terminated | truncated)[unsure].any(axis=1)
        if pending.ops is not None:
            heard &= pending.ops == m.STEP
        self._count(pending, join_outcomes(parts, pending.shape), heard)
        self._episodes.write()


def _repeated(seat: Seat) -> Columns:
    """The part of a seat that was not asked: its last observations, and nothing else."""
    assert seat.last
    columns = idle_columns(seat.seq, seat.size, seat.last.observations)
    columns.stand_ins = seat.last.stand_ins
    if seat.last.digests:
        columns.digests = digests.of_idle_envs(seat.last.digests, seat.size)
    return columns
