"""The columnar step: what takes it, what falls back to values, and that neither changes a byte."""

import copy
import dataclasses
import pickle
from functools import cache, partial

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeServer, RemoteError
from stepwire._wire.layout import Layout
from stepwire._wire.schemas import MAX_SCHEMAS, Part
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.faults import LARGE, each_client
from tests.helpers.support import address, assert_same, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout, small

SMALL, WIDE = (spaces.Box(-9, 9, (size,), np.float32) for size in (3, LARGE))
OBSERVATIONS = {
    "small": SMALL,
    "large": WIDE,
    "both": spaces.Dict(a=SMALL, b=WIDE, c=spaces.Discrete(5), d=spaces.Box(0, 1, (0,))),
}


class Quiet(gymnasium.Env):
    """Seldom has an info or ends. Its reward tells the values and dtype of the action."""

    action_space = spaces.Box(-1, 1, (2, 2), np.float32)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = float(action.ravel() @ [1.0, 2, 3, 4]) + action.itemsize
        *ends, tells = (self.np_random.random(3) < 0.02).tolist()
        return self._observe(), reward, *ends, {"reward": reward} if tells else {}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_usual_and_unusual_steps_in_any_order(link, name, mode, closing):
    makers = [lambda: Quiet(copy.deepcopy(OBSERVATIONS[name]))] * 3
    options = {"listen": address(link), "launcher": Threads(makers, 2)}
    bridge = closing(BridgeVectorEnv(autoreset_mode=mode, **options))
    local, random = SyncVectorEnv(makers, autoreset_mode=mode), np.random.default_rng(0)
    forms = [np.copy] * 6 + [np.asfortranarray, partial(np.array, dtype=np.float64)]
    ours, theirs = [bridge.reset(seed=1)], [local.reset(seed=1)]
    for _ in range(120):
        actions = random.choice(forms)(random.uniform(-1, 1, (3, 2, 2)).astype(np.float32))
        theirs.append(local.step(actions))
        bridge.step_async(actions)
        actions[:] = 0
        ours.append(bridge.step_wait())
        if random.random() < 0.05:
            with pytest.raises(ValueError, match="has shape"):
                bridge.step(actions.reshape(3, 4))
        if random.random() < 0.05:
            ours.append(bridge.reset()), theirs.append(local.reset())
    assert_same(ours, theirs)
    assert 10 < sum(bool(step[4] or any(step[2] | step[3])) for step in ours if step[2:]) < 70
    assert each_client(bridge.server, "sent_as_values") == [0, 0]


def pong():
    gymnasium.register_envs(ale_py)
    return AtariWrapper(gymnasium.make("ALE/Pong-v5", frameskip=1, max_episode_steps=100))


REAL = {
    "HalfCheetah": partial(gymnasium.make, "HalfCheetah-v5", max_episode_steps=10),
    "Pong": pong,
    "FrozenLake": partial(gymnasium.make, "FrozenLake-v1"),
}


def trained(env):
    return weights(small(PPO, env, n_steps=32, n_epochs=1).learn(64))


@cache
def trained_in_process(name):
    return trained(DummyVecEnv([REAL[name]] * 2))


@pytest.mark.parametrize("name", REAL)
def test_real_envs_train_with_nothing_sent_as_values(link, name, closing):
    bridge = closing(BridgeVecEnv(2, listen=address(link), launcher=Threads(REAL[name], 2)))
    assert trained(bridge) == trained_in_process(name)
    assert bridge.server.status()["episodes"] > 0
    assert each_client(bridge.server, "sent_as_values") == [0, 0]


class Telling(Counter):
    """Its info is what `tell` makes of its count of steps."""

    def __init__(self, tell, length=99):
        super().__init__(length)
        self.tell = tell

    def step(self, action):
        return *super().step(action)[:4], self.tell(self.steps)


def test_an_info_that_has_no_shape_is_sent_as_a_value_for_that_env_alone(link, closing):
    makers = [partial(Telling, lambda n: {"n": n}), partial(Telling, lambda n: {"n": n, "a": "b"})]
    env = closing(BridgeVectorEnv(listen=address(link), launcher=Threads(makers * 2)))
    local = SyncVectorEnv(makers * 2)
    assert_same(rollout(env, 3), rollout(local, 3))
    assert each_client(env.server, "sent_as_values") == [2 * 3]


