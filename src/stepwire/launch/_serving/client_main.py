"""The main program of a host's template, and the life of each client that is forked from it."""

import contextlib
import errno
import gc
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stepwire._client.join_policy import JoinPolicy
from stepwire._client.making import Origin, find_factory
from stepwire._client.run import serve
from stepwire._client.serving.envs import Envs
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._errors import BridgeError
from stepwire._launcher import Share
from stepwire._links import tls, websocket
from stepwire._links.address import DEFAULT
from stepwire._links.base import Link
from stepwire._links.poller import TICK
from stepwire._processes import template
from stepwire._processes.board import Report
from stepwire._wire import messages as m
from stepwire._wire.arrays import decode
from stepwire._wire.values import Codec
from stepwire.launch._local_clients import client_main
from stepwire.launch._local_clients.edits import ImportRecord
from stepwire.launch._serving import door

_SLOT_VARIABLES = frozenset(["STEPWIRE_SLOT", *Share(0, 0, 0).environ])
_WAIT_FOR_A_LINK = 2.0


def main(host: int) -> int:
    """Its arguments are the socket on which clients post their doors, and the pipe of orders."""
    knocks, orders = map(int, sys.argv[1:])
    report = template.serve(host, orders, client_main.take_standard_input(), lambda board: None)
    gc.enable()
    np.random.seed()  # or all forks would draw the same numbers
    client_main.work(partial(_live, knocks, report), report)
    return 0


class _Stale(Exception):
    """The env's files have changed since this client made it."""


def _live(knocks: int, report: Report) -> None:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, socket.socket(fileno=knocks) as host:
        socket.send_fds(host, [door.KNOCK.pack(report.place, report.turn)], [theirs.fileno()])
    imports = ImportRecord(report.spare, partial(client_main.stop_for_edit, report))
    imports.install(forked=True)
    with contextlib.suppress(_Stale):
        _serve(ours, imports)


def _serve(host: socket.socket, imports: ImportRecord) -> None:
    brief = door.read_brief(host)
    order = brief.assignment and brief.assignment.order
    kwargs = unpack_kwargs(brief.env_kwargs)
    connection = _HandedConnection(host, brief)

    def make(**given: Any) -> Any:
        with _slots_hidden() if brief.hides_slots else contextlib.nullcontext():
            return find_factory(brief.env)(**given)

    def policy_for(envs: Envs) -> JoinPolicy:
        assignment = brief.assignment
        if not assignment:
            host.send(door.NOTE.pack(door.MADE, envs.size))
            assignment = door.read_brief(host).assignment
            assert assignment
            if imports.is_stale():
                host.send(door.NOTE.pack(door.STALE, 0))
                raise _Stale
            _tell_share(assignment)
        connection.begin(assignment)
        return JoinPolicy(assignment.order.first_slot, False, None, assignment.patience)

    if brief.assignment:
        _tell_share(brief.assignment)
    first_slot, num_envs = (order.first_slot, order.num_envs) if order else (None, None)
    with contextlib.closing(connection):
        serve(Origin(make, kwargs, first_slot), num_envs, connection, policy_for)


def unpack_kwargs(packed: dict[str, bytes]) -> dict[str, Any]:
    return {name: Codec().unpack(decode(m.ANYTHING, data)) for name, data in packed.items()}


def _tell_share(assignment: door.Assignment) -> None:
    order = assignment.order
    os.environ.update(Share(order.index, order.first_slot, order.num_envs).environ)


class _WithoutSlots(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        if name in _SLOT_VARIABLES:
            raise BridgeError(
                f"The env's factory reads {name}, but a host with --warm makes envs before their "
                "slots are known. Leave out --warm, or have the trainer use set_attr."
            )
        return super().__getitem__(name)


@contextlib.contextmanager
def _slots_hidden() -> Iterator[None]:
    """An env must come out the same whether it was made ahead of time or not."""
    hidden = {name: os.environ.pop(name) for name in _SLOT_VARIABLES if name in os.environ}
    kind, os.environ.__class__ = type(os.environ), _WithoutSlots
    try:
        yield
    finally:
        os.environ.__class__ = kind
        os.environ.update(hidden)


class _HandedConnection(TrainerConnection):
    """The trainer dials, and the host hands over the socket. It owns the newest of those."""

    def __init__(self, host: socket.socket, brief: door.Brief) -> None:
        super().__init__(DEFAULT, None)
        self._host = host
        self._handed: socket.socket | None = None
        self._number = 0  # of the newest link
        self.settings = replace(
            self.settings,
            max_message_bytes=brief.max_message_bytes,
            tls_cert=brief.tls_cert,
            tls_key=brief.tls_key,
        )
        self._context = tls.server_context(self.settings) if brief.tls_cert else None

    def begin(self, assignment: door.Assignment) -> None:
        self.token = assignment.token
        self.settings = replace(self.settings, keepalive=assignment.keepalive)
        self.poller.add(self._host.fileno(), self._take)

    def _take(self, events: int) -> None:
        try:
            descriptor, self._number = door.receive(self._host)
        except (EOFError, OSError):  # the host has died, so the supervisor will end this process
            self.poller.remove(self._host.fileno())
            return
        if self._handed:
            self._handed.close()
        self._handed = socket.socket(fileno=descriptor)
        if self.link:  # the trainer has found it dead
            self.hang_up()
            self.why_down = "the trainer has dialled again"

    def _dial(self) -> Link:
        self.poller.poll(0)
        if not self._handed:
            self._host.send(door.NOTE.pack(door.AWAITS, self._number + 1), socket.MSG_NOSIGNAL)
        until = time.monotonic() + _WAIT_FOR_A_LINK
        while not self._handed:
            if time.monotonic() > until:
                raise OSError(errno.ETIMEDOUT, "the trainer has not dialled")
            self.poller.poll(TICK * 5)
        sock, self._handed = self._handed, None
        peer, port = sock.getpeername()[:2]
        scheme = "wss" if self._context else "ws"
        self.address = replace(self.address, scheme=scheme, host=peer, port=port)  # for errors
        link = websocket.answer(sock, self.poller, self.settings, self._context)
        link.keep_pinging(self.settings.keepalive)
        link.receiver = self
        return link

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        return native
