"""Ctrl-C leaves the bridge running, and the run exact, wherever it lands."""

import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

from stepwire import BridgeError, BridgeServer
from stepwire.gym import BridgePool, BridgeVectorEnv
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.interrupting import ctrl_c_once, interrupted_at
from tests.helpers.support import address, assert_same, log_rows, pids, until
from tests.helpers.threads import Threads

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send SIGINT there")

STILL = np.zeros((2, 1), np.float32)
# A reply takes several reads, or goes through shared memory.
PICTURE = spaces.Box(0, 255, (200, 200), np.uint8)


class Tally(Sampler):
    level = 0

    @property
    def moves(self):
        return len(self.history)


class Twins:
    """A bridge, and the same envs in-process, which do whatever the bridge's have done."""

    def __init__(self, closing, link, log, space=None):
        self.make, self.log = partial(Tally, space, ends=0.4), log
        self.options = {"checkpoints": True, "replay_from": "start", "verify": True}
        self.ours = closing(
            BridgeVectorEnv(
                4,
                listen=address(link),
                launcher=Threads(self.make, 2),
                episode_log=log,
                **self.options,
            )
        )
        self.theirs = SyncVectorEnv([lambda: RecordEpisodeStatistics(self.make(), 10_000)] * 4)
        self.unseen = 0  # moves whose results the trainer never got
        self.ours.action_space.seed(0)
        assert_same(self.ours.reset(seed=0)[0], self.theirs.reset(seed=0)[0])

    def go_on(self, repeat):
        """After an interrupt. If the envs have moved, `repeat` moves the twins likewise."""
        ours, theirs = self.ours, self.theirs
        if ours.get_attr("moves") != theirs.get_attr("moves"):
            repeat()
            self.unseen += 1
            with pytest.raises(ResetNeeded, match="Ctrl-C"):
                ours.step(ours.action_space.sample())
        assert_same(ours.reset()[0], theirs.reset()[0])
        self.step()

    def step(self):
        actions = self.ours.action_space.sample()
        assert_same(self.ours.step(actions)[:4], self.theirs.step(actions)[:4])

    def check_log_and_record(self, closing):
        assert self.unseen > 5
        rows = log_rows(self.log)
        for slot, env in enumerate(self.theirs.envs):
            episodes = [
                (round(r, 6), n) for r, n in zip(env.return_queue, env.length_queue, strict=True)
            ]
            assert [row[3:] for row in rows if row[1] == slot] == episodes != []
        state = self.ours.state_dict()
        self.ours = closing(BridgeVectorEnv(4, launcher=Threads(self.make), **self.options))
        self.ours.load_state_dict(state)
        assert self.ours.get_attr("moves") == self.theirs.get_attr("moves")
        self.step()


@pytest.mark.parametrize("space", [None, PICTURE], ids=["small", "large"])
def test_a_signal_at_any_line_leaves_the_run_exact(closing, link, tmp_path, space):
    twins, chance = Twins(closing, link, tmp_path / "log.csv", space=space), random.Random(0)
    ours, theirs, lines = twins.ours, twins.theirs, {}
    for turn in range(40 if space else 90):
        actions, levels = ours.action_space.sample(), [turn] * 4
        kind = chance.choice(["step", "step", "step", "reset", "set_attr"])
        arguments = {"step": [actions], "reset": [], "set_attr": ["level", levels]}[kind]
        repeat = partial(getattr(theirs, kind), *arguments)
        line = chance.randint(1, lines[kind]) if kind in lines else 0
        interrupted, count = interrupted_at(line, getattr(ours, kind), *arguments)
        if not interrupted:
            lines[kind] = count
            repeat()
        elif kind == "set_attr":
            assert len(set(ours.get_attr("level"))) == 1  # all of them have it, or none
            twins.step()
        else:
            twins.go_on(repeat)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    twins.check_log_and_record(closing)


PRESSER = """if True:
    import os, signal, sys, time
    with open(sys.argv[2]) as delays:
        for delay in delays:
            time.sleep(float(delay))
            os.kill(int(sys.argv[1]), signal.SIGINT)
"""


