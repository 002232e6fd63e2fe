"""The whole history: it is small, it serves every way of stepping, and it finds a difference."""

import struct
from functools import partial

import lz4.block
import msgspec
import numpy as np
import pytest

from stepwire import BridgeServer, Diverged
from tests.helpers.agents import Skirmish
from tests.helpers.faults import Ageing, Client, Course, Crash, Walk, each_client
from tests.helpers.support import assert_same
from tests.helpers.threads import Threads

WHOLE = "is repeating its envs' whole history"


def bridge(closing, make, envs, clients=1, **options):
    launcher = Threads(make, clients)
    return closing(BridgeServer(envs, launcher=launcher, checkpoints=True, **options))


def outcome(batch):
    return [batch.observations, batch.rewards, batch.terminated, batch.truncated]


def history_of(state):
    return b"".join(msgspec.msgpack.decode(state["data"])["history"])


@pytest.mark.parametrize(("envs", "count"), [(1, 3000), (64, 300)])
def test_it_takes_at_most_8_bytes_for_a_step_beyond_the_actions(closing, envs, count):
    server = bridge(closing, partial(Walk, ends=0.01), envs)
    server.reset(0)
    first = len(history_of(server.state_dict()))
    for step, actions in enumerate(np.random.default_rng(0).random((count, envs, 2), np.float32)):
        server.step(actions)
        if step % 50 == 0:  # which must not break it into small blocks
            server.state_dict()
    assert 8 < (len(history_of(server.state_dict())) - first) / (count * envs) <= 8 + 8


def test_it_has_the_documented_format(closing):
    server = bridge(closing, Walk, 3)
    server.reset(0)
    server.step(actions := np.arange(6, dtype=np.float32).reshape(3, 2))
    header, _, rest = history_of(server.state_dict()).partition(b"\n")
    assert (header, struct.unpack_from("<III", rest)) == (
        b"stepwire history 1",
        (0, 3, len(rest) - 12),
    )
    block = msgspec.msgpack.decode(lz4.block.decompress(rest[12:]))
    assert list(block) == ["forms", "form_numbers", "steps", "data", "sums", "marks"]
    assert block["data"] == actions.tobytes()
    assert [len(block[key]) for key in ("steps", "sums", "marks")] == [2 * 8, 3 * 8, 3 * 2 * 3 * 2]


def chunks(server, turn):
    actions = np.full((4, 1 + turn % 3, 2), turn / 100)
    return server.step_chunk(actions, max_episode_steps=12, seeds=turn * 4)


def masks(server, turn):
    mask = np.arange(4) % 3 != turn % 3
    return server.step(np.full((4, 2), turn / 100), mask, "next_step")


def first_ready(server, turn):
    slots = [[0, 1], [2, 3], [0, 1, 2, 3]][turn % 3]
    server.send(np.full((len(slots), 2), turn / 100), slots=slots)
    return server.recv()


@pytest.mark.parametrize(("move", "clients"), [(chunks, 3), (masks, 1), (first_ready, 4)])
def test_it_serves_every_way_of_stepping_and_other_clients(closing, caplog, move, clients):
    saved = bridge(closing, Ageing, 4, 2)
    saved.reset(0)
    for turn in range(300):
        move(saved, turn)
    loaded = bridge(closing, Ageing, 4, clients)
    loaded.load_state_dict(saved.state_dict())
    for turn in range(30):
        assert_same(outcome(move(loaded, turn)), outcome(move(saved, turn)))
    # Its history now has blocks of both divisions.
    (again := bridge(closing, Ageing, 4, 2)).load_state_dict(loaded.state_dict())
    assert_same(outcome(move(again, 0)), outcome(move(saved, 0)))
    assert caplog.text.count(WHOLE) == clients + 2


