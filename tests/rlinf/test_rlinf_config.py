"""RLinfEnv's config, seeds and observations. tests/heavy/test_rlinf.py has RLinf itself."""

import functools
import socket
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from stepwire import BridgeError, BridgeServer
from stepwire.rlinf import PlugRLEnv, RLinfEnv
from stepwire.rlinf._config import Config
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import assert_same, log_rows, warnings_in
from tests.helpers.threads import Threads

IMAGE = spaces.Box(0, 255, (4, 4, 3), np.uint8)
ROBOT = spaces.Dict(
    arm=spaces.Dict(angles=spaces.Box(-1, 1, (2,), np.float64), grip=spaces.Discrete(3)),
    cameras=spaces.Dict(
        front=IMAGE, left=IMAGE, right=IMAGE, tiny=spaces.Box(0, 9, (2, 2, 1), "u1")
    ),
    task=spaces.Text(9),
)


@pytest.fixture
def make(closing):
    def make(env=Counter, num_envs=2, offset=0, instances=1, **cfg):
        return closing(RLinfEnv({"launcher": Threads(env), **cfg}, num_envs, offset, instances))

    return make


def zeros(env, length=1, dim=1):
    return np.zeros((env.num_envs, length, dim), np.float32)


def seeds(env):
    return env.server.call("get", "last_seed")


def test_it_needs_no_rlinf_and_no_keys(closing):
    assert issubclass(PlugRLEnv, RLinfEnv) and "rlinf" not in sys.modules
    env = closing(RLinfEnv(server=BridgeServer(2, launcher=Threads(Counter))))
    observations, _ = env.reset()
    assert list(observations) == ["states", "task_descriptions"]
    assert observations["task_descriptions"] == ["", ""]
    info = env.chunk_step(zeros(env, 3))[4][-1]
    assert info["final_observation"]["states"].tolist() == [[3], [3]]
    assert list(info["final_info"]["episode"]) == ["return", "episode_len", "reward"]
    assert not hasattr(env, "capture_image")  # RLinf probes for such things


def test_a_config_may_hold_attributes(closing):
    env = closing(RLinfEnv(SimpleNamespace(launcher=Threads(Counter), seed=3), 2))
    env.reset()
    assert seeds(env) == [3, 4]


def test_a_misspelt_key_is_pointed_out(caplog):
    Config({"state_key": ["a"], "video_cfg": {}, "max_steps_per_rollout_epoch": 8}, 1, 0, 1)
    assert warnings_in(caplog) == [
        "The env's config has the key 'state_key'. Did you mean 'state_keys'?"
    ]


@pytest.mark.parametrize(
    ("key", "asking", "harmless"),
    [
        ("use_step_penalty", True, False),
        ("reward_mode", "only_success", "raw"),
        ("reward_mode", "default", None),
        ("reward_scale", 0, 1.0),
        ("specific_reset_id", 0, None),
        ("task_id_filter", [0], []),
        ("init_params", {"camera_heights": 256}, {}),
        ("task_suite_name", "libero_10", None),
        ("reset_gripper_open", True, False),
        ("action_space", "12d", spaces.Box(-1, 1, (1,))),
        ("action_space", ["rel_pose_6d", "gripper"], None),
    ],
)
def test_a_key_that_asks_for_what_is_not_done_gets_one_warning(make, caplog, key, asking, harmless):
    make(**{key: harmless}, reward_coef=5, use_rel_reward=True, enable_offload=True)
    assert warnings_in(caplog) == []
    env = make(**{key: asking})
    for _ in range(2):
        env.reset()
        env.chunk_step(zeros(env))
    (warning,) = warnings_in(caplog)
    assert f"RLinf's {key!r}, which stepwire ignores" in warning


@pytest.mark.parametrize(
    ("cfg", "offset", "instances", "listen", "log"),
    [
        ({}, 0, 1, ["ws://127.0.0.1:8800"], "log.csv"),
        ({}, 0, 4, ["ws://127.0.0.1:8800"], "log-0.csv"),
        ({"host": "localhost", "port": 9000}, 3, 4, ["ws://localhost:9003"], "log-3.csv"),
        ({"is_eval": True}, 0, 1, ["ws://127.0.0.1:8900"], "log-eval.csv"),
        ({"is_eval": True, "port": 0}, 1, 2, ["ws://127.0.0.1:0"], "log-eval-1.csv"),
        (
            {"listen": ["tcp://[::1]:70", "ws://[::1]:80"]},
            1,
            2,
            ["tcp://[::1]:71", "ws://[::1]:81"],
            "log-1.csv",
        ),
    ],
)
def test_each_instance_has_its_own_address_and_log(
    monkeypatch, cfg, offset, instances, listen, log
):
    monkeypatch.setenv("PLUGRL_BRIDGES_EPISODE_LOG", "log.csv")
    options = Config(cfg, 1, offset, instances).server_options()
    assert (options["listen"], str(options["episode_log"])) == (listen, log)


