"""Without a token, no other user of the machine gets into a run, or gets a client to serve them."""

import contextlib
import ctypes
import os
import socket
import struct
import threading
from types import SimpleNamespace

import pytest
import zmq
from gymnasium.spaces import Discrete
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

import stepwire
from stepwire import BridgeError, BridgeServer, run_client
from stepwire._cli import main
from stepwire._links import owners, tcp
from stepwire.launch import Local
from tests.helpers.envs import Counter
from tests.helpers.faults import Client
from tests.helpers.raw import BOX, frame
from tests.helpers.support import address, until
from tests.helpers.users import ALICE, MALLORY, ROOT_USER, User, needs_root, train
from tests.server.test_security import keys, protection  # noqa: F401

TOKEN = "open-sesame-0123456789"
SERVED = [[0]]
# Where the trainer listens, and the host that the client dials if that is another.
LOOPBACKS = [
    ("ws://127.0.0.1:0", None),
    ("tcp://127.0.0.1:0", None),
    ("ws://[::1]:0", None),
    ("tcp://[::1]:0", None),
    ("ws://127.0.0.1:0", "[::ffff:127.0.0.1]"),
    ("tcp://127.0.0.1:0", "[::ffff:127.0.0.1]"),
    ("ws://127.0.0.1:0", "0.0.0.0"),
    ("tcp://127.0.0.1:0", "0.0.0.0"),
    ("ws://127.0.0.9:0", None),
]
both_links = pytest.mark.parametrize("scheme", ["ws", "tcp"])


def join(tell, url, **options):
    return run_client(Counter, connect=url, connect_timeout=10, **options)


def watch(tell, *words):
    return main(["status", "--json", *words])


def dialled(url, host):
    return url.replace("127.0.0.1", host) if host else url


@pytest.fixture
def user(closing):
    return lambda *arguments, **options: closing(User(*arguments, **options))


@pytest.fixture(params=["netlink", "proc"])
def lookup(request, monkeypatch):
    """Each of the two ways, alone."""
    other = "_search_proc" if request.param == "netlink" else "_ask_kernel"
    monkeypatch.setattr(owners, other, lambda *ends: None)


@needs_root
@pytest.mark.parametrize(("listen", "host"), LOOPBACKS)
def test_only_the_trainer_s_own_user_gets_in_either_way(user, lookup, listen, host):
    if ":" in listen[6:-2] + (host or "") and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    trainer = user(ALICE, train, listen)
    url = dialled(trainer.hear(), host)
    refusal = user(MALLORY, join, url, insecure=True).hear()
    assert f"it belongs to another user (uid {MALLORY})" in refusal and "insecure=True" in refusal
    distrust = user(MALLORY, join, url).hear()
    assert f"{url} belongs to another user (uid {ALICE})" in distrust and "--insecure" in distrust
    assert user(ALICE, join, url).hear() is None
    assert trainer.hear() == SERVED


@needs_root
@pytest.mark.parametrize("scheme", ["wss", "tcp"])
def test_encryption_lets_no_other_user_in(user, closing, keys, scheme):  # noqa: F811
    ours, theirs = protection(scheme, keys[0])
    server = closing(BridgeServer(1, **ours))
    with contextlib.ExitStack() as files:
        ((option, path),) = theirs.items()
        readable = {option: f"/proc/self/fd/{files.enter_context(open(path)).fileno()}"}
        os.chmod(path, 0o644)
        assert "another user" in user(MALLORY, join, server.addresses[0], **readable).hear()
    Client(Counter, server.addresses[0], **theirs)
    assert server.reset().observations.tolist() == SERVED


@needs_root
@both_links
@pytest.mark.parametrize(
    ("trainer_uid", "trainer_options", "client_uid", "client_options"),
    [
        (ALICE, {}, ROOT_USER, {"insecure": True}),
        (ROOT_USER, {"insecure": True}, ALICE, {}),
        (ALICE, {"insecure": True}, MALLORY, {"insecure": True}),
        (ALICE, {"token": TOKEN}, MALLORY, {"token": TOKEN}),
    ],
    ids=["a trainer trusts root", "a client trusts root", "insecure", "a token"],
)
def test_the_ways_for_two_users_to_share_a_run(
    user, scheme, trainer_uid, trainer_options, client_uid, client_options
):
    trainer = user(trainer_uid, train, address(scheme), **trainer_options)
    assert user(client_uid, join, trainer.hear(), **client_options).hear() is None
    assert trainer.hear() == SERVED


