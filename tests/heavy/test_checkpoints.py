"""Resumed Stable-Baselines3 runs end as the undisturbed in-process run does."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from tests.helpers.faults import kill
from tests.helpers.manual import example
from tests.helpers.resuming import ENVS, NORMALISED_PPO, PENDULUM, SHORT_ROLLOUTS, Run, falling
from tests.helpers.support import pids, weights

CARTPOLE = partial(gymnasium.make, "CartPole-v1")
OFF_POLICY = {"buffer_size": 300, "learning_starts": 200, "batch_size": 16}
Q_LEARNING = {
    **OFF_POLICY,
    "target_update_interval": 52,
    "exploration_fraction": 0.8,
    "learning_rate": falling,
}
KILLED = {
    "PPO with VecNormalize": NORMALISED_PPO._replace(total=3072, every=250),
    "DQN": Run(DQN, CARTPOLE, Q_LEARNING, total=3072, every=250),
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(name, folder, clients, moment=None, delay=None):
    """A trainer's whole process. It is killed `delay` seconds after the timestep `moment`.

    Without a delay, it is killed in the next save, just before the new file is to replace the old.
    """
    run, path, timers = KILLED[name], folder / "run.zip", []

    def each_step(*_):
        if moment and model.num_timesteps >= moment and not timers:
            timers.append(threading.Timer(delay, die))
            if delay is None:
                os.replace = lambda *_: die()
            else:
                timers[0].start()
        return True

    with contextlib.closing(run.bridge(clients, episode_log=folder / "log.csv")) as env:
        model = run.resume(path, env) if path.exists() else run.start(env)
        with (folder / "starts").open("a") as starts:
            print(model.num_timesteps, file=starts)
        (folder / "weights").write_bytes(run.learn(model, path, ConvertCallback(each_step)))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", KILLED)
def test_a_trainer_that_is_killed_five_times_ends_as_the_in_process_run(name, tmp_path):
    # Each trainer is forked from a process that has imported torch, and has done nothing else.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stable_baselines3", "sb3_contrib", "torch._dynamo"])

    def exit_code(*arguments):
        trainer = context.Process(target=train, args=(name, tmp_path, *arguments))
        trainer.start()
        try:
            trainer.join(120)
            return trainer.exitcode
        finally:
            trainer.kill()

    chance = random.Random(name)
    for index, moment in enumerate(sorted(chance.sample(range(ENVS, 2500), 5))):
        delay = None if index == 2 else chance.random() / 100
        assert exit_code(chance.choice([1, 2]), moment, delay) == -signal.SIGKILL
    assert exit_code(2) == 0
    ours = (tmp_path / "weights").read_bytes(), (tmp_path / "log.csv").read_bytes().decode()
    assert ours == KILLED[name].in_process()
    assert len(set((tmp_path / "starts").read_text().split())) >= 3
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"run.zip", "log.csv", "log.csv.undone", "starts", "weights"}


class Dots(gymnasium.Env):
    """Images with their channels last, which SB3 transposes. `harder` lowers the rewards."""

    observation_space = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = spaces.Discrete(2)
    level = 0

    def harder(self):
        self.level += 1

    def _observe(self):
        return self.np_random.integers(0, 256, (6, 6, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        ends = bool(self.np_random.random() < 0.1)
        return self._observe(), float(action - self.level), ends, False, {}


class Curriculum(BaseCallback):
    def _on_rollout_start(self):
        self.training_env.env_method("harder")

    def _on_step(self):
        return True


class Fading(VecEnvWrapper):
    """Has state, and something that cannot be pickled."""

    def __init__(self, venv):
        super().__init__(venv)
        self.lock, self.scale = threading.Lock(), 1.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        self.scale *= 0.99
        return observations, rewards * self.scale, *rest

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
HER = {**Q_LEARNING, "policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
STOPPED = {
    "SAC with gSDE": Run(SAC, PENDULUM, {**OFF_POLICY, "use_sde": True}, VecNormalize),
    "TD3 with action noise": Run(TD3, PENDULUM, {**OFF_POLICY, "action_noise": NOISE}),
    "PPO with gSDE": Run(PPO, PENDULUM, {**SHORT_ROLLOUTS, "use_sde": True}),
    "an LSTM": Run(RecurrentPPO, PENDULUM, {**SHORT_ROLLOUTS, "policy": "MlpLstmPolicy"}),
    # This env draws from a generator of its own, and not from np_random.
    "HER": Run(DQN, partial(BitFlippingEnv, 6, max_steps=7), HER, replay_from="start"),
    "stacked images": Run(A2C, Dots, {}, lambda env: VecFrameStack(VecMonitor(env), 3)),
    "a curriculum": Run(PPO, Dots, SHORT_ROLLOUTS, callbacks=lambda: [Curriculum()]),
    "a wrapper with state_dict": Run(PPO, PENDULUM, SHORT_ROLLOUTS, Fading),
}


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_that_is_stopped_twice_ends_as_the_in_process_run(name, tmp_path):
    run, path, log = STOPPED[name], tmp_path / "run.zip", tmp_path / "log.csv"
    starts = []
    for stop in 180, 400, np.inf:
        with contextlib.closing(run.bridge(1, episode_log=log)) as env:
            model = run.resume(path, env) if path.exists() else run.start(env)
            starts.append(model.num_timesteps)
            until = ConvertCallback(lambda *_, model=model, stop=stop: model.num_timesteps < stop)
            ours = run.learn(model, path, until)
    assert starts[0] < starts[1] < starts[2]
    assert (ours, log.read_text()) == run.in_process()


def test_a_save_waits_until_a_lost_clients_episodes_have_ended(tmp_path, closing):
    run, path = NORMALISED_PPO._replace(total=192, every=1), tmp_path / "run.zip"
    env, files = closing(run.bridge(1, on_client_lost="truncate")), []

    class Losing(BaseCallback):
        def _on_rollout_start(self):
            files.append(path.read_bytes())

        def _on_rollout_end(self):
            if len(files) == 1:
                kill(pids(env.server)[0])
                env.get_attr("spec")  # which brings in the replacement

        def _on_step(self):
            return True

    run.learn(run.start(env), path, Losing())
    assert files[0] == files[1] != files[2]


@pytest.mark.timeout(600)
def test_the_example_in_the_docs_ends_the_same_when_it_is_run_again(spawn, tmp_path):
    (tmp_path / "train.py").write_text(example("running/sb3-checkpoints.md"))
    ends = []
    for _ in range(2):
        trainer = spawn(sys.executable, "train.py", cwd=tmp_path)
        output = trainer.stdout.read()
        assert trainer.wait() == 0, output
        model = PPO.load(tmp_path / "model.zip", device="cpu")
        ends.append((weights(model), (tmp_path / "log.csv").read_bytes()))
    assert ends[0] == ends[1] and (tmp_path / "log.csv.undone").exists()
