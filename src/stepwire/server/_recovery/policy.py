"""The three values of `on_client_lost`, and what they share.

If a replacement is lost too, its recovery is dropped and the next one's starts afresh. A reset with
`rebuild` is one task, so a loss between the rebuild and the reset repeats both. The record gets
both once the reset is answered, and the journal then forgets all that those envs were asked before.
"""

from abc import ABC, abstractmethod

import msgspec
from xxhash import xxh32_intdigest

from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire.server._dialects.client_batch import Reply
from stepwire.server._recovery.playing import rebuild
from stepwire.server._recovery.restoring import Restorer
from stepwire.server._state import Recovery, Seat


class Policy(ABC):
    """The core's `LossPolicy`. It owns the run's record, if one is kept."""

    replaces = True
    needs_observations = False

    def __init__(self, restorer: Restorer | None = None) -> None:
        self.restorer, self.records = restorer, restorer is not None

    def record(self, seat: Seat, task: m.Request, reply: Reply, step: int) -> None:
        assert self.restorer
        self.restorer.record.add(seat, task, reply, step)

    def watches(self, seat: Seat, call: m.Call) -> bool:
        return self.restorer is not None and self.restorer.record.watches(seat, call)

    def obstacle(self, seat: Seat) -> str:
        return ""

    @abstractmethod
    def recover(self, seat: Seat) -> Recovery: ...

    def diverts(self, seat: Seat) -> bool:
        return seat.client.is_stale

    def divert(self, seat: Seat) -> Recovery | None:
        if seat.client.is_stale:
            return self._on_unused_envs(seat)
        return self.carry_out(seat, seat.task) if _rebuilds(seat) else None

    def _on_unused_envs(self, seat: Seat) -> Recovery:
        assert self.restorer
        yield from self.restorer.unused_envs(seat)
        return (yield from self.carry_out(seat, seat.task))

    def carry_out(self, seat: Seat, request: m.Request) -> Recovery:
        """The seat's task, in the form of `request`, after any rebuild that is part of it.

        The two are one step of the run: if the client is lost in between, both are done again.
        """
        if not _rebuilds(seat):
            return (yield request)
        making = rebuild_for(seat.task, seat.size)
        yield from rebuild(seat, making)
        reply = yield request
        if self.restorer:
            self.restorer.record.add_rebuild(seat, making)
        return reply

    def unsettled(self, seat: Seat) -> str:
        """Why the seat's envs are not yet what the trainer sees of them, if they are not."""
        return ""


class Raise(Policy):
    """on_client_lost="raise": a loss ends the run."""

    replaces = False

    def obstacle(self, seat: Seat) -> str:
        replay = "'replay' or " if Feature.REPLAY in seat.client.features else ""
        return f"To go on after a loss, set on_client_lost to {replay}'truncate'."

    def recover(self, seat: Seat) -> Recovery:
        raise AssertionError("every loss has an obstacle")


def _rebuilds(seat: Seat) -> bool:
    return seat.task is seat.rebuilding


def rebuild_for(reset: m.Reset, size: int) -> m.Rebuild:
    """The global seeds are digests, so that no env draws what a policy with its seed does."""
    envs = [env for env, op in enumerate(m.ops_of(reset, size)) if op]
    seeds = [reset.seeds[env] for env in envs] if reset.seeds else []
    return m.Rebuild(envs, [None if s is None else xxh32_intdigest(m.to_msgpack(s)) for s in seeds])


def for_replacement(request: m.Request) -> m.Request:
    """A replacement may not share the lost client's memory."""
    return (
        msgspec.structs.replace(request, into=None) if isinstance(request, m.Advance) else request
    )
