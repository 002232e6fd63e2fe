"""Factories that make a VectorEnv, factories that make the wrong thing, and clients that stay."""

import sys
from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeError, BridgeServer, RemoteError, Unsupported, run_client
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import address, assert_same, log_rows, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import Gadget, listening, rollout, small

SAME, NEXT, DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED
SERVED = [(SAME, SAME), (NEXT, NEXT), (DISABLED, DISABLED), (DISABLED, SAME)]
REFUSED = [(a, b) for a in AutoresetMode for b in AutoresetMode if (a, b) not in SERVED]
NESTED = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Text(3)]), b=spaces.Box(0, 1, (2,)))


class Flagged(Sampler):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {"is_success": result[2], "row": np.arange(2), 7: 0.5, **info}


class Simulator(gymnasium.vector.VectorEnv):
    """Two counters in one array, with a batched simulator's habits rather than Gymnasium's."""

    metadata: ClassVar = {"autoreset_mode": SAME}
    num_envs, gravity = 2, 9.8
    single_observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,), np.float32))
    single_action_space = spaces.Discrete(2)
    action_space = batch_space(single_action_space, 2)

    def __init__(self, final_key="final_observation"):
        self.final_key = final_key

    def reset(self, *, seed=None, options=None):
        assert seed is None or isinstance(seed, int)
        self.t = np.zeros((2, 1))  # float64, in one array that every step reuses
        return {"t": self.t}, {}

    def step(self, actions):
        self.t += 1
        ended = self.t[:, 0] == [2, 3]
        infos = {self.final_key: {"t": self.t.copy()}, "fps": 60, "wind": np.arange(3)}
        self.t[ended] = 0
        return {"t": self.t}, np.ones(2, np.float32), ended, np.zeros(2, bool), infos

    def double(self):
        self.gravity *= 2


def sync(mode, env=Gadget, count=2):
    return partial(SyncVectorEnv, [env] * count, autoreset_mode=mode)


@pytest.mark.parametrize("space", [None, NESTED], ids=["box", "nested"])
@pytest.mark.parametrize(("own", "asked"), SERVED)
def test_two_vector_envs_equal_one_local_one_under_verify(closing, own, asked, space, tmp_path):
    env = partial(Flagged, space, space)
    options = {"autoreset_mode": asked, "verify": True, "episode_log": tmp_path / "log"}
    bridge = closing(BridgeVectorEnv(4, launcher=Threads(sync(own, env), 2), **options))
    local = sync(asked, env, 4)()
    results = rollout(local, 20)
    assert_same(rollout(bridge, 20), results)
    assert bridge.metadata == local.metadata
    ends = sum((each[2] | each[3]).sum() for each in results if len(each) == 5)
    assert len(log_rows(tmp_path / "log")) == ends > 0


@pytest.mark.parametrize(("own", "asked"), REFUSED)
def test_a_mode_that_cannot_give_what_is_asked_is_refused_by_name(own, asked):
    with pytest.raises(Unsupported, match=rf"autoreset {asked.name}\).* mode is '{own.name}'"):
        BridgeVectorEnv(2, launcher=Threads(sync(own)), autoreset_mode=asked)


@pytest.mark.parametrize(
    ("factory", "mode"),
    [
        (partial(gymnasium.make_vec, "CartPole-v1", 2, "vector_entry_point"), NEXT),
        (partial(AtariVectorEnv, "pong", 2, max_num_frames_per_episode=80, num_threads=1), NEXT),
    ],
    ids=["numpy-cartpole", "ale"],
)
def test_a_real_batched_simulator_gives_what_it_gives_locally(closing, factory, mode):
    env = closing(BridgeVectorEnv(2, launcher=Threads(factory), autoreset_mode=mode, verify=True))
    ours, theirs = rollout(env, 40)[1:], rollout(closing(factory()), 40)[1:]
    for (seen, rewards, *flags, _), (expected, paid, *ends, _) in zip(ours, theirs, strict=True):
        assert_same([seen, rewards, *flags], [expected, paid.astype(float), *ends])
    assert np.any([step[2:4] for step in ours])


@pytest.mark.parametrize("own", [SAME, DISABLED])
def test_sb3_ends_with_the_same_weights(closing, own):
    def run(env):
        return weights(small(A2C, env).learn(120))

    cart = partial(gymnasium.make, "CartPole-v1", max_episode_steps=15)
    env = closing(BridgeVecEnv(4, launcher=Threads(sync(own, cart), 2), verify=True))
    assert run(env) == run(DummyVecEnv([cart] * 4))
    assert "vector_autoreset_mode" not in env.metadata


