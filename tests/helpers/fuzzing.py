"""What the fuzzers call, and the inputs that they start from. tests/heavy/fuzz.py drives them.

An input's first byte picks a case, and the rest is one message from a peer. A case may refuse
the message as the server would. Any other exception is a bug.
"""

import contextlib
import copy
import struct
import sys
from functools import partial
from types import SimpleNamespace

import msgpack
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from websockets.frames import Frame, Opcode

from stepwire._client.serving import worker
from stepwire._client.serving.agent_envs import AgentEnvs
from stepwire._client.serving.envs import EnvList
from stepwire._client.serving.sheets import TableSheet
from stepwire._client.session import introduction
from stepwire._errors import ProtocolError
from stepwire._links.base import Link
from stepwire._links.readiness import READ
from stepwire._links.websocket import _ServerSide
from stepwire._options import parse_options
from stepwire._wire import digests, frames
from stepwire._wire import messages as m
from stepwire._wire.actions import pack_actions
from stepwire._wire.table import ANSWERED
from stepwire._wire.values import Codec
from stepwire.server._clients import Clients
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._dialects.native import NativeDialect
from stepwire.server._dialects.native_frames import FramesDialect
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.handshake import PendingConnections
from stepwire.server._notices import Notices
from stepwire.server._recovery.policy import Raise
from stepwire.server._state import Core, Presence, Seat
from stepwire.server._status import StatusTracker
from stepwire.server._stepping.assembly import assemble
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.table import Bells, Form, Table
from tests.helpers import plugrl_client
from tests.helpers.agents import SCOUT_ENDS_AT, Shuffled, unlike
from tests.helpers.envs import Informer, Sampler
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
TABLE = b"ROWS"  # before a copy of a table's memory
HELLO = m.pack_message(m.Hello([1], bytes(16)))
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


def _pending(size=2, **given):
    options = parse_options(num_envs=size, max_message_bytes=1 << 20, **given)
    core = Core(size, Raise(), 0)
    clients = Clients(core, 0, None)
    status = partial(StatusTracker(core, Episodes(size)).figures, clients.connections, [])
    return (
        PendingConnections(options, Admission(options, core, clients, Notices()), status),
        core,
        clients,
    )


def _joining(message, before=(HELLO,), size=2):
    pending, _, clients = _pending(size)
    link = _Sink()
    link.receiver = pending.accept("ws", link)
    for data in (*before, message):
        link.receiver.on_message([data])
    clients.check_timers(1e12)
    for connection in clients.connections.values():
        connection.has_ended()
    m.pack_message(m.Status(pending.status()))


def _websocket(before, data):
    def ignore(*arguments):
        pass

    pending, *_ = _pending(action_space=BOX, insecure=True)  # its socket has no owner
    pieces = [piece for piece in (before, data[:7], data[7:]) if piece]

    def recv_into(view):
        if not pieces:
            raise BlockingIOError
        piece = pieces.pop(0)
        size = min(len(view), len(piece))
        view[:size] = piece[:size]
        pieces[:0] = [piece[size:]] if piece[size:] else []
        return size

    sock = SimpleNamespace(recv=lambda _: pieces.pop(0), recv_into=recv_into, send=len)
    sock.getpeername = lambda: ("127.0.0.1", 1)
    sock.setsockopt = sock.setblocking = sock.fileno = sock.close = ignore
    poller = SimpleNamespace(add=ignore, remove=ignore, lingering={})
    link = _ServerSide(sock, poller, pending.options["link_settings"])
    link._shut = ignore
    link.receiver = pending.accept("ws", link)
    while pieces and link.state == "open":
        link._ready(READ)


def _replying(dialect, request, message):
    """`dialect` has heard the replies before this one."""
    try:
        reply = copy.copy(dialect).decode([message], request)
    except ProtocolError:
        return
    _use(dialect, request, reply)


def _landing(dialect, request, message):
    """Its last bytes have been put in the batch, where they may not belong."""
    size = dialect.size * dialect.layout.nbytes
    with contextlib.suppress(ProtocolError):
        copy.copy(dialect).decode_landed([message[:-size], message[-size:]], request)


def _in_a_table(table, request, message):
    """The client has written this over the whole table."""
    data = message[len(TABLE) :][: len(table._memory)]
    table._memory[: len(data)] = data
    try:
        reply = table.take(table.whole)
    except ProtocolError:
        return
    _use(table.seats[0].client.dialect, request, reply)


