"""What people put on top of an SB3 VecEnv gives what it gives on DummyVecEnv."""

import sys
from functools import partial

import ale_py
import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from stepwire import BridgeError, RemoteError, Unsupported
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import ROOT, STEPWIRE, address, assert_same, log_rows, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import SEED, Costly, Gadget, listening, plugrl_server, small

ON_POLICY = {"n_steps": 16, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 40, "buffer_size": 1000, "batch_size": 8}
GADGETS = [partial(Gadget, length) for length in (2, 3, 4)]

pytestmark = pytest.mark.filterwarnings("ignore:.*(is not wrapped|not of the same type)")


@pytest.fixture
def pair(closing):
    """`pair(factories)` is the bridge, with two clients, and DummyVecEnv."""

    def make(factories, **options):
        bridge = closing(BridgeVecEnv(launcher=Threads(factories, 2), **options))
        return bridge, closing(DummyVecEnv(factories))

    return make


@pytest.fixture(params=["native", "plugrl"])
def pair_of(request, pair, closing):
    """`pair_of(env_id)` is the same for two registered envs, in each dialect."""

    def make(env_id):
        factories = [partial(gymnasium.make, env_id)] * 2
        if request.param == "native":
            return pair(factories)
        return closing(BridgeVecEnv(plugrl_server(env_id, 2, SEED))), DummyVecEnv(factories)

    return make


def agree(envs, run):
    ours, theirs = map(run, envs)
    assert_same(ours, theirs)
    return ours


def episodes(model):
    found = [(round(float(each["r"]), 3), int(each["l"])) for each in model.ep_info_buffer]
    assert found, "no episode ended, so the run shows too little"
    return found


def test_calls_give_what_dummy_vec_env_gives(pair):
    def run(env):
        env.reset()
        env.step(np.zeros((3, 1), np.float32))
        env.set_attr("reward", [1, 2, 3], indices=[0, 2])
        env.set_attr("fresh", np.arange(2))
        return [
            *(env.get_attr("length", which) for which in (None, 1, -1, [2, 0, 2], range(2), [])),
            *map(env.get_attr, ("reward", "fresh", "action_space", "metadata")),
            env.env_method("echo", 1, (2.5, None), indices=[2, 1], deep={"a": np.ones(2)}),
            env.get_attr("echo")[1]("late"),
            [env.has_attr("echo"), env.has_attr("action_masks"), env.render_mode],
            [env.get_images(), env.render(), env.metadata],
        ]

    assert agree(pair(GADGETS), run)[3] == [4, 2, 4]


def test_calls_see_through_wrappers_as_dummy_vec_env_s_do(pair):
    def run(env):
        env.set_attr("length", 9)  # SB3 sets the outermost layer only
        kinds = Monitor, gymnasium.wrappers.TimeLimit, gymnasium.Wrapper
        return [*map(env.env_is_wrapped, kinds), env.get_attr("length"), env.env_method("echo")]

    limited = partial(gymnasium.wrappers.TimeLimit, max_episode_steps=5)
    factories = [Gadget, lambda: limited(Gadget()), lambda: limited(Monitor(Gadget()))]
    assert agree(pair(factories), run)[0] == [False, False, True]


def test_wrappers_are_seen_inside_a_client_s_async_vector_env(closing):
    limited = partial(gymnasium.wrappers.TimeLimit, max_episode_steps=5)
    factories = [Gadget, lambda: limited(Gadget()), lambda: limited(Monitor(Gadget()))]
    batch = partial(gymnasium.vector.AsyncVectorEnv, factories, autoreset_mode="SameStep")
    ours, theirs = closing(BridgeVecEnv(3, launcher=Local(batch, 1))), DummyVecEnv(factories)
    for kind in Monitor, gymnasium.wrappers.TimeLimit, gymnasium.Wrapper:
        assert ours.env_is_wrapped(kind) == theirs.env_is_wrapped(kind)
    assert ours.env_is_wrapped(Monitor, indices=[2, 1]) == [True, False]


