"""send(slots=) and recv(min_slots=): each slot's trajectory is its own, in whatever order."""

import random
import sys
import threading
import time
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, BridgeTimeout, ClientLost, RemoteError
from tests.helpers.faults import LARGE, MODES, Client, Crash, Walk, each_client
from tests.helpers.proxy import Proxy
from tests.helpers.support import LINKS, ROOT, address, assert_same, log_rows, until

GROUPS = [0], [1, 2], [3], [4, 5]


class Jittery(Walk):
    """Its steps take random times, and wait while it is told to."""

    def __init__(self, go, **arguments):
        super().__init__(**arguments)
        self.go = go

    def step(self, action):
        self.go.wait(60)
        time.sleep(random.SystemRandom().uniform(0, 0.001))
        return super().step(action)


class Run:
    """Four clients, and the same six envs in-process to check every row against."""

    def __init__(self, link=LINKS[0], mode="same_step", size=3, proxied=False, **options):
        self.server = BridgeServer(6, listen=address(link), **{"timeout": 60, **options})
        self.mode, self.random = mode, np.random.default_rng(0)
        self.fuses, self.go = [[] for _ in range(6)], [threading.Event() for _ in range(6)]
        self.proxy = Proxy(self.server.addresses[0]) if proxied else None
        where = self.proxy.address if proxied else self.server.addresses[0]
        for slots in GROUPS:
            makers = [partial(Jittery, self.go[s], size=size, fuse=self.fuses[s]) for s in slots]
            Client(makers, where, first_slot=slots[0])
        self.envs = [Walk(size=size) for _ in range(6)]
        self.release()
        self.server.reset(0)
        for slot, env in enumerate(self.envs):
            env.reset(seed=slot)
        self.due, self.over, self.episodes = {}, set(), []
        self.steps, self.returns = Counter(), Counter()

    def release(self):
        for event in self.go:
            event.set()

    def send(self, slots=None):
        actions = self.random.uniform(-1, 1, (6 if slots is None else len(slots), 2))
        self.server.send(actions, None, self.mode, slots=slots)
        for slot, action in zip(range(6) if slots is None else slots, actions, strict=True):
            self.due[slot] = action

    def _local_step(self, slot):
        env, action = self.envs[slot], self.due.pop(slot)
        self.steps[slot] += 1
        if slot in self.over:
            self.over.remove(slot)
            return env.reset()[0], 0.0, False, None
        observation, reward, *flags, _ = env.step(action)
        self.returns[slot] += reward
        if any(flags):
            self.episodes.append((self.steps[slot], slot, round(self.returns.pop(slot), 6)))
            if self.mode == "same_step":
                return env.reset()[0], reward, True, observation
            self.over.add(slot)
        return observation, reward, any(flags), None

    def recv(self, min_slots=None):
        batch = self.server.recv(min_slots)
        for row, slot in enumerate(slots := batch.slots.tolist()):
            observation, reward, ended, final = self._local_step(slot)
            assert_same(batch.observations[row], observation)
            assert batch.rewards[row] == reward
            assert (batch.terminated[row] or batch.truncated[row]) == ended
            assert_same(batch.finals.get(slot, [None])[0], final)
        if self.mode == "disabled" and (ended := sorted(self.over)):
            fresh = self.server.reset(mask=np.isin(range(6), ended))
            for slot in ended:
                row = fresh.slots.tolist().index(slot)
                assert_same(fresh.observations[row], self.envs[slot].reset()[0])
            self.over.clear()
        return slots

    def turns(self, count, min_slots=2):
        batches = []
        for _ in range(count):
            batches.append(self.recv(min_slots))
            assert min_slots <= len(batches[-1]) <= min_slots + 1
            self.send(self.random.permutation(batches[-1]).tolist())
        return batches

    def turn_until_an_error(self):
        while True:
            self.turns(1)

    def close(self):
        self.release()
        self.server.close()
        if self.proxy:
            self.proxy.close()


