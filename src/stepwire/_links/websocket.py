"""ws:// and wss://, on the sans-I/O core of the websockets library.

The library does the handshake, control frames and fragments. A whole binary frame, which is nearly
every frame, bypasses it, because its parser copies a payload several times.
"""

import logging
import re
import socket
import ssl
import string
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import numpy as np
from websockets import frames, http11
from websockets.client import ClientProtocol
from websockets.protocol import Protocol, State
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from stepwire._errors import BridgeError, IncompatibleClient, ProtocolError
from stepwire._links import tcp, tls
from stepwire._links.address import Address
from stepwire._links.base import SILENT_PERIODS, End, Link, LinkSettings, Receiver
from stepwire._links.poller import Poller
from stepwire._links.stream import Acceptor, Stream
from stepwire._wire.arrays import Buffer
from stepwire._wire.messages import SERVER_ERROR
from stepwire._wording import printable

_MAX_HANDSHAKE = 32 << 10
_WHOLE_BINARY = 0x82
_GOING_AWAY = 1001
_CLOSE_CODES = {"": 1000, SERVER_ERROR: 1011}  # by reason; any other is _GOING_AWAY
_MASK_ROW = 8192
_SCHEMES = "if it is up, check the address's scheme"
_apply_mask: Callable[[Buffer, bytes], bytes] = vars(frames)["apply_mask"]
# The library would log handshakes, which may hold the token.
_SILENT = logging.Logger("stepwire.websocket", logging.CRITICAL + 1)


