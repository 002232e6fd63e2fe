"""The clients that hold seats: who is connected, away or lost, and the launcher's fleet.

A launcher kills a client that has passed `step_timeout`. One that was started by hand is refused if
it wakes up later.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic

from stepwire._client.join_policy import HANDED_OVER
from stepwire._errors import ProtocolError, TooLarge
from stepwire._launcher import Fleet, LaunchSpec, Share, show_output
from stepwire._links.base import Link
from stepwire._links.region import Region
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wording import name_slots, printable
from stepwire.server._pauses import Pauses
from stepwire.server._seat_connection import SeatConnection
from stepwire.server._state import Core, PendingStep, Plan, Presence, Seat
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._tables import Tables

log = logging.getLogger("stepwire")

# A client may be dead once it has kept the trainer waiting this long.
_SUSPECT_AFTER = 1.0
_NEW_ENVS = "the run needs envs that have not been used"


class Clients:
    """It owns each seat's connection, and tells the core what happens to them."""

    def __init__(
        self, core: Core, reconnect_timeout: float, join_command: Callable[[int, int | None], str]
    ) -> None:
        """`join_command` is what a user runs to fill a number of slots from a first one."""
        self.connections: dict[Seat, SeatConnection] = {}
        self.tables = Tables(core, self.connections)
        self.plan: LaunchSpec | None = None  # that the launcher was given
        self.fleet: Fleet | None = None
        self._core, self._reconnect_timeout = core, reconnect_timeout
        self.join_command = join_command
        self.banned: set[bytes] = set()  # the ids of clients that hung, which may not come back
        # By first slot, for launched clients that had joined: the restarts before the run's start.
        self._early_restarts: dict[int, int] = {}
        self.pauses = Pauses()
        self.max_concurrency: int | None = None  # how many may work on a step or reset at once
        self.turns: deque[tuple[Seat, m.Request, int]] = deque()  # those that wait because of it
        self.handing_over = False  # whether they are to join a newer bridge when this one closes

    @property
    def own_tokens(self) -> Mapping[str, Share]:
        """Those of the launcher's programs."""
        return self.plan.own_tokens if self.plan else {}

    def attach(self, seat: Seat, link: Link, scheme: str) -> None:
        """A client has just taken the seat."""
        self.tables.outdate()
        self.tables.add_times()
        connection = SeatConnection(self, self._core, seat, seat.client.dialect, scheme, link)
        link.receiver = self.connections[seat] = connection
        log.info("Client %s has joined.", seat)
        self._early_restarts.setdefault(seat.start, 0)
        if self._core.recover(seat):
            connection.transmit()

    def resume(self, seat: Seat, link: Link, scheme: str) -> None:
        """The seat's own client has connected again."""
        self.tables.outdate()
        connection = self.connections[seat]
        if connection.link:
            connection.link.close()
        connection.link, connection.scheme, link.receiver = link, scheme, connection
        connection.reconnects += 1
        log.info("Client %s has resumed.", seat)
        repeat = self._core.resume(seat)
        if self._core.ending:
            self.dismiss(connection)
        elif repeat:
            asked_at = connection.asked_at
            connection.transmit()
            connection.asked_at = asked_at

    def ask(self, requests: Mapping[Seat, m.Request], step: int, fit_table: bool = False) -> None:
        ask, connections = self._core.ask, self.connections
        for seat, request in requests.items():
            if not ask(seat, request, step):
                connections[seat].asked_at = monotonic()
            elif not (fit_table and self.tables.ask(seat)):
                connections[seat].transmit()

    def ask_for_step(self, pending: PendingStep) -> None:
        """Those of its seats that have their own requests."""
        if self.max_concurrency:
            self.turns.extend((*each, pending.step) for each in pending.requests.items())
            self.give_turns()
        else:
            self.ask(pending.requests, pending.step, pending.fits_table)

    def give_turns(self) -> None:
        while self.turns and self._core.unanswered < (self.max_concurrency or 1):
            seat, request, step = self.turns.popleft()
            self.ask({seat: request}, step)

    def restore(self, tasks: Mapping[Seat, m.Request], step: int, plan: Plan) -> None:
        for seat, task in tasks.items():
            if self._core.ask_after(seat, task, step, plan):
                self.connections[seat].transmit()

    def region_of(self, seat: Seat) -> Region | None:
        """The memory that its client shares with this process, if any."""
        link = self.connections[seat].link
        return link.region if link else None

    def aim(self, seat: Seat, request: m.Advance, buffers: BatchBuffers) -> None:
        """Have the observations of its answer land in the batch, if its link allows that."""
        if buffers.region and self.region_of(seat) is buffers.region:
            request.into = buffers.offsets(seat.start)
        elif seat.client.dialect.ends_with_columns and not self._core.policy.needs_observations:
            self.connections[seat].landing = request, buffers.rooms(seat.rows)

    def on_leaving_the_table(self, connection: SeatConnection) -> None:
        self.tables.release(connection.seat)

    def on_reply_beside_the_table(self, connection: SeatConnection) -> None:
        self.tables.check_room(connection.seat)

    def on_protocol_error(self, connection: SeatConnection, error: ProtocolError) -> None:
        core, seat = self._core, connection.seat
        # Only max_restarts ends the loop of a client that rejoins at once, and only in a run.
        endless = connection.dialect.rejoins_at_once and not (
            core.started and core.has_tries_left(seat)
        )
        code: m.StopCode = "refused" if endless or isinstance(error, TooLarge) else "resync"
        self.lose(seat, printable(error, 4000), code)

    def on_left(self, connection: SeatConnection, reason: str) -> None:
        self.lose(connection.seat, reason, "done", ending=True)

    def on_closed(self, connection: SeatConnection, reason: str) -> None:
        seat = connection.seat
        self.tables.outdate()
        if seat.presence is Presence.LOST:  # for what it had written in the table
            return
        if self._core.started and Feature.RESUME in seat.client.features:
            self._core.drop(seat, reason)
            connection.down_since = monotonic()
            log.info("The link to client %s is down (%s).", seat, reason)
        else:
            self.lose(seat, reason, "done", ending=True)

    def lose(
        self, seat: Seat, reason: str, code: m.StopCode = "resync", *, ending: bool = False
    ) -> None:
        """With `ending`, the client's process is on its way out, and a launcher will know why."""
        core, connection = self._core, self.connections[seat]
        was_lost = seat.presence is Presence.LOST
        self.tables.outdate()
        self.tables.release(seat)
        if seat.presence is Presence.LOST and not was_lost:  # for what it had written in the table
            return
        connection.dismiss(code, reason)
        if seat.presence is not Presence.LOST:
            connection.down_since = monotonic()
        core.lose(seat, reason, connection.dialect.unfinished())
        connection.awaits_account = ending and self.fleet is not None
        if not core.started:
            del self.connections[seat]
            level = logging.INFO if code == "done" else logging.WARNING
            log.log(level, "Client %s has given up its slots: %s.", seat, reason)
        elif core.policy.replaces and not core.ending:
            log.warning("Client %s is lost: %s.", seat, reason.rstrip("."))
            if core.has_tries_left(seat) and seat not in core.given_up:
                connection.awaits_account = False
                self._find_replacement(seat)

    def _renew(self, seat: Seat) -> None:
        """A client that was started by hand makes new envs and joins again, as after any resync."""
        connection = self.connections[seat]
        connection.dismiss("done" if self.fleet else "resync", _NEW_ENVS)
        connection.down_since = monotonic()
        self._core.renew(seat, _NEW_ENVS)
        if self.fleet:
            self.fleet.restart(seat.start)

    def hand_over(self) -> None:
        """A launcher's clients end with their bridge, so this is for those started by hand."""
        self.handing_over = self.fleet is None

    def dismiss(self, connection: SeatConnection, failed: bool = False) -> None:
        """The run is over."""
        if self.handing_over:  # a client that is told to resync joins as a newcomer, with new envs
            connection.dismiss("resync", HANDED_OVER)
        else:
            connection.dismiss("failed" if failed else "done", self._core.ending)

    def dismiss_fleet(self) -> None:
        """Before the run: end all launched clients, and free their slots."""
        for seat in list(self.connections):
            self.lose(seat, "the clients are being started again", "done")
        fleet, self.fleet, self._early_restarts = self.fleet, None, {}
        if fleet:
            fleet.stop()

    def _find_replacement(self, seat: Seat) -> None:
        if self.fleet:
            self.fleet.restart(seat.start)
        else:
            command = self.join_command(seat.size, seat.start)
            log.warning("Waiting for a client to take its place: %s", command)

    def output(self, first_slot: int) -> str:
        """For an error's end: what the launcher's client from that slot has printed, if known."""
        return show_output(self.fleet.output(first_slot)) if self.fleet else ""

    def hindrance(self, first_slot: int) -> str:
        """For an error's end: why the launcher's client from that slot has not come, if known."""
        return self.fleet.hindrance(first_slot) if self.fleet else ""

    def overdue(self, seconds: float) -> list[Seat]:
        """The seats whose client has had its request for longer than that."""
        now, have_passed = monotonic(), self.pauses.have_passed
        return [
            seat
            for seat in self._core.seats
            if seat.request
            and type(seat.request) is not m.Rebuild  # which takes as long as a start
            and have_passed(seconds, self.connections[seat].asked_at, now)
        ]

    def are_paused(self) -> bool:
        """Ask the launcher whether a client stands at a debugger's prompt, and take note of it."""
        self.pauses.note(self.fleet is not None and self.fleet.is_being_debugged())
        return self.pauses.paused

    def lose_hung(self, seat: Seat, seconds: float) -> None:
        if seat.client.join and seat.client.join.id:
            self.banned.add(seat.client.join.id)
        self.lose(
            seat, f"it took longer than {seconds:g} s over a request (step_timeout)", "refused"
        )

    def may_be_dead(self, seat: Seat) -> bool:
        return self._is_late(seat) or self.connections[seat].has_ended()

    def _is_late(self, seat: Seat) -> bool:
        asked_at = self.connections[seat].asked_at
        return seat.request is not None and monotonic() > asked_at + _SUSPECT_AFTER

    def check_timers(self, now: float) -> None:
        core = self._core
        if core.ending:
            return
        while core.to_renew:
            self._renew(core.to_renew[0])
        # Looked up before the launcher is asked, so that its better account is the one given.
        ended = [seat for seat in core.seats if self._has_ended(seat)]
        for first_slot, reason in (self.fleet.exits() if self.fleet else {}).items():
            self._exited(first_slot, reason)
        for seat in ended:
            if seat.presence is not Presence.LOST:
                self.lose(seat, "its process has ended", ending=True)
        patience = self._reconnect_timeout
        for seat in core.seats:
            if seat.presence is Presence.AWAY and self.pauses.have_passed(
                patience, self.connections[seat].down_since, now
            ):
                self.lose(seat, f"{seat.trouble}, and it was not back within {patience:g} s")
        self.give_turns()

    def _has_ended(self, seat: Seat) -> bool:
        # A child of its own may hold its link open, so a live link proves nothing.
        suspect = self._is_late(seat) or seat.presence is Presence.AWAY
        return suspect and self.connections[seat].has_ended()

    def _exited(self, first_slot: int, reason: str) -> None:
        core = self._core
        seat = next((seat for seat in core.seats if seat.start == first_slot), None)
        if not reason and seat and seat.presence is Presence.HERE:
            return  # it was told to stop, since a client that was started by hand has its slots
        restarts = self._early_restarts.get(first_slot, core.max_restarts)
        if (
            not core.started
            and core.policy.replaces
            and restarts < core.max_restarts
            and self.fleet
        ):
            log.warning("The client from slot %d is lost before the run: %s", first_slot, reason)
            if seat:
                self.lose(seat, reason, "done")
            self._early_restarts[first_slot] += 1
            self.fleet.restart(first_slot)
        elif seat is None or not core.started:
            who, why = name_slots([first_slot]), reason or "it has stopped"
            text = f"The client from {who} could not start: {why}{self.output(first_slot)}"
            assert self.fleet
            core.fail(self.fleet.start_error(first_slot, text))
        elif self.connections[seat].awaits_account or seat in core.given_up:
            self.connections[seat].awaits_account = False
            core.explain_loss(seat, reason or seat.trouble)
        else:  # the client itself, or a replacement that did not get as far as joining
            self.lose(seat, reason or "it has stopped")
