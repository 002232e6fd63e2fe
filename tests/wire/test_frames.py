"""The server trusts no size, number or shape in a frame."""

import struct
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

from stepwire import BridgeServer, ClientLost
from tests.helpers.raw import RawClient
from tests.helpers.support import assert_same

INT, ROW = {"type": "int"}, struct.pack("<q", 7)
INFO = {"type": "dict", "keys": ["n"], "items": [INT]}
ARRAY = {"type": "array", "dtype": "<f4", "shape": [1]}


def frame(*, flags=b"\0\0", info=0, final=(0, 0), rows=b"", seen=bytes(4), head=(), **extras):
    """The reply of one env to request 2."""
    packed = msgpack.packb(extras) if extras else b""
    fields = {"extras": len(packed), "seq": 2, "seconds": 0, "placed": False, **dict(head)}
    fixed = struct.pack("<4xIQd?7xd", *fields.values(), 1.5) + flags + bytes([info, *final])
    return fixed + packed + rows + seen


def holding(*items):
    return {"type": "dict", "keys": [str(at) for at in range(len(items))], "items": list(items)}


def nested(depth):
    return holding(nested(depth - 1)) if depth else INT


@pytest.fixture
def asked(closing):
    """A server in step 1, and its one client."""
    server = closing(BridgeServer(1, port=0))
    peer = closing(RawClient(server.addresses[0], features=["same_step", "seed", "columns"]))
    assert peer.answer["features"] == ["columns"]
    with ThreadPoolExecutor() as pool:
        resetting = pool.submit(server.reset)
        peer.reply(peer.receive())  # a msgpack result will still do
        resetting.result()
    server.send(np.full((1, 1), 0.5, np.float32))
    return server, peer


def test_the_frames_of_the_protocol_s_page(asked):
    server, peer = asked
    head = struct.pack("<4xIQ????B", 0, 2, True, False, False, False, 1)
    assert peer.socket.recv(30) == head + b"<f4\0" + struct.pack("<f", 0.5)
    rows = ROW + struct.pack("<f", 3) + struct.pack("<q", 8)
    peer.socket.send(frame(flags=b"\0\1", info=1, final=(2, 1), rows=rows, shapes=[INFO, ARRAY]))
    batch = server.recv()
    assert (batch.rewards.tolist(), batch.truncated.tolist()) == ([1.5], [True])
    assert_same((batch.infos, batch.finals), ({0: {"n": 7}}, {0: (np.float32([3]), {"n": 8})}))


WRONG = {
    "shorter than": frame()[:40],
    "malformed message": frame(head={"extras": 1 << 31}),
    "answered request 9": frame(head={"seq": 9}),
    "lacks its observations": frame(head={"placed": True}, seen=b""),
    "must end with 4 bytes": frame(seen=bytes(5)),
    "bytes of observations": frame(seen=bytes(3)),
    "only 0 and 1": frame(flags=b"\2\0"),
    "are due for envs": frame(flags=b"\1\0"),
    "they are due": frame(final=(1, 0), rows=bytes(4), shapes=[ARRAY]),
    "final observation has shape": frame(flags=b"\1\0", final=(1, 0), rows=ROW, shapes=[INT]),
    "named schema 2": frame(info=2, rows=ROW, shapes=[INFO]),
    "must be a map": frame(info=1, rows=ROW, shapes=[INT]),
    "both as a row and": frame(info=1, rows=ROW, shapes=[INFO], infos=[{"a": 1}]),
    "its columns and rows": frame(info=1, shapes=[holding({**ARRAY, "shape": [1 << 28]})]),
    "too large": frame(shapes=[{**ARRAY, "shape": [1 << 30]}]),
    "cannot hold float32": frame(shapes=[{**ARRAY, "shape": [0, 1 << 30, 1 << 30]}]),
    "is not a shape": frame(shapes=[{**ARRAY, "shape": [-1]}]),
    "not allowed": frame(shapes=[{**ARRAY, "dtype": "|O"}]),
    "cannot hold <U1": frame(shapes=[{**ARRAY, "dtype": "<U1"}]),
    "a distinct key": frame(shapes=[{"type": "dict", "keys": ["a", "a"], "items": [INT, INT]}]),
    "more than 255 schemas": frame(shapes=[INT] * 256),
    "more than 256 parts": frame(shapes=[holding(*[INT] * 256)]),
    "max_depth": frame(shapes=[nested(65)]),
}


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_frame_loses_the_client(asked, complaint):
    server, peer = asked
    peer.socket.send(WRONG[complaint])
    with pytest.raises(ClientLost, match=complaint):
        server.recv()
