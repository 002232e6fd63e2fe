"""What the history and a checkpoint of it cost, as a run with random actions grows long."""

import argparse
import time
from functools import partial
from statistics import median

import gymnasium
import numpy as np
import psutil

from benchmarks.timing import MB, print_table
from stepwire import BridgeServer
from stepwire.launch import Local

ENVS = 64


def bridge(name: str) -> BridgeServer:
    from stable_baselines3.common.monitor import Monitor

    launcher = Local(lambda: Monitor(gymnasium.make(name)), clients=2)
    return BridgeServer(ENVS, launcher=launcher, checkpoints=True)


def seconds_of(action: partial[object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def rows(name: str, total: int) -> list[list[str]]:
    found, done = [], 0
    with bridge(name) as server:
        space, draw = server.action_space, np.random.default_rng(0).random
        server.reset(0)
        for mark in (total // 100, total // 10, total):
            for _ in range(done // ENVS, mark // ENVS):
                actions = draw((ENVS, *space.shape), np.float32)
                server.step(actions * 2 - 1 if space.shape else (actions < 0.5).astype(np.int64))
            done, resident = mark, psutil.Process().memory_info().rss / MB
            saving = median(seconds_of(partial(server.state_dict)) for _ in range(3))
            state = server.state_dict()
            with bridge(name) as loaded:
                loaded.wait()
                loading = seconds_of(partial(loaded.load_state_dict, state))
            size = len(state.pop("data"))
            figures = f"{size / MB:.1f}", f"{size / mark:.1f}", f"{saving:.3f}", f"{loading:.2f}"
            found.append([name, f"{mark:,}", *figures, f"{resident:.0f}"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000, help="of all envs together")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "HalfCheetah-v5"])
    args = parser.parse_args()
    headings = "Env", "Steps", "Checkpoint, MB", "Bytes a step", "Seconds to save", "To load"
    found = [row for name in args.envs for row in rows(name, args.steps)]
    print_table([*headings, "Trainer, MB"], found)


if __name__ == "__main__":
    main()
