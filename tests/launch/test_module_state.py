"""What a script sets in modules reaches `Local`'s clients, as it reaches a forked child."""

import importlib
import os
import sys
from unittest import mock

import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer
from stepwire.launch import Local
from stepwire.launch._trainer_state.module_state import ModuleState
from stepwire.launch._trainer_state.modules import own_modules
from stepwire.launch._trainer_state.packing import Packer
from tests.helpers.envs import Counter
from tests.helpers.support import pids, without_wait_notices

CONFIG = """
import dataclasses, enum, threading
from random import random

class Mode(enum.Enum):
    EASY, HARD = 1, 2

@dataclasses.dataclass(frozen=True)
class Physics:
    gravity: float = 9.8
    winds: list = dataclasses.field(default_factory=list)

MISSING = object()
SCALE, PATH, MODE, GONE, CALLS = 1, None, Mode.EASY, 0, 0
EASY, HARD = {"level": 1}, {"level": 2}
ACTIVE = EASY
TABLE = {"lock": threading.Lock(), "inner": {"x": 1}, "unset": MISSING}
PHYSICS = Physics()
NAMES, TASKS = [], {}
double = lambda: 2 * CALLS

def reward():
    return 1

def bonus():
    return CALLS

def port():
    global PORT
    if PORT is None:
        PORT = int("80")
    return PORT

PORT = None

def scaler(factor):
    return lambda: factor

scaled = scaler(1)

def register(name, task):
    assert name not in TASKS
    TASKS[name] = task
"""

WORLD = """
import random, config
from config import SCALE, MISSING, PHYSICS
from tests.helpers.envs import Counter

config.NAMES.append("world")
config.register("world", {"size": 3})

class World(Counter):
    difficulty = 1

    def __init__(self, scale=config.SCALE, other=MISSING):
        super().__init__()
        self.arguments = scale, other is MISSING

    @property
    def size(self):
        return 1

    def facts(self):
        import late, needs_path, unseen
        from gymnasium.envs.classic_control import PendulumEnv
        config.CALLS = 7
        random.seed(0)
        return repr([
            self.arguments, self.difficulty, self.size, SCALE, config.SCALE, config.MODE,
            config.ACTIVE is config.HARD, config.EASY, config.TABLE["inner"], config.NEW,
            config.TABLE["unset"] is MISSING, PHYSICS, PHYSICS is config.PHYSICS, config.NAMES,
            config.TASKS, config.reward(), config.bonus(), config.double(), config.random(),
            hasattr(config, "GONE"), late.GRID.sum(), needs_path.NAME, unseen.SCALE,
            config.port(), config.scaled(), PendulumEnv.metadata["render_fps"], PendulumEnv.wind,
        ])

config.register("class", World)
"""

