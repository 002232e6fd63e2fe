"""tcp://: a ZeroMQ ROUTER in the server and a DEALER in each client.

ZeroMQ reconnects silently and may drop messages when it does. So a client uses each DEALER for one
connection only, and a link here means what it means elsewhere: in order, or down.

ZeroMQ also leaves less control over strangers. It limits only the size of single frames, and queues
up to 16 messages from each peer before it makes that peer wait. It drops a connection that sends
too large a frame without giving a reason, so the Python client checks the size before it sends. It
cannot count or close connections, so `max_pending` and `join_timeout` apply only to peers that have
sent a message, and only make the server forget them.

A client with the wrong CURVE key cannot tell a refusal from a server that is not up yet, so it
tries again until its `connect_timeout`.
"""

import contextlib
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import zmq
import zmq.auth
from zmq.backend import Socket as _Backend
from zmq.utils.monitor import recv_monitor_message

from stepwire._errors import BridgeError
from stepwire._links import owners, tcp
from stepwire._links.address import Address
from stepwire._links.base import PARTING_SECONDS, End, Link, LinkSettings, Receiver
from stepwire._links.poller import Poller
from stepwire._links.stream import close_listening
from stepwire._wire.arrays import Buffer

# Plain ints and the backend's own method: the enums and the wrapper cost as much as the send.
_NOW = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_send: Any = _Backend.send
_get: Any = _Backend.get
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_MAX_FRAMES = 8192
_CURVE_OVERHEAD = 64
# For each peer, so that a flood waits in its sender. Not less: each half wakes ZeroMQ's thread.
_QUEUE_LENGTH = 16
_PROBE_EVERY = 0.5
_PROBE_AT_MOST_EVERY = 0.05
_LINGER_MS = 1000
_MOST_PARTING = 4096
_PARTING_LOOK_MS = 20
_CLOSED = "the connection closed"
_UP = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
_DOWN = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED


def _send_message(sock: Any, message: Any, buffers: Sequence[Any]) -> None:
    """A `zmq.Frame` is lent to ZeroMQ, and anything else is copied."""
    for buffer in buffers:
        _send(sock, message, _MORE)
        message = buffer
    _send(sock, message, _NOW)


def _receive_message(sock: Any, link: Link, header: bytes | None = None) -> list[Buffer] | int:
    """A message's frames, or only its size if it is too large. `header` is one already read."""
    # The header is copied: pyzmq swallows a Ctrl-C that comes while it frees a frame.
    parts = [sock.recv(_NOW) if header is None else header]
    size = len(parts[0])
    while _get(sock, _HAS_MORE):
        frame = sock.recv(0, False)
        size += len(frame) if len(parts) < _MAX_FRAMES else link.limit
        if size <= link.limit:
            parts.append(frame.buffer)
    return parts if size <= link.limit else size


def _deliver(link: Link, message: list[Buffer] | int) -> None:
    if isinstance(message, int):
        link.receiver.on_protocol_error(link.too_large(message))
    elif len(message[0]) or len(message) > 1:  # an empty message is a probe
        link.receiver.on_message(message)


def _ends_of(fd: int) -> tuple[End, End] | None:
    """ZeroMQ's thread may close `fd` at any time, and then the number may go to anything else."""
    try:
        sock = socket.socket(fileno=fd)
        try:
            return tcp.ends(sock) if sock.family in (socket.AF_INET, socket.AF_INET6) else None
        finally:
            sock.detach()
    except OSError:
        return None


def _load_keys(path: str) -> tuple[bytes, bytes | None]:
    try:
        return zmq.auth.load_certificate(path)
    except (OSError, ValueError):
        raise BridgeError(
            "Cannot read the CURVE key. Give the path of a file written by "
            "zmq.auth.create_certificates."
        ) from None


class _Peer(Link):
    """The server's link to one client, through the ROUTER that they all share."""

    def __init__(self, router: "_Router", identity: bytes, limit: int) -> None:
        self.router, self.identity, self.limit = router, identity, limit
        self.peer = "a ZeroMQ peer"
        self._ends: tuple[End, End] | None = None

    def note_source(self, frame: Any) -> None:
        """Note which connection its first frame came by."""
        if owners.can_tell():
            with contextlib.suppress(zmq.ZMQError):  # the oldest ZMTP does not say
                self._ends = _ends_of(frame.get(zmq.SRCFD))

    def tcp_ends(self) -> tuple[End, End]:
        # The descriptor was this peer's only if the peer has been connected all along.
        if not self._ends or not self.router.reaches(self.identity):
            raise ConnectionResetError(_CLOSED)
        return self._ends

    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        self.router.send(self.identity, message, buffers)

    def close(self, reason: str = "") -> None:
        # A ROUTER cannot hang up. If the peer speaks again, it is a stranger.
        self.router.peers.pop(self.identity, None)
        self.router.parting.append(self.identity)