class _WebSocket(Stream):
    """What both ends share. It owns the library's protocol object, and a message's fragments."""

    masks: bool  # whether this side masks what it sends

    def __init__(
        self, sock: socket.socket, poller: Poller, settings: LinkSettings, protocol: Protocol
    ) -> None:
        host, port = sock.getpeername()[:2]
        peer = f"{host.removeprefix('::ffff:')}:{port}"  # as IPv4 shows on an IPv6 socket
        tcp.try_option(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(sock, poller, peer, settings.max_message_bytes)
        self.tolerate_silence(settings.silence)
        self.protocol = protocol
        self._upgraded = False
        self._held: list[Buffer] = []  # sent before the handshake was done
        self._fragments: bytearray | None = None
        # Of the frame that was measured last. Its head is kept if the payload needs no work, since
        # the next frame most likely has the same.
        self._payload_at, self._is_whole = 0, False
        self._usual_head: bytes | tuple[()] = ()
        self._usual_size = 0

    def tolerate_silence(self, seconds: float) -> None:
        tcp.keep_alive(self.sock, seconds)
        tcp.limit_retransmission(self.sock, seconds)

    def tcp_ends(self) -> tuple[End, End]:
        return tcp.ends(self.sock)

    def keep_pinging(self, period: float) -> None:
        """For the protocol's client, whichever side has dialled. A client may be busy or paused."""
        self._period, self._next_ping, self._silent = period, 0.0, 0
        self.poller.timers.append(self._ping)

    def _ping(self, now: float) -> None:
        """Pings find what TCP keepalive cannot: a silent server behind a live proxy."""
        if self.state != "open":
            self.poller.timers.remove(self._ping)
        elif self._upgraded and now >= self._next_ping:
            # Periods are counted, not timed, so that a pause of our own is not the peer's silence.
            self._silent = 0 if self.alive else self._silent + 1
            self.alive, self._next_ping = False, now + self._period
            if self._silent >= SILENT_PERIODS:
                self.fail("the server has gone silent")
            else:
                self.protocol.send_ping(b"")
                self.drain()

    def measure(self, data: bytes) -> int:
        if data.startswith(self._usual_head):
            return self._usual_size
        if not self._upgraded:
            end = data.find(b"\r\n\r\n")
            if end < 0 and (len(data) > _MAX_HANDSHAKE or not data[:1].isalpha()):
                raise ProtocolError("it does not speak WebSocket; check the address's scheme")
            return end + 4 if end >= 0 else 0
        self._usual_head = ()
        if len(data) < 2:
            return 0
        size, start = data[1] & 0x7F, 2
        if size > 125:
            start = 4 if size == 126 else 10
        is_masked = data[1] >> 7
        self._payload_at = start + 4 * is_masked
        if len(data) < start:
            return 0
        if size > 125:
            size = int.from_bytes(data[2:start], "big")
        total = size + len(self._fragments) if self._fragments else size
        if total > self.limit:
            raise self.too_large(total)
        if len(data) < self._payload_at:
            return 0
        self._is_whole = (
            data[0] == _WHOLE_BINARY and self._fragments is None and is_masked != self.masks
        )
        if self._is_whole and not any(data[start : self._payload_at]):
            self._usual_head, self._usual_size = data[: self._payload_at], self._payload_at + size
        return self._payload_at + size

    def may_land(self, data: bytes) -> bool:
        return bool(self._usual_head)

    def deliver(self, frame: Buffer, landed: Sequence[Buffer] = ()) -> None:
        start = self._payload_at
        if self._usual_head:
            self.receiver.on_message([frame[start:], *landed])
            return
        if self._is_whole:
            self.receiver.on_message([_unmask(frame[start:], bytes(frame[start - 4 : start]))])
            return
        self.protocol.receive_data(bytes(frame))
        events = self.protocol.events_received()
        if not self._upgraded:
            self.handshake(bytes(frame), events)
            return
        self.drain()
        if self.protocol.parser_exc is not None:
            raise ProtocolError(f"a bad WebSocket frame: {printable(self.protocol.parser_exc)}")
        for event in events:
            assert isinstance(event, frames.Frame)
            self._on_frame(event)

    @abstractmethod
    def handshake(self, head: bytes, events: list[Any]) -> None:
        """Act on the peer's HTTP request or response."""

    def upgrade(self) -> None:
        self._upgraded = True
        while self._held:
            self.send(self._held.pop(0))

    def _on_frame(self, frame: frames.Frame) -> None:
        if frame.opcode is frames.Opcode.TEXT:
            raise ProtocolError("it sent a text message, and only binary ones are allowed")
        if frame.opcode is frames.Opcode.CLOSE:
            Stream.close(self)
            self.receiver.on_closed(f"it hung up with {printable(self.protocol.close_rcvd)}")
        elif frame.opcode in (frames.Opcode.BINARY, frames.Opcode.CONT):
            message = self._fragments or bytearray()
            message += frame.data
            self._fragments = None if frame.fin else message
            if frame.fin:
                self.receiver.on_message([message])

    def drain(self) -> None:
        for data in self.protocol.data_to_send():
            if data:
                self.write(data)

    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        if not self._upgraded:
            self._held.append(message)
        elif buffers:
            size = len(message) + sum(map(len, buffers))
            self.write_all([_head(size, self.masks), message, *buffers])
        else:
            self.write(_head(len(message), self.masks) + message)

    def close(self, reason: str = "") -> None:
        if self.state == "open" and self.protocol.state is State.OPEN:
            self.protocol.send_close(_CLOSE_CODES.get(reason, _GOING_AWAY), reason)
            self.drain()
        if self._upgraded:
            super().close()
        else:
            self.abort()


class _ServerSide(_WebSocket):
    """Answers a client's HTTP request, after checking its origin and its API key."""

    masks = False
    protocol: ServerProtocol

    def __init__(self, sock: socket.socket, poller: Poller, settings: LinkSettings) -> None:
        wanted: Any = settings.subprotocol
        origins: Any = [None, *settings.origins]
        protocol = ServerProtocol(
            origins=origins,
            select_subprotocol=lambda _, offered: wanted if wanted in offered else None,
            max_size=None,
            logger=_SILENT,
        )
        super().__init__(sock, poller, settings, protocol)

    def handshake(self, head: bytes, events: list[Any]) -> None:
        if not events or not isinstance(events[0], http11.Request):
            raise ProtocolError("it does not speak WebSocket; check the address's scheme")
        response = self.protocol.accept(events[0])
        refusal = printable(self.protocol.handshake_exc or "")
        authorization = ",".join(events[0].headers.get_all("Authorization"))
        native = self.protocol.subprotocol is not None
        if response.status_code == 403:
            refusal += "; list it in allowed_origins to let that web page in"
        try:
            if not refusal and not self.receiver.on_upgrade(native, authorization):
                refusal = (
                    "its API key is missing or is not the token. For a PlugRL client that cannot "
                    "send one, give the trainer no token, and use an SSH tunnel or insecure=True"
                )
                response = self.protocol.reject(401, "Send the trainer's token as the API key.\n")
        except IncompatibleClient as error:
            refusal = str(error)
            response = self.protocol.reject(403, f"This client is refused: {refusal}.\n")
        self.protocol.send_response(response)
        self.drain()
        if refusal:
            Stream.close(self)
            raise ProtocolError(refusal)
        self.upgrade()


class _ClientSide(_WebSocket):
    """Sends the HTTP request. A `ticket` goes with it, as a second subprotocol."""

    masks = True

    def __init__(
        self,
        sock: socket.socket,
        poller: Poller,
        settings: LinkSettings,
        address: Address,
        ticket: str = "",
    ) -> None:
        offered: Any = [settings.subprotocol, ticket] if ticket else [settings.subprotocol]
        # The library's parser would drop what follows a `;`, and could quote a `%` again.
        path, query = (quote(part, string.punctuation) for part in (address.path, address.query))
        uri = replace(parse_uri(str(replace(address, path=""))), path=path, query=query)
        protocol = ClientProtocol(uri, subprotocols=offered, max_size=None, logger=_SILENT)
        super().__init__(sock, poller, settings, protocol)
        protocol.send_request(protocol.connect())
        self.drain()

    def handshake(self, head: bytes, events: list[Any]) -> None:
        # It may be a proxy whose server is not up yet, so a refusal is worth another try.
        if refusal := _refusal(head):
            super().fail(refusal)
        elif self.protocol.state is not State.OPEN:
            self.fail(printable(self.protocol.handshake_exc or "the handshake was refused"))
        elif self.protocol.subprotocol is None:
            raise ProtocolError("it is a WebSocket server, but not stepwire's")
        else:
            self.upgrade()

    def fail(self, reason: str) -> None:
        super().fail(reason if self._upgraded else f"{reason}; {_SCHEMES}")


@lru_cache(maxsize=64)
def _head(size: int, masked: bool) -> bytes:
    """Of a whole binary frame. A mask's key is zeros, so that no byte has to be touched.

    Random keys keep a web page's script from choosing the bytes that a proxy sees. A program that
    opens its own socket can choose them anyway.
    """
    flag, key = (0x80, bytes(4)) if masked else (0, b"")
    if size < 126:
        return bytes((_WHOLE_BINARY, flag | size)) + key
    if size < 1 << 16:
        return struct.pack("!BBH", _WHOLE_BINARY, flag | 126, size) + key
    return struct.pack("!BBQ", _WHOLE_BINARY, flag | 127, size) + key


def _unmask(payload: Buffer, mask: bytes) -> Buffer:
    """A large frame has a buffer to itself, and unmasking it there saves fresh pages."""
    if not isinstance(payload, memoryview) or len(payload) < 64 * _MASK_ROW:
        return _apply_mask(payload, mask)
    data = np.frombuffer(payload, np.uint8)
    key = np.frombuffer(mask * (_MASK_ROW // 4), np.uint8)
    tail = len(data) % _MASK_ROW
    rows = data[: len(data) - tail].reshape(-1, _MASK_ROW)
    rows ^= key
    data[len(data) - tail :] ^= key[:tail]
    return payload


def _refusal(head: bytes) -> str:
    """What an HTTP response other than an upgrade means. Its body is not waited for."""
    found = re.match(rb"HTTP/1\.\d (\d{3})[^\r\n]*", head)
    if not found or found[1] == b"101":
        return ""
    code, status = int(found[1]), printable(found[0][9:].decode("latin-1").strip(), 80)
    if code in (401, 403, 407):
        advice = "a proxy in front of the trainer must let this client through"
    elif code >= 500:
        advice = "if that is a proxy, it may not have reached the trainer"
    else:
        advice = "check the address's scheme and path, and that a proxy passes WebSockets on"
    return f"it answered HTTP {status}; {advice}"


def listen(
    address: Address, poller: Poller, settings: LinkSettings, accept: Callable[[Link], Receiver]
) -> Acceptor:
    context = tls.server_context(settings) if address.scheme == "wss" else None

    def adopt(sock: socket.socket) -> None:
        link = answer(sock, poller, settings, context)
        link.receiver = accept(link)

    return listen_for_sockets(address, poller, adopt)


def listen_for_sockets(
    address: Address, poller: Poller, adopt: Callable[[socket.socket], None]
) -> Acceptor:
    sock = tcp.listening_socket(address)
    return Acceptor(sock, replace(address, port=sock.getsockname()[1]), poller, adopt)


def answer(
    sock: socket.socket, poller: Poller, settings: LinkSettings, context: ssl.SSLContext | None
) -> _WebSocket:
    """The link on a socket that was accepted, and from which nothing has been read."""
    if context:
        sock = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
    return _ServerSide(sock, poller, settings)


def dial(address: Address, poller: Poller, settings: LinkSettings, receiver: Receiver) -> Link:
    link = ask(connect(address, settings), poller, settings, address)
    link.keep_pinging(settings.keepalive)
    link.receiver = receiver
    return link


def connect(address: Address, settings: LinkSettings, ticket: str = "") -> socket.socket:
    """The half of dialling that blocks. TLS shows the `ticket` in its first message, as ALPN."""
    context = tls.client_context(settings) if address.scheme == "wss" else None
    if context and ticket:
        context.set_alpn_protocols(["http/1.1", ticket])
    sock = socket.create_connection((address.host, address.port), settings.keepalive)
    if not context:
        return sock
    try:
        sock.settimeout(settings.handshake_timeout)
        return context.wrap_socket(sock, server_hostname=address.host)
    except ssl.SSLCertVerificationError as error:
        raise BridgeError(
            f"{address} did not prove who it is: {error.verify_message}. {tls.advice(error)}"
        ) from None
    except OSError:
        sock.close()
        raise


def ask(
    sock: socket.socket, poller: Poller, settings: LinkSettings, address: Address, ticket: str = ""
) -> _WebSocket:
    """The other half: the link on a socket that `connect` has returned."""
    try:
        return _ClientSide(sock, poller, settings, address, ticket)
    except OSError:
        sock.close()
        raise
