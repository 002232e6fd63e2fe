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

from stepwire import BridgeError, RemoteError, Unsupported, adapt
from stepwire._client.serving import batched
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import manual
from tests.helpers.envs import Counter
from tests.helpers.simulators import EnvPool, Isaac, ManiSkill, OffCpu, OlderIsaac, Unnamed
from tests.helpers.support import assert_same, log_rows
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout

pytestmark = pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")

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


def singles(count=2):
    return SyncVectorEnv([partial(Single, 3 + i) for i in range(count)], autoreset_mode=SAME)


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
    [Isaac, OlderIsaac, ManiSkill, Unnamed, lambda **given: OrderEnforcing(Isaac(**given))],
    ids=["isaac", "older-isaac", "maniskill", "unnamed", "as-gymnasium-makes-it"],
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


class CountsResets(gymnasium.Wrapper):
    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return self.env.reset(**arguments)


def pendulums():
    envs = [lambda: CountsResets(gymnasium.make("Pendulum-v1"))] * 2
    return SyncVectorEnv(envs, autoreset_mode=SAME)


def test_a_vector_env_that_fails_on_tensors_is_not_reset_again_and_names_the_option(bridge):
    env = bridge(lambda: ArraysInTensorsOut(pendulums()))
    with pytest.raises(RemoteError, match=r"at step 1: .*action_device='numpy'"):
        rollout(env)
    assert env.get_attr("resets") == (1, 1)
    env = bridge(lambda: adapt(ArraysInTensorsOut(pendulums()), action_device="numpy"))
    assert_same(rollout(env), rollout(pendulums()))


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


@pytest.mark.parametrize("kind", [Isaac, OlderIsaac, Unnamed])
def test_without_final_observations_it_fails_unless_the_user_opts_out(bridge, kind):
    with pytest.raises(RemoteError, match=r"at step 3: .*final_observations=False"):
        rollout(bridge(partial(kind, finals=False)))
    options = {"autoreset_mode": None if kind is Isaac else SAME, "final_observations": False}
    env = bridge(lambda: adapt(kind(finals=False), **options), verify=True)
    ours, theirs = essentials(env), essentials(singles())
    assert_same([step[:-1] for step in ours], [step[:-1] for step in theirs])
    assert_same(ours[3][-1].tolist(), [{"policy": np.float32([0])}, None])


def test_what_adapt_returns_takes_gymnasium_s_vector_wrappers(bridge):
    def doubled(env):
        return TransformReward(env, lambda rewards: 2 * rewards)

    env = bridge(lambda: doubled(adapt(OlderIsaac(tensor=OffCpu), autoreset_mode=SAME)))
    assert_same(essentials(env), essentials(doubled(singles())))


class Sparse(Unnamed):
    """Nothing that it returns shows when it resets."""

    def __init__(self):
        super().__init__(finals=False)

    def pay(self, actions):
        return torch.zeros(self.num_envs)


class UnnamedPool(EnvPool):
    metadata: ClassVar = {}


@pytest.mark.parametrize("kind", [Sparse, Unnamed, OlderIsaac, UnnamedPool])
def test_one_that_names_no_mode_is_never_taken_for_next_step(bridge, kind):
    with pytest.raises(Unsupported, match=r"'UNNAMED'.*adapt\(env, autoreset_mode="):
        bridge(kind, autoreset_mode=NEXT)


def test_nor_is_it_when_its_client_offers_that_mode_as_released_ones_do(bridge, monkeypatch):
    monkeypatch.setitem(batched._OFFERS, None, {"same_step", "next_step"})
    with pytest.raises(Unsupported, match="'UNNAMED'"):
        bridge(Sparse, autoreset_mode=NEXT)
    assert bridge(Sparse).metadata["autoreset_mode"] is SAME


@pytest.mark.parametrize("kind", [Sparse, UnnamedPool])
def test_without_final_observations_to_prove_same_step_the_mode_must_be_named(bridge, kind):
    with pytest.raises(RemoteError, match=r"gave no infos.*autoreset_mode="):
        rollout(bridge(kind), 100)
    with pytest.raises(BridgeError, match=r"names no autoreset mode.*autoreset_mode='SameStep'"):
        adapt(kind(), final_observations=False)


@pytest.mark.parametrize("make", [EnvPool, lambda: adapt(UnnamedPool(), autoreset_mode=NEXT)])
def test_one_that_resets_on_the_next_step_serves_that_mode(bridge, make):
    assert_same(rollout(bridge(make), 40), rollout(adapt(EnvPool()), 40))


def test_under_sb3_envpool_is_refused_with_what_to_use_instead():
    with pytest.raises(Unsupported, match=r"single envs.*Env\(autoreset_mode='NextStep'\)"):
        BridgeVecEnv(2, launcher=Threads(EnvPool))


def pools(*seeds):
    seeds = list(seeds)
    launcher = Threads(lambda: EnvPool(seed=seeds.pop()), len(seeds))
    return BridgeVectorEnv(2 * len(seeds), launcher=launcher)


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("seeds", [(42, 42), (0, 1)], ids=["the-same", "overlapping"])
def test_pools_that_are_copies_are_refused_with_how_to_seed_them(closing, seeds, seed):
    with pytest.raises(Unsupported, match=r"repeat each other's episodes.*STEPWIRE_SLOT"):
        closing(pools(*seeds)).reset(seed=seed)


def test_pools_may_differ_or_be_copies_on_purpose(closing):
    env = closing(pools(0, 2))
    assert len(np.unique(env.reset(seed=7)[0], axis=0)) == 4
    assert "vector_fixed_seeds" not in env.metadata
    first, second = np.split(closing(pools(0, 0)).reset(seed=[0, 1, 0, 1])[0], 2)
    assert_same(first, second)


class Mirrored(gymnasium.vector.VectorWrapper):
    def render(self):
        return self.env.render()[:, :, ::-1]


def test_a_pool_draws_every_slot_unless_a_wrapper_would_be_bypassed(bridge):
    for make in (EnvPool, lambda: TransformReward(EnvPool(), abs)):
        assert [frame[0, 0, 0] for frame in bridge(make).render()] == [0, 1]
    with pytest.raises(RemoteError, match="one for each of its 2 envs"):
        bridge(lambda: Mirrored(EnvPool())).render()


def test_the_reset_s_seed_reaches_torch_s_generator_unless_the_user_has_seeded_it(bridge):
    def second_goal(env, seed_torch, seed):
        seed_torch()
        env.reset(seed=seed)
        return [env.step(torch.zeros(2, 2).numpy()) for _ in range(3)][-1][-1]["goal"].tolist()

    env, by_the_user = bridge(ManiSkill), partial(torch.manual_seed, 5)
    with torch.random.fork_rng():
        first, again, other = (second_goal(env, torch.seed, seed) for seed in (0, 0, 1))
        assert first == again != other
        assert second_goal(env, by_the_user, 0) == second_goal(ManiSkill(), by_the_user, 0)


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
