"""The server's event loop: the trainer's thread runs it in a step, and another thread otherwise."""

import contextlib
import errno
import gc
import multiprocessing
import os
import threading
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from stepwire import _links
from stepwire._errors import AddressInUse, BridgeError, BridgeTimeout, ClientLost
from stepwire._launcher import LaunchSpec
from stepwire._links.address import Address
from stepwire._links.base import Listener
from stepwire._links.poller import TICK, BackgroundPoller, Poller
from stepwire._options import Options
from stepwire._processes import cores
from stepwire._wire.features import Feature
from stepwire._wording import name_slots
from stepwire.server._clients import Clients
from stepwire.server._interrupts import Interrupts
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._joining.prompt import JoinPrompt, join_command
from stepwire.server._notices import Notices
from stepwire.server._state import Core, Phase, Presence, Seat
from stepwire.server._status import StatusTracker

# After a loss, how long the others get to finish the step, whose episodes belong in the log.
_GRACE = 2.0
_CLOSING_SECONDS = 1.0
_BACKGROUND_TURN = 0.02
_TIMERS_PER_CLIENT = 0.001


class WaitTimeout(BridgeTimeout, multiprocessing.TimeoutError):
    """The trainer has waited for as long as it chose to this once. The run stays open."""


class EventLoop:
    """It owns the listeners, the poller, the background thread and every deadline."""

    def __init__(
        self, options: Options, core: Core, status: StatusTracker, notices: Notices
    ) -> None:
        self._options, self._core, self._status = options, core, status
        self.lock = threading.RLock()
        self.addresses: list[Address] = []
        self._join_command = partial(join_command, options, self.addresses)
        self.clients = Clients(core, options["reconnect_timeout"], self._join_command)
        self.admission = Admission(options, core, self.clients, notices)
        self.interrupts = Interrupts(core)
        self.limit: tuple[float, float] | None = None  # seconds to wait at most, and since when
        self.spin = False  # whether both sides stay awake for a moment while they wait
        self._pending = PendingConnections(options, self.admission, self.status)
        self._usable_cores = cores.usable_cores()
        self._poller = Poller()
        self._listeners: list[Listener] = []
        self._background: BackgroundPoller | None = None
        self._next_timers = 0.0
        self._next_look = 0.0  # at the deadlines too, which only the trainer's thread can raise

    def open(self) -> None:
        options = self._options
        for address in options["addresses"]:
            self._listeners.append(self._listen(address))
            self.addresses.append(self._listeners[-1].address)
        self._background = BackgroundPoller(self.lock, self._serve_in_background, TICK)
        self._launch()

    def _launch(self) -> None:
        options = self._options
        if options["launcher"]:
            timing = options["keepalive"], options["reconnect_timeout"]
            keys = options["link_settings"].tls_cert, options["link_settings"].curve_key
            spec = LaunchSpec(
                tuple(self.addresses),
                options["num_envs"],
                options["run_token"].text,
                *timing,
                *keys,
                self.admission.secret,
                self.admission.own_tokens if options["run_token"].is_made else None,
                self.admission.grouping.slots_per_env,
                self.admission.grouping.first_slots,
            )
            self.clients.fleet = options["launcher"].start(spec)

    def _launch_again(self) -> None:
        self.clients.dismiss_fleet()
        self._read_all_answers()  # and so turn away those of its clients that were still joining
        self.admission.own_tokens.clear()
        self.admission.grouping.relaunched()
        self._launch()

    def _listen(self, address: Address, first_try: bool = True) -> Listener:
        accept = partial(self._pending.accept, address.scheme)
        try:
            return _links.listen(address, self._poller, self._options["link_settings"], accept)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            if taken and first_try:
                gc.collect()  # a bridge that was dropped inside a cycle may have it
                return self._listen(address, False)
            raise (AddressInUse if taken else BridgeError)(
                f"Cannot listen on {address}: "
                + ("it is in use. Stop the run that has it, or" if taken else f"{error}. To go on,")
                + " give listen another address."
            ) from None

    def status(self) -> dict[str, Any]:
        return self._status.figures(self.clients.connections, self.addresses)

    def _serve_in_background(self) -> bool:
        until, served = monotonic() + _BACKGROUND_TURN, False
        try:
            while self._poller.poll(0) and monotonic() < until:
                served = True
            if monotonic() >= self._next_timers:
                self._check_timers()
        except Exception as error:  # the trainer must hear of it, and this thread cannot tell it
            fault = BridgeError(f"The server failed between steps: {error!r}")
            fault.__cause__ = error
            self._core.fail(fault)
        # Handshakes take several turns, and should not wait a whole tick for each.
        return served and bool(self._pending.handshakes)

    def _check_timers(self) -> None:
        now = monotonic()
        self._poller.check_timers(now)
        if not self.clients.are_paused():
            self._pending.check_timers(now)
        if not self.admission.grouping.must_relaunch:  # then its clients are meant to exit
            self.clients.check_timers(now)
        self._check_step_timeout()
        self._status.check_timers(self.clients.connections, now)
        # Each look at hundreds of clients takes longer, so it is taken less often.
        self._next_timers = now + TICK / 2 + len(self._core.seats) * _TIMERS_PER_CLIENT

    def _check_step_timeout(self) -> None:
        seconds = self._options["step_timeout"]
        if seconds is None or self._core.ending or not self.clients.overdue(seconds):
            return
        self._read_all_answers()
        for seat in self.clients.overdue(seconds):
            self.clients.lose_hung(seat, seconds)

    def _read_all_answers(self) -> None:
        """An answer that only lies unread is not late."""
        until = monotonic() + _GRACE
        while self._poller.poll(0) and monotonic() < until:
            pass

    def _run_until(
        self, done: Callable[[], bool], check_deadlines: Callable[[float], None]
    ) -> None:
        """Serve the links. `check_deadlines` gets the time at which this began, and may raise."""
        wait, started = self._poller.spin if self.spin else self._poller.poll, monotonic()
        while not done():
            if self.interrupts.held:
                self.interrupts.let_through()
                self._core.check_health()  # the program's handler may have closed the bridge
            elif self.limit:
                self._wait_within(*self.limit, done)
            else:
                wait(TICK)
            if monotonic() >= self._next_timers:
                self._look_around(check_deadlines, started)

    def _wait_within(self, seconds: float, since: float, done: Callable[[], bool]) -> None:
        core, clients = self._core, self.clients
        if clients.are_paused() or core.given_up:  # a loss is about to be raised, and says more
            self._poller.poll(TICK)
        elif (left := seconds - clients.pauses.elapsed(since, monotonic())) > 0:
            self._poller.poll(min(left, TICK))
        else:
            self._read_all_answers()
            if not done() and (late := [seat for seat in core.seats if seat.task]):
                raise self._timeout(late, seconds, WaitTimeout)

    def _look_around(self, check_deadlines: Callable[[float], None], started: float) -> None:
        self._poller.serve_descriptors(0)  # a quick run never waits for them
        self._check_timers()
        self._next_look = self._next_timers
        self._core.check_health()
        check_deadlines(started)

    def _has_timed_out(self, since: float) -> bool:
        timeout = self._options["timeout"]
        return timeout is not None and self.clients.pauses.have_passed(timeout, since, monotonic())

    def _last_refusal(self) -> str:
        reason = self._pending.last_refusal
        return f"The last to try was turned away: {reason}. " if reason else ""

    def wait_for_clients(self) -> None:
        """Serve until every slot is filled and the spaces are fixed."""
        core, prompt = self._core, JoinPrompt(self._options, self.addresses)

        def all_seated() -> bool:
            nonlocal prompt
            core.check_health()
            if self.admission.grouping.must_relaunch:
                self._launch_again()
            if core.filled == core.num_envs and not self.admission.settled:
                self.admission.settle()
            if self.clients.are_paused():  # so its patience starts again afterwards
                prompt = JoinPrompt(self._options, self.addresses)
            else:
                prompt.show(core.filled, lambda: self.clients.output(self._free_slots()[0]))
            return core.filled == core.num_envs

        self._run_until(all_seated, self._check_joining_deadline)
        # A client with `columns` gives way to others while it spins. An older one needs a core.
        usable, connections = self._usable_cores, self.clients.connections.values()
        polite = all(Feature.COLUMNS in seat.client.features for seat in core.seats)
        local = all(connection.scheme == "shm" for connection in connections)
        self.spin = local and (len(core.seats) < usable or (polite and not _is_rationed(usable)))

    def _free_slots(self) -> list[int]:
        taken = {slot for seat in self._core.seats for slot in seat.slots}
        return [slot for slot in range(self._core.num_envs) if slot not in taken]

    def _check_joining_deadline(self, started: float) -> None:
        core = self._core
        if core.filled < core.num_envs:
            self._check_descriptors()
        if core.filled < core.num_envs and self._has_timed_out(started):
            free = self._free_slots()
            advice = f"To join, run: {self._join_command(len(free))}"
            if self.admission.own_tokens:
                advice = "Its program must connect to STEPWIRE_CONNECT, with STEPWIRE_TOKEN."
            raise BridgeTimeout(
                f"No client took {name_slots(free)} within {self._options['timeout']:g} s (timeout). "
                f"{self._last_refusal()}{advice}{self.clients.output(free[0])}",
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

    def wait_for_answers(self) -> None:
        """Serve until every seat that was asked has answered, through its recovery if need be."""
        self._run_until(self._all_answered, self._check_answer_deadlines)

    def wait_for_some(self, enough: Callable[[], bool]) -> None:
        """Serve until `enough`, while other seats may stay in flight.

        Answers that are there already are all taken first, so that no client is starved. A seat's
        time runs from its own request, since no one wait need last long enough to notice a hang.
        """

        def check_deadlines(started: float) -> None:
            self._check_answer_deadlines(-inf)

        if not enough():
            self._poller.poll(0)
            if monotonic() >= self._next_look:
                self._look_around(check_deadlines, -inf)
            self._run_until(enough, check_deadlines)

    def wait_a_moment_for_answers(self) -> None:
        """As the run ends, so no deadline is raised."""
        until = monotonic() + _CLOSING_SECONDS
        while monotonic() < until and any(seat.request for seat in self._core.seats):
            self._poller.poll(TICK)

    def _all_answered(self) -> bool:
        if self.clients.turns:
            self.clients.give_turns()
        return not self._core.unanswered

    def _check_answer_deadlines(self, started: float) -> None:
        core, connections = self._core, self.clients.connections
        late = []
        for seat in core.seats:
            connection = connections[seat]
            if seat.phase is Phase.AWAITING_REPLACEMENT:
                self._check_descriptors()
                if self._has_timed_out(max(started, connection.down_since)):
                    seconds = f"{self._options['timeout']:g}"
                    core.give_up(seat, f"{self._last_refusal()}None took its place in {seconds} s.")
            elif seat.request and self._has_timed_out(max(started, connection.asked_at)):
                late.append(seat)
        if core.given_up:
            self._raise_loss(started)
        elif late:
            self._read_all_answers()
            if late := [
                s for s in late if s.request and self._has_timed_out(connections[s].asked_at)
            ]:
                raise self._timeout(late, self._options["timeout"], BridgeTimeout)

    def _raise_loss(self, started: float) -> None:
        """Unless it is worth waiting a little for other clients' answers, or for the cause."""
        core = self._core
        seat, advice = next(iter(core.given_up.items()))
        connection = self.clients.connections[seat]
        more_to_come = connection.awaits_account or any(other.request for other in core.seats)
        if not more_to_come or monotonic() > max(started, connection.down_since) + _GRACE:
            text = f"was lost at step {seat.step}: {seat.trouble.rstrip('.')}. {advice}"
            raise seat.error(ClientLost, text + self.clients.output(seat.start), seat.step)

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
            f"slow, raise timeout.{self.clients.output(first.start)}",
            first.client.name,
            [slot for seat in late for slot in seat.slots],
            first.step,
        )

    def close(self, terminate: bool) -> None:
        """Tell every client to stop, free the addresses, and end launched clients.

        With `terminate`, those get no time to finish.
        """
        core, clients = self._core, self.clients
        # A PlugRL client outlives a failed run, but one that did not fit it must stop.
        failed = core.failed and core.started
        with contextlib.ExitStack() as afterwards:
            if clients.fleet and terminate:
                afterwards.callback(clients.fleet.terminate)
            elif clients.fleet:
                idle = [s for s in core.seats if s.presence is Presence.HERE and not s.request]
                idle = [s for s in idle if not (failed and s.client.dialect.rejoins_at_once)]
                afterwards.callback(clients.fleet.stop, [seat.start for seat in idle])
            afterwards.callback(self._poller.close, _CLOSING_SECONDS / 4)
            for listener in self._listeners:
                afterwards.callback(listener.close)
            afterwards.callback(self._pending.close, core.ending)
            if self._background:
                self._background.stop()
            for connection in clients.connections.values():
                clients.dismiss(connection, failed)
            if clients.handing_over:
                for handshake in list(self._pending.handshakes):
                    handshake.turn_away("wait", core.ending)
            elif not (clients.fleet and terminate):
                self._wait_for_reconnecting()

    def _wait_for_reconnecting(self) -> None:
        """A client that is reconnecting just now would take the silence for a crash."""
        until = monotonic() + _CLOSING_SECONDS
        while monotonic() < until and any(
            seat.presence is Presence.AWAY and not connection.has_ended()
            for seat, connection in self.clients.connections.items()
        ):
            self._poller.poll(TICK)


def _is_rationed(usable_cores: int) -> bool:
    """Whether a container limits CPU time, which spinning would use up."""
    return usable_cores < len(os.sched_getaffinity(0))
