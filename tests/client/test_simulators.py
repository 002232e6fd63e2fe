"""Batched torch simulators, in the shapes of Isaac Lab, ManiSkill and EnvPool."""

import sys
from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import OrderEnforcing
from gymnasium.wrappers.vector import TransformReward

from stepwire import RemoteError, Unsupported, adapt
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import manual
from tests.helpers.envs import Counter
from tests.helpers.simulators import Isaac, ManiSkill, OffCpu, OlderIsaac
from tests.helpers.support import assert_same, log_rows
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout

SAME, NEXT = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


class Single(gymnasium.Env):
    """One env of those batches, as a plain env: the oracle."""

    observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"policy": np.float32([0])}, {}

    def step(self, action):
        self.t += 1
        return {"policy": np.float32([self.t])}, 1 + action[0], False, self.t == self.length, {}


def singles(count=2, mode=SAME):
    return SyncVectorEnv([partial(Single, 3 + i) for i in range(count)], autoreset_mode=mode)


def essentials(env):
    """A rollout, with only the final observations of its infos."""
    return [(*step[:-1], step[-1].get("final_obs")) for step in rollout(env)]


@pytest.fixture
def bridge(closing):
    return lambda make, count=2, **options: closing(
        BridgeVectorEnv(count, launcher=Threads(make), **options)
    )


@pytest.mark.parametrize("tensor", [torch.Tensor, OffCpu])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "kind",
    [Isaac, OlderIsaac, ManiSkill, lambda **given: OrderEnforcing(Isaac(**given))],
    ids=["isaac", "unnamed", "maniskill", "as-gymnasium-makes-it"],
)
def test_a_simulator_gives_what_its_envs_would_give_alone(bridge, tmp_path, kind, count, tensor):
    make = partial(kind, num_envs=count, tensor=tensor)
    env = bridge(make, count, verify=True, episode_log=tmp_path / "log")
    assert_same(essentials(env), essentials(singles(count)))
    assert {row[1::3] for row in log_rows(tmp_path / "log")} == {(i, 3 + i) for i in range(count)}


def test_tensors_in_infos_arrive_as_numbers(bridge):
    isaac, maniskill = (
        rollout(bridge(partial(kind, tensor=OffCpu)), 3)[-1][-1] for kind in (Isaac, ManiSkill)
    )
    assert_same(isaac["success"], np.array([True, False]))
    assert isaac["log"]["Episode_Reward/alive"].tolist() == [0.5, 0.5]
    assert_same(maniskill["final_info"]["success"], np.array([True, False]))


def test_calls_and_rendering_reach_the_simulator_which_is_closed_once(bridge):
    simulator = Isaac()
    env = bridge(lambda: adapt(OrderEnforcing(simulator), action_device="cpu"))
    env.reset()
    env.set_attr("finals", 5)
    assert (simulator.finals, env.get_attr("finals")) == (5, (5, 5))
    assert [frame.shape for frame in env.render()] == [(8, 6, 3)] * 2
    env.close()
    assert simulator.closings == 1
    frames = bridge(partial(ManiSkill, tensor=OffCpu)).render()
    assert [frame[0, 0, 0] for frame in frames] == [0, 1]


class Elsewhere(Isaac):
    """The device "meta" is the only one besides the CPU that every machine has."""

    def pay(self, actions):
        self.given = type(actions).__name__, str(actions.device), str(actions.dtype)
        return torch.ones(self.num_envs)


@pytest.mark.parametrize(
    ("declared", "option", "given"),
    [
        ("meta", None, ("Tensor", "meta", "torch.float32")),
        (torch.device("meta"), None, ("Tensor", "meta", "torch.float32")),
        (None, None, ("Tensor", "cpu", "torch.float32")),
        ("cpu", "meta", ("Tensor", "meta", "torch.float32")),
        ("meta", "numpy", ("ndarray", "cpu", "float32")),
    ],
)
def test_actions_are_on_the_simulator_s_own_device(bridge, declared, option, given):
    simulator = Elsewhere()
    simulator.device = declared
    rollout(bridge(lambda: adapt(simulator, action_device=option)), 1)
    assert simulator.given == given


class WantsArrays(Isaac):
    def pay(self, actions):
        return super().pay(torch.from_numpy(actions))


class GivesArrays(Isaac):
    def observe(self):
        return {"policy": self.t[:, None].float().numpy()}


