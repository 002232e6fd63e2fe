"""Joins the lockstep core to live links: requests out, replies in, and who is away or lost."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from stepwire._errors import BridgeError, ProtocolError, TooLarge, name_slots, printable
from stepwire._launcher import Fleet
from stepwire._links.base import Link
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire.server._client_info import ClientInfo, dismiss
from stepwire.server._options import Options
from stepwire.server._state import Core, Seat

log = logging.getLogger("stepwire")
_clock = time.monotonic

# A client may be dead once it has kept the trainer waiting this long.
_SUSPECT_AFTER = 1.0


class Clients:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.core: Core[ClientInfo] = Core(options.num_envs, options.on_client_lost != "raise")
        self.fleet: Fleet | None = None
        self.fault: BridgeError | None = None  # for the trainer's thread to raise
        self.ending = ""  # why the run is over
        self.spin = False  # whether every process has a core to wait on
        self.required: set[str] = set()  # features that the run has come to depend on
        self.vacant: set[Seat[ClientInfo]] = set()  # lost, and not yet rebuilt
        self.tries: dict[int, int] = {}  # by first slot, losses since the last step that it ran
        self.salvage: dict[
            Seat[ClientInfo], m.Result
        ] = {}  # what lost clients said of the open step

    @property
    def seated(self) -> list[ClientInfo]:
        return [seat.client for seat in self.core.seats]

    def attach(self, client: ClientInfo, link: Link, scheme: str, fresh: bool) -> None:
        if client.link:
            client.link.close()
        client.link, client.scheme, link.receiver = link, scheme, client
        if not fresh:
            client.reconnects += 1
            log.info("Client %s has resumed.", client)
            request = self.core.resume(client.seat)
            if self.ending:
                self.release(client, "done", self.ending)
            elif request is not None:
                link.send(m.frame(request))

    def ask_all(self, seats: Sequence[Seat[ClientInfo]], requests: Sequence[m.Request]) -> None:
        core = self.core
        for index, seat in enumerate(seats):
            client, request = seat.client, requests[index]
            client.asked_at = _clock()
            if core.ask(seat, request):
                message = client.dialect.encode(request)
                if isinstance(message, bytes):
                    client.link.send(message)  # type: ignore[union-attr]
                else:
                    core.answer(seat, message)

    def on_message(self, client: ClientInfo, parts: Sequence[Buffer]) -> None:
        seat = client.seat
        try:
            reply: Any = client.dialect.decode(parts, seat.request)
            if type(reply) is m.Leave:
                self.lose(client, f"it left ({printable(reply.reason, 200)})", "done")
            elif reply is not None:
                self.core.answer(seat, reply)
                client.answers += 1
                client.env_seconds += reply.seconds
                client.total_seconds += _clock() - client.asked_at
        except ProtocolError as error:
            self.on_protocol_error(client, error)

    def on_protocol_error(self, client: ClientInfo, error: ProtocolError) -> None:
        code: m.StopCode = "refused" if isinstance(error, TooLarge) else "resync"
        self.lose(client, printable(error, 4000), code)

    def on_closed(self, client: ClientInfo, reason: str) -> None:
        client.link = None
        if self.core.started and "resume" in client.features:
            self.core.drop(client.seat)
            client.trouble, client.away_since = reason, _clock()
            log.info("The link to client %s is down (%s).", client, reason)
        else:
            self.lose(client, reason, "done")

    def release(self, client: ClientInfo, code: m.StopCode, reason: str) -> None:
        if client.link:
            dismiss(client.link, client.native, code, reason)
            client.link = None

    def lose(self, client: ClientInfo, reason: str, code: m.StopCode = "resync") -> None:
        seat = client.seat
        self.release(client, code, reason)
        unfinished = client.dialect.unfinished()
        if unfinished is not None:
            self.salvage[seat] = unfinished
        self.core.lose(seat)
        client.trouble = reason
        if not self.core.started:
            level = logging.INFO if code == "done" else logging.WARNING
            log.log(level, "Client %s has given up its slots: %s.", client, reason)
        else:
            self.vacant.add(seat)
            self._replace(seat)

    def _replace(self, seat: Seat[ClientInfo]) -> None:
        if self.core.replaceable and not self.ending:
            log.warning("Client %s is lost: %s.", seat.client, seat.client.trouble.rstrip("."))
            self.tries[seat.start] = self.tries.get(seat.start, 0) + 1
            if self.fleet and not self.given_up(seat):
                self.fleet.restart(seat.start)

    def given_up(self, seat: Seat[ClientInfo]) -> bool:
        return self.tries.get(seat.start, 0) > self.options.max_restarts

    def check_timers(self, now: float) -> None:
        if self.ending:
            return
        # Looked up before the launcher is asked, so that its better account is the one given.
        ended = [seat.client for seat in self.core.seats if self._has_ended(seat)]
        for first_slot, reason in (self.fleet.exits() if self.fleet else {}).items():
            self._exited(first_slot, reason)
        for client in ended:
            if client.seat.presence != "lost":
                self.lose(client, "its process has ended")
        patience = self.options.reconnect_timeout
        for seat in self.core.seats:
            if seat.presence == "away" and now > seat.client.away_since + patience:
                trouble = seat.client.trouble
                self.lose(seat.client, f"{trouble}, and it was not back within {patience:g} s")

    def _has_ended(self, seat: Seat[ClientInfo]) -> bool:
        # A child of its own may hold its link open, so a live link proves nothing.
        return (self.is_late(seat) or seat.presence == "away") and seat.client.has_ended()

    def is_late(self, seat: Seat[ClientInfo]) -> bool:
        return seat.phase == "asked" and _clock() > seat.client.asked_at + _SUSPECT_AFTER

    def _exited(self, first_slot: int, reason: str) -> None:
        seat = next((seat for seat in self.core.seats if seat.start == first_slot), None)
        if not reason and seat and seat.presence == "here":
            return  # it was told to stop, since a client that was started by hand has its slots
        reason = reason or "it has stopped"
        if seat is None or not self.core.started:
            self.fault = self.fault or BridgeError(
                f"The client from {name_slots([first_slot])} could not start: {reason}"
            )
        elif seat.presence != "lost":
            self.lose(seat.client, reason)
        else:  # its replacement did not get as far as joining
            seat.client.trouble = reason
            self._replace(seat)
