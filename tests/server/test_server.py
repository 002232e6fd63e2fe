"""Joining, leaving, and what happens when a client fails."""

import os
import pickle
import signal
import struct
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_type_hints

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from gymnasium import spaces

from stepwire import BridgeError, BridgeServer, BridgeTimeout, ClientLost, RemoteError
from stepwire._options import DEFAULTS, AdapterOptions
from stepwire.launch import Local
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.faults import kill
from tests.helpers.raw import BOX, RawClient, frame
from tests.helpers.support import (
    LINKS,
    NO_WAIT_NOTICES,
    address,
    assert_same,
    log_rows,
    pids,
    reserved_address,
    until,
)
from tests.helpers.threads import Threads

COUNTER, TROUBLED = "tests.helpers.envs:Counter", "tests.helpers.envs:Troubled"


def zeros(server):
    return np.zeros((server.num_envs, 1), np.float32)


def filled(server, count):
    return until(lambda: server.status()["filled"] == count)


def test_first_slot_fixes_who_is_where_on_a_server_with_every_link(closing, client):
    server = closing(BridgeServer(2 * len(LINKS), listen=[address(link) for link in LINKS]))
    processes = []
    for index, where in reversed(list(enumerate(server.addresses))):
        processes.insert(0, client(COUNTER, where, "--num-envs", 2, "--first-slot", 2 * index))
        filled(server, 2 * len(processes))
    server.reset(5)
    assert server.call("get", "last_seed") == list(range(5, 5 + server.num_envs))
    assert server.call("get", "pid")[::2] == [process.pid for process in processes]
    server.close()
    assert [process.wait() for process in processes] == [0] * len(LINKS)


def test_a_client_may_start_first_and_says_what_it_waits_for(link, closing, client):
    process = client(COUNTER, where := reserved_address(closing, link))
    assert f"Waiting for a stepwire server at {where}" in process.stdout.readline()
    assert closing(BridgeServer(1, listen=where)).call("get", "pid") == [process.pid]


def test_the_waiting_trainer_shows_the_slots_and_a_command_but_not_the_token(closing, caplog):
    server = closing(BridgeServer(3, port=0, timeout=0.1, token="hunter2"))
    with pytest.raises(BridgeTimeout, match="No client took slots 0-2") as caught:
        server.wait()
    shown = caplog.text
    assert "0 of 3 slots" in shown
    assert f"stepwire client ENV --num-envs 3 --connect {server.addresses[0]}" in shown
    assert "hunter2" not in shown + str(caught.value)


def test_a_client_that_leaves_before_the_run_frees_its_slots(link, closing, client):
    server = closing(BridgeServer(2, listen=address(link)))
    first = client(COUNTER, server.addresses[0])
    filled(server, 1)
    first.kill()
    filled(server, 0)
    second = client(COUNTER, server.addresses[0], "--num-envs", 2)
    assert server.call("get", "pid") == [second.pid] * 2


def test_a_surplus_client_and_a_misfit_are_told_to_stop_and_the_run_goes_on(link, closing, client):
    # Off Linux, only a token lets a client that was started by hand speak to a launcher's run.
    server = closing(BridgeServer(1, listen=address(link), launcher=Threads(Counter), token="ours"))
    server.reset()
    where, envs = server.addresses[0], (COUNTER, "CartPole-v1")
    surplus, misfit = (client(env, where, STEPWIRE_TOKEN="ours") for env in envs)
    assert surplus.wait() == 0
    assert "none of its 1 slots is free" in surplus.stdout.read()
    assert misfit.wait() == 1
    assert "refused this client: a client's observation space" in misfit.stdout.read()
    assert server.step(zeros(server)).observations.tolist() == [[1]]


def test_clients_whose_dict_keys_are_in_another_order_disagree(closing):
    parts = [("a", spaces.Discrete(2)), ("b", spaces.Discrete(2))]
    makers = [partial(Sampler, spaces.Dict(order)) for order in (parts, parts[::-1])]
    with pytest.raises(BridgeError, match="disagree"):
        closing(BridgeServer(launcher=Threads(makers, 2))).wait()


