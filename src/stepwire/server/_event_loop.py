"""The server's event loop: the trainer's thread runs it in a step, and another thread otherwise."""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._links.base import PARTING_SECONDS, Listener
from stepwire._links.poller import TICK, BackgroundPoller, Poller
from stepwire._links.waiting import Waiter, Watched
from stepwire._options import Options
from stepwire._processes import cores
from stepwire._wire.layout import Layout
from stepwire.server._clients import Clients
from stepwire.server._deadlines import Deadlines
from stepwire.server._interrupts import Interrupts
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._joining.prompt import JoinPrompt, join_command
from stepwire.server._launching import launch
from stepwire.server._listening import listen
from stepwire.server._notices import Notices
from stepwire.server._state import Core, Presence
from stepwire.server._status import StatusTracker
from stepwire.server._stepping.buffers import BatchBuffers

_CLOSING_SECONDS = 1.0
_BACKGROUND_TURN = 0.02
_TIMERS_PER_CLIENT = 0.001


class EventLoop:
    """It owns the listeners, the poller and the background thread, and does all the waiting."""

    def __init__(
        self, options: Options, core: Core, status: StatusTracker, notices: Notices
    ) -> None:
        self._options, self._core, self._status = options, core, status
        self.lock = threading.RLock()
        self.addresses: list[Address] = []
        command = partial(join_command, options, self.addresses)
        self.clients = Clients(core, options["reconnect_timeout"], command)
        self.admission = Admission(options, core, self.clients, notices)
        self.interrupts = Interrupts(core)
        self.limit: tuple[float, float] | None = None  # seconds to wait at most, and since when
        self.spin = False  # whether both sides stay awake for a moment while they wait
        self._pending = PendingConnections(options, self.admission, self.status)
        self._usable_cores = cores.usable_cores()
        self._poller = Poller()
        self._waiter, self._tables = Waiter(self._poller), self.clients.tables
        self._deadlines = Deadlines(options, core, self.clients, self._pending, self._poller)
        self._listeners: list[Listener] = []
        self._background: BackgroundPoller | None = None
        self._has_network = False  # whether clients may be on other machines
        self._next_timers = 0.0
        self._next_look = 0.0  # at the deadlines too, which only the trainer's thread can raise

    def open(self) -> None:
        options = self._options
        for address in options["addresses"]:
            accept = partial(self._pending.accept, address.scheme)
            self._listeners.append(listen(address, self._poller, options["link_settings"], accept))
            self.addresses.append(self._listeners[-1].address)
            self._has_network |= not address.is_local
        self._background = BackgroundPoller(self.lock, self._serve_in_background, TICK)
        launch(options, self.addresses, self.admission, self.clients)

    def allow_tables(self, layouts: tuple[Layout, Layout], buffers: BatchBuffers | None) -> None:
        self._tables.begin(self._poller, layouts, buffers, self.spin)

    def _launch_again(self) -> None:
        self.clients.dismiss_fleet()
        self._deadlines.read_all_answers()  # and so turn away its clients that were still joining
        launch(self._options, self.addresses, self.admission, self.clients)

    def status(self) -> dict[str, Any]:
        self._tables.add_times()
        return self._status.figures(self.clients.connections, self.addresses)

    def _serve_in_background(self) -> bool:
        until, served = monotonic() + _BACKGROUND_TURN, False
        try:
            self._tables.serve()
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
        self._tables.check_timers(now, self._deadlines.shortest())
        if not self.clients.are_paused():
            self._pending.check_timers(now)
        if not self.admission.grouping.must_relaunch:  # then its clients are meant to exit
            self.clients.check_timers(now)
        if fleet := self.clients.fleet:
            for scheme, link in fleet.new_links(self._poller, self._options["link_settings"]):
                link.receiver = self._pending.accept(scheme, link)
        self._deadlines.check_step_timeout()
        self._status.check_timers(self.clients.connections, now)
        # Each look at hundreds of clients takes longer, so it is taken less often.
        self._next_timers = now + TICK / 2 + len(self._core.seats) * _TIMERS_PER_CLIENT

    def _run_until(
        self, done: Callable[[], bool], check_deadlines: Callable[[float], None]
    ) -> None:
        """Serve the links. `check_deadlines` gets the time at which this began, and may raise."""
        started = monotonic()
        while not done():
            if self.interrupts.held:
                self.interrupts.let_through()
                self._core.check_health()  # the program's handler may have closed the bridge
            elif self.limit:
                self._wait_within(*self.limit, done)
            else:
                self._waiter.wait(TICK, self.spin, self._tables.watched())
            if monotonic() >= self._next_timers:
                self._look_around(check_deadlines, started)

    def _wait_within(self, seconds: float, since: float, done: Callable[[], bool]) -> None:
        core, clients, watched = self._core, self.clients, self._tables.watched()
        if clients.are_paused() or core.given_up:  # a loss is about to be raised, and says more
            self._waiter.wait(TICK, False, watched)
        elif (left := seconds - clients.pauses.elapsed(since, monotonic())) > 0:
            self._waiter.wait(min(left, TICK), False, watched)
        else:
            self._deadlines.read_all_answers()
            if not done():
                self._deadlines.check_limit(seconds)

    def _look_around(self, check_deadlines: Callable[[float], None], started: float) -> None:
        self._poller.poll(0, eagerly=False)  # a quick run never waits for them
        self._check_timers()
        self._next_look = self._next_timers
        self._core.check_health()
        check_deadlines(started)

    def wait_for_clients(self) -> None:
        """Serve until every slot is filled and the spaces are fixed."""
        core, prompt = self._core, JoinPrompt(self._options, self.addresses)

        def output_of_a_missing_client() -> str:
            return self.clients.output(core.free_slots()[0])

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
                prompt.show(core.filled, core.num_envs, output_of_a_missing_client)
            return core.filled == core.num_envs

        self._run_until(all_seated, self._deadlines.check_joining)
        usable, connections = self._usable_cores, self.clients.connections.values()
        local = all(connection.scheme == "shm" for connection in connections)
        self.spin = local and (len(core.seats) < usable or not _is_rationed(usable))

    def wait_once(self, watched: Watched) -> None:
        """Most steps need no more than this, so it leaves all else to the waits that follow."""
        if not self.limit:
            self._waiter.wait(TICK, self.spin, watched)
            if monotonic() >= self._next_timers:
                self._look_around(self._deadlines.check_answers, monotonic())

    def wait_for_answers(self) -> None:
        """Serve until every seat that was asked has answered, through its recovery if need be."""
        done = self._all_have_had_turns if self.clients.turns else self._tables.all_answered
        self._run_until(done, self._deadlines.check_answers)

    def wait_for_some(self, enough: Callable[[], bool]) -> None:
        """Serve until `enough`, while other seats may stay in flight.

        Answers that are there already are all taken first, so that no client is starved. A seat's
        time runs from its own request, since no one wait need last long enough to notice a hang.
        """

        def check_deadlines(started: float) -> None:
            self._deadlines.check_answers(-inf)

        if not enough():
            self._tables.serve()
            self._poller.poll(0)
            if monotonic() >= self._next_look:
                self._look_around(check_deadlines, -inf)
            self._run_until(enough, check_deadlines)

    def wait_a_moment_for_answers(self) -> None:
        """As the run ends, so no deadline is raised."""
        until = monotonic() + _CLOSING_SECONDS
        while monotonic() < until and any(seat.request for seat in self._core.seats):
            self._waiter.wait(TICK, False, self._tables.watched())

    def _all_have_had_turns(self) -> bool:
        self.clients.give_turns()
        return not self._core.unanswered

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
            linger = PARTING_SECONDS if self._has_network else _CLOSING_SECONDS / 4
            afterwards.callback(self._poller.close, linger)
            afterwards.callback(self._tables.close)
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
