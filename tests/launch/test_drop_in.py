"""The adapters in place of SubprocVecEnv and AsyncVectorEnv, and what they leave behind."""

import gc
import multiprocessing
import os
import sys
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeError, BridgeServer, RemoteError
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import LINKS, NO_WAIT_NOTICES, address, assert_same, log_rows, pids
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and rlimits")
# The links' threads do not go along, which is the point of these tests.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_a_list_of_factories_is_an_async_vector_env_with_a_process_each(closing):
    makers = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=4)] * 3
    stock = {"shared_memory": False, "context": "fork", "copy": True}
    ours, theirs = (closing(kind(makers, **stock)) for kind in (BridgeVectorEnv, AsyncVectorEnv))
    assert ours.metadata["autoreset_mode"] == theirs.metadata["autoreset_mode"]
    assert_same(rollout(ours), rollout(theirs))
    assert len(set(pids(ours.server))) == 3
    with pytest.raises(TypeError, match="factories or a launcher, not both"):
        BridgeVectorEnv(env_fns=makers, launcher=Local(makers))


def test_make_vec_env_takes_the_class_as_it_stands(closing):
    make = partial(make_vec_env, "CartPole-v1", 2, seed=3)
    ours = closing(make(vec_env_cls=BridgeVecEnv, vec_env_kwargs={"start_method": "fork"}))
    results = [[env.reset(), env.step(np.ones(2, int))] for env in (ours, make())]
    assert_same(*results)


def tasks(reach, grip=1):
    boxes = [(spaces.Box(-r, r, (2,)), spaces.Box(-g, g, (1,))) for r, g in ((1, 1), (reach, grip))]
    return [partial(Sampler, *pair) for pair in boxes]


@pytest.mark.parametrize("clients", [1, 2])
def test_sb3_takes_the_first_env_s_bounds(closing, clients):
    ours, theirs = (
        closing(BridgeVecEnv(launcher=Threads(tasks(5, 7), clients))),
        DummyVecEnv(tasks(5, 7)),
    )
    for env in (ours, theirs):
        env.seed(0)
    assert_same(*([e.observation_space, e.action_space, e.reset()] for e in (ours, theirs)))


@pytest.mark.parametrize("clients", [1, 2])
def test_gymnasium_takes_other_bounds_only_by_its_observation_mode(closing, clients):
    modes = {"observation_mode": "different", "autoreset_mode": "NextStep"}
    ours = closing(BridgeVectorEnv(launcher=Threads(tasks(5), clients), **modes))
    theirs = SyncVectorEnv(tasks(5), **modes)
    assert_same(
        *([e.observation_space, e.single_observation_space, rollout(e)] for e in (ours, theirs))
    )
    with pytest.raises(BridgeError, match="observation_mode='different'"):
        BridgeVectorEnv(launcher=Threads(tasks(5), clients))
    with pytest.raises(BridgeError, match="action spaces have different bounds"):
        BridgeVectorEnv(launcher=Threads(tasks(1, 7), clients), **modes)


@pytest.mark.parametrize("adapter", [BridgeVecEnv, BridgeVectorEnv])
def test_a_dropped_env_frees_its_clients_port_and_log_but_a_held_server_lives_on(adapter, tmp_path):
    log = tmp_path / "log.csv"
    env = adapter([Counter], listen=address("tcp"), episode_log=log)
    server, (pid,), (where,) = env.server, pids(env.server), env.server.addresses
    del env
    gc.collect()
    assert server.reset().observations.tolist() == [[0]]
    cycle = [server]
    cycle.append(cycle)
    del server, cycle
    BridgeServer(1, listen=where).close()
    BridgeServer(1, port=0, episode_log=log).close()
    assert not psutil.pid_exists(pid)


CELL = """
envs = BridgeVectorEnv([Counter], episode_log=log, autoreset_mode="SameStep")
envs.reset()
for _ in range(3):
    envs.step([[0.0]])
"""


def test_a_notebook_s_cell_runs_ten_times_and_leaves_one_set_of_clients(tmp_path):
    names = {"BridgeVectorEnv": BridgeVectorEnv, "Counter": Counter, "log": tmp_path / "log.csv"}
    started = []
    for _ in range(10):
        exec(CELL, names)
        started += pids(names["envs"].server)
    assert [pid for pid in started if psutil.pid_exists(pid)] == started[-1:]
    assert log_rows(names["log"]) == [(3 * run, 0, run, 3.0, 3) for run in range(1, 11)]
    names["envs"].close()


def test_a_bridge_whose_log_was_taken_over_stops_and_says_so(closing, tmp_path):
    make = partial(BridgeServer, 1, launcher=Threads(Counter), episode_log=tmp_path / "log.csv")
    (older := closing(make())).wait()
    closing(make()).reset()
    with pytest.raises(BridgeError, match=r"taken over this one's episode log.*episode_log=False"):
        older.reset()


