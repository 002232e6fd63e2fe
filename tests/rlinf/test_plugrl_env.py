"""`PlugRLEnv` as a program for the plugrl-bridges package uses it, with the PlugRL test client."""

import gymnasium
import numpy as np
import pytest
import torch
from websockets.sync.client import connect

from stepwire import BridgeError, BridgeServer, BridgeTimeout, Unsupported
from stepwire.rlinf import PlugRLEnv, RLinfEnv
from tests.helpers import plugrl_client
from tests.helpers.envs import Counter
from tests.helpers.plugrl_client import AtariLike, Probe, Reference, start_client
from tests.helpers.support import assert_same, log_rows
from tests.helpers.threads import Threads


@pytest.fixture
def make(closing):
    def make(num_envs=1, **keys):
        cfg = {"port": 0, "action_dim": 2, "state_keys": ["t", "a"], "timeout": 30, **keys}
        return closing(PlugRLEnv(cfg, num_envs, 0, 1))

    return make


def test_a_program_makes_the_env_then_starts_its_clients_then_resets(make):
    env = make(2)
    client = start_client(env.port, Probe(0), Probe(1))
    assert env.reset()[0]["states"].tolist() == [[0, 0, 0]] * 2
    env.close()
    assert client.result(30) == "stop"


def test_it_is_reset_that_gives_up_on_the_clients(make):
    env = make(timeout=0)
    with pytest.raises(BridgeTimeout):
        env.reset()


def test_a_misfit_is_refused_by_reset_which_stops_the_clients(make, tmp_path):
    env = make(2, group_size=2, episode_log=tmp_path / "log.csv")
    client = start_client(env.port, Probe(0), Probe(1))
    with pytest.raises(Unsupported, match="group_size is 2"):
        env.reset()
    assert client.result(30) == "stop"
    make(episode_log=tmp_path / "log.csv")  # nothing is left to hold the log


def test_a_step_before_the_reset_loses_nothing(make):
    env = make()
    start_client(env.port, Probe(0))
    with pytest.raises(BridgeError, match="Reset all slots first"):
        env.step([[1, 2]])
    env.reset()
    assert env.step([[1, 2]])[0]["states"].tolist() == [[1, 1, 2]]


@pytest.mark.parametrize(("kind", "taken"), [(PlugRLEnv, [3, -3]), (RLinfEnv, [1, -1])])
def test_only_rlinf_env_clips_to_the_bounds(closing, kind, taken):
    box = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    server = closing(BridgeServer(1, port=0, action_space=box, state_keys=["a"]))
    start_client(server.addresses[0].rpartition(":")[2], Probe(0))
    env = kind({"action_low": -1.0, "action_high": 1.0}, server=server)
    env.reset()
    assert env.chunk_step(torch.tensor([[[3.0, -3.0]]]))[0][-1]["states"].tolist() == [taken]


def test_halfcheetah_pays_for_actions_beyond_the_bounds_as_in_process(make):
    env = make(state_keys=["obs"], image_key=None, action_dim=6, action_low=-1.0, action_high=1.0)
    start_client(env.port, plugrl_client.Gym("HalfCheetah-v5"))
    twin = gymnasium.make("HalfCheetah-v5")
    assert_same(env.reset()[0]["states"][0].numpy(), np.float32(twin.reset(seed=0)[0]))
    for action in np.random.default_rng(0).normal(0, 2, (20, 6)).astype(np.float32):
        observations, reward, *_ = env.step(action[None])
        seen, paid, *_ = twin.step(action)
        assert_same(observations["states"][0].numpy(), np.float32(seen))
        assert reward.item() == np.float32(paid)


