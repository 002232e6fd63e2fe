"""Envs that each have one fault, or one habit that looks like a fault, for `stepwire audit`."""

import datetime
import os
import random
import sys
import time
from time import monotonic

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

FRUIT = {"apple", "pear", "plum", "fig", "lime"}
ORDERED_AT_IMPORT = list(FRUIT)
IMPORTED_AT = time.time_ns()


class Sound(gymnasium.Env):
    """A walk of 10 to 19 steps. `push` is added to it at each."""

    observation_space = spaces.Box(-1e12, 1e12, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.begin(self.np_random)

    def begin(self, generator):
        self.x, self.steps, self.length = generator.normal(), 0, generator.integers(10, 20)
        return np.array([0.0, self.x]), {}

    def step(self, action):
        self.steps += 1
        self.x += float(action) - 1 + self.push()
        return np.array([self.steps, self.x]), 1.0, bool(self.steps == self.length), False, {}

    def push(self):
        return 0.0


class Clock(Sound):
    def push(self):
        return time.perf_counter() if self.steps == 4 else 0.0


class Deadline(Sound):
    """No run of a test is slow enough to meet it."""

    def reset(self, **arguments):
        self.began = monotonic()
        return super().reset(**arguments)

    def push(self):
        return float(monotonic() - self.began > 3600)


class Calendar(Sound):
    def push(self):
        return float(datetime.datetime.now().month)


class Timed(Sound):
    """It only reports how long it took."""

    def step(self, action):
        began = time.perf_counter_ns()
        return *super().step(action)[:4], {"took": began}


class RareDraw(Sound):
    def push(self):
        if self.steps == 15:
            return np.random.normal()
        return 0.0


class UnreachedDraw(Sound):
    def push(self):
        return np.random.normal() if self.x > 1000 else 0.0


class DrawWithNoEffect(Sound):
    def push(self):
        return float(random.random() < 1e-12)


class DrawWhenMade(Sound):
    def __init__(self):
        self.wind = random.random()

    def push(self):
        return self.wind


class SeedsTheGlobal(Sound):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def push(self):
        return np.random.normal()


def as_a_number(fruit):
    """Each order has its own."""
    return int("".join(str(sorted(fruit).index(name)) for name in fruit))


class SetOrder(Sound):
    def __init__(self):
        self.fruit = set(FRUIT)

    def push(self):
        return as_a_number(self.fruit)


class SetOrderAtImport(Sound):
    def push(self):
        return as_a_number(ORDERED_AT_IMPORT)


class ClockAtImport(Sound):
    def push(self):
        return float(IMPORTED_AT % 10**9)


class Counter(Sound):
    def __init__(self, shows_at=3):
        self.episodes, self.shows_at = 0, shows_at

    def reset(self, **arguments):
        self.episodes += 1
        return super().reset(**arguments)

    def push(self):
        return 0.5 if self.episodes >= self.shows_at else 0.0


class SavedCounter(Counter):
    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class ClassCounter(Sound):
    total = 0

    def push(self):
        ClassCounter.total += 1
        return float(ClassCounter.total)


class TidiesAtTheEnd(Sound):
    """What it keeps shows only after an episode that was left early."""

    tired = 0

    def step(self, action):
        result = super().step(action)
        self.tired = 0 if result[2] else self.tired + 1
        return result

    def push(self):
        return float(self.tired)


class SharedList(Sound):
    """A reset clears it, so only a second env can tell."""

    trail = []  # noqa: RUF012

    def reset(self, **arguments):
        self.trail.clear()
        return super().reset(**arguments)

    def push(self):
        self.trail.append(0)
        return float(len(self.trail))


class NeverSeeded(Sound):
    def reset(self, *, seed=None, options=None):
        return self.begin(self.np_random)


class SamplesItsSpace(Sound):
    def __init__(self):
        self.action_space = spaces.Discrete(3)

    def push(self):
        return float(self.action_space.sample())


class UnseededWithoutASeed(Sound):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return self.begin(self.rng)


class FixedSeed(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class DrawingRender(Sound):
    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    def render(self):
        return str(self.np_random.random()) if self.render_mode else None


class GloballyDrawingRender(Sound):
    def render(self):
        return str(np.random.random())


class CrashingRender(Sound):
    def render(self):
        os._exit(3)


class OutOfBounds(Sound):
    observation_space = spaces.Box(np.array([0, -99.0]), np.array([7, 99.0]), dtype=np.float64)


class OneArray(Sound):
    def __init__(self):
        self.seen = np.zeros(2)

    def reset(self, **arguments):
        self.seen[:] = super().reset(**arguments)[0]
        return self.seen, {}

    def step(self, action):
        self.seen[:], *rest = super().step(action)
        return self.seen, *rest


class OneArrayAnEpisode(OneArray):
    def reset(self, **arguments):
        self.seen = np.zeros(2)
        return super().reset(**arguments)


class Masked(Sound):
    """It prints too."""

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        print("stepping")
        assert self.action_masks()[action]
        return super().step(action)


class Raising(Sound):
    def push(self):
        return 1 / (self.steps - 6)


class Exiting(Sound):
    def push(self):
        os._exit(3)


class ReadsASetting(Sound):
    """The setting is the process's, and `Local` does not carry it."""

    def push(self):
        return sys.getswitchinterval()


class Numbered(Sound):
    """Making one changes its class, and nothing else does."""

    made = 0

    def __init__(self):
        Numbered.made += 1
        self.number = Numbered.made

    def push(self):
        return float(self.number)


class Shadowing(Sound):
    """Its counter has the name of a value that it sets in its class."""

    count = None

    def __init__(self):
        self.count = 0

    def reset(self, **arguments):
        Shadowing.count, self.count = "set", self.count + 1
        return super().reset(**arguments)


class OncePerProcess(Sound):
    def __init__(self):
        if os.environ.get("SIMULATOR_OF") == str(os.getpid()):
            raise RuntimeError("the simulator has already been started")
        os.environ["SIMULATOR_OF"] = str(os.getpid())


def batch(name):
    return SyncVectorEnv([globals()[name]] * 2)