@pytest.mark.parametrize(
    ("kind", "advice", "device"), [(WantsArrays, "numpy", "numpy"), (GivesArrays, "cuda", "cpu")]
)
def test_the_wrong_kind_of_actions_names_the_option(bridge, kind, advice, device):
    with pytest.raises(RemoteError, match=f"adapt.env, action_device='{advice}'"):
        rollout(bridge(kind))
    env = bridge(lambda: adapt(kind(), action_device=device))
    assert_same(essentials(env), essentials(singles()))


class ArraysInTensorsOut(gymnasium.vector.VectorWrapper):
    """Its step has begun its work when it finds that it has not been given an array."""

    def reset(self, **arguments):
        seen, infos = self.env.reset(**arguments)
        return torch.from_numpy(seen), infos

    def step(self, actions):
        seen, *rest = self.env.step(np.asarray(actions))
        torch.from_numpy(actions)
        return torch.from_numpy(seen), *rest


def pendulums(wrap=lambda env: env):
    return SyncVectorEnv([lambda: wrap(gymnasium.make("Pendulum-v1"))] * 2, autoreset_mode=SAME)


def test_a_vector_env_that_gives_tensors_and_wants_arrays_still_gets_arrays(bridge):
    env = bridge(lambda: ArraysInTensorsOut(pendulums()))
    assert_same(rollout(env), rollout(pendulums()))
    env = bridge(lambda: ArraysInTensorsOut(pendulums()))
    env.reset()  # which cannot be repeated
    with pytest.raises(RemoteError, match="action_device='numpy'"):
        env.step(env.action_space.sample())


def test_a_reset_is_not_repeated_over_what_the_trainer_has_set_since(bridge):
    env = bridge(lambda: ArraysInTensorsOut(pendulums()))
    env.reset(seed=0)
    env.set_attr("state", np.array([0.5, 0.0]))
    with pytest.raises(RemoteError, match="action_device='numpy'"):
        env.step(env.action_space.sample())


class HarderAtEachReset(ArraysInTensorsOut):
    """Its level shows in the rewards, and not in an episode's first observation."""

    def __init__(self, env, level):
        super().__init__(env)
        self.level = level

    def reset(self, **arguments):
        self.level += 1
        return super().reset(**arguments)

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, rewards * np.asarray(self.level), *rest


class AsArrays(gymnasium.vector.VectorWrapper):
    def reset(self, **arguments):
        seen, infos = self.env.reset(**arguments)
        return seen.numpy(), infos

    def step(self, actions):
        seen, *rest = self.env.step(actions)
        return seen.numpy(), *rest


class CountsItsSteps(gymnasium.Wrapper):
    lifetime = 0  # which becomes the env's own only at its first step

    def step(self, action):
        self.lifetime += 1
        seen, reward, *rest = self.env.step(action)
        return seen, reward * self.lifetime, *rest


COUNTING = {
    "int": lambda: HarderAtEachReset(pendulums(), 0),
    "array": lambda: HarderAtEachReset(pendulums(), np.zeros(2, int)),
    "tensor": lambda: HarderAtEachReset(pendulums(), torch.zeros(2, dtype=torch.int32)),
    "steps of an inner env": lambda: ArraysInTensorsOut(pendulums(CountsItsSteps)),
}


@pytest.mark.parametrize("make", COUNTING.values(), ids=COUNTING)
def test_a_vector_env_that_counts_does_not_go_on_with_a_reset_or_step_too_many(bridge, make):
    env = bridge(make)
    env.reset(seed=0)
    with pytest.raises(RemoteError, match="action_device='numpy'"):
        env.step(env.action_space.sample())
    env = bridge(lambda: adapt(make(), action_device="numpy"))
    assert_same(rollout(env), rollout(AsArrays(make())))


class SingleOffCpu(Single):
    def reset(self, **arguments):
        seen, info = super().reset(**arguments)
        return self.moved(seen), info

    def step(self, action):
        seen, *rest = super().step(action.to("cpu"))
        return self.moved(seen), *rest

    def moved(self, seen):
        return {"policy": torch.from_numpy(seen["policy"]).as_subclass(OffCpu)}


def test_a_single_env_of_tensors_is_served_once_its_device_is_named(bridge):
    with pytest.raises(RemoteError, match=r"adapt\(env, action_device="):
        bridge(partial(SingleOffCpu, 3), 1).reset()
    env = bridge(
        lambda: adapt(SingleOffCpu(3), action_device="cpu"),
        1,
        verify=True,
        autoreset_mode="SameStep",
    )
    assert_same(rollout(env), rollout(singles(1)))