SCRIPT = """
import decimal, functools, multiprocessing, os, signal, numpy as np
import config, world, late
from gymnasium.envs.classic_control import PendulumEnv
from stepwire import BridgeServer
from stepwire.launch import Local

np.random.seed(3)
decimal.getcontext().prec = 5
config.SCALE, config.PATH, config.MODE, config.NEW = 5, "maze", config.Mode.HARD, {1, 2}
config.ACTIVE = config.HARD
config.TABLE["inner"]["x"] = 2
config.PHYSICS.winds.append(4)
config.reward = lambda: 10 * config.SCALE
original = config.bonus
config.bonus = functools.wraps(original)(lambda: original() + 100)
config.scaled = config.scaler(4)
config.PORT = 81
del config.GONE
PendulumEnv.metadata["render_fps"] = 7
PendulumEnv.wind = 2
world.World.difficulty = 3
world.World.size = property(lambda self: 8)
late.GRID[5] = 9
import needs_path

def make():
    env = world.World()
    env.seen = env.facts(), np.random.rand(), str(decimal.Decimal(1) / 3)
    return env

ours, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=lambda: theirs.send(make().seen)).start()
forked = ours.recv()
with BridgeServer(1, launcher=Local(make), on_client_lost="replay") as server:
    server.reset(0)
    config.SCALE = late.GRID[5] = 6
    for _ in ("the first client", "its replacement"):
        (seen,) = server.call("get", "seen")
        assert tuple(seen) == forked, f"\\n{seen}\\n{forked}"
        os.kill(*pids(server), signal.SIGKILL)
        server.step([[0.0]])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="compares with a fork")
def test_a_client_and_its_replacement_see_what_a_fork_sees(write, spawn, tmp_path):
    write(
        config=CONFIG,
        world=WORLD,
        late="import numpy\nGRID = numpy.zeros(100_000)",
        needs_path="import config\nNAME = config.PATH.upper()",
        unseen="from config import SCALE",
        train="from tests.helpers.support import pids" + SCRIPT,
    )
    trainer = spawn(sys.executable, tmp_path / "train.py")
    output = trainer.communicate()[0]
    assert trainer.returncode == 0, output
    assert "cannot be sent" not in output


def test_set_up_is_done_again_and_a_change_that_cannot_be_sent_stops_the_start(write):
    write(
        simulator="""
        import os, threading
        from tests.helpers.envs import Counter
        LOCK, FEED, started, handle, hard = threading.Lock(), None, False, None, False

        def toggle():
            global hard
            hard = not hard

        def make():
            global started, handle
            if handle is None:
                handle = os.getpid()
            if not started:
                threading.current_thread().simulator = os.getpid()
                started = True
            env = Counter()
            env.simulator = hard and handle == os.getpid() and threading.current_thread().simulator
            return env
        """
    )
    simulator = importlib.import_module("simulator")
    simulator.make()
    simulator.toggle()
    with BridgeServer(2, launcher=Local(simulator.make, 2)) as server:
        assert set(server.call("get", "simulator")) == set(pids(server))
    simulator.FEED = (number for number in range(3))
    ways_out = r"(?s)value of simulator\.FEED \(.*factory.*start_method='fork'.*module_values=False"
    with pytest.raises(BridgeError, match=ways_out):
        BridgeServer(2, launcher=Local(simulator.make, 2)).wait()


def test_a_folder_that_pip_has_filled_holds_libraries_whatever_its_name(
    write, tmp_path, monkeypatch
):
    write(vendored="VALUE = 1")
    importlib.import_module("vendored")
    assert "vendored" in own_modules()
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "the script's folder")
    assert "vendored" not in own_modules()


def test_a_large_value_is_packed_once_and_only_if_the_env_may_import_it(write):
    write(
        maps="import numpy\nMAP = numpy.zeros(8 << 20, 'u1')",
        maze="from maps import MAP\ndef make(): pass",
        replay_buffer="import numpy\nFRAMES = numpy.zeros(8 << 20, 'u1')\nROWS = [0.5] * 10**6",
    )
    importlib.import_module("replay_buffer")
    packer = Packer()
    packer.add(importlib.import_module("maze").make)
    ModuleState.record(packer)
    assert sum(len(part) > 4 << 20 for part in packer.parts) == 1


def test_a_large_value_that_was_left_out_is_still_checked_if_the_env_does_import_it(write):
    write(
        hidden_map="import numpy\nMAP, SIZE = numpy.zeros(1 << 20), 1",
        seeker="""
        from tests.helpers.envs import Counter
        NAME = "hidden" + "_map"
        def make():
            return Counter(length=__import__(NAME).SIZE)
        """,
    )
    importlib.import_module("hidden_map").SIZE = 4
    with BridgeServer(1, launcher=Local("seeker:make")) as server:
        assert server.call("get", "length") == [4]
    sys.modules["hidden_map"].MAP[7] = 1
    with pytest.raises(BridgeError, match=r"hidden_map\.MAP \(it is large"):
        BridgeServer(1, launcher=Local("seeker:make")).wait()


def test_an_installed_env_package_arrives_as_the_script_has_changed_it(
    write, tmp_path, monkeypatch
):
    from gymnasium.envs.classic_control import CartPoleEnv

    (tmp_path / "site-packages/traffic").mkdir(parents=True)
    write(
        **{
            "site-packages/traffic/__init__": """
            class Road:  # with no base class of Gymnasium's
                reset = step = render = None
            """,
            "site-packages/traffic/cars": "class Car:\n    ACC_MAX = 6",
        }
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    car = importlib.import_module("traffic.cars").Car
    car.ACC_MAX = 3
    monkeypatch.setitem(CartPoleEnv.metadata, "render_fps", 5)
    launcher = Local(lambda: Counter(car.ACC_MAX, reward=CartPoleEnv.metadata["render_fps"]))
    with BridgeServer(1, launcher=launcher) as server:
        assert server.call("get", "length") + server.call("get", "reward") == [3, 5]
    del sys.modules["traffic"], sys.modules["traffic.cars"]


HELD = """
import contextvars, multiprocessing
from tests.helpers.envs import Counter

class Native:
    speed = 0
    def __init__(self): self.gravity = 1
    def __del__(self): pass

NATIVE, LEVEL, FEED = Native(), contextvars.ContextVar("level"), (n for n in range(9))
FILE, SHARED = open(__file__), multiprocessing.Value("i", 0)
SIZES = [1]

def make():
    return Counter(int(SIZES[0]))
