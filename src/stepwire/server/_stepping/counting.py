"""What a batch means for the count of episodes, and the warnings that came with it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from stepwire._errors import Unsupported
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wording import name_slots
from stepwire.server._batch import Batch, Episode
from stepwire.server._dialects.client_batch import ClientBatch, idle_batch
from stepwire.server._notices import Notices
from stepwire.server._state import PendingStep, Seat
from stepwire.server._stepping.assembly import join_outcomes
from stepwire.server._stepping.episodes import Episodes

_STEP = bytes([m.STEP])


class Counting:
    """Tells `Episodes` what each slot has done in a reset, step or chunk. It owns no state."""

    def __init__(self, episodes: Episodes, notices: Notices) -> None:
        self.episodes, self._notices = episodes, notices

    def count_some(self, requests: Mapping[Seat, m.Advance], batch: Batch) -> None:
        """A first-ready batch, which answers these requests."""
        ops, episodes = None, self.episodes
        if any(request.ops or type(request) is m.Reset for request in requests.values()):
            ops = np.frombuffer(b"".join(map(_step_ops, requests.items())), np.uint8)
        ends = batch.terminated | batch.truncated
        batch.episodes = episodes.count_some(batch.slots, batch.rewards, ends, ops)
        if batch.finals:
            episodes.restart(batch.finals)
        if ops is not None:
            episodes.restart(batch.slots[ops == m.RESET].tolist())
            self.count_reset({s: each for s, each in requests.items() if type(each) is m.Reset})
        if batch.episodes:
            episodes.write()

    def take_note(self, seat: Seat, reply: ClientBatch, is_long_chunk: bool) -> None:
        """Of its warnings, its agents' ends, and episodes that were cut and so are not logged."""
        if reply.notices:
            self._notices.warn(f"Client {seat}", reply.notices)
        self._note_agent_ends(seat, reply)
        for env in reply.cut:
            self.episodes.end(seat.start + env)
        for env, traceback in reply.errors:
            self._notices.warn_with_lines(
                f"An env of client {seat} raised at step {seat.step}, in slot {seat.start + env}, "
                "and its episode was truncated",
                traceback,
            )
        if is_long_chunk:
            self._discount_unrun_steps(seat, reply)

    def _note_agent_ends(self, seat: Seat, reply: ClientBatch | m.Failure) -> None:
        for end in reply.agent_ends or ():
            self.episodes.agent_lengths[seat.start + end.env] = end.steps

    def _discount_unrun_steps(self, seat: Seat, reply: ClientBatch) -> None:
        """Chunks count in full, until a client says at an episode's end that it ran less."""
        for final in reply.finals:
            if length := seat.client.dialect.reported_length(final.info):
                _, terminated, truncated = reply.outcomes(seat.size)
                ends, slot = (terminated | truncated)[final.env], seat.start + final.env
                before = length - int(ends.argmax()) - 1
                if before * len(ends) >= self.episodes.elapsed[slot]:  # a step or more a chunk
                    self.episodes.shorten(slot, before)

    def count_reset(self, requests: Mapping[Seat, m.Advance]) -> None:
        # A client that resets itself has only shown where it is, and its episode goes on.
        over = self.episodes.over
        self.episodes.restart(
            [
                slot
                for seat, request in requests.items()
                for env, slot in enumerate(seat.slots)
                if (request.ops is None or request.ops[env])
                and (slot in over or not seat.client.dialect.resets_itself)
            ]
        )

    def count_step(self, pending: PendingStep, batch: Batch) -> None:
        episodes, ops = self.episodes, pending.ops
        active = None if ops is None else ops == m.STEP
        count = partial(self._count_chunk, pending) if pending.reset_if else episodes.count
        batch.episodes = finished = count(batch.rewards, batch.terminated, batch.truncated, active)
        if batch.finals:
            episodes.restart(batch.finals)
        if ops is not None:
            episodes.restart((ops == m.RESET).nonzero()[0].tolist())
        if finished:
            episodes.write()
            if pending.limit and pending.autoreset and (stuck := episodes.over.keys() & finished):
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
        episodes = self.episodes
        finished: dict[int, Episode] = {}
        counted = terminated & (not pending.ignore_terminations)
        for at in range(rewards.shape[1]):
            if pending.limit is not None:
                truncated[:, at] |= episodes.elapsed + 1 >= pending.limit
            finished |= episodes.count(rewards[:, at], counted[:, at], truncated[:, at], active)
        return finished

    def abandon(self, pending: PendingStep, parts: Mapping[Any, Any]) -> None:
        """Give up a step, and log the episodes that it is known to have finished.

        `parts` covers all slots in order, with None for a seat of which nothing was heard.
        """
        if pending.actions is None:
            return
        length = int(np.prod(pending.shape[1:]))
        heard, outcomes = np.zeros(pending.shape[0], bool), []
        for seat, reply in parts.items():
            if reply is None or len(reply.terminated) != seat.size * length:
                outcomes.append(idle_batch(0, seat.size * length, []))
                continue
            outcomes.append(reply)
            heard[seat.rows] = True
            if not isinstance(seat, Seat):  # what a group says in the table needs no note
                continue
            if isinstance(reply, m.Failure):
                self._note_agent_ends(seat, reply)
            if isinstance(reply, ClientBatch):
                self.take_note(seat, reply, length > 1)
            elif pending.limit:
                # Envs that did not step have no flags set, but would seem to reach the limit.
                _, terminated, truncated = join_outcomes([reply], (seat.size, length))
                unsure = slice(reply.env, None)
                heard[seat.rows][unsure] = (terminated | truncated)[unsure].any(axis=1)
        if pending.ops is not None:
            heard &= pending.ops == m.STEP
        self._count_chunk(pending, *join_outcomes(outcomes, (len(heard), length)), heard)
        self.episodes.write()


def add_unpadded(batch: Batch, replies: Mapping[Seat, ClientBatch]) -> None:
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
