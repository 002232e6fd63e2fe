"""A PlugRL client with one planted fault.

python -m tests.helpers.faulty_plugrl_client FAULT NUM_ENVS
"""

import os
import struct
import sys

import msgpack

from tests.helpers.faulty_link import Closed, Link

FAULT, N = sys.argv[1], int(sys.argv[2])
DTYPES = {"d": "<f8", "q": "<i8", "?": "|b1"}


def array(code, numbers, *shape):
    data = struct.pack(f"<{len(numbers)}{code}", *numbers)
    shape = [len(numbers), *shape]
    return {b"__ndarray__": True, b"data": data, b"dtype": DTYPES[code], b"shape": shape}


def observation(counters):
    state = array("d", counters[:1] if FAULT == "one row" else counters, 1)
    return {"states": {"obs": state}, "images": {}}


class Client:
    """Env i counts its steps, and terminates at 3 + i."""

    def __init__(self):
        self.counters, self.reuse = [0] * N, None

    def send(self, kind, data, **more):
        envs = range(FAULT == "leaves an env out" and kind == "feedback", N)
        ids = {"env_indices": array("q", envs), "step_ids": array("q", [0] * N)}
        self.link.send(msgpack.packb({"message_type": kind, "data": data, **ids, **more}))

    def infer(self):
        if self.reuse is None:
            self.send("infer", observation(self.counters))
        else:
            fresh = [t for t, reused in zip(self.counters, self.reuse, strict=True) if not reused]
            self.send("infer", observation(fresh), reuse=array("?", self.reuse))

    def step(self, horizon):
        last = [min(t + horizon, 3 + i) for i, t in enumerate(self.counters)]
        rewards = [after - before for after, before in zip(last, self.counters, strict=True)]
        ended = [t == 3 + i for i, t in enumerate(last)]
        self.counters = [0 if end else t for t, end in zip(last, ended, strict=True)]
        self.reuse = [not end or FAULT == "reuses a terminal observation" for end in ended]
        if FAULT == "feeds back the reset":
            last = self.counters
        return {
            "obs": observation(last),
            "rewards": array("d", rewards, *[1] * (FAULT == "a column of rewards")),
            "terminated": array("d" if FAULT == "float flags" else "?", ended),
            "truncated": array("?", [False] * N),
        }

    def serve(self):
        scheme = "Bearer" if FAULT == "a bearer token" else "Api-Key"
        self.link = Link(f"Authorization: {scheme} {os.environ['STEPWIRE_TOKEN']}")
        self.link.receive()
        self.reuse = self.reuse if FAULT == "reuses after a resync" else None
        while True:
            self.infer()
            horizon = msgpack.unpackb(self.link.receive())["data"]["action"][b"shape"][0]
            for length in [1] * horizon if FAULT == "feeds back every sub-step" else [horizon]:
                self.send("feedback", self.step(length))


def main():
    client = Client()
    while True:
        try:
            client.serve()
        except OSError as error:
            reason = str(error) if isinstance(error, Closed) else ""
            if reason == "plugrl-server-stop" and FAULT != "rejoins on stop":
                return 0
            if not reason and FAULT == "dials once":
                return 1


sys.exit(main())