def test_step_is_a_send_and_a_receive_in_that_order(closing):
    server = closing(BridgeServer(2, launcher=Threads(Counter)))
    with pytest.raises(BridgeError, match="Reset all slots first"):
        server.send(zeros(server))
    server.reset()
    with pytest.raises(BridgeError, match="no step to receive"):
        server.recv()
    server.send(zeros(server))
    for early in (
        partial(server.send, zeros(server)),
        server.reset,
        partial(server.call, "get", "t"),
    ):
        with pytest.raises(BridgeError, match="Receive it first"):
            early()
    assert server.recv().observations.tolist() == [[1], [1]]
    server.close()
    with pytest.raises(BridgeError, match="closed"):
        server.step(zeros(server))


@pytest.mark.parametrize(
    "actions",
    [np.zeros(2), np.zeros((1, 1)), np.zeros((2, 2)), None, [["a"], ["b"]], [[0], [0, 1]]],
)
def test_a_wrong_action_is_refused_before_any_env_moves(closing, actions):
    server = closing(BridgeServer(2, launcher=Threads(Counter, 2)))
    server.reset()
    with pytest.raises(ValueError, match=r"^action has"):
        server.step(actions)
    assert server.step(zeros(server)).observations.tolist() == [[1], [1]]


def test_an_env_s_error_comes_with_its_traceback_and_loses_no_episode(link, closing, tmp_path):
    options = {"listen": address(link), "episode_log": tmp_path / "log"}
    server = closing(BridgeServer(5, launcher=Threads(partial(Troubled, 2), 2), **options))
    server.reset()
    server.step(zeros(server))
    server.call("set", "trouble", ["raise"], slots=[1])
    with pytest.raises(RemoteError, match=r"\(slot 1\) .* step 2: ZeroDivisionError") as caught:
        server.step(zeros(server))
    assert "in _act_up" in str(caught.value)
    assert (caught.value.slots, caught.value.step) == ((1,), 2)
    assert log_rows(tmp_path / "log") == [(2, slot, 1, 2.0, 2) for slot in (0, 3, 4)]
    with pytest.raises(BridgeError, match="Reset all slots first"):
        server.step(zeros(server))
    server.reset()
    assert server.step(zeros(server)).observations.tolist() == [[1]] * 5


@pytest.mark.parametrize("chunked", [False, True])
def test_an_episode_is_logged_even_if_the_reset_after_it_fails(closing, tmp_path, chunked):
    class Brittle(Counter):
        def reset(self, **arguments):
            assert not self.resets, "it cannot start again"
            return super().reset(**arguments)

    launcher = Threads(partial(Brittle, 1))
    server = closing(BridgeServer(2, launcher=launcher, episode_log=tmp_path / "log"))
    server.reset()
    with pytest.raises(RemoteError, match="cannot start again"):
        if chunked:
            server.step_chunk(np.zeros((2, 2, 1)), max_episode_steps=2)
        else:
            server.step(zeros(server))
    assert log_rows(tmp_path / "log") == [(1, 0, 1, 1.0, 1)]


def test_a_client_that_dies_in_a_step_is_named_and_no_episode_is_lost(
    link, closing, client, tmp_path
):
    server = closing(BridgeServer(3, listen=address(link), episode_log=tmp_path / "log"))
    survivor = client(TROUBLED, server.addresses[0], "--first-slot", 0)
    doomed = client(TROUBLED, server.addresses[0], "--first-slot", 1, "--num-envs", 2)
    server.reset()
    server.step(zeros(server))
    server.step(zeros(server))
    server.call("set", "trouble", ["exit"], slots=[2])
    with pytest.raises(
        ClientLost, match=rf"{doomed.pid} \(slots 1-2\) was lost at step 3"
    ) as caught:
        server.step(zeros(server))
    assert (caught.value.slots, caught.value.step) == ((1, 2), 3)
    assert log_rows(tmp_path / "log") == [(3, 0, 1, 3.0, 3)]
    assert survivor.wait() == 0


