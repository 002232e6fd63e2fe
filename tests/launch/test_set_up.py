"""A module's one-time set-up runs again in a client, whose values stay the trainer's."""

import importlib
import sys
import textwrap

import pytest

from stepwire import BridgeError, BridgeServer
from stepwire.launch import Local
from tests.helpers.support import without_wait_notices

# Each defines `seen`, which the env calls. `outside` changes a library, which nothing can carry.
SET_UPS = {
    "flag": """
        ready, size = False, 0
        def seen():
            global ready, size
            if not ready:
                outside("flag")
                ready, size = True, 3
            return ready, size
    """,
    "early_return": """
        LEVELS, GRID, _done = [], np.zeros(2), None
        def _set_up():
            global _done
            if _done is not None:
                return
            _done = "yes"
            outside("early_return")
            LEVELS.append(len(LEVELS))
            GRID[0] += 1
        def seen():
            _set_up()
            return LEVELS, GRID.tolist()
    """,
    "class_attribute": """
        class Sim:
            loaded, layout = False, None
            def __init__(self):
                self.rng, self.first = np.random.default_rng(0), False
                if not type(self).loaded:
                    outside("class_attribute")
                    Sim.loaded, Sim.layout, self.first = True, self.rng.random(), True
        def seen():
            sim = Sim()
            return sim.first, sim.layout, sim.rng.random()
    """,
    "keyed": """
        REGISTERED = set()
        def register(name):
            if name not in REGISTERED:
                outside("keyed " + name)
                REGISTERED.add(name)
        def seen():
            register("a"), register("b"), register("a")
            return sorted(REGISTERED)
    """,
    "state_dict": """
        STATE = {"phase": "new", "scale": 1}
        def seen():
            if STATE["phase"] == "ready":
                pass
            else:
                outside("state_dict")
                STATE["phase"] = "ready"
            return STATE
    """,
    "counted": """
        users = 0
        def seen():
            global users
            if users == 0:
                outside("counted")
            users += 1
            return users
    """,
    "decorated": """
        def once(function):
            done = False
            def wrapper():
                nonlocal done
                if not done:
                    done = True
                    function()
            return wrapper
        first, second = (once(functools.partial(outside, f"decorated {n}").__call__) for n in "12")
        def seen():
            return first(), second(), first()
    """,
    "function_attribute": """
        def seen():
            if not hasattr(seen, "done"):
                seen.done = True
                outside("function_attribute")
    """,
    "cached": """
        CALLS = []
        @functools.cache
        def settings():
            outside("cached")
            CALLS.append(len(CALLS))
            return {"scale": 1}
        @functools.lru_cache
        def level(name, size=1):
            return random.random()
        @functools.lru_cache
        def database():
            return sqlite3.connect(":memory:")
        def seen():
            levels = level("a"), level("a", size=2), level(("b", None))
            return settings(), CALLS, levels, database().execute("select 1").fetchall()
    """,
    "drawn": """
        SEED = None
        def seen():
            global SEED
            if SEED is None:
                SEED = random.randrange(10**9)
            return SEED
    """,
    "connection": """
        DATABASE, TABLES = None, []
        def seen():
            global DATABASE
            if DATABASE is None:
                DATABASE = sqlite3.connect(":memory:")
                TABLES.append(DATABASE.execute("create table a(b)").rowcount)
            return DATABASE.execute("select count(*) from a").fetchall(), TABLES
    """,
    "singleton": """
        class Engine:
            def __init__(self):
                self.database = None
            def start(self):
                if self.database is None:
                    outside("singleton")
                    self.database = sqlite3.connect(":memory:")
                return self.database.execute("select 1").fetchall()
        seen = Engine().start
    """,
    "by_a_helper": """
        started = False
        def start():
            global started
            outside("by_a_helper")
            started = True
        def seen():
            steps, name = ["first"], "a"
            if not started:
                name += "b"
                steps.append(name)
                start()
            return steps, name
    """,
    "lazy": """
        TABLE = None
        def table(size=None):
            global TABLE
            if TABLE is None:
                TABLE = np.arange(size + 1)
            return TABLE.tolist()
        seen = table
    """,
    "one_instance": """
        class Single(type):
            made = {}
            def __call__(cls, *arguments):
                if cls not in cls.made:
                    cls.made[cls] = super().__call__(*arguments)
                return cls.made[cls]
        class Settings(metaclass=Single):
            def __init__(self, gravity=9.8):
                outside("one_instance")
                self.gravity = gravity
        seen = lambda: Settings().gravity
    """,
    "no_set_up": """
        best = 0
        def seen(score=5):
            global best
            if score > best:
                best = score
                if score == 5:
                    outside("a new record")
    """,
    "own_setter": """
        level = None
        def set_level(new):
            global level
            level = new
        def seen():
            global level
            if level is None:
                level = operator.add(1, 0)
            return level
    """,
    "setting": """
        PORT = None
        def seen():
            global PORT
            if PORT is None:
                PORT = operator.add(80, 0)
            return PORT
    """,
}
PRELUDE = """
import functools, json, operator, random, sqlite3
import numpy as np
def outside(name):
    vars(json).setdefault("set_up", []).append(name)
"""
ENV = f"""
import json
import {", ".join(f"{name}_sim" for name in SET_UPS)}
from tests.helpers.envs import Counter

def make():
    env = Counter()
    env.seen = {{name: repr(globals()[name + "_sim"].seen()) for name in {list(SET_UPS)}}}
    env.seen["outside"] = sorted(json.set_up)
    return env
"""


