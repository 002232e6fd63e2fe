"""A PlugRL connection that a test drives message by message."""

import asyncio

import numpy as np
import pytest
from gymnasium import spaces
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from tests.helpers import plugrl_client as plugrl

ACTIONS = spaces.Box(-9, 9, (2,), np.float32)
PROBE = {"port": 0, "state_keys": ("t", "a"), "action_space": ACTIONS}


async def joined(server, count=2):
    """A connection that has sent its first infer, and the envs behind it."""
    socket = await connect(server.addresses[0], proxy=None)
    metadata = await plugrl.receive(socket, "metadata")
    batch = plugrl.Batch(plugrl.make_envs("probe", count), 0, "")
    await socket.send(plugrl.pack(batch.infer()))
    return socket, batch, metadata


async def farewell(socket):
    with pytest.raises(ConnectionClosed) as caught:
        await socket.recv()
    return caught.value.rcvd.code, caught.value.rcvd.reason


async def stepping(server):
    socket, batch, _ = await joined(server)
    await asyncio.to_thread(server.reset)
    server.send(np.array([[1, 2], [3, 4]], np.float32))
    feedback, _ = batch.step((await plugrl.receive(socket, "action"))["action"])
    return socket, feedback, batch.infer()


def changed(message, **data):
    return {**message, "data": {**message["data"], **data}}