@needs_root
@both_links
def test_status_is_for_the_trainer_s_user_and_root(user, scheme, monkeypatch):
    url = user(ALICE, train, address(scheme)).hear()
    assert user(ALICE, watch, url).hear() == 0
    assert user(MALLORY, watch, url, "--insecure").hear() == 1
    assert watch(None, url) == 0
    open_to_all = user(ALICE, train, address(scheme), insecure=True).hear()
    assert user(MALLORY, watch, open_to_all).hear() == 1
    assert user(MALLORY, watch, open_to_all, "--insecure").hear() == 0
    monkeypatch.setenv("STEPWIRE_INSECURE", "1")
    assert user(MALLORY, watch, open_to_all).hear() == 0


@needs_root
def test_a_simulator_s_own_loop_checks_the_trainer_too(user):
    url, space = user(ALICE, train).hear(), Discrete(2)
    with pytest.raises(BridgeError, match="another user"):
        stepwire.Client(space, space, connect=url).poll(30)
    with stepwire.Client(space, space, connect=url, insecure=True) as client:
        assert client.poll(30).resets


def test_insecure_is_not_taken_from_text():
    with pytest.raises(ValueError, match="insecure must be False or True"):
        run_client(Counter, insecure="no")


def greet_as_plugrl(tell, url):
    try:
        with connect(url, proxy=None) as peer:
            return bool(peer.recv(30))
    except InvalidStatus as error:
        return error.response.status_code, error.response.body.decode()


@needs_root
def test_a_plugrl_client_of_another_user_is_told_nothing_but_why(user):
    url = user(ALICE, train).hear()
    status, text = user(MALLORY, greet_as_plugrl, url).hear()
    assert status == 403 and "another user" in text
    assert user(ALICE, greet_as_plugrl, url).hear() is True
    assert greet_as_plugrl(None, url) is True