class _Router:
    """The listener. It owns the ROUTER socket, and a link for each peer that has spoken."""

    def __init__(
        self,
        address: Address,
        poller: Poller,
        settings: LinkSettings,
        accept: Callable[[Link], Receiver],
    ) -> None:
        host = address.resolve()
        keys = _load_keys(settings.curve_key) if settings.curve_key else None
        if keys and keys[1] is None:
            raise BridgeError("curve_key must be the server's secret file, NAME.key_secret.")
        # ZeroMQ drops a connection on which it cannot set an option, so each is tried first.
        with socket.socket() as trial:
            can_give_up = tcp.limit_retransmission(trial, settings.silence)
            can_probe = tcp.keep_alive(trial, settings.silence)
        # Our own socket, since only a shutdown frees a port that a fork of the trainer also holds.
        self._listening = tcp.listening_socket(address)
        self._listening.setblocking(False)
        self.address = replace(address, port=self._listening.getsockname()[1])
        self._context: zmq.Context[Any] = zmq.Context()
        self._sock = sock = self._context.socket(zmq.ROUTER)
        try:
            # Before the bind, which copies it for each connection. Otherwise closing can wait for
            # ever to deliver to a peer that has only just gone.
            sock.linger = _LINGER_MS
            sock.router_mandatory = True
            sock.maxmsgsize = settings.max_message_bytes + _CURVE_OVERHEAD
            sock.handshake_ivl = int(settings.handshake_timeout * 1000)
            sock.rcvhwm = _QUEUE_LENGTH
            sock.ipv6 = ":" in host
            # No heartbeats from this side: libzmq can abort if one fires on a full queue. The
            # kernel gives up instead, once the probes have gone unacknowledged for this long.
            if can_give_up:
                sock.tcp_maxrt = int(settings.silence * 1000)
            if can_probe:
                sock.tcp_keepalive = 1
                sock.tcp_keepalive_idle = sock.tcp_keepalive_intvl = max(1, int(settings.keepalive))
            if keys:
                sock.curve_server, sock.curve_secretkey = True, keys[1]
            sock.set(zmq.USE_FD, self._listening.dup().detach())
            sock.bind(str(replace(self.address, host=host, path="")))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            self._listening.close()
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        self.peers: dict[bytes, _Peer] = {}
        # Those whose links were closed last. Loopback loses none of their packets.
        self.parting: deque[bytes] = deque(maxlen=0 if address.is_local else _MOST_PARTING)
        self._poller, self._accept, self._limit = poller, accept, settings.max_message_bytes
        self._sending = False
        self._probed_at = 0.0
        self._fd = sock.fileno()
        poller.add(self._fd, lambda events: self._receive())
        poller.eager.append(self._receive)
        poller.timers.append(self._probe)

    def _receive(self) -> bool:
        if not _get(self._sock, _EVENTS) & _READABLE:
            return False
        identity = self._sock.recv(_NOW)
        if link := self.peers.get(identity):
            _deliver(link, _receive_message(self._sock, link))
            return True
        link = self.peers[identity] = _Peer(self, identity, self._limit)
        link.receiver = self._accept(link)
        first = self._sock.recv(_NOW, copy=False)
        link.note_source(first)
        _deliver(link, _receive_message(self._sock, link, first.bytes))
        # It may have come to replace one that has gone.
        self._probe(time.monotonic(), _PROBE_AT_MOST_EVERY)
        return True

    def send(
        self, identity: bytes, message: Buffer, buffers: Sequence[Buffer] = (), if_full: bool = True
    ) -> bool:
        """Returns False if the peer is gone, and `if_full` if its queue is too full to tell."""
        try:
            if self._sending:  # Ctrl-C came between two frames, so end that message first
                _send(self._sock, b"", _NOW)
            self._sending = True
            _send(self._sock, identity, _MORE)
            _send_message(self._sock, message, buffers)
        except zmq.ZMQError as error:
            self._sending = False
            return if_full and error.errno == zmq.EAGAIN
        self._sending = False
        return True

    def reaches(self, identity: bytes) -> bool:
        """Whether that peer is connected, and reads what it is sent."""
        _get(self._sock, _EVENTS)  # takes the news from ZeroMQ's thread, which a send may put off
        return self.send(identity, b"", if_full=False)

    def _probe(self, now: float, every: float = _PROBE_EVERY) -> None:
        """A ROUTER tells that a peer has gone only when asked to send it something."""
        if now < self._probed_at + every:
            return
        self._probed_at = now
        gone = [link for link in self.peers.values() if not self.send(link.identity, b"")]
        if gone:
            self._receive_last_words()
        for link in gone:
            if self.peers.get(link.identity) is link:  # its last words may have closed it
                link.close()
                link.receiver.on_closed(_CLOSED)

    def _receive_last_words(self) -> None:
        """A peer that has gone may have messages in its queue, and the queues are read in turn."""
        for _ in range(_QUEUE_LENGTH * len(self.peers)):
            if not self._receive():
                return

    def _wait_for_parting(self) -> None:
        until, left = time.monotonic() + PARTING_SECONDS, set(self.parting)
        while (left := set(filter(self.reaches, left))) and time.monotonic() < until:
            # A peer counts as connected until all that it has sent is read.
            while self._sock.poll(_PARTING_LOOK_MS) and time.monotonic() < until:
                self._sock.recv(_NOW)

    def close(self) -> None:
        self._poller.remove(self._fd)
        self._poller.eager.remove(self._receive)
        self._poller.timers.remove(self._probe)
        try:
            self._wait_for_parting()
        finally:
            self._context.destroy(_LINGER_MS)
            close_listening(self._listening)


