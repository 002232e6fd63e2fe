"""Checks that run on whichever Python and Gymnasium start them, with no test framework.

python -m tests.heavy.stack CHECK,CHECK [PYTHON [LINK,LINK]]: the client runs on PYTHON, by default
this one.
"""

import contextlib
import copy
import importlib.util
import os
import subprocess
import sys
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

import stepwire  # the last release runs this too, so newer names are looked up when they are used
from stepwire import BridgeServer
from stepwire.gym import BridgeEnv, BridgeVectorEnv, NormalizeObservation
from stepwire.launch import Local
from tests.helpers.envs import Counter
from tests.helpers.support import LINKS, address, assert_same, log_rows, pids, until, weights
from tests.helpers.trainers import Gadget, rollout, small

VERSION = gymnasium.__version__[:3]
# What this version's SyncVectorEnv does when it is given no mode.
OWN_MODE = "SameStep" if VERSION == "0.2" else "NextStep"


class Walk(gymnasium.Env):
    """Nested, and the same on every stack: it only adds, and asks its generator for integers."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self):
        parts = spaces.Discrete(9), spaces.MultiBinary(2), spaces.Box(0, 255, (200, 200), np.uint8)
        self.observation_space = spaces.Dict(
            [("z", spaces.Box(-99, 99, (1,), np.float32)), ("a", spaces.Tuple(parts))]
        )

    def _observe(self):
        parts = self.t, np.int8([self.t % 2, 1]), np.full((200, 200), self.t, np.uint8)
        return {"z": np.float32([self.place]), "a": parts}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place = 0, int(self.np_random.integers(5))
        self.length = 2 + self.place
        return self._observe(), {"place": self.place}

    def step(self, action):
        self.t, self.place = self.t + 1, self.place + int(action)
        info = {"place": self.place, "deep": {"row": np.arange(2)}, "name": "walk"}
        return self._observe(), self.place / 4, self.t == self.length, False, info


class Line(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Walk())
        self.observation_space, self.action_space = (
            self.env.observation_space["z"],
            spaces.Discrete(2),
        )

    def observation(self, observation):
        return observation["z"]


def in_step():
    return SyncVectorEnv([Walk] * 2)


def in_workers():
    return AsyncVectorEnv([Gadget] * 2)


def wrapped():
    return gymnasium.wrappers.TimeLimit(Gadget(), 9)


@contextlib.contextmanager
def client_of(server, python, factory):
    command = python, "-m", "stepwire", "client", f"tests.heavy.stack:{factory}"
    flags = "--num-envs", str(server.num_envs), "--connect", server.addresses[0]
    with subprocess.Popen([*command, *flags]) as client:
        try:
            until(lambda: client.poll() is not None or states(server) == ["here"], 120)
            assert client.poll() is None
            yield client
        finally:
            client.kill()


def states(server):
    return [client["state"] for client in server.status()["clients"]]


@contextlib.contextmanager
def served(python, factory, count, link="tcp", **options):
    with (
        BridgeServer(count, listen=address(link), timeout=120, **options) as server,
        client_of(server, python, factory) as client,
    ):
        yield server
        server.close()
        assert client.wait(60) == 0


def plain(results):
    """0.29 batches a Dict as an OrderedDict."""
    return [(dict(seen), *rest) for seen, *rest in results]


def vector(python):
    expected = plain(rollout(in_step()))
    for link in LINKS:
        with served(python, "Walk", 2, link, verify=True, compression="lz4") as server:
            env = BridgeVectorEnv(server, autoreset_mode=OWN_MODE)
            assert env.single_observation_space == Walk().observation_space
            assert_same(plain(rollout(env)), expected)


def masks(python):
    """Steps of one slot, then a chunk, on every link."""
    for link in LINKS:
        with served(python, "Walk", 2, link, verify=True) as server:
            local = [Walk(), Walk()]
            server.reset(3)
            shown = [env.reset(seed=3 + slot)[0] for slot, env in enumerate(local)]
            for slot in (0, 1):
                shown[slot], *_, info = local[slot].step(1)
                batch = server.step(np.array([1, 1]), np.arange(2) == slot)
                assert_same(batch.observations["z"], np.stack([each["z"] for each in shown]))
                assert_same(batch.infos, {slot: info})
            rewards = [[env.step(1)[1] for _ in range(3)] for env in local]
            assert server.step_chunk(np.ones((2, 3), int)).rewards.tolist() == rewards


def replaced(python):
    """A client is killed in mid-episode, and another replays its episodes."""
    for link in LINKS:
        # Under Wine the trainer or the client is on another system, and cannot watch the other.
        options = {"on_client_lost": "replay", "reconnect_timeout": 2}
        with BridgeServer(2, listen=address(link), **options) as server:
            with client_of(server, python, "Walk"):
                env, local = BridgeVectorEnv(server, autoreset_mode=OWN_MODE), in_step()
                assert_same(plain(rollout(env, 5)), plain(rollout(local, 5)))
            until(lambda: states(server) == ["lost"])
            with client_of(server, python, "Walk"):
                for actions in np.ones((9, 2), int):
                    assert_same(plain([env.step(actions)]), plain([local.step(actions)]))


def local(python):
    """`Local` under verify, with a log. Each of its clients is killed once, in mid-episode."""
    for link in LINKS:
        with tempfile.TemporaryDirectory() as folder:
            options = {"listen": address(link), "episode_log": f"{folder}/log.csv", "verify": True}
            options |= {"on_client_lost": "replay", "autoreset_mode": OWN_MODE, "timeout": 120}
            env = BridgeVectorEnv(2, launcher=Local(lambda: Walk(), 2), **options)
            oracle = gymnasium.wrappers.vector.RecordEpisodeStatistics(in_step())
            with contextlib.closing(env):
                assert_same(env.reset(seed=1)[0], oracle.reset(seed=1)[0])
                first = pids(env.server)
                for step, actions in enumerate(np.ones((20, 2), int)):
                    if step in (3, 9):
                        os.kill(first[step == 9], 9)
                    assert_same(env.step(actions)[:4], oracle.step(actions)[:4])
                assert not set(first) & set(pids(env.server))
            episodes = list(zip(oracle.return_queue, oracle.length_queue, strict=True))
            assert [row[3:] for row in log_rows(options["episode_log"])] == episodes != []


def modes(python):
    for mode in ("SameStep", "NextStep", "Disabled"):
        with tempfile.TemporaryDirectory() as folder:
            log = f"{folder}/log.csv"
            options = {"episode_log": log, "autoreset_mode": mode, "episode_stats": True}
            env = BridgeVectorEnv(2, launcher=Local(Counter, 1), **options)
            results = rollout(NormalizeObservation(env), 7)
            env.close()
            assert [row[3:] for row in log_rows(log)] == [(3.0, 3)] * 4
        infos = results[3][4]
        assert infos["episode"]["l"].tolist() == [3, 3]
        if mode == "SameStep":  # 3, among the observations 0, 1, 2 and 0
            final = infos["final_observation" if VERSION == "0.2" else "final_obs"][0]
            assert abs(final - (3 - 0.75) / np.std([0, 1, 2, 0])) < 1e-3


def single(python):
    def run(env):
        return copy.deepcopy([env.reset(seed=1)[0]["z"], *(env.step(1)[1:] for _ in range(2))])

    with served(python, "Walk", 1) as server:
        assert_same(run(BridgeEnv(server)), run(Walk()))


def calls(python):
    for factory in ("wrapped", "in_workers"):
        with served(python, factory, 2) as server:
            server.call("set", "length", [5, 6])
            assert server.call("call", "echo", [1]) == [(5, (1,), {}), (6, (1,), {})]
            assert server.call("get", "length", slots=[1]) == [6]
            if factory == "wrapped":
                assert server.call("has", "absent") == [False, False]


def batched(python):
    """The client's SyncVectorEnv is in its own version's mode, and is compared with plain envs."""
    with served(python, "in_step", 2, verify=True) as one, served(python, "Walk", 2) as other:
        mode = "SameStep" if one.supports("same_step") else "NextStep"
        ours, theirs = (rollout(BridgeVectorEnv(s, autoreset_mode=mode)) for s in (one, other))
        assert_same([each[:4] for each in ours[1:]], [each[:4] for each in theirs[1:]])
        assert [sorted(each[-1]) for each in ours] == [sorted(each[-1]) for each in theirs]


class OldWalk:
    """A Walk with the old gym's API."""

    def __init__(self):
        self.walk, self.seeded = Walk(), None
        self.observation_space = self.walk.observation_space
        self.action_space = self.walk.action_space

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        seed, self.seeded = self.seeded, None
        return self.walk.reset(seed=seed)[0]

    def step(self, action):
        seen, reward, terminated, truncated, _ = self.walk.step(action)
        return seen, reward, terminated or truncated, {"TimeLimit.truncated": not terminated}


