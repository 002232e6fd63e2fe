"""An env with types and spaces of its own, which have no form on the wire."""

import dataclasses
import enum
from collections import defaultdict, namedtuple
from pathlib import Path

import numpy as np
from gymnasium import Space, spaces

from tests.helpers.envs import Counter

Point = namedtuple("Point", "x y")


class Mood(enum.Enum):
    CALM = "calm"


class Level(enum.IntEnum):
    HARD = 3


@dataclasses.dataclass
class Goal:
    name: str
    steps: int = 0


VALUES = {
    "enum": Mood.CALM,
    "int enum": Level.HARD,
    "dataclass": Goal("door"),
    "path": Path("maps/one"),
    "named tuple": Point(1, [Point(2, 3)]),
    "default dict": defaultdict(list, a=[1]),
    "record": np.zeros(2, "i4,f8"),
    "class": Goal,
}


class Goals(Space):
    """It has no `==`, as many an env's own space has not."""

    def sample(self, mask=None, probability=None):
        return Goal("anywhere", int(self.np_random.integers(9)))

    def contains(self, x):
        return isinstance(x, Goal)


class Words(Space):
    def __eq__(self, other):
        return isinstance(other, Words)


class Careful(spaces.Discrete):
    def sample(self, mask=None, probability=None):
        return np.int64(0)


class Owner(Counter):
    """Its infos hold `told`, and it echoes what it is given."""

    _secret = "kept"

    def __init__(self, told=None):
        super().__init__()
        self.told = VALUES if told is None else told

    def step(self, action):
        return *super().step(action)[:4], dict(self.told)

    def echo(self, value):
        return value


class Errands(Counter):
    """Observes a part in a space of its own, and acts in a subclass."""

    action_space = Careful(3)

    def __init__(self, plain=False):
        super().__init__()
        self.plain = plain
        self.observation_space = spaces.Dict(
            t=spaces.Discrete(9), task=Words() if plain else Goals()
        )

    def _observe(self):
        number = int(self.np_random.integers(99))
        return {"t": self.t, "task": f"find {number}" if self.plain else Goal("find", number)}

    def reset(self, **arguments):
        super().reset(**arguments)
        return self._observe(), {}

    def step(self, action):
        result = super().step(action)
        return self._observe(), *result[1:]