def test_a_call_that_fails_says_why_and_the_run_goes_on(pair):
    env = pair(GADGETS)[0]
    env.reset()
    for attempt, error, complaint in (
        (lambda: env.get_attr("absent"), AttributeError, "absent"),
        (lambda: env.env_method("absent"), AttributeError, "absent"),
        (lambda: env.env_method("fail", indices=1), RemoteError, "(?s)slot 1.*the gadget broke"),
        (lambda: env.get_attr("unwrapped"), RemoteError, "Gadget"),
        (lambda: env.set_attr("hook", print), TypeError, "cannot travel"),
        (lambda: env.get_attr("length", 3), IndexError, None),
        (lambda: env.get_attr("_np_random"), BridgeError, "underscore"),
        (lambda: env.set_attr("__class__", 1), BridgeError, "underscore"),
        (lambda: env.env_method("__init__"), BridgeError, "underscore"),
    ):
        with pytest.raises(error, match=complaint):
            attempt()
    assert env.step(np.zeros((3, 1)))[0].tolist() == [[1], [1], [1]]


def test_envs_that_sb3_rejects_leave_no_server_behind(closing):
    where = address("shm" if sys.platform == "linux" else "tcp")
    with pytest.raises(AssertionError, match="render_mode"):
        BridgeVecEnv(listen=where, launcher=Threads([Gadget, Counter]))
    assert closing(BridgeVecEnv(listen=where, launcher=Threads([Gadget]))).num_envs == 1


@pytest.mark.parametrize(
    ("env_id", "algorithm", "steps"),
    [
        ("CartPole-v1", A2C, 100),
        ("CartPole-v1", partial(DQN, **OFF_POLICY), 100),
        ("Pendulum-v1", partial(SAC, **OFF_POLICY, train_freq=32), 420),
    ],
    ids=["A2C", "DQN", "SAC"],
)
def test_an_algorithm_ends_with_the_same_weights(pair_of, env_id, algorithm, steps):
    agree(pair_of(env_id), lambda env: weights(small(algorithm, env).learn(steps)))


def test_her_computes_its_rewards_remotely(pair):
    def run(env):
        her = {"replay_buffer_class": HerReplayBuffer}
        her["replay_buffer_kwargs"] = {"copy_info_dict": True}
        return weights(small(DQN, env, "MultiInputPolicy", **her, **OFF_POLICY).learn(120))

    agree(pair([partial(BitFlippingEnv, 4)] * 2), run)


def test_maskable_ppo_fetches_its_masks_remotely(pair):
    def run(env):
        return weights(small(MaskablePPO, env, **ON_POLICY).learn(64))

    class Masked(InvalidActionEnvDiscrete):
        def _choose_next_state(self):  # from the env's own generator, not numpy's global one
            self.state = self.np_random.integers(self.action_space.n)
            self.invalid_actions = [(self.state + 1) % 5, (self.state + 2) % 5]

    agree(pair([partial(Masked, 5, 10, 2)] * 2), run)


def test_vec_normalize_frame_stack_and_monitor(pair_of):
    def run(env):
        wrapped = VecNormalize(VecFrameStack(VecMonitor(env), 3))
        model = small(PPO, wrapped, **ON_POLICY).learn(128)
        return weights(model), wrapped.obs_rms.mean, wrapped.ret_rms.var, episodes(model)

    agree(pair_of("CartPole-v1"), run)


def test_vec_normalize_on_a_dict_with_an_image_can_be_saved_and_loaded(pair, tmp_path):
    def run(env):
        wrapped = VecNormalize(env, norm_obs_keys=["vec"])
        model = small(PPO, wrapped, "MultiInputPolicy", **ON_POLICY).learn(32)
        wrapped.save(tmp_path / "stats")
        return weights(model), VecNormalize.load(tmp_path / "stats", env).obs_rms["vec"].mean

    agree(pair([partial(Sampler, SimpleMultiObsEnv().observation_space)] * 2), run)


@pytest.mark.parametrize("wrap", [Monitor, lambda env: env], ids=["monitor", "bare"])
def test_evaluate_policy_and_eval_callback(pair, wrap, tmp_path):
    factories = [lambda: wrap(gymnasium.make("CartPole-v1"))] * 2

    def run(envs):
        env, judge = envs
        judge.seed(1)
        callback = EvalCallback(judge, eval_freq=16, n_eval_episodes=3, log_path=tmp_path)
        model = small(PPO, env, **ON_POLICY).learn(64, callback)
        returns, lengths = evaluate_policy(model, env, 4, return_episode_rewards=True)
        scores = np.array([*callback.evaluations_results, returns[:3], lengths[:3]], float)
        return weights(model), scores

    assert agree(zip(pair(factories), pair(factories), strict=True), run)[1].shape == (4, 3)


