"""Tianshou's collectors through the bridge. `make test-tianshou` installs it."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from stepwire.launch import Local
from stepwire.tianshou import BridgeVectorEnv
from tests.helpers.manual import example
from tests.helpers.support import assert_same

cartpole = partial(gymnasium.make, "CartPole-v1")


class Policy(DiscreteQLearningPolicy):
    """AsyncCollector fails, with any vector env, on a result with no `policy` or `state`."""

    def forward(self, *arguments, **keywords):
        result = super().forward(*arguments, **keywords)
        result.policy, result.state = Batch(chosen=result.act), np.zeros((len(result.act), 1))
        return result


class WholeActions(VectorReplayBuffer):
    """AsyncCollector keeps actions as floats, and DQN uses them as indices."""

    def add(self, batch, *arguments, **keywords):
        batch.act = batch.act.astype(int)
        return super().add(batch, *arguments, **keywords)


def training(envs, kind):
    """Yields DQN's network and the latest episodes' returns, after each 16 steps."""
    torch.manual_seed(0), np.random.seed(0), envs.seed(0)
    net = Net(state_shape=(4,), action_shape=2, hidden_sizes=[64, 64])
    policy = Policy(model=net, action_space=envs.action_space[0], eps_training=0.1)
    optimiser = AdamOptimizerFactory(lr=1e-3)
    dqn = DQN(
        policy=policy, optim=optimiser, n_step_return_horizon=3, target_update_freq=100, gamma=0.9
    )
    collector = kind(dqn, envs, WholeActions(20_000, len(envs)), exploration_noise=True)
    collector.reset()
    collector.collect(n_step=256)
    while True:
        with policy_within_training_step(policy):
            returns = collector.collect(n_step=16).returns
            for _ in range(2):
                dqn.update(collector.buffer, 64)
        yield net, collector, returns


def test_collector_ends_with_the_in_process_weights_and_episodes(closing):
    def run(envs):
        for turn, (net, collector, _) in enumerate(training(closing(envs), Collector)):
            if turn == 40:  # for a number of episodes, it steps fewer and fewer of the envs
                lengths = collector.collect(n_episode=5, reset_before_collect=True).lens
                return [value.numpy() for value in net.state_dict().values()], lengths
        return None

    theirs = run(DummyVectorEnv([cartpole] * 4))
    assert_same(run(BridgeVectorEnv(4, launcher=Local(cartpole, 2), verify=True)), theirs)


@pytest.mark.timeout(400)
def test_async_collector_learns_cartpole(closing):
    envs = closing(BridgeVectorEnv(4, wait_num=2, launcher=Local(cartpole, 4), verify=True))
    seen, turns = [], training(envs, AsyncCollector)
    while len(seen) < 10 or np.mean(seen[-10:]) < 100:  # a random policy gets about 22
        _, collector, returns = next(turns)
        seen += returns.tolist()
        assert collector.collect_step < 60_000
    collector.reset_env()
    assert envs.waiting_id == []


def test_attributes_and_dict_observations_are_as_tianshou_s(closing):
    def make():
        space = gymnasium.spaces.Dict(state=cartpole().observation_space)
        return gymnasium.wrappers.TransformObservation(cartpole(), lambda x: {"state": x}, space)

    def run(envs):
        closing(envs).seed(3)
        envs.set_env_attr("gravity", 3.0, [1])
        steps = envs.reset([1, 0]), envs.step(np.array([1]), [1])
        return [[part.tolist() for part in each] for each in steps], envs.get_env_attr("gravity")

    assert_same(run(BridgeVectorEnv([make] * 2)), run(DummyVectorEnv([make] * 2)))


def test_the_manual_s_example_collects_episodes():
    exec(example("trainers/tianshou.md"), names := {})
    assert names["result"].n_collected_steps == 200
    assert len(names["result"].returns) > 0