@pytest.fixture
def started(closing):
    def start(*arguments, **options):
        run = closing(Run(*arguments, **options))
        run.send()
        return run

    return start


@pytest.mark.parametrize("mode", MODES)
def test_under_delays_and_crashes_each_slot_and_the_log_are_as_in_process(
    started, link, mode, tmp_path
):
    options = {"verify": True, "on_client_lost": "replay", "episode_log": tmp_path / "log.csv"}
    run = started(link, mode, LARGE if mode == "next_step" else 3, **options)
    for slot in (0, 4):
        run.turns(30)
        run.fuses[slot].append(Crash)
    while sum(each_client(run.server, "restarts")) < 2:
        run.turns(10)
    run.recv()
    rows = [(step, slot, reward) for step, slot, _, reward, _ in log_rows(tmp_path / "log.csv")]
    assert sorted(rows) == sorted(run.episodes) and len(rows) > 10
    assert run.server.status()["step"] == run.steps.total() // 6
    run.send()  # and lockstep may follow
    assert run.recv() == list(range(6))


def test_links_that_drop_with_steps_in_flight_resume(started):
    run = started("ws", proxied=True, verify=True)
    run.proxy.hang_up()
    while min(each_client(run.server, "reconnects")) < 1:
        run.turns(10)
    assert run.recv() == list(range(6))


def test_clients_that_have_answered_come_before_any_that_is_sent_to_again(started):
    run = started()
    run.recv()
    run.send([5, 4, 3, 2, 1, 0])
    until(lambda: not any(each_client(run.server, "awaited_seconds")))
    assert sorted(slot for batch in run.turns(4, min_slots=1) for slot in batch) == list(range(6))


def test_the_others_go_on_while_one_client_is_slow_or_being_replaced(started):
    run = started(on_client_lost="replay")
    run.recv()
    run.go[3].clear()
    run.go[0].clear()
    run.send([0, 1, 2, 3, 4, 5])
    seen = set()
    while len(seen) < 4:  # either free client may fill many batches alone
        seen.update(*run.turns(20))
    assert seen == {1, 2, 4, 5}
    run.fuses[3].append(Crash)
    run.go[3].set()
    while not any(3 in batch for batch in run.turns(1)):
        pass
    assert each_client(run.server, "restarts") == [0, 0, 1, 0]


def test_mistakes_send_nothing(started):
    run = started()
    run.recv()
    run.send([0, 1, 2])
    server, still = run.server, np.zeros((2, 2))
    for mistake, kind, message in [
        (partial(server.send, still, slots=[3, 0]), BridgeError, "slot 0 is in flight"),
        (partial(server.send, still, slots=[3, 4]), ValueError, "slots 4-5.*travel together"),
        (partial(server.send, still, slots=[3, 3]), ValueError, "twice"),
        (partial(server.send, still, slots=[3, 6]), ValueError, "0 to 5"),
        (partial(server.send, still, slots=[3]), ValueError, "shape"),
        (partial(server.send, np.zeros((6, 2))), BridgeError, "slots 0-2 is in flight"),
        (partial(server.recv, 4), BridgeError, "Only 3 slots are in flight"),
        (partial(server.recv, 0), ValueError, "min_slots"),
        (partial(server.call, "get", "gain"), BridgeError, "in flight"),
        (server.reset, BridgeError, "in flight"),
    ]:
        with pytest.raises(kind, match=message):
            mistake()
    assert server.call("get", "gain", slots=[3]) == [1]
    assert run.recv() == [0, 1, 2]
    with pytest.raises(BridgeError, match="no step to receive"):
        server.recv(1)
    run.send()
    run.recv()


