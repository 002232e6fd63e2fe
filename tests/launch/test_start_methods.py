"""Clients are forks of a template: a fresh interpreter, or on request a fork of the trainer."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv

from stepwire import BridgeError, BridgeServer, RemoteError
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.launch._local_clients import local_fleet
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter
from tests.helpers.faults import kill
from tests.helpers.launching import Holder, gone
from tests.helpers.support import NO_WAIT_NOTICES, pids, until

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="tests Linux's processes"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def templates(server):
    """Each client's parent is its supervisor, and that one's is the template."""
    return [psutil.Process(pid).parent().ppid() for pid in pids(server)]


def test_clients_share_a_template_unless_their_variables_differ(closing):
    shared = closing(BridgeServer(3, launcher=Local(Holder, 3, environ={"GPU": 0})))
    apart = closing(BridgeServer(3, launcher=Local(Holder, 3, environ=lambda n: {"GPU": n % 2})))
    assert shared.call("call", "getenv", ["STEPWIRE_CLIENT_INDEX"]) == ["0", "1", "2"]
    assert apart.call("call", "getenv", ["GPU"]) == ["0", "1", "0"]
    first, second, third = templates(apart)
    assert len(set(templates(shared))) == 1 and first == third != second
    everyone = [*templates(shared), first, second]
    shared.close(), apart.close()
    assert gone(everyone)


def test_a_template_imports_the_large_libraries_that_the_env_needs_and_none_of_its_code(write):
    write(
        heavy="""
        import os, torch
        from tests.helpers.envs import Counter
        with open(__file__ + ".imported", "a") as file:
            print(os.getpid(), file=file)
        """
    )
    heavy = __import__("heavy")
    for env, has_torch in (("heavy:Counter", True), ("CartPole-v1", False)):
        with BridgeServer(2, launcher=Local(env, 2)) as server:
            server.wait()
            mapped = [each.path for each in psutil.Process(templates(server)[0]).memory_maps()]
            assert any("libtorch" in path for path in mapped) == has_torch
            if has_torch:
                with open(heavy.__file__ + ".imported") as file:
                    assert set(map(int, file)) == {os.getpid(), *pids(server)}


@pytest.mark.parametrize("start_method", [None, "fork"])
def test_a_killed_template_spares_its_clients_and_only_a_fresh_one_is_made_again(start_method):
    launcher = Local(Counter, 1, start_method=start_method)
    with BridgeServer(1, launcher=launcher, on_client_lost="replay") as server:
        server.reset(0)
        os.kill(template := templates(server)[0], signal.SIGKILL)
        until(lambda: gone([template]))
        assert server.step([[0]]).observations.tolist() == [[1]]
        kill(*pids(server))
        if start_method:
            with pytest.raises(BridgeError, match=r"fork of the trainer .* has been killed"):
                server.step([[0]])
        else:
            assert server.step([[0]]).observations.tolist() == [[2]]


def test_without_a_safe_fork_each_client_is_a_fresh_interpreter(write, monkeypatch):
    monkeypatch.setattr(local_fleet, "HAS_SAFE_FORK", False)
    write(sized="from tests.helpers.envs import Counter\nSIZE = 1\nmake = lambda: Counter(SIZE)")
    __import__("sized").SIZE = 5
    with BridgeServer(2, launcher=Local("sized:make", 2), on_client_lost="replay") as server:
        server.reset(0)
        kill(pids(server)[1])
        assert server.step([[0], [0]]).observations.tolist() == [[1], [1]]
        assert server.call("get", "length") == [5, 5]
        assert templates(server) == [os.getpid()] * 2


@pytest.mark.parametrize(
    "make",
    [
        partial(BridgeVecEnv, start_method="fork"),
        partial(BridgeVectorEnv, context="fork"),
        lambda factories: BridgeVectorEnv(launcher=Local(factories, start_method="fork")),
    ],
)
def test_a_fork_has_all_that_the_trainer_had(make, closing, monkeypatch):
    numbers, count = (n for n in range(9)), multiprocessing.get_context("fork").Value("i", 0)
    next(numbers)
    monkeypatch.setattr(threading, "set_by_a_call", 7, raising=False)

    def factory():
        with count.get_lock():
            count.value += 1
        return Counter(length=next(numbers) + threading.set_by_a_call)

    server = closing(make([factory] * 2)).server
    assert (server.call("get", "length"), count.value) == ([8, 8], 2)


def test_a_fork_s_replacement_replays_and_torch_does_not_hang_in_it(spawn):
    program = """if True:
        import atexit, torch
        from tests.launch.test_start_methods import *
        atexit.register(print, "the trainer's exit")
        torch.set_num_threads(2)
        product = lambda: int((torch.ones(512, 512) @ torch.ones(512, 512)).sum() > 0)
        sizes = iter([product() + 5, 2])
        launcher = Local(lambda: Counter(next(sizes) * product()), start_method="fork")
        with BridgeServer(1, launcher=launcher, on_client_lost="replay") as server:
            server.reset(0), next(sizes), kill(*pids(server))
            print(server.step([[0]]).observations, server.call("get", "length"))
    """
    output = spawn(sys.executable, "-c", NO_WAIT_NOTICES + program).communicate(timeout=100)[0]
    assert output.splitlines()[-2:] == ["[[1.]] [6]", "the trainer's exit"], output
    assert output.count("exit") == 1


@pytest.mark.parametrize(
    ("make", "error", "said"),
    [
        (lambda: BridgeVecEnv([Counter], start_method="thread"), ValueError, "not 'thread'"),
        (lambda: BridgeVectorEnv([Counter], context="frok"), ValueError, "spawn, forkserver, fork"),
        (lambda: BridgeVecEnv(1, "fork", launcher=Local(Counter)), TypeError, "give it to Local"),
        (
            lambda: Local(Counter, start_method="fork", module_values=False),
            ValueError,
            "a fork has",
        ),
    ],
)
def test_an_unknown_or_misplaced_start_method_is_refused(make, error, said):
    with pytest.raises(error, match=said):
        make()


class Broke(ValueError):
    pass


def broke():
    raise Broke("no money", 3)


@pytest.mark.parametrize("options", [{}, {"start_method": "fork"}, {"pickle": False}])
def test_a_factory_s_error_keeps_its_class_and_ends_the_run(options):
    server = BridgeServer(2, launcher=Local([Counter, broke], **options))
    with pytest.raises(Broke, match=r"(?s)slot 1 could not start.*in broke") as caught:
        server.wait()
    assert isinstance(caught.value, RemoteError)
    assert (caught.value.args, caught.value.slots) == (("no money", 3), (1,))
    with pytest.raises(BridgeError, match="closed"):
        server.reset()


def test_a_client_flushes_the_files_and_runs_the_exit_functions_of_its_env(write, tmp_path):
    write(
        untidy="""
        import atexit, pathlib
        from tests.helpers.envs import Counter
        def make():
            global FILE
            FILE = open(__file__ + ".log", "w")
            FILE.write("never flushed")
            atexit.register(pathlib.Path(__file__ + ".exit").touch)
            return Counter()
        """
    )
    with BridgeServer(1, launcher=Local("untidy:make")) as server:
        server.wait()
    assert (tmp_path / "untidy.py.log").read_text() == "never flushed"
    assert (tmp_path / "untidy.py.exit").exists()


DRAWING = """
import random, numpy as np, torch
from tests.helpers.envs import Counter
random.seed(1), np.random.seed(1), torch.manual_seed(1)  # which a client's import does again