def test_a_client_killed_between_steps_is_an_error_at_the_next(closing):
    server = closing(BridgeServer(2, launcher=Local(Counter, 2)))
    server.reset()
    kill(pids(server)[1])
    with pytest.raises(ClientLost, match=r"\(slot 1\) was lost at step 1: .*(signal|status) 9"):
        server.step(zeros(server))


def test_a_client_frozen_in_a_reset_is_named_by_the_timeout(closing, client, tmp_path):
    server = closing(BridgeServer(2, listen=address("tcp")))
    client(TROUBLED, server.addresses[0], "--first-slot", 0)
    frozen = client(TROUBLED, server.addresses[0], "--first-slot", 1)
    filled(server, 2)
    server.call("set", "trouble", [str(tmp_path / "frozen")], slots=[1])
    server.send_reset()
    until(lambda: not server.status()["clients"][0]["awaited_seconds"])
    server._run.options["timeout"] = 0.1
    with pytest.raises(BridgeTimeout, match=rf"reset .*process {frozen.pid} \(slot 1\)") as caught:
        server.recv()
    assert frozen.pid == int(caught.value.client.split()[-1])


def test_5_mib_arrive_intact_and_more_than_the_limit_names_the_setting(link, closing):
    make = partial(Sampler, spaces.Box(0, 255, (1 << 20,), np.uint8))
    options = {
        "listen": address(link),
        "max_message_bytes": (5 << 20) * (1 if link == "shm" else 2) + 4096,
    }
    server = closing(BridgeServer(5, launcher=Threads(make), **options))
    for slot, observation in enumerate(server.reset(0).observations):
        assert np.array_equal(observation, make().reset(seed=slot)[0])
    options["listen"] = address(link)
    with pytest.raises(BridgeError, match="max_message_bytes"):
        closing(BridgeServer(6, launcher=Threads(make), **options)).reset()


ARRAY = {"$": "array", "dtype": "<f4", "shape": [1], "data": bytes(4)}
WRONG_REPLIES = {
    "answered request 7": {"seq": 7},
    "has 8 bytes": {"observations": [bytes(8)]},
    "2 observation leaves": {"observations": [bytes(4)] * 2},
    "must be raw bytes": {"observations": [None]},
    "does not follow": {"observations": [4]},
    "float64": {"rewards": bytes(4)},
    "only 0 and 1": {"truncated": b"\2"},
    "are due for envs": {"terminated": b"\1"},
    "they are due": {"finals": [{"env": 0, "observation": ARRAY}]},
    "named env 5": {"finals": [{"env": 5, "observation": ARRAY}]},
    "not allowed": {"infos": [{"x": {**ARRAY, "dtype": "|O"}}]},
    "extension types": {"infos": [{"x": msgpack.ExtType(1, pickle.dumps(print))}]},
    "must be a map": {"infos": [3]},
    "does not answer": {"type": "returned", "values": []},
    "malformed": {"type": "join"},
    "header's length": pickle.dumps({"type": "result"}),
    "text message": "hello",
}


@pytest.fixture
def raw(closing):
    """A server in step 1, its one client, and the request that is open."""
    server = closing(BridgeServer(1, port=0))
    peer = closing(RawClient(server.addresses[0], name="odd\x1b[2J\nname"))
    with ThreadPoolExecutor() as pool:
        resetting = pool.submit(server.reset)
        peer.reply(peer.receive())
        resetting.result()
    server.send(zeros(server))
    return server, peer, peer.receive()


