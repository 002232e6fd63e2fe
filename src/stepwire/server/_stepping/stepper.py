"""The two ends of a step: what is done before it is sent, and what becomes of its replies."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from stepwire._errors import Unsupported
from stepwire._links.region import Region
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wording import name_slots
from stepwire.server._batch import Batch, Episode
from stepwire.server._dialects.client_batch import ClientBatch, idle_batch
from stepwire.server._notices import Notices
from stepwire.server._recovery.playing import remote_error
from stepwire.server._state import PendingStep, Seat
from stepwire.server._stepping import chunk_parts
from stepwire.server._stepping.assembly import assemble, join_outcomes
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.verify import Verifier

_STEP = bytes([m.STEP])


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
        self._notices, self._has_agents = notices, seats[0].client.agents is not None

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
            if type(reply) is not ClientBatch:
                self.abandon(pending, replies)
                when = "in a reset" if pending.actions is None else "in a step"
                raise remote_error(seat, reply, when)
            if reply.notices or reply.cut or reply.agent_ends:
                self._take_note(seat, reply)
            if reply.finals and pending.shape[1:] > (1,):
                self._discount_unrun_steps(seat, reply)
        if len(replies) < len(self._seats):
            replies = {seat: replies.get(seat) or _repeated(seat) for seat in self._seats}
        batch = assemble(self._layout, replies, pending.shape, self._buffers)
        if self._has_agents:
            _add_unpadded(batch, replies)
        if pending.success_keys or pending.every_step:
            batch.sub_steps = chunk_parts.gather(self._layout, pending, replies, batch)
        if self.verifier:
            self.verifier.check_batch(batch, replies, pending.step)
        if pending.actions is None:
            self._count_reset(pending.requests)
        else:
            self._count_step(pending, batch)
        return batch

    def run_in_parts(self, whole: PendingStep, run_part: Callable[[int, Array], Batch]) -> Batch:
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
                self._take_note(seat, reply)
            if requests[seat].into and self._buffers:  # it was sent as part of a whole step
                reply.observations = self._buffers.copy_out(seat.rows, reply.observations)
        batch = assemble(self._layout, replies, (len(slots),), None)
        batch.slots = np.array(slots)
        if self._has_agents:
            _add_unpadded(batch, replies)
        if self.verifier:
            self.verifier.check_batch(batch, replies, None)

        ops, episodes = None, self._episodes
        if any(request.ops or type(request) is m.Reset for request in requests.values()):
            ops = np.frombuffer(b"".join(map(_step_ops, requests.items())), np.uint8)
        ends = batch.terminated | batch.truncated
        batch.episodes = episodes.count_some(batch.slots, batch.rewards, ends, ops)
        if batch.finals:
            episodes.restart(batch.finals)
        if ops is not None:
            episodes.restart(batch.slots[ops == m.RESET].tolist())
            self._count_reset({s: each for s, each in requests.items() if type(each) is m.Reset})
        if batch.episodes:
            episodes.write()
        return batch

    def _take_note(self, seat: Seat, reply: ClientBatch) -> None:
        """Of its warnings, its agents' ends, and episodes that were cut and so are not logged."""
        self._notices.warn(f"Client {seat}", reply.notices or ())
        self._note_agent_ends(seat, reply)
        for env in reply.cut:
            self._episodes.end(seat.start + env)
        for env, traceback in reply.errors:
            self._notices.warn_with_lines(
                f"An env of client {seat} raised at step {seat.step}, in slot {seat.start + env}, "
                "and its episode was truncated",
                traceback,
            )

    def _note_agent_ends(self, seat: Seat, reply: ClientBatch | m.Failure) -> None:
        for end in reply.agent_ends or ():
            self._episodes.agent_lengths[seat.start + end.env] = end.steps

    def _discount_unrun_steps(self, seat: Seat, reply: ClientBatch) -> None:
        """Chunks count in full, until a client says at an episode's end that it ran less."""
        for final in reply.finals:
            if length := seat.client.dialect.reported_length(final.info):
                _, terminated, truncated = reply.outcomes(seat.size)
                ends, slot = (terminated | truncated)[final.env], seat.start + final.env
                before = length - int(ends.argmax()) - 1
                if before * len(ends) >= self._episodes.elapsed[slot]:  # a step or more a chunk
                    self._episodes.shorten(slot, before)

    def _count_reset(self, requests: Mapping[Seat, m.Advance]) -> None:
        # A client that resets itself has only shown where it is, and its episode goes on.
        over = self._episodes.over
        self._episodes.restart(
            [
                slot
                for seat, request in requests.items()
                for env, slot in enumerate(seat.slots)
                if (request.ops is None or request.ops[env])
                and (slot in over or not seat.client.dialect.resets_itself)
            ]
        )

    def _count_step(self, pending: PendingStep, batch: Batch) -> None:
        episodes, ops = self._episodes, pending.ops
        active = None if ops is None else ops == m.STEP
        count = episodes.count if len(pending.shape) == 1 else partial(self._count_chunk, pending)
        batch.episodes = finished = count(batch.rewards, batch.terminated, batch.truncated, active)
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
                    "be told to. Raise max_episode_steps to the env's own limit. Leave it out if "
                    "the client runs only a part of each chunk, since it counts whole chunks."
                )

    def _count_chunk(
        self, pending: PendingStep, rewards: Array, terminated: Array, truncated: Array, active: Any
    ) -> dict[int, Episode]:
        """Count each sub-step, and return the episodes that ended. A step limit truncates."""
        episodes = self._episodes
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
                parts.append(idle_batch(0, seat.size * length, []))
                continue
            parts.append(reply)
            heard[seat.rows] = True
            if isinstance(reply, m.Failure):
                self._note_agent_ends(seat, reply)
            if isinstance(reply, ClientBatch):
                self._take_note(seat, reply)
                if length > 1:
                    self._discount_unrun_steps(seat, reply)
            elif pending.limit:
                # Envs that did not step have no flags set, but would seem to reach the limit.
                _, terminated, truncated = join_outcomes([reply], (seat.size, length))
                unsure = slice(reply.env, None)
                heard[seat.rows][unsure] = (terminated | truncated)[unsure].any(axis=1)
        if pending.ops is not None:
            heard &= pending.ops == m.STEP
        self._count_chunk(pending, *join_outcomes(parts, (len(heard), length)), heard)
        self._episodes.write()


def _add_unpadded(batch: Batch, replies: Mapping[Seat, ClientBatch]) -> None:
    """What the rows of envs with agents do not show."""
    for seat, reply in replies.items():
        for end in reply.agent_ends:
            batch.agent_ends[seat.start + end.env] = end.terminated, end.truncated
        for env, others in reply.others:
            batch.others[seat.start + env] = others


def _step_ops(asked: tuple[Seat, m.Advance]) -> bytes:
    """What each of the seat's envs did in a step. In a reset, none takes one."""
    seat, request = asked
    return bytes(seat.size) if type(request) is m.Reset else request.ops or _STEP * seat.size


def _repeated(seat: Seat) -> ClientBatch:
    """The part of a seat that was not asked: its last observations, and nothing else."""
    assert seat.last
    batch = idle_batch(seat.seq, seat.size, seat.last.observations)
    batch.stand_ins = seat.last.stand_ins
    if seat.last.digests:
        batch.digests = digests.of_idle_envs(seat.last.digests, seat.size)
    return batch
