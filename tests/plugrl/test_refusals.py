"""How a PlugRL client is sent away, and what its user is told."""

import asyncio
import re

import numpy as np
import pytest
from websockets.asyncio.client import connect

from stepwire import BridgeError, BridgeServer, BridgeTimeout, ClientLost
from stepwire._options import parse_options
from stepwire.server._joining import handshake
from tests.helpers import plugrl_client as plugrl
from tests.helpers.plugrl_client import Camera, Probe, start_client
from tests.helpers.support import until
from tests.plugrl.by_hand import ACTIONS, PROBE, farewell, joined, stepping

STOP, RESYNC = (1001, plugrl.STOP), (1001, plugrl.RESYNC)


async def answer_to(server, *messages):
    async with connect(server.addresses[0], proxy=None) as socket:
        await plugrl.receive(socket, "metadata")
        for message in messages:
            await socket.send(message if isinstance(message, str) else plugrl.pack(message))
        return await farewell(socket)


def first_infer(*envs):
    return plugrl.Batch(envs or [Probe(0)], 0, "").infer()


async def test_a_failed_run_closes_with_1011(closing):
    server = closing(BridgeServer(2, **PROBE))
    (leaving, *_), (staying, *_) = await joined(server, 1), await joined(server, 1)
    await asyncio.to_thread(server.reset)
    await leaving.close()
    await asyncio.to_thread(until, lambda: "lost" in str(server.status()["clients"]))
    with pytest.raises(ClientLost, match=r"set on_client_lost to 'truncate'\.") as caught:
        await asyncio.to_thread(server.step, np.zeros((2, 2)))
    assert "replay" not in str(caught.value)
    assert await farewell(staying) == (1011, "stepwire-server-error")


def test_only_a_client_that_can_be_replayed_is_advised_to(closing, client):
    server = closing(BridgeServer(1, port=0))
    process = client("CartPole-v1", server.addresses[0])
    server.reset()
    process.kill()
    with pytest.raises(ClientLost, match="'replay' or 'truncate'"):
        server.step([0])


@pytest.mark.parametrize(
    ("camera", "reason"),
    [
        (Camera(0, (24,)), r"'eye' must be \[1, h, w, c\] or \[1, h, w\], not \(1, 24\)"),
        (Camera(0, dtype="U3"), "`eye` cannot have the dtype"),
    ],
)
async def test_an_observation_that_cannot_be_read_is_stopped_at_once(
    closing, caplog, camera, reason
):
    server = closing(BridgeServer(1, port=0, image_key="eye", action_space=ACTIONS, timeout=0))
    assert await answer_to(server, first_infer(camera)) == STOP
    until(lambda: re.search(reason, caplog.text))
    with pytest.raises(BridgeTimeout, match=reason):
        server.wait()


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (first_infer(Probe(0), Probe(1)), "max_envs_per_client"),
        ({"message_type": "dance"}, "malformed"),
        ("hello", "text message"),
    ],
)
async def test_a_fault_that_resyncs_do_not_cure_is_stopped(closing, caplog, message, reason):
    server = closing(BridgeServer(1, max_envs_per_client=1, **PROBE))
    assert [await answer_to(server, message) for _ in range(4)] == [RESYNC] * 3 + [STOP]
    assert until(lambda: caplog.text.count(reason)) == 1
    start_client(server.bound_port, Probe(0))  # from the same machine
    assert (await asyncio.to_thread(server.reset)).observations.tolist() == [[0, 0, 0]]


async def test_many_clients_may_each_bring_a_feedback_from_an_earlier_run(closing):
    server, batch = closing(BridgeServer(6, **PROBE)), plugrl.Batch([Probe(0)], 0, "")
    batch.infer()
    feedback, _ = batch.step(np.zeros((1, 1, 2)))
    assert [await answer_to(server, feedback) for _ in range(10)] == [RESYNC] * 9 + [STOP]


async def test_a_client_that_breaks_lockstep_before_the_run_is_stopped(closing, caplog):
    server = closing(BridgeServer(2, **PROBE))
    assert await answer_to(server, first_infer(), first_infer()) == STOP
    until(lambda: "it broke lockstep" in caplog.text)


