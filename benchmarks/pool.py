"""Env steps per second with first-ready batches, against lockstep and Tianshou's own."""

import argparse
import time
from statistics import median
from typing import Any

import numpy as np
from tianshou.env import SubprocVectorEnv

from benchmarks.contenders import NUM_ENVS, Make, bridge
from benchmarks.envs import ENVS, NearFree
from benchmarks.timing import Contender, print_table, race, speedup
from stepwire.gym import BridgePool
from stepwire.launch import Local

BATCH = 4
STEP, RESET, ENDS = 0.005, 0.3, 1 / 50
ACTIONS = np.zeros((BATCH, 6), np.float32)


class SlowResets(NearFree):
    """Sleeps through its steps and resets, and ends at random."""

    def __init__(self) -> None:
        super().__init__("17 floats")

    def reset(self, **arguments: Any) -> Any:
        time.sleep(RESET)
        return super().reset(**arguments)

    def step(self, action: Any) -> Any:
        time.sleep(STEP)
        return self.observation, 1.0, self.np_random.random() < ENDS, False, {}


def pool(make: Make, clients: int) -> Contender:
    """It resets within the step, as the lockstep contender does, so every row is an env step."""
    launcher = Local(make, clients)
    envs = BridgePool(NUM_ENVS, batch_size=BATCH, launcher=launcher, autoreset_mode="SameStep")
    envs.async_reset()

    def step() -> None:
        for _ in range(NUM_ENVS // BATCH):
            envs.send(ACTIONS, envs.recv()[4]["env_id"])

    return Contender(step, envs.close)


def tianshou(make: Make) -> Contender:
    """Used as its AsyncCollector uses it. A batch may be larger, so the surplus is carried over."""
    envs = SubprocVectorEnv([make] * NUM_ENVS, wait_num=BATCH, context="fork")
    envs.reset()
    ready, done = np.arange(NUM_ENVS), 0

    def step() -> None:
        nonlocal ready, done
        while done < NUM_ENVS:
            *_, terminated, truncated, infos = envs.step(ACTIONS[[0] * len(ready)], ready)
            ready = np.array([info["env_id"] for info in infos])
            if (ended := terminated | truncated).any():
                envs.reset(ready[ended])
            done += len(ready)
        done -= NUM_ENVS

    return Contender(step, envs.close)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rows = parser.parse_args().rounds, []
    for name, make, clients, turn in (
        ("slow resets", SlowResets, 16, 3.0),
        ("17 floats", ENVS["17 floats"], 16, 0.2),
        ("17 floats", ENVS["17 floats"], 4, 0.2),
    ):
        contenders = {"Tianshou": tianshou(make), "lockstep": bridge(make, "shm", clients)}
        times = race(contenders | {"pool": pool(make, clients)}, rounds, turn)
        cells = [
            f"{NUM_ENVS / median(times[each]):,.0f} ({speedup(times, each, 'lockstep'):.2f})"
            for each in ("lockstep", "pool", "Tianshou")
        ]
        rows.append([name, clients, *cells])
    print_table(["Env", "Clients", "Lockstep", "BridgePool", "Tianshou, 16 processes"], rows)
    print(f"The envs with slow resets could give {NUM_ENVS / (STEP + RESET * ENDS):,.0f}.")


if __name__ == "__main__":
    main()
