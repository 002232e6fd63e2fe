"""on_client_lost="replay": a lost client changes nothing, or the run stops."""

from functools import partial

import numpy as np
import pytest

from stepwire import ClientLost, Diverged, Unsupported
from stepwire.launch import Local
from tests.helpers import ordeals
from tests.helpers.envs import Troubled
from tests.helpers.faults import LARGE, MODES, Client, Crash, Mirror, Walk, each_client, kill
from tests.helpers.raw import RawClient
from tests.helpers.support import LINKS, address, assert_same, log_rows, pids, until

STILL = np.zeros((1, 2), np.float32)


def test_ppo_across_sigkills_ends_with_the_in_process_weights(link, tmp_path):
    ordeals.survive_kills(link, kills=2, steps=96, log=tmp_path / "log.csv")


@pytest.mark.parametrize("mode", MODES)
def test_crashes_under_masks_change_no_byte_and_no_logged_episode(link, mode, replaying, tmp_path):
    server = replaying(4, link, verify=True, episode_log=tmp_path / "log.csv")
    mirror = Mirror(server, mode=mode, size=LARGE if mode == "next_step" else 3)
    for turn in range(1, 80):
        if turn % 10 == 0:  # one client, the other, then both; some crash again as they replay
            for fuse in (mirror.fuses[:1], mirror.fuses[1:], mirror.fuses)[turn % 3]:
                fuse[:] = [Crash] * (1 + (turn == 40))
        mirror.move()
    assert sum(each_client(server, "restarts")) >= 9
    assert [(row[1], row[3]) for row in log_rows(tmp_path / "log.csv")] == mirror.episodes


def test_attributes_are_restored_in_order_however_long_ago_they_were_set(replaying):
    mirror = Mirror(server := replaying(4))
    for turn in range(60):
        if turn in (2, 5, 58):
            slots = [0, 1] if turn == 2 else [1]
            server.call("set", "gain", [turn + slot for slot in slots], slots=slots)
            for slot in slots:
                mirror.envs[slot].gain = turn + slot
        mirror.step()
    mirror.fuses[0].append(Crash)
    mirror.step()
    assert server.call("get", "gain") == [2, 59, 1, 1]
    assert each_client(server, "restarts") == [1, 0]


def test_chunks_with_their_seeds_and_step_limit_are_replayed(replaying):
    def run(crashes):
        server, fuse, seen = replaying(2), [], []
        Client([partial(Walk, ends=0.03, fuse=fuse)] * 2, server.addresses[0])
        server.reset(0)
        for turn, actions in enumerate(np.random.default_rng(0).random((16, 2, 3, 2))):
            fuse[:] = [Crash] * (crashes and turn % 3 == 2)
            batch = server.step_chunk(actions, max_episode_steps=12, seeds=turn * 2)
            seen.append([batch.observations, batch.rewards, batch.truncated, batch.finals])
        assert each_client(server, "restarts") == [5 * crashes]
        return seen

    assert_same(run(True), run(False))


def test_a_replacement_started_by_hand_may_use_another_link(replaying, client):
    server = replaying(1, listen=[address(LINKS[0]), address("ws")])
    env, flags = "tests.helpers.faults:Walk", ("--env-kwargs", f'{{"size": {LARGE}, "ends": 0}}')
    first, local = client(env, server.addresses[0], *flags), Walk(size=LARGE, ends=0)
    server.reset(1), local.reset(seed=1)
    server.step(STILL), local.step(STILL[0])
    first.kill()
    until(lambda: each_client(server, "state") == ["lost"])
    second = client(env, server.addresses[1], *flags)
    assert_same(server.step(STILL).observations[0], local.step(STILL[0])[0])
    server.close()
    assert second.wait(30) == 0


def test_without_a_replacement_the_trainer_shows_the_command_and_then_stops(replaying, caplog):
    server = replaying(1, timeout=2)
    Client(partial(Walk, fuse=(fuse := [])), server.addresses[0])
    server.reset()
    fuse.append(SystemExit)
    with pytest.raises(ClientLost, match="None took its place in 2 s"):
        server.step(STILL)
    assert f"--connect {server.addresses[0]} --first-slot 0" in caplog.text


@pytest.mark.parametrize(("replay_from", "step"), [("auto", 0), ("episode", 3)])
def test_hidden_randomness_stops_the_run_at_the_step_that_differs(replaying, replay_from, step):
    launcher = Local([Walk, partial(Walk, ends=0, hidden=True)], 1)
    server = replaying(2, launcher=launcher, replay_from=replay_from)
    server.reset(0)
    for _ in range(3):
        server.step(np.zeros((2, 2)))
    server.reset(mask=np.array([False, True]))
    kill(*pids(server))
    with pytest.raises(Diverged, match=f"slot 1.* at step {step}: the observation") as caught:
        server.step(np.zeros((2, 2)))
    assert "not deterministic" in str(caught.value) and "'truncate'" in str(caught.value)
    assert (caught.value.slots, caught.value.step) == ((1,), step)


