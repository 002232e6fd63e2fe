"""`Checkpoint` and `resume`. Trainers are killed in tests/heavy/test_checkpoints.py."""

import contextlib
import pickle
import random
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import EveryNTimesteps
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecFrameStack, VecNormalize

from stepwire import BridgeError
from stepwire.sb3 import Checkpoint, _archive, resume
from tests.helpers.resuming import NORMALISED_PPO
from tests.helpers.support import weights

RUN = NORMALISED_PPO._replace(total=256)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The bytes of a checkpoint at 128 timesteps, and of the episode log at 256."""
    folder = tmp_path_factory.mktemp("saved")
    with contextlib.closing(RUN.bridge(episode_log=folder / "log.csv")) as env:
        RUN.learn(RUN.start(env), folder / "run.zip")
    return (folder / "run.zip").read_bytes(), (folder / "log.csv").read_bytes()


@pytest.fixture
def files(saved, tmp_path):
    paths = tmp_path / "run.zip", tmp_path / "log.csv"
    for path, data in zip(paths, saved, strict=True):
        path.write_bytes(data)
    return paths


def generators():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def test_refused_files_change_nothing_and_the_good_one_gives_the_in_process_run(
    files, closing, monkeypatch
):
    path, log = files
    good, bad = path.read_bytes(), path.with_name("bad.zip")
    env = closing(RUN.bridge(clients=1, episode_log=log))
    before = generators(), log.read_bytes()

    def refused(words, algorithm=PPO, file=bad, env=env):
        with pytest.raises(BridgeError, match=words):
            resume(algorithm, file, env)
        assert (generators(), log.read_bytes()) == before

    refused("Cannot read")
    for size in (0, 10, len(good) // 2, len(good) - 1):
        bad.write_bytes(good[:size])
        refused("damaged")
    for at in [*range(100), *range(100, len(good), 997), *range(len(good) - 250, len(good))]:
        bad.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        refused("damaged")
    with monkeypatch.context() as newer:
        newer.setattr(_archive, "VERSION", 3)
        _archive.write(bad, b"", None)
    refused("newer release")
    refused("another algorithm: PPO", A2C, path)
    refused("other wrappers", file=path, env=VecFrameStack(env, 2))
    refused("needs a BridgeVecEnv", file=path, env=DummyVecEnv([RUN.make]))

    model = resume(PPO, path, env)
    assert model.num_timesteps == 128 and isinstance(model.env, VecNormalize)
    with pytest.raises(BridgeError, match="reset_num_timesteps=False"):
        model.learn(128)
    model.save(bad)
    assert weights(PPO.load(bad, device="cpu")) == weights(model)
    model.learn(128, reset_num_timesteps=False)
    assert (weights(model), log.read_text()) == RUN.in_process()


def test_a_checkpoint_for_other_spaces_changes_nothing(files, closing):
    path, log = files
    other = RUN._replace(make=partial(gymnasium.make, "CartPole-v1"))
    env = closing(other.bridge(clients=1, episode_log=log))
    seeds, before = env.seed(50), (generators(), log.read_bytes())
    for given, words in (env, "another observation_space"), (VecNormalize(env), "other spaces"):
        with pytest.raises(BridgeError, match=words):
            resume(PPO, path, given)
    assert (generators(), log.read_bytes()) == before
    assert np.array_equal(env.reset(), [other.make().reset(seed=seed)[0] for seed in seeds])


def test_a_run_that_cannot_be_saved_stops_before_its_first_step(files, closing):
    path, _ = files
    env, earlier = closing(RUN.bridge(clients=1)), path.read_bytes()
    checkpoint, locked = Checkpoint(path, every=1), VecCheckNan(env)
    locked.lock = threading.Lock()
    for given, callback, words in [
        (DummyVecEnv([RUN.make] * 4), checkpoint, "needs a BridgeVecEnv"),
        (closing(RUN.bridge(clients=1, checkpoints=False)), checkpoint, "checkpoints=True"),
        (env, EveryNTimesteps(1, checkpoint), "Inside another callback"),
        (env, Checkpoint(path / "run.zip", every=1), "Cannot write"),
        (locked, checkpoint, "give the wrapper the methods"),
    ]:
        model = RUN.start(given)
        with pytest.raises(BridgeError, match=words):
            model.learn(64, callback)
        assert model.num_timesteps == 0
    assert path.read_bytes() == earlier and sorted(path.parent.iterdir()) == sorted(files)


@pytest.mark.parametrize("every", [0, -1, None, "10", float("nan")])
def test_every_is_a_positive_number(every):
    with pytest.raises(ValueError, match="positive number"):
        Checkpoint("run.zip", every=every)
