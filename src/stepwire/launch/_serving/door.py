"""The socket pair between a host and one of its clients, and what passes through it.

A client makes the pair, and posts one end to the host through a socket that all clients inherit.
The host then sends it descriptors: files that hold a `Brief`, and after those its links.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from stepwire._wire.hosts import Order

KNOCK = struct.Struct("qq")  # with a new door: the client's place and turn
NOTE = struct.Struct("qq")  # from a client: one of the kinds below, and a number
MADE, AWAITS, STALE = range(3)
_NUMBER = struct.Struct("q")


class Assignment(msgspec.Struct):
    """A client's part in a run."""

    order: Order
    token: str
    keepalive: float
    patience: float


class Brief(msgspec.Struct):
    """What a client is to do. A warm one gets a second brief, which has its assignment."""

    env: str
    env_kwargs: dict[str, bytes]
    hides_slots: bool
    max_message_bytes: int
    tls_cert: str | None
    tls_key: str | None
    assignment: Assignment | None


def send(door: socket.socket, descriptor: int, number: int = 0) -> None:
    socket.send_fds(door, [_NUMBER.pack(number)], [descriptor], socket.MSG_NOSIGNAL)


def receive(door: socket.socket) -> tuple[int, int]:
    """The descriptor and the number that were sent. Raises EOFError once the host has gone."""
    data, descriptors, *_ = socket.recv_fds(door, _NUMBER.size, 1)
    if not descriptors:
        raise EOFError
    os.set_inheritable(descriptors[0], False)  # or a simulator could keep a link open
    return descriptors[0], _NUMBER.unpack(data)[0]


@contextmanager
def file_of(brief: Brief) -> Iterator[int]:
    """It may be too large for a message, and the host cannot wait for a client to read."""
    with open(os.memfd_create("stepwire-brief"), "wb") as file:
        file.write(msgspec.msgpack.encode(brief))
        file.seek(0)
        yield file.fileno()


def read_brief(door: socket.socket) -> Brief:
    with open(receive(door)[0], "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=Brief)
