"""The cases of `fuzzing` for what a host parses. All is real but its sockets and processes."""

import contextlib
import time
from functools import partial
from types import SimpleNamespace

import numpy as np

from stepwire._errors import ProtocolError
from stepwire._links.address import Address
from stepwire._links.base import LinkSettings
from stepwire._wire import hosts
from stepwire._wire import messages as m
from stepwire.launch._hosts import pack_kwargs
from stepwire.launch._serving.client_main import unpack_kwargs
from stepwire.launch._serving.pool import Pool
from stepwire.launch._serving.runs import Runs
from stepwire.launch._serving.settings import HostSettings
from stepwire.launch._serving.visitors import Visit, Visitors, is_whole
from tests.helpers import fuzzing

MAX_ENVS = 8
SETTINGS = HostSettings(
    "Env-v0",
    Address.parse("ws://127.0.0.1:0"),
    LinkSettings(m.SUBPROTOCOL),
    None,
    MAX_ENVS,
    allowed_kwargs=["a"],
)


class _Process:
    keys = fate = pid = None
    awaits, is_stale, is_gone = 1, False, False

    def __init__(self, brief, replacing=None):
        self.brief = brief
        m.to_msgpack(brief)
        with contextlib.suppress(ProtocolError):  # with which a client would end
            unpack_kwargs(brief.env_kwargs)


class _Link(fuzzing._Sink):
    is_open = True

    def close(self, reason=""):
        self.is_open = False


def _visiting(before, after, message):
    processes = SimpleNamespace(start=_Process, has_a_place=True, look=id)
    processes.dismiss = lambda process, force: setattr(process, "is_gone", True)
    runs, link = Runs(SETTINGS, Pool(SETTINGS, processes)), _Link()
    visitors = Visitors(SETTINGS, None, runs)
    link.receiver = Visit(visitors, link)
    visitors.waiting[link.receiver] = 0
    for data in (*before, message, *after):
        if link.is_open:
            link.receiver.on_message([data])
        runs.look(time.monotonic())
        assert 0 <= runs.figures()["room"] <= MAX_ENVS
    m.pack_message(m.Status(runs.figures()))
    if link.is_open:
        link.receiver.on_closed("")
    for _ in range(2):
        runs.look(1e12)
    assert (runs.figures()["room"], runs.figures()["runs"]) == (MAX_ENVS, [])
    assert not visitors.waiting


def _opening(keys, data):
    if data and is_whole(data) and (ticket := hosts.Ticket.find(data)):
        assert ticket.is_from(keys) == (ticket.text == keys.ticket(ticket.link))


def cases():
    keys = hosts.Keys(None, bytes(16), 0)
    ticket = keys.ticket(1).encode()
    kwargs = pack_kwargs({"a": (1, np.arange(2), {"b": None})})
    lease = m.pack_message(hosts.Lease(4.0, 120.0, kwargs, bytes(16), b"", "rig", "boot 1", 7))
    want, again = (
        m.pack_message(hosts.Want([hosts.Order(0, 0, 0, 3), hosts.Order(number, 1, 3, 2)]))
        for number in (1, 2)
    )
    talk = [fuzzing.HELLO, lease, want, again, m.pack_message(hosts.Release())]
    return [
        *((partial(_visiting, talk[:at], talk[at + 1 :]), talk[at]) for at in range(len(talk))),
        (partial(_visiting, talk[:1], ()), m.pack_message(m.Watch())),
        (partial(_opening, keys), fuzzing.UPGRADE + b"Sec-WebSocket-Protocol: %s\r\n\r\n" % ticket),
        (partial(_opening, keys), b"\x16\x03\x01\0%c%s" % (len(ticket), ticket)),
    ]
