"""shm://: a Unix socket, a region of memory for batches, and a mailbox for each connection.

The socket's name is abstract and the region anonymous, so a killed process leaves nothing behind.
Each end checks that the other runs as the same user.
"""

import contextlib
import os
import socket
import struct
import weakref
from collections.abc import Callable, Sequence

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._links.base import Link, LinkSettings, Receiver
from stepwire._links.mailbox import Mailbox, map_boxes
from stepwire._links.poller import FULL, Poller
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
    "same network namespace, so give a container the trainer's network, or use tcp://"
)

# Each costs the server a descriptor, and so many clients have no cores to stay awake on.
_MOST_MAILBOXES = 64


class _ShmStream(Stream):
    """Requests and replies go by the mailbox, if there is one, and all else by the socket."""

    _mailbox: Mailbox | None = None

    def use(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.post = mailbox.post  # type: ignore[method-assign]
        self.poller.watch_mailbox(mailbox.incoming, mailbox.take)

    def _forget_mailbox(self) -> None:
        if mailbox := self._mailbox:
            self.poller.forget_mailbox(mailbox.incoming)
            self._mailbox = None
            del self.post

    def _take_older_mail(self) -> None:
        """Mail is older than whatever has come by the socket, the end of the connection too."""
        if self._mailbox and self._mailbox.incoming[FULL]:
            self._mailbox.take()

    def fail(self, reason: str) -> None:
        self._take_older_mail()
        super().fail(reason)

    def close(self, reason: str = "") -> None:
        self._forget_mailbox()
        super().close()

    def abort(self) -> None:
        self._forget_mailbox()
        super().abort()

    def measure(self, data: bytes) -> int:
        if len(data) < 4:
            return 0
        size: int = _unpack_size(data)[0]
        if size > self.limit:
            raise self.too_large(size)
        return 4 + size

    def deliver(self, frame: Buffer) -> None:
        self._take_older_mail()
        if len(frame) > 4 and self.state == "open":  # an empty one only wakes this process
            self.receiver.on_message([frame[4:]])

    def send(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        size = len(message) + sum(map(len, buffers)) if buffers else len(message)
        self.write(_pack_size(size) + message)
        for buffer in buffers:
            self.write(buffer)


class _ClientSide(_ShmStream):
    """It also owns its view of the region, and watches for the end of the trainer's process."""

    def __init__(self, sock: socket.socket, poller: Poller, pid: int, limit: int) -> None:
        super().__init__(sock, poller, f"process {pid}", limit)
        self._pid = pid  # 0 if it is in a namespace that this process cannot see
        poller.timers.append(self._look)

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
        with contextlib.ExitStack() as afterwards:
            fds, boxes = [listener.region.fd], None
            if len(poller.mailboxes) < _MOST_MAILBOXES:
                with contextlib.suppress(OSError):  # the socket will do
                    memory = afterwards.enter_context(contextlib.closing(Region.create()))
                    boxes = map_boxes(memory, create=True)
                    fds.append(memory.fd)
            socket.send_fds(sock, [b"\0"], fds)
        link = _ShmStream(sock, poller, f"process {peer}", settings.max_message_bytes)
        if boxes:
            link.use(Mailbox(link, boxes, server=True))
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
        fds = socket.recv_fds(sock, 1, 2)[1]
        if not fds:
            raise ConnectionResetError("the connection closed")
        os.set_inheritable(fds[0], False)
        link = _ClientSide(sock.dup(), poller, peer, settings.max_message_bytes)
    link.region = Region(fds[0])
    for fd in fds[1:]:
        with contextlib.closing(Region(fd)) as memory, contextlib.suppress(OSError):
            link.use(Mailbox(link, map_boxes(memory, create=False), server=False))
    link.receiver = receiver
    return link
