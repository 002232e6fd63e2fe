"""An env that shows any lost or repeated step, its in-process mirror, and ways to disturb a run."""

import gc
import logging
import os
import random
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from stepwire import BridgeServer, run_client
from tests.helpers.support import address, assert_same, until

MODES = ["same_step", "next_step", "disabled"]
PAIRS = [0, 1], [2, 3]  # the slots of a Mirror's clients
LARGE = 5000  # floats: enough for raw buffers and shared memory


class Crash(BaseException):
    """Ends a client that runs in a thread."""


class Walk(gymnasium.Env):
    """Each observation depends on every action of its episode, on `gain`, and on np_random.

    While the list `fuse` has items, a step or reset takes one and crashes the client.
    """

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    gain = 1.0
    delay = 0.0

    def __init__(self, index=0, size=3, ends=0.1, hidden=False, fuse=()):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.np_random = np.random.default_rng(1000 + index)
        self.ends, self.hidden, self.fuse = ends, hidden, fuse

    def _observe(self):
        if self.fuse:
            raise self.fuse.pop()
        self.x += self.np_random.normal() + (random.SystemRandom().random() if self.hidden else 0)
        return np.float32(self.x) + np.arange(*self.observation_space.shape, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = (options or {}).get("x", 0.0)
        return self._observe(), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.x += self.gain * float(action.sum())
        observation = self._observe()
        return observation, self.x, *(self.np_random.random(2) < self.ends).tolist(), {}

    def nudge(self):
        self.x += 1


class Course(Walk):
    """A Walk with a curriculum, whose level shows only from the next episode on."""

    _level = 1

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        if value > 9:
            raise ValueError("no such level")
        self._level = value

    def promote(self, highest=1000, by=None):
        """It has an effect even when it fails."""
        self._level += by or int(self.np_random.integers(1, 3))
        if self._level > highest:
            raise ValueError("too high")

    def reset(self, *, seed=None, options=None):
        self.gain = self._level
        return super().reset(seed=seed, options=options)


class Ageing(Walk):
    """Its count of steps outlives a reset, and nothing shows it to the bridge."""

    age = 0

    def step(self, action):
        self.age += 1
        return super().step(action + self.age)


def time_the_next_hang(server, seconds):
    """A `step_timeout` until it has lost a client, so that no healthy request need fit in it."""
    options, clients = server._run.options, server._run.clients

    def lose_hung(*arguments, lose=clients.lose_hung):
        options["step_timeout"] = None
        lose(*arguments)

    options["step_timeout"], clients.lose_hung = seconds, lose_hung


class Client(threading.Thread):
    """`run_client` in a thread, started again after a Crash as a supervisor would."""

    def __init__(self, env, connect, **options):
        super().__init__(daemon=True)
        options = {"connect_timeout": 30, "reconnect_timeout": 30, **options}
        self._serve = partial(run_client, env, connect=connect, **options)
        self.error = None
        self.start()

    def run(self):
        while True:
            try:
                return self._serve()
            except Crash:
                continue
            except (Exception, SystemExit) as error:
                self.error = error
                return None

    def outcome(self):
        """Its error, or None if it was told to stop."""
        self.join(30)
        assert not self.is_alive()
        return self.error


class Mirror:
    """Two clients of two Walks each, and the same four in-process to check every answer against.

    A fuse in `fuses` crashes that client at its next step or reset.
    """

    kind = Walk

    def __init__(self, server, connect=None, mode="same_step", size=3, **options):
        self.server, self.mode, self.random = server, mode, np.random.default_rng(5)
        self.make, self.fuses = partial(self.kind, size=size), ([], [])
        makers = [[partial(self.make, s, fuse=self.fuses[s // 2]) for s in at] for at in PAIRS]
        self.clients = self.start_clients(makers, connect, options)
        self.envs = [self.make(slot) for slot in range(4)]
        self.shown, self.over, self.episodes = [None] * 4, set(), []
        self.owed = {}  # slots yet to be truncated, and their new envs' first observations
        self.returns, self.cut = [0.0] * 4, 0
        self.reset(seed=3)

    def start_clients(self, makers, connect, options):
        where = connect or self.server.addresses[0]
        return [Client(two, where, first_slot=2 * at, **options) for at, two in enumerate(makers)]

    def foresee(self, mask):
        """Here a crash changes nothing."""

    def _restart(self, slot, **arguments):
        self.shown[slot], self.returns[slot] = self.envs[slot].reset(**arguments)[0], 0.0
        self.over.discard(slot)
        self.owed.pop(slot, None)

    def reset(self, mask=None, seed=None, options=None):
        self.foresee(mask)
        for slot in range(4) if mask is None else np.flatnonzero(mask).tolist():
            self._restart(slot, seed=None if seed is None else seed + slot, options=options)
        batch = self.server.reset(seed, options, mask)
        assert_same(batch.observations, np.stack(self.shown))

    def step(self, mask=None):
        self.foresee(mask)
        actions = self.random.uniform(-1, 1, (4, 2)).astype(np.float32)
        outcomes, finals, infos = [(0.0, False, False)] * 4, {}, {}
        for slot in range(4) if mask is None else np.flatnonzero(mask).tolist():
            if slot in self.over:
                self._restart(slot)
            elif slot in self.owed:
                outcomes[slot], infos[slot] = (0.0, False, True), {"client_lost": True}
                first, self.returns[slot], self.cut = self.owed.pop(slot), 0.0, self.cut + 1
                if self.mode == "same_step":
                    finals[slot], self.shown[slot] = (self.shown[slot], infos[slot]), first
                else:
                    self.over.add(slot)
            else:
                self.shown[slot], *outcomes[slot], _ = self.envs[slot].step(actions[slot])
                self.returns[slot] += outcomes[slot][0]
                if any(outcomes[slot][1:]):
                    self.episodes.append((slot, round(self.returns[slot], 6)))
                    self.over.add(slot)
                    if self.mode == "same_step":
                        finals[slot] = self.shown[slot], {}
                        self._restart(slot)
        batch = self.server.step(actions, mask, self.mode)
        assert_same(batch.observations, np.stack(self.shown))
        expected = [np.array(column) for column in zip(*outcomes, strict=True)]
        assert_same([batch.rewards, batch.terminated, batch.truncated], expected)
        assert_same(dict(sorted(batch.finals.items())), finals)
        assert batch.infos == infos

    def move_through_cuts(self, proxy, cuts):
        """Moves and calls, until the proxy has cut the link that often."""
        proxy.cuts_left = cuts
        while proxy.cuts_left:
            self.move()
            self.server.call("call", "nudge")
            for env in self.envs:
                env.nudge()

    def move(self):
        """A step or a reset, often of only some slots."""
        draw, mask = self.random.random(), self.random.random(4) < 0.6
        ended = np.isin(range(4), list(self.over if self.mode == "disabled" else ()))
        if ended.any() and draw < 0.6:
            self.reset(ended)
        elif draw < 0.1:
            given = {"seed": int(self.random.integers(99)), "options": {"x": draw}}
            self.reset(mask, **(given if draw < 0.05 else {}))
        else:
            self.step(mask & ~ended if draw < 0.7 or ended.any() else None)


class Truncating(Mirror):
    """For on_client_lost="truncate": a crash gives that client's slots new envs."""

    def foresee(self, mask):
        for slots, fuse in zip(PAIRS, self.fuses, strict=True):
            touched = [slot for slot in slots if mask is None or mask[slot]]
            if fuse and touched:
                for slot in slots:
                    self.envs[slot] = self.make(slot)
                    first = self.envs[slot].reset()[0]
                    if slot not in self.over:
                        self.owed[slot] = first


def begin(server, raw):
    """The first reset, with a RawClient to answer it."""
    resetting = threading.Thread(target=server.reset)
    resetting.start()
    raw.reply(raw.receive())
    resetting.join()


def each_client(server, figure):
    return [client[figure] for client in server.status()["clients"]]


def kill(pid):
    """SIGKILL one of a test's own clients."""
    assert pid != os.getpid()
    os.kill(pid, 9)


def footprint(pid=None):
    """A process's resident bytes, threads and descriptors."""
    gc.collect()
    process = psutil.Process(pid)
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def assert_flat(who, before, after):
    print(f"\n{who}: (bytes, threads, descriptors) went from {before} to {after}")
    assert after[0] - before[0] < 2 << 20
    assert after[1:] == before[1:]


def joins_and_leaves(link, warm_up, count):
    """Each join replaces a crashed client in mid-run. Both sides are in this process."""
    options = {"listen": address(link), "on_client_lost": "replay"}
    logging.disable(logging.WARNING)  # pytest would keep every record
    try:
        with BridgeServer(1, **options) as server:
            client = Client(partial(Walk, fuse=(fuse := [])), server.addresses[0])
            server.reset(0)
            marks = []
            for turns in (warm_up, count):
                for _ in range(turns):
                    fuse.append(Crash)
                    server.step(np.zeros((1, 2)))
                    server.step(np.zeros((1, 2)))
                until(lambda: not server._run.loop._poller.lingering)
                marks.append(footprint())
            assert each_client(server, "restarts") == [warm_up + count]
        assert client.outcome() is None
    finally:
        logging.disable(logging.NOTSET)
    assert_flat(link, *marks)
