"""Where a step's time goes, beside the least that the same envs can take in-process."""

import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.contenders import NUM_ENVS
from benchmarks.envs import SIZES, NearFree
from benchmarks.timing import print_table
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local

ROUNDS, STEPS = 25, 200
PARTS = ("envs alone", "step", "trainer: send", "client: envs", "link", "trainer: receive")
_clock = time.perf_counter


def alone(envs: list[NearFree], actions: Any, batch: Any) -> float:
    started = _clock()
    for _ in range(STEPS):
        for index, env in enumerate(envs):
            batch[index] = env.step(actions[index])[0]
    return _clock() - started


def bridged(env: BridgeVectorEnv, actions: Any) -> list[float]:
    """The server's own clocks part the step where its request leaves and the answer is checked."""
    (connection,) = env.server._run.clients.connections.values()
    sending = receiving = 0.0
    in_envs, in_all = connection.env_seconds, connection.total_seconds
    for _ in range(STEPS):
        started, before = time.monotonic(), connection.total_seconds
        _kept = env.step(actions)
        receiving += time.monotonic() - connection.asked_at - (connection.total_seconds - before)
        sending += connection.asked_at - started
    in_envs, in_all = connection.env_seconds - in_envs, connection.total_seconds - in_all
    return [sending + in_all + receiving, sending, in_envs, in_all - in_envs, receiving]


def measure(size: str, listen: str | None) -> list[str]:
    envs, actions = [NearFree(size) for _ in range(NUM_ENVS)], np.zeros((NUM_ENVS, 6), np.float32)
    batch = np.array([env.reset()[0] for env in envs])
    launcher = Local(partial(NearFree, size), 1)
    env = BridgeVectorEnv(NUM_ENVS, listen=listen, launcher=launcher, autoreset_mode="SameStep")
    env.reset()
    rounds = [[alone(envs, actions, batch), *bridged(env, actions)] for _ in range(ROUNDS)]
    env.close()
    return [f"{median(part) / STEPS * 1e6:.0f}" for part in zip(*rounds, strict=True)]


if __name__ == "__main__":
    links = {"shm": None, "tcp": "tcp://127.0.0.1:0"}
    rows = [[f"{k}, {size}", *measure(size, links[k])] for k in links for size in list(SIZES)[:2]]
    print_table(["µs, one client", *PARTS], rows)