def _table_cases(make_envs, features):
    """For steps and for chunks, once the client has announced its schemas on its link."""
    for length in (0, 2):
        envs = EnvList(make_envs())
        envs.prepare(["columns", *features], 64)
        layouts = envs.observations, envs.actions
        dialect = FramesDialect(2, *layouts, codec=Codec(), digested=envs.digested)
        actions = np.zeros((2, length, 2) if length else (2, 2), np.float32)
        packed = pack_actions(envs.actions, [actions], slice(2), False, Codec())
        keys = ("n",) * bool(length)
        request = m.Chunk(packed, 2, b"\3\3", None, keys) if length else m.Step(packed, True)
        for each in (m.Reset([0, 1]), *[request] * 8):
            dialect.decode([worker.run(envs, each, None, 1 << 20)[0]], each)
        seat = Seat(SimpleNamespace(is_stale=False, dialect=dialect), 2, None)
        table, sent = (
            Table(Form((actions.dtype,), "same_step", length, keys), [seat], 2, layouts),
            [],
        )
        link = SimpleNamespace(send=id, send_with_files=lambda data, _: not sent.append(data))  # noqa: B023
        table.invite({seat: link}, Bells(-1, -1), False)
        laid = m.unpack_message(m.FROM_SERVER, sent)
        sheet = TableSheet(table._memory, laid, envs.observations, 2, envs.digested)
        table.ask(table.whole, [actions], request)
        assert worker.run(envs, request, None, 1 << 20, sheet) == (b"", ())
        table._memory[laid.at["turn"]] = ANSWERED
        assert table.take(table.whole).finals
        yield partial(_in_a_table, table, request), TABLE + table._memory[:]


def _use(dialect, request, reply):
    layout = dialect.layout
    if type(reply) is ClientBatch and reply.seq == request.seq:
        size = dialect.size
        shape = size, m.length_of(request)
        seat = Seat(SimpleNamespace(is_stale=False), size, None)
        batch, _ = assemble(layout, {seat: reply}, shape)
        batch.vector_infos()
        assert all(isinstance(info, dict) for info in batch.infos.values())
        if reply.digests:
            ends = {slot: digests.digest(layout, end[0]) for slot, end in batch.finals.items()}
            outcomes = batch.rewards, batch.terminated, batch.truncated
            digests.records(layout, [0, 0], batch.observations, ends, outcomes)


def _from_server(request_frames, message):
    with contextlib.suppress(ProtocolError):
        if message[:4] == frames.MARK:
            request_frames.read(message)
        else:
            m.unpack_message(m.FROM_SERVER, [message])


def _frames(*frames):
    return b"".join(Frame(*frame).serialize(mask=True) for frame in frames)


def _conversation(envs, features):
    """A case for each request to these envs, and for each of their replies."""
    envs.prepare(features, 64)
    layouts, checks = (
        (envs.observations, envs.actions),
        {"codec": Codec(), "digested": envs.digested},
    )
    if "columns" in features:
        dialect = FramesDialect(2, *layouts, **checks)
    else:
        dialect = NativeDialect(2, envs.observations, **checks)
    one, two = np.zeros((2, 2), np.float32), np.zeros((2, 2, 2), np.float32)
    actions = [pack_actions(envs.actions, [a], slice(2), False, Codec()) for a in (one, two)]
    requests = [m.Reset([0, 1]), m.Step(actions[0], True), m.Chunk(actions[1], 2, b"\3\3", [1, 2])]
    requests += [m.Step(actions[0], True)] if "columns" in features else []
    if envs.observations.space == BOX and "columns" not in features:
        requests += [m.Call("get", name, [0]) for name in ("values", "missing")]
    for request in requests:
        header, buffers = worker.run(envs, request, None, 1 << 20)
        reply = header + b"".join(buffers)
        yield partial(_replying, copy.copy(dialect), request), reply
        if "columns" in features and envs.observations.space.shape == (LARGE,):
            yield partial(_landing, copy.copy(dialect), request), reply
        assert dialect.decode([reply], request).seq == request.seq
    for request in requests[1:3]:
        yield partial(_from_server, frames.RequestFrames(2, *layouts)), dialect.encode(request)


def _agent_cases():
    """Joins with `agents`, and replies with `agent_ends` and `others`, the last one a failure."""
    for make in (Shuffled, unlike):
        yield partial(_joining, size=3), m.pack_message(introduction(AgentEnvs([make()]), 0))
    for features in (["agents"], ["agents", "columns"]):
        envs = AgentEnvs([Shuffled(), Shuffled(raises_at=2)])
        envs.prepare(features, 64)
        checks = {"codec": Codec(), "features": frozenset(features), "slots_per_env": 3}
        if "columns" in features:
            dialect = FramesDialect(6, envs.observations, envs.actions, **checks)
        else:
            dialect = NativeDialect(6, envs.observations, **checks)
        actions = pack_actions(envs.actions, [np.zeros(6, int)], slice(6), False, Codec())
        seeds = [SCOUT_ENDS_AT[2]] * 3 + [SCOUT_ENDS_AT[1]] * 3
        replies = []
        for request in (m.Reset(seeds), m.Step(actions, False), m.Step(actions, False)):
            header, buffers = worker.run(envs, request, None, 1 << 20)
            message = header + b"".join(buffers)
            yield partial(_replying, copy.copy(dialect), request), message
            replies.append(dialect.decode([message], request))
        assert replies[1].others and replies[1].agent_ends and replies[2].agent_ends


