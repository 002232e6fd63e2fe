"""Input past each limit is refused at once, by a server that has little memory to spare."""

import contextlib
import os
import struct
import subprocess
import sys
import threading

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from gymnasium.spaces import MultiBinary
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from stepwire import BridgeServer, ClientLost
from tests.helpers import plugrl_client
from tests.helpers.envs import Counter
from tests.helpers.proxy import dial
from tests.helpers.raw import BOX, RawClient, frame
from tests.helpers.support import ROOT, address, until
from tests.helpers.threads import Threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and shm://")

MIB = 1 << 20
HELLO = frame({"type": "hello", "versions": [1], "nonce": bytes(16)})
# The default limits, and 128 MiB more address space than it starts with.
SERVER = """
import resource, sys, psutil
from stepwire import BridgeServer
from tests.helpers.support import LINKS, address

server = BridgeServer(2, listen=list(map(address, LINKS)))
cap = psutil.Process().memory_info().vms + (128 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print(*server.addresses, flush=True)
sys.stdin.read()
server.status(), server._run.core.check_health()
"""


@pytest.fixture(scope="module")
def process():
    # Each malloc arena would reserve 64 MiB of the cap.
    variables = {**os.environ, "MALLOC_ARENA_MAX": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=ROOT, env=variables, **pipes
    ) as child:
        yield psutil.Process(child.pid), child.stdout.readline().split()
    assert child.returncode == 0


@pytest.fixture
def capped(process):
    """Its addresses by link. The test may cost it a second of CPU, and must leave it serving."""
    server, addresses = process
    by_link = {each.partition(":")[0]: each for each in addresses}
    before = sum(server.cpu_times()[:2])
    yield by_link
    assert sum(server.cpu_times()[:2]) - before < 1
    with contextlib.closing(RawClient(by_link["ws"])) as client:
        assert client.answer["type"] == "welcome"


def nested(depth, core, wrap):
    for _ in range(depth):
        core = wrap(core)
    return core


def tuple_of(*parts):
    return {"type": "tuple", "spaces": list(parts)}


@pytest.mark.parametrize(
    ("join", "limit"),
    [
        ({"num_envs": 65537}, "max_envs_per_client"),
        ({"num_envs": 1 << 62}, "max_envs_per_client"),
        ({"observation_space": {**BOX, "shape": [1 << 30, 1 << 30]}}, "max_message_bytes"),
        ({"observation_space": {**BOX, "shape": [40 * MIB]}, "num_envs": 2}, "max_message_bytes"),
        ({"action_space": {"type": "multi_binary", "n": 1 << 30}}, "max_message_bytes"),
        ({"observation_space": nested(65, BOX, tuple_of)}, "max_depth"),
        ({"observation_space": tuple_of(*[{"type": "discrete", "n": 1}] * 4096)}, "4096 parts"),
        ({"metadata": nested(65, 0, lambda inner: {"a": inner})}, "max_depth"),
    ],
)
def test_a_join_past_a_limit(capped, closing, join, limit):
    answer = closing(RawClient(capped["ws"], **join)).answer
    assert answer["code"] == "refused"
    assert limit in answer["reason"]


def large(mib, **changes):
    return {"type": "box", "dtype": "|u1", "shape": [mib * MIB], "low": 0, "high": 1, **changes}


def as_values(spaces):
    return [{"$": "space", "space": space} for space in spaces]


def stacked(space):
    return {"type": "sequence", "space": space, "stack": True}


def with_agents(spaces, ids=None):
    opaque = {"type": "opaque", "name": "Agents"}
    return {
        "num_envs": len(spaces),
        "features": ["same_step", "agents"],
        "agents": {"ids": ids or list(range(len(spaces))), "spaces": spaces},
        "observation_space": opaque,
        "action_space": opaque,
    }


