"""Tianshou's collectors through the bridge. `make test-tianshou` installs it."""

import inspect
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

import stepwire.gym
from stepwire.launch import Local
from stepwire.tianshou import BridgeVectorEnv
from tests.faults.test_interrupted_adapters import LONG, ONE, check_interrupted_steps
from tests.helpers.callers import ONE_FILE, Witness, launcher, wrapped_witness
from tests.helpers.manual import example, sections
from tests.helpers.support import assert_same
from tests.helpers.threads import Threads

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
    torch.manual_seed(0)
    exec(example("trainers/tianshou.md"), names := {})
    assert names["result"].n_collected_steps == 200
    assert len(names["result"].returns) > 0


def test_every_public_member_is_there_or_in_the_manual_s_list(closing):
    ours = closing(BridgeVectorEnv([cartpole], None, None, False, "spawn"))
    theirs, listed = DummyVectorEnv([cartpole]), dict(sections("trainers/tianshou.md"))["Limits"]
    for name in [name for name in dir(theirs) if not name.startswith("_")]:
        assert hasattr(ours, name) or f"`{name}`" in listed, name
        if inspect.ismethod(method := getattr(theirs, name)):
            names = [list(inspect.signature(f).parameters) for f in (getattr(ours, name), method)]
            assert names[0] == names[1]


class Seeded(Witness):
    def seed(self, seed):
        return ["its own", seed]


@pytest.mark.parametrize("client", ["stranger", ONE_FILE])
def test_resets_seeds_and_sets_reach_an_env_as_in_tianshou(closing, client):
    def run(envs):
        calls = {}, {"seed": 2}, {"options": None}
        results = [envs.seed(5), envs.get_env_attr("shown")[0].tolist()]
        results += [[part.tolist() for part in envs.reset([1], **given)] for given in calls]
        envs.set_env_attr("level", 4)
        with pytest.raises(ValueError, match="action"):
            envs.step(None)
        return results

    ours = closing(BridgeVectorEnv(2, launcher=launcher(client, "wrapped_witness")))
    assert_same(run(ours), run(DummyVectorEnv([wrapped_witness] * 2)))
    assert ours.server.call("call", "get_attr", ["level"]) == [4, 4]  # of the env itself
    ours.close()
    with pytest.raises(AssertionError, match="after close"):
        ours.reset()


@pytest.mark.parametrize("make", [Seeded, lambda: gymnasium.Wrapper(Seeded())])
def test_an_env_s_own_seed_method_is_called_unless_a_wrapper_hides_it(closing, make):
    ours = closing(BridgeVectorEnv(2, launcher=Threads(make)))
    assert ours.seed(1) == DummyVectorEnv([make] * 2).seed(1)


def test_reset_passes_on_any_keyword(closing):
    def run(envs):
        return [part.tolist() for part in envs.reset(level=3)]

    ours = closing(BridgeVectorEnv(2, launcher=Threads(Witness)))
    assert_same(run(ours), run(DummyVectorEnv([Witness] * 2)))


def tic_tac_toe():
    return PettingZooEnv(tictactoe_v3.env())


@pytest.mark.parametrize("kind", [Local, Threads])
def test_a_turn_based_game_is_collected_as_in_tianshou(closing, kind):
    def run(envs):
        np.random.seed(0), envs.seed(0)
        game = tic_tac_toe()
        players = [MARLRandomDiscreteMaskedOffPolicyAlgorithm(game.action_space) for _ in "ab"]
        buffer = VectorReplayBuffer(200, 2)
        collector = Collector(
            MultiAgentOffPolicyAlgorithm(algorithms=players, env=game), envs, buffer
        )
        returns = collector.collect(n_episode=6, reset_before_collect=True).returns
        assert returns.shape == (6, 2) and returns.any()
        envs.reset()
        step = [part.tolist() for part in envs.step(np.array([0, 1]))]
        return returns, buffer.obs.obs, buffer.obs.mask, buffer.rew, step, envs.observation_space

    ours = closing(BridgeVectorEnv(2, launcher=kind(tic_tac_toe, 1), verify=True))
    assert_same(run(ours), run(DummyVectorEnv([tic_tac_toe] * 2)))


@pytest.mark.parametrize("adapter", [stepwire.gym.BridgeVectorEnv, stepwire.gym.BridgeEnv])
def test_other_adapters_say_why_they_cannot_take_a_turn_based_game(adapter):
    with pytest.raises(stepwire.Unsupported, match="Tianshou's PettingZooEnv"):
        adapter(num_envs=1, launcher=Threads(tic_tac_toe))


def test_a_step_that_ctrl_c_has_cut_short_needs_a_reset(closing):
    check_interrupted_steps(closing(BridgeVectorEnv(1, launcher=LONG)), ONE)
