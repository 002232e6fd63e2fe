"""What a trainer and a host say to each other.

The trainer keeps one WebSocket to the host itself. After the protocol's `hello` and `challenge`, it
sends a `lease`, then a `want` that lists all its clients whenever they change, and last a
`release`. The host sends an `offer`, with its room and each client's state, whenever that changes.
Each side always sends all that it wants or has, so a cut link can lose nothing.

Each client gets a connection of its own, on the same port. The trainer opens it with a *ticket*,
which is derived from the token and works once. The ticket is a second WebSocket subprotocol, and
under TLS also an ALPN name. The host peeks at it and hands the socket to that client, so no step
passes through the host's own process. From there on, the protocol is the usual one.
"""

import hmac
import re
from typing import Annotated, Any, NamedTuple

import msgspec

from stepwire._wire import messages as m

MAX_CLIENTS = 4096  # of one host
MAX_MESSAGE_BYTES = 16 << 20  # to a host, once it has been greeted
MAX_KWARGS_BYTES = 8 << 20
LONGEST_PATIENCE = 3600.0

_Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
_TICKET = re.compile(rb"stepwire\.link\.([0-9a-f]{16})\.([0-9a-f]{8})\.([0-9a-f]{32})")


class Lease(m.Message):
    """Begins a run, or goes on with `run` if the host still has it."""

    keepalive: Annotated[float, msgspec.Meta(ge=0.02, le=3600)]
    patience: Annotated[
        float, msgspec.Meta(ge=0, le=LONGEST_PATIENCE)
    ]  # with a trainer that is away
    env_kwargs: dict[str, bytes]  # each a packed value, which only a client unpacks
    run: bytes = b""
    proof: bytes = b""
    name: str = ""
    machine: str = ""
    pid: _Number = 0


class Order(msgspec.Struct, frozen=True):
    """A client that is wanted. Its replacement has another number."""

    number: _Number
    index: _Number
    first_slot: _Number
    num_envs: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]


class Want(m.Message):
    """All the clients that the run is to have."""

    clients: Annotated[list[Order], msgspec.Meta(max_length=MAX_CLIENTS)]


class Release(m.Message):
    """Ends the run. The host answers with a stop once its clients are gone."""


class Standing(msgspec.Struct, omit_defaults=True):
    """Of a client that was ordered."""

    awaits: _Number = 0  # the number of the link that it is waiting for, from 1
    no_room: bool = False  # so it will never start
    fate: str | None = None  # once it has ended: why, or "" if without a fault
    words: bytes = b""  # its last ones


class Offer(m.Message):
    """The host's answer to a lease. It sends another whenever anything in it changes."""

    run: bytes
    env: str
    env_kwargs: dict[str, bytes]  # the owner's, and the trainer's in their place
    room: _Number  # for more envs
    coming_free: _Number  # the envs of runs that are ending, or whose trainer is away
    free_cores: _Number
    warm: _Number  # how many clients that would suit this run have been started ahead of time
    warm_size: _Number  # the slots of each, or 0 if that is not known
    clients: dict[int, Standing]
    proof: bytes = b""


FROM_VISITOR: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(
    m.Hello | Lease | m.Watch | m.Join
)
FROM_TRAINER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Want | Release)
FROM_HOST: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(m.Challenge | Offer | m.Stop)


class Keys:
    """One client's secrets. Both sides work them out, so that none crosses the link."""

    def __init__(self, token: str | None, run: bytes, number: int) -> None:
        key = (token or "").encode(errors="surrogateescape")
        self._key = hmac.digest(key, b"hosted %d " % number + run, "sha256")
        self.name = self._derive("name")[:16]
        self.token = self._derive("token")  # by which it and the trainer know each other

    def _derive(self, purpose: str) -> str:
        return hmac.digest(self._key, purpose.encode(), "sha256").hex()

    def ticket(self, link: int) -> str:
        """What has the host hand a connection to this client. Each number works once."""
        return f"stepwire.link.{self.name}.{link:08x}.{self._derive(f'link {link}')[:32]}"


class Ticket(NamedTuple):
    """A ticket as it was shown, which may be forged."""

    name: str
    link: int
    text: str

    @classmethod
    def find(cls, opening: bytes) -> "Ticket | None":
        """In a connection's HTTP request, or its first TLS record."""
        found = _TICKET.search(opening)
        return cls(found[1].decode(), int(found[2], 16), found[0].decode()) if found else None

    def is_from(self, keys: Keys) -> bool:
        return hmac.compare_digest(self.text, keys.ticket(self.link))
