"""The server's record of one client that holds slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from stepwire import _process
from stepwire._errors import ProtocolError, StepError, name_slots
from stepwire._links.base import Link
from stepwire._wire import messages as m
from stepwire._wire import plugrl
from stepwire._wire.arrays import Buffer
from stepwire._wire.layout import Layout
from stepwire._wire.native import NativeDialect
from stepwire._wire.plugrl import PlugRLDialect
from stepwire.server._state import Seat


class Events(Protocol):
    def on_message(self, client: "ClientInfo", parts: Sequence[Buffer]) -> None: ...
    def on_protocol_error(self, client: "ClientInfo", error: ProtocolError) -> None: ...
    def on_closed(self, client: "ClientInfo", reason: str) -> None: ...


@dataclass(eq=False)
class ClientInfo:
    events: Events
    dialect: NativeDialect | PlugRLDialect
    name: str
    features: frozenset[str]
    observations: Layout  # a PlugRL client's is inferred, and it declares no actions
    actions: Layout | None = None
    join: m.Join | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    seat: "Seat[ClientInfo]" = field(init=False)
    link: Link | None = None
    scheme: str = ""
    trouble: str = ""  # why it is away or lost
    away_since: float = 0.0
    reconnects: int = 0

    # Running totals, from which the status takes differences.
    asked_at: float = 0.0
    answers: int = 0
    env_seconds: float = 0.0
    total_seconds: float = 0.0

    @property
    def native(self) -> bool:
        return self.join is not None

    def has_ended(self) -> bool:
        """True only for a process on this machine that is known to be gone."""
        return self.join is not None and _process.has_ended(self.join.machine, self.join.pid)

    def __str__(self) -> str:
        return f"{self.name} ({name_slots(self.seat.slots)})"

    def error(self, kind: type[StepError], text: str, step: int, slot: int | None = None) -> Any:
        """An error about one of its slots, or all of them."""
        slots = self.seat.slots if slot is None else [slot]
        return kind(f"Client {self.name} ({name_slots(slots)}) {text}", self.name, slots, step)

    def on_message(self, parts: Sequence[Buffer]) -> None:
        self.events.on_message(self, parts)

    def on_protocol_error(self, error: ProtocolError) -> None:
        self.events.on_protocol_error(self, error)

    def on_closed(self, reason: str) -> None:
        self.events.on_closed(self, reason)

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        return False


def dismiss(link: Link, native: bool, code: m.StopCode, reason: str) -> None:
    """Tell a peer to stop or to start again, in its dialect, and hang up."""
    if native:
        link.send(m.frame(m.Stop(code, reason)))
        link.close()
    else:
        link.close(plugrl.RESYNC if code in ("resync", "wait") else plugrl.STOP)
