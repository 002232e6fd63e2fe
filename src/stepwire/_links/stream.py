"""Non-blocking stream sockets, cut into frames: the base of the WebSocket and shm links."""

import contextlib
import errno
import socket
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepwire._errors import ProtocolError, TooLarge
from stepwire._links.address import Address
from stepwire._links.base import Link
from stepwire._links.poller import Poller
from stepwire._links.readiness import READ, WRITE
from stepwire._wire.arrays import Buffer

_READ_BYTES = 64 << 10
# Lockstep has one message in flight. A backlog is a peer that pings and never reads.
_MAX_BACKLOG = 16384
_LINGER = 5.0
_LEAST_HEAD = 32  # of a frame, before what may land
_MOST_PIECES = 512
# Or peers that are turned away and never hang up could use up the process's descriptors.
_MOST_LINGERING = 128


class Stream(Link):
    """It owns a socket, the frame that is half read, and the bytes that wait to be sent."""

    def __init__(self, sock: socket.socket, poller: Poller, peer: str, limit: int) -> None:
        sock.setblocking(False)
        self.sock, self.poller, self.peer, self.limit = sock, poller, peer, limit
        self.receive: Callable[[int], bytes] = sock.recv
        self.state = "open"  # then "closing", then "closed"
        self.alive = False
        ssl = sys.modules.get("ssl")  # which is slow to import, and of no use to shm://
        self._tls: Any = sock if ssl and isinstance(sock, ssl.SSLSocket) else None
        self._gathers = hasattr(sock, "sendmsg") and not self._tls
        waits = (ssl.SSLWantReadError, ssl.SSLWantWriteError) if ssl else ()
        self._would_block = (BlockingIOError, *waits)
        self._head = b""  # the start of a frame whose size is not yet known
        self._frame: list[memoryview] = []  # the pieces of a frame that is being filled
        self._unfilled: deque[memoryview] = deque()  # what is left of them
        self._backlog: deque[Buffer] = deque()
        poller.add(sock.fileno(), self._ready_with_tls if self._tls else self._ready)

    @abstractmethod
    def measure(self, data: bytes) -> int:
        """The size of the frame that `data` begins, or 0 if that is not yet known."""

    @abstractmethod
    def deliver(self, frame: Buffer, landed: Sequence[Buffer] = ()) -> None:
        """Act on one whole frame. If it has `landed`, that is its end."""

    def may_land(self, data: bytes) -> bool:
        """Whether the frame that `data` begins is a whole message, which arrives as it was sent."""
        return False

    def _ready_with_tls(self, events: int) -> None:
        self._ready(events)
        while self.state != "closed" and self._tls and self._tls.pending():
            self._ready(READ)

    def _ready(self, events: int) -> None:
        self.alive = True
        if events & WRITE:
            self._flush()
            if events == WRITE:
                return
        try:
            try:
                got: Any = self._fill() if self._unfilled else self.receive(_READ_BYTES)
            except self._would_block:
                return
            except OSError as error:
                self.fail(error.strerror or str(error))
                return
            if not got:
                self.fail("the connection closed")
            elif got is True:
                (first, *landed), self._frame = self._frame, []
                self.deliver(first, landed)
            elif self.state == "open" and not self._head and self.measure(got) == len(got):
                self.deliver(got)
            else:
                self._split(self._head + got)
        except ProtocolError as error:
            self.receiver.on_protocol_error(error)
        except MemoryError:
            self.receiver.on_protocol_error(TooLarge("there is not enough memory for its message"))

    def _fill(self) -> bool:
        """Returns True once the frame is whole, and False at the end of the connection."""
        unfilled = self._unfilled
        while unfilled:
            if not (count := self.sock.recv_into(unfilled[0])):
                return False
            self._advance(count)
        return True

    def _advance(self, count: int) -> None:
        if rest := self._unfilled.popleft()[count:]:
            self._unfilled.appendleft(rest)

    def _split(self, data: bytes) -> None:
        while data and self.state == "open":
            size = self.measure(data)
            if not size:
                break
            if size > len(data):
                self._begin_frame(data, size)
                data = b""
            else:
                frame, data = data[:size], data[size:]
                self.deliver(frame)
        self._head = data if self.state == "open" else b""

    def _begin_frame(self, data: bytes, size: int) -> None:
        landing = sum(map(len, self.landing))
        if landing + _LEAST_HEAD > size or not self.may_land(data):
            landing = 0
        # np.empty touches no pages, so a size that is claimed and never sent costs nothing.
        self._frame = [np.empty(size - landing, np.uint8).data, *(self.landing if landing else ())]
        self._unfilled = deque(self._frame)
        rest = memoryview(data)
        while rest:
            count = min(len(rest), len(self._unfilled[0]))
            self._unfilled[0][:count], rest = rest[:count], rest[count:]
            self._advance(count)

    def _drop_frame(self) -> None:
        self._frame, self._unfilled = [], deque()

    def write_all(self, pieces: Sequence[Buffer]) -> None:
        """With one system call, where there is such a call."""
        sent = 0
        if self.state == "open" and not self._backlog and self._gathers:
            with contextlib.suppress(OSError):  # `write` meets it again
                sent = self.sock.sendmsg(pieces[:_MOST_PIECES])
        for piece in pieces:
            if sent < len(piece):
                self.write(memoryview(piece)[sent:])
            sent = max(0, sent - len(piece))

    def write(self, data: Buffer) -> None:
        if self.state != "open":
            return
        if not self._backlog:
            sent = self._send(data)
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            self.poller.watch(self.sock.fileno(), READ | WRITE)
        if len(self._backlog) < _MAX_BACKLOG:
            self._backlog.append(data)
        else:
            self._shut(socket.SHUT_RDWR)

    def _send(self, data: Buffer) -> int:
        try:
            return self.sock.send(data)
        except self._would_block:
            return 0
        except OSError:
            # Reading reports the loss, after whatever the peer said last.
            self._shut(socket.SHUT_RDWR)
            return len(data)

    def _flush(self) -> None:
        while self._backlog:
            data = self._backlog[0]
            sent = self._send(data)
            if not sent:
                return
            if sent < len(data):
                self._backlog[0] = memoryview(data)[sent:]
            else:
                self._backlog.popleft()
        self.poller.watch(self.sock.fileno(), READ)
        if self.state == "closing":
            self._shut(socket.SHUT_WR)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.sock, how)  # beneath TLS, which must go on reading

    def close(self, reason: str = "") -> None:
        # Closing with unread input would reset the connection, and the peer could lose our last
        # words. So input is discarded until the peer hangs up too.
        if self.state == "open":
            self.state = "closing"
            self._drop_frame()
            lingering = self.poller.lingering
            if len(lingering) >= _MOST_LINGERING:
                next(iter(lingering))()
            lingering[self.abort] = time.monotonic() + _LINGER
            if not self._backlog:
                self._shut(socket.SHUT_WR)

    def abort(self) -> None:
        if self.state != "closed":
            self.state = "closed"
            self._drop_frame()
            self._backlog.clear()
            self.poller.lingering.pop(self.abort, None)
            self.poller.remove(self.sock.fileno())
            self.sock.close()

    def fail(self, reason: str) -> None:
        was_open = self.state == "open"
        self.abort()
        if was_open:
            self.receiver.on_closed(reason)


class Acceptor:
    """A listening socket that hands each new connection to `adopt`."""

    def __init__(
        self,
        sock: socket.socket,
        address: Address,
        poller: Poller,
        adopt: Callable[[socket.socket], None],
    ) -> None:
        sock.setblocking(False)
        self.address = address
        self._sock, self._poller, self._adopt = sock, poller, adopt
        poller.add(sock.fileno(), self._accept)

    def _accept(self, events: int) -> None:
        try:
            sock = self._sock.accept()[0]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                # The socket stays readable until a descriptor is free, so look away for a tick.
                self._poller.remove(self._sock.fileno())
                self._poller.timers.append(self._resume)
            return
        try:
            self._adopt(sock)
        except OSError:  # it hung up already
            sock.close()

    def _resume(self, now: float) -> None:
        self._poller.timers.remove(self._resume)
        self._poller.add(self._sock.fileno(), self._accept)

    def close(self) -> None:
        self._poller.remove(self._sock.fileno())
        close_listening(self._sock)


def close_listening(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # frees the port even if a fork holds the socket
    sock.close()