@pytest.mark.parametrize(
    "tell",
    [
        lambda n: {f"key {n}": n},
        lambda n: {"history": list(range(n))},
        lambda n: {"seen": np.arange(n)},
    ],
    ids=["keys", "lists", "arrays"],
)
def test_infos_whose_shape_is_always_new_arrive_and_fill_no_more_than_the_table(closing, tell):
    server = closing(BridgeServer(1, launcher=Threads(partial(Telling, tell, 999))))
    server.reset()
    for step in range(1, 301):
        assert_same(server.step([[0]]).infos, {0: tell(step)})
    assert 300 - MAX_SCHEMAS <= each_client(server, "sent_as_values")[0] < 50


@pytest.mark.parametrize(
    "info",
    [
        {"a" * 300: 1},
        {"\ud800": 1},
        {1: 2.0},
        {np.str_("a"): 1},
        {str(key): key for key in range(300)},
        {"big": np.ones((1,) * 32)},
        {"record": np.datetime64("2020-01-01")},
        {"nan": np.frombuffer(b"\1\0\x80\x7f", np.float32)[0]},
    ],
    ids=["long key", "surrogate", "int key", "numpy key", "wide", "32 axes", "date", "NaN"],
)
def test_infos_at_the_edge_of_what_a_shape_holds_arrive_as_sent(closing, info):
    server = closing(BridgeServer(1, launcher=Threads(partial(Telling, lambda n: info))))
    server.reset()
    for _ in range(2):
        (arrived,) = server.step([[0]]).infos.values()
        assert_same((arrived, list(arrived)), (info, list(info)))


def test_a_shape_from_a_step_that_failed_is_announced_with_the_next_reply(closing):
    makers = [partial(Telling, lambda n: {"n": n}), Troubled]
    server = closing(BridgeServer(launcher=Threads(makers)))
    server.reset()
    server.call("set", "trouble", ["raise"], slots=[1])
    with pytest.raises(RemoteError):
        server.step([[0], [0]])
    server.reset()
    assert server.step([[0], [0]]).infos == {0: {"n": 2}}


def test_the_gymnasium_adapter_makes_no_dict_for_a_slot(closing, monkeypatch):
    make = partial(Telling, lambda n: {"n": n, "in": {"row": np.ones(2) * n}})
    env = closing(BridgeVectorEnv(3, launcher=Threads(make, 2)))
    expected = rollout(SyncVectorEnv([make] * 3), 3)
    monkeypatch.setattr(Part, "values", None)
    assert_same(rollout(env, 3), expected)


def test_a_batch_is_still_a_plain_dataclass(closing):
    server = closing(BridgeServer(2, launcher=Threads(partial(Telling, lambda n: {"n": n}))))
    server.reset()
    clones = [copy.deepcopy, dataclasses.replace, lambda b: pickle.loads(pickle.dumps(b))]
    for n, clone in enumerate(clones, 1):
        assert clone(server.step([[0], [0]])).infos == {0: {"n": n}, 1: {"n": n}}
    batch = server.step([[0], [0]])
    batch.infos[0]["n"] = "changed"
    assert dataclasses.asdict(batch)["infos"] == {0: {"n": "changed"}, 1: {"n": 4}}


@pytest.mark.parametrize("name", [*OBSERVATIONS, "sequence"])
def test_a_client_whose_slots_are_all_masked_is_not_asked(link, name, closing):
    space = OBSERVATIONS.get(name, spaces.Dict(a=spaces.Sequence(SMALL, stack=True)))
    launcher = Threads(partial(Sampler, space, ends=0), 2)
    server = closing(BridgeServer(2, listen=address(link), launcher=launcher, verify=True))
    layout = Layout(space, "")
    shown = copy.deepcopy(layout.rows(layout.split(server.reset(0).observations), 2)[1])
    for _ in range(6):
        batch = server.step(np.zeros((2, 3)), np.array([True, False]))
        repeated = layout.rows(layout.split(batch.observations), 2)[1]
        assert_same(repeated, shown)
        for part in layout.split(repeated):
            np.asarray(part)[...] = 1  # the trainer may change what it is given
    # Observations that went straight into the trainer's own batch may have to be asked for once.
    assert 1 <= server._run.core.seats[1].seq <= 1 + (link != "tcp" and name in ("large", "both"))
