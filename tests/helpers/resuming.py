"""Training runs that are resumed, and the undisturbed in-process runs that they must equal."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv, Checkpoint, resume
from tests.helpers.support import weights
from tests.helpers.trainers import small

ENVS = 4
PENDULUM = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=25)


def falling(progress_remaining):
    return 1e-3 * progress_remaining


class Run(NamedTuple):
    algorithm: type
    make: Callable
    settings: dict
    wrap: Callable = lambda env: env
    callbacks: Callable = list
    total: int = 512
    every: int = 108  # so that Pendulum is saved in mid-episode
    replay_from: str = "episode"

    def bridge(self, clients=2, **options):
        launcher = Local(self.make, clients)
        options = {"checkpoints": True, "replay_from": self.replay_from, **options}
        return BridgeVecEnv(ENVS, launcher=launcher, **options)

    def start(self, env):
        return small(self.algorithm, self.wrap(env), **self.settings)

    def learn(self, model, path, *more):
        callbacks = [Checkpoint(path, every=self.every), *self.callbacks(), *more]
        model.learn(self.total - model.num_timesteps, callbacks, reset_num_timesteps=False)
        return weights(model)

    def resume(self, path, env):
        return resume(self.algorithm, path, self.wrap(env))

    def in_process(self):
        """The weights, and the text that the episode log should have."""
        rows = []
        env = DummyVecEnv([lambda s=s: Noting(self.make(), s, rows) for s in range(ENVS)])
        model = self.start(env).learn(self.total, self.callbacks())
        lines, episodes = ["step,slot,episode,return,length\n"], Counter()
        for step, slot, reward, length in rows:
            episodes[slot] += 1
            lines.append(f"{step},{slot},{episodes[slot]},{reward:.6f},{length}\n")
        assert rows
        return weights(model), "".join(lines)


class Noting(gymnasium.Wrapper):
    """Adds each finished episode to `rows`."""

    def __init__(self, env, slot, rows):
        super().__init__(env)
        self.slot, self.rows, self.steps, self.rewards = slot, rows, 0, []

    def step(self, action):
        _, reward, terminated, truncated, _ = result = super().step(action)
        self.steps += 1
        self.rewards.append(float(reward))
        if terminated or truncated:
            self.rows.append((self.steps, self.slot, sum(self.rewards), len(self.rewards)))
            self.rewards = []
        return result


SHORT_ROLLOUTS = {"n_steps": 16, "n_epochs": 2, "learning_rate": falling}
NORMALISED_PPO = Run(PPO, PENDULUM, SHORT_ROLLOUTS, VecNormalize)