def welcome_without_a_challenge(tell):
    def impostor(peer):
        peer.recv()
        limits = {"max_message_bytes": 1 << 20, "max_depth": 64}
        peer.send(frame({"type": "welcome", "run": b"", "features": [], **limits}))
        peer.send(frame({"type": "reset", "seq": 1}))
        with contextlib.suppress(Exception):
            peer.recv()

    with serve(impostor, "127.0.0.1", 0, subprotocols=["stepwire.v1"]) as server:
        tell(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")
        server.serve_forever()


@needs_root
def test_skipping_the_challenge_does_not_skip_the_check(user):
    env, url = Counter(), user(MALLORY, welcome_without_a_challenge).hear()
    assert "another user" in str(Client(lambda: env, url).outcome())
    assert env.resets == 0


def join_and_leave(tell, url):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.connect(url)
        peer.send(frame({"type": "hello", "versions": [1], "nonce": bytes(16)}))
        spaces = {"observation_space": BOX, "action_space": BOX}
        peer.send(frame({"type": "join", "id": b"", "num_envs": 1, "features": [], **spaces}))


@needs_root
def test_a_zeromq_peer_does_not_pass_for_whoever_gets_its_descriptor_next(user, closing, caplog):
    caplog.set_level("INFO")
    server = closing(BridgeServer(1, listen=address("tcp")))
    port = int(server.addresses[0].rpartition(":")[2])
    with server._run.loop.lock:  # its messages lie unread meanwhile
        stranger = user(MALLORY, join_and_leave, server.addresses[0])
        ours = [socket.socket() for _ in range(3)]
        before = set(os.listdir("/proc/self/fd"))
        assert stranger.hear() is None
        until(lambda: set(os.listdir("/proc/self/fd")) <= before)
        for sock in map(closing, ours):
            sock.connect(("127.0.0.1", port))
            sock.recv(1)
    until(lambda: "hung up before" in caplog.text or "joined" in caplog.text)
    assert "joined" not in caplog.text


def link_of(sock):
    return SimpleNamespace(tcp_ends=lambda: tcp.ends(sock))


@pytest.fixture
def listener(closing):
    return closing(socket.create_server(("127.0.0.1", 0)))


@needs_root
def test_a_socket_that_no_process_holds_does_not_count_as_root_s(lookup, listener, closing):
    ours = closing(socket.create_connection(listener.getsockname()))
    with pytest.raises(OSError):
        owners.stranger(link_of(ours))
    theirs = listener.accept()[0]
    assert owners.stranger(link_of(ours)) == ""
    theirs.close()
    with pytest.raises(OSError):
        owners.stranger(link_of(ours))


@needs_root
def test_a_listener_is_not_taken_for_a_connection_that_is_gone(lookup, listener, closing):
    ours = closing(socket.create_connection(listener.getsockname()))
    ends, theirs = tcp.ends(ours), listener.accept()[0]
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    theirs.close()
    assert "cannot be looked up" in owners.stranger(SimpleNamespace(tcp_ends=lambda: ends))


def join_from_a_user_namespace(tell, url):
    if ctypes.CDLL(None).unshare(0x10000000):  # CLONE_NEWUSER, in which every user has one id
        return "no namespace"
    return join(tell, url)


@needs_root
def test_users_whom_a_namespace_cannot_tell_apart_are_not_the_same(user):
    url = user(MALLORY, train, insecure=True).hear()
    outcome = user(ALICE, join_from_a_user_namespace, url).hear()
    if outcome == "no namespace":
        pytest.skip("users may not make namespaces here")
    assert "outside this user namespace" in outcome


@pytest.fixture
def blind(monkeypatch):
    """Linux in a sandbox that hides its sockets."""
    for name in ("_ask_kernel", "_search_proc"):
        monkeypatch.setattr(owners, name, lambda *ends: None)


@pytest.mark.skipif(not owners.can_tell(), reason="it is for Linux")
@both_links
def test_a_peer_that_cannot_be_looked_up_is_refused_but_local_still_works(blind, closing, scheme):
    url = closing(BridgeServer(1, listen=address(scheme))).addresses[0]
    assert f"{url} belongs to a user who cannot be" in str(Client(Counter, url).outcome())
    assert "it belongs to a user who cannot" in str(Client(Counter, url, insecure=True).outcome())
    server = closing(BridgeServer(1, launcher=Local(Counter), listen=address(scheme)))
    assert server.reset().observations.tolist() == SERVED


class Late(Local):
    """Its client comes only after the test has made the file `go`."""

    def __init__(self, folder, **options):
        go = folder / "go"
        super().__init__(lambda: until(go.exists) and Counter(), **options)
        self.go = go.touch


@pytest.fixture
def not_linux(monkeypatch):
    monkeypatch.setattr(owners, "can_tell", lambda: False)


@pytest.mark.parametrize(
    ("scheme", "pickle", "insecure"), [("tcp", True, False), ("ws", False, True)]
)
def test_where_users_cannot_be_told_apart_only_local_s_clients_get_its_slots(
    not_linux, closing, tmp_path, scheme, pickle, insecure
):
    launcher = Late(tmp_path, pickle=pickle)
    server = closing(BridgeServer(1, launcher=launcher, listen=address(scheme), insecure=insecure))
    url = server.addresses[0]
    assert "the launcher did not start it" in str(Client(Counter, url).outcome())
    assert "the trainer has none" in str(Client(Counter, url, token="a guess").outcome())
    assert scheme == "tcp" or greet_as_plugrl(None, url)[0] == 403
    assert watch(None, url) == 0
    launcher.go()
    assert server.call("get", "pid") != [os.getpid()]


def test_where_users_cannot_be_told_apart_loopback_is_open_without_a_launcher(not_linux, closing):
    server = closing(BridgeServer(1, listen=address("tcp")))
    Client(Counter, server.addresses[0])
    assert server.reset().observations.tolist() == SERVED


@needs_root
def test_on_linux_a_client_of_the_same_user_may_still_join_beside_local(
    user, closing, tmp_path, caplog
):
    launcher = Late(tmp_path)
    server = closing(BridgeServer(1, launcher=launcher, listen=address("tcp"), insecure=True))
    assert "the launcher did not start it" in user(MALLORY, join, server.addresses[0]).hear()
    Client(Counter, server.addresses[0])
    assert server.call("get", "pid") == [os.getpid()]
    launcher.go()
    until(lambda: caplog.text.count("Turned away") == 2)


def test_local_s_client_obeys_no_server_but_its_own_even_without_pickles(closing, tmp_path):
    heard, answered = [], threading.Event()

    def impostor(peer):
        peer.recv()
        peer.send(frame({"type": "challenge", "version": 1, "nonce": bytes(16)}))
        peer.recv()
        limits = {"max_message_bytes": 1 << 20, "max_depth": 64}
        peer.send(frame({"type": "welcome", "run": b"", "features": [], **limits}))
        with contextlib.suppress(Exception):
            peer.send(frame({"type": "reset", "seq": 1}))
            heard.append(peer.recv())
        answered.set()

    launcher = Late(tmp_path, pickle=False)
    server = closing(BridgeServer(1, launcher=launcher, listen=address("ws")))
    with server._run.loop.lock:
        server._run.loop._listeners.pop().close()
    port = int(server.addresses[0].rpartition(":")[2])
    with serve(impostor, "127.0.0.1", port, subprotocols=["stepwire.v1"]) as fake:
        threading.Thread(target=fake.serve_forever, daemon=True).start()
        launcher.go()
        assert answered.wait(30)
    assert not heard
    with pytest.raises(BridgeError, match="may not be yours"):
        server.wait()
