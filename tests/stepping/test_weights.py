"""Real training ends with the in-process run's weights, through real client processes."""

from functools import cache, partial

import gymnasium
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.support import address, weights

SMALL = {"seed": 7, "device": "cpu", "policy_kwargs": {"net_arch": [16]}}
TRAINERS = {
    "PPO": ("Pendulum-v1", partial(PPO, n_steps=32, batch_size=64, n_epochs=2, use_sde=True)),
    "DQN": ("CartPole-v1", partial(DQN, learning_starts=50, buffer_size=1000)),
}
# Short episodes, so that terminal observations and bootstrapping have their say.
KWARGS = {"max_episode_steps": 20}


def train(name, env, **changes):
    try:
        return weights(TRAINERS[name][1]("MlpPolicy", env, **{**SMALL, **changes}).learn(384))
    finally:
        env.close()


@cache
def in_process(name, steps=KWARGS["max_episode_steps"]):
    make = partial(gymnasium.make, TRAINERS[name][0], max_episode_steps=steps)
    return train(name, DummyVecEnv([make] * 4))


@pytest.mark.parametrize("clients", [1, 2, 4])
@pytest.mark.parametrize("name", TRAINERS)
def test_weights_are_byte_identical(link, name, clients):
    launcher = Local(TRAINERS[name][0], clients, env_kwargs=KWARGS)
    env = BridgeVecEnv(num_envs=4, listen=address(link), launcher=launcher)
    assert train(name, env) == in_process(name)


@pytest.mark.parametrize("name", TRAINERS)
def test_the_weights_would_show_an_episode_that_ended_a_step_late(name):
    assert in_process(name, KWARGS["max_episode_steps"] + 1) != in_process(name)
