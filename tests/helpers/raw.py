"""A native client by hand, for saying what the real one never would."""

import os
import struct

import msgpack
from websockets.sync.client import connect

BOX = {"type": "box", "dtype": "<f4", "shape": [1], "low": -1, "high": 1}


def frame(header):
    packed = msgpack.packb(header)
    return struct.pack("<I", len(packed)) + packed


class RawClient:
    """Joins over ws:// with one env of one float. Keywords replace those of its `join`."""

    def __init__(self, address, **join):
        dial = connect(address, subprotocols=["stepwire.v1"], max_size=None, proxy=None)
        self.socket = dial.__enter__()
        self.send(type="hello", versions=[1], nonce=os.urandom(16))
        assert self.receive()["type"] == "challenge"
        usual = {"id": os.urandom(16), "num_envs": 1, "features": ["same_step", "seed"]}
        spaces = {"observation_space": BOX, "action_space": BOX}
        self.send(**{"type": "join", **usual, **spaces, **join})
        self.answer = self.receive()

    def send(self, **header):
        self.socket.send(frame(header))

    def receive(self):
        return msgpack.unpackb(self.socket.recv(30)[4:])

    def reply(self, request, **fields):
        """A correct result for one env, but for `fields`."""
        outcome = {"rewards": struct.pack("<d", 1), "terminated": b"\0", "truncated": b"\0"}
        result = {"type": "result", "seq": request["seq"], "observations": [bytes(4)], **outcome}
        self.send(**{**result, **fields})

    def close(self):
        self.socket.close()
