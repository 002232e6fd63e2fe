"""Which user has the other end of a TCP connection within this machine. Only Linux can tell.

The trainer checks each peer that has no token. A client checks the trainer on loopback, and at any
other address of its own machine. The user cannot be looked up in a sandbox that lists no sockets,
such as WSL 1, when a firewall rule redirects the connection, or when it has no id in this
container.
"""

import contextlib
import os
import socket
import struct
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from stepwire._links.base import End, Link

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL = 0xFFFFFFFF
# nlmsghdr, and then inet_diag_req_v2 or inet_diag_msg of <linux/inet_diag.h>.
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16sIII")
_ANSWER = struct.Struct("=4xH10x 4x 4s44x 12xII")


class _Entry(NamedTuple):
    """What the kernel has on one socket."""

    uid: int
    inode: int  # 0 if no process holds the socket, and then `uid` may be 0 whoever made it


def can_tell() -> bool:
    return sys.platform == "linux"


def stranger(link: Link, *, on_this_machine_only: bool = False) -> str:
    """Who the peer is, in words, unless it is this user or root.

    The peer must have spoken, since a connection has no owner until it has been accepted. Raises
    OSError if the peer has gone.
    """
    ends = link.tcp_ends()
    if ends is None:
        return ""
    ours, theirs = ends
    entry = _ask_kernel(theirs, ours) or _search_proc(theirs, ours)
    link.tcp_ends()  # if it has ended by now, the entry may be a later connection's
    if entry is None:
        here = theirs.host.is_loopback or theirs.host == ours.host
        return "a user who cannot be looked up" if here or not on_this_machine_only else ""
    if not entry.inode:
        raise ConnectionResetError("the connection closed")
    if _stands_for_many(entry.uid):
        return "a user outside this user namespace"
    return "" if entry.uid in (0, os.geteuid()) else f"another user (uid {entry.uid})"


def _ask_kernel(local: End, remote: End) -> _Entry | None:
    """One look-up in a hash table, however many sockets there are."""
    family = socket.AF_INET if local.host.version == 4 else socket.AF_INET6
    ports = struct.pack("!HH", local.port, remote.port)
    question = _QUESTION.pack(
        *(_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, _ALL),
        *(ports, local.host.packed, remote.host.packed, 0, _ALL, _ALL),
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.setblocking(False)  # it has answered by the time that `sendto` returns
            kernel.sendto(question, (0, 0))
            kind, found_ports, uid, inode = _ANSWER.unpack_from(kernel.recv(8192))
    except (OSError, struct.error):
        return None
    # If there is no such connection, it answers with whatever listens on the port.
    return _Entry(uid, inode) if (kind, found_ports) == (_SOCK_DIAG_BY_FAMILY, ports) else None


def _search_proc(local: End, remote: End) -> _Entry | None:
    """The slow way, for sandboxes and kernels without the quick one."""
    port = f":{local.port:04X} "
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for row in (line.split() for line in lines if port in line):
                if (_read_end(row[1]), _read_end(row[2])) == (local, remote):
                    return _Entry(int(row[7]), int(row[9]))
    return None


def _read_end(text: str) -> End:
    """The host is in words of 32 bits, each in this machine's byte order."""
    host, port = text.split(":")
    words = [struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8)]
    return End.of(str(ip_address(b"".join(words))), int(port, 16))


def _stands_for_many(uid: int) -> bool:
    """A user namespace shows all users for whom it has no id as one, which may also be ours."""
    try:
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
        counts = Path("/proc/self/uid_map").read_text().split()[2::3]
    except OSError:  # a kernel without user namespaces
        return False
    return uid == overflow and sum(map(int, counts)) < _ALL