class Veteran(Skirmish):
    """Its rewards grow with its count of all steps."""

    age = 0

    def step(self, actions):
        self.age += 1
        observations, rewards, *rest = super().step(actions)
        return (
            observations,
            {agent: each + self.age // 50 for agent, each in rewards.items()},
            *rest,
        )


@pytest.mark.parametrize("env", [Skirmish, Veteran])
def test_it_serves_envs_with_agents_that_are_rebuilt(replaying, caplog, env):
    def start():
        server = replaying(6)
        Client([env] * 2, server.addresses[0])
        return server

    saved, loaded, actions = start(), start(), np.zeros(6, int)
    saved.reset(0)
    for _ in range(30):
        saved.step(actions)
    loaded.load_state_dict(saved.state_dict())
    for _ in range(40):
        assert_same(outcome(loaded.step(actions)), outcome(saved.step(actions)))
    assert (WHOLE in caplog.text) == (env is Veteran)


class Changed(Ageing):
    def __init__(self, field=None):
        super().__init__(ends=0.05)
        self.field = field

    def step(self, action):
        result = list(super().step(action))
        if self.age == 280 and self.field is not None:
            result[self.field] = (not result[3]) if self.field == 3 else result[self.field] + 1
        return result


@pytest.mark.parametrize(
    ("field", "named"), [(0, "observation"), (1, "reward"), (3, "terminated or truncated flag")]
)
def test_a_difference_in_an_old_step_is_found_with_its_slot_and_field(closing, field, named):
    saved = bridge(closing, [Changed] * 2, 2)
    saved.reset(0)
    for _ in range(600):
        saved.step(np.zeros((2, 2)), autoreset="disabled")
        if saved.ended:
            saved.reset(mask=np.isin([0, 1], saved.ended))
    loaded = bridge(closing, [Changed, partial(Changed, field)], 2, 2)
    with pytest.raises(Diverged, match=rf"\(slot 1\).* at step 280: the {named} differs"):
        loaded.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("saved_with", ["auto", "episode", "start"])
@pytest.mark.parametrize("loaded_with", ["auto", "episode", "start"])
def test_a_checkpoint_loads_under_any_replay_from_and_later_losses_are_replayed(
    replaying, closing, saved_with, loaded_with
):
    saved, fuse = bridge(closing, Course, 2, 2, replay_from=saved_with), []
    saved.reset(0)
    for turn in range(40):
        saved.step(np.full((2, 2), turn / 40))
        turn % 15 or saved.call("call", "promote")
    loaded = replaying(2, replay_from=loaded_with)
    Client([partial(Course, fuse=fuse)] * 2, loaded.addresses[0])
    loaded.load_state_dict(saved.state_dict())
    for turn in range(30):
        fuse[:] = [Crash] * (turn % 14 == 0)
        assert_same(outcome(loaded.step(np.ones((2, 2)))), outcome(saved.step(np.ones((2, 2)))))
    assert each_client(loaded, "restarts") == [3]


def test_a_checkpoint_without_a_history_stops_where_a_fingerprint_differs(closing):
    saved = bridge(closing, Ageing, 1, replay_from="episode")
    saved.reset(0), saved.step(np.zeros((1, 2))), saved.reset()
    with pytest.raises(Diverged, match=r"Ageing\.age differs.*does not hold the envs' whole"):
        bridge(closing, Ageing, 1).load_state_dict(saved.state_dict())


def test_the_checkpoint_of_many_clients_loads_into_one_whatever_its_limit(closing):
    def start(clients, limit):
        options = {"max_replay_bytes": limit, "replay_from": "episode"}
        return bridge(closing, partial(Walk, ends=0), 8, clients, **options)

    saved = start(4, 100_000)
    saved.reset(0)
    for _ in range(100):
        saved.step(np.ones((8, 2)))
    (loaded := start(1, 100_000)).load_state_dict(saved.state_dict())
    assert_same(outcome(loaded.step(np.ones((8, 2)))), outcome(saved.step(np.ones((8, 2)))))


def test_after_a_truncated_loss_the_history_is_that_of_the_new_envs(truncating, closing):
    saved, fuse = truncating(2, checkpoints=True), []
    Client([partial(Ageing, fuse=fuse)] * 2, saved.addresses[0])
    saved.reset(0)
    for turn in range(320):
        fuse[:] = [Crash] * (turn == 280)
        saved.step(np.zeros((2, 2)))
        turn % 100 or saved.call("call", "nudge")
    (loaded := bridge(closing, Ageing, 2, 2)).load_state_dict(saved.state_dict())
    assert_same(outcome(loaded.step(np.ones((2, 2)))), outcome(saved.step(np.ones((2, 2)))))


@pytest.mark.parametrize("replay_from", ["auto", "start"])
def test_envs_that_are_not_deterministic_go_on_with_their_calls_and_new_episodes(
    closing, replay_from
):
    def start():
        return bridge(closing, partial(Course, hidden=True), 2, 2, replay_from=replay_from)

    saved = start()
    saved.reset(0)
    for turn in range(30):
        saved.step(np.zeros((2, 2)))
        turn % 14 or saved.call("call", "promote", [1000, 2])
    (loaded := start()).load_state_dict(saved.state_dict(), envs="reset")
    assert loaded.call("get", "level") == [7, 7]
    assert (loaded.episode_lengths.tolist(), loaded.status()["step"]) == ([0, 0], 30)
    loaded.step(np.zeros((2, 2)))
    (again := start()).load_state_dict(loaded.state_dict(), envs="reset")
    assert again.call("get", "level") == [7, 7]
    with pytest.raises(ValueError, match="'replay' or 'reset'"):
        again.load_state_dict(loaded.state_dict(), envs="new")
