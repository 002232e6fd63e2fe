"""Envs that show how they were called, and the three kinds of client that can serve them."""

import importlib.util
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from stepwire.launch import Command, Local
from tests.helpers.support import ONE_FILE_CLIENT, ROOT
from tests.helpers.threads import Threads

ONE_FILE = pytest.param(
    "one file",
    marks=pytest.mark.skipif(
        not importlib.util.find_spec("websocket"), reason="it needs websocket-client"
    ),
)


def launcher(kind, name):
    """For the factory of this module that has that name."""
    source = f"{__name__}:{name}"
    if kind == "one file":
        program = sys.executable, ONE_FILE_CLIENT, source
        return Command(list(program), environ={"PYTHONPATH": str(ROOT)})
    return {"local": partial(Local, clients=1), "stranger": Threads}[kind](source)


class Witness(gymnasium.Env):
    """Its observation tells which keywords its last reset had, and its info their values."""

    observation_space, action_space = spaces.Box(0, 99, (4,), np.int64), spaces.Discrete(2)
    _key, label = "private", "public"

    def __init__(self, fuse=()):
        self.fuse = fuse  # it crashes in a step if this list has an item

    def reset(self, **given):
        self.shown = np.array([key in given for key in ("seed", "options", "level")] + [0])
        return self.shown.copy(), {"reset": repr(sorted(given.items()))}

    def step(self, action):
        if self.fuse:
            raise self.fuse.pop()
        self.shown[3] += 1
        return self.shown.copy(), 1.0, bool(self.shown[3] == 2), False, {}

    def get_attr(self, attr_name):
        return getattr(self, attr_name)

    def call(self, name, *args, **kwargs):
        return getattr(self, name)(*args, **kwargs)

    def echo(self, text):
        return text

    def fail(self):
        open("/no/such/file")  # noqa: SIM115


class Demanding(Witness):
    def reset(self, seed, options):
        return super().reset(seed=seed, options=options)


def wrapped_witness():
    return gymnasium.wrappers.TimeLimit(Witness(), 9)


def clipped_pendulum():
    env = gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=4)
    return gymnasium.wrappers.ClipReward(env, -1.0, 0.0)
