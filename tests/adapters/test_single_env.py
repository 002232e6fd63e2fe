"""One remote env is as good as the local one, under the new API and the old."""

import dataclasses
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3 import A2C
from stable_baselines3.common.env_checker import check_env as sb3_check

from stepwire import BridgeServer, Diverged
from stepwire.gym import BridgeEnv, OldGymEnv
from tests.helpers.callers import ONE_FILE, Witness, clipped_pendulum, launcher
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import address, assert_same, log_rows, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import SEED, Gadget, Racer, plugrl_server, small

NESTED = spaces.Dict(
    flat=spaces.Box(0, 1, ()), pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Text(4)])
)


@pytest.fixture
def remote(closing):
    return lambda factory, **options: closing(BridgeEnv(launcher=Threads(factory), **options))


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|not having a spec)")
@pytest.mark.filterwarnings("error", append=True)
@pytest.mark.parametrize("check", [gymnasium_check, sb3_check])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", Gadget])
def test_both_env_checkers_pass(remote, check, env):
    check(remote(env))


@pytest.mark.parametrize("both", [(), (NESTED, NESTED["pair"]), (spaces.MultiBinary(3),) * 2])
def test_it_gives_what_the_local_env_gives_and_never_resets_itself(remote, both):
    def run(env):
        env.action_space.seed(0)
        results = [env.reset(seed=3, options={"level": 2})]
        for step in range(1, 16):  # episodes end on the way, and are stepped on
            results.append(env.step(env.action_space.sample()))
            results += [env.reset()] if step % 5 == 0 else []
        return results, env.get_wrapper_attr("history")

    factory = partial(Sampler, *both)
    assert_same(run(remote(factory, verify=True)), run(factory()))


def test_verify_covers_what_the_adapter_hands_over(remote, monkeypatch):
    env = remote(Counter, verify=True)
    env.reset()
    monkeypatch.setattr(env._observations, "row", lambda batch, index: batch[index] + 1)
    with pytest.raises(Diverged, match="step 1: the observation"):
        env.step(np.zeros(1))


def test_a_discrete_action_may_be_an_int_or_an_array_of_no_dimensions(remote):
    env = remote("FrozenLake-v1")  # it looks its action up in a dict, which an array would break
    env.reset(seed=0)
    assert all(env.step(action)[0] in env.observation_space for action in (0, np.array(3)))


def test_wrappers_reach_the_remote_env_s_attributes(remote):
    def run(env):
        env = gymnasium.wrappers.TimeLimit(env, 5)
        done = [env.set_wrapper_attr("length", 8), env.set_wrapper_attr("new", 1, force=False)]
        with pytest.raises(AttributeError, match="absent"):
            env.get_wrapper_attr("absent")
        has = [*map(env.has_wrapper_attr, ("length", "new"))]
        return done, has, env.get_wrapper_attr("echo")(1, b=2), env.render(), env.metadata

    assert_same(run(remote(Gadget)), run(Gadget()))


@pytest.mark.parametrize("dialect", ["native", "plugrl"])
def test_a_trainer_that_takes_one_env_ends_with_the_same_weights(remote, closing, dialect):
    def run(env):
        return weights(small(A2C, env).learn(80))

    name = "CartPole-v1"
    env = remote(name) if dialect == "native" else closing(BridgeEnv(plugrl_server(name, 1, SEED)))
    assert run(env) == run(gymnasium.make(name))


def test_it_is_one_env(closing):
    with pytest.raises(ValueError, match="BridgeVectorEnv"):
        BridgeEnv(num_envs=2)
    with pytest.raises(ValueError, match="BridgeVectorEnv"):
        BridgeEnv(closing(BridgeServer(2, listen=address("tcp"))))


def test_the_old_api_with_learn_to_race_s_calls_and_shapes(remote, link, tmp_path):
    env = OldGymEnv(remote(Racer, listen=address(link), episode_log=tmp_path / "log"))
    local = Racer()
    assert env.seed(5) == [5]
    kept = []
    for steering, seed in ((0.0, 5), (1.0, None)):
        expected = local.reset(seed=seed, options={"random_pos": True})[0]
        kept.append((env.reset(random_pos=True), expected))
        done = False
        while not done:
            seen, reward, done, info = env.step(np.array([steering, 0.25]))
            expected, paid, crashed, late, said = local.step(np.array([steering, 0.25]))
            kept.append(((seen, reward, done), (expected, paid, crashed or late)))
        assert_same(info, {"metrics": said["metrics"], "TimeLimit.truncated": not steering})
    assert_same(*zip(*kept, strict=True))
    assert seen["images"]["CameraFrontRGB"].nbytes == 589_824
    assert [row[4] for row in log_rows(tmp_path / "log")] == [4, 1]


def test_the_old_api_on_a_plugrl_client(closing):
    env = OldGymEnv(closing(BridgeEnv(plugrl_server("CartPole-v1", 1, 4))))
    local = OldGymEnv(gymnasium.make("CartPole-v1"))
    for seed in (4, None):
        assert_same(env.reset(), local.reset(seed=seed))
        while not (result := env.step(1))[2]:
            assert_same(result[:3], local.step(1)[:3])
        assert_same(result[:3], local.step(1)[:3])


def test_the_old_api_seeds_only_the_next_reset(remote):
    env = OldGymEnv(remote(Counter))
    env.seed(3)
    seeds = []
    for keywords in ({}, {}, {"seed": 9}):
        env.reset(**keywords)
        seeds.append(env.env.get_wrapper_attr("last_seed"))
    assert seeds == [3, None, 9]


@pytest.mark.parametrize("client", ["local", "stranger", ONE_FILE])
def test_its_spec_rebuilds_the_env(closing, client):
    def run(env):
        return env.reset(seed=1), [env.step(np.ones(1, np.float32))[::3] for _ in range(4)]

    env = closing(BridgeEnv(launcher=launcher(client, "clipped_pendulum")))
    assert env.spec == clipped_pendulum().spec
    assert_same(run(gymnasium.make(env.spec)), run(env))
    env.close()
    assert str(env) == "<BridgeEnv<Pendulum-v1>>"


@pytest.mark.parametrize(
    "changes",
    [
        {"entry_point": "os:getcwd"},
        {"entry_point": "a_module_that_only_the_client_has:Env"},
        {"additional_wrappers": (WrapperSpec("Popen", "subprocess:Popen", {}),)},
        {"kwargs": {"sutton_barto_reward": object()}},
    ],
    ids=["a function", "an unknown env", "no wrapper", "an argument that cannot travel"],
)
def test_a_stranger_s_spec_names_only_envs_and_wrappers_that_the_trainer_has(remote, changes):
    def make():
        env = Counter()
        env.spec = dataclasses.replace(gymnasium.spec("CartPole-v1"), **changes)
        return env

    env = remote(make)
    (told,) = env.server.call("get", "spec")
    assert (env.spec, told.entry_point, told.additional_wrappers) == (None, None, ())
    assert (told.id, told.max_episode_steps) == ("CartPole-v1", 500)


def test_an_env_that_the_trainer_has_imported_need_not_be_registered(remote):
    env = remote(partial(gymnasium.make, EnvSpec("Own-v0", Witness)))
    assert type(gymnasium.make(env.spec).unwrapped) is Witness


def test_there_is_no_spec_where_none_can_be_had(remote, closing):
    closed = remote("CartPole-v1")
    closed.close()
    plugrl = closing(BridgeEnv(plugrl_server("CartPole-v1", 1, 4)))
    assert [env.spec for env in (remote(Counter), plugrl, closed)] == [None] * 3
