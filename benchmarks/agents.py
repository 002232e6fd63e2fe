"""Agent steps per second on simple_spread, against SuperSuit with as many processes."""

import argparse
from functools import partial
from statistics import median

import numpy as np
import supersuit
from mpe2.simple_spread_v4 import parallel_env

from benchmarks.timing import Contender, print_table, race, speedup
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv

ENVS, AGENTS, PROCESSES = 16, 3, 2
ACTIONS = np.arange(ENVS * AGENTS) % 5
BASELINE = f"SuperSuit, {PROCESSES} processes"


def through_supersuit(processes: int) -> Contender:
    one = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env())
    env = supersuit.concat_vec_envs_v1(one, ENVS, processes, base_class="stable_baselines3")
    env.reset()
    return Contender(partial(env.step, ACTIONS), env.close)


def through_stepwire() -> Contender:
    env = BridgeVecEnv(ENVS * AGENTS, launcher=Local(parallel_env, PROCESSES))
    env.reset()
    return Contender(partial(env.step, ACTIONS), env.close)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    contenders = {
        "SuperSuit, in-process": through_supersuit(0),
        BASELINE: through_supersuit(PROCESSES),
        f"stepwire, {PROCESSES} clients": through_stepwire(),
    }
    times = race(contenders, rounds, 0.4)
    rows = [
        [name, f"{len(ACTIONS) / median(each):,.0f}", f"{speedup(times, name, BASELINE):.2f}"]
        for name, each in times.items()
    ]
    print_table(["simple_spread", "Agent steps a second", f"Against {BASELINE}"], rows)


if __name__ == "__main__":
    main()
