"""The table carries the usual steps of clients on shm://, and changes no byte of them."""

import os
import signal
import sys
from collections import Counter as Counts
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from benchmarks import bytecodes
from benchmarks.envs import ENVS
from stepwire import BridgeServer, ClientLost
from stepwire._client.serving.sheets import TableSheet
from stepwire._client.table_view import TableView
from stepwire.gym import BridgePool, BridgeVectorEnv
from stepwire.launch import Local
from stepwire.server._seat_connection import SeatConnection
from tests.helpers.agents import Skirmish
from tests.helpers.envs import Counter, Informer, Sampler, Troubled
from tests.helpers.faults import LARGE, MODES, Client, Mirror, Walk, each_client
from tests.helpers.proxy import Proxy
from tests.helpers.support import LINKS, address, assert_same, until
from tests.helpers.threads import Threads

pytestmark = pytest.mark.skipif("shm" not in LINKS, reason="shm:// needs Linux")

BOX = spaces.Box(-1, 1, (3,), np.float32)
SPACES = {
    "small": BOX,
    "dict": spaces.Dict(a=BOX, b=spaces.Discrete(5), c=spaces.Box(0, 1, (0,))),
    "large": spaces.Dict(a=BOX, b=spaces.Box(0, 9, (LARGE,), np.float32)),
}


@pytest.fixture
def on_links(monkeypatch):
    """Counts the messages that come from clients on each kind of link."""
    counts, real = Counts(), SeatConnection.on_message

    def on_message(connection, parts):
        counts[connection.scheme] += 1
        real(connection, parts)

    monkeypatch.setattr(SeatConnection, "on_message", on_message)
    return counts


def roll(env, steps, space=None):
    space = space or env.action_space
    return [env.step(space.sample()) for _ in range(steps)]


@pytest.mark.parametrize("options", [{}, {"verify": True}], ids=["plain", "verify"])
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("space", SPACES)
def test_nested_infos_and_ends_need_no_link(closing, on_links, space, mode, options):
    makers = [partial(Sampler, SPACES[space], ends=0.2)] * 5
    ours = closing(BridgeVectorEnv(launcher=Threads(makers, 3), autoreset_mode=mode, **options))
    theirs, seen = SyncVectorEnv(makers, autoreset_mode=mode), []
    for env in (theirs, ours):
        env.action_space.seed(0)
        seen.append([env.reset(seed=1), roll(env, 40)])  # by then it has announced all its schemas
        on_links.clear()
        seen[-1] += roll(env, 40)
    assert_same(*seen)
    assert not on_links


def test_masks_need_no_link(closing, on_links):
    mirror = Mirror(closing(BridgeServer(4, listen=address("shm"), verify=True)))
    for turn in range(120):
        if turn == 60:
            on_links.clear()
        mirror.step(mirror.random.random(4) < 0.6)
    assert not on_links


def test_replay_needs_the_link_only_for_resets(closing, on_links):
    launcher = Threads(partial(Counter, 10), 2)
    server = closing(BridgeServer(4, launcher=launcher, on_client_lost="replay"))
    server.reset(0)
    for _ in range(50):
        server.step(np.zeros((4, 1)))
    assert on_links == {"shm": 2 * (1 + 1 + 5)}  # the reset, the first step, and the episodes' ends


class Succeeding(Walk):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": result[1] > 0}


@pytest.mark.parametrize("size", [3, LARGE])
def test_chunks_with_seeds_and_successes_need_no_link(closing, on_links, size):
    seen = {}
    for link in ("ws", "shm"):
        launcher, random = Threads(partial(Succeeding, size=size), 2), np.random.default_rng(0)
        server = closing(BridgeServer(4, listen=address(link), launcher=launcher, verify=True))
        server.reset(0)
        for turn in range(40):
            if turn == 20:
                on_links.clear()
            seeds = [turn, None, (1 << 63) - 1, 0] if turn % 2 else None
            actions = random.uniform(-1, 1, (4, 3, 2))
            batch = server.step_chunk(actions, seeds=seeds, success_keys=["success"])
            results = batch.observations, batch.rewards, batch.truncated, batch.infos, batch.finals
            seen.setdefault(link, []).append((*results, batch.sub_steps.successes))
    assert_same(seen["shm"], seen["ws"])
    assert not on_links
    server.step_chunk(actions, seeds=[1 << 63, 0, 0, 0], success_keys=["success"])
    assert on_links == {"shm": 2}  # such a seed has no place in the table


def test_first_ready_batches_need_no_link(closing, on_links):
    pool = closing(BridgePool(4, batch_size=2, launcher=Threads(partial(Counter, 10**6), 4)))
    pool.async_reset()
    steps = Counts()
    while min(steps[slot] for slot in range(4)) < 50:
        observations, *_, info = pool.recv()
        assert observations[:, 0].tolist() == [steps[slot] for slot in info["env_id"]]
        steps.update(info["env_id"].tolist())
        pool.send(np.zeros((2, 1), np.float32), info["env_id"])
    assert on_links["shm"] <= 4 + 2  # the resets, and the first batch


