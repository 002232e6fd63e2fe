"""What it costs to start and close CartPoles with a process each, beside the stock classes.

Each trial is a trainer of its own, which imports its libraries before the clock starts.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from functools import partial
from statistics import median
from typing import Any

import gymnasium
import numpy as np

from benchmarks.timing import MB, memory, print_table

# Each of ours, and the stock class that it is compared with.
PAIRS = {
    "make_vec_env, BridgeVecEnv": "make_vec_env, SubprocVecEnv",
    "BridgeVectorEnv": "AsyncVectorEnv, spawn",
    "BridgeVectorEnv, fork": "AsyncVectorEnv, fork",
}


def maker(name: str, count: int) -> Any:
    if name.startswith("make_vec_env"):
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv

        from stepwire.sb3 import BridgeVecEnv

        kind = BridgeVecEnv if "Bridge" in name else SubprocVecEnv
        return partial(make_vec_env, "CartPole-v1", count, vec_env_cls=kind)
    factories = [partial(gymnasium.make, "CartPole-v1")] * count
    context = name.partition(", ")[2] or None
    if "Bridge" not in name:  # whose workers run this file, and must not import stepwire
        return partial(gymnasium.vector.AsyncVectorEnv, factories, context=context)
    from stepwire.gym import BridgeVectorEnv

    return partial(BridgeVectorEnv, factories, context=context)


def trial(name: str, count: int) -> dict[str, float]:
    make, before = maker(name, count), memory()
    started = time.perf_counter()
    envs = make()
    envs.reset()
    figures = {"start": time.perf_counter() - started, "memory": (memory() - before) / MB}
    started = time.perf_counter()
    envs.close()
    figures["close"] = time.perf_counter() - started
    return figures | ({"replace": replacement(make, count)} if "Bridge" in name else {})


def replacement(make: Any, count: int) -> float:
    """The seconds that a step takes whose client has just been killed."""
    options = {"on_client_lost": "replay"}
    envs = make(vec_env_kwargs=options) if "vec_env_cls" in make.keywords else make(**options)
    envs.reset()
    os.kill(envs.server.status()["clients"][0]["pid"], signal.SIGKILL)
    started = time.perf_counter()
    envs.step(np.zeros(count, int))
    seconds = time.perf_counter() - started
    envs.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--only", default="", help="a pattern for the names of our contenders")
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trial:
        print(json.dumps(trial(args.trial, args.envs)))
        return
    pairs = {ours: stock for ours, stock in PAIRS.items() if re.search(args.only, ours)}
    found: dict[str, list[dict[str, float]]] = {n: [] for pair in pairs.items() for n in pair}
    order, shuffle = list(found), random.Random(0).shuffle
    for _ in range(args.rounds):
        shuffle(order)
        for name in order:
            command = [sys.executable, "-m", __spec__.name, f"--envs={args.envs}", "--trial", name]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            found[name].append(json.loads(done.stdout))

    def cell(name: str, key: str, digits: int) -> str:
        if key not in found[name][0]:
            return ""
        text = f"{median(each[key] for each in found[name]):,.{digits}f}"
        if name in pairs and key in ("start", "memory"):
            both = zip(found[name], found[pairs[name]], strict=True)
            text += f" ({median(ours[key] / stock[key] for ours, stock in both):.2f}x)"
        return text

    columns = {"start": 2, "memory": 0, "close": 2, "replace": 2}
    headings = ["Seconds to the first reset", "MB", "Seconds to close", "Seconds to replace one"]
    rows = [[name, *(cell(name, *column) for column in columns.items())] for name in found]
    print_table([f"{args.envs} CartPoles", *headings], rows)


if __name__ == "__main__":
    main()
