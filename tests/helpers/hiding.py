"""Deterministic envs that keep state from one episode to the next, each in another place."""

import collections
import ctypes
import functools
import hashlib
import itertools
import os
import random
import sys
import time
import types
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

TOTAL = 0
TALLY = collections.Counter()


def tally():
    tally.count = getattr(tally, "count", 0) + 1
    return tally.count


def tally_in_a_default(seen=[]):  # noqa: B006
    seen.append(None)
    return len(seen)


@functools.cache
def first_seen(key):
    return first_seen.cache_info().currsize


class Slotted:
    __slots__ = ("count",)


class Hider(gymnasium.Env):
    """Each step takes a number from its hiding `place`. That shows from step `shows_at` on.

    The episodes before that give no sign of it, since it counts steps in the same place.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    total = total_of_all = 0
    gain = 1.0

    def __init__(self, place, shows_at=0):
        self.shows_at, self.made_at, self.pid = shows_at, time.time(), os.getpid()
        self.place = place
        getattr(self, f"make_{place}", lambda: None)()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.began = self.np_random.normal(), time.perf_counter()
        return np.array([self.x, 0.0]), {}

    def step(self, action):
        count = getattr(self, f"count_in_{self.place}")()
        self.x += self.gain * float(action.sum())
        shown = float(count if count >= self.shows_at else 0)
        return np.array([self.x, shown]), shown, bool(self.np_random.random() < 0.2), False, {}

    def count_in_nothing(self):
        return 0

    def count_in_an_attribute(self):
        self.total += 1
        return self.total

    def make_a_nested_object(self):
        self.parts = {"deep": [types.SimpleNamespace(counts=np.zeros((2, 2)))]}

    def count_in_a_nested_object(self):
        self.parts["deep"][0].counts[1, 1] += 1
        return self.parts["deep"][0].counts[1, 1]

    def make_a_slot(self):
        self.slotted = Slotted()
        self.slotted.count = 0

    def count_in_a_slot(self):
        self.slotted.count += 1
        return self.slotted.count

    def make_a_closure(self):
        count = 0

        def add():
            nonlocal count
            count += 1
            return count

        self.add = add

    def count_in_a_closure(self):
        return self.add()

    def make_an_iterator(self):
        self.counter = itertools.count(1)

    def count_in_an_iterator(self):
        return next(self.counter)

    def make_a_python_generator(self):
        self.counter = (number for number in range(1, 10**6))

    count_in_a_python_generator = count_in_an_iterator

    def make_a_deque(self):
        self.last = collections.deque([0], 1)

    def count_in_a_deque(self):
        self.last.append(self.last[0] + 1)
        return self.last[0]

    def make_a_large_table(self):
        self.table = [[0, (row, "text")] for row in range(100)]

    def count_in_a_large_table(self):
        self.table[57][0] += 1
        return self.table[57][0]

    def make_c_memory(self):
        self.pointer = ctypes.pointer(ctypes.c_long(0))

    def count_in_c_memory(self):
        self.pointer[0] += 1
        return self.pointer[0]

    def make_a_compiled_object(self):
        self.hash = hashlib.sha1()

    def count_in_a_compiled_object(self):
        self.hash.update(b"step")
        return self.hash.digest()[0] // 5

    def make_a_generator_of_its_own(self):
        self.own = random.Random(1)

    def count_in_a_generator_of_its_own(self):
        return self.own.randrange(52)

    def make_its_action_space(self):
        self.action_space = spaces.Box(-1, 1, (2,), np.float32, seed=2)

    def count_in_its_action_space(self):
        return 52 * abs(float(self.action_space.sample()[0]))

    def count_in_its_seed_sequence(self):
        return self.np_random.spawn(1)[0].bit_generator.seed_seq.spawn_key[0]

    def count_in_its_class(self):
        Hider.total_of_all += 1
        return Hider.total_of_all

    def count_in_a_global(self):
        global TOTAL
        TOTAL += 1
        return TOTAL

    def count_in_a_modules_object(self):
        TALLY["steps"] += 1
        return TALLY["steps"]

    def count_in_a_function(self):
        return tally()

    def count_in_a_default_argument(self):
        return tally_in_a_default()

    def count_in_a_cache(self):
        return first_seen(first_seen.cache_info().currsize)

    def make_numpys_generator(self):
        np.random.seed(3)

    def count_in_numpys_generator(self):
        return np.random.randint(52)

    def make_pythons_generator(self):
        random.seed(4)

    def count_in_pythons_generator(self):
        return random.randrange(52)


PLACES = [name[9:] for name in vars(Hider) if name.startswith("count_in_")]
OF_THE_PROCESS = PLACES[PLACES.index("its_class") :]
OF_THE_ENV = PLACES[: PLACES.index("its_class")]
RESTORED = ["nothing", "its_seed_sequence"]  # by the quick way


def forget():
    """Give this process the state of a new one, for an in-process run."""
    sys.modules[__name__].TOTAL = Hider.total_of_all = 0
    TALLY.clear()
    vars(tally).clear()
    tally_in_a_default.__defaults__[0].clear()
    first_seen.cache_clear()


class Tallied(gymnasium.Wrapper):
    """Adds a byte to a file for each step, so that a test can count those that were repeated."""

    def __init__(self, env, path):
        super().__init__(env)
        self.path = Path(path)

    def step(self, action):
        with self.path.open("ab") as file:
            file.write(b".")
        return super().step(action)
