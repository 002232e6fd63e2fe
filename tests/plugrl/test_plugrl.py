"""The PlugRL dialect, against a client that shares no code with the server."""

import asyncio
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from websockets.exceptions import InvalidStatus

from stepwire import BridgeError, BridgeServer, ClientLost, Unsupported
from stepwire.gym import BridgeEnv, BridgeVectorEnv, PlugRLVectorEnv
from stepwire.sb3 import PlugRLVecEnv
from tests.helpers import plugrl_client as plugrl
from tests.helpers.support import ROOT, assert_same, log_rows, until, weights
from tests.plugrl.by_hand import ACTIONS, PROBE, changed, farewell, joined, stepping


@pytest.fixture
def serve(spawn):
    """Start a client process, and wait until it has its slots."""

    def start(server, env, count, *flags, **variables):
        before = server.status()["filled"]
        script = ROOT / "tests" / "helpers" / "plugrl_client.py"
        flags = server.addresses[0], "--env", env, "--num-envs", count, *flags
        process = spawn(sys.executable, script, *flags, **variables)
        until(lambda: server.status()["filled"] == before + count)
        return process

    return start


@pytest.mark.parametrize("reuse", [[], ["--reuse"]], ids=["plain", "reuse"])
def test_the_probe_in_two_processes_for_40_steps(closing, serve, tmp_path, reuse):
    server = closing(BridgeServer(5, episode_log=tmp_path / "log", **PROBE))
    clients = [
        serve(server, "probe", 3, *reuse),
        serve(server, "probe", 2, "--first-env", 3, *reuse),
    ]
    env = PlugRLVectorEnv(server)
    assert env.single_observation_space == spaces.Box(-np.inf, np.inf, (3,), np.float32)
    assert_same(env.reset()[0], np.zeros((5, 3), np.float32))
    lengths, rows = np.array([3, 5, 7, 3, 5]), []
    for step in range(1, 41):
        actions = env.action_space.sample()
        observations, rewards, terminated, truncated, infos = env.step(actions)
        ended = step % lengths == 0
        seen = np.column_stack([(step - 1) % lengths + 1, actions]).astype(np.float32)
        assert_same(observations, np.where(ended[:, None], np.float32(0), seen))
        assert_same([rewards, terminated, truncated], [np.ones(5), ended, np.zeros(5, bool)])
        assert ("final_obs" in infos, "episode" in infos) == (ended.any(), ended.any())
        if ended.any():
            assert_same([infos["_final_obs"], infos["_episode"]], [ended, ended])
            assert_same(np.stack(infos["final_obs"][ended]), seen[ended])
            assert_same(infos["episode"]["r"], lengths * ended * 1.0)
            assert_same(infos["episode"]["l"], lengths * ended)
            assert infos["final_info"]["episode"]["l"][ended].tolist() == lengths[ended].tolist()
        rows += [(step, s, step // n, n, n) for s, n in enumerate(lengths.tolist()) if ended[s]]
    env.close()
    assert log_rows(tmp_path / "log") == rows
    assert [client.wait() for client in clients] == [0, 0]


def test_ppo_gets_the_in_process_weights_if_the_client_seeds_alike(closing, serve, caplog):
    def train(env):
        model = PPO("MlpPolicy", env, n_steps=105, batch_size=105, n_epochs=2, seed=3, device="cpu")
        return weights(model.learn(420))

    local = DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")] * 2)
    server = closing(BridgeServer(2, port=0, action_space=local.action_space))
    serve(server, "Pendulum-v1", 2, "--seed", 3, "--reuse")
    assert train(PlugRLVecEnv(server)) == train(local)
    assert caplog.text.count("the seed is ignored") == 1


@pytest.mark.parametrize("reuse", [[], ["--reuse"]], ids=["plain", "reuse"])
def test_several_images_and_states_make_a_dict(closing, serve, reuse):
    keys = {"state_keys": ["robot_state", "text"], "image_key": ["base", "wrist"]}
    server = closing(BridgeServer(2, port=0, action_space=ACTIONS, **keys))
    serve(server, "reference", 2, *reuse)
    twin = plugrl.Batch(plugrl.make_envs("reference", 2), 0, "")
    server.reset()
    for _ in range(6):
        actions = np.array([[1, 2], [3, 4]], np.float32)
        observations = server.step(actions).observations
        twin.step(actions[None])
        sent = twin.observation()
        state = sent["states"]["robot_state"].astype(np.float32)
        assert_same(
            observations, {**sent["images"], "robot_state": state, "text": ("do the task",) * 2}
        )


def test_one_image_and_a_discrete_action(closing, serve):
    server = closing(BridgeServer(1, port=0, image_key="2", action_space=spaces.Discrete(6)))
    serve(server, "atari-like", 1)
    env, twin = BridgeEnv(server), plugrl.AtariLike(0)
    for _ in range(2):
        assert_same(env.reset()[0], twin.reset()[0]["images"]["2"])
        for action in (5, 1, 2):
            observation, _, terminated, _, _ = env.step(action)
            assert_same(observation, twin.step(action)[0]["images"]["2"])
        assert terminated
    with pytest.raises(Unsupported, match="after its episode has ended"):
        env.step(0)


def test_both_dialects_share_a_run_and_the_native_one_supplies_the_spaces(closing, serve, client):
    server = closing(BridgeServer(2, listen=["ws://127.0.0.1:0", "tcp://127.0.0.1:0"]))
    serve(server, "Pendulum-v1", 1, "--seed", 8)
    client("Pendulum-v1", server.addresses[1])
    assert server.observation_space == gymnasium.make("Pendulum-v1").observation_space
    server.reset([8, 8])
    for _ in range(201):
        batch = server.step(np.full((2, 1), 0.3, np.float32))
        assert_same(batch.observations[0], batch.observations[1])
        assert batch.rewards[0] == batch.rewards[1]


def test_what_it_cannot_do_is_refused_with_the_reason_and_the_run_goes_on(closing, serve):
    server = closing(BridgeServer(2, **PROBE))
    serve(server, "probe", 2)
    env, actions = BridgeVectorEnv(server), np.ones((2, 2), np.float32)
    env.reset()
    seen = env.step(actions)[0]
    for attempt in (
        lambda: BridgeVectorEnv(server, autoreset_mode="NextStep"),
        lambda: env.step(actions, mask=np.array([True, False])),
        lambda: env.reset(options={"level": 1}),
        lambda: env.get_attr("t"),
        lambda: PlugRLVecEnv(server).env_method("render"),
        lambda: server.step_chunk(np.ones((2, 3, 2))),
    ):
        with pytest.raises(Unsupported, match="A PlugRL client drives"):
            attempt()
    assert_same(env.reset(seed=1)[0], seen)
    env.step(actions)
    assert env.step(actions)[2].tolist() == [True, False]
    assert server.episode_lengths.tolist() == [0, 3]


def test_a_client_at_its_quota_is_lost_but_its_last_episode_is_not(closing, serve, tmp_path):
    server = closing(BridgeServer(1, episode_log=tmp_path / "log", **PROBE))
    serve(server, "probe", 1, "--episodes", 1)
    server.reset()
    with pytest.raises(ClientLost, match=r"\(slot 0\) was lost at step 3"):
        for _ in range(3):
            server.step(np.zeros((1, 2)))
    assert log_rows(tmp_path / "log") == [(3, 0, 1, 3.0, 3)]


async def test_metadata_pongs_and_the_stop_for_a_client_too_many(closing):
    server = closing(BridgeServer(2, **PROBE))
    socket, _, metadata = await joined(server)
    assert metadata.pop("server_version")
    assert metadata == {
        "protocol_version": 1,
        "server": "stepwire",
        "action_horizon": 1,
        "action_dim": 2,
        "features": ["reuse-feedback-obs"],
        "num_envs": 2,
        "lockstep": True,
    }
    await asyncio.to_thread(server.reset)
    await (await socket.ping())  # while the trainer is nowhere near the server
    assert await farewell((await joined(server))[0]) == (1001, plugrl.STOP)
    await asyncio.to_thread(server.close)
    assert await farewell(socket) == (1001, plugrl.STOP)


async def test_fragments_other_orders_and_big_endian_arrays_are_understood(closing):
    server = closing(BridgeServer(2, **PROBE))
    socket, feedback, infer = await stepping(server)
    feedback["data"]["rewards"] = np.array([0.5, 2], ">f4")
    infer["env_indices"] = np.array([1, 0], ">i8")
    infer["data"]["states"] = {k: v[::-1].astype(">f8") for k, v in infer["data"]["states"].items()}
    for message in map(plugrl.pack, (feedback, infer)):
        await socket.send([message[:9], message[9:]])
    batch = await asyncio.to_thread(server.recv)
    assert (batch.observations.tolist(), batch.rewards.tolist()) == (
        [[1, 1, 2], [1, 3, 4]],
        [0.5, 2],
    )
    server.send(np.array([[5, 6], [7, 8]], np.float32))
    action = await plugrl.receive(socket, "action")
    assert (action["env_ids"].tolist(), action["action"].tolist()) == ([1, 0], [[[7, 8], [5, 6]]])
    await socket.close()


OBJECTS = {b"__ndarray__": True, b"dtype": "|O", b"shape": [2], b"data": bytes(16)}
BREACHES = {
    "its feedback was due": lambda feedback, infer: [infer],
    "its infer was due": lambda feedback, infer: [feedback, feedback],
    "must name all": lambda feedback, infer: [{**feedback, "env_indices": np.array([0])}],
    "`rewards` has shape": lambda feedback, infer: [changed(feedback, rewards=np.ones(3))],
    "cannot have the dtype": lambda feedback, infer: [changed(feedback, terminated=np.ones(2))],
    "not allowed": lambda feedback, infer: [changed(feedback, rewards=OBJECTS)],
    "none of its values": lambda feedback, infer: [changed(feedback, info={"x": 1})],
    "does not send": lambda feedback, infer: [feedback, changed(infer, states={})],
    "after its episode had ended": lambda feedback, infer: [
        changed(feedback, terminated=np.ones(2, bool)),
        {**infer, "reuse": np.ones(2, bool)},
    ],
    "malformed": lambda feedback, infer: [{"message_type": "dance"}],
}


@pytest.mark.parametrize("complaint", BREACHES)
async def test_breaking_lockstep_is_a_resync_and_a_lost_client(closing, complaint):
    server = closing(BridgeServer(2, **PROBE))
    socket, feedback, infer = await stepping(server)
    for message in BREACHES[complaint](feedback, infer):
        await socket.send(plugrl.pack(message))
    assert await farewell(socket) == (1001, plugrl.RESYNC)
    with pytest.raises(ClientLost, match=complaint):
        server.recv()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"state_keys": "joints"}, r"state_keys names 'joints'.*'t' \(1,\), 'a' \(2,\)"),
        ({"action_space": None}, "declare no action space"),
        ({"action_horizon": 4}, "must hold one env"),
        ({"verify": True}, "cannot digest"),
        ({"on_client_lost": "replay"}, "cannot be replayed"),
    ],
)
async def test_options_that_cannot_work_fail_at_the_start(closing, options, complaint):
    server = closing(BridgeServer(2, **{**PROBE, **options}))
    socket, _, _ = await joined(server)
    with pytest.raises(BridgeError, match=complaint):
        await asyncio.to_thread(server.wait)
    assert await farewell(socket) == (1001, plugrl.STOP)


async def test_the_token_is_the_api_key(closing, caplog):
    server = closing(BridgeServer(1, token="right-key", **PROBE))
    envs = plugrl.make_envs("probe", 1)
    for key in (None, "wrong-key"):
        with pytest.raises(InvalidStatus, match="401"):
            await plugrl.serve(server.addresses[0], envs, api_key=key)
    serving = asyncio.create_task(plugrl.serve(server.addresses[0], envs, api_key="right-key"))
    await asyncio.to_thread(server.reset)
    await asyncio.to_thread(server.close)
    assert await serving == "stop"
    assert "API key" in caplog.text
    assert "-key" not in caplog.text