@posix
@pytest.mark.parametrize("closed", [False, True])
def test_batches_are_each_process_s_own_after_a_fork(closing, closed):
    camera = partial(Sampler, spaces.Box(0, 255, (84, 84, 4), np.uint8), ends=0)
    server, fork = (
        closing(BridgeServer(2, launcher=Local(camera, 1))),
        multiprocessing.get_context("fork"),
    )
    held = [server.reset(0).observations, server.step(np.zeros((2, 3))).observations]
    expected, moved_on = [each.copy() for each in held], fork.Event()

    def child(held):
        moved_on.wait(60)
        same = np.array_equal(held, expected)
        held[0][:] = 0
        os._exit(0 if same else 1)

    if closed:
        server.close()
    process = fork.Process(target=child, args=(held,))
    process.start()
    held[1][:] = 7
    held.pop()
    for _ in range(0 if closed else 4):
        server.step(np.zeros((2, 3)))
    moved_on.set()
    process.join()
    assert process.exitcode == 0
    assert_same(held[0], expected[0])


@posix
@pytest.mark.parametrize("link", LINKS)
def test_a_fork_does_not_keep_a_closed_bridge_s_address(closing, link):
    first = BridgeServer(1, listen=address(link))
    closing(AsyncVectorEnv([Counter], context="fork"))
    first.close()
    BridgeServer(1, listen=first.addresses[0]).close()


LIMITED = """
import os, resource, sys, psutil
from gymnasium.spaces import Box
from stepwire import BridgeServer
from stepwire.launch import Local

space = Box(0, 255, (int(sys.argv[3]),), "uint8")
launcher = Local("tests.helpers.envs:Sampler", 2, env_kwargs={"observation_space": space})
server = BridgeServer(8, launcher=launcher, listen=sys.argv[1], timeout=100)
if sys.argv[2] == "descriptors":
    lowest_free = os.dup(0)
    os.close(lowest_free)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, 4096))
else:
    server.wait()
    room = psutil.Process().memory_info().vms + (70 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
print(server.reset(0).observations.shape)
"""


@posix
@pytest.mark.parametrize("link", LINKS)
def test_a_trainer_that_is_out_of_descriptors_says_so_at_once(spawn, link):
    trainer = spawn(sys.executable, "-c", LIMITED, address(link), "descriptors", 1)
    assert "run out of file descriptors" in trainer.communicate(timeout=60)[0]


@posix
def test_a_trainer_with_no_address_space_for_the_buffers_makes_copies(spawn):
    command = sys.executable, "-c", NO_WAIT_NOTICES + LIMITED, address("shm"), "memory", 2 << 20
    output = spawn(*command, MALLOC_ARENA_MAX="1").communicate()[0]
    assert output.endswith("(8, 2097152)\n"), output


@pytest.mark.parametrize("link", ["tcp", "ws"])
def test_a_batch_that_would_not_fit_beside_its_final_observations_is_refused(closing, link):
    make = partial(Sampler, spaces.Box(0, 255, (30_000,), np.uint8))
    options = {"listen": address(link), "max_message_bytes": 100_000}
    with pytest.raises(BridgeError, match=r"end together.*max_message_bytes from 100000"):
        closing(BridgeServer(2, launcher=Threads(make), **options)).wait()


def test_arguments_that_cannot_be_sent_are_refused_and_the_run_goes_on(closing):
    server = closing(BridgeServer(1, launcher=Threads(Counter), verify=True))
    server.reset()
    for mistake, kind, complaint in [
        (partial(server.call, "call", "step", kwargs={1: 2}), TypeError, "keyword must be a str"),
        (partial(server.call, "call", "step", kwargs={"\ud800": 2}), ValueError, "valid Unicode"),
        (partial(server.call, "get", "\ud800"), ValueError, "valid Unicode"),
        (partial(server.step, [[0]], autoreset="digest"), ValueError, "autoreset must be"),
    ]:
        with pytest.raises(kind, match=complaint):
            mistake()
    assert server.step([[0]]).observations.tolist() == [[1]]


@pytest.mark.parametrize("verify", [False, True])
def test_a_compiled_step_s_error_is_its_own_and_a_vector_reward_gets_a_sentence(closing, verify):
    class Compiled(Counter):
        step = staticmethod(().index)  # a builtin, with no frame

    for make, complaint in [
        (Compiled, r"ValueError: tuple.index"),
        (partial(Counter, reward=np.ones(2)), "A reward that is a vector is not served"),
    ]:
        server = closing(BridgeServer(1, launcher=Threads(make), verify=verify))
        server.reset()
        with pytest.raises(RemoteError, match=complaint) as caught:
            server.step([[0]])
        assert ("must return" in str(caught.value)) != ("Traceback" in str(caught.value))


@pytest.mark.parametrize("edit", ["rename", "empty", "save over"])
@pytest.mark.parametrize("more_steps", [0, 3])
def test_a_log_that_is_changed_during_the_run_is_rescued_whole(tmp_path, caplog, edit, more_steps):
    log = tmp_path / "log.csv"
    with BridgeServer(1, launcher=Threads(partial(Counter, 1)), episode_log=log) as server:
        server.reset()
        for _ in range(4):
            server.step([[0]])
        if edit == "rename":
            log.rename(tmp_path / "old.txt")
        else:
            log.write_bytes(b"" if edit == "empty" else log.read_bytes()[:50])
        for _ in range(more_steps):
            server.step([[0]])
    (rescued,) = tmp_path.glob("log-*.csv")
    assert [row[2] for row in log_rows(rescued)] == list(range(1, 5 + more_steps))
    assert rescued.name in caplog.text
