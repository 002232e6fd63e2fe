"""shm://: a Unix socket that can pass descriptors, and a region of memory for batches.

The socket's name is abstract and the region anonymous, so a killed process leaves nothing behind.
Each end checks that the other runs as the same user.
"""

import os
import socket
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._links.base import Link, LinkSettings, Receiver
from stepwire._links.poller import Poller
from stepwire._links.readiness import READ
from stepwire._links.region import Region
from stepwire._links.stream import Acceptor, Stream
from stepwire._processes import lookup
from stepwire._wire.arrays import Buffer

_SIZE = struct.Struct("<I")
_pack_size, _unpack_size = _SIZE.pack, _SIZE.unpack_from
_CREDENTIALS = struct.Struct("iII")
_UNSEEN = (
    "Connection refused; if the trainer is up, note that shm:// reaches only the same user in the "
    "same network namespace, so give a container the trainer's network, or use ws://"
)

_MOST_FILES = 3  # with one message


class _ShmStream(Stream):
    """Each message has its length before it."""

    def measure(self, data: bytes) -> int:
        if len(data) < 4:
            return 0
        size: int = _unpack_size(data)[0]
        if size > self.limit:
            raise self.too_large(size)
        return 4 + size

    def deliver(self, frame: Buffer, landed: Sequence[Buffer] = ()) -> None:
        if len(frame) > 4:  # an empty one only wakes this process
            self.receiver.on_message([frame[4:]])

    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        if buffers:
            self.write_all([_pack_size(len(message) + sum(map(len, buffers))), message, *buffers])
        else:
            self.write(_pack_size(len(message)) + message)

    def send_with_files(self, message: Buffer, files: Sequence[int]) -> bool:
        if self.state != "open" or self._backlog:
            return False
        data = _pack_size(len(message)) + message
        try:
            sent = socket.send_fds(self.sock, [data], files)
        except OSError:
            return False
        if sent < len(data):
            self.write(data[sent:])
        return True


class _ClientSide(_ShmStream):
    """It also owns the descriptors that it is sent, and watches for the trainer's end."""

    def __init__(self, sock: socket.socket, poller: Poller, pid: int, limit: int) -> None:
        super().__init__(sock, poller, f"process {pid}", limit)
        self._pid = pid  # 0 if it is in a namespace that this process cannot see
        self._files: deque[list[int]] = deque()
        self.receive = self._receive_with_files
        poller.timers.append(self._look)

    def _receive_with_files(self, size: int) -> bytes:
        data, files, flags, _ = socket.recv_fds(self.sock, size, _MOST_FILES)
        if files or flags & int(socket.MSG_CTRUNC):  # it may have had no room for them
            for fd in files:
                os.set_inheritable(fd, False)
            self._files.append(files)
        return data

    def take_files(self) -> list[int]:
        return self._files.popleft() if self._files else []

    def _look(self, now: float) -> None:
        """A fork of the trainer keeps the socket open after the trainer's death."""
        if self._pid and lookup.has_ended(lookup.machine(), self._pid):
            self._ready(READ)  # its last words
            self.fail("the trainer's process has ended")

    def abort(self) -> None:
        if self.state != "closed":
            self.poller.timers.remove(self._look)
            if self.region:
                self.region.close()
            while self._files:
                for fd in self._files.pop():
                    os.close(fd)
        super().abort()


class _Listener(Acceptor):
    """It also owns the region that all its connections share."""

    region: Region

    def close(self) -> None:
        super().close()
        self.region.close()


# A socket's name is taken for as long as any process holds the socket, so a fork lets go of it.
_listening: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _let_go_of_names() -> None:
    for sock in _listening:
        sock.close()


os.register_at_fork(after_in_child=_let_go_of_names)


def _name(address: Address) -> str:
    return f"\0stepwire/{os.geteuid()}/{address.host}"


def _peer(sock: socket.socket) -> int | None:
    """The other end's process, if it is this user's."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return int(pid) if uid == os.geteuid() else None


def listen(
    address: Address, poller: Poller, settings: LinkSettings, accept: Callable[[Link], Receiver]
) -> Acceptor:
    def adopt(sock: socket.socket) -> None:
        peer = _peer(sock)
        if peer is None:
            raise PermissionError
        socket.send_fds(sock, [b"\0"], [listener.region.fd])
        link = _ShmStream(sock, poller, f"process {peer}", settings.max_message_bytes)
        link.region = listener.region
        link.receiver = accept(link)

    region = Region.create()
    try:
        sock = socket.create_server(_name(address), family=socket.AF_UNIX, backlog=1024)
    except OSError:
        region.close()
        raise
    _listening.add(sock)
    listener = _Listener(sock, address, poller, adopt)
    listener.region = region
    return listener


def dial(address: Address, poller: Poller, settings: LinkSettings, receiver: Receiver) -> Link:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(settings.handshake_timeout)
        try:
            sock.connect(_name(address))
        except ConnectionRefusedError as error:
            raise ConnectionRefusedError(error.errno, _UNSEEN) from None
        peer = _peer(sock)
        if peer is None:
            raise BridgeError(f"{address} belongs to another user; choose another name.")
        fds = socket.recv_fds(sock, 1, 1)[1]
        if not fds:
            raise ConnectionResetError("the connection closed")
        os.set_inheritable(fds[0], False)
        link = _ClientSide(sock.dup(), poller, peer, settings.max_message_bytes)
    link.region = Region(fds[0])
    link.receiver = receiver
    return link