def test_a_simulator_s_own_habits_are_understood(closing):
    env = closing(BridgeVecEnv(2, launcher=Threads(Simulator), verify=True))
    env.seed(0)
    env.reset()
    env.step([0, 0])
    seen, _, dones, infos = env.step([0, 0])
    assert_same([seen["t"], dones], [np.float32([[0], [2]]), np.array([True, False])])
    assert infos[0]["terminal_observation"]["t"].tolist() == [2]
    assert (infos[1]["fps"], infos[1]["wind"].tolist()) == (60, [0, 1, 2])


def test_a_simulator_that_keeps_its_final_observations_is_told_so(closing):
    env = closing(BridgeVectorEnv(2, launcher=Threads(partial(Simulator, "other"))))
    with pytest.raises(RemoteError, match=r"gave no infos\['final_obs'\]"):
        rollout(env)


def test_a_simulator_is_one_object_to_calls_and_refuses_what_it_cannot_split(closing):
    env = closing(BridgeVectorEnv(2, launcher=Threads(Simulator)))
    env.reset()
    env.set_attr("gravity", 1.5)
    env.call("double")
    assert env.get_attr("gravity") == (3.0, 3.0)
    half = np.array([True, False])
    for attempt, complaint in (
        (lambda: env.set_attr("gravity", [1, 2]), "has one 'gravity' for all"),
        (lambda: env.server.call("call", "double", slots=[1]), "on all of its envs"),
        (lambda: env.step([0, 0], half), "cannot step only some"),
        (lambda: env.reset(options={"reset_mask": half}), "cannot reset only some"),
        (lambda: env.reset(options=[{"a": 1}, {"a": 2}]), "one set of reset options"),
    ):
        with pytest.raises(BridgeError, match=complaint):
            attempt()
    assert env.get_attr("gravity") == (3.0, 3.0)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_calls_reach_the_envs_inside(closing, client, kind):
    launcher = Threads(sync(SAME)) if kind == "sync" else None
    server = closing(BridgeServer(2, listen=address("tcp"), launcher=launcher))
    if kind == "async":  # it forks, so it gets a process without threads of ours
        client("tests.helpers.trainers:workers", server.addresses[0])
    env = BridgeVecEnv(server)
    BridgeVectorEnv(server).set_attr("length", [5, 6])
    with pytest.raises(AttributeError, match="absent"):
        env.get_attr("absent")
    assert (env.has_attr("absent"), env.has_attr("echo")) == (False, True)
    assert env.get_attr("length", 1) == [6]
    assert env.env_method("echo", 1) == [(5, (1,), {}), (6, (1,), {})]
    assert [frame[0, 0, 0] for frame in env.get_images()] == [5, 6]


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "count", "complaint"),
    [
        (sync(SAME), 3, "VectorEnv of 2 envs, but this client is to serve 3"),
        ([Counter, sync(SAME)], None, "must make single envs"),
        ([Counter, lambda: SHARED, lambda: SHARED], None, "same env twice"),
        ([Counter, Sampler], None, "All envs must agree"),
        (lambda: DummyVecEnv([Counter]), 1, "DummyVecEnv, not a Gymnasium env"),
        (lambda: None, 1, "NoneType, not a Gymnasium env"),
        (SHARED, 1, "such callables, not <tests.helpers.envs.Counter"),
        ([Counter], 2, "1 factories, but num_envs is 2"),
    ],
)
def test_a_wrong_factory_is_refused_before_connecting(env, count, complaint):
    with pytest.raises((BridgeError, TypeError, ValueError), match=complaint):
        run_client(env, count, address("shm" if sys.platform == "linux" else "tcp"))


def test_a_client_that_stays_brings_the_same_envs_to_each_run(link, closing, client):
    first = closing(BridgeServer(2, listen=address(link)))
    where = first.addresses[0]
    process = client("tests.helpers.envs:Counter", where, "--num-envs", 2, "--stay")
    for run, mode in enumerate(AutoresetMode):
        server = closing(BridgeServer(2, listen=where, verify=run == 1)) if run else first
        env = BridgeVectorEnv(server, autoreset_mode=mode)
        assert env.get_attr("steps") == (2 * run, 2 * run)
        assert_same(rollout(env, 2), rollout(sync(mode, Counter)(), 2))
        env.close()
    assert process.poll() is None


def test_a_client_that_stays_outlives_a_killed_trainer(closing, client, spawn):
    script = (
        "import os, stepwire\n"
        "server = stepwire.BridgeServer(2, listen='tcp://127.0.0.1:0')\n"
        "server.call('set', 'length', [7, 8])\n"
        "os._exit(9)"
    )
    trainer = spawn(sys.executable, "-c", script)
    where = listening(trainer)
    client("tests.helpers.envs:Counter", where, "--num-envs", 2, "--stay")
    assert trainer.wait() == 9
    assert closing(BridgeVectorEnv(2, listen=where)).get_attr("length") == (7, 8)
