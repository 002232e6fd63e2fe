"""Stores checkpoints and order files, and opens them, with whichever stepwire this Python has.

python -m tests.heavy.stored FUNCTION FOLDER [ARGUMENT]
"""

import contextlib
import pickle
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from stepwire.gym import BridgePool, BridgeVectorEnv
from stepwire.launch import Local

ENVS, SAVED_AT, STEPS = 4, 37, 80
POLE = partial(gymnasium.make, "CartPole-v1")
ACTIONS = np.random.default_rng(0).integers(2, size=(STEPS, ENVS))


def begin(envs):
    """With a call, which a checkpoint must repeat."""
    envs.reset(seed=0)
    envs.set_attr("force_mag", 15.0)
    return [envs.step(actions) for actions in ACTIONS[:SAVED_AT]][-1][0]


def go_on(envs):
    return [envs.step(actions)[:4] for actions in ACTIONS[SAVED_AT:]]


def vector_env(replay_from, clients):
    options = {"checkpoints": True, "replay_from": replay_from, "autoreset_mode": "SameStep"}
    return contextlib.closing(BridgeVectorEnv(ENVS, launcher=Local(POLE, clients), **options))


def save_envs(folder, replay_from):
    with vector_env(replay_from, clients=2) as envs:
        begin(envs)
        (folder / "envs.pickle").write_bytes(pickle.dumps(envs.state_dict()))


def sb3_run():
    from tests.helpers.resuming import NORMALISED_PPO  # only these tests wait for torch

    return NORMALISED_PPO._replace(total=256)


def save_sb3(folder):
    """The last checkpoint is from half way, and the episode log goes on to the end."""
    run = sb3_run()
    with contextlib.closing(run.bridge(episode_log=folder / "log.csv")) as env:
        run.learn(run.start(env), folder / "run.zip")


def batches(**order):
    """Each first-ready batch's slots and observations."""
    found = []
    with BridgePool(ENVS, batch_size=2, launcher=Local(POLE, ENVS), **order) as pool:
        pool.async_reset(seed=0)
        for actions in ACTIONS:
            observations, *_, info = pool.recv()
            found.append((info["env_id"], observations))
            pool.send(actions[:2], info["env_id"])
    return found


def save_order(folder):
    found = batches(record_order=folder / "order.txt")
    (folder / "batches.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