def test_beyond_loopback_a_config_needs_a_token():
    def options(**cfg):
        return Config({"host": "0.0.0.0", **cfg}, 1, 0, 1).server_options()

    with pytest.raises(BridgeError, match="Set a token"):
        options()
    assert options(token="secret")["token"] == "secret"
    assert options(insecure=True)["listen"] == ["ws://0.0.0.0:8800"]


def test_a_taken_port_is_explained(closing):
    taken = closing(socket.create_server(("127.0.0.1", 0)))
    with pytest.raises(BridgeError, match="eval envs need other ports"):
        RLinfEnv({"port": taken.getsockname()[1], "is_eval": True})


def test_stages_step_one_after_another(make, tmp_path):
    stages = [make(offset=n, instances=2, episode_log=tmp_path / "log.csv") for n in range(2)]
    for env in stages:
        env.reset()
    assert [seeds(env) for env in stages] == [[0, 1], [2, 3]]
    for env in stages:
        env.chunk_step(zeros(env, 3))
    for number in range(2):
        assert log_rows(tmp_path / f"log-{number}.csv") == [(3, 0, 1, 3.0, 3), (3, 1, 1, 3.0, 3)]


def test_a_group_shares_its_initial_states_and_no_two_groups_do(make):
    cfg = {"num_envs": 4, "instances": 2, "group_size": 2, "seed": 10}
    ranks = [make(offset=rank, **cfg) for rank in range(2)]
    used = []

    def note():
        now = [seed for env in ranks for seed in seeds(env)]
        assert now[::2] == now[1::2]
        used.extend(now[::2])

    for _ in range(2):
        for env in ranks:
            env.reset()
        note()
        for _ in range(2):
            for env in ranks:
                env.chunk_step(zeros(env, 3))
            note()
        for env in ranks:
            env.update_reset_state_ids()
    assert used[:4] == [10, 11, 12, 13]
    assert len(set(used)) == len(used) == 24


def test_without_auto_reset_each_epoch_starts_from_new_states(make):
    env = make(Sampler, 4, auto_reset=False, group_size=2)
    first = env.reset()[0]["states"]
    assert torch.equal(first[0], first[1]) and not torch.equal(first[1], first[2])
    assert torch.equal(env.reset()[0]["states"], first)
    env.update_reset_state_ids()
    assert not (env.reset()[0]["states"] == first).any()
    assert torch.equal(env.reset(seed=0)[0]["states"], first)


def test_step_is_a_chunk_of_one_without_that_axis(make):
    env = make()
    env.reset()
    for seen in (1, 2, 0):
        observations, rewards, terminations, truncations, infos = env.step(torch.zeros(2, 1))
        assert observations["states"].tolist() == [[seen]] * 2 and rewards.tolist() == [1, 1]
        assert terminations.tolist() == [not seen] * 2 and truncations.tolist() == [False] * 2
    assert infos["final_info"]["episode"]["episode_len"].tolist() == [3, 3]


def test_every_part_of_an_observation(make):
    robot = functools.partial(Sampler, ROBOT)
    keys = {"wrist_image_key": ["left", "cameras.right"], "extra_view_image_keys": "tiny"}
    seen = make(robot, verify=True, **keys).reset()[0]
    sent = robot().reset(seed=1)[0]
    cameras = sent["cameras"]
    states = np.concatenate([sent["arm"]["angles"], np.eye(3)[sent["arm"]["grip"]]])
    assert_same(seen["states"][1].numpy(), states.astype(np.float32))
    assert_same(seen["main_images"][1].numpy(), cameras["front"])
    assert_same(seen["wrist_images"][1].numpy(), np.stack([cameras["left"], cameras["right"]]))
    assert_same(seen["extra_view_images"][1].numpy(), cameras["tiny"][None])
    assert seen["task_descriptions"][1] == sent["task"]


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
def test_a_named_image_may_have_any_dtype_and_no_channels(make, shape):
    depth = spaces.Box(0, 1, shape, np.float32)
    robot = functools.partial(Sampler, spaces.Dict(depth=depth, far=depth))
    env = make(robot, image_key="depth", extra_view_image_keys="far", verify=True)
    seen, sent = env.reset()[0], robot().reset(seed=1)[0]
    assert "states" not in seen
    assert_same(seen["main_images"][1].numpy(), sent["depth"])
    assert_same(seen["extra_view_images"][1].numpy(), sent["far"][None])


