"""Envs of the real old gym, for Python 3.7 and later.

As a script, it runs them for a test in another Python, which is how they give their own local
trajectories: it reads pickled calls, and writes what each returns.
"""

import os
import pickle
import random
import string
import sys
from collections import OrderedDict

import gym
import numpy as np
from gym import spaces

FIVE_VALUES = gym.__version__ >= "0.26"


def cartpole():
    return gym.make("CartPole-v1", **({"disable_env_checker": True} if FIVE_VALUES else {}))


def pendulum():
    env = gym.make("Pendulum-v1", **({"disable_env_checker": True} if FIVE_VALUES else {}))
    return gym.wrappers.TimeLimit(env, 9)


def normalized():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(pendulum()))


class Forking(gym.Wrapper):
    """Each step has a fork that exits, or else raises. Closing is for the client alone."""

    def __init__(self):
        super().__init__(cartpole())
        self.pid = os.getpid()

    def step(self, action):
        if not os.fork():
            raise SystemExit(3) if action else ValueError("in the fork")
        assert os.WEXITSTATUS(os.wait()[1]) == (3 if action else 1)
        return self.env.step(action)

    def close(self):
        assert os.getpid() == self.pid


def newest():
    import gymnasium

    return gymnasium.make("Blackjack-v1")


class Robot(gym.Env):
    """gym 0.21's API, nested spaces, infos of many types, and a count that outlives resets."""

    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012
    gain, breaks = 1.0, False

    def __init__(self):
        arm = spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(3)])
        camera = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        joints = spaces.Box(np.float32([-9, -99]), np.float32([9, 99]))
        self.observation_space = spaces.Dict(OrderedDict(joints=joints, camera=camera, arm=arm))
        grip = spaces.MultiDiscrete([2, 3])
        self.action_space = spaces.Dict(grip=grip, move=spaces.Box(-1, 1, (2,)))
        self.episodes, self.slot = 0, os.environ.get("STEPWIRE_SLOT")

    def seed(self, seed=None):
        self.np_random = np.random.RandomState(seed)

    def draw(self):
        return self.np_random.rand()

    def _observe(self):
        camera = np.full((8, 8, 3), int(self.draw() * 200) + self.episodes % 50, np.uint8)
        return {"joints": self.joints, "camera": camera, "arm": (self.t, np.int8([1, 0, 1]))}

    def reset(self):
        self.t, self.episodes = 0, self.episodes + 1
        self.joints = np.float32([self.draw(), 0])
        return self._observe()

    def step(self, action):
        if self.breaks:
            raise RuntimeError("the arm is stuck")
        self.t += 1
        self.joints = self.joints + action["move"] * self.gain
        fell = self.draw() < 0.15
        info = {"task": "lift \N{KEY}", "force": np.float32(self.t), "pose": self.joints.copy()}
        info["more"] = {"grip": action["grip"].tolist(), "ids": (2**70, None), "ok": True}
        if self.t == 5:
            info["TimeLimit.truncated"] = not fell
        return self._observe(), float(self.joints[0]), fell or self.t >= 5, info

    def render(self, mode="human"):
        return np.full((4, 4, 3), self.t, np.uint8) if mode == "rgb_array" else None

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class GlobalRobot(Robot):
    """As LIBERO does, it seeds the process's own generators."""

    def seed(self, seed=None):
        np.random.seed(seed)
        random.seed(seed)

    def draw(self):
        return (np.random.rand() + random.random()) / 2


class Talker(Robot):
    """It needs gym 0.26's Text."""

    def __init__(self):
        super().__init__()
        text = spaces.Text(20, charset=string.ascii_lowercase + " ")
        self.observation_space = spaces.Dict(task=text, **self.observation_space.spaces)

    def _observe(self):
        return {**super()._observe(), "task": "lift it" + " up" * (self.t % 3)}


class Forgetful(Talker):
    """A seed alone decides its episodes, as `stepwire check` demands."""

    def reset(self):
        self.episodes = 0
        return super().reset()


class Careless(Robot):
    def step(self, action):
        *result, _ = super().step(action)
        loop = {}
        loop["again"] = loop
        return (*result, {"handle": object(), "loop": loop, "kept": 1})

    def close(self):
        print("closed")


def batch():
    return gym.vector.SyncVectorEnv([cartpole] * 2)


def local_reset(env, seed):
    if isinstance(env, Robot):
        if seed is not None:
            env.seed(seed)
        return env.reset(), {}
    return env.reset(seed=seed) if FIVE_VALUES else (env.reset(seed=seed), {})


def local_step(env, action):
    result = env.step(action)
    if len(result) == 5:
        return result
    seen, reward, done, info = result
    truncated = info.pop("TimeLimit.truncated", False)
    return seen, reward, done and not truncated, truncated, info


def from_lists(value):
    if isinstance(value, dict):
        return {key: from_lists(item) for key, item in value.items()}
    return np.array(*value)[()]


if __name__ == "__main__":
    envs = {}
    while sys.stdin.buffer.peek(1):
        key, method, argument = pickle.load(sys.stdin.buffer)
        if key not in envs:
            envs[key] = globals()[sys.argv[1]]()
        if method == "reset":
            answer = local_reset(envs[key], argument)
        else:
            answer = local_step(envs[key], from_lists(argument))
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


class Team:
    """As in PettingZoo, its spaces are methods."""

    reset = step = observation_space = action_space = lambda self, argument: None