def test_each_form_of_set_up_gives_the_in_process_result(write, monkeypatch):
    monkeypatch.setattr("json.set_up", [], raising=False)
    write(probed=ENV, **{f"{n}_sim": PRELUDE + textwrap.dedent(s) for n, s in SET_UPS.items()})
    probed = importlib.import_module("probed")
    probed.one_instance_sim.Settings(3.7), probed.no_set_up_sim.seen(9)
    probed.lazy_sim.table(3), probed.own_setter_sim.set_level(5)
    probed.make()
    probed.flag_sim.size = probed.state_dict_sim.STATE["scale"] = 5
    probed.cached_sim.settings()["scale"] = 5
    probed.setting_sim.PORT = 81
    with BridgeServer(2, launcher=Local(probed.make, 1)) as server:
        assert server.call("get", "seen") == [probed.make().seen for _ in range(2)]
    assert len(sys.modules["json"].set_up) == 14


def test_a_set_up_that_the_script_gave_arguments_stops_the_start(write, spawn, tmp_path):
    write(
        rated="""
        import json
        from tests.helpers.envs import Counter
        ready = False
        def init(rate=60):
            global ready
            if not ready:
                json.rate, ready = rate, True
        def make():
            init()
            return Counter(json.rate)
        """,
        train="""
        import rated, stepwire.launch
        rated.init(rate=240)
        stepwire.BridgeServer(1, launcher=stepwire.launch.Local(rated.make)).wait()
        """,
    )
    output = spawn(sys.executable, tmp_path / "train.py").stdout.read()
    assert "value of rated.init (the script has run its set-up with arguments" in output


def test_the_script_s_own_set_up_runs_again_too(write, spawn, tmp_path):
    write(
        train="""
        import json, os, stepwire.launch
        from tests.helpers.envs import Counter
        ready = False

        class Env(Counter):
            loaded = False
            def __init__(self):
                global ready
                if not ready:
                    json.pids, ready = [os.getpid()], True
                if not Env.loaded:
                    json.pids.append(os.getpid())
                    Env.loaded = True
                self.is_set_up = json.pids == [os.getpid()] * 2

        Env()
        with stepwire.BridgeServer(2, launcher=stepwire.launch.Local(Env, 1)) as server:
            print(server.call("get", "is_set_up"))
        """
    )
    assert spawn(*without_wait_notices(tmp_path / "train.py")).stdout.read() == "[True, True]\n"


def test_a_set_up_excuses_no_other_value_of_the_same_name(write):
    write(
        other="DATABASE = None",
        connected=f"{PRELUDE}{textwrap.dedent(SET_UPS['connection'])}import other\nmake = None",
    )
    connected = importlib.import_module("connected")
    connected.seen()
    connected.other.DATABASE = connected.sqlite3.connect(":memory:")
    with pytest.raises(BridgeError, match=r"value of other\.DATABASE \([^)]*\), so"):
        BridgeServer(1, launcher=Local("connected:make")).wait()


def test_a_set_up_whose_source_is_no_longer_its_code_stops_the_start(write):
    source = PRELUDE + textwrap.dedent(SET_UPS["flag"])
    write(moved=source + "from tests.helpers.envs import Counter")
    moved = importlib.import_module("moved")
    moved.seen()
    write(moved=source.replace("True, 3", "True, 30") + "from tests.helpers.envs import Counter")
    with pytest.raises(BridgeError, match=r"moved\.seen \(its set-up cannot be run again"):
        BridgeServer(1, launcher=Local("moved:Counter")).wait()
    del sys.modules["json"].set_up