def test_a_wrapper_s_search_for_an_attribute_ends_here(make):
    env = make()
    assert env.get_wrapper_attr("offload") == env.offload
    with pytest.raises(AttributeError, match="capture_image"):
        env.get_wrapper_attr("capture_image")


def test_the_config_can_give_the_task(make):
    assert make(task_description="swing up").reset()[0]["task_descriptions"] == ["swing up"] * 2


class Lucky(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.t == 2}


def test_success_is_reported_as_in_rlinf(make):
    env = make(Lucky, 1)
    env.reset()
    episodes = [env.chunk_step(zeros(env))[4][-1] for _ in range(4)]
    episodes = [info.get("final_info", info)["episode"] for info in episodes]
    assert [each["success_once"].item() for each in episodes] == [False, True, True, False]
    assert [each["success_at_end"].item() for each in episodes] == [False, True, False, False]


def test_actions_are_clipped_only_if_the_config_says_so(make):
    for cfg, taken in (({}, 7), ({"action_high": 0.5}, 0.5), ({"action_low": [8]}, 8)):
        env = make(num_envs=1, action_dim=1, **cfg)
        env.reset()
        env.chunk_step(torch.full((1, 1, 1), 7, dtype=torch.bfloat16))
        assert_same(env.server.call("get", "last_action"), [np.array([taken], np.float32)])


def test_a_flat_action_fills_any_numeric_space(make):
    space = spaces.Dict(move=spaces.Box(-1, 1, (2, 1)), tool=spaces.Discrete(4))
    env = make(functools.partial(Sampler, None, space, 0), 1)
    env.reset()
    env.chunk_step(np.array([[[0.5, -0.5, 3]]], np.float32))
    taken = {"move": np.array([[0.5], [-0.5]], np.float32), "tool": np.int64(3)}
    assert_same(env.server.call("get", "history")[0][-1][1], taken)
    with pytest.raises(ValueError, match="tool"):
        env.chunk_step(np.array([[[0, 0, 1.5]]], np.float32))


@pytest.mark.parametrize("shape", [(2, 1), (3, 1, 1), (2, 1, 2), (2, 0, 1)])
def test_actions_of_the_wrong_shape_lose_nothing(make, shape):
    env = make()
    env.reset()
    with pytest.raises(ValueError, match=r"not \(2, chunk, 1\)"):
        env.chunk_step(np.zeros(shape, np.float32))
    assert env.chunk_step(zeros(env))[0][-1]["states"].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("cfg", "said"),
    [
        ({"action_dim": 7}, r"action_dim is 7, but the clients take 3: Box\(-1.0, 1.0, \(3,\)"),
        ({"state_keys": ["legs"]}, r"state_keys names 'legs'.*send: 'arm.angles' float64 \(2,\)"),
        ({"image_key": "top"}, r"image_key names 'top'.*'cameras.front' uint8 \(4, 4, 3\)"),
        ({"image_key": "angles"}, "image_key names 'angles', which cannot be"),
        ({"image_key": None}, "image_key must say which"),
        ({"image_key": ["left", "right"]}, "image_key must name one"),
        ({"wrist_image_key": ["left", "tiny"]}, "wrist_image_key must name single images of one"),
        ({"state_keys": [], "image_key": []}, "nothing to see"),
        ({"state_keys": {"a": 1}}, "state_keys must be a name or a list"),
        ({"action_low": [0, 0]}, "action_low must be a number or a list of 3"),
        ({"action_low": 1, "action_high": 0}, "must not be above action_high"),
        ({"group_size": 3}, r"group_size \(3\) must divide the 2 envs"),
        ({"auto_reset": "no"}, "auto_reset must be true or false"),
        ({"use_rel_reward": "no"}, "use_rel_reward must be true or false"),
        ({"reward_coef": "5"}, "reward_coef must be a finite number"),
        ({"reward_coef": float("nan")}, "reward_coef must be a finite number"),
        ({"max_episode_steps": 0}, "max_episode_steps must be a whole number"),
        ({"launch": {"id": "Pendulum-v1"}}, "launch must be an env's name"),
    ],
)
def test_a_config_that_cannot_work_is_refused_at_the_start(make, tmp_path, cfg, said):
    log = tmp_path / "log.csv"
    with pytest.raises((BridgeError, ValueError), match=said):
        make(functools.partial(Sampler, ROBOT), **{"image_key": "front", "episode_log": log, **cfg})
    make(episode_log=log)  # nothing is left to hold the log


def test_a_client_that_runs_no_chunks_is_refused_for_them(make):
    def batched():
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        return gymnasium.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)

    with pytest.raises(BridgeError, match=r"action_horizon is 2, but client .* cannot run a chunk"):
        make(batched, action_horizon=2)
    env = make(batched)
    env.reset()
    assert env.chunk_step(zeros(env))[1].tolist() == [[1], [1]]
