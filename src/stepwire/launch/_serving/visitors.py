"""A host's new connections, until each is a client's link, a trainer's lease, or turned away."""

import socket
import time
from collections.abc import Sequence
from functools import partial

from stepwire._errors import IncompatibleClient, ProtocolError, TooLarge
from stepwire._links import owners, tls, websocket
from stepwire._links.base import Link
from stepwire._links.poller import Poller
from stepwire._links.refusals import Refusals
from stepwire._options import DEFAULTS
from stepwire._wire import auth, hosts
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wording import printable
from stepwire.launch._serving.runs import Runs
from stepwire.launch._serving.settings import HostSettings

_OPENING_BYTES = 32 << 10
_TLS_HANDSHAKE = 0x16


def is_whole(opening: bytes) -> bool:
    """Whether these first bytes of a connection would hold its ticket, if it had one."""
    if opening[0] == _TLS_HANDSHAKE:
        return len(opening) >= 5 + min(int.from_bytes(opening[3:5], "big"), _OPENING_BYTES - 5)
    return b"\r\n\r\n" in opening or len(opening) >= _OPENING_BYTES or not opening[:1].isalpha()


class Visitors:
    """It owns the connections that have not yet shown what they are, and their deadlines.

    It only peeks at a connection's first bytes. So if they hold a ticket, that client gets the
    socket untouched, does TLS and all else itself, and no step passes through this process.
    """

    def __init__(self, settings: HostSettings, poller: Poller, runs: Runs) -> None:
        self.settings, self.runs, self._poller = settings, runs, poller
        self._context = tls.server_context(settings.links) if settings.links.tls_cert else None
        self.waiting: dict[socket.socket | Visit, float] = {}  # oldest first
        self._halfway: set[socket.socket] = set()
        self.refusals = Refusals()

    def adopt(self, sock: socket.socket) -> None:
        if len(self.waiting) >= DEFAULTS["max_pending"]:
            # The oldest goes, so that idle connections cannot keep a trainer out.
            self._put_off(next(iter(self.waiting)), "too many are connecting")
        sock.setblocking(False)
        self.waiting[sock] = time.monotonic() + self.settings.links.handshake_timeout
        self._poller.add(sock.fileno(), partial(self._peek, sock))

    def _peek(self, sock: socket.socket, events: int = 0) -> None:
        try:
            opening = sock.recv(_OPENING_BYTES, socket.MSG_PEEK)
        except BlockingIOError:
            return
        except OSError:
            opening = b""
        if opening and not is_whole(opening):
            self._poller.remove(sock.fileno())  # it stays readable, so look again at each tick
            self._halfway.add(sock)
            return
        deadline = self._let_go(sock)
        with sock:
            if ticket := hosts.Ticket.find(opening):
                if client := self.runs.client_named(ticket.name):
                    client.hand_over(ticket, sock)
            elif opening:
                self._hear_out(socket.socket(fileno=sock.detach()), deadline)

    def _let_go(self, sock: socket.socket) -> float:
        self._poller.remove(sock.fileno())
        self._halfway.discard(sock)
        return self.waiting.pop(sock)

    def _hear_out(self, sock: socket.socket, deadline: float) -> None:
        try:
            link = websocket.answer(sock, self._poller, self.settings.links, self._context)
        except OSError:  # it hung up already
            sock.close()
        else:
            link.receiver = visit = Visit(self, link)
            self.waiting[visit] = deadline

    def _put_off(self, visitor: "socket.socket | Visit", reason: str) -> None:
        if isinstance(visitor, Visit):
            visitor.turn_away("wait", reason)
        else:
            self._let_go(visitor)
            visitor.close()

    def look(self, now: float) -> None:
        for sock in list(self._halfway):
            self._peek(sock)
        for visitor, deadline in list(self.waiting.items()):
            if now > deadline:
                self._put_off(visitor, "it did not say in time what it wants")

    def close(self) -> None:
        for visitor in list(self.waiting):
            self._put_off(visitor, "it is shutting down")


class Visit:
    """Hears out one connection to the host itself. It owns both nonces."""

    def __init__(self, visitors: Visitors, link: Link) -> None:
        self._visitors, self._link, self._nonces = visitors, link, b""
        link.limit = m.MAX_HELLO_BYTES

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        if not native:
            raise IncompatibleClient("this is a stepwire host, which only launch.Remote can use")
        return True

    def on_message(self, parts: Sequence[Buffer]) -> None:
        try:
            self._answer(m.unpack_message(hosts.FROM_VISITOR, parts))
        except (IncompatibleClient, ProtocolError) as error:
            self.turn_away("refused", str(error))

    def _answer(self, message: m.Hello | hosts.Lease | m.Watch | m.Join) -> None:
        link, visitors = self._link, self._visitors
        if isinstance(message, m.Hello) == bool(self._nonces):
            raise ProtocolError("it must send one hello, and then a lease")
        if isinstance(message, m.Hello):
            if m.VERSION not in message.versions:
                raise IncompatibleClient(f"this host speaks only version {m.VERSION}")
            challenge = m.Challenge(m.VERSION, auth.nonce())
            self._nonces, link.limit = message.nonce + challenge.nonce, hosts.MAX_MESSAGE_BYTES
            link.send(m.pack_message(challenge))
            return
        if isinstance(message, m.Join):
            raise IncompatibleClient(
                "this is a host, which has envs of its own. A client must connect to a trainer"
            )
        self._check_trust(message.proof)
        proof = auth.prove(visitors.settings.token, b"server", self._nonces)
        if isinstance(message, m.Watch):
            link.send(m.pack_message(m.Status(visitors.runs.figures(), proof)))
            link.close()
        else:
            visitors.runs.admit(message, link, proof)
        del visitors.waiting[self]

    def _check_trust(self, proof: bytes) -> None:
        token = self._visitors.settings.token
        if not auth.accepts(token, b"client", self._nonces, proof):
            raise IncompatibleClient(
                "its token is missing or wrong. Give it the host's STEPWIRE_TOKEN"
            )
        if token:
            return
        if proof:
            raise IncompatibleClient(
                "it has a token and the host has none. Give both the same, or neither"
            )
        try:
            who = owners.stranger(self._link)
        except OSError:
            raise IncompatibleClient("it hung up before its user could be looked up") from None
        if who:
            raise IncompatibleClient(
                f"it belongs to {who}. Give it and the host the same STEPWIRE_TOKEN"
            )

    def on_protocol_error(self, error: ProtocolError) -> None:
        too_large = f"its message is past the limit of {self._link.limit} bytes"
        self.turn_away("refused", too_large if isinstance(error, TooLarge) else str(error))

    def on_closed(self, reason: str) -> None:
        del self._visitors.waiting[self]

    def turn_away(self, code: m.StopCode, reason: str) -> None:
        del self._visitors.waiting[self]
        reason = printable(reason, 4000)
        if code == "refused":
            self._visitors.refusals.report(self._link.peer, reason)
        self._link.send(m.pack_message(m.Stop(code, reason)))
        self._link.close()
