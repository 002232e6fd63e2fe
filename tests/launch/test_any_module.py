"""Whatever a module holds and a script does to it, a client equals a fork or names the value."""

import importlib
import itertools
import multiprocessing
import re
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stepwire import BridgeError, BridgeServer
from stepwire.launch import Local

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="compares with a fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

# It shows values by its own means, so that it shares no blind spot with the check under test.
PRELUDE = '''
import collections, dataclasses, enum, functools, random, threading, types
import numpy as np
from tests.helpers.envs import Counter

class Mode(enum.Enum):
    EASY, HARD = 1, 2

class Box:
    size = 1
    def __init__(self, item): self.item = item
    def get(self): return self.item, self.size

class Slotted:
    __slots__ = ("item",)
    def __init__(self, item): self.item = item

class Forgetful(Box):
    def __getstate__(self): return {}

@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object

Pair = collections.namedtuple("Pair", "item other")

def keep(item):
    def closure(): return "kept", item
    return closure

def hide(item):
    def closure(): return "hidden", item
    return closure

def tagged(function):
    @functools.wraps(function)
    def wrapper(): return "tagged", function()
    return wrapper

def doubled(function):
    @functools.wraps(function)
    def wrapper(): return function(), function()
    return wrapper

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
        return count
    return [add, lambda: count]

def first(*items): return items

@tagged
def reward(scale=1): return scale

GRID = np.arange(12.0).reshape(3, 4)

def show(value, seen):
    """It also changes what it can, so that a broken alias or view shows in a later value."""
    shareable = list, dict, set, collections.deque, type, types.FunctionType, types.SimpleNamespace
    if isinstance(value, (*shareable, functools.partial, Box, Slotted, Frozen, Mode)):
        if id(value) in seen:
            return "seen", list(seen).index(id(value))
        seen[id(value)] = value
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        value += 1
        return value.dtype.str, value.tolist()
    if isinstance(value, (np.random.Generator, random.Random)):
        return value.random()
    if isinstance(value, dict):
        return kind, [(show(k, seen), show(v, seen)) for k, v in value.items()]
    if isinstance(value, (set, frozenset)):
        return kind, sorted(map(repr, value))
    if isinstance(value, (list, tuple, collections.deque)):
        return kind, [show(each, seen) for each in value]
    if isinstance(value, type):
        return value.__name__, show(value(0).get(), seen)
    if isinstance(value, enum.Enum):
        return value.name, value is Mode[value.name], show(getattr(value, "item", 0), seen)
    if hasattr(value, "item") and not isinstance(value, np.generic):
        return kind, show(value.get() if isinstance(value, Box) else value.item, seen)
    if isinstance(value, types.GeneratorType):
        return next(value)
    if isinstance(value, type(threading.Lock())):
        return kind
    return show(value(), seen) if callable(value) else repr(value)

def make():
    env = Counter()
    env.shown = repr(show([A, B, C, D, GRID, Box, reward, list(Mode), GRID], {}))
    return env
'''
NAMES = "ABCD"
LEAVES = [
    *["None", "True", "1", "1.0", "-0.0", "float('nan')", "'text'", "b'1'", "[]", "{}", "{1, 2}"],
    *["m.Mode.EASY", "m.Mode.HARD", "frozenset([m.Mode.HARD, (1, 2)])", "list(range(300))"],
    *["m.GRID", "m.GRID[1]", "m.GRID.T[::2]", "np.ones(3, 'u1')", "np.float32(2)"],
    *["np.random.default_rng(3)", "random.Random(3)", "threading.Lock()"],
    *["m.counter()", "m.reward", "m.Box", "m.doubled(m.reward)"],
]
FORMS = [
    *["[{}, 0]", "({},)", "{{'key': {}}}", "{{m.Mode.EASY: {}}}", "collections.deque([{}])"],
    *["collections.OrderedDict(key={})", "collections.defaultdict(list, key={})"],
    *["m.Box({})", "m.Slotted({})", "m.Forgetful({})", "m.Frozen({})", "m.Pair({}, 0)"],
    *["types.SimpleNamespace(item={})", "m.keep({})", "m.hide({})", "m.tagged(m.keep({}))"],
    *["functools.partial(m.first, {})", "m.Box({}).get", "(lambda item={}: item)"],
    "type('Made', (m.Box,), {{'size': [{}]}})",
]
CHANGES = [
    *["m.{name} = {value}"] * 3,
    *["change(m.{name}, {value})"] * 3,
    "m.Box.size = [{value}]",
    "m.Box.get = lambda self, extra={value}: (self.item, extra)",
    "m.Mode.HARD.item = {value}",
    "m.reward = m.doubled(m.reward)",
    "m.reward = m.tagged(m.reward)",
    "m.reward = lambda: m.{name}",
    "inspect.unwrap(m.reward).__defaults__ = ({value},)",
    "m.GRID[1, 2] += 5",
    "m.GRID = m.GRID.copy()",
    "m.A, m.{name} = m.{name}, m.A",
]
SCRIPT = """
import collections, functools, inspect, random, threading, types
import numpy as np

def change(target, value):
    if isinstance(target, (list, collections.deque)):
        target.append(value)
    elif isinstance(target, dict):
        target["new"] = value
        target["key"] = target.pop("key", 0)
    elif isinstance(target, set):
        target.add(7)
    elif isinstance(target, np.ndarray):
        target += 2
    elif isinstance(target, (np.random.Generator, random.Random)):
        target.random()
    elif isinstance(target, (m.Box, m.Slotted, types.SimpleNamespace)):
        target.item = value
    elif isinstance(target, types.FunctionType):
        target.item = value
"""
# Each makes D something that no client can be given.
SPOILERS = ["m.D = (n for n in range(9))", "m.D = m.Box(map(abs, (n for n in range(9))))"]


def values(names):
    leaves = st.sampled_from(LEAVES + [f"m.{name}" for name in names] * 4)
    return st.recursive(leaves, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner))


changes = st.builds(
    str.format, st.sampled_from(CHANGES), name=st.sampled_from(NAMES), value=values(NAMES)
)
numbers = itertools.count()


def in_a_fork(make):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(make().shown))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


@settings(max_examples=20)
@given(
    st.tuples(*(values(NAMES[:at]) for at in range(len(NAMES)))),
    st.lists(changes, min_size=3, max_size=10),
    st.sampled_from([None] * 12 + SPOILERS),
)
@example(("[]", "m.A", "[]", "m.keep(m.C)"), ["m.B = m.C", "m.D = m.hide(m.A)"], None)
@example(("1", "1", "1", "1"), [], SPOILERS[1])
def test_a_client_equals_a_fork_or_stops_with_the_value_s_name(write, held, script, spoiler):
    name = f"made_{next(numbers)}"
    lines = [f"{each} = {value}" for each, value in zip(NAMES, held, strict=True)]
    write(**{name: PRELUDE + re.sub(r"\bm\.", "", "\n".join(lines))})
    module = importlib.import_module(name)
    exec("\n".join([SCRIPT, *script, spoiler or ""]), {"__name__": "__main__", "m": module})
    with BridgeServer(1, launcher=Local(module.make)) as server:
        if spoiler:
            with pytest.raises(BridgeError, match=rf"value of .*{name}\.D\b"):
                server.wait()
        else:
            assert server.call("get", "shown") == [in_a_fork(module.make)]
    del sys.modules[name]
