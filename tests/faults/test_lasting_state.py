"""What the trainer did to its envs, and what they keep across resets, reaches a replacement."""

import sys
import threading
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

from stepwire import ClientLost, Diverged, RemoteError
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from tests.helpers.faults import Ageing, Client, Course, Crash, Walk, each_client, kill
from tests.helpers.support import assert_same, pids, until

STILL = np.zeros((1, 2), np.float32)


class Fused(gymnasium.Wrapper):
    """Crashes its client at the next step, while the list `fuse` has items."""

    def __init__(self, make, fuse):
        super().__init__(make())
        self.fuse = fuse

    def step(self, action):
        if self.fuse:
            raise self.fuse.pop()
        return super().step(action)


@pytest.fixture(params=["SameStep", "NextStep"])
def both(replaying, request):
    """`both(make)` gives two envs behind one client, the same in-process, and the client's fuse."""

    def start(make, **options):
        server, fuse = replaying(2, **options), []
        Client([partial(Fused, make, fuse)] * 2, server.addresses[0])
        theirs = SyncVectorEnv([partial(Fused, make, [])] * 2, autoreset_mode=request.param)
        return BridgeVectorEnv(server, autoreset_mode=request.param), theirs, fuse

    return start


def compare(ours, theirs, fuse, steps, crashes, meddle=lambda envs, turn: None):
    assert_same(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
    theirs.action_space.seed(0)
    ends = 0
    for turn in range(steps):
        meddle(ours, turn), meddle(theirs, turn)
        fuse += [Crash] * (turn in crashes)
        actions = theirs.action_space.sample()
        expected = theirs.step(actions)[:4]
        assert_same(ours.step(actions)[:4], expected)
        ends += (expected[2] | expected[3]).sum() * (turn < max(crashes))
    assert each_client(ours.server, "restarts") == [len(crashes)]
    assert ends > 1


def promote_now_and_then(envs, turn):
    if turn % 9 == 4:
        envs.call("promote")


def test_a_curriculum_that_methods_drive_survives(both):
    compare(*both(Course), 80, (5, 6, 30, 60), promote_now_and_then)


def test_a_set_of_what_reset_creates_still_reaches_the_env_after_a_loss(both):
    def place(envs, turn):
        if turn % 11 == 1:
            envs.set_attr("state", [np.array([turn / 10, 0.0]) for _ in range(2)])

    compare(*both(partial(gymnasium.make, "Pendulum-v1", max_episode_steps=6)), 30, (9, 20), place)


@pytest.mark.parametrize("policy", ["replay", "truncate"])
def test_sets_and_calls_that_failed_part_way_are_kept(replaying, policy):
    server, fuse = replaying(4, on_client_lost=policy), []
    for first in (0, 2):
        Client([partial(Course, fuse=fuse)] * 2, server.addresses[0], first_slot=first)
    server.reset(0)
    with pytest.raises(RemoteError, match="no such level"):
        server.call("set", "level", [5, 10, 7, 8])
    assert server.call("get", "level") == [5, 1, 1, 1]
    with pytest.raises(RemoteError, match="'promote', which also went to slots 2-3"):
        server.call("call", "promote", [4, 2])
    assert (levels := server.call("get", "level")) == [7, 1, 3, 3]
    server.reset()
    fuse += [Crash, Crash]
    server.step(np.zeros((4, 2)))
    assert sum(each_client(server, "restarts")) == 2
    assert server.call("get", "level") == levels


class Counting(Walk):
    def action_masks(self):
        return [True]

    def peek(self):
        return self.x


@pytest.mark.parametrize(
    ("op", "name", "options", "kept"),
    [
        ("call", "action_masks", {}, False),
        ("get_or_call", "gain", {}, False),
        ("call", "peek", {"read_only_calls": ["peek"]}, False),
        ("call", "peek", {}, True),
    ],
)
@pytest.mark.parametrize("policy", ["replay", "truncate"])
def test_only_calls_that_may_change_an_env_fill_the_record(
    replaying, policy, op, name, options, kept
):
    options |= {"on_client_lost": policy, "max_replay_bytes": 20_000, "replay_from": "episode"}
    server = replaying(1, **options)
    Client(partial(Counting, fuse=(fuse := [])), server.addresses[0])
    for turn in range(60):
        server.reset(turn)
        server.call(op, name)
        server.call("set", "gain", [turn])
    fuse.append(Crash)
    if kept:
        with pytest.raises(ClientLost, match=r"calls \(peek\).*read_only_calls"):
            server.step(STILL)
    else:
        server.step(STILL)
        assert server.call("get", "gain") == [59]


class Saving(Ageing):
    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"]


class Legacy(Walk):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset(options=options)


def normalised():
    wrappers = gymnasium.wrappers
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Walk()))