MANY_NUMBERS = {"type": "multi_discrete", "shape": [12 * MIB], "n": 2}
MANY_COPIES = [nested(10, {"type": "discrete", "n": n}, stacked) for n in range(1, 200)]
LONG_NAMES = {"type": "dict", "spaces": [["a" * 400_000, tuple_of(*[BOX] * 1000)]]}
COSTLY = {
    "many boxes": ({"observation_space": tuple_of(*[large(100)] * 1000)}, "too large"),
    "many multi-discretes": ({"action_space": tuple_of(*[MANY_NUMBERS] * 3)}, "too large"),
    "copies": ({"action_space": nested(3, large(60), stacked)}, "too large"),
    "a large text": (
        {
            "action_space": nested(
                10, {"type": "text", "max_length": 1, "charset": "a" * 5000}, stacked
            )
        },
        "too large",
    ),
    "a second space": ({"observation_space": large(100), "action_space": large(300)}, "too large"),
    "both spaces": ({"observation_space": large(100), "action_space": large(200)}, "too large"),
    "no room for finals": ({"observation_space": large(200)}, "end together"),
    "agents": (
        with_agents([[large(60, high=n), large(60, high=n)] for n in range(1, 5)]),
        "too large",
    ),
    "agents' copies": (with_agents([[each, BOX] for each in MANY_COPIES]), "too many parts"),
    "agents' ids": (with_agents([[BOX, BOX]] * 2, as_values([large(200)] * 2)), "too large"),
    "metadata": ({"metadata": {"a": as_values([large(100)] * 1000)}}, "too large"),
    "copies in metadata": ({"metadata": {"a": as_values(MANY_COPIES)}}, "too many parts"),
    "leaves' names": ({"observation_space": LONG_NAMES}, "very long keys"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_small_join_that_declares_a_lot_is_refused_before_it_is_built(capped, closing, case):
    join, complaint = COSTLY[case]
    assert complaint in closing(RawClient(capped["ws"], **join)).answer["reason"]


def test_a_large_space_that_cannot_be_the_run_s_is_not_built(capped, closing):
    assert closing(RawClient(capped["ws"])).answer["type"] == "welcome"
    answer = closing(RawClient(capped["ws"], observation_space=large(100))).answer
    assert f"space of {100 * MIB} bytes and the run's Box" in answer["reason"]


def test_many_agents_that_share_a_space_of_many_parts_are_quick_to_read(capped, closing):
    space = tuple_of(*[{"type": "discrete", "n": 2}] * 4000)
    join = {"features": ["agents"], "agents": {"ids": list(range(20_000))}, "num_envs": 20_000}
    answer = closing(RawClient(capped["ws"], observation_space=space, **join)).answer
    assert "end together" in answer["reason"]


class Boastful(Counter):
    """Its info has as many large spaces as it is told, at no cost to itself."""

    count = 1

    def reset(self, **options):
        return super().reset(**options)[0], {"spaces": [MultiBinary(100 * MIB)] * self.count}


def test_the_spaces_in_a_frame_count_together(closing):
    server = closing(BridgeServer(1, launcher=Threads(Boastful)))
    assert server.reset().infos[0] == {"spaces": [MultiBinary(100 * MIB)]}
    server.call("set", "count", [3])
    with pytest.raises(ClientLost, match="together larger than max_message_bytes"):
        server.reset()


def test_the_spaces_in_a_result_count_together(closing):
    server = closing(BridgeServer(1, port=0))
    client, infos = closing(RawClient(server.addresses[0])), [{"a": as_values([large(100)] * 3)}]
    threading.Thread(target=lambda: client.reply(client.receive(), infos=infos)).start()
    with pytest.raises(ClientLost, match="together larger than max_message_bytes"):
        server.reset()


def last_words(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("before", "limit"), [(b"", 4096), (HELLO, 16 * MIB)], ids=["hello", "join"]
)
@pytest.mark.parametrize("link", ["shm", "ws"])
def test_a_handshake_is_refused_by_its_declared_size(capped, closing, link, before, limit):
    if link == "shm":
        sock = closing(dial(capped[link]))
        sock.sendall(
            (before and struct.pack("<I", len(before)) + before) + struct.pack("<I", limit + 1)
        )
        said = last_words(sock)
    else:
        with connect(capped[link], subprotocols=["stepwire.v1"], proxy=None) as peer:
            if before:
                peer.send(before), peer.recv()
            peer.socket.sendall(struct.pack("!BBQ", 0x82, 0xFF, limit + 1))
            said = peer.recv()
    assert f"handshake is past the limit of {limit} bytes".encode() in said


@pytest.mark.parametrize(
    ("size", "complaint"),
    [(256 * MIB + 1, "max_message_bytes"), (1 << 63, "max_message_bytes"), (255 * MIB, "memory")],
)
def test_a_message_is_refused_by_its_declared_size(capped, closing, size, complaint):
    client = closing(RawClient(capped["ws"]))
    client.socket.socket.sendall(struct.pack("!BBQI", 0x82, 0xFF, size, 0))  # with a mask of zeros
    assert complaint in client.receive()["reason"]


def test_fragments_count_together(capped):
    with connect(capped["ws"], subprotocols=["stepwire.v1"], proxy=None) as peer:
        peer.socket.sendall(struct.pack("!BBHI", 0x02, 0xFE, 3000, 0) + bytes(3000))
        peer.socket.sendall(struct.pack("!BBH", 0x00, 0xFE, 3000))
        assert b"past the limit of 4096" in peer.recv()


def test_an_endless_http_request(capped, closing):
    sock = closing(dial(capped["ws"]))
    with pytest.raises(ConnectionError):
        sock.sendall(b"GET / HTTP/1.1\r\nCookie: ")
        for _ in range(200):
            sock.sendall(b"a" * MIB)


BOMBS = {
    "a list that claims four billion items": b"\xdd\xff\xff\xff\xff",
    "a map that claims as many": b"\xdf\xff\xff\xff\xff",
    "lists that each claim a million": b"\xdd\x00\x10\x00\x00" * 500,
    "a million levels": b"\x91" * MIB + b"\0",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_msgpack_that_lies_or_nests(capped, closing, bomb):
    def holding(key, **message):
        return msgpack.packb({**message, key: None})[:-1] + BOMBS[bomb]

    client, header = closing(RawClient(capped["ws"])), holding("infos", type="result", seq=1)
    client.socket.send(struct.pack("<I", len(header)) + header)
    assert client.receive()["code"] == "resync"
    assert plugrl_verdict(capped, holding("step_ids", message_type="infer")) == "resync"


def plugrl_verdict(capped, message):
    with connect(capped["ws"], proxy=None) as peer:
        peer.recv(), peer.send(message)
        with pytest.raises(ConnectionClosed) as closed:
            peer.recv()
    return closed.value.rcvd.reason.rpartition("-")[2]


def test_a_plugrl_client_with_too_many_envs_or_a_shape_that_lies(capped):
    infer = plugrl_client.Batch(plugrl_client.make_envs("probe", 1), 0, "").infer()
    lie = {**plugrl_client.pack_array(np.arange(1)), b"shape": [1 << 30, 1 << 30]}
    for indices in (np.arange(65537), lie):
        message = plugrl_client.pack({**infer, "env_indices": indices})
        assert plugrl_verdict(capped, message) == "resync"


def test_zeromq_refuses_a_large_hello_and_hangs_up_on_a_larger_frame(capped, closing):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        peer.connect(capped["tcp"])
        peer.send_multipart([bytes(3000)] * 2)
        assert b"past the limit of 4096" in next(filter(None, iter(peer.recv, None)))
    # ZMTP 3.0 by hand, since libzmq cannot declare a frame that it does not have.
    sock, ready = closing(dial(capped["tcp"])), b"\5READY\x0bSocket-Type\0\0\0\6DEALER"
    sock.sendall((b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0"))
    sock.sendall(bytes([4, len(ready)]) + ready)
    heard = b""
    while b"ROUTER" not in heard:
        heard += sock.recv(1000)
    sock.sendall(struct.pack("!BQ", 2, 257 * MIB))
    assert b"stop" not in last_words(sock)


@pytest.mark.parametrize("link", ["shm", "ws"])
def test_a_connection_that_never_joins_is_dropped(link, closing, caplog):
    server = closing(BridgeServer(1, listen=address(link), join_timeout=0.1))
    last_words(closing(dial(server.addresses[0])))
    until(lambda: "join_timeout" in caplog.text)


def test_the_limits_can_be_changed(closing):
    url = closing(BridgeServer(9, port=0, max_envs_per_client=2, max_depth=100)).addresses[0]
    deep = nested(90, BOX, tuple_of)
    assert closing(RawClient(url, num_envs=2, observation_space=deep)).answer["type"] == "welcome"
    assert "1 to 2" in closing(RawClient(url, num_envs=3)).answer["reason"]