@pytest.mark.parametrize(
    ("bounds", "low", "high"),
    [
        ({}, [-1, -1], [1, 1]),
        ({"action_low": -2, "action_high": [0, 5]}, [-2, -2], [0, 5]),
        ({"action_low": [0, 8]}, [0, 8], [1, 8]),
        ({"action_high": -4}, [-4, -4], [-4, -4]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Box")  # Gymnasium remarks on equal bounds
def test_the_bounds_are_those_of_the_action_space_and_its_samples(make, bounds, low, high):
    env = make(50, **bounds)
    assert env.action_space == gymnasium.spaces.Box(np.float32(low), np.float32(high))
    np.random.seed(3)
    expected = np.random.RandomState(3).uniform(low, high, (50, 2)).astype(np.float32)
    assert_same(env.sample_action_space().numpy(), expected)


def test_its_attributes_need_no_client(closing, make):
    cfg = {"port": 0, "action_dim": 7, "action_horizon": 4, "image_key": "base"}
    env = closing(PlugRLEnv(cfg, 3, 2, 5, "worker"))
    assert isinstance(env, gymnasium.Env) and env.unwrapped is env
    assert (env.cfg, env.num_envs, env.device) == (cfg, 3, torch.device("cpu"))
    assert (env.seed_offset, env.total_num_processes, env.worker_info) == (2, 5, "worker")
    assert (env.action_dim, env.action_horizon, env.info_logging_keys) == (7, 4, [])
    assert (env.state_keys, env.image_key) == (["obs"], "base")
    assert_same(env.elapsed_steps.numpy(), np.zeros(3, np.int32))
    assert env.server.addresses == [f"ws://127.0.0.1:{env.port}"]
    assert gymnasium.Wrapper(env).get_wrapper_attr("offload") == env.offload
    assert (make().state_keys, make().image_key) == (["t", "a"], None)

    env.close()
    assert closing(PlugRLEnv({**cfg, "port": env.port - 2}, 3, 2, 5)).port == env.port


def test_is_start_holds_from_a_reset_to_the_next_step(make):
    env = make()
    start_client(env.port, Probe(0))
    assert env.is_start
    for steps in range(2):
        env.reset()  # which a PlugRL client does not hear of, so its episode goes on
        assert env.is_start and env.elapsed_steps.tolist() == [steps]
        env.step(env.sample_action_space())
        assert not env.is_start and env.elapsed_steps.tolist() == [steps + 1]


class EarlySuccess(Probe):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.t == 1}


def test_a_second_reset_leaves_the_figures_of_an_episode_that_goes_on(make):
    env = make(use_rel_reward=True)
    start_client(env.port, EarlySuccess(0))
    for length, paid in ((1, 1), (2, 0)):
        env.reset()
        _, reward, _, _, infos = env.step([[0, 0]])
        episode = {key: figure.item() for key, figure in infos["episode"].items()}
        assert (reward.item(), episode["return"], episode["episode_len"]) == (paid, 1, length)
        assert episode["success_once"]


def test_step_is_a_chunk_of_one(make):
    env = make(2)
    start_client(env.port, Probe(0), Probe(1))
    env.reset()
    with pytest.raises(ValueError, match=r"shape \(1, 1, 4\), not \(2, chunk, 2\)"):
        env.step(np.zeros((1, 4)))
    for t, actions in enumerate([[1, 2, 3, 4], torch.tensor([[1.0, 2], [3, 4]])], 1):
        observations, rewards, terminations, truncations, infos = env.step(actions)
        assert observations["states"].tolist() == [[t, 1, 2], [t, 3, 4]]
        assert_same(rewards.numpy(), np.ones(2, np.float32))
        assert terminations.tolist() == truncations.tolist() == [False, False]
        assert infos["episode"]["episode_len"].tolist() == [t, t]
    assert env.step(np.zeros((2, 2)))[2].tolist() == [True, False]


def test_an_episode_s_last_step_holds_the_figures_from_before_the_reset(make, tmp_path):
    env = make(2, episode_log=tmp_path / "log.csv")
    start_client(env.port, Probe(0), Probe(1))
    env.reset()
    for lengths in ([1, 1], [2, 2], [3, 3], [1, 4], [2, 5], [3, 1]):
        infos = env.step(np.zeros((2, 2)))[4]
        ended = [lengths[0] == 3, lengths[1] == 5]
        for episode in (infos["episode"], infos.get("final_info", infos)["episode"]):
            assert episode["return"].tolist() == episode["episode_len"].tolist() == lengths
            assert episode["reward"].tolist() == [1, 1]
        assert env.elapsed_steps.tolist() == np.where(ended, 0, lengths).tolist()
        if any(ended):
            assert infos["_elapsed_steps"].tolist() == infos["_final_info"].tolist() == ended
        else:
            assert "_elapsed_steps" not in infos
    rows = [(3, 0, 1, 3.0, 3), (5, 1, 1, 5.0, 5), (6, 0, 2, 3.0, 3)]
    assert log_rows(tmp_path / "log.csv") == rows


class Camera(Reference):
    def observe(self):
        seen = super().observe()
        return {**seen, "states": {**seen["states"], "obs": np.array([self.t, 0.5])}}


@pytest.mark.parametrize(("keys", "states"), [(None, [1, 0.5]), (["joint_angles"], [7] * 5)])
def test_an_image_comes_with_the_states(make, keys, states):
    env, camera = make(image_key="base", state_keys=keys), Camera(0)
    start_client(env.port, camera)
    env.reset()
    seen = env.step([[7, 7]])[0]
    assert list(seen) == ["states", "main_images", "task_descriptions"]
    assert_same(seen["states"].numpy(), np.float32([states]))
    assert_same(seen["main_images"][0].numpy(), camera.observe()["images"]["base"])
    assert seen["task_descriptions"] == ["do the task"]


@pytest.mark.parametrize("keys", [None, []])
def test_a_client_with_images_alone_gives_no_states(make, keys):
    options = {"image_key": 0, "action_dim": None, "action_space": gymnasium.spaces.Discrete(4)}
    env = make(**options, state_keys=keys)
    start_client(env.port, AtariLike(0))
    assert list(env.reset()[0]) == ["main_images", "task_descriptions"]


@pytest.mark.parametrize(("shape", "dtype"), [((4, 6), "u1"), ((4, 6, 3), "f4"), ((4, 6), "i2")])
def test_an_image_keeps_its_dtype_and_shape(make, shape, dtype):
    env = make(image_key="eye", state_keys=None)
    start_client(env.port, plugrl_client.Camera(0, shape, dtype))
    twin = plugrl_client.Camera(0, shape, dtype)
    first = twin.reset()[0]["images"]["eye"]
    assert_same(env.reset()[0]["main_images"][0].numpy(), first)
    for _ in range(3):
        seen, *_, infos = env.step([[1, 2]])
        last = twin.step([1, 2])[0]["images"]["eye"]
    assert_same(infos["final_observation"]["main_images"][0].numpy(), last)
    assert_same(seen["main_images"][0].numpy(), first)


def test_a_client_that_runs_one_action_of_each_chunk_has_its_own_length(make, tmp_path):
    env = make(action_horizon=4, episode_log=tmp_path / "log.csv")
    start_client(env.port, Probe(0), replan_steps=1)
    env.reset()
    for _ in range(2):
        *_, (_, rewards, _, _, infos) = [env.chunk_step(np.zeros((1, 4, 2))) for _ in range(3)]
        assert rewards.tolist() == [[1, 0, 0, 0]]
        assert [figure.item() for figure in infos[-1]["episode"].values()][:3] == [3, 3, 1]
    assert [row[3:] for row in log_rows(tmp_path / "log.csv")] == [(3.0, 3)] * 2


def test_flat_actions_is_a_key_of_the_config(make):
    options = {"action_dim": 1, "action_space": gymnasium.spaces.Discrete(4), "flat_actions": True}
    env, recorder = make(**options), Recorder(0, action_dim=1)
    start_client(env.port, recorder)
    env.reset()
    env.step([[3]])
    assert_same(recorder.taken, np.float32([3]))


class Recorder(Probe):
    def step(self, action):
        self.taken = action
        return super().step(action)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int64])