class WalkBatch(gymnasium.Env):
    """Two Walks in Isaac Lab's shape, with no final observations."""

    num_envs, is_vector_env = 2, True

    def __init__(self):
        self.walks = [Walk(), Walk()]
        self.single_observation_space = self.walks[0].observation_space
        self.single_action_space = self.walks[0].action_space
        self.observation_space = batch_space(self.single_observation_space, 2)
        self.action_space = batch_space(self.single_action_space, 2)

    def _stacked(self, rows):
        space = self.single_observation_space
        return concatenate(space, rows, create_empty_array(space, 2))

    def reset(self, *, seed=None, options=None):
        return self._stacked([w.reset(seed=seed + i)[0] for i, w in enumerate(self.walks)]), {}

    def step(self, actions):
        steps = [list(w.step(action)) for w, action in zip(self.walks, actions, strict=True)]
        for walk, step in zip(self.walks, steps, strict=True):
            if step[2] or step[3]:
                step[0] = walk.reset()[0]
        seen, *rest, _ = zip(*steps, strict=True)
        return self._stacked(seen), *map(np.array, rest), {}


def walk_batch():
    env = gymnasium.Wrapper(WalkBatch())
    return stepwire.adapt(env, autoreset_mode="SameStep", final_observations=False)


def other_apis(python):
    def run(factory):
        with served(python, factory, 2, verify=True) as server:
            envs = BridgeVectorEnv(server, autoreset_mode="SameStep")
            return [each[:-1] for each in rollout(envs)]

    expected = run("Walk")
    assert_same(run("OldWalk"), expected)
    assert_same(run("walk_batch"), expected)