def test_a_first_evaluation_is_exact_in_both_dialects(pair_of):
    def run(judge):
        judge.seed(SEED)
        callback = EvalCallback(judge, eval_freq=5, n_eval_episodes=4)
        small(A2C, gymnasium.make("CartPole-v1")).learn(5, callback)
        return callback.last_mean_reward

    assert agree(pair_of("CartPole-v1"), run) > 5


def test_vec_video_recorder_films_the_same_frames(pair, tmp_path):
    def run(env):
        folder = tmp_path / type(env).__name__
        recorder = VecVideoRecorder(env, str(folder), lambda step: step == 0, video_length=4)
        recorder.reset()
        for _ in range(4):
            recorder.step(np.zeros((3, 1), np.float32))
        recorder.close()
        (video,) = folder.glob("*.mp4")
        about, *frames = imageio_ffmpeg.read_frames(str(video))
        return about["fps"], frames

    fps, frames = agree(pair(GADGETS), run)
    assert (fps, len(set(frames))) == (12, 5)


def test_what_needs_a_call_is_refused_for_a_plugrl_client(closing):
    env = closing(BridgeVecEnv(plugrl_server("CartPole-v1", 2, 0)))
    for attempt in (env.get_images, lambda: small(MaskablePPO, env, **ON_POLICY).learn(1)):
        with pytest.raises(Unsupported, match="PlugRL"):
            attempt()


@pytest.mark.parametrize("own", [5, None, {"r": "high", "l": 1, "t": 1}, {"r": np.ones(2)}])
def test_an_env_s_own_episode_is_kept_from_ppo(closing, own):
    env = closing(BridgeVecEnv(num_envs=2, launcher=Threads(partial(Costly, own))))
    model = small(PPO, env, **ON_POLICY).learn(32)
    assert episodes(model) == [(3.0, 3)] * 10
    assert list(model.ep_success_buffer) == [True] * 10
    assert_same(env.step(np.zeros((2, 1)))[3][0]["client_episode"], own)


def test_an_env_s_own_return_and_length_stand(closing):
    launcher = Threads(partial(Costly, {"r": 99.0, "l": 7}))
    model = small(PPO, closing(BridgeVecEnv(num_envs=2, launcher=launcher)), **ON_POLICY).learn(32)
    assert set(episodes(model)) == {(99.0, 7)}


def test_make_vec_env_with_mujoco_in_client_processes(closing):
    def run(kind):
        env = closing(make_vec_env("Hopper-v5", 2, SEED, vec_env_cls=kind))
        model = small(PPO, env, **ON_POLICY).learn(96)
        return weights(model), episodes(model)

    agree([lambda factories: BridgeVecEnv(launcher=Local(factories, 1)), DummyVecEnv], run)


def test_atari_with_a_cnn_reports_games_and_not_lives(pair, tmp_path):
    def breakout():
        gymnasium.register_envs(ale_py)
        game = gymnasium.make("BreakoutNoFrameskip-v4", max_episode_steps=400)
        return AtariWrapper(Monitor(game), screen_size=36)

    def run(env):
        model = small(PPO, VecFrameStack(env, 4), "CnnPolicy", **ON_POLICY).learn(256)
        return weights(model), episodes(model)

    games = agree(pair([breakout] * 2, episode_log=tmp_path / "lives"), run)[1]
    assert len(log_rows(tmp_path / "lives")) > len(games)


def test_the_example_learns_from_both_dialects_at_once(spawn, tmp_path):
    example = sys.executable, "-u", ROOT / "examples" / "sb3_ppo.py"
    flags = "--num-envs", 2, "--steps", 512, "--episode-log", "log", "--action-box", -2, 2, 1
    trainer = spawn(*example, "--listen", address("ws"), *flags, "--save", "ppo", cwd=tmp_path)
    where = listening(trainer)
    peer = (
        sys.executable,
        ROOT / "tests" / "helpers" / "plugrl_client.py",
        where,
        "--env",
        "Pendulum-v1",
    )
    clients = spawn(*peer), spawn(*STEPWIRE, "client", "Pendulum-v1", "--connect", where)
    output = trainer.communicate()[0]
    assert [each.wait() for each in (trainer, *clients)] == [0, 0, 0], output
    assert [(row[:3], row[4]) for row in log_rows(tmp_path / "log")] == [
        ((200, slot, 1), 200) for slot in (0, 1)
    ]
    assert PPO.load(tmp_path / "ppo").use_sde
