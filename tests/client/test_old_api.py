"""Envs with the old gym's API. tests/heavy has those of the real gym and dm_env."""

import runpy
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from stepwire import BridgeError, BridgeServer, RemoteError, adapt, run_client
from stepwire.gym import BridgeVectorEnv
from tests.helpers.support import ONE_FILE_CLIENT, address, assert_same
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout


class Old:
    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)
    limit = 3

    def seed(self, seed):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.t = 0
        return self.np_random.rand(1)

    def step(self, action):
        self.t += 1
        seen = self.np_random.rand(1)
        fell, late = bool(seen[0] < 0.2), self.t == self.limit
        info = {"t": self.t, **({"TimeLimit.truncated": not fell} if late else {})}
        return seen, float(action), fell or late, info


class New(gymnasium.Env):
    """The same env with today's API: the oracle."""

    observation_space, action_space = Old.observation_space, Old.action_space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        if seed is not None:
            self.random = np.random.RandomState(seed)
        return self.random.rand(1), {}

    def step(self, action):
        self.t += 1
        seen = self.random.rand(1)
        fell = bool(seen[0] < 0.2)
        return seen, float(action), fell, self.t == 3 and not fell, {"t": self.t}


def test_an_env_whose_reset_takes_no_seed_is_recognised(closing):
    env = closing(BridgeVectorEnv(2, launcher=Threads(Old), verify=True, autoreset_mode="SameStep"))
    expected = rollout(SyncVectorEnv([New] * 2, autoreset_mode="SameStep"), 30)
    assert_same(rollout(env, 30), expected)
    assert all(any(step[flag].any() for step in expected[1:]) for flag in (2, 3))


class HalfPorted(Old, gymnasium.Env):
    pass


class WithSeed(HalfPorted):
    def reset(self, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        return super().reset()


class WithInfo(WithSeed):
    def reset(self, seed=None, options=None):
        return super().reset(seed), {}


@pytest.mark.parametrize("kind", [HalfPorted, WithSeed, WithInfo])
def test_one_that_claims_gymnasium_s_api_is_told_the_option(closing, kind):
    with pytest.raises(RemoteError, match=r"stepwire.adapt\(env, api='gym'\)"):
        rollout(closing(BridgeVectorEnv(2, launcher=Threads(kind), verify=True)))
    adapted = Threads(lambda: adapt(kind(), "gym"))
    env = closing(BridgeVectorEnv(2, launcher=adapted, autoreset_mode="SameStep"))
    assert_same(rollout(env), rollout(SyncVectorEnv([New] * 2, autoreset_mode="SameStep")))


@pytest.mark.parametrize("with_info", [False, True])
def test_an_observation_that_looks_like_one_with_an_info_is_kept_whole(with_info):
    env, seen = Old(), (1, {"a": 0})
    env.observation_space = spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(2))])
    env.reset = lambda: (seen, {"level": 3}) if with_info else seen
    assert adapt(env).reset() == (seen, {"level": 3} if with_info else {})


def test_a_seed_that_cannot_be_given_is_not_dropped_in_silence():
    env = Old()
    env.seed(0)
    env.seed = None
    with pytest.warns(UserWarning, match="takes no seed"):
        adapt(env).reset(seed=1)


@pytest.mark.parametrize("client", ["stepwire's", "one file"])
def test_options_that_cannot_be_given_are_refused(closing, client):
    serve = run_client if client == "stepwire's" else runpy.run_path(str(ONE_FILE_CLIENT))["serve"]
    server = closing(BridgeServer(1, listen=address("ws")))
    threading.Thread(target=serve, args=(Old, 1, server.addresses[0]), daemon=True).start()
    with pytest.raises(RemoteError, match="reset options, but Old takes none"):
        server.reset(1, {"task": "stack"})
    assert_same(server.reset(1, {}).observations[0], New().reset(seed=1)[0])


@pytest.mark.parametrize("op", ["set", "set_outer"])
def test_a_set_reaches_the_env_itself(closing, op):
    old = Old()
    env = closing(BridgeVectorEnv(1, launcher=Threads(lambda: old)))
    env.server.call(op, "limit", [9])
    assert (old.limit, env.get_attr("limit")) == (9, (9,))


def test_the_same_env_twice_is_noticed_through_the_adapter():
    with pytest.raises(BridgeError, match="same env twice"):
        run_client(partial(adapt, Old()), 2, address("ws"))


def test_what_a_dm_env_needs_is_named(monkeypatch):
    class Timesteps:
        reset = step = observation_spec = action_spec = None

    with pytest.raises(BridgeError, match=r"no observation_space.*api='dm_env'"):
        adapt(Timesteps())
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(BridgeError, match="pip install shimmy"):
        adapt(Timesteps(), "dm_env")