@pytest.mark.parametrize("complaint", WRONG_REPLIES)
def test_a_wrong_reply_loses_the_client_and_tells_it_to_resync(raw, complaint):
    server, peer, request = raw
    wrong = WRONG_REPLIES[complaint]
    peer.reply(request, **wrong) if isinstance(wrong, dict) else peer.socket.send(wrong)
    with pytest.raises(ClientLost, match=complaint) as caught:
        server.recv()
    assert str(caught.value).isprintable()
    assert peer.receive()["code"] == "resync"


def test_a_result_that_nobody_asked_for_is_never_a_step(raw):
    server, peer, request = raw
    peer.reply(request)
    assert server.recv().rewards.tolist() == [1]
    peer.reply({"seq": request["seq"] + 1})
    assert peer.receive()["code"] == "resync"
    with pytest.raises(ClientLost, match="nobody asked for"):
        server.step(zeros(server))


def test_a_flood_of_unasked_results_leaves_memory_flat(closing):
    server = closing(BridgeServer(2, port=0))
    peer = closing(RawClient(server.addresses[0]))
    message = frame({"type": "result", "seq": 1, "observations": [bytes(1 << 20)]})
    masked = b"\x82\xff" + struct.pack(">Q", len(message)) + bytes(4) + message
    before = psutil.Process().memory_info().rss
    with peer.socket.socket.dup() as sock, pytest.raises(OSError):
        for _ in range(100_000):
            sock.sendall(masked)
    assert psutil.Process().memory_info().rss - before < 32 << 20
    assert server.status()["filled"] == 0


@pytest.mark.parametrize(
    ("join", "complaint"),
    [
        ({"num_envs": 0}, "0 envs"),
        ({"first_slot": 9}, "from slot 9"),
        ({"observation_space": {**BOX, "dtype": "|O"}}, "not allowed"),
        ({"action_space": {"type": "cube"}}, "unknown space type"),
        ({"features": 3}, "malformed"),
    ],
)
def test_a_wrong_join_is_told_why(closing, join, complaint):
    server = closing(BridgeServer(1, port=0))
    assert complaint in closing(RawClient(server.addresses[0], **join)).answer["reason"]
    assert closing(RawClient(server.addresses[0])).answer["type"] == "welcome"


TRAINER = """
import sys, threading
from stepwire import BridgeServer

server = BridgeServer(2, listen=sys.argv[1])
print(server.addresses[0], flush=True)
server.reset()
if sys.argv[2] != "exit":
    server.call("set", "trouble", [sys.argv[3]], slots=[1])
    server.step([[0.0], [0.0]])
"""


@pytest.mark.parametrize("ending", ["exit", "interrupt"])
def test_exit_and_ctrl_c_stop_the_clients_and_free_the_address(
    link, ending, spawn, client, tmp_path
):
    trainer = spawn(sys.executable, "-c", TRAINER, address(link), ending, tmp_path / "frozen")
    where = trainer.stdout.readline().strip()
    idle, busy = (client(TROUBLED, where, "--first-slot", slot) for slot in (0, 1))
    if ending == "interrupt":
        until((tmp_path / "frozen").exists)
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait() == -signal.SIGINT
        (tmp_path / "frozen").unlink()
    else:
        assert trainer.wait() == 0
    assert (idle.wait(), busy.wait()) == (0, 0)
    BridgeServer(1, listen=where).close()


def test_close_from_another_thread_ends_a_step_and_its_processes(link, closing, tmp_path):
    server = closing(BridgeServer(1, listen=address(link), launcher=Local(Troubled)))
    server.call("set", "trouble", [str(tmp_path / "frozen")])
    (pid,) = pids(server)
    with ThreadPoolExecutor() as pool:
        resetting = pool.submit(server.reset)
        until((tmp_path / "frozen").exists)
        server.close()
        assert "closed" in str(resetting.exception())
    assert not psutil.pid_exists(pid)


