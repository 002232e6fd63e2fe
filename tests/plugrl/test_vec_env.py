"""`PlugRLVecEnv` and the server, as a program for the plugrl-bridges package uses them."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward

import stepwire
from stepwire import BridgeServer
from stepwire.sb3 import BridgeVecEnv, PlugRLVecEnv
from tests.helpers.envs import Counter
from tests.helpers.plugrl_client import AtariLike, Camera, Probe, start_client
from tests.helpers.support import assert_same
from tests.helpers.threads import Threads
from tests.plugrl.by_hand import ACTIONS, PROBE

EYE = spaces.Box(0, 255, (4, 6, 3), np.uint8)
BOTH = spaces.Dict(eye=EYE, obs=spaces.Box(-np.inf, np.inf, (2,), np.float32))


@pytest.fixture
def make(closing, monkeypatch):
    """The constructor waits, so the client starts as soon as the adapter's own server listens."""

    def make(kind, *envs, **options):
        opened = BridgeServer.__init__

        def join_when_open(server, **options):
            opened(server, **options)
            start_client(closing(server).bound_port, *envs)

        monkeypatch.setattr(BridgeServer, "__init__", join_when_open)
        return kind(num_envs=len(envs), **{"port": 0, "action_space": ACTIONS, **options})

    return make


@pytest.mark.parametrize("states", [("obs",), ["not sent"]])
def test_with_both_keys_it_gives_the_image_alone(make, states):
    env = make(PlugRLVecEnv, Camera(0), state_keys=states, image_key="eye")
    assert (env.observation_space, env.state_keys, env.image_key) == (EYE, list(states), "eye")
    assert_same(env.reset()[0], Camera(0).reset()[0]["images"]["eye"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (PlugRLVecEnv, {"image_key": ["eye"]}),
        (PlugRLVecEnv, {"image_key": "eye", "observation_space": BOTH}),
        (BridgeVecEnv, {"image_key": "eye"}),
    ],
)
def test_a_dict_can_still_be_had(make, kind, options):
    env = make(kind, Camera(0), state_keys=["obs"], **options)
    assert env.observation_space == BOTH
    assert env.reset()["obs"].tolist() == [[0, 0.5]]


class Thirds(Probe):
    def step(self, action):
        self.taken = action
        seen, _, *rest = super().step(action)
        return seen, 1 / 3e3, *rest


def test_the_episode_statistics_are_the_bridge_s_own(make):
    env = make(PlugRLVecEnv, Thirds(0), Thirds(1), **PROBE)
    env.reset()
    infos = [env.step(np.zeros((2, 2)))[3] for _ in range(3)]
    assert [["episode" in info for info in step] for step in infos] == [[0, 0], [0, 0], [1, 0]]
    episode = infos[2][0]["episode"]
    assert_same(episode, {"r": 1 / 3e3 + 1 / 3e3 + 1 / 3e3, "l": 3, "t": float(episode["t"])})
    assert list(infos[2][0]["client_episode"]) == ["r", "l", "s", "mask", "mean_success_rate"]


def test_bridge_vec_env_keeps_the_client_s_statistics(make):
    env = make(BridgeVecEnv, Probe(0), **PROBE)
    env.reset()
    *_, (info,) = [env.step(np.zeros((1, 2)))[3] for _ in range(3)]
    assert list(info["episode"]) == ["r", "l", "s", "mask", "mean_success_rate"]


def test_a_native_env_keeps_its_own_statistics(closing):
    def doubled():
        return TransformReward(RecordEpisodeStatistics(Counter()), lambda reward: 2 * reward + 1)

    episodes = []
    for kind in (BridgeVecEnv, PlugRLVecEnv):
        env = closing(kind(num_envs=1, launcher=Threads(doubled)))
        env.reset()
        *_, (info,) = [env.step(np.ones((1, 1), np.float32))[3] for _ in range(3)]
        episodes.append((info["episode"]["r"], list(info)))
    assert episodes[0] == episodes[1]


@pytest.mark.parametrize(("kind", "dtype"), [(PlugRLVecEnv, "f4"), (BridgeVecEnv, "f8")])
def test_actions_of_a_float32_box_go_as_float32_and_unclipped(make, kind, dtype):
    env = make(kind, probe := Thirds(0), **PROBE)
    env.reset()
    env.step(np.array([[0.1, 30]]))
    assert_same(probe.taken, np.array([0.1, 30], dtype))


@pytest.mark.parametrize(("flat", "taken"), [(False, np.int64(3)), (True, np.float32([3]))])
def test_a_discrete_action_is_flat_only_when_asked(make, flat, taken):
    game = AtariLike(0)
    game.action_shape, seen = taken.shape, []
    game.step = lambda action, step=game.step: seen.append(action) or step(action)
    env = make(
        PlugRLVecEnv, game, image_key="0", action_space=spaces.Discrete(4), flat_actions=flat
    )
    env.reset()
    env.step(np.array([3]))
    assert_same(seen, [taken])


def test_the_server_names_its_host_and_ports_and_its_loss(closing):
    free = closing(BridgeServer(1, **PROBE))
    assert (free.host, free.port) == ("127.0.0.1", 0)
    client, port = start_client(free.bound_port, Probe(0)), free.bound_port
    free.reset()
    free.close()
    assert client.result(30) == "stop"
    named = closing(BridgeServer(1, host="localhost", port=port))
    assert (named.host, named.port, named.bound_port) == ("localhost", port, port)
    assert stepwire.server.ClientLost is stepwire.ClientLost