@pytest.mark.parametrize("make", [Saving, Legacy, normalised])
def test_state_that_outlives_a_reset_is_restored(both, make):
    compare(*both(make), 60, (20, 21, 45))


def test_a_hidden_counter_diverges_only_if_the_replay_is_held_to_the_episode(both):
    with pytest.raises(Diverged):
        compare(*both(Ageing, replay_from="episode"), 60, (20, 45))
    for options in ({}, {"replay_from": "start"}):
        compare(*both(Ageing, **options), 60, (20, 21, 45), vary_the_gain)


def vary_the_gain(envs, turn):
    envs.set_attr("gain", turn % 3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
def test_a_full_disk_under_a_record_from_the_start_is_named_and_only_a_loss_ends_the_run(spawn):
    program = """if True:
        import resource
        from stepwire import BridgeServer, ClientLost
        from tests.helpers.faults import Client, Crash, Walk
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        options = dict(listen="ws://127.0.0.1:0", on_client_lost="replay", replay_from="start")
        with BridgeServer(1, **options) as server:
            fuse = []
            Client(lambda: Walk(fuse=fuse), server.addresses[0])
            server.reset(0)
            for _ in range(600):
                server.step([[0, 0]])
            fuse.append(Crash)
            try:
                server.step([[0, 0]])
            except ClientLost as error:
                print(error)
    """
    trainer = spawn(sys.executable, "-c", program)
    output = trainer.stdout.read()
    assert trainer.wait() == 0, output
    assert "lost at step 601" in output
    assert output.count("could not be written to disk") == 2  # the warning, and the error


def test_a_record_from_the_start_leaves_memory_flat(replaying):
    server = replaying(1, replay_from="start", max_replay_bytes=1000)
    Client(partial(Walk, ends=0), server.addresses[0])
    server.reset(0)
    server.step(STILL), server.step(STILL)  # which lay the table out
    tracemalloc.start()
    try:
        for _ in range(1000):
            server.step(STILL)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 50_000  # the entries alone are twice that


@pytest.mark.parametrize(
    ("both", "game", "steps"),
    [("SameStep", "ALE/Pong-v5", 60), ("NextStep", "BreakoutNoFrameskip-v4", 180)],
    indirect=["both"],
)
def test_atari_under_sb3s_wrappers_is_replayed_in_later_episodes_and_lives(both, game, steps):
    def make():
        env = gymnasium.make(f"ale_py:{game}", frameskip=1, max_episode_steps=4 * steps // 3)
        return AtariWrapper(env, noop_max=5, action_repeat_probability=0.25)

    compare(*both(make), steps, (steps // 2, steps * 2 // 3, steps * 5 // 6))


def test_clients_that_are_lost_together_replay_side_by_side(replaying):
    together = threading.Barrier(6)

    class Meeting(Walk):
        def step(self, action):
            together.wait(30)
            return super().step(action)

    # A fingerprint would see the barrier, which the other clients' threads keep changing.
    server, fuses = replaying(6, replay_from="episode"), [[] for _ in range(6)]
    for slot, fuse in enumerate(fuses):
        Client(partial(Meeting, ends=0, fuse=fuse), server.addresses[0], first_slot=slot)
    server.reset(0)
    for turn in range(3):
        for fuse in fuses:
            fuse[:] = [Crash] * (turn == 2)
        server.step(np.zeros((6, 2)))
    assert each_client(server, "restarts") == [1] * 6


def test_a_client_that_is_killed_before_the_first_reset_is_replaced(replaying):
    server = replaying(1, launcher=Local(Walk))
    server.wait()
    kill(first := pids(server)[0])
    until(lambda: pids(server) not in ([], [first]))
    assert_same(server.reset(3).observations[0], Walk().reset(seed=3)[0])


@pytest.mark.parametrize("policy", ["replay", "truncate"])
def test_a_monitor_whose_file_a_replacement_would_leave_empty_is_warned_of(
    replaying, caplog, tmp_path, policy
):
    server, path = replaying(1, on_client_lost=policy), str(tmp_path / "env")
    Client(lambda: Monitor(Walk(), path), server.addresses[0])
    server.reset()
    assert ("a replacement would empty" in caplog.text) == (policy == "truncate")
    assert "override_existing" not in caplog.text
