"""`stepwire.Client` gives the run that the same envs give in-process."""

import gc
import re
import shlex
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwire
from stepwire import BridgeError, BridgeServer, ClientLost, RemoteError, Unsupported
from stepwire._cli import main
from tests.helpers import faults, own_loop
from tests.helpers.envs import Counter, Informer, Troubled
from tests.helpers.faults import LARGE, MODES, Crash, each_client
from tests.helpers.proxy import Proxy
from tests.helpers.support import LINKS, ROOT, address, assert_same, until


class Looping(faults.Client):
    def start(self):
        (factories,), options = self._serve.args, self._serve.keywords
        self._serve = partial(own_loop.serve, factories, **options)
        super().start()


class Mirror(faults.Mirror):
    def start_clients(self, makers, connect, options):
        where = connect or self.server.addresses[0]
        return [Looping(two, where, first_slot=2 * at, **options) for at, two in enumerate(makers)]


@pytest.fixture
def serving(closing):
    return lambda count, link=LINKS[0], **options: closing(
        BridgeServer(count, listen=address(link), timeout=30, **options)
    )


@pytest.fixture
def by_hand(serving, closing):
    """A server, a client that the test itself polls, and a way to run the trainer meanwhile."""
    with ThreadPoolExecutor(1) as trainer:

        def start(count=1, server=None, connect=None, **options):
            server = server or serving(count)
            spaces = Counter.observation_space, Counter.action_space
            client = stepwire.Client(*spaces, count, connect or server.addresses[0], **options)
            return server, closing(client), trainer.submit

        yield start


@pytest.mark.parametrize("mode", MODES)
def test_masks_modes_and_calls_match_in_process_across_dropped_links(link, mode, serving, closing):
    server = serving(4, link, verify=True)
    proxy = closing(Proxy(server.addresses[0], seed=MODES.index(mode)))
    mirror = Mirror(server, proxy.address, mode, LARGE if mode == "same_step" else 3)
    mirror.move_through_cuts(proxy, 5)
    for _ in range(30):
        mirror.move()
    assert sum(each_client(server, "reconnects")) > 0 and mirror.episodes
    server.close()
    assert [client.outcome() for client in mirror.clients] == [None, None]


@pytest.mark.parametrize("mode", MODES)
def test_a_replacement_replays_from_the_saved_state(mode, serving):
    mirror = Mirror(serving(4, on_client_lost="replay"), mode=mode)
    for turn in range(4):
        for _ in range(15):
            mirror.move()
        mirror.fuses[turn % 2].append(Crash())
        until(lambda: mirror.move() or not any(mirror.fuses))
    mirror.move()


def test_chunks_infos_and_contained_errors_are_what_run_client_gives(serving):
    class Failing(Informer):
        def step(self, action):
            if self.np_random.random() < 0.1:
                raise ZeroDivisionError("the simulator fell over")
            return super().step(action)

    def run(kind):
        server = serving(3, verify=True, on_env_error="truncate")
        space = spaces.Dict(eye=spaces.Box(0, 255, (4, 4), np.uint8), door=spaces.Discrete(3))
        kind([partial(Failing, n, observation_space=space) for n in range(3)], server.addresses[0])
        draw, seen = np.random.default_rng(0), []
        server.reset(7)
        for turn in range(40):
            actions = draw.uniform(-1, 1, (3, 4, 3)).astype(np.float32)
            if turn % 2:
                batch = server.step(actions[:, 0])
            else:
                batch = server.step_chunk(actions, seeds=[turn, None, 1])
            fields = "observations", "rewards", "terminated", "truncated", "infos", "finals"
            seen.append(repr([getattr(batch, name) for name in fields]))
        return seen, repr(server.call("get", "history"))

    ours = run(Looping)
    assert ours == run(faults.Client)
    assert any("fell over" in each for each in ours[0])


