"""What the fuzzers call, and the inputs that they start from. tests/heavy/fuzz.py drives them.

An input's first byte picks a case, and the rest is one message from a peer. A case may refuse
the message as the server would. Any other exception is a bug.
"""

import contextlib
import copy
import struct
from functools import partial
from types import SimpleNamespace

import msgpack
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from websockets.frames import Frame, Opcode

from stepwire._client import worker
from stepwire._client.envs import EnvList
from stepwire._client.session import introduction
from stepwire._errors import ProtocolError
from stepwire._links.base import Link
from stepwire._links.readiness import READ
from stepwire._links.websocket import _ServerSide
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.columns import pack_actions
from stepwire._wire.native import NativeDialect, length_of
from stepwire._wire.uneventful import is_uneventful
from stepwire.server._batch import assemble
from stepwire.server._clients import Clients
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._options import Options
from stepwire.server._status import StatusTracker
from stepwire.server._stepping.episodes import Episodes
from tests.helpers import plugrl_client
from tests.helpers.envs import Sampler
from tests.helpers.faults import LARGE, Walk

BOX = spaces.Box(-1, 1, (2,), np.float32)
NESTED = spaces.Dict(
    box=spaces.Box(np.arange(2), np.arange(2) + 9, dtype=np.int64),
    pair=spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    text=spaces.Text(3, charset="ab"),
    many=spaces.Sequence(BOX, stack=True),
    graph=spaces.Graph(BOX, spaces.Discrete(2)),
)
VALUES = {
    "plain": [None, True, 1.5, "a", b"b", 1 << 70, "\ud800", bytearray(2), 1j, {1: 2}, {3}, (4,)],
    "numpy": [np.arange(2), np.float32(1), np.array(["ab"]), np.array([None, 1], object)],
    "rare": [np.random.default_rng(0), np.random.Generator(np.random.Philox(0)), BOX],
    "spec": EnvSpec("A-v0"),
}
HELLO = m.frame(m.Hello([1], bytes(16)))
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
)


class _Sink(Link):
    peer = "a peer"

    def send(self, message, buffers=()):
        pass

    def close(self, reason=""):
        pass


def _pending(**options):
    clients = Clients(Options(2, max_message_bytes=1 << 20, **options))
    status = partial(StatusTracker(Episodes(2)).figures, clients, [])
    return PendingConnections(clients.options, Admission(clients), status), clients


def _joining(message, before=(HELLO,)):
    pending, clients = _pending()
    link = _Sink()
    link.receiver = pending.accept("ws", link)
    for data in (*before, message):
        link.receiver.on_message([data])
    clients.check_timers(1e12)
    for client in clients.seated:
        client.has_ended()
    m.frame(m.Status(pending.status()))


def _websocket(before, data):
    def ignore(*arguments):
        pass

    pending, _ = _pending(action_space=BOX)
    pieces = [piece for piece in (before, data[:7], data[7:]) if piece]

    def recv_into(view):
        piece = pieces.pop(0)
        size = min(len(view), len(piece))
        view[:size] = piece[:size]
        pieces[:0] = [piece[size:]] if piece[size:] else []
        return size

    sock = SimpleNamespace(recv=lambda _: pieces.pop(0), recv_into=recv_into, send=len)
    sock.getpeername = lambda: ("127.0.0.1", 1)
    sock.setsockopt = sock.setblocking = sock.fileno = sock.close = ignore
    poller = SimpleNamespace(add=ignore, remove=ignore, lingering={})
    link = _ServerSide(sock, poller, pending.options.link_settings)
    link._shut = ignore
    link.receiver = pending.accept("ws", link)
    while pieces and link.state == "open":
        link._ready(READ)


def _decoded(layout, request, digested, message, calm):
    dialect = NativeDialect(2, layout, 64, digested)
    dialect._calm = calm
    try:
        reply = dialect.decode([message], request)
    except ProtocolError:
        return None
    return reply if getattr(reply, "seq", None) == request.seq else None


def _replying(layout, request, digested, message):
    reply = _decoded(layout, request, digested, message, calm=False)
    if layout.fixed and not digested:
        quick = _decoded(layout, request, digested, message, calm=True)
        if is_uneventful(quick):  # the short cut takes only what the full checks take, unchanged
            fields = {name: getattr(quick, name) for name in m.Result.__struct_fields__}
            assert m.to_msgpack(m.Result(**fields)) == m.to_msgpack(reply)
    if type(reply) is m.Result:
        batch = assemble(layout, [SimpleNamespace(start=0)], [reply], (2, length_of(request)), None)
        if digested:
            ends = {slot: digests.digest(layout, end[0]) for slot, end in batch.finals.items()}
            outcomes = batch.rewards, batch.terminated, batch.truncated
            digests.records(layout, [0, 0], batch.observations, ends, outcomes)


def _from_server(message):
    with contextlib.suppress(ProtocolError):
        m.unframe(m.FROM_SERVER, [message])


def _frames(*frames):
    return b"".join(Frame(*frame).serialize(mask=True) for frame in frames)