def native_cases():
    cases = [(partial(_joining, before=()), HELLO), (_joining, m.pack_message(m.Watch()))]
    image = spaces.Box(0, 0, (8192,), np.uint8)
    for space, features in ((BOX, []), (NESTED, ["digest", "replay"]), (image, ["lz4"])):
        envs = EnvList([Sampler(space, BOX, ends) for ends in (0, 1)])
        for env in envs.envs:
            env.values = VALUES
        cases += [*_conversation(envs, features), *_conversation(envs, [*features, "columns"])]
        join = m.pack_message(introduction(envs, 0))
        cases.append((_joining, join))
    for size in (3, LARGE):  # replies with no info or flag
        cases += _conversation(
            EnvList([Walk(index, size, ends=0) for index in (0, 1)]), ["columns"]
        )
    for seed in range(3):
        envs = EnvList([Informer(seed + index, ends=0.5, action_space=BOX) for index in (0, 1)])
        cases += _conversation(envs, ["columns"])
    cases += _agent_cases()
    if sys.platform == "linux":
        two = spaces.Dict(a=BOX, b=spaces.Discrete(3))
        cases += _table_cases(lambda: [Sampler(BOX, BOX, ends) for ends in (0, 1)], [])
        cases += _table_cases(lambda: [Sampler(two, BOX, ends) for ends in (1, 1)], ["digest"])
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
    pending, core, clients = _pending(action_space=BOX, **options)
    link = _Sink()
    link.receiver = pending.accept("ws", link)
    link.receiver.on_upgrade(False, "")
    link.receiver.on_message([first])
    if core.filled < 2:
        return
    pending.admission.settle()
    if core.filled < 2:
        return
    (seat,), run_spaces = core.seats, pending.admission.run_spaces
    actions = pack_actions(run_spaces.actions, [np.zeros((2, 2))], slice(2), False, Codec())
    core.start(None)
    clients.ask({seat: m.Step(actions, autoreset)}, 1)
    for data in later:
        if seat.presence is Presence.HERE:
            link.receiver.on_message([data])
    if seat.reply:
        assemble(run_spaces.observations, {seat: seat.reply}, (2,))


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
_ODD += [msgpack.ExtType(1, b""), msgpack.Timestamp(0), "array", "dict", "tuple", "nil"]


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
    if data[1:5] == TABLE:  # each of its columns begins a line of 64 bytes
        at = 5 + 64 * random.randrange((len(data) - 5) // 64 or 1) + random.randrange(2)
        return data[:at] + bytes([random.choice([0, 1, 2, 3, 4, 255])]) + data[at + 1 :]
    if data[1:5] == frames.MARK:
        return _mutate_frame(data, random)
    framed = data[4:5] == b"\0"
    end = 5 + struct.unpack_from("<I", data, 1)[0] if framed else len(data)
    header = _mutate_msgpack(data[5 if framed else 1 : end], random)
    size = struct.pack("<I", len(header or b"")) if framed else b""
    return header and data[:1] + size + header + data[end:]


def _mutate_frame(data, random):
    """Change one value of its extras, or else one byte of its sizes, flags and shapes' numbers."""
    size = int.from_bytes(data[5:9], "little")
    for start in range(33, min(len(data), 200)) if size and random.random() < 0.6 else ():
        is_map = data[start] >> 4 == 8
        if is_map and (extras := _mutate_msgpack(data[start : start + size], random)):
            head = data[:5] + struct.pack("<I", len(extras)) + data[9:start]
            return head + extras + data[start + size :]
    at = random.randrange(5, max(6, min(len(data), 80)))
    return data[:at] + bytes([random.choice([0, 1, 2, 3, 255])]) + data[at + 1 :]


def _mutate_msgpack(packed, random):
    try:
        tree = msgpack.unpackb(packed, strict_map_key=False)
        places = list(_places(tree))
        (holder, key), (other, other_key) = random.choice(places), random.choice(places)
        choice = random.randrange(5)
        if choice == 0:
            del holder[key]
        else:
            moved, odd = copy.deepcopy(other[other_key]), random.choice(_ODD)
            holder[key] = (moved, [holder[key]], odd, odd)[choice - 1]
        return msgpack.packb(tree)
    except (ValueError, TypeError, IndexError, RecursionError):
        return None
