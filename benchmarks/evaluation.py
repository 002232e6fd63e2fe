"""Seconds to evaluate an SB3 model on episodes of very uneven length, against evaluate_policy.

Both run the same episodes with the same model, on a process for each env. Start-up is not timed.
"""

import argparse
import logging
import time
from functools import partial
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.timing import print_table, speedup
from stepwire import BridgeServer
from stepwire.evaluation import evaluate
from stepwire.launch import Local

NUM_ENVS = 8
SHORT, LONG, SHARE_OF_LONG = 20, 500, 0.1
# What a step costs: seconds of computing, and seconds of waiting as for a GPU or another machine.
STEPS = {"free": (0.0, 0.0), "1 ms of computing": (0.001, 0.0), "10 ms of waiting": (0.0, 0.01)}


def length_of(seed: int) -> int:
    return LONG if np.random.default_rng(seed).random() < SHARE_OF_LONG else SHORT


class Uneven(gymnasium.Env[Any, Any]):
    """An episode's length follows from its seed. Without one, it takes the next of its share."""

    observation_space = gymnasium.spaces.Box(-1, 1, (17,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, computing: float = 0, waiting: float = 0) -> None:
        self._computing, self._waiting, self._seed = computing, waiting, 0
        self._observation = np.zeros(17, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._seed = self._seed + NUM_ENVS if seed is None else seed
        self._left = length_of(self._seed)
        return self._observation, {}

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self._computing
        while time.thread_time() < until:
            pass
        if self._waiting:
            time.sleep(self._waiting)
        self._left -= 1
        return self._observation, 1.0, not self._left, False, {}


def race(model: PPO, make: Any, episodes: int, rounds: int) -> dict[str, list[float]]:
    """Each round has episodes of its own, so that no lucky order decides."""

    def stock(seeds: range) -> Any:
        theirs.seed(seeds.start)
        return evaluate_policy(model, theirs, episodes, return_episode_rewards=True, warn=False)[1]

    def batched(observations: Any, rows: Any) -> Any:
        return model.predict(observations, deterministic=True)[0]

    contenders = {
        "evaluate_policy": stock,
        "evaluate": lambda seeds: evaluate(ours, model, seeds).lengths,
        "evaluate, batched": lambda seeds: evaluate(ours, batched, seeds).lengths,
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    theirs = SubprocVecEnv([make] * NUM_ENVS, "fork")
    with BridgeServer(launcher=Local([make] * NUM_ENVS)) as ours:
        ours.reset()
        for turn in range(rounds):
            seeds, names = range(turn * episodes, (turn + 1) * episodes), list(contenders)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                started = time.perf_counter()
                lengths = contenders[name](seeds)
                times[name].append(time.perf_counter() - started)
                assert sorted(lengths) == sorted(map(length_of, seeds)), name
    theirs.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--per-env", type=int, default=12, help="episodes for each env")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    args, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    logging.getLogger("stepwire").setLevel(logging.ERROR)  # no progress bar
    model, episodes = PPO("MlpPolicy", Uneven(), seed=0, device="cpu"), args.per_env * NUM_ENVS
    for name in args.steps:
        times = race(model, partial(Uneven, *STEPS[name]), episodes, args.rounds)
        ratios = {each: speedup(times, each, "evaluate_policy") for each in times}
        rows.append([name, *(f"{median(times[k]):.2f} ({ratios[k]:.2f})" for k in times)])
    print(f"{episodes} episodes on {NUM_ENVS} envs: seconds, and how many times as fast.\n")
    print_table(["A step", *times], rows)


if __name__ == "__main__":
    main()