class _Dealer(Link):
    """A client's link. It owns a DEALER socket, and the monitor that tells when that is down."""

    def __init__(self, address: Address, poller: Poller, settings: LinkSettings) -> None:
        host = address.resolve()
        server_key = _load_keys(settings.curve_key)[0] if settings.curve_key else None
        self.peer, self.limit = str(address), settings.max_message_bytes
        self._context: zmq.Context[Any] = zmq.Context()
        self._sock = sock = self._context.socket(zmq.DEALER)
        sock.routing_id = secrets.token_hex(16).encode()  # so that nobody can guess and take it
        sock.reconnect_ivl = 3_600_000
        sock.linger = 0
        sock.rcvhwm = 0  # probes pile up while an env holds the GIL, and must not block heartbeats
        sock.ipv6 = ":" in host
        sock.connect_timeout = sock.heartbeat_ivl = int(settings.keepalive * 1000)
        sock.heartbeat_timeout = int((settings.silence - settings.keepalive) * 1000)
        sock.handshake_ivl = int(settings.handshake_timeout * 1000)
        if server_key:
            sock.curve_serverkey = server_key
            sock.curve_publickey, sock.curve_secretkey = zmq.curve_keypair()
        self._monitor = sock.get_monitor_socket(_UP | _DOWN)
        self._connected_fd = -1
        self._poller, self._open, self._greeted = poller, True, False
        self._repeated: Sequence[Buffer] = ()
        self._lent: list[Any] = []
        self._fds = sock.fileno(), self._monitor.fileno()
        poller.add(self._fds[0], lambda events: self._receive())
        poller.add(self._fds[1], lambda events: self._check())
        poller.eager.append(self._receive)
        self._check()  # arms the monitor's descriptor
        sock.connect(str(replace(address, host=host, path="")))

    def _receive(self) -> bool:
        if not self._open or not _get(self._sock, _EVENTS) & _READABLE:
            return False
        _deliver(self, _receive_message(self._sock, self))
        return True

    def _check(self) -> None:
        while self._open and self._monitor.poll(0):
            news = recv_monitor_message(self._monitor)
            event = news["event"]
            if event == zmq.EVENT_CONNECTED:
                self._connected_fd = int(news["value"])
                continue
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._greeted = True
                continue
            while self._receive():  # its last words
                pass
            if self._open:
                reason = _CLOSED if self._greeted else "Connection refused"
                if event == zmq.EVENT_DISCONNECTED and not self._greeted:
                    reason = "the handshake failed; check the scheme, and the CURVE key if any"
                self._greeted = False
                self.close()
                self.receiver.on_closed(reason)

    def tcp_ends(self) -> tuple[End, End]:
        self._check()
        ends = _ends_of(self._connected_fd) if self._greeted else None
        self._check()  # ZeroMQ reports the end of a connection before it frees the descriptor
        if not ends or not self._open:
            raise ConnectionResetError(_CLOSED)
        return ends

    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        if buffers and buffers is self._repeated:
            # Ending a loan wakes a Python thread, which costs more than a copy. So only buffers
            # that are sent again and again are lent, once and for all.
            self._lent = self._lent or [zmq.Frame(buffer, copy=False) for buffer in buffers]
            buffers = self._lent
        elif buffers:
            self._repeated, self._lent = buffers, []
        if self._open:
            try:  # noqa: SIM105
                _send_message(self._sock, message, buffers)
            except zmq.Again:
                pass

    def close(self, reason: str = "") -> None:
        if self._open:
            self._open = False
            self._poller.eager.remove(self._receive)
            for fd in self._fds:
                self._poller.remove(fd)
            self._sock.disable_monitor()
            self._context.destroy(_LINGER_MS // 4 if self._greeted else 0)


def listen(
    address: Address, poller: Poller, settings: LinkSettings, accept: Callable[[Link], Receiver]
) -> _Router:
    return _Router(address, poller, settings, accept)


def dial(address: Address, poller: Poller, settings: LinkSettings, receiver: Receiver) -> Link:
    link = _Dealer(address, poller, settings)
    link.receiver = receiver
    return link
