"""When the trainer has waited too long for its clients, and the errors that say so."""

import errno
import multiprocessing
import os
from time import monotonic

from stepwire._errors import BridgeError, BridgeTimeout, ClientLost
from stepwire._links.poller import Poller
from stepwire._options import Options
from stepwire._wording import name_slots
from stepwire.server._clients import Clients
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._state import Core, Phase, Presence, Seat

# After a loss, how long the others get to finish the step, whose episodes belong in the log.
_GRACE = 2.0
_SLOW = 0.2


class WaitTimeout(BridgeTimeout, multiprocessing.TimeoutError):
    """The trainer has waited for as long as it chose to this once. The run stays open."""


class Deadlines:
    """Holds the clients' times against the options. It owns no state of its own."""

    def __init__(
        self,
        options: Options,
        core: Core,
        clients: Clients,
        pending: PendingConnections,
        poller: Poller,
    ) -> None:
        self._options, self._core, self._clients = options, core, clients
        self._pending, self._poller = pending, poller

    def shortest(self) -> float:
        """How long a request may be open before any deadline needs to know of it."""
        return min(_SLOW, self._options["step_timeout"] or _SLOW, self._options["timeout"] or _SLOW)

    def check_step_timeout(self) -> None:
        seconds = self._options["step_timeout"]
        if seconds is None or self._core.ending or not self._clients.overdue(seconds):
            return
        self.read_all_answers()
        for seat in self._clients.overdue(seconds):
            self._clients.lose_hung(seat, seconds)

    def read_all_answers(self) -> None:
        """An answer that only lies unread is not late."""
        self._clients.tables.divide()
        until = monotonic() + _GRACE
        while self._poller.poll(0) and monotonic() < until:
            pass

    def check_limit(self, seconds: float) -> None:
        """Once the time of one wait is over, and it is not done."""
        if late := [seat for seat in self._core.seats if seat.task]:
            raise self._timeout(late, seconds, WaitTimeout)

    def _has_timed_out(self, since: float) -> bool:
        timeout = self._options["timeout"]
        return timeout is not None and self._clients.pauses.have_passed(timeout, since, monotonic())

    def _last_refusal(self) -> str:
        reason = self._pending.refusals.last
        return f"The last to try was turned away: {reason}. " if reason else ""

    def check_joining(self, started: float) -> None:
        """`started` is when the trainer began to wait, here and in `check_answers`."""
        core = self._core
        if core.filled < core.num_envs:
            self._check_descriptors()
        if core.filled < core.num_envs and self._has_timed_out(started):
            free, seconds = core.free_slots(), self._options["timeout"]
            advice = f"To join, run: {self._clients.join_command(len(free), None)}"
            if self._clients.own_tokens:
                advice = "Its program must connect to STEPWIRE_CONNECT, with STEPWIRE_TOKEN."
            advice = self._clients.hindrance(free[0]) or advice
            raise BridgeTimeout(
                f"No client took {name_slots(free)} within {seconds:g} s (timeout). "
                f"{self._last_refusal()}{advice}{self._clients.output(free[0])}",
                slots=free,
            )

    def _check_descriptors(self) -> None:
        """Without a free one, a client would wait in silence to be let in."""
        if self._pending.handshakes or self._poller.lingering:  # they may free some, or be the last
            return
        try:
            open(os.devnull, "rb").close()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise BridgeError(
                    "The trainer has run out of file descriptors, so no further client can join. "
                    "Raise `ulimit -n`, or use fewer clients."
                ) from None

    def check_answers(self, started: float) -> None:
        core, connections = self._core, self._clients.connections
        late = []
        for seat in core.seats:
            connection = connections[seat]
            if seat.phase is Phase.AWAITING_REPLACEMENT:
                self._check_descriptors()
                if self._has_timed_out(max(started, connection.down_since)):
                    seconds = f"{self._options['timeout']:g}"
                    why = (
                        f"None took its place in {seconds} s. {self._clients.hindrance(seat.start)}"
                    )
                    core.give_up(seat, self._last_refusal() + why.rstrip())
            elif seat.request and self._has_timed_out(max(started, connection.asked_at)):
                late.append(seat)
        if core.given_up:
            self._raise_loss(started)
        elif late:
            self.read_all_answers()
            if late := [
                s for s in late if s.request and self._has_timed_out(connections[s].asked_at)
            ]:
                raise self._timeout(late, self._options["timeout"], BridgeTimeout)

    def _raise_loss(self, started: float) -> None:
        """Unless it is worth waiting a little for other clients' answers, or for the cause."""
        core = self._core
        seat, advice = next(iter(core.given_up.items()))
        connection = self._clients.connections[seat]
        more_to_come = connection.awaits_account or any(other.request for other in core.seats)
        if not more_to_come or monotonic() > max(started, connection.down_since) + _GRACE:
            text = f"was lost at step {seat.step}: {seat.trouble.rstrip('.')}. {advice}"
            raise seat.error(ClientLost, text + self._clients.output(seat.start), seat.step)

    def _timeout(
        self, late: list[Seat], seconds: float | None, kind: type[BridgeTimeout]
    ) -> BridgeTimeout:
        first = late[0]
        asked = type(first.request or first.task).__name__.lower()
        named = [
            f"{seat}" + (", whose link is down" if seat.presence is Presence.AWAY else "")
            for seat in late
        ]
        return kind(
            f"No answer to a {asked} at step {first.step} within "
            f"{seconds:g} s from: {'; '.join(named)}. If its envs are only "
            f"slow, raise timeout.{self._clients.output(first.start)}",
            first.client.name,
            [slot for seat in late for slot in seat.slots],
            first.step,
        )