@pytest.mark.parametrize(
    ("option", "error"), [("timeout", BridgeTimeout), ("step_timeout", ClientLost)]
)
def test_a_hang_is_noticed_although_the_others_fill_every_batch(started, option, error):
    """The others are asked all the time, so only the hung client's request is made to be old."""
    run = started(**{"timeout": None, option: 600})
    run.recv()
    run.go[3].clear()
    run.send()
    run.turns(10)
    inner = run.server._run
    with inner.lock:
        inner.clients.connections[inner.core.seats[2]].asked_at -= 600
    with pytest.raises(error, match="slot 3"):
        run.turn_until_an_error()


def test_an_env_s_error_asks_for_a_reset_of_all_slots(started):
    run = started()
    run.fuses[4].append(ValueError("no contact"))
    with pytest.raises(RemoteError, match=r"slot 4.*no contact"):
        run.turn_until_an_error()
    with pytest.raises(BridgeError, match="Reset all slots"):
        run.send([0])
    assert_same(run.server.reset(9).observations[5], Walk().reset(seed=14)[0])


def test_a_lost_episode_is_truncated_in_its_own_row(started):
    server = (run := started(on_client_lost="truncate")).server
    run.recv()
    last = server.reset(0).observations[3]
    run.fuses[3].append(Crash)
    server.send(np.zeros((2, 2)), slots=[3, 0])
    batch = server.recv(2)
    assert (batch.slots.tolist(), batch.truncated[1]) == ([0, 3], True)
    assert_same(batch.finals[3], (last, {"client_lost": True}))


@pytest.fixture
def recorded(started, tmp_path):
    run = started(record_order=tmp_path / "order")
    return tmp_path / "order", run.turns(40)  # it is not closed, like a trainer that is killed


@pytest.mark.parametrize(
    ("saved_as", "end"),
    [
        (lambda data: data + b"1 ", "the next line has no line end"),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), "the file ends there"),
    ],
)
def test_a_recorded_order_is_followed_to_its_end(started, recorded, saved_as, end):
    path, batches = recorded
    path.write_bytes(saved_as(path.read_bytes()))
    run = started("ws", follow_order=path, on_client_lost="replay")
    run.fuses[1].append(Crash)
    assert run.turns(40) == batches
    with pytest.raises(BridgeError, match=f"at line 42: {end}"):
        run.recv(2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,slot\n", "not an order file"),
        ("stepwire order 2\n", "version 2.*upgrade"),
        ("stepwire order 1\nclients 3 3\n", "'clients 3 3', and this run has 'clients 1 2 1 2'"),
        ("stepwire order 1\nclients 1 2 1 2\n1 3\n", "line 3: it has 4 slots, and 2 are asked"),
        ("stepwire order 1\nclients 1 2 1 2\n1\n1\n", "line 4: it has slots 1-2, with no step"),
        ("stepwire order 1\nclients 1 2 1 2\n0 4\n", "line 3: '0 4' is not a list"),
    ],
)
def test_an_order_that_does_not_fit_stops_the_run(started, tmp_path, text, message):
    (tmp_path / "order").write_text(text)
    with pytest.raises(BridgeError, match=message):
        run = started(follow_order=tmp_path / "order")
        run.recv(2), run.recv(2)


def test_an_order_file_is_never_overwritten(recorded):
    before = (path := recorded[0]).read_bytes()
    with pytest.raises(BridgeError, match="never overwrites"):
        BridgeServer(6, port=0, record_order=path, follow_order=path)
    assert path.read_bytes() == before


def test_plugrl_clients_are_stepped_apart(closing, spawn):
    space = gymnasium.spaces.Box(-1, 1, (2,))
    server = closing(BridgeServer(2, listen=address("ws"), action_space=space, state_keys="t"))
    for _ in range(2):
        script = ROOT / "tests/helpers/plugrl_client.py"
        spawn(sys.executable, script, server.addresses[0], "--num-envs", 1)
    server.reset()
    for slot, time_there in [(1, 1), (1, 2), (0, 1)]:
        server.send(np.zeros((1, 2)), slots=[slot])
        batch = server.recv(1)
        assert (batch.slots.tolist(), batch.observations.tolist()) == ([slot], [[time_there]])
