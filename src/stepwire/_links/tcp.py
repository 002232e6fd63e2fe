"""What ws:// and tcp:// need of a TCP socket, on systems that differ in what they offer."""

import contextlib
import math
import socket
import sys

from stepwire._links.address import Address
from stepwire._links.base import SILENT_PERIODS, End

_TCP_MAXRT = 5  # Windows' TCP_USER_TIMEOUT, in seconds. Python has no name for it.


def listening_socket(address: Address) -> socket.socket:
    """On `::` it takes IPv4 connections too."""
    host = address.resolve()
    six = ":" in host
    return socket.create_server(
        (host, address.port),
        family=socket.AF_INET6 if six else socket.AF_INET,
        backlog=1024,
        dualstack_ipv6=six and socket.has_dualstack_ipv6(),
    )


def ends(sock: socket.socket) -> tuple[End, End]:
    """Its own and its peer's. Raises OSError if it is not connected."""
    return End.of(*sock.getsockname()[:2]), End.of(*sock.getpeername()[:2])


def try_option(sock: socket.socket, level: int, option: int | None, value: int) -> bool:
    """False if the system refuses it, as Wine and some sandboxes do with options that it names."""
    if option is not None:
        with contextlib.suppress(OSError):
            sock.setsockopt(level, option, value)
            return True
    return False


def keep_alive(sock: socket.socket, silence: float) -> bool:
    """Have the kernel probe an idle peer. Returns whether it took all the settings for that.

    The peer's kernel answers these probes, so a busy or paused peer is not taken for dead.
    """
    period = min(math.ceil(silence / SILENT_PERIODS), 7200)
    idle = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
    timing = {idle: period, "TCP_KEEPINTVL": period, "TCP_KEEPCNT": SILENT_PERIODS - 1}
    taken = [try_option(sock, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    for name, value in timing.items():
        taken.append(try_option(sock, socket.IPPROTO_TCP, getattr(socket, name, None), value))
    return all(taken)


def limit_retransmission(sock: socket.socket, silence: float) -> bool:
    """Have the kernel give up on data that is not acknowledged. Returns whether it will."""
    seconds = SILENT_PERIODS * min(math.ceil(silence / SILENT_PERIODS), 7200)
    if sys.platform == "win32":
        return try_option(sock, socket.IPPROTO_TCP, _TCP_MAXRT, seconds)
    option = getattr(socket, "TCP_USER_TIMEOUT", None)
    return try_option(sock, socket.IPPROTO_TCP, option, seconds * 1000)
