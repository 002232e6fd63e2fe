"""Real work: stepping Atari envs, and the demo's PPO."""

import argparse
import time
from functools import partial
from statistics import median

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import contenders as c
from benchmarks import envs
from benchmarks.timing import print_table, race, speedup
from stepwire._presets import PENDULUM_PPO
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv


def stepping(rounds: int) -> None:
    made = {
        "SyncVectorEnv (0)": c.gymnasium_env(gymnasium.vector.SyncVectorEnv, envs.atari),
        "AsyncVectorEnv (16)": c.gymnasium_env(gymnasium.vector.AsyncVectorEnv, envs.atari),
        "stepwire shm (2)": c.bridge(envs.atari, "shm", 2),
        "stepwire shm (16)": c.bridge(envs.atari, "shm", 16),
    }
    if pufferlib := c.import_pufferlib():
        made["PufferLib (1)"] = c.puffer(pufferlib, envs.atari, 1)
    times = race(made, rounds, 0.15)
    rows = (
        [name, f"{speedup(times, name, 'SyncVectorEnv (0)'):.2f}", f"{median(each) * 1e3:.1f}"]
        for name, each in times.items()
    )
    print_table(["Contender (processes)", "Atari Breakout", "ms a step"], rows)


def training(rollouts: int) -> None:
    """The three models take turns, one rollout and update each."""
    torch.set_num_threads(1)
    bridged = partial(BridgeVecEnv, c.NUM_ENVS, launcher=Local("Pendulum-v1", 2))
    made = {
        "DummyVecEnv": DummyVecEnv([partial(gymnasium.make, "Pendulum-v1")] * c.NUM_ENVS),
        "stepwire": bridged(),
        "stepwire, verify": bridged(verify=True),
    }
    models = {name: PPO("MlpPolicy", e, device="cpu", **PENDULUM_PPO) for name, e in made.items()}
    times: dict[str, list[float]] = {name: [] for name in made}
    for turn in range(rollouts):
        for name in list(made)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            models[name].learn(1, reset_num_timesteps=False)
            times[name].append(time.perf_counter() - started)
    for env in made.values():
        env.close()
    rows = (
        [name, f"{sum(each):.1f} s", f"{1 / speedup(times, name, 'DummyVecEnv'):.3f}"]
        for name, each in times.items()
    )
    print_table([f"PPO, {rollouts} rollouts", "Wall time", "Median ratio"], rows)
    print(f"verify costs {speedup(times, 'stepwire', 'stepwire, verify') - 1:+.1%}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="the demo has 25 rollouts")
    rounds = parser.parse_args().rounds
    stepping(rounds)
    training(rounds)
