"""What PlugRL's own clients send and expect, beyond the plainest reading of the protocol."""

import asyncio

import numpy as np
import pytest
from gymnasium import spaces
from websockets import utils
from websockets.sync.client import connect

from stepwire import BridgeServer, ClientLost, Unsupported
from stepwire._links import websocket
from stepwire.sb3 import BridgeVecEnv, PlugRLVecEnv
from tests.helpers import plugrl_client as plugrl
from tests.helpers.plugrl_client import Camera, Probe, start_client
from tests.helpers.support import assert_same, log_rows, until
from tests.plugrl.by_hand import ACTIONS, PROBE, changed, stepping


@pytest.mark.parametrize(
    ("space", "size"),
    [
        (spaces.Discrete(6), 1),
        (spaces.MultiDiscrete([3, 4]), 2),
        (spaces.MultiBinary(3), 3),
        (spaces.Box(-1, 1, (2, 3), np.float64), 6),
        (spaces.Box(-1, 1, ()), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize(("count", "horizon"), [(2, 1), (1, 2)])
def test_flat_actions_are_float32_vectors_whose_size_is_announced(
    closing, space, size, count, horizon
):
    options = {**PROBE, "action_space": space, "action_horizon": horizon}
    server = closing(BridgeServer(count, flat_actions=True, **options))
    space.seed(0)
    actions = np.array([[space.sample() for _ in range(horizon)] for _ in range(count)])
    envs = [Probe(index, size) for index in range(count)]
    with connect(server.addresses[0], proxy=None) as socket:
        assert plugrl.unpack(socket.recv(30))["data"]["action_dim"] == size
    taken = []
    for env in envs:
        env.step = lambda action, step=env.step: taken.append(action) or step(action)
    start_client(server.bound_port, *envs)
    server.reset()
    server.step_chunk(actions)
    assert_same(np.array(taken), actions.astype(np.float32).reshape(-1, size))


IMAGES = {
    "grey": ((4, 6), "u1", 0, 255),
    "float32": ((4, 6, 3), "f4", -np.inf, np.inf),
    "big-endian float64": ((4, 6), ">f8", -np.inf, np.inf),
    "uint16": ((4, 6, 1), "u2", 0, 65535),
    "int64": ((4, 6), "i8", -(2**63), 2**63 - 1),
    "bool": ((4, 6), "?", 0, 1),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_keeps_its_dtype_and_shape(closing, kind):
    shape, sent, low, high = IMAGES[kind]
    dtype = np.dtype(sent).newbyteorder("=")
    server = closing(BridgeServer(2, port=0, image_key="eye", action_space=ACTIONS))
    start_client(server.bound_port, Camera(0, shape, sent), Camera(1, shape, sent), reuse=True)
    twin = plugrl.Batch([Camera(0, shape, dtype), Camera(1, shape, dtype)], 0, "")
    env = PlugRLVecEnv(server)
    assert env.observation_space == spaces.Box(low, high, shape, dtype)
    assert_same(env.reset(), twin.observation()["images"]["eye"])
    for _ in range(3):
        seen, _, _, infos = env.step(np.ones((2, 2)))
        feedback, _ = twin.step(np.ones((1, 2, 2)))
        assert_same(seen, twin.observation()["images"]["eye"])
    assert_same(infos[0]["terminal_observation"], feedback["data"]["obs"]["images"]["eye"][0])


def test_a_declared_space_gives_a_grey_image_its_channel(closing):
    space = spaces.Box(0, 255, (4, 6, 1), np.uint8)
    options = {"image_key": "eye", "observation_space": space, "action_space": ACTIONS}
    server = closing(BridgeServer(1, port=0, **options))
    start_client(server.bound_port, Camera(0, (4, 6)))
    image = Camera(0, (4, 6)).reset()[0]["images"]["eye"]
    assert_same(server.reset().observations, image[None, :, :, None])


def test_images_of_two_dtypes_are_not_mixed(closing, caplog):
    server = closing(BridgeServer(2, port=0, image_key="eye", action_space=ACTIONS))
    start_client(server.bound_port, Camera(0, dtype="f4"))
    until(lambda: server.status()["filled"])
    assert start_client(server.bound_port, Camera(1, dtype="u1")).result(30) == "stop"
    assert "uint8" in caplog.text and "disagree" in caplog.text


@pytest.mark.parametrize("replan_steps", [1, 2, 3, 4])
def test_an_episode_of_chunks_that_were_run_in_part_has_its_own_length(
    closing, tmp_path, replan_steps
):
    server = closing(BridgeServer(3, action_horizon=4, episode_log=tmp_path / "log", **PROBE))
    for index in range(3):
        start_client(server.bound_port, Probe(index), replan_steps=replan_steps)
        until(lambda index=index: server.status()["filled"] > index)
    server.reset()
    for _ in range(14):
        batch = server.step_chunk(np.zeros((3, 4, 2)))
        for slot, episode in batch.episodes.items():
            assert (episode.reward, episode.length) == (3 + 2 * slot,) * 2
            if replan_steps in (1, 4):  # the others cannot always be told from a longer prefix
                assert batch.terminated[slot].argmax() == (episode.length - 1) % replan_steps
    for slot, length in enumerate([3, 5, 7]):
        logged = [row[3:] for row in log_rows(tmp_path / "log") if row[1] == slot]
        assert logged == [(length, length)] * (14 // -(-length // replan_steps))


def test_so_has_the_last_one_of_a_client_at_its_quota(closing, tmp_path):
    server = closing(BridgeServer(1, action_horizon=4, episode_log=tmp_path / "log", **PROBE))
    start_client(server.bound_port, Probe(0), replan_steps=1, episodes=1)
    server.reset()
    with pytest.raises(ClientLost):
        for _ in range(3):
            server.step_chunk(np.zeros((1, 4, 2)))
    assert [row[3:] for row in log_rows(tmp_path / "log")] == [(3.0, 3)]


def test_a_chunk_after_single_steps_ends_where_its_episode_does(closing):
    server = closing(BridgeServer(1, action_horizon=4, **PROBE))
    start_client(server.bound_port, Probe(0))
    server.reset()
    server.step(np.zeros((1, 2)))
    batch = server.step_chunk(np.zeros((1, 4, 2)))
    assert (batch.rewards.tolist(), batch.episodes[0][:2]) == ([[0, 2, 0, 0]], (3, 3))


def test_a_step_limit_counts_whole_chunks_and_says_so(closing):
    server = closing(BridgeServer(1, action_horizon=4, **PROBE))
    client = start_client(server.bound_port, Probe(0), replan_steps=1)
    server.reset()
    with pytest.raises(Unsupported, match="runs only a part of each chunk"):
        server.step_chunk(np.zeros((1, 4, 2)), max_episode_steps=4)
    assert client.result(30) == "failed"


FIGURES = {"r": np.array([70.0, 80.0]), "l": np.array([7, 8])}
MASK = np.array([False, True])


@pytest.mark.parametrize(
    "info",
    [{"episode": {**FIGURES, "mask": MASK}}, {"episode": FIGURES, "_episode": MASK}],
    ids=["PlugRL's mask", "Gymnasium's mask"],
)
async def test_a_masked_out_episode_entry_is_skipped(closing, info):
    """As when an Atari life ends, and the client's own episode goes on."""
    server = closing(BridgeServer(2, **PROBE))
    socket, feedback, infer = await stepping(server)
    for message in (changed(feedback, terminated=np.ones(2, bool), info=info), infer):
        await socket.send(plugrl.pack(message))
    batch = await asyncio.to_thread(server.recv)
    assert ["episode" in batch.finals[slot][1] for slot in (0, 1)] == [False, True]

    env = BridgeVecEnv(server)
    env.step_async(np.zeros((2, 2)))
    await plugrl.receive(socket, "action")
    for message in (changed(feedback, terminated=np.ones(2, bool), info=info), infer):
        await socket.send(plugrl.pack(message))
    infos = (await asyncio.to_thread(env.step_wait))[3]
    assert [(each["episode"]["r"], each["episode"]["l"]) for each in infos] == [(1, 1), (80, 8)]
    await socket.close()


@pytest.mark.parametrize("side", [150, 400, 500], ids=["66 KiB", "469 KiB", "732 KiB"])
def test_a_large_message_arrives_without_the_c_extension_of_websockets(closing, monkeypatch, side):
    monkeypatch.setattr(websocket, "_apply_mask", utils.apply_mask)
    server = closing(BridgeServer(1, port=0, image_key="eye", action_space=ACTIONS))
    start_client(server.bound_port, Camera(0, (side, side, 3)))
    image = Camera(0, (side, side, 3)).reset()[0]["images"]["eye"]
    assert_same(server.reset().observations[0], image)