def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()

def make():
    env = Counter()
    env.drawn = draws()
    return env
"""


@pytest.fixture
def drawing(write):
    write(drawing=DRAWING)
    return __import__("drawing")


def test_clients_draw_apart_on_the_global_generators_and_a_seeded_run_repeats(drawing):
    def run(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        with BridgeServer(3, launcher=Local(drawing.make, 3), on_client_lost="replay") as server:
            drawn = server.call("get", "drawn")
            kill(pids(server)[1])
            assert server.call("get", "drawn") == drawn
        assert all(len(set(column)) == 3 for column in zip(*drawn, strict=True))
        assert drawn[0][1:] == drawing.draws()[1:]  # which the bridge has left as they were
        return np.array(drawn)[:, 1:]

    assert (run(5) == run(5)).all()


def test_a_script_s_runs_differ_from_each_other_and_repeat_only_if_it_is_seeded(spawn):
    program = """if True:
        import random, sys, numpy as np
        from stepwire import BridgeServer
        from stepwire.launch import Local
        from tests.helpers.envs import Counter
        if sys.argv[1:]:
            random.seed(0)
        make = lambda: Counter(reward=[random.random(), np.random.rand()])
        for _ in range(2):
            with BridgeServer(2, launcher=Local(make, 2)) as server:
                print(*np.ravel(server.call("get", "reward")))
    """
    run = partial(spawn, sys.executable, "-c", NO_WAIT_NOTICES + program)
    runs = [run(*words) for words in (["seed"], ["seed"], [])]
    drawn = np.array([each.stdout.read().split() for each in runs], float)
    assert (drawn[0, ::2] == drawn[1, ::2]).all()
    assert len({*drawn[0], *drawn[1, 1::2], *drawn[2]}) == 8 + 4 + 8


def test_forks_share_the_generators_as_the_stock_class_s_do(closing):
    factories = [type("Drawing", (Counter,), {"draw": lambda self: np.random.rand()})] * 2
    ours, theirs = (
        closing(k(factories, context="fork")) for k in (BridgeVectorEnv, AsyncVectorEnv)
    )
    assert ours.call("draw") == theirs.call("draw")
