"""A run under way: sends orders, and turns the replies into batches or errors."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepwire._errors import Unsupported, name_slots, printable
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.uneventful import is_uneventful
from stepwire.server._batch import Batch, Episode, assemble, outcomes
from stepwire.server._client_info import ClientInfo
from stepwire.server._event_loop import EventLoop
from stepwire.server._recovery.policy import Recovery, remote_error
from stepwire.server._recovery.replay import Replay
from stepwire.server._recovery.truncate import Truncate
from stepwire.server._state import Seat
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requests import PendingStep
from stepwire.server._stepping.verify import Verifier

log = logging.getLogger("stepwire")

_MOST_DROPPED = 100
_ADVICE = "To go on after a loss, set on_client_lost to 'replay' or 'truncate'."


class Stepper:
    def __init__(
        self, loop: EventLoop, episodes: Episodes, observations: Layout, actions: Layout
    ) -> None:
        options = loop.options
        self.seats = loop.core.seats
        self.order: PendingStep | None = None  # sent, and not yet received
        self._loop, self._clients, self._episodes = loop, loop.clients, episodes
        self._layout = observations
        self._dropped: set[str] = set()
        self._replies: list[Any] = []  # to the open order, once collected
        self._recovery: Recovery | None = None
        self._truncate: Truncate | None = None
        if options.on_client_lost == "replay":
            self._recovery = Replay(loop)
        elif options.on_client_lost == "truncate":
            self._recovery = self._truncate = Truncate(loop, observations, episodes)
        self.verifier = Verifier(observations, actions, self.seats) if options.verify else None
        # Truncation needs the last observations as they were sent, so it has them in messages.
        links = [] if self._truncate else [seat.client.link for seat in self.seats]
        region = next((link.region for link in links if link and link.region), None)
        self._buffers = BatchBuffers.if_large(observations, options.num_envs, region)

    def send(self, order: PendingStep) -> None:
        clients, truncate = self._clients, self._truncate
        order.step = self._episodes.step + (order.columns is not None)
        if clients.vacant:
            self._raise_if_lost(order.step)
        if self.verifier:
            self.verifier.gave(order)
        if self._buffers:
            self._place(order, self._buffers)
        self.order, self._replies = order, []
        requests: Sequence[m.Request] = order.requests
        if truncate and truncate.held:
            requests = [
                request if seat.phase == "vacant" else truncate.divert(seat, request)
                for seat, request in zip(self.seats, requests, strict=True)
            ]
        clients.ask_all(self.seats, requests)

    def _place(self, order: PendingStep, buffers: BatchBuffers) -> None:
        """Choose the batch's memory, and tell the clients that share it where to write."""
        buffers.choose()
        if buffers.region:
            for index, seat in enumerate(self.seats):
                link = seat.client.link
                shared = link is not None and link.region is buffers.region
                order.requests[index].into = buffers.offsets(seat.start) if shared else None

    def _raise_if_lost(self, step: int) -> None:
        if not self._recovery:
            seat = min(self._clients.vacant, key=lambda seat: seat.start)
            raise self._loop.loss(seat.client, step, _ADVICE)

    def _gather(
        self, seats: Sequence[Seat[ClientInfo]], requests: Sequence[m.Request], step: int
    ) -> list[Any]:
        """Each seat's reply, which may be a failure."""
        loop, recovery = self._loop, self._recovery
        loop.wait_for_answers(step)
        if loop.clients.vacant and any(seat.reply is None for seat in seats):
            self._raise_if_lost(step)
        self._replies = replies = list(map(loop.core.collect, seats))
        if recovery:
            for index, (seat, request) in enumerate(zip(seats, requests, strict=True)):
                if replies[index] is None:
                    replies[index] = recovery.recover(seat, request, step)
                elif seat not in loop.clients.vacant and isinstance(request, (m.Step, m.Chunk)):
                    loop.clients.tries.pop(seat.start, None)
                if type(replies[index]) is not m.Failure:
                    recovery.record(seat, request, replies[index], step)
                elif isinstance(request, m.Advance):
                    recovery.failed.add(seat)
        return replies

    def call(self, calls: Mapping[Seat[ClientInfo], m.Call]) -> list[m.Returned]:
        seats, requests, step = list(calls), list(calls.values()), self._episodes.step
        self._clients.ask_all(seats, requests)
        replies = self._gather(seats, requests, step)
        for seat, request, reply in zip(seats, requests, replies, strict=True):
            if type(reply) is m.Failure:
                raise remote_error(seat, reply, f"on '{request.name}'", step)
        return replies

    def receive(self) -> Batch:
        order, seats, truncate = self.order, self.seats, self._truncate
        assert order is not None
        step = order.step
        replies = self._gather(seats, order.requests, step)
        whole = order.ops is None and len(order.shape) == 1
        if whole and not truncate and all(map(is_uneventful, replies)):
            self.order = None
            batch = assemble(self._layout, seats, replies, order.shape, self._buffers)
            self._episodes.count(batch.rewards, None, None)
            return batch
        for index, reply in enumerate(replies):
            if type(reply) is m.Failure:
                self.abandon()
                when = "in a reset" if order.columns is None else "in a step"
                raise remote_error(seats[index], reply, when, step)
            if reply.dropped:
                self._warn_dropped(seats[index], reply.dropped)
        self.order = None
        if truncate and truncate.held:
            replies = list(map(truncate.fit, seats, order.requests, replies))
        batch = assemble(self._layout, seats, replies, order.shape, self._buffers)
        if self.verifier:
            length = order.shape[1] if len(order.shape) > 1 else 1
            self.verifier.attested(replies, length, step, list(truncate.held) if truncate else [])
            finals = {slot: final[0] for slot, final in batch.finals.items()}
            flags = batch.terminated, batch.truncated
            self.verifier.check(batch.observations, finals, (batch.rewards, *flags))
        if truncate and truncate.held:
            truncate.patch(batch, order)
        self._count(batch, order)
        return batch

    def _count(self, batch: Batch, order: PendingStep) -> None:
        episodes = self._episodes
        if order.columns is None:
            chosen = range(order.shape[0]) if order.ops is None else np.flatnonzero(order.ops)
            # A client that resets itself has only shown where it is, and its episode goes on.
            driven = {s for seat in self.seats if seat.client.native for s in seat.slots}
            episodes.restart([int(s) for s in chosen if s in driven or s in episodes.over])
            return
        active = None if order.ops is None else order.ops == m.STEP
        batch.episodes = self._tally(
            order, batch.rewards, batch.terminated, batch.truncated, active
        )
        if batch.finals:
            episodes.restart(list(batch.finals))
        if order.ops is not None:
            episodes.restart(np.flatnonzero(order.ops == m.RESET).tolist())
        if batch.episodes:
            episodes.write()
            if order.limit and order.autoreset and (stuck := episodes.over & batch.episodes.keys()):
                raise Unsupported(
                    f"The episode in {name_slots(sorted(stuck))} has reached "
                    f"max_episode_steps ({order.limit}), but its client resets itself and cannot "
                    "be told to. Raise max_episode_steps to the env's own limit."
                )

    def _tally(
        self,
        order: PendingStep,
        rewards: Array,
        terminated: Array,
        truncated: Array,
        active: Array | None,
    ) -> dict[int, Episode]:
        episodes = self._episodes
        if len(order.shape) == 1:
            ended = 1 in terminated.tobytes() or 1 in truncated.tobytes()
            return episodes.count(rewards, terminated | truncated if ended else None, active)
        finished = {}
        for at in range(order.shape[1]):
            if order.limit is not None:
                truncated[:, at] |= episodes.elapsed + 1 >= order.limit
            ends = truncated[:, at] | (terminated[:, at] & (not order.ignore_terminations))
            finished.update(episodes.count(rewards[:, at], ends, active))
        return finished

    def abandon(self) -> None:
        """Give up the open order, and log the episodes that it is known to have finished."""
        order, self.order = self.order, None
        if order is None or order.columns is None:
            return
        length = int(np.prod(order.shape[1:]))
        heard = np.zeros(order.shape[0], bool)
        parts: list[m.Outcome] = []
        for index, seat in enumerate(self.seats):
            reply: Any = self._clients.salvage.pop(seat, None) or seat.reply
            reply = reply or (self._replies[index] if self._replies else None)
            whole = reply is not None and len(reply.terminated) == seat.size * length
            parts.append(reply if whole else m.Outcome(seq=0, **m.blank(seat.size * length)))
            heard[seat.rows] = whole
            if whole and order.limit and type(reply) is m.Failure:
                # Envs that did not step have no flags set, but would seem to reach the limit.
                _, terminated, truncated = outcomes([reply], (seat.size, length))
                unsure = slice(reply.env, None)
                heard[seat.rows][unsure] = (terminated | truncated)[unsure].any(axis=1)
        if order.ops is not None:
            heard &= order.ops == m.STEP
        self._tally(order, *outcomes(parts, order.shape), heard)
        self._episodes.write()

    def _warn_dropped(self, seat: Seat[ClientInfo], keys: list[str]) -> None:
        for key in keys:
            if key not in self._dropped and len(self._dropped) < _MOST_DROPPED:
                self._dropped.add(key)
                log.warning("Client %s leaves %s out of its infos.", seat.client, printable(key))