class Pair(Skirmish):
    """Two agents that stay to the end, and have no text in their infos."""

    def __init__(self):
        super().__init__()
        self.possible_agents = ["captain", "scout"]

    def reset(self, seed=None, options=None):
        observations, _ = super().reset(seed)
        self.scout_ends = self.relief_comes = 0
        return observations, {agent: {} for agent in observations}

    def step(self, actions):
        observations, *outcomes, _ = super().step(actions)
        return observations, *outcomes, {agent: {"time": self.time} for agent in observations}


def test_many_agents_need_no_link(closing, on_links):
    seen = {}
    for link in ("ws", "shm"):
        server = closing(BridgeServer(8, listen=address(link), launcher=Threads(Pair, 2)))
        server.reset(0)
        for turn in range(40):
            if turn == 20:
                on_links.clear()
            batch = server.step(np.full(8, turn % 3))
            results = batch.observations, batch.rewards, batch.truncated, batch.infos, batch.finals
            seen.setdefault(link, []).append(results)
    assert_same(seen["shm"], seen["ws"])
    assert not on_links


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("space", SPACES)
def test_a_run_that_mixes_links(closing, on_links, space, mode):
    links = ["shm", "shm", "ws", "shm", "tcp", "shm"]
    makers = [partial(Informer, slot // 3, observation_space=SPACES[space]) for slot in range(12)]
    makers[:4] = [partial(Sampler, SPACES[space])] * 4
    server = closing(BridgeServer(12, listen=list(map(address, LINKS)), verify=True))
    for number, link in enumerate(links):
        where = server.addresses[LINKS.index(link)]
        Client(makers[2 * number : 2 * number + 2], where, first_slot=2 * number)
    seen = []
    for env in (
        BridgeVectorEnv(server, autoreset_mode=mode),
        SyncVectorEnv(makers, autoreset_mode=mode),
    ):
        env.action_space.seed(0)
        seen.append(
            [env.reset(seed=1), roll(env, 60), deepcopy(env.get_attr("history")), roll(env, 5)]
        )
    assert_same(*seen)
    assert on_links["ws"] == on_links["tcp"] == 67 > on_links["shm"] / 4


@pytest.mark.parametrize("policy", ["raise", "replay"])
def test_groups_on_both_sides_of_another_link_stay_together(closing, on_links, policy):
    options = {"listen": [address("shm"), address("ws")], "on_client_lost": policy}
    server = closing(BridgeServer(4, **options))
    for slot, link in enumerate([0, 1, 0, 0]):
        Client(partial(Walk, slot, ends=0), server.addresses[link], first_slot=slot)
    seen = []
    for env in (BridgeVectorEnv(server), SyncVectorEnv([partial(Walk, ends=0)] * 4)):
        env.action_space.seed(0)
        seen.append([env.reset(seed=1), roll(env, 20)])
    assert_same(*seen)
    assert on_links == {"shm": 3 * 2, "ws": 21}


def test_other_dtypes_and_longer_rows_get_a_new_table(closing, on_links):
    class Growing(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"seen": np.tile(action, 1 + self.steps // 10)}

    server = closing(BridgeServer(2, launcher=Threads(partial(Growing, 99), 2)))
    server.reset()
    for step in range(1, 60):
        actions = np.full((2, 1), step / 64, np.float32 if step < 25 or step == 45 else float)
        seen = {"seen": np.tile(actions[0], 1 + step // 10)}
        assert_same(server.step(actions).infos, {0: seen, 1: seen})
    assert on_links["shm"] < 2 * 20


@pytest.mark.parametrize("mode", MODES)
def test_each_request_runs_once_wherever_the_link_drops(closing, mode):
    server = closing(BridgeServer(4, listen=address("shm"), verify=True))
    proxy = closing(Proxy(server.addresses[0], tables=True))
    mirror, real = (
        Mirror(server, proxy.address, mode, LARGE if mode == "same_step" else 3),
        server.send,
    )

    def send_and_cut(*arguments):
        before, after = mirror.random.random(2) < 0.1
        if before:
            proxy.hang_up()
        real(*arguments)
        if after:
            proxy.hang_up()

    server.send = send_and_cut
    for _ in range(150):
        mirror.move()
    assert min(each_client(server, "reconnects")) > 5
    assert server._run.clients.tables.table is not None


class Late(Troubled):
    def step(self, action):
        was_frozen = bool(self.trouble)
        observation, *rest = super().step(action)
        return observation + 1000 * was_frozen, *rest


def test_a_client_that_was_given_up_cannot_write_where_the_server_reads(closing, tmp_path):
    options = {"listen": address("shm"), "on_client_lost": "truncate"}
    server = closing(BridgeServer(2, **options))
    late, _ = (Client(partial(Late, 99), server.addresses[0], first_slot=s) for s in (0, 1))
    server.reset()
    for _ in range(3):
        server.step(np.zeros((2, 1)))
    old_table = server._run.clients.tables.table
    server.call("set", "trouble", [str(frozen := tmp_path / "frozen")], slots=[0])
    server.send(np.zeros((2, 1)))
    until(frozen.exists)
    with server._run.lock:
        server._run.clients.lose_hung(server._run.core.seats[0], 1)
    server._run.policy.restorer.record.journals.clear()  # or its replacement would freeze too
    Client(partial(Counter, 99), server.addresses[0], first_slot=0)
    assert server.recv().truncated.tolist() == [True, False]
    for _ in range(3):
        server.step(np.zeros((2, 1)))

    server.send(np.zeros((2, 1)))
    until(server._run.clients.tables.all_answered)
    frozen.unlink()
    late.outcome()
    assert np.float32(1004).tobytes() in old_table._memory[:]  # it did write
    assert server.recv().observations.tolist() == [[4], [8]]


def scribbling(column, value):
    def scribble(sheet):
        sheet._memory[sheet._at[column]] = value

    return scribble


WRONG = {
    "only 0 and 1": scribbling("terminated", 2),
    "are due for envs": scribbling("truncated", 1),
    "named schema 9": scribbling("info_schemas", 9),
    "named schema 7": scribbling("final_schemas", 7),
}


def plant(monkeypatch, first_slot, scribble):
    """Once, in the client from that slot."""
    real, planted = TableSheet.put, [scribble]

    def put(sheet, *arguments):
        if planted and (sheet._at["turn"] - sheet._at["turns"]) * 2 == first_slot:
            planted.pop()(sheet)
        return real(sheet, *arguments)

    monkeypatch.setattr(TableSheet, "put", put)


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_answer_loses_the_client_that_wrote_it(closing, monkeypatch, complaint):
    server = closing(BridgeServer(6, launcher=Threads(partial(Counter, 99), 3)))
    server.reset()
    plant(monkeypatch, 2, WRONG[complaint])
    with pytest.raises(ClientLost, match=rf"slots 2-3.* at step 2: .*{complaint}"):
        for _ in range(2):
            server.step(np.zeros((6, 1)))


def test_a_wrong_turn_loses_the_client(closing, monkeypatch):
    server = closing(BridgeServer(1, launcher=Threads(partial(Counter, 99))))
    server.reset()
    monkeypatch.setattr(TableView, "end_turn", lambda view, _: scribbling("turn", 9)(view.sheet))
    with pytest.raises(ClientLost, match="written over its turn"):
        for _ in range(2):
            server.step(np.zeros((1, 1)))


def test_under_replay_a_wrong_answer_changes_nothing(closing, monkeypatch):
    server = closing(BridgeServer(4, listen=address("shm"), on_client_lost="replay"))
    mirror = Mirror(server)
    plant(monkeypatch, 2, WRONG["only 0 and 1"])
    for _ in range(30):
        mirror.step()
    assert each_client(server, "restarts") == [0, 1]


def test_an_answer_in_the_table_counts_although_its_client_then_dies(closing):
    server = closing(BridgeServer(2, launcher=Local(partial(Counter, 3), 2)))
    server.reset()
    for _ in range(2):
        server.step(np.zeros((2, 1)))
    server.send(np.zeros((2, 1)))
    until(lambda: server.status() and server._run.clients.tables.all_answered())
    os.kill(each_client(server, "pid")[0], signal.SIGKILL)
    until(lambda: each_client(server, "state")[0] == "lost")
    assert server.recv().terminated.tolist() == [True, True]


class Forking(gymnasium.Wrapper):
    """At its third step, a fork of it runs on into the client's loop, with another reward."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.env.t == 3 and not (child := os.fork()):
            os.close(2)
            return observation, -1.0, True, False, {}
        if self.env.t == 3:
            os.waitpid(child, 0)
        return observation, reward, *rest


def test_an_env_s_fork_cannot_write_into_the_table(closing):
    server = closing(BridgeServer(1, launcher=Local(lambda: Forking(Counter(99)))))
    server.reset()
    assert [server.step([[0]]).terminated.any() for _ in range(4)] == [False] * 4


def test_status_tells_each_client_s_time_in_its_envs(closing):
    class Slow(Walk):
        delay = 0.02

    server = closing(BridgeServer(launcher=Threads([partial(Slow, ends=0), Walk], 2)))
    server.reset()
    for _ in range(10):
        server.step(np.zeros((2, 2)))
    slow, quick = each_client(server, "env_ms")
    assert slow > 15 and slow > quick > 0
    assert all(ms >= 0 for ms in each_client(server, "link_ms"))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="each version has its own bytecodes")
def test_the_trainer_s_work_in_a_step_is_small_and_the_same_for_any_number_of_clients():
    counts = []
    for clients in (2, 8):
        env = BridgeVectorEnv(16, launcher=Threads(ENVS["five infos"], clients))
        run = env.server._run
        run.loop._deadlines.shortest = lambda: 60  # so that no load makes a step a slow one
        with run.lock:  # which keeps the other thread from doing any of that work

            def pause(tables=run.clients.tables, run=run):
                until(lambda: not run.core.pending or not tables.table or tables.all_answered())

            counts.append(bytecodes.of_a_step(env, pause))
        env.close()
    few, many = (each.total() for each in counts)
    assert few <= 700 and abs(many - few) <= 10  # waking the clients is a few more than not
    assert len({Path(file).name for file, _ in counts[0]}) <= 8
