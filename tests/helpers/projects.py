"""Whole SB3 projects that are stopped and resumed, and all that they leave behind."""

import contextlib
import csv
import gc
import json
import pickle
import threading
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from stepwire.sb3 import BridgeVecEnv, Checkpoint, resume
from tests.helpers.resuming import PENDULUM
from tests.helpers.support import weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import small

TIMES = {"t", "time/fps", "time/time_elapsed"}
SHORT = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)


def evaluation(env, out, *children, **options):
    paths = {"log_path": out, "best_model_save_path": out}
    usual = {"eval_freq": 6, "n_eval_episodes": 2, "deterministic": False, "verbose": 0}
    return EvalCallback(env, *children, **{**paths, **usual, "warn": False, **options})


def seeded(env):
    env.reset(seed=1)
    return env


def noisy(make=PENDULUM):
    noise = np.random.default_rng()
    return gymnasium.wrappers.TransformReward(make(), lambda reward: reward + noise.normal())


class Killed(Exception):
    pass


class KillAt(BaseCallback):
    def __init__(self, timesteps):
        super().__init__()
        self.timesteps = timesteps

    def _on_step(self):
        if self.num_timesteps >= self.timesteps:
            raise Killed
        return True


class Passive(BaseCallback):
    def _on_step(self):
        return True


class Script(NamedTuple):
    """`callbacks(folder, model)` returns the callbacks, and what the script reads after `learn`."""

    callbacks: Callable
    algorithm: type = A2C
    make: Callable = PENDULUM
    settings: Callable = lambda folder: {"n_steps": 8}
    wrap: Callable = lambda env, folder: env
    learn: dict = {}  # noqa: RUF012
    total: int = 128
    every: int = 32

    def bridge(self):
        return BridgeVecEnv(2, launcher=Threads(self.make), checkpoints=True)

    def run(self, folder, stop=np.inf, in_process=False, **resuming):
        """One run of the script. Returns the model and what the script reads, unless it stops."""
        path, out = folder / "run.zip", folder / "out"
        out.mkdir(parents=True, exist_ok=True)
        bare = DummyVecEnv([self.make] * 2) if in_process else self.bridge()
        with contextlib.closing(self.wrap(bare, out)) as env:
            if path.exists():
                model = resume(self.algorithm, path, env, **resuming)
            else:
                model = small(self.algorithm, env, **self.settings(out))
            callbacks, read = self.callbacks(out, model)
            if not in_process:
                callbacks = [*callbacks, KillAt(stop), Checkpoint(path, self.every)]
            steps = self.total - model.num_timesteps
            model.learn(steps, callbacks, reset_num_timesteps=False, **self.learn)
            return model, read()

    def stop(self, folder, *stops, **resuming):
        for stop in stops:
            try:
                self.run(folder, stop, **resuming)
            except Killed:
                pass
            else:
                raise AssertionError(f"it has not stopped at {stop}")
            gc.collect()  # which closes the stopped run's files
            for thread in threading.enumerate():  # which a real kill would have ended
                if type(thread).__module__.startswith("tensorboard."):
                    thread._queue.join()

    def ends(self, folder, stops=(60, 108)):
        """The end of a run that was stopped, and the end of the undisturbed in-process run."""
        self.stop(folder / "ours", *stops)
        ends = []
        for name in "ours", "theirs":
            model, read = self.run(folder / name, in_process=name == "theirs")
            ends.append({"weights": weights(model), "read": read, **files(folder / name / "out")})
        return ends


def files(folder):
    """What each file says, without its times. A TensorBoard folder counts as one file."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = str(path.relative_to(folder))
        if "tfevents" in path.name:
            found.setdefault(str(Path(name).parent), []).extend(_points(path))
        elif path.is_file():
            found[name] = _contents(path)
    return found


def _points(path):
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            yield event.step, value.tag, None if value.tag in TIMES else str(value)


def _contents(path):
    if path.suffix == ".zip":
        data = json.loads(zipfile.ZipFile(path).read("data"))
        policy = load_from_zip_file(path, load_data=False)[1]["policy"]
        values = torch.cat([each.flatten() for each in policy.values()]).tolist()
        return sorted(data), data["num_timesteps"], data["_num_timesteps_at_start"], values
    if path.suffix == ".npz":
        return {name: array.tolist() for name, array in np.load(path).items()}
    if path.suffix == ".pkl":
        return pickle.loads(path.read_bytes()).obs_rms.mean.tolist()
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    if path.suffix not in (".csv", ".json"):
        return lines
    rows = csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines)
    return [{key: value for key, value in row.items() if key not in TIMES} for row in rows]
