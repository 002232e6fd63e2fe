"""`reset(rebuild=True)` gives new envs, and stays exact across losses and checkpoints."""

from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor

from stepwire import BridgeServer, ClientLost, RemoteError
from stepwire.launch import Local
from tests.helpers.evaluated import Worn, served, steer
from tests.helpers.faults import Crash, each_client, kill
from tests.helpers.support import assert_same, pids

SLOTS = 4


class Twin:
    """The same envs in-process, against which every answer of the server is checked."""

    def __init__(self, server, make=Worn):
        self.server, self.make, self.random = server, make, np.random.default_rng(1)
        self.envs, self.shown = [make() for _ in range(SLOTS)], [None] * SLOTS
        self.reset(np.ones(SLOTS, bool), rebuild=False)

    def reset(self, mask, rebuild):
        seed = int(self.random.integers(1000))
        for slot in np.flatnonzero(mask).tolist():
            self.envs[slot] = self.make() if rebuild else self.envs[slot]
            self.shown[slot], _ = self.envs[slot].reset(seed=seed + slot, options={"length": -1})
        self.check(self.server.reset(seed, {"length": -1}, mask, rebuild=rebuild))

    def check(self, batch):
        assert_same(batch.observations, np.stack(self.shown))

    def step(self):
        actions = steer(np.stack(self.shown))
        self.shown = [env.step(action)[0] for env, action in zip(self.envs, actions, strict=True)]
        self.check(self.server.step(actions, autoreset="disabled"))

    def set(self, slots, value):
        """It shows from the env's next episode on."""
        self.server.call("set", "worn", [value] * len(slots), slots=slots)
        for slot in slots:
            self.envs[slot].unwrapped.worn = value

    def move(self, count):
        for _ in range(count):
            draw, mask = self.random.random(), self.random.random(SLOTS) < 0.5
            if draw < 0.4:
                self.reset(mask, rebuild=draw < 0.25)
            elif draw < 0.55:
                self.set(np.flatnonzero(mask).tolist(), draw)
            else:
                self.step()


def test_only_the_masked_envs_are_made_again(link):
    with served(Worn, [3, 1], link, verify=True) as server:
        Twin(server).move(80)


def test_other_clients_may_be_in_flight():
    with served(Worn, [1, 1]) as server:
        first = server.reset(0).observations
        server.step(steer(first), autoreset="disabled")
        server.send(steer(first[:1]), slots=[0], autoreset="disabled")
        assert_same(
            server.reset(0, mask=np.array([False, True]), rebuild=True).observations, first[1:]
        )
        assert server.recv().slots.tolist() == [0]


def lasting(replay_from):
    """With "episode", the user vouches that nothing but calls outlives an episode."""
    return partial(Worn, wear=0 if replay_from == "episode" else 0.01)


@pytest.mark.parametrize("replay_from", ["auto", "start", "episode"])
def test_a_replacement_goes_on_exactly(replay_from):
    fuse, make = [], lasting(replay_from)
    options = {"on_client_lost": "replay", "replay_from": replay_from}
    with served(partial(make, fuse=fuse), [SLOTS], **options) as server:
        twin = Twin(server, make)
        for _ in range(12):
            twin.move(9)
            twin.step()
            fuse.append(Crash())
            twin.step()
        assert each_client(server, "restarts") == [12]


@pytest.mark.parametrize("replay_from", ["auto", "start", "episode"])
@pytest.mark.parametrize("sizes", [[SLOTS], [1, 3]])
def test_a_checkpoint_loads_on_any_clients(replay_from, sizes):
    make, options = lasting(replay_from), {"checkpoints": True, "replay_from": replay_from}
    with served(make, [2, 2], **options) as server:
        (twin := Twin(server, make)).move(60)
        saved = server.state_dict()
    for _ in range(2):
        with served(make, sizes, **options) as twin.server:
            twin.check(twin.server.load_state_dict(saved))
            twin.move(25)
            saved = twin.server.state_dict()
    with served(make, sizes, **options) as server:
        server.load_state_dict(saved, envs="reset")


@pytest.mark.parametrize("policy", ["replay", "truncate"])
@pytest.mark.parametrize("when", ["making", "resetting"])
def test_a_loss_in_between_still_gives_new_envs(policy, when):
    class Fragile(Worn):
        def __init__(self):
            super().__init__()
            self.burn("making")

        def reset(self, **arguments):
            self.burn("resetting")
            result, self.worn = super().reset(**arguments), self.worn + 1
            return result

        def burn(self, moment):
            if moment == when and fuse:
                raise fuse.pop()

    fuse = []
    with served(Fragile, [SLOTS], on_client_lost=policy) as server:
        Twin(server, Fragile).move(10)
        for _ in range(2):
            seed, expected = 7, Fragile().reset(seed=8)[0]
            fuse.append(Crash())
            batch = server.reset(seed, mask=np.arange(SLOTS) == 1, rebuild=True)
            assert_same(batch.observations[1], expected)
        assert each_client(server, "restarts") == [2]


def test_truncating_repeats_only_the_calls_that_still_count():
    fuse = []
    with served(partial(Worn, fuse=fuse), [2], on_client_lost="truncate") as server:
        server.reset(0)
        server.call("set", "wear", [5, 6])
        for _ in range(50):
            server.reset(0, mask=np.array([True, False]), rebuild=True)
        journal = server._run.policy.restorer.record.of(server._run.core.seats[0])
        assert len(list(journal.entries())) <= 5
        fuse.append(Crash())
        server.step(np.zeros((2, 1), np.float32))
        assert server.call("get", "wear") == [0.01, 6]


def test_a_new_env_s_monitor_has_only_its_own_episodes():
    def episode():
        server.reset(0, {"length": 1})
        server.step(np.zeros((1, 1), np.float32), autoreset="disabled")

    fuse, options = [], {"on_client_lost": "replay", "replay_from": "episode"}
    with served(lambda: Monitor(Worn(wear=0, fuse=fuse)), [1], **options) as server:
        for rebuild in (False, False, True):
            server.reset(0, rebuild=rebuild)
            episode()
        fuse.append(Crash())
        episode()
        assert server.call("call", "get_episode_lengths") == [[1, 1]]


def test_a_failed_reset_leaves_all_its_envs_new_in_the_record():
    fuse = []
    with served(partial(Worn, fuse=fuse), [SLOTS], on_client_lost="replay") as server:
        (twin := Twin(server)).move(10)
        with pytest.raises(RemoteError, match="fell off"):
            server.reset(0, [None, {"raise_at": 0}, None, None], rebuild=True)
        twin.envs = [Worn() for _ in range(SLOTS)]
        twin.reset(np.ones(SLOTS, bool), rebuild=False)
        fuse.append(Crash())
        twin.step()


class Numbered(Worn):
    """Only its next successor shows how many envs its process has made."""

    made = 0

    def __init__(self):
        super().__init__(wear=0)
        Numbered.made += 1
        self.number = Numbered.made


def test_what_making_envs_leaves_in_a_process_is_restored():
    with BridgeServer(1, launcher=Local(Numbered), on_client_lost="replay") as server:
        for _ in range(3):
            server.reset(0, rebuild=True)
        kill(*pids(server))
        server.reset(0, rebuild=True)
        assert server.call("get", "number") == [5]


def test_a_factory_that_raises_ends_the_run():
    envs = [Worn()]
    with served(envs.pop, [1]) as server, pytest.raises(ClientLost, match="make its envs again"):
        server.reset(rebuild=True)