def test_it_passes_every_rule_of_the_check(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    line = f"{shlex.quote(sys.executable)} -m tests.helpers.own_loop CartPole-v1 2"
    status = main(["check", "--client", line, "--listen", address(LINKS[0])])
    report = capsys.readouterr().out
    assert status == 0 and "not checked " not in report, report
    # Its simulator's state is out of its sight, and out of its hands.
    assert re.findall(r"^not supported +(\w+)", report, re.M) == ["fingerprint", "rebuild"]


def test_an_episodes_end_is_a_second_request_and_arrays_may_be_reused(by_hand):
    server, client, meanwhile = by_hand(2)
    assert client.poll() is None
    done, shown = meanwhile(server.reset, 5, {"hard": True}), np.zeros((2, 1), np.float32)
    given = [{"seed": seed, "options": {"hard": True}} for seed in (5, 6)]
    assert client.poll(None) == stepwire.Request(resets=dict(enumerate(given)))
    client.reply({env: (shown[env], {}) for env in range(2)})
    done.result()
    server.send([[0.25], [0.5]])
    request = until(client.poll)
    assert (request.resets, request.actions) == ({}, {0: [0.25], 1: [0.5]})
    shown[:], info = [[1], [2]], {"at": shown[1]}
    client.reply({0: (shown[0], 1, False, False, {}), 1: (shown[1], 2, True, False, info)})
    shown[:] = 9
    assert client.poll() == stepwire.Request(resets={1: {"seed": None, "options": None}})
    client.reply({1: (shown[1], {})})
    batch = server.recv()
    assert batch.observations.tolist() == [[1], [9]]
    assert_same(batch.finals, {1: (np.float32([2]), {"at": np.float32([2])})})
    server.close()
    assert client.poll(None) is None and not client.running


def test_a_mistaken_reply_is_refused_and_loses_nothing(by_hand):
    server, client, meanwhile = by_hand()
    with pytest.raises(RuntimeError, match="No request is open"):
        client.reply({})
    done = meanwhile(server.reset)
    client.poll(None)
    for mistake, said in (
        (client.poll, "before reply"),
        (lambda: client.reply([([1], {})]), "takes a dict"),
        (lambda: client.reply({1: ([1], {})}), r"for the envs \[0\], but the reply is for \[1\]"),
        (lambda: client.reply({0: np.ones(2)}), r"asked to reset.*\(observation, info\)"),
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=said):
            mistake()
    client.reply({0: ([1], {})})
    assert done.result().observations.tolist() == [[1]]
    server.send([[0]])
    client.poll(None)
    with pytest.raises(ValueError, match="asked to step"):
        client.reply({0: ([1], None, False, False, {})})
    client.reply({0: ([1, 2], 0, False, False, {})})
    with pytest.raises(RemoteError, match="shape"):
        server.recv()


def test_an_envs_error_reaches_the_trainer_and_the_run_can_go_on(serving):
    server = serving(2)
    Looping([partial(Troubled, length=1)] * 2, server.addresses[0])
    server.reset()
    server.call("set", "trouble", ["raise"], slots=[1])
    with pytest.raises(RemoteError, match=r"(?s)slot 1.*_act_up.*fell over"):
        server.step([[0], [0]])
    server.reset()
    assert server.step([[0], [0]]).terminated.all()


def test_a_state_that_cannot_be_saved_and_a_missing_one_stop_the_run(serving):
    server = serving(1, on_client_lost="replay")
    Looping([Counter], server.addresses[0], save_state=lambda env: threading.Lock())
    with pytest.raises(RemoteError, match="cannot be saved"):
        server.reset()
    server = serving(1, on_client_lost="replay")
    Looping([Counter], server.addresses[0], save_state=None, restore_state=None)
    with pytest.raises(Unsupported, match="replay"):
        server.reset()


def test_a_request_may_stay_open_while_the_link_drops_and_returns(link, serving, by_hand, closing):
    server = serving(1, link)
    proxy = closing(Proxy(server.addresses[0]))
    _, client, meanwhile = by_hand(server=server, connect=proxy.address)
    done = meanwhile(server.reset)
    client.poll(None)
    proxy.hang_up()
    until(lambda: client._connection.why_down and client._connection.link)
    client.reply({0: ([4], {})})
    assert until(lambda: client.poll() or done.done()) is True
    assert done.result().observations.tolist() == [[4]]


def test_a_reply_that_finds_the_link_in_use_goes_out_without_another_poll(link, serving, by_hand):
    server, client, meanwhile = by_hand(server=serving(1, link))
    done = meanwhile(server.reset)
    client.poll(None)
    with client._session._lock:
        client.reply({0: ([4], {})})
    assert done.result().observations.tolist() == [[4]]
    server.send([[0]])
    client.poll(None)
    with client._session._lock:
        client.reply({0: ([5], 0, False, False, {})})
    assert server.recv().observations.tolist() == [[5]]


def test_polling_does_not_wait_for_a_server_that_never_answers():
    spaces = Counter.observation_space, Counter.action_space
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(30)
        where = f"ws://127.0.0.1:{mute.getsockname()[1]}"
        client = stepwire.Client(*spaces, 1, where, connect_timeout=0)
        with mute.accept()[0]:
            assert client.poll() is None and client.poll(0.02) is None and client.running
    with pytest.raises(BridgeError, match="No stepwire server answered"):
        client.poll(None)
    assert not client.running and client.poll(None) is None


def test_a_client_that_is_dropped_gives_up_its_slots(serving):
    server, before = serving(1), threading.active_count()
    client = own_loop.client_of([Counter()], server.addresses[0])
    until(lambda: server.status()["clients"])
    with ThreadPoolExecutor(1) as trainer:
        done = trainer.submit(server.reset)
        client.poll(None)
        del client
        gc.collect()
        with pytest.raises(ClientLost, match="Client was closed"):
            done.result()
    assert threading.active_count() <= before


@pytest.mark.parametrize("called", [False, True])
def test_it_takes_its_own_place_again_unless_calls_would_be_repeated(called, serving):
    server = serving(4, on_client_lost="replay")
    mirror = Mirror(server)
    mirror.step()
    if called:
        server.call("call", "nudge")
    with server._run.loop.lock:
        server._run.clients.lose(server._run.core.seats[0], "it was away for too long")
    if called:
        assert "Start the program again" in str(mirror.clients[0].outcome())
    else:
        mirror.step()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"action_space": (2,)}, "action_space must be a Gymnasium space"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"num_envs": 2, "targets": [None]}, "targets has 1 objects"),
        ({"targets": Counter()}, "targets must be a list"),
        ({"save_state": print}, "both be functions"),
        ({"connect": "localhost"}, "not an address"),
    ],
)
def test_bad_arguments_are_refused(options, said):
    usual = {"observation_space": Counter.observation_space, "action_space": Counter.action_space}
    with pytest.raises((TypeError, ValueError), match=said):
        stepwire.Client(**usual | options)