def test_a_call_is_replayed_at_its_place_in_the_episode(replaying, caplog):
    server, local = replaying(1), Walk(ends=0)
    Client(partial(Walk, ends=0, fuse=(fuse := [])), server.addresses[0])
    server.reset(0), local.reset(seed=0)
    for _ in range(2):
        server.call("call", "nudge"), local.nudge()
        fuse.append(Crash)
        assert_same(server.step(STILL).observations[0], local.step(STILL[0])[0])
    assert "rewards and flags were the same in the 2 resets and steps" in caplog.text


@pytest.mark.parametrize("ends_in_time", [False, True])
def test_without_a_history_an_episode_past_max_replay_bytes_cannot_be_replayed_until_it_ends(
    replaying, caplog, ends_in_time
):
    server = replaying(1, max_replay_bytes=10_000, replay_from="episode")
    Client(partial(Walk, ends=0, fuse=(fuse := [])), server.addresses[0])
    server.reset(0)
    for _ in range(30):
        server.step(STILL)
    assert caplog.text.count("outgrown max_replay_bytes") == 1
    if ends_in_time:
        server.reset()
        fuse.append(Crash)
        server.step(STILL)
        assert each_client(server, "restarts") == [1]
    else:
        fuse.append(Crash)
        with pytest.raises(ClientLost, match="slot 0 are too long for max_replay_bytes"):
            server.step(STILL)


def test_neither_a_long_run_nor_an_idle_slot_counts_against_max_replay_bytes(replaying, caplog):
    mirror = Mirror(server := replaying(4, max_replay_bytes=40_000))
    for _ in range(300):
        mirror.step(np.array([False, True, True, True]))
    mirror.fuses[0].append(Crash)
    mirror.step()
    assert each_client(server, "restarts") == [1, 0]
    assert "outgrown" not in caplog.text


@pytest.mark.parametrize("policy", ["replay", "truncate"])
def test_a_client_that_keeps_crashing_ends_the_run_after_max_restarts(replaying, policy):
    mirror = Mirror(server := replaying(4, on_client_lost=policy, max_restarts=2))
    mirror.fuses[1][:] = [Crash] * 10
    with pytest.raises(ClientLost, match=r"slots 2-3.*replaced 2 times \(max_restarts\)"):
        server.step(np.zeros((4, 2)))
    assert len(mirror.fuses[1]) == 7


def test_a_launched_replacement_that_cannot_start_is_a_try_and_its_error_is_shown(
    replaying, tmp_path
):
    def once():
        (tmp_path / "licence").mkdir()
        return Walk()

    server = replaying(1, launcher=Local(once), max_restarts=1)
    server.reset()
    kill(*pids(server))
    with pytest.raises(ClientLost, match=r"(?s)FileExistsError.*max_restarts"):
        server.step(STILL)


def test_a_launched_replacement_that_finds_its_place_taken_costs_nobody_theirs(replaying, tmp_path):
    def slow_the_second_time():
        if (tmp_path / "started").exists():
            until((tmp_path / "go").exists)
        (tmp_path / "started").touch()
        return Walk()

    server = replaying(1, launcher=Local(slow_the_second_time))
    server.reset()
    kill(*pids(server))
    until(lambda: each_client(server, "state") == ["lost"])
    Client(Walk, server.addresses[0])
    server.step(STILL)
    (tmp_path / "go").touch()
    until(lambda: not server._run.clients.fleet._running)
    server.step(STILL)
    assert each_client(server, "restarts") == [1]


def test_a_client_that_cannot_be_replayed_is_refused_at_the_start(replaying, closing):
    server = replaying(1, "ws")
    closing(RawClient(server.addresses[0]))
    with pytest.raises(Unsupported, match="'truncate' works with any client"):
        server.reset()


def test_a_replacement_that_comes_before_the_loss_is_noticed_waits_its_turn(replaying, tmp_path):
    server, frozen = replaying(1, "ws"), tmp_path / "frozen"
    Client(Troubled, server.addresses[0])
    server.reset()
    server.call("set", "trouble", [str(frozen)])
    server.send([[0]])
    until(lambda: frozen.exists() and each_client(server, "awaited_seconds")[0] > 1)
    spare = partial(Client, Troubled, server.addresses[0])
    assert "is free for it" in str(spare(connect_timeout=0).outcome())
    frozen.unlink()
    server.recv()
    assert spare().outcome() is None  # once the client has answered, it is one too many


def test_a_replacement_waits_too_if_the_dead_client_has_not_been_asked_anything(
    replaying, client, caplog
):
    caplog.set_level("INFO", "stepwire")
    server = replaying(1, "tcp")
    first = client("tests.helpers.faults:Walk", server.addresses[0])
    server.reset(0)
    first.kill(), first.wait()
    Client(Walk, server.addresses[0])
    # It is told to wait, unless the server has noticed the death by itself and seats it at once.
    until(lambda: "is free for it" in caplog.text or each_client(server, "pid") != [first.pid])
    server.step(STILL)
    assert each_client(server, "restarts") == [1]