def test_clients_get_flat_float32_actions_and_their_size(make, dtype):
    env, recorder = make(action_dim=1, action_horizon=2), Recorder(0, action_dim=1)
    with connect(env.server.addresses[0], proxy=None) as socket:
        metadata = plugrl_client.unpack(socket.recv(30))["data"]
    assert (metadata["action_dim"], metadata["action_horizon"]) == (1, 2)
    start_client(env.port, recorder)
    env.reset()
    env.chunk_step(np.full((1, 2, 1), 3, dtype))
    assert_same(recorder.taken, np.float32([3]))


def test_without_auto_reset_plugrl_clients_are_refused_at_the_reset(make):
    env = make(auto_reset=False)
    start_client(env.port, Probe(0))
    with pytest.raises(Unsupported, match=r"auto_reset is false, but .* PlugRL client"):
        env.reset()


def test_it_listens_on_loopback_unless_it_is_protected(make):
    assert make().server.addresses[0].startswith("ws://127.0.0.1:")
    with pytest.raises(BridgeError, match="insecure=True"):
        make(host="0.0.0.0")


def test_it_serves_native_clients_as_rlinf_env_does(closing):
    cfg = {"launcher": Threads(Counter), "auto_reset": False, "group_size": 2, "seed": 4}
    env = closing(PlugRLEnv(cfg, 2))
    assert env.server.status()["filled"] == 2  # launched clients are waited for
    assert (env.action_dim, env.action_space.shape) == (1, (1,))
    env.reset()
    assert env.server.call("get", "last_seed") == [4, 4]
    assert env.chunk_step(np.zeros((2, 4, 1), np.float32))[2].tolist() == [[0, 0, 1, 1]] * 2
    with pytest.raises(BridgeError, match="action_dim is 7, but the clients take 1"):
        PlugRLEnv({"launcher": Threads(Counter), "action_dim": 7})