def test_closing_never_waits_for_zeromq_peers_that_have_only_just_gone():
    hello = frame({"type": "hello", "versions": [1], "nonce": bytes(16)})
    with zmq.Context() as context:
        for _ in range(30):
            server = BridgeServer(1, listen=address("tcp"))
            peers = [context.socket(zmq.DEALER) for _ in range(8)]
            for peer in peers:
                peer.connect(server.addresses[0])
                peer.send(hello)
            for peer in peers:
                peer.recv()
            for peer in peers:
                peer.close(0)
            closer = threading.Thread(target=server.close, daemon=True)
            closer.start()
            closer.join(30)
            assert not closer.is_alive()


def test_a_fork_can_neither_step_the_run_nor_end_it(spawn):
    script = """if True:
        import os, sys
        from stepwire import BridgeServer
        from stepwire.launch import Local
        server = BridgeServer(1, launcher=Local("tests.helpers.envs:Counter"))
        server.reset()
        if not os.fork():
            try:
                server.step([[0.0]])
            except RuntimeError as error:
                sys.exit(str(error)[:38])
        os.wait()
        print(server.step([[0.0]]).observations)
    """
    output = spawn(sys.executable, "-W", "ignore", "-c", NO_WAIT_NOTICES + script).stdout.read()
    assert output == "This bridge belongs to another process\n[[1.]]\n"


def test_an_address_in_use_is_a_clear_error_and_frees_the_others(link, spawn, closing, tmp_path):
    other_run = spawn(sys.executable, "-c", TRAINER, address(link))
    taken = other_run.stdout.readline().strip()
    free = reserved_address(closing)
    with pytest.raises(BridgeError, match=f"{taken}: it is in use"):
        BridgeServer(1, listen=[free, taken], episode_log=tmp_path / "log")
    BridgeServer(1, listen=free, episode_log=tmp_path / "log").close()


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"episode_logs": "x"}, TypeError, "Did you mean 'episode_log'"),
        ({"num_envs": None}, ValueError, "num_envs is required"),
        ({"num_envs": 0}, ValueError, "num_envs must be .* not 0"),
        ({"num_envs": 1.5}, ValueError, "num_envs must be a whole number"),
        ({"listen": "localhost:8800"}, ValueError, "use ws://HOST:PORT"),
        ({"listen": []}, ValueError, "not an address"),
        ({"listen": "tcp://127.0.0.1:0", "port": 1}, ValueError, "either listen"),
        ({"on_client_lost": "retry"}, ValueError, "'raise' or 'replay' or 'truncate'"),
        ({"timeout": -1}, ValueError, "timeout must be"),
        ({"max_depth": 3}, ValueError, "max_depth must be a whole number from 4 to 128"),
        ({"keepalive": None}, ValueError, "keepalive must be a number"),
        ({"verify": "yes"}, ValueError, "verify must be False or True"),
        ({"compression": "zip"}, ValueError, "None or 'lz4'"),
        ({"episode_log": True}, TypeError, "episode_log must be a path, not a bool"),
        ({"record_order": False}, TypeError, "record_order must be a path, not a bool"),
        ({"action_space": 3}, TypeError, "action_space must be a Gymnasium space"),
        ({"launcher": "Pendulum-v1"}, TypeError, r"Local\(env\)"),
        ({"episode_log": os.devnull + "/log"}, BridgeError, "Cannot write the episode log"),
        ({"host": "0.0.0.0"}, BridgeError, "STEPWIRE_TOKEN.*insecure=True"),
    ],
)
def test_a_wrong_option_says_what_to_do(options, error, complaint):
    with pytest.raises(error, match=complaint):
        BridgeServer(**{"num_envs": 1, **options})


def test_editors_see_every_option_with_its_type():
    hints = get_type_hints(AdapterOptions)
    assert hints.keys() == DEFAULTS.keys()
    assert (hints["timeout"], hints["num_envs"], hints["verify"]) == (float | None, int, bool)


def test_the_default_address_is_loopback(closing):
    assert closing(BridgeServer(1, port=0)).addresses[0].startswith("ws://127.0.0.1:")