@pytest.mark.parametrize("kind", [Isaac, OlderIsaac, ManiSkill])
def test_without_final_observations_it_fails_unless_the_user_opts_out(bridge, kind):
    with pytest.raises(RemoteError, match=r"at step 3: .*final_observations=False"):
        rollout(bridge(partial(kind, finals=False)))
    env = bridge(lambda: adapt(kind(finals=False), final_observations=False), verify=True)
    ours, theirs = essentials(env), essentials(singles())
    assert_same([step[:-1] for step in ours], [step[:-1] for step in theirs])
    assert_same(ours[3][-1].tolist(), [{"policy": np.float32([0])}, None])


def test_what_adapt_returns_takes_gymnasium_s_vector_wrappers(bridge):
    def doubled(env):
        return TransformReward(env, lambda rewards: 2 * rewards)

    env = bridge(lambda: doubled(adapt(OlderIsaac(tensor=OffCpu), autoreset_mode=SAME)))
    assert_same(essentials(env), essentials(doubled(singles())))


@pytest.mark.parametrize(
    ("finals", "sign"), [(True, "3: .* gave final observations"), (False, "4: .* gave a reward")]
)
def test_one_that_names_no_mode_is_not_taken_for_next_step(bridge, finals, sign):
    env = bridge(partial(ManiSkill, finals=finals), autoreset_mode=NEXT)
    with pytest.raises(RemoteError, match=f"at step {sign}.*autoreset_mode="):
        rollout(env)


def test_one_that_is_no_vector_env_must_name_any_mode_but_same_step(bridge):
    with pytest.raises(Unsupported, match=r"'UNNAMED'.*adapt\(env, autoreset_mode="):
        bridge(OlderIsaac, autoreset_mode=NEXT)


class Pool(gymnasium.vector.VectorEnv):
    """EnvPool's shape: it resets on the next step, and its spaces are those of one env."""

    metadata: ClassVar = {"autoreset_mode": NEXT}
    num_envs, is_vector_env = 2, True
    observation_space = single_observation_space = Single.observation_space
    action_space = single_action_space = Single.action_space

    def __init__(self):
        inner = singles(mode=NEXT)
        self.reset, self.step = inner.reset, inner.step


class UnnamedPool(Pool):
    metadata: ClassVar = {}


@pytest.mark.parametrize("kind", [Pool, UnnamedPool])
def test_one_that_resets_on_the_next_step_serves_that_mode(bridge, kind):
    env = bridge(kind, autoreset_mode="NextStep")
    assert_same(essentials(env), essentials(singles(mode=NEXT)))


def test_under_sb3_envpool_is_refused_with_what_to_use_instead():
    with pytest.raises(Unsupported, match=r"single envs.*Env\(autoreset_mode='NextStep'\)"):
        BridgeVecEnv(2, launcher=Threads(Pool))


class Undeclared:
    """A batch that only its results give away."""

    num_envs, observation_space, action_space = 2, Single.observation_space, Single.action_space

    def __init__(self):
        inner = singles()
        self.reset, self.step = inner.reset, inner.step


def test_a_batch_that_cannot_be_recognised_names_the_option(bridge):
    with pytest.raises(RemoteError, match="api='batched'"):
        bridge(Undeclared, 1).reset()
    env = bridge(lambda: adapt(Undeclared(), "batched"))
    assert_same(essentials(env), essentials(singles()))


def test_a_wrapper_that_makes_one_env_of_a_batch_is_one_env():
    env = OrderEnforcing(Isaac(1))  # as ManiSkill's CPUGymWrapper does
    env.observation_space, env.action_space = Single.observation_space, Single.action_space
    assert adapt(env) is env


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"api": "isaac"}, "api must be"),
        ({"autoreset_mode": "sometimes"}, "autoreset_mode must be"),
        ({"final_observations": False}, "add api='batched'"),
        ({"api": "batched"}, "needs `num_envs`"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, complaint):
    with pytest.raises(Exception, match=complaint):
        adapt(Counter(), **options)


def test_the_manual_s_example_runs_and_imports_no_torch_for_a_numpy_simulator(spawn, tmp_path):
    check = "\nassert 'torch' not in __import__('sys').modules"
    (tmp_path / "example.py").write_text(
        manual.example("envs/python-envs.md") + "\nimport stepwire.gym, gymnasium"
        "\nfrom tests.helpers.threads import Threads"
        "\nmake = lambda: gymnasium.make_vec('CartPole-v1', 2)"
        "\nenv = stepwire.gym.BridgeVectorEnv(2, launcher=Threads(make), autoreset_mode='NextStep')"
        "\nenv.reset(), env.step([0, 0]), env.close()" + check
    )
    process = spawn(sys.executable, "example.py", cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0 and "[1. 1. 1. 1.]" in output, output
