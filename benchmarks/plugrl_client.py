"""A lean PlugRL client, so that the benchmark measures the server and the protocol.

It uses the websockets library's protocol core on a blocking socket, and reuses observations.
"""

import socket
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np
from websockets.client import ClientProtocol
from websockets.frames import Opcode
from websockets.uri import parse_uri


def _array(array: Any) -> dict[bytes, Any]:
    fields = {b"data": array.data, b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, **fields}


def _observation(batch: Any) -> dict[str, Any]:
    if batch.dtype == np.uint8:  # PlugRL's images have three axes, so cameras lie side by side
        height = int(np.prod(batch.shape[1:-2]))
        return {"images": {"obs": _array(batch.reshape(len(batch), height, *batch.shape[-2:]))}}
    return {"states": {"obs": _array(batch)}}


def serve(url: str, make: Callable[[], Any], count: int) -> None:
    protocol = ClientProtocol(uri := parse_uri(url))
    sock = socket.create_connection((uri.host, uri.port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    indices = _array(np.arange(count))
    pack = msgpack.Packer().pack  # a new one for each message would fault in its buffer again

    def send(kind: str, data: Any, **more: Any) -> None:
        ids = {"env_indices": indices, "step_ids": indices}
        protocol.send_binary(pack({"message_type": kind, "data": data, **ids, **more}))

    def on_message() -> Iterator[Any]:
        while True:
            for data in protocol.data_to_send():
                sock.sendall(data)
            protocol.receive_data(sock.recv(1 << 16))
            for event in protocol.events_received():
                if getattr(event, "opcode", None) is Opcode.CLOSE:
                    return
                if getattr(event, "opcode", None) is Opcode.BINARY:
                    yield msgpack.unpackb(event.data)["data"]

    protocol.send_request(protocol.connect())
    messages = on_message()
    next(messages)  # the metadata
    envs = [make() for _ in range(count)]
    batch = np.array([env.reset()[0] for env in envs])
    rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
    outcome = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
    outcome = {name: _array(column) for name, column in outcome.items()}
    whole, nothing, everyone = _observation(batch), _observation(batch[:0]), _array(~terminated)
    send("infer", whole)
    for data in messages:
        packed = data["action"]
        actions = np.ndarray(packed[b"shape"], packed[b"dtype"], packed[b"data"])[0]
        for i, env in enumerate(envs):
            batch[i], rewards[i], terminated[i], truncated[i], _ = env.step(actions[i])
        send("feedback", {"obs": whole, "info": {}, **outcome})
        ended = terminated | truncated
        if 1 in ended.tobytes():
            for i in np.flatnonzero(ended):
                batch[i] = envs[i].reset()[0]
            send("infer", _observation(batch[ended]), reuse=_array(~ended))
        else:
            send("infer", nothing, reuse=everyone)
