"""What every link offers, and what it calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stepwire._errors import ProtocolError, TooLarge
from stepwire._links.address import Address
from stepwire._wire.arrays import Buffer

if TYPE_CHECKING:
    from stepwire._links.region import Region

KEEPALIVE = 4.0
KEEPALIVE_RANGE = 0.02, 3600
RECONNECT_TIMEOUT = 120.0
# A link that is silent for this many keepalive periods counts as down.
SILENT_PERIODS = 5


@dataclass(frozen=True)
class LinkSettings:
    """The limits, times and keys with which links are made."""

    subprotocol: str
    max_message_bytes: int = (1 << 32) - 1
    keepalive: float = KEEPALIVE
    handshake_timeout: float = 20.0
    origins: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    curve_key: str | None = None  # the server's secret certificate, or for a client its public one

    @property
    def silence(self) -> float:
        return self.keepalive * SILENT_PERIODS


class End(NamedTuple):
    """One end of a TCP connection."""

    host: IPv4Address | IPv6Address
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "End":
        """An IPv4 address is the same on an IPv6 socket as on its own kind."""
        address = ip_address(host.partition("%")[0])
        return cls(getattr(address, "ipv4_mapped", None) or address, port)


class Receiver(Protocol):
    """Hears what happens on one link. Nothing is called after the link's `close`."""

    def on_message(self, parts: Sequence[Buffer]) -> None:
        """One message, in one or more pieces."""

    def on_protocol_error(self, error: ProtocolError) -> None:
        """The peer broke the link's own rules. The receiver must close the link."""

    def on_closed(self, reason: str) -> None:
        """The link is down."""

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        """Whether a WebSocket's API key will do. What is sent from here follows the handshake.

        It raises IncompatibleClient to refuse the peer for another reason.
        """


class Link(ABC):
    """One connection, which carries whole messages in order until it is down."""

    receiver: Receiver
    peer: str  # for people to read
    limit: int  # the largest message it will receive
    region: "Region | None" = None  # memory shared with the peer
    # Where the end of the next message is best put, if it is long enough and the link can. These
    # very objects are then the message's last parts.
    landing: Sequence[memoryview] = ()
    alive = False  # where a link can tell: set on any progress, for whoever watches for silence

    @abstractmethod
    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        """Never blocks or raises. `buffers` must stay as they are until the peer has answered."""

    def send_with_files(self, message: Buffer, files: Sequence[int]) -> bool:
        """`send`, with copies of these descriptors. If it returns False, it has sent nothing."""
        return False

    def take_files(self) -> list[int]:
        """Those of the oldest message that had any. The caller must close them."""
        return []

    @abstractmethod
    def close(self, reason: str = "") -> None:
        """Deliver what was sent, if that can be done soon, and hang up."""

    def tolerate_silence(self, seconds: float) -> None:  # noqa: B027
        """Change how long the peer's machine may be unreachable, where the link can."""

    def tcp_ends(self) -> tuple[End, End] | None:
        """Ours and the peer's, or None if it is not on TCP. Raises OSError once it has ended."""
        return None

    def too_large(self, size: int) -> TooLarge:
        return TooLarge(
            f"a message of {size} bytes or more is past the limit of {self.limit} "
            "(max_message_bytes)"
        )


# How long a closing server waits for peers on a network to hang up. A socket that is closed sooner
# answers their next heartbeat with a reset, and never sends a lost packet again.
PARTING_SECONDS = 2.0


class Listener(Protocol):
    """Holds one address, and hands on each connection that comes to it."""

    address: Address  # with the port that was bound

    def close(self) -> None:
        """Free the address."""


def host_of(peer: str) -> str:
    """Of a link's `peer`. Empty for a link that has no address."""
    return peer.rpartition(":")[0]