def test_a_client_that_stays_continues_a_checkpoint_in_the_next_run(closing):
    where, actions = address(LINKS[0]), np.full((2, 2), 0.5, np.float32)
    first = closing(BridgeServer(2, listen=where, checkpoints=True, timeout=30))
    (where,) = first.addresses
    client = Looping([faults.Walk] * 2, where, stay=True, connect_timeout=2)
    first.reset(4)
    for _ in range(20):
        first.step(actions)
    state = first.state_dict()
    expected = [first.step(actions).observations for _ in range(20)]
    first.close()
    with BridgeServer(2, listen=where, checkpoints=True, timeout=30) as second:
        second.load_state_dict(state)
        assert_same([second.step(actions).observations for _ in range(20)], expected)
    assert "No stepwire server answered" in str(client.outcome())


def test_a_loop_that_never_waits_serves_large_messages(link, serving):
    server, space = serving(1, link, verify=True), spaces.Box(-1, 1, (1 << 19,), np.float32)
    envs = [Counter()]
    envs[0].observation_space = envs[0].action_space = space
    envs[0].reset = lambda **_: (np.zeros(space.shape, np.float32), {})
    envs[0].step = lambda action: (-action, 0, False, False, {})
    actions = np.random.default_rng(0).random((1, *space.shape), np.float32)
    with own_loop.client_of(envs, server.addresses[0]) as client, ThreadPoolExecutor(1) as trainer:
        done = trainer.submit(lambda: server.reset() and server.step(actions))
        for _ in range(2):
            client.reply(own_loop.results_of(envs, until(client.poll)))
        until(lambda: client.poll() or done.done())
        assert_same(done.result().observations, -actions)