async def test_so_is_one_that_keeps_doing_it_while_the_trainer_learns(closing):
    server = closing(BridgeServer(1, on_client_lost="truncate", max_restarts=2, **PROBE))
    socket, *_ = await joined(server, 1)
    await asyncio.to_thread(server.reset)
    await socket.send(plugrl.pack(first_infer()))
    assert await farewell(socket) == RESYNC
    answers = [await answer_to(server, first_infer(), first_infer()) for _ in range(3)]
    assert answers == [RESYNC, RESYNC, STOP]


async def test_a_client_that_must_wait_for_a_seat_is_held_before_its_resync(closing, monkeypatch):
    monkeypatch.setattr(handshake, "_PAUSE", 3600)
    server = closing(BridgeServer(2, on_client_lost="truncate", **PROBE))
    slow, *_ = await stepping(server)
    await asyncio.to_thread(until, lambda: server.status()["clients"][0]["awaited_seconds"] > 1)
    held, *_ = await joined(server)
    await (await held.ping())  # so its infer has been read, and it has not been sent away
    monkeypatch.setattr(handshake, "_PAUSE", 0)
    assert await farewell((await joined(server))[0]) == RESYNC
    await slow.close()
    await asyncio.to_thread(server.close)
    assert await farewell(held) == STOP


@pytest.mark.parametrize("split", ["feedback", "infer"])
async def test_a_client_that_splits_its_envs_is_told_that_it_broke_lockstep(closing, split):
    server = closing(BridgeServer(2, **PROBE))
    socket, feedback, _ = await stepping(server)
    alone = plugrl.Batch([Probe(0)], 0, "")
    halves = {"infer": [feedback, alone.infer()], "feedback": [alone.step(np.ones((1, 1, 2)))[0]]}
    for message in halves[split]:
        await socket.send(plugrl.pack(message))
    said = rf"broke lockstep: .* its {split} named \[0\].* one client for each env"
    with pytest.raises(ClientLost, match=said) as caught:
        await asyncio.to_thread(server.recv)
    assert not re.search("step_ids|replay", str(caught.value))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "PlugRL clients with 3 envs in all, for the server ws://127.0.0.1:"),
        ({"action_horizon": 4}, "PlugRL clients with one env each, 3 envs in all"),
        ({"token": "hunter2"}, "API key. If it cannot, give the trainer no token"),
        ({"listen": ["tcp://127.0.0.1:0", "ws://127.0.0.1:0"]}, "for the server ws://"),
        ({"listen": "tcp://127.0.0.1:0"}, None),
        ({"verify": True}, None),
        ({"on_client_lost": "replay"}, None),
    ],
)
def test_the_notice_and_the_timeout_invite_plugrl_clients_where_they_can_serve(
    closing, caplog, options, advice
):
    server = closing(BridgeServer(3, **{"listen": "ws://127.0.0.1:0", "timeout": 0, **options}))
    with pytest.raises(BridgeTimeout) as caught:
        server.wait()
    for text in (caplog.text, str(caught.value)):
        assert "stepwire client ENV" in text and "hunter2" not in text
        assert advice in text if advice else "PlugRL" not in text


def test_the_prompt_for_a_replacement_can_be_followed(closing, caplog):
    server = closing(BridgeServer(2, on_client_lost="truncate", **PROBE))
    start_client(server.bound_port, Probe(0), Probe(1), episodes=1)
    server.reset()
    server.step(np.zeros((2, 2))), server.step(np.zeros((2, 2)))
    server.send(np.zeros((2, 2)))
    prompt = r"PlugRL client, start another with (\d) envs, for the server ws://127.0.0.1:(\d+)"
    count, port = until(lambda: re.search(prompt, caplog.text)).groups()
    start_client(port, *plugrl.make_envs("probe", int(count)))
    assert server.recv().truncated.tolist() == [False, True]


def test_the_refusal_of_an_open_address_has_advice_for_clients_without_a_key():
    with pytest.raises(BridgeError, match=r"SSH tunnel.*insecure=True.*PlugRL client that cannot"):
        parse_options(num_envs=1, host="0.0.0.0")