def test_signals_from_outside_leave_the_run_exact(closing, link, tmp_path, spawn):
    twins, chance = Twins(closing, link, tmp_path / "log.csv"), random.Random(1)
    ours, theirs = twins.ours, twins.theirs
    os.mkfifo(tmp_path / "delays")
    spawn(sys.executable, "-c", PRESSER, os.getpid(), tmp_path / "delays")
    with open(tmp_path / "delays", "w", buffering=1) as delays:
        for _ in range(40):
            actions, seen = ours.action_space.sample(), []
            with pytest.raises(KeyboardInterrupt):
                print(chance.uniform(0, 0.004), file=delays)
                while True:
                    seen.append(ours.step(actions))
            for result in seen:
                assert_same(result[:4], theirs.step(actions)[:4])
            twins.go_on(partial(theirs.step, actions))
    twins.check_log_and_record(closing)


@pytest.fixture
def frozen(tmp_path):
    yield tmp_path / "frozen"
    (tmp_path / "frozen").unlink(missing_ok=True)


def stuck_in_next_move(closing, frozen, kind=BridgeVectorEnv, **options):
    envs = closing(kind(launcher=Threads([Troubled] * 2, 2), **options))
    envs.reset()
    envs.server.call("set", "trouble", [str(frozen)], slots=[1])
    return envs


def test_an_env_that_is_stuck_does_not_hold_it_up(closing, frozen, tmp_path):
    envs = stuck_in_next_move(closing, frozen, episode_log=tmp_path / "log.csv")
    envs.set_attr("length", 1)
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        envs.step(STILL)
    with pytest.raises(BridgeError, match="Reset all slots first"):
        envs.step(STILL)
    frozen.unlink()
    assert envs.reset()[0].tolist() == [[0], [0]]
    assert log_rows(tmp_path / "log.csv") == [(1, 0, 1, 1.0, 1), (1, 1, 1, 1.0, 1)]


@pytest.mark.parametrize("env_id", [None, [0, 1]], ids=["lockstep", "first-ready"])
def test_closing_at_once_still_logs_the_interrupted_step(closing, frozen, tmp_path, env_id):
    envs = stuck_in_next_move(closing, frozen, BridgePool, episode_log=tmp_path / "log.csv")
    envs.server.call("set", "length", [1, 1])
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        envs.step(STILL, env_id)
    frozen.unlink()
    envs.close()
    assert sorted(row[1] for row in log_rows(tmp_path / "log.csv")) == [0, 1]


def test_a_step_goes_on_after_an_interrupted_call(closing, frozen):
    envs = stuck_in_next_move(closing, frozen)
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        envs.call("step", STILL[0])
    frozen.unlink()
    assert envs.step(STILL)[0].tolist() == [[2], [2]]


def test_an_env_s_error_in_the_interrupted_step_is_logged(closing, frozen, caplog):
    envs = stuck_in_next_move(closing, frozen)
    envs.server.call("set", "trouble", ["raise"], slots=[0])
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        envs.step(STILL)
    frozen.unlink()
    envs.reset()
    assert "the simulator fell over" in caplog.text


def test_a_pool_is_reset_with_steps_in_flight(closing, frozen):
    pool = stuck_in_next_move(closing, frozen, BridgePool, batch_size=1)
    pool.send(STILL, [0, 1])
    assert pool.recv()[4]["env_id"].tolist() == [0]
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        pool.recv()
    with pytest.raises(ResetNeeded):
        pool.send(STILL[:1], [0])
    frozen.unlink()
    assert pool.reset()[0].tolist() == [[0], [0]]
    assert pool.server.call("get", "steps") == [1, 1]


def test_sb3_learns_again(closing, frozen):
    from stable_baselines3 import A2C

    from stepwire.sb3 import BridgeVecEnv
    from tests.helpers.trainers import small

    env = closing(BridgeVecEnv(launcher=Threads([Troubled] * 2, 2)))
    model = small(A2C, env).learn(10)
    env.set_attr("trouble", str(frozen), [1])
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        model.learn(10, reset_num_timesteps=False)
    frozen.unlink()
    with pytest.raises(ResetNeeded):
        model.learn(10, reset_num_timesteps=False)
    model.learn(10)
    assert env.get_attr("steps") == [11, 11]


