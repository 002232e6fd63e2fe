"""Train PPO on Pendulum through real client processes."""

import argparse
import importlib.util
import itertools
from pathlib import Path
from statistics import fmean

from stepwire._cli import common_flags, plot
from stepwire._errors import BridgeError
from stepwire._presets import PENDULUM_PPO
from stepwire._records.log_reader import read_log
from stepwire.launch import Local

_NUM_ENVS = 16
_ROLLOUT = _NUM_ENVS * PENDULUM_PPO["n_steps"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=common_flags.number(1, whole=True),
        default=102_400,
        metavar="N",
        help=f"env steps, rounded up to rollouts of {_ROLLOUT} (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "tqdm"))):
        raise BridgeError("The demo needs the extra 'sb3'. Run: pip install stable-baselines3 tqdm")
    folders = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    log = next(folder for folder in folders if not folder.exists()) / "episodes.csv"
    _train(log, -(-args.steps // _ROLLOUT) * _ROLLOUT)

    returns = [episode.reward for episode in read_log(log).episodes]
    first, last = fmean(returns[:_NUM_ENVS]), fmean(returns[-_NUM_ENVS:])
    print(f"Mean return of the first {_NUM_ENVS} episodes: {first:.0f}")
    print(f"Mean return of the last {_NUM_ENVS} episodes: {last:.0f} ({last - first:+.0f})")
    print(f"Episode log: {log}")
    if importlib.util.find_spec("matplotlib"):
        print(f"Learning curve: {plot.draw([log])}")
    return 0


def _train(log: Path, steps: int) -> None:
    import torch
    from stable_baselines3 import PPO
    from tqdm import tqdm

    from stepwire.sb3 import BridgeVecEnv

    torch.set_num_threads(1)  # a network this small is slower on more
    env = BridgeVecEnv(num_envs=_NUM_ENVS, launcher=Local("Pendulum-v1", 2), episode_log=log)
    try:
        print(f"Training PPO on {_NUM_ENVS} Pendulum envs in 2 client processes.", flush=True)
        model = PPO("MlpPolicy", env, seed=0, device="cpu", **PENDULUM_PPO)
        with tqdm(total=steps, unit="step", mininterval=0.5) as bar:

            def progress(*scopes: object) -> bool:
                bar.update(_NUM_ENVS)
                return True

            model.learn(steps, progress)
    finally:
        env.close()
