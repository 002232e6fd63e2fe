"""The live side of a seat: its client's link."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from stepwire._errors import ProtocolError
from stepwire._links.base import Link
from stepwire._processes import lookup
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wording import printable
from stepwire.server._dialects.base import Dialect, Dismissal
from stepwire.server._dialects.client_batch import Reply
from stepwire.server._state import Core, Seat


class Events(Protocol):
    """What a connection cannot deal with by itself."""

    def on_protocol_error(self, connection: "SeatConnection", error: ProtocolError) -> None: ...
    def on_leaving_the_table(self, connection: "SeatConnection") -> None: ...
    def on_reply_beside_the_table(self, connection: "SeatConnection") -> None: ...
    def on_left(self, connection: "SeatConnection", reason: str) -> None: ...
    def on_closed(self, connection: "SeatConnection", reason: str) -> None: ...


@dataclass(eq=False, slots=True)
class SeatConnection:
    """Carries one client's requests and replies. It owns the link, and that client's times."""

    events: Events
    core: Core
    seat: Seat
    dialect: Dialect
    scheme: str = ""
    link: Link | None = None
    reconnects: int = 0
    down_since: float = 0.0  # when its link went down, or its client was lost
    asked_at: float = 0.0
    # Its process is ending, and its launcher has yet to say why.
    awaits_account: bool = False
    # A request, and the batch's memory for the observations of its answer.
    landing: tuple[m.Request, Sequence[memoryview]] | None = None
    is_at_table: bool = False  # whether it has rows in the newest table

    # Running totals, from which the status takes differences.
    answers: int = 0
    env_seconds: float = 0.0
    total_seconds: float = 0.0

    def transmit(self) -> None:
        """Send the seat's request. A dialect may answer it instead, and then another may follow."""
        self.asked_at = monotonic()
        message = self.dialect.encode(self.seat.request)
        if type(message) is bytes:
            link: Any = self.link
            if self.landing and self.landing[0] is self.seat.request:
                link.landing = self.landing[1]
            link.send(message)
        elif self.core.answer(self.seat, message):  # type: ignore[arg-type]
            self.transmit()

    def on_message(self, parts: Sequence[Buffer]) -> None:
        if self.is_at_table:
            self.events.on_leaving_the_table(self)
            if not self.link:  # what it had written there was wrong
                return
        link: Any = self.link
        has_landed = link.landing and parts[-1] is link.landing[-1]
        link.landing, decode = (), self.dialect.decode_landed if has_landed else self.dialect.decode
        try:
            reply: Any = decode(parts, self.seat.request)
            if type(reply) is m.Leave:
                self.events.on_left(self, f"it left ({printable(reply.reason, 200)})")
            elif reply is not None:
                self.on_reply(reply)
                if self.is_at_table:
                    self.events.on_reply_beside_the_table(self)
        except ProtocolError as error:
            self.on_protocol_error(error)

    def on_reply(self, reply: Reply) -> None:
        """Raises ProtocolError if none is due."""
        more = self.core.answer(self.seat, reply)
        self.answers += 1
        self.env_seconds += reply.seconds
        self.total_seconds += monotonic() - self.asked_at
        if more:
            self.transmit()

    def on_protocol_error(self, error: ProtocolError) -> None:
        self.events.on_protocol_error(self, error)

    def on_closed(self, reason: str) -> None:
        self.link = None
        self.events.on_closed(self, reason)

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        return False

    def dismiss(self, code: Dismissal, reason: str) -> None:
        if self.link:
            dismiss(self.link, type(self.dialect), code, reason)
            self.link = None

    def has_ended(self) -> bool:
        """True only for a process on this machine that is known to be gone."""
        join = self.seat.client.join
        return join is not None and lookup.has_ended(join.machine, join.pid)


def dismiss(link: Link, dialect: type[Dialect], code: Dismissal, reason: str) -> None:
    """Tell a peer to stop or to start again, and hang up."""
    message, closing_reason = dialect.stop_message(code, reason)
    if message:
        link.send(message)
    link.close(closing_reason)
