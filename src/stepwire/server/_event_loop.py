"""The server's event loop, run by the trainer's thread in a step and by a keeper otherwise."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from stepwire import _links, _process
from stepwire._errors import AddressInUse, BridgeError, BridgeTimeout, ClientLost, name_slots
from stepwire._launcher import LaunchSpec
from stepwire._links.address import Address
from stepwire._links.base import Listener
from stepwire._links.poller import TICK, BackgroundPoller, Poller
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._joining.prompt import JoinPrompt
from stepwire.server._options import Options
from stepwire.server._state import Seat
from stepwire.server._status import StatusTracker

log = logging.getLogger("stepwire")
_clock = time.monotonic

# After a loss, how long the others get to finish the step, whose episodes belong in the log.
_GRACE = 2.0
_CLOSING_SECONDS = 1.0
_BACKGROUND_TURN = 0.02
_TIMERS_PER_CLIENT = 0.001


class EventLoop:
    def __init__(self, options: Options, status: StatusTracker) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.clients = Clients(options)
        self.core = self.clients.core
        self.admission = Admission(self.clients)
        self.addresses: list[Address] = []
        self._status = status
        self._pending = PendingConnections(options, self.admission, self.status)
        self._poller = Poller()
        self._listeners: list[Listener] = []
        self._background: BackgroundPoller | None = None
        self._next_timers = 0.0

    def open(self) -> None:
        options = self.options
        for address in options.addresses:
            self._listeners.append(self._listen(address))
            self.addresses.append(self._listeners[-1].address)
        self._background = BackgroundPoller(self.lock, self._serve_in_background, TICK)
        if options.launcher:
            timing = options.keepalive, options.reconnect_timeout
            keys = options.link_settings.tls_cert, options.link_settings.curve_key
            spec = LaunchSpec(
                tuple(self.addresses), options.num_envs, options.token, *timing, *keys
            )
            self.clients.fleet = options.launcher.start(spec)

    def _listen(self, address: Address) -> Listener:
        accept = partial(self._pending.accept, address.scheme)
        try:
            return _links.listen(address, self._poller, self.options.link_settings, accept)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            raise (AddressInUse if taken else BridgeError)(
                f"Cannot listen on {address}: "
                + ("it is in use. Stop the run that has it, or" if taken else f"{error}. To go on,")
                + " give listen another address."
            ) from None

    def status(self) -> dict[str, object]:
        return self._status.figures(self.clients, self.addresses)

    def _serve_in_background(self) -> bool:
        until, served = _clock() + _BACKGROUND_TURN, False
        try:
            while self._poller.poll(0) and _clock() < until:
                served = True
            self._check_timers(_clock())
        except Exception as error:  # the trainer must hear of it, and this thread cannot tell it
            self.clients.fault = BridgeError(f"The server failed between steps: {error!r}")
            self.clients.fault.__cause__ = error
        # Handshakes take several turns, and should not wait a whole tick for each.
        return served and bool(self._pending.handshakes)

    def _check_timers(self, now: float) -> None:
        if now >= self._next_timers:
            self._poller.check_timers(now)
            self._pending.check_timers(now)
            self.clients.check_timers(now)
            self._status.check_timers(self.clients, now)
            # Each look at hundreds of clients takes longer, so it is taken less often.
            self._next_timers = now + TICK / 2 + len(self.core.seats) * _TIMERS_PER_CLIENT

    def check(self) -> None:
        if self.clients.ending:
            raise BridgeError(f"The bridge is closed: {self.clients.ending}.")
        if self.clients.fault:
            raise self.clients.fault

    def _serve_until(self, done: Callable[[], object], timeout: float | None) -> bool:
        started = _clock()
        while self.check() is None and not done():  # type: ignore[func-returns-value]
            if timeout is not None and _clock() > started + timeout:
                return False
            self._poller.poll(TICK)
            self._check_timers(_clock())
        return True

    def wait_for_clients(self) -> None:
        """Serve until every slot is filled and the spaces are fixed."""
        core, prompt = self.core, JoinPrompt(self.options, self.addresses)

        def ready() -> bool:
            if core.filled == core.num_envs and not self.admission.settled:
                self.admission.settle()
            prompt.show(core.filled)
            return core.filled == core.num_envs

        if not self._serve_until(ready, self.options.timeout):
            taken = {slot for seat in core.seats for slot in seat.slots}
            free = [slot for slot in range(core.num_envs) if slot not in taken]
            raise BridgeTimeout(
                f"No client took {name_slots(free)} within {self.options.timeout:g} s (timeout). "
                f"{self._last_refusal()}To join, run: {prompt.command(len(free))}",
                slots=free,
            )
        local = all(client.scheme == "shm" for client in self.clients.seated)
        self.clients.spin = local and len(core.seats) < _process.usable_cores()

    def _last_refusal(self) -> str:
        reason = self._pending.last_refusal
        return f"The last to try was turned away: {reason}. " if reason else ""

    def wait_for_answers(self, step: int) -> None:
        """Serve until every client that was asked has answered or is lost."""
        core, poller = self.core, self._poller
        poll = poller.spin if self.clients.spin else poller.poll
        started, lost_at = _clock(), None
        while core.unanswered:
            poll(TICK)
            if (now := _clock()) < self._next_timers:
                continue
            self._check_timers(now)
            self.check()
            if self.clients.vacant and not core.replaceable:
                lost_at = lost_at or now
                if now > lost_at + _GRACE:
                    return
            timeout = self.options.timeout
            if timeout is not None and now > started + timeout and not poller.poll(0):
                self._time_out(step)

    def _time_out(self, step: int) -> None:
        late = [seat for seat in self.core.seats if seat.phase == "asked"]
        if late:
            named = [
                f"{seat.client}" + (", whose link is down" if seat.presence == "away" else "")
                for seat in late
            ]
            raise BridgeTimeout(
                f"No answer to a {type(late[0].request).__name__.lower()} at step {step} within "
                f"{self.options.timeout:g} s from: {'; '.join(named)}. If its envs are only "
                "slow, raise timeout.",
                late[0].client.name,
                [slot for seat in late for slot in seat.slots],
                step,
            )

    def wait_for_replacement(self, seat: Seat[ClientInfo], step: int) -> None:
        """Serve until a new client holds a lost seat, and make it ready to be asked."""
        clients, lost = self.clients, seat.client
        if seat.presence == "lost" and not clients.fleet and not clients.given_up(seat):
            command = JoinPrompt(self.options, self.addresses).command(seat.size, seat.start)
            log.warning("Waiting for a client to take its place: %s", command)

        def settled() -> bool:
            return seat.presence != "lost" or clients.given_up(seat)

        if not self._serve_until(settled, self.options.timeout):
            advice = f"{self._last_refusal()}None took its place in {self.options.timeout:g} s."
            raise self.loss(lost, step, advice)
        if clients.given_up(seat):
            tries = f"It was replaced {self.options.max_restarts} times (max_restarts) in vain."
            raise self.loss(seat.client, step, tries)
        clients.vacant.discard(seat)
        self.core.rebuild(seat)
        self._status.restarts[seat.start] += 1

    def loss(self, client: ClientInfo, step: int, advice: str) -> BridgeError:
        text = f"was lost at step {step}: {client.trouble.rstrip('.')}. {advice}"
        error: BridgeError = client.error(ClientLost, text, step)
        return error

    def close(self, reason: str) -> None:
        """Tell every client to stop, free the addresses, and end launched clients."""
        clients = self.clients
        clients.ending = reason
        with contextlib.ExitStack() as afterwards:
            if clients.fleet:
                idle = [s for s in self.core.seats if s.presence == "here" and s.phase != "asked"]
                afterwards.callback(clients.fleet.stop, [seat.start for seat in idle])
            afterwards.callback(self._poller.close, _CLOSING_SECONDS / 4)
            for listener in self._listeners:
                afterwards.callback(listener.close)
            afterwards.callback(self._pending.close, reason)
            if self._background:
                self._background.stop()
            for client in clients.seated:
                clients.release(client, "done", reason)
            self._wait_for_reconnecting()

    def _wait_for_reconnecting(self) -> None:
        """A client that is reconnecting just now would take the silence for a crash."""
        until = _clock() + _CLOSING_SECONDS
        while _clock() < until and any(
            seat.presence == "away" and not seat.client.has_ended() for seat in self.core.seats
        ):
            self._poller.poll(TICK)
