"""A step through a host, against one with clients that were started by hand on the same link."""

import argparse
import contextlib
import json
import logging
import re
import subprocess
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.envs import ENVS
from benchmarks.timing import Contender, print_table, race, speedup
from stepwire import BridgeServer
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Remote

NUM_ENVS = 16
STEPWIRE = [sys.executable, "-m", "stepwire"]


def make(name: str) -> Any:
    return ENVS[name]()


def _serving(name: str) -> list[str]:
    return ["benchmarks.host:make", "--env-kwargs", json.dumps({"name": name})]


@contextlib.contextmanager
def _running(*words: object, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen([*STEPWIRE, *map(str, words)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _contender(envs: BridgeVectorEnv) -> Contender:
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    return Contender(lambda: envs.step(actions), envs.close)


def measure(name: str, clients: int, rounds: int, turn: float) -> list[object]:
    with contextlib.ExitStack() as processes:
        start = processes.enter_context
        listen = "--listen", "ws://127.0.0.1:0", "--max-envs", NUM_ENVS
        host = start(_running("serve", *_serving(name), *listen, stderr=subprocess.PIPE))
        assert host.stderr
        address = re.findall(r"ws://[\d.:]+", host.stderr.readline())[0]
        hosted = BridgeVectorEnv(NUM_ENVS, launcher=Remote(address, clients))

        server, size = BridgeServer(NUM_ENVS, listen="ws://127.0.0.1:0"), NUM_ENVS // clients
        for slot in range(0, NUM_ENVS, size):
            place = "--num-envs", size, "--first-slot", slot, "--connect", server.addresses[0]
            start(_running("client", *_serving(name), *place, stderr=subprocess.DEVNULL))
        contenders = {"by hand": _contender(BridgeVectorEnv(server)), "host": _contender(hosted)}
        times = race(contenders, rounds, turn)
    micros = [f"{median(times[each]) * 1e6:.0f}" for each in contenders]
    return [name, clients, *micros, f"{speedup(times, 'by hand', 'host'):.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--envs", nargs="+", choices=ENVS, default=["17 floats", "CartPole", "84x84x4"]
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--turn", type=float, default=0.2, help="seconds for each in a round")
    args = parser.parse_args()
    logging.getLogger("stepwire").setLevel(logging.ERROR)
    rows = [
        measure(name, clients, args.rounds, args.turn) for name in args.envs for clients in (1, 2)
    ]
    print_table(
        [f"{NUM_ENVS} envs", "Clients", "By hand, µs", "Host, µs", "Host's time / by hand"], rows
    )
