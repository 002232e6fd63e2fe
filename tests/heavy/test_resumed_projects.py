"""Whole SB3 projects that are killed, with many kinds of evaluation env and algorithm."""

import random
import signal
import subprocess
import sys
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, LogEveryNTimesteps
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from stepwire.sb3 import BridgeVecEnv, resume
from tests.helpers import whole_project
from tests.helpers.faults import kill
from tests.helpers.projects import SHORT, Killed, Passive, Script, evaluation, files, noisy, seeded
from tests.helpers.resuming import PENDULUM
from tests.helpers.support import pids
from tests.helpers.threads import Threads

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:stable_baselines3", "ignore:rich is")


@pytest.mark.timeout(600)
def test_a_project_that_is_killed_three_times_leaves_the_files_of_the_in_process_run(tmp_path):
    def run(folder, *kill):
        command = [sys.executable, whole_project.__file__, tmp_path / folder, *map(str, kill)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == (-signal.SIGKILL if kill and kill[0] > 0 else 0), done.stderr
        return int(done.stdout)

    chance = random.Random(0)
    moments = [chance.randrange(start, start + 400, 2) for start in (500, 1300, 2100)]
    starts = [run("ours", moment, chance.random() / 20) for moment in (*moments, -1)]
    assert starts == sorted(set(starts))
    run("theirs")
    ours, theirs = files(tmp_path / "ours/out"), files(tmp_path / "theirs/out")
    assert list(ours) == list(theirs)
    assert [name for name in theirs if ours[name] != theirs[name]] == []
    assert all(theirs[name] for name in ("monitor/1.monitor.csv", "tb/PPO_0", "best_model.zip"))


def monitored(path):
    return Monitor(SHORT(), str(path))


def test_a_plain_monitor_s_file_outlives_a_killed_client(tmp_path, closing, caplog):
    ours = BridgeVecEnv([partial(monitored, tmp_path / "ours")], "fork", on_client_lost="replay")
    for env in closing(ours), closing(DummyVecEnv([partial(monitored, tmp_path / "theirs")])):
        env.seed(0)
        env.reset()
        for step in range(30):
            env.step(np.zeros((1, 1), np.float32))
            if env is ours and step == 17:
                kill(pids(ours.server)[0])
    found, lines = files(tmp_path), (tmp_path / "ours.monitor.csv").read_text().splitlines()
    assert found["ours.monitor.csv"] == found["theirs.monitor.csv"] and len(lines) == 8
    assert lines[0].startswith('#{"t_start"') and "override_existing" not in caplog.text


class Dying(Passive):
    """Stops a resumed run after its files are emptied, and before it has saved anything."""

    def _on_training_start(self):
        raise Killed


def test_a_run_that_dies_while_it_resumes_loses_nothing(tmp_path):
    def callbacks(out, model, more=()):
        model.set_logger(configure(str(out), ["csv", "tensorboard"]))
        return [evaluation(seeded(monitored(out / "eval")), out), *more], list

    learn = {"log_interval": 1, "progress_bar": True}
    script = Script(callbacks, make=lambda: Monitor(PENDULUM()), learn=learn)
    script.stop(tmp_path / "ours", 90)
    script._replace(callbacks=partial(callbacks, more=[Dying()])).stop(tmp_path / "ours", 0, 0)
    ours, theirs = script.ends(tmp_path, stops=())
    assert ours == theirs


class Normalising(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(4), nn.Dropout(0.5))


class LessDropout(Passive):
    def _on_rollout_end(self):
        self.model.q_net.features_extractor.flatten[2].p *= 0.9


def test_batch_norm_s_statistics_and_a_changed_dropout_come_back(tmp_path):
    def algorithm(*args, policy_kwargs, **settings):
        return DQN(*args, policy_kwargs={"features_extractor_class": Normalising}, **settings)

    algorithm.__name__, algorithm.load = "DQN", DQN.load
    settings = {**OFF_POLICY, "target_update_interval": 10}
    script = Script(lambda *_: ([LessDropout()], list), algorithm, POLE, lambda _: settings)
    ours, theirs = script.ends(tmp_path)
    assert ours == theirs


ELSEWHERE = {
    "SubprocVecEnv": lambda make: SubprocVecEnv([make], "fork"),
    "a bridge": lambda make: BridgeVecEnv([make], "fork"),
    "a bridge with checkpoints": lambda make: BridgeVecEnv([make], "fork", checkpoints=True),
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_an_evaluation_env_in_another_process_is_restored(name, tmp_path, closing):
    def callbacks(out, model, seed=1):
        held_out = closing(ELSEWHERE[name](partial(monitored, out / "eval")))
        if seed:
            held_out.seed(seed)
        return [evaluation(held_out, out)], list

    ours, theirs = Script(callbacks).ends(tmp_path, stops=[70])
    assert ours == theirs and len(ours["eval.monitor.csv"]) == 20

    unseeded = Script(partial(callbacks, seed=None), every=64)
    unseeded.run(tmp_path)
    undisturbed = files(tmp_path / "out")
    unseeded.run(tmp_path)
    assert files(tmp_path / "out") == undisturbed


def test_an_evaluation_bridge_s_episode_log_has_each_episode_once(tmp_path, closing):
    def callbacks(out, model):
        held_out = closing(BridgeVecEnv(1, launcher=Threads(SHORT), episode_log=out / "log.csv"))
        held_out.seed(1)
        return [evaluation(held_out, out)], list

    ours, theirs = Script(callbacks).ends(tmp_path)
    assert ours.pop("log.csv.undone") and ours == theirs


def pong():
    gymnasium.register_envs(ale_py)
    return gymnasium.make("ALE/Pong-v5", obs_type="ram", max_episode_steps=30)


SIMULATORS = {"MuJoCo": partial(gymnasium.make, "HalfCheetah-v5", 30), "Atari": pong}


class Playing(Passive):
    """Never resets its env, so a checkpoint finds that in mid-episode."""

    def __init__(self, env):
        super().__init__()
        self.env, self.seen = seeded(env).unwrapped, []
        self.env.action_space.seed(0)

    def _on_step(self):
        self.seen.append(self.env.step(self.env.action_space.sample())[0].tobytes())
        return True


@pytest.mark.parametrize("name", SIMULATORS)
def test_a_simulator_whose_pickle_has_no_state_is_restored(name, tmp_path):
    def callbacks(out, model):
        playing = Playing(SIMULATORS[name]())
        return [playing], lambda: playing.seen

    ours, theirs = Script(callbacks).ends(tmp_path, stops=[70])
    assert ours == theirs


class Demonstrating(Passive):
    """Fills the replay buffer when it starts, and lowers the exploration noise as it goes."""

    def _on_training_start(self):
        self.buffer, self.noise = self.model.replay_buffer, self.model.action_noise
        zeros = np.zeros((2, *self.model.observation_space.shape))
        self.buffer.add(zeros, zeros, np.zeros((2, 1)), np.ones(2), np.zeros(2), [{}, {}])

    def _on_rollout_end(self):
        for each in self.noise.noises if self.noise else ():
            each._sigma = each._sigma * 0.99


def noise():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


OFF_POLICY = {"buffer_size": 80, "learning_starts": 20, "batch_size": 8, "train_freq": 4}
POLE = partial(gymnasium.make, "CartPole-v1", 20)
ALGORITHMS = {
    TD3: (PENDULUM, lambda: {**OFF_POLICY, "action_noise": noise()}),
    SAC: (PENDULUM, lambda: {**OFF_POLICY, "n_steps": 3}),
    TQC: (PENDULUM, lambda: OFF_POLICY),
    CrossQ: (PENDULUM, lambda: OFF_POLICY),
    QRDQN: (POLE, lambda: {**OFF_POLICY, "target_update_interval": 10}),
    TRPO: (PENDULUM, lambda: {"n_steps": 8, "batch_size": 16}),
    RecurrentPPO: (POLE, lambda: {"n_steps": 8, "n_epochs": 1, "policy": "MlpLstmPolicy"}),
    MaskablePPO: (POLE, lambda: {"n_steps": 8, "n_epochs": 1}),
}


class Masking(gymnasium.Wrapper):
    def action_masks(self):
        return [True, self.unwrapped.state[0] < 0.02]


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: algorithm.__name__)
def test_each_algorithm_s_project_ends_as_the_undisturbed_one(algorithm, tmp_path):
    bare, settings = ALGORITHMS[algorithm]

    def make():
        return Masking(Monitor(bare()))

    def callbacks(out, model):
        model.set_logger(configure(str(out), ["csv"]))
        found = [LogEveryNTimesteps(30), CheckpointCallback(25, out)]
        if algorithm is MaskablePPO:
            found.append(
                MaskableEvalCallback(seeded(make()), eval_freq=20, log_path=out, verbose=0)
            )
        else:
            found.append(evaluation(seeded(make()), out, eval_freq=20))
        return [*found, *([Demonstrating()] if "buffer_size" in settings() else [])], list

    ours, theirs = Script(callbacks, algorithm, make, lambda _: settings()).ends(tmp_path)
    assert ours == theirs


HER = {**OFF_POLICY, "policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
SMALLER = {"optimize_memory_usage": True}
NEW_EPISODES = {
    "an LSTM": (RecurrentPPO, POLE, ALGORITHMS[RecurrentPPO][1]()),
    "three-step returns": (SAC, PENDULUM, {**OFF_POLICY, "n_steps": 3}),
    "a smaller buffer": (
        SAC,
        PENDULUM,
        {**OFF_POLICY, **SMALLER, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ),
    "HER": (DQN, partial(BitFlippingEnv, 6, max_steps=7), HER),
}


@pytest.mark.parametrize("name", NEW_EPISODES)
def test_after_new_episodes_the_model_its_buffer_and_its_wrappers_agree(name, tmp_path, closing):
    algorithm, make, settings = NEW_EPISODES[name]

    def wrap(env, _):
        return env if name == "HER" else VecNormalize(VecFrameStack(env, 2))

    script = Script(
        lambda *_: ([], list), algorithm, partial(noisy, make), lambda _: settings, wrap
    )
    script.stop(tmp_path, 70)
    env = wrap(closing(script.bridge()), None)
    model = resume(algorithm, tmp_path / "run.zip", env, envs="reset")
    assert model.num_timesteps == 64 and model._last_episode_starts.all()
    if name != "HER":
        older, newer = np.split(model._last_original_obs, 2, axis=1)
        assert not older.any() and newer.all() and not env.returns.any()
        assert np.array_equal(model._last_obs, env.normalize_obs(model._last_original_obs))
        first = DummyVecEnv([make] * 2)
        first.seed(model.seed)
        assert not np.array_equal(newer, first.reset())
    if buffer := getattr(model, "replay_buffer", None):
        assert buffer.dones[buffer.pos - 1].all()
        assert buffer.timeouts[buffer.pos - 1].any() == buffer.handle_timeout_termination
        assert name != "HER" or buffer.ep_length[: buffer.pos].all()
    assert model.learn(64, reset_num_timesteps=False).num_timesteps == 128
