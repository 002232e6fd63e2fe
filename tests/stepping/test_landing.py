"""On ws://, large observations are received straight into the batch, and nothing else is."""

import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from stepwire import BridgeServer, RemoteError
from stepwire._links import websocket
from stepwire.server._dialects.native_frames import FramesDialect
from tests.helpers.envs import Sampler
from tests.helpers.raw import RawClient
from tests.helpers.support import address, assert_same
from tests.helpers.threads import Threads

# More than one read takes, so that no message comes whole by chance.
EYES = spaces.Dict(
    left=spaces.Box(0, 255, (70_000,), np.uint8),
    none=spaces.Box(0, 1, (0,)),
    pose=spaces.Box(-1, 1, (3,)),
)
ACTIONS = np.zeros((4, 3), np.float32)


class Wordy(Sampler):
    def step(self, action):
        if action[0]:
            raise ValueError("x" * 60_000)
        return super().step(action)

    def picture(self):
        return np.ones(500_000, np.uint8)


def bridge(link="ws", **options):
    launcher = Threads(partial(Wordy, EYES), 2)
    return BridgeServer(4, listen=address(link), launcher=launcher, **options)


def trajectory(server, keep=lambda batch: batch):
    batches = [keep(server.reset(0)), *(keep(server.step(ACTIONS)) for _ in range(12))]
    return [(each.observations, each.infos, each.finals) for each in batches]


@pytest.fixture(scope="module")
def expected():
    with bridge("tcp") as server:
        return trajectory(server)


@pytest.fixture
def landings(monkeypatch):
    landed, real = [], FramesDialect.decode_landed

    def decode_landed(dialect, parts, request):
        landed.append(real(dialect, parts, request))
        return landed[-1]

    monkeypatch.setattr(FramesDialect, "decode_landed", decode_landed)
    return landed


@pytest.mark.parametrize("options", [{}, {"verify": True, "on_client_lost": "replay"}])
def test_they_land_unless_the_trainer_keeps_every_batch(closing, expected, landings, options):
    server = closing(bridge(**options))
    assert_same(trajectory(server), expected)
    assert len(landings) == 2 * 4  # for as many batches as there are buffers


def test_no_copy_is_made_of_them(closing, landings):
    server = closing(bridge())
    server.reset(0)
    for _ in range(10):
        server.step(ACTIONS)
    assert [reply.observations for reply in landings] == [[None] * 3] * 2 * 11


@pytest.mark.parametrize("options", [{"compression": "lz4"}, {"on_client_lost": "truncate"}])
def test_a_message_that_ends_otherwise_is_read_whole(closing, expected, options):
    assert_same(trajectory(closing(bridge(**options))), expected)


def test_a_client_with_random_masks_is_read_as_before(closing, landings):
    server = closing(BridgeServer(1, port=0))
    space = {"type": "box", "dtype": "|u1", "shape": [70_000], "low": 0, "high": 255}
    features = ["same_step", "columns"]
    peer = closing(RawClient(server.addresses[0], observation_space=space, features=features))
    seen = np.random.default_rng(0).integers(256, size=(1, 70_000), dtype=np.uint8)
    with ThreadPoolExecutor() as pool:
        resetting = pool.submit(server.reset)
        peer.socket.send(struct.pack("<8xQ29x", peer.receive()["seq"]) + seen.tobytes())
        assert_same(resetting.result().observations, seen)
    assert not landings


def test_no_later_message_lands_in_a_batch_that_the_trainer_holds(closing, expected):
    server = closing(bridge())
    kept = server.reset(0).observations
    assert all(picture.all() for picture in server.call("call", "picture"))
    with pytest.raises(RemoteError, match="xxx"):
        server.step(ACTIONS + 1)
    assert all(picture.all() for picture in server.call("call", "picture"))
    assert_same(kept, expected[0][0])


@pytest.mark.parametrize("size", [0, 125, 126, 65_535, 65_536])
def test_a_client_s_frames_are_masked_with_zeros(size):
    head = websocket._head(size, True)
    assert head[1] >> 7 and head[-4:] == bytes(4)
    assert head[:-4] == bytes([0x82, head[1]]) + websocket._head(size, False)[2:]