def test_mistakes_in_using_a_server_are_named_and_harmless(closing):
    server = closing(BridgeServer(2, launcher=Threads(Counter)))
    server.reset()
    with pytest.raises(IndexError, match="the slots are 0 to 1"):
        server.call("get", "t", slots=[2])
    with pytest.raises(ValueError, match="True or False"):
        server.step_chunk(np.zeros((2, 1, 1)), autoreset="disabled")
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(server)
    assert server.step(zeros(server)).observations.tolist() == [[1], [1]]


def test_an_env_with_the_old_reset_is_told_so(closing):
    class Old(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0]

    with pytest.raises(RemoteError, match=r"must return \(observation, info\)"):
        closing(BridgeServer(1, launcher=Threads(Old))).reset()


@pytest.mark.parametrize("result", [(0, 0.0, False, {}), (0, np.ones(2), False, False, {})])
def test_an_env_whose_step_returns_the_wrong_things_is_told_so(closing, result):
    class Old(Counter):
        def step(self, action):
            return result

    server = closing(BridgeServer(1, launcher=Threads(Old)))
    server.reset()
    with pytest.raises(RemoteError, match=r"step must return \(observation, reward, terminated"):
        server.step(zeros(server))


def test_an_observation_that_is_only_like_an_array_can_be_a_final_one(closing):
    class Stacking(Counter):
        def step(self, action):
            observation, *rest = super().step(action)
            return deque(observation), *rest

    server = closing(BridgeServer(1, launcher=Threads(partial(Stacking, 1))))
    server.reset()
    assert_same(server.step(zeros(server)).finals[0][0], np.ones(1, np.float32))


def test_what_cannot_travel_is_blamed_on_its_own_slot_or_argument(closing):
    server = closing(BridgeServer(launcher=Threads([partial(Counter, object()), Counter])))
    with pytest.raises(RemoteError, match=r"\(slot 0\) failed on 'length'"):
        server.call("get", "length")
    with pytest.raises(TypeError, match="'how' cannot be sent: a function cannot travel"):
        server.call("call", "step", kwargs={"how": zeros})


def test_an_episode_that_awaits_its_reset_is_not_taken_for_one_at_the_step_limit(closing):
    server = closing(BridgeServer(launcher=Threads([partial(Counter, n) for n in (2, 4)])))
    chunk = partial(server.step_chunk, np.zeros((2, 2, 1)), max_episode_steps=100)
    server.reset()
    chunk(autoreset=False)
    server.call("set", "length", [99], slots=[0])
    assert list(chunk().episodes) == [1]


def test_a_bridge_can_do_without_the_log_that_the_environment_names(closing, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPWIRE_EPISODE_LOG", str(tmp_path / "log"))
    closing(BridgeServer(1, port=0))
    with pytest.raises(BridgeError, match="episode_log=False"):
        BridgeServer(1, port=0)
    closing(BridgeServer(1, port=0, episode_log=False))


def lost_after_an_error(closing, **options):
    server = closing(BridgeServer(1, launcher=Local(Troubled), on_client_lost="replay", **options))
    server.reset(0)
    server.call("set", "trouble", ["raise"])
    with pytest.raises(RemoteError):
        server.step(zeros(server))
    kill(pids(server)[0])
    return server


def test_by_default_the_step_in_which_an_env_raised_is_repeated_too(closing):
    server, env = lost_after_an_error(closing), Troubled()
    env.reset(seed=0)
    env.trouble = "raise"
    with pytest.raises(ZeroDivisionError):
        env.step(0)
    assert_same(server.reset().observations[0], env.reset()[0])
    assert_same(server.step(zeros(server)).observations[0], env.step(0)[0])


def test_an_episode_in_which_an_env_raised_is_not_replayed(closing):
    server = lost_after_an_error(closing, replay_from="episode")
    with pytest.raises(ClientLost, match="an env raised cannot be replayed"):
        server.reset()