"""
UNSEEN = {
    "NATIVE.gravity": lambda held: setattr(held.NATIVE, "gravity", 2),
    "LEVEL": lambda held: held.LEVEL.set(2),
    "FEED": lambda held: next(held.FEED),
    "FILE": lambda held: held.FILE.readline(),
    "SHARED": lambda held: setattr(held.SHARED, "value", 2),
}


def test_what_belongs_to_a_process_is_its_own_until_the_script_has_changed_it(write, tmp_path):
    write(held=HELD)
    held = importlib.import_module("held")
    np.save(tmp_path / "sizes.npy", [4, 5])
    held.SIZES = np.load(tmp_path / "sizes.npy", mmap_mode="r")[1:]
    with BridgeServer(1, launcher=Local(held.make)) as server:
        assert server.call("get", "length") == [5]
    for change in UNSEEN.values():
        change(held)
    with pytest.raises(BridgeError) as caught:
        BridgeServer(1, launcher=Local(held.make)).wait()
    assert [name for name in UNSEEN if f"held.{name}" not in str(caught.value)] == []
    with BridgeServer(1, launcher=Local(held.make, module_values=False)) as server:
        assert server.call("get", "length") == [1]
    held.FILE.close()


def test_tensors_and_networks_arrive_and_still_share_their_memory(write):
    pytest.importorskip("torch")
    write(
        learned="""
        import torch
        from tests.helpers.envs import Counter
        GRID, NET = torch.zeros(2, 2), torch.nn.Sequential(torch.nn.Linear(2, 1))
        ROW = GRID[1]

        def make():
            GRID.add_(1)
            of_net = NET(ROW).item(), NET.training, NET[0].bias.grad.item()
            return Counter(reward=[*ROW.tolist(), *of_net])
        """
    )
    learned = importlib.import_module("learned")
    learned.GRID[1, 0] = 5
    learned.NET.eval()(learned.ROW).backward()
    with BridgeServer(1, launcher=Local(learned.make)) as server:
        assert server.call("get", "reward") == [learned.make().reward]


def test_a_factory_holds_a_module_s_own_objects_and_long_data_keeps_what_it_shares(write):
    write(
        tasks="""
        from tests.helpers.envs import Counter
        ICE, SETTINGS, level = object(), {"gravity": 9.8}, lambda: 1
        FRICTION = {ICE: 0.1}
        ROWS = [{"id": n, "goal": [n, (n, "a")]} for n in range(300)]
        DEEP = [[[n]] for n in range(300)]
        ROW, CELL = ROWS[0], DEEP[0][0]

        def make(ground):
            ROW["id"] = CELL[0] = -1
            facts = FRICTION[ground], SETTINGS, level(), ROWS[:3], ROWS[-1], DEEP[:3]
            return Counter(reward=repr(facts))
        """
    )
    tasks = importlib.import_module("tasks")
    ice, settings, make = tasks.ICE, tasks.SETTINGS, tasks.make
    tasks.ROW, tasks.CELL, tasks.level = (
        tasks.ROWS[1],
        tasks.DEEP[2][0],
        mock.MagicMock(return_value=3),
    )
    tasks.ROWS[-1]["goal"].append(7)

    def factory():
        settings["gravity"] = 3.7
        return make(ice)

    with BridgeServer(1, launcher=Local(factory)) as server:
        assert server.call("get", "reward") == [factory().reward]


def test_a_compiled_object_that_takes_no_second_state_is_made_anew(write):
    pytest.importorskip("mujoco")
    write(
        physics="""
        import mujoco
        from tests.helpers.envs import Counter
        MODEL = mujoco.MjModel.from_xml_string("<mujoco/>")
        DATA = mujoco.MjData(MODEL)
        make = lambda: Counter(reward=(MODEL.opt.gravity[2], DATA.time))
        """
    )
    physics = importlib.import_module("physics")
    physics.MODEL.opt.gravity[2], physics.DATA.time = -3, 2
    with BridgeServer(1, launcher=Local(physics.make)) as server:
        assert server.call("get", "reward") == [(-3, 2)]


def test_what_is_assigned_in_a_library_arrives_from_anywhere_in_the_script(write, spawn, tmp_path):
    write(
        patch="import cloudpickle\ncloudpickle.PATCHED = 1",
        train="""
        import cloudpickle, patch, stepwire.launch
        from tests.helpers.envs import Counter

        def main():
            cloudpickle.CHOSEN = 2
            make = lambda: Counter(reward=[cloudpickle.PATCHED, cloudpickle.CHOSEN])
            with stepwire.BridgeServer(1, launcher=stepwire.launch.Local(make)) as server:
                print(server.call("get", "reward"))

        if __name__ == "__main__":
            main()
        """,
    )
    assert spawn(*without_wait_notices(tmp_path / "train.py")).stdout.read() == "[[1, 2]]\n"


@pytest.mark.parametrize(
    "change",
    ["m.A[0] = 2", "m.B = m.A", "m.C = [1]", "m.f = m.make(2)", "m.f = m.other(1)", "del m.B"],
)
def test_the_check_finds_whatever_was_not_carried(write, change):
    """Nothing is carried here, since the module disables that in a client."""
    write(
        stubborn=f"""
        import os
        from stepwire.launch._trainer_state.matching import Matcher
        from tests.helpers.envs import Counter
        if os.getpid() != {os.getpid()}:
            Matcher.restore = lambda *_: None
        A, B = [1], [1]
        C = A
        make = lambda k: lambda: k
        other = lambda k: lambda: -k
        f = make(1)
        """
    )
    exec(change, {"m": importlib.import_module("stubborn")})
    with pytest.raises(BridgeError, match=rf"value of stubborn\.{change.split('m.')[1][0]}"):
        BridgeServer(1, launcher=Local("stubborn:Counter")).wait()
