"""`Local`'s clients start as the trainer's own children would, and leave nothing behind."""

import ctypes
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire._client.making import make_envs
from stepwire._launcher import LaunchSpec
from stepwire._links.address import Address
from stepwire._processes import cores
from stepwire.launch import Local, _jobs, _local
from tests.helpers.envs import Counter
from tests.helpers.launching import gone
from tests.helpers.support import pids, until, warnings_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tests Linux's processes")

TRAINER = """
import multiprocessing as mp, os, sys, threading, gymnasium
from stepwire import BridgeServer
from stepwire.launch import Local
from tests.helpers.envs import Counter

def facts():
    return repr((sys.argv, sys.flags.optimize, sys.warnoptions, sys._xoptions, sys.path,
        mp.get_start_method(), bytes(mp.current_process().authkey), os.getenv("PYTHONHASHSEED")))

class Mine(Counter):
    def __init__(self):
        super().__init__()
        self.facts, self.hash, self.level = facts(), hash("key"), LEVEL

def make():
    global LEVEL
    LEVEL = 2
    with count.get_lock():
        count.value += 1
    queue.put(mp.parent_process().pid)
    return gymnasium.make("-".join(["Mine", "v0"])).unwrapped

LEVEL = 1
mp.set_start_method("spawn")
queue, count = mp.Queue(), mp.Value("i", 0)
gymnasium.register("Mine-v0", "__main__:Mine")
gymnasium.register("Pole-v1", Mine, kwargs={"lock": threading.Lock()})
with BridgeServer(launcher=Local([make] * 2)) as server:
    assert_equal = lambda a, b: a == b or sys.exit(f"{a} != {b}")  # -O drops an assert
    assert_equal(server.call("get", "facts"), [facts()] * 2)
    assert_equal(server.call("get", "level"), [2, 2])
    assert_equal(len(set(server.call("get", "hash"))), 1)
    assert_equal([count.value, queue.get(), queue.get()], [2, os.getpid(), os.getpid()])
"""


def test_a_client_inherits_flags_registry_shared_objects_and_one_hash_seed(spawn, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    flags = "-O", "-Wignore::UserWarning", "-Xmine=1"
    trainer = spawn(sys.executable, *flags, "-c", TRAINER, "--penalty", "25")
    output = trainer.communicate()[0]
    assert trainer.returncode == 0, output


def test_the_trainers_change_to_an_entry_outlasts_its_packages_import(tmp_path, monkeypatch):
    (tmp_path / "pack.py").write_text(
        "import gymnasium\nfrom tests.helpers.envs import Counter\n"
        "gymnasium.register('Pack-v0', 'pack:Counter')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("pack")
    gymnasium.spec("Pack-v0").kwargs["length"] = 9
    with BridgeServer(2, launcher=Local("Pack-v0", 1)) as server:
        del gymnasium.registry["Pack-v0"]
        assert server.call("get", "length") == [9, 9]


def test_a_large_value_is_sent_once_however_many_entries_hold_it(monkeypatch):
    table = np.ones(1 << 20, np.uint8)
    for key in ("A-v0", "B-v0"):
        spec = gymnasium.envs.registration.EnvSpec(key, lambda: table)
        monkeypatch.setitem(gymnasium.registry, key, spec)
    assert 1 << 20 < len(_jobs.Job(lambda: table, range(1), {"env_kwargs": {}}).pack()) < 2 << 20


def test_what_cannot_reach_a_client_is_refused_with_the_reason(monkeypatch):
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(BridgeError, match="only a fork can inherit"):
        BridgeServer(1, launcher=Local(lambda: lock))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(BridgeError, match="frozen executable"):
        BridgeServer(1, launcher=Local(Counter))


def test_a_list_gets_a_process_each_unless_it_is_long(monkeypatch, caplog):
    class Seeder(Counter):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    with BridgeServer(launcher=Local([Seeder] * 3)) as server:
        server.reset(0)
        assert len(pids(server)) == 3
        assert warnings_in(caplog) == []
    with BridgeServer(launcher=Local([Seeder] * (_local._MOST_WITH_A_PROCESS_EACH + 1))) as server:
        server.reset(0)
        assert len(pids(server)) == 2
    assert caplog.text.count("65 factories share 2") == caplog.text.count("numpy.random.seed") == 1


class Town(Counter):
    def detach(self):
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    def fork_and_terminate(self):
        child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join(20)
        return child.exitcode


def test_a_fork_ends_on_sigterm_and_a_detached_simulator_ends_with_its_client():
    with BridgeServer(1, launcher=Local(Town)) as server:
        assert server.call("call", "fork_and_terminate") == [-signal.SIGTERM]
        simulators = server.call("call", "detach")
        os.kill(*pids(server), signal.SIGKILL)
        until(lambda: gone(simulators))


def test_a_detached_simulator_ends_when_the_trainer_is_killed(spawn):
    program = """if True:
        import signal
        from tests.launch.test_children import BridgeServer, Local, Town
        server = BridgeServer(1, launcher=Local(Town))
        print(*server.call("call", "detach"), flush=True)
        signal.pause()
    """
    trainer = spawn(sys.executable, "-c", program, stderr=None)
    simulator = int(trainer.stdout.readline())
    trainer.kill()
    until(lambda: gone([simulator]))


def exhaust_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    return bytes(2 << 30)


@pytest.mark.parametrize(
    ("factory", "said"),
    [(partial(ctypes.string_at, 0), "signal 11"), (exhaust_memory, "MemoryError")],
)
def test_the_fleet_gives_the_signal_or_traceback(factory, said):
    fleet = Local(factory).start(LaunchSpec((Address.parse("shm://x"),), 1, None, 5, 5, None, None))
    try:
        assert said in until(fleet.exits)[0]
    finally:
        fleet.stop()


def test_too_few_descriptors_for_the_links_are_named_at_once(spawn):
    program = """if True:
        import resource
        from stepwire import BridgeServer
        from stepwire.launch import Local
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        BridgeServer(40, launcher=Local("CartPole-v1", 40))
    """
    assert "Raise `ulimit -n`" in spawn(sys.executable, "-c", program).communicate()[0]


def test_a_supersuit_vector_env_gets_a_sentence():
    members = {"__module__": "supersuit.vector", "num_envs": 2}  # a stand-in, known by its package
    with pytest.raises(BridgeError, match="a SuperSuit vector env, which is not served"):
        make_envs(type("MarkovVectorEnv", (Counter,), members), None, {})


def test_a_replacement_names_a_file_that_was_edited(tmp_path, monkeypatch):
    file = tmp_path / "edited.py"
    file.write_text("from tests.helpers.envs import Counter\nBONUS = 1")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"on_client_lost": "replay", "max_restarts": 1}
    with BridgeServer(1, launcher=Local("edited:Counter"), **options) as server:
        server.reset(0)
        file.write_text(file.read_text() + "00")
        os.kill(*pids(server), signal.SIGKILL)
        with pytest.raises(ClientLost, match=r"edited\.py has changed"):
            server.step([[0.0]])
