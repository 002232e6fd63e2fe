"""Envs and clients for the tests of what sits on top of the adapters."""

import asyncio
import copy
import re
import threading
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from stepwire import BridgeServer
from tests.helpers.envs import Counter

SEED = 7


class Gadget(Counter):
    """A Counter with methods to call, and frames that show its step."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 12}
    render_mode = "rgb_array"

    def echo(self, *args, **kwargs):
        return self.length, args, kwargs

    def fail(self):
        raise ZeroDivisionError("the gadget broke")

    def render(self):
        return np.full((16, 16, 3), 20 * self.t + self.length, np.uint8)


class Costly(Counter):
    """Has an `episode` of its own, which is no Monitor's."""

    def __init__(self, episode):
        super().__init__()
        self.episode = episode

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"episode": self.episode, "is_success": self.t == 3}


class Racer(gymnasium.Env):
    """Learn-to-Race's data: a 590 KB camera in nested dicts, and metrics at the end."""

    def __init__(self):
        camera = spaces.Dict({"CameraFrontRGB": spaces.Box(0, 255, (384, 512, 3), np.uint8)})
        pose = spaces.Box(-np.inf, np.inf, (30,), np.float64)
        self.observation_space = spaces.Dict({"images": camera, "pose": pose})
        self.action_space = spaces.Box(-1, 1, (2,), np.float64)

    def _observe(self):
        frame = self.np_random.integers(0, 256, (384, 512, 3), np.uint8)
        return {"images": {"CameraFrontRGB": frame}, "pose": np.full(30, self.place)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.place = self.np_random.random() if (options or {}).get("random_pos") else 0.0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        self.place += float(action[1])
        crashed, late = bool(abs(action[0]) > 0.9), self.t == 4
        metrics = {"total_distance": self.place, "lap_times": [1.5], "laps_completed": 0}
        info = {"metrics": metrics} if crashed or late else {}
        return self._observe(), self.place, crashed, late, info


def small(algorithm, env, policy="MlpPolicy", **settings):
    """A seeded SB3 model with a tiny network."""
    network = {"net_arch": [8]}
    return algorithm(policy, env, seed=SEED, device="cpu", policy_kwargs=network, **settings)


def plugrl_server(env_id, count, seed):
    """A server that one PlugRL client, in a thread, fills with envs seeded `seed`, `seed + 1`..."""
    from tests.helpers import plugrl_client as plugrl  # needs msgpack, which the oldest stack lacks

    local = gymnasium.make(env_id)
    both = {"action_space": local.action_space, "observation_space": local.observation_space}
    server = BridgeServer(count, port=0, **both)
    serving = plugrl.serve(server.addresses[0], plugrl.make_envs(env_id, count), seed=seed)
    threading.Thread(target=asyncio.run, args=(serving,), daemon=True).start()
    return server


def listening(trainer):
    """The address that a trainer's process says it waits at."""
    said = ""
    for line in trainer.stdout:
        said += line
        if found := re.search(r"--connect (\S+)", line):
            return found[1]
    raise AssertionError(f"the trainer ended without waiting for clients:\n{said}")


def rollout(env, steps=12):
    """What a Gymnasium vector env returns from a seeded reset and seeded actions."""
    env.action_space.seed(0)
    results = [copy.deepcopy(env.reset(seed=0))]
    disabled = "disabled" in str(env.metadata.get("autoreset_mode")).lower()
    for _ in range(steps):
        results.append(copy.deepcopy(env.step(env.action_space.sample())))
        if disabled and (ended := results[-1][2] | results[-1][3]).any():
            results.append(copy.deepcopy(env.reset(options={"reset_mask": ended})))
    return results


def workers():
    return gymnasium.vector.AsyncVectorEnv([Gadget] * 2, autoreset_mode="SameStep")