def native_cases():
    cases = [(partial(_joining, before=()), HELLO), (_joining, m.frame(m.Watch()))]
    image = spaces.Box(0, 0, (8192,), np.uint8)
    for space, features in ((BOX, []), (NESTED, ["digest", "replay"]), (image, ["lz4"])):
        envs = EnvList([Sampler(space, BOX, ends) for ends in (0, 1)])
        envs.prepare(features, 64)
        for env in envs.envs:
            env.values = VALUES
        one, two = np.zeros((2, 2), np.float32), np.zeros((2, 2, 2), np.float32)
        actions = [pack_actions(envs.actions, [a], slice(2), False, 64) for a in (one, two)]
        requests = [m.Reset([0, 1]), m.Step(actions[0], True), m.Chunk(actions[1], 2, b"\3\3")]
        if space is BOX:
            requests += [m.Call("get", name, [0]) for name in ("values", "missing")]
        for request in requests:
            header, buffers = worker.run(envs, request, None, 1 << 20)
            case = partial(_replying, envs.observations, request, envs.digested)
            cases.append((case, header + b"".join(buffers)))
        join = m.frame(introduction(envs, 0))
        cases += [(_joining, join), (_from_server, m.frame(requests[1]))]
    for size in (3, LARGE):  # results with no info or flag
        envs = EnvList([Walk(index, size, ends=0) for index in (0, 1)])
        step = m.Step(actions[0], True)
        header, buffers = [worker.run(envs, each, None, 1 << 20) for each in (m.Reset(), step)][1]
        case = partial(_replying, envs.observations, step, False)
        cases.append((case, header + b"".join(buffers)))
    upgrade = UPGRADE + b"Sec-WebSocket-Protocol: stepwire.v1\r\n\r\n"
    frames = _frames(
        (Opcode.BINARY, HELLO),
        (Opcode.BINARY, join[:9], False),
        (Opcode.PING, b"a"),
        (Opcode.CONT, join[9:]),
        (Opcode.CLOSE, b"\3\xe8"),
    )
    return [*cases, (partial(_websocket, b""), upgrade), (partial(_websocket, upgrade), frames)]


def _conversing(options, messages, at, autoreset, message):
    """An infer, a feedback and an infer, of which one is `message`."""
    first, *later = [*messages[:at], message, *messages[at + 1 :]]
    pending, clients = _pending(action_space=BOX, **options)
    link = _Sink()
    link.receiver = pending.accept("ws", link)
    link.receiver.on_upgrade(False, "")
    link.receiver.on_message([first])
    if clients.core.filled < 2:
        return
    pending.admission.settle()
    if clients.core.filled < 2:
        return
    (seat,), run_spaces = clients.core.seats, pending.admission.run_spaces
    actions = pack_actions(run_spaces.actions, [np.zeros((2, 2))], slice(2), False, 64)
    clients.ask_all([seat], [m.Step(actions, autoreset)])
    for data in later:
        if seat.presence == "here":
            link.receiver.on_message([data])
    if seat.reply:
        assemble(run_spaces.observations, [seat], [seat.reply], (2,), None)


class _Camera(plugrl_client.Probe):
    def observe(self):
        return {**super().observe(), "images": {"eye": self.ramp((2, 2, 3), 0)}}


def plugrl_cases():
    cases = []
    declared = spaces.Dict(t=spaces.Discrete(9), eye=spaces.Box(0, 255, (2, 2, 3), np.uint8))
    for reuse, options in (
        (False, {"state_keys": ["t", "a"]}),
        (True, {"state_keys": ["a", "text"], "image_key": "eye"}),
        (True, {"observation_space": declared}),
    ):
        batch = plugrl_client.Batch([_Camera(0), _Camera(1)], 0, "go")
        first = batch.infer()
        feedback, ended = batch.step(np.zeros((3, 2, 2)))
        feedback["data"]["info"]["more"] = [np.float32(1), np.str_("a")]
        sent = first, feedback, batch.infer(~ended if reuse else None)
        messages = [plugrl_client.pack(message) for message in sent]
        cases += [
            (partial(_conversing, options, messages, at, not reuse), messages[at])
            for at in range(3)
        ]
    frames = _frames((Opcode.BINARY, messages[0]), (Opcode.TEXT, b"a"))
    return [*cases, (partial(_websocket, UPGRADE + b"\r\n"), frames)]


CASES = {"native": native_cases, "plugrl": plugrl_cases}
_ODD = [None, True, 0, -1, 1, 2, 3, 65, 1 << 31, (1 << 64) - 1, 0.5, float("nan"), "", b"", [], {}]
_ODD += ["<U1", "|b1", ">f8", "<f2", "<c8", "|O", "|S1", "<M8", [0], [2, 0], [0, (1 << 31) - 1]]
_ODD += [msgpack.ExtType(1, b""), msgpack.Timestamp(0)]


def corpus(cases):
    return [bytes([index]) + message for index, (_, message) in enumerate(cases)]


def run(cases, data):
    if data:
        cases[data[0] % len(cases)][0](data[1:])


def _places(value):
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def mutate(data, random):
    """Change one value in the message, which bytewise mutation rarely does without breaking it.

    Returns None if the message is not msgpack.
    """
    framed = data[4:5] == b"\0"
    end = 5 + struct.unpack_from("<I", data, 1)[0] if framed else len(data)
    try:
        tree = msgpack.unpackb(data[5 if framed else 1 : end], strict_map_key=False)
        places = list(_places(tree))
        (holder, key), (other, other_key) = random.choice(places), random.choice(places)
        choice = random.randrange(5)
        if choice == 0:
            del holder[key]
        else:
            moved, odd = copy.deepcopy(other[other_key]), random.choice(_ODD)
            holder[key] = (moved, [holder[key]], odd, odd)[choice - 1]
        header = msgpack.packb(tree)
    except (ValueError, TypeError, IndexError, RecursionError):
        return None
    return data[:1] + (struct.pack("<I", len(header)) if framed else b"") + header + data[end:]