def statistics(python):
    """What the manual offers in place of a RecordEpisodeStatistics that miscounts SAME_STEP."""

    def lengths(wrap, **options):
        with contextlib.closing(BridgeVectorEnv(1, launcher=Local(Counter), **options)) as env:
            infos = [result[-1] for result in rollout(wrap(env), 8)]
        return [info["episode"]["l"].item() for info in infos if "episode" in info][:2]

    recorded = gymnasium.wrappers.vector.RecordEpisodeStatistics
    second = 2 if VERSION in ("1.0", "1.1", "1.2", "1.3") else 3
    assert lengths(recorded, autoreset_mode="SameStep") == [3, second]
    assert lengths(recorded) == [3, 3]
    assert lengths(lambda env: env, episode_stats=True) == [3, 3]


def old_wrappers(python):
    with served(python, "Counter", 2) as server:
        env = gymnasium.vector.VectorEnvWrapper(BridgeVectorEnv(server))
        infos = rollout(gymnasium.wrappers.RecordEpisodeStatistics(env), 3)[3][4]
        assert infos["episode"]["r"].tolist() == [3, 3]


def sb3(python):
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from stepwire.sb3 import BridgeVecEnv

    def run(env):
        ppo = small(PPO, VecNormalize(env), n_steps=32, n_epochs=1).learn(128)
        dqn = small(DQN, env, learning_starts=20, buffer_size=500).learn(100)
        return weights(ppo), weights(dqn), evaluate_policy(dqn, env, 4, warn=False)

    with served(python, "Line", 2, verify=True) as server:
        env = BridgeVecEnv(server)
        assert_same(run(env), run(DummyVecEnv([Line] * 2)))
        assert (env.has_attr("place"), env.has_attr("absent")) == (True, False)


def no_torch(python):
    assert importlib.util.find_spec("torch") is None


if __name__ == "__main__":
    if len(sys.argv) > 3:
        LINKS[:] = sys.argv[3].split(",")
    for check in sys.argv[1].split(","):
        globals()[check](sys.argv[2] if len(sys.argv) > 2 else sys.executable)
        print(f"{check} passed")
