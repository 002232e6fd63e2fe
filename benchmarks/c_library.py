"""16 near-free envs on shm://, served by the C library and by the Python client."""

import argparse
import os
from statistics import median

from benchmarks.contenders import NUM_ENVS, bridge, stepping
from benchmarks.envs import ENVS
from benchmarks.timing import Contender, print_table, race, speedup
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Command


def c_library(program: str, clients: int) -> Contender:
    listen = f"shm://bench-{os.getpid()}"
    launcher = Command([program], clients)
    env = BridgeVectorEnv(NUM_ENVS, listen=listen, launcher=launcher, autoreset_mode="SameStep")
    return stepping(env, env.single_action_space)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="near_free.c, compiled")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 16])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--turn", type=float, default=0.2, help="seconds")
    args, rows = parser.parse_args(), []
    for clients in args.clients:
        contenders = {"Python": bridge(ENVS["17 floats"], "shm", clients)}
        times = race(contenders | {"C": c_library(args.program, clients)}, args.rounds, args.turn)
        speeds = [f"{NUM_ENVS / median(times[each]):,.0f}" for each in ("Python", "C")]
        rows.append([clients, *speeds, f"{speedup(times, 'C', 'Python'):.2f}"])
    print_table(["Clients", "Python client, env steps/s", "C library, env steps/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