def test_a_second_ctrl_c_gets_through_and_nothing_half_changed_goes_on(closing):
    chance = random.Random(2)
    for _ in range(5):
        server = closing(BridgeServer(2, launcher=Threads(Counter)))
        server.reset()
        line = chance.randint(30, 200)
        assert interrupted_at(line, server.step, STILL, times=2) == (True, line + 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with pytest.raises(BridgeError, match="closed: Ctrl-C came twice"):
            server.reset()


@pytest.fixture
def handle():
    yield partial(signal.signal, signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_a_program_s_own_handler_runs_during_the_wait_and_may_replace_itself(
    closing, frozen, handle
):
    def thaw(number, frame):
        frozen.unlink()
        handle(signal.SIG_IGN)

    envs = stuck_in_next_move(closing, frozen)
    handle(thaw)
    with ctrl_c_once(frozen):
        assert envs.step(STILL)[0].tolist() == [[1], [1]]
    assert envs.step(STILL)[0].tolist() == [[2], [2]]
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_handler_that_closes_the_bridge_ends_the_step(closing, frozen, handle):
    envs = stuck_in_next_move(closing, frozen)
    handle(lambda *_: (frozen.unlink(), envs.close()))
    with ctrl_c_once(frozen), pytest.raises(BridgeError, match="closed"):
        envs.step(STILL)


def test_a_step_in_another_thread_is_not_disturbed(closing, frozen):
    envs = stuck_in_next_move(closing, frozen)
    with ThreadPoolExecutor() as pool:
        stepping = pool.submit(envs.step, STILL)
        until(frozen.exists)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        frozen.unlink()
        assert stepping.result()[0].tolist() == [[1], [1]]


SCRIPT = """if True:
    import sys
    from stepwire.gym import BridgeVectorEnv
    from tests.helpers.envs import Troubled

    envs = BridgeVectorEnv([Troubled])
    envs.reset()
    envs.set_attr("trouble", sys.argv[1])
    print(*envs.get_attr("pid"), flush=True)
    envs.step([[0.0]])
"""


def test_an_uncaught_one_ends_the_script_and_its_stuck_client(spawn, frozen):
    trainer = spawn(sys.executable, "-c", SCRIPT, frozen, stderr=None)
    pid = int(trainer.stdout.readline())
    until(frozen.exists)
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait(30) == -signal.SIGINT
    assert not psutil.pid_exists(pid)


def test_a_listening_cell_run_again_takes_over_the_simulators_with_new_envs(
    closing, link, client, tmp_path
):
    cell = partial(BridgeServer, 1, episode_log=tmp_path / "log.csv", timeout=30)
    server = closing(cell(listen=address(link)))
    (where,) = server.addresses
    simulator = client("tests.helpers.envs:Counter", where)
    for run in range(6):  # more than a client rejoins in vain
        server.reset()
        if run == 0:
            server.call("set", "length", [1])
            server.step([[0.0]])
        older, server = server, closing(cell(listen=where))
        with pytest.raises(BridgeError, match=f"taken over its address, {where}"):
            older.reset()
    assert server.call("get", "resets") == [0]
    server.reset()
    for _ in range(3):
        server.step([[0.0]])
    assert pids(server) == [simulator.pid]
    assert [row[3:] for row in log_rows(tmp_path / "log.csv")] == [(1.0, 1), (3.0, 3)]
    server.close()
    assert simulator.wait() == 0


def test_a_simulator_that_was_stuck_in_the_interrupted_step_comes_along(
    closing, link, client, frozen
):
    server = closing(BridgeServer(1, listen=address(link)))
    client("tests.helpers.envs:Troubled", server.addresses[0])
    server.call("set", "trouble", [str(frozen)])
    with ctrl_c_once(frozen), pytest.raises(KeyboardInterrupt):
        server.reset()
    newer = closing(BridgeServer(1, listen=server.addresses[0], timeout=30))
    frozen.unlink()
    assert newer.call("get", "resets") == [0]


def test_only_the_same_address_is_taken_over(closing):
    older = closing(BridgeServer(1, launcher=Threads(Counter), listen=address("ws")))
    closing(BridgeServer(1, listen=address("ws")))
    older.reset()
    closing(BridgeServer(1, listen=f"tcp://localhost:{older.bound_port}"))
    with pytest.raises(BridgeError, match="taken over its address"):
        older.reset()
