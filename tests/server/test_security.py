"""Only the trainer's own clients get in, and strangers do not disturb a run."""

import contextlib
import os
import random
import socket
import struct
import subprocess
import sys
import threading

import msgpack
import pytest
import zmq
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from stepwire import BridgeError, BridgeServer
from stepwire._wire import auth
from stepwire.launch import Local
from tests.helpers.envs import Counter, Troubled
from tests.helpers.faults import LARGE, Client, Crash, Mirror, Walk, each_client
from tests.helpers.manual import blocks
from tests.helpers.proxy import Proxy, dial
from tests.helpers.raw import RawClient, frame
from tests.helpers.support import address, until

TOKEN = "open-sesame-0123456789"


@pytest.mark.parametrize(
    ("ours", "theirs", "complaint"),
    [
        (TOKEN, None, "token is missing or wrong"),
        (TOKEN, "another", "token is missing or wrong"),
        (None, TOKEN, "the trainer has none"),
    ],
)
def test_a_client_without_the_trainer_s_token_takes_no_slot(
    link, closing, caplog, ours, theirs, complaint
):
    caplog.set_level("DEBUG")
    server = closing(BridgeServer(1, listen=address(link), token=ours))
    error = Client(Counter, server.addresses[0], token=theirs).outcome()
    assert complaint in str(error)
    assert "has joined" not in caplog.text
    Client(Counter, server.addresses[0], token=ours)
    server.reset()
    assert TOKEN not in f"{error} {caplog.text} {server.status()}"


@pytest.mark.skipif(sys.platform != "linux", reason="shm:// shows the messages as they are")
def test_the_token_never_crosses_the_link_and_a_recorded_join_is_useless(closing):
    server = closing(BridgeServer(2, listen=address("shm"), token=TOKEN))
    proxy, heard = closing(Proxy(server.addresses[0])), []
    proxy.change = lambda data: heard.append(data) or data
    Client(Counter, proxy.address, token=TOKEN, reconnect_timeout=0)
    until(lambda: server.status()["filled"])
    proxy.close()
    until(lambda: not server.status()["filled"])
    assert TOKEN.encode() not in b"".join(heard)
    again = closing(dial(server.addresses[0]))
    for data in list(heard):
        again.sendall(data)
    until(lambda: "token is missing or wrong" in server._run.loop._pending.refusals.last)
    assert not server.status()["filled"]


@pytest.mark.parametrize("proof", ["none", "echo", "no challenge"])
def test_a_client_serves_no_server_that_lacks_the_token(proof):
    def impostor(peer):
        peer.recv()
        echo = b""
        if proof != "no challenge":
            peer.send(frame({"type": "challenge", "version": 1, "nonce": os.urandom(16)}))
            echo = peer.recv().partition(b"\xa5proof\xc4\x20")[2][:32]
        limits = {"max_message_bytes": 1 << 20, "max_depth": 64}
        given = echo if proof == "echo" else b""
        peer.send(frame({"type": "welcome", "run": b"", "features": [], **limits, "proof": given}))
        with contextlib.suppress(Exception):
            peer.send(frame({"type": "reset", "seq": 1}))
            peer.recv()

    env = Counter()
    with serve(impostor, "127.0.0.1", 0, subprotocols=["stepwire.v1"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        assert "may not be yours" in str(Client(lambda: env, url, token=TOKEN).outcome())
    assert env.resets == 0


def test_a_client_that_resumes_in_a_slow_step_tells_an_impostor_nothing(tmp_path):
    connections, heard, done = [], [], threading.Event()
    env, frozen = Troubled(), tmp_path / "frozen"
    env.trouble = frozen

    def trainer_then_impostor(peer):
        connections.append(peer)
        nonces = msgpack.unpackb(peer.recv()[4:])["nonce"] + bytes(16)
        peer.send(frame({"type": "challenge", "version": 1, "nonce": bytes(16)}))
        peer.recv()
        proof = auth.prove(TOKEN if len(connections) == 1 else "a guess", b"server", nonces)
        limits = {"max_message_bytes": 1 << 20, "max_depth": 64, "features": ["resume"]}
        peer.send(frame({"type": "welcome", "run": b"run", **limits, "proof": proof}))
        with contextlib.suppress(ConnectionClosed):
            peer.send(frame({"type": "reset", "seq": len(connections)}))
            if len(connections) == 1:
                until(frozen.exists)
                return
            peer.ping(ack_on_close=True).wait(30)  # the client has read all of that, or has hung up
        frozen.unlink()
        with contextlib.suppress(ConnectionClosed):
            heard.extend(peer)
        done.set()

    with serve(trainer_then_impostor, "127.0.0.1", 0, subprotocols=["stepwire.v1"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        error = Client(lambda: env, url, token=TOKEN, keepalive=0.2).outcome()
        assert done.wait(30)
    assert "may not be yours" in str(error)
    assert (env.resets, heard) == (1, [])


@pytest.mark.parametrize("scheme", ["ws", "tcp"])
def test_listening_beyond_loopback_needs_a_token(scheme):
    with pytest.raises(BridgeError, match="Set a token"):
        BridgeServer(1, listen=f"{scheme}://0.0.0.0:0")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Ours and a stranger's, each made by the commands in docs/running/security.md."""
    commands = blocks("running/security.md", "sh")
    script = "".join(block for block in commands if "openssl" in block or "zmq.auth" in block)
    script = script.replace("trainer.example", "localhost").replace("python", sys.executable)
    folders = [tmp_path_factory.mktemp(name) for name in ("ours", "theirs")]
    for folder in folders:
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folders


def protection(scheme, folder):
    """The server's options, and a client's."""
    if scheme == "tcp":
        options = {"listen": address("tcp"), "curve_key": folder / "trainer.key_secret"}
        return options, {"curve_key": str(folder / "trainer.key")}
    options = {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
    return {"listen": "wss://localhost:0", **options}, {"tls_ca": str(folder / "cert.pem")}


@pytest.mark.parametrize("scheme", ["wss", "tcp"])
def test_an_encrypted_run_shows_nothing_and_survives_cuts_and_crashes(scheme, keys, closing):
    ours, theirs = protection(scheme, keys[0])
    server = closing(BridgeServer(4, token=TOKEN, on_client_lost="replay", **ours))
    proxy, heard = closing(Proxy(server.addresses[0], within=9000)), []
    proxy.change = lambda data: heard.append(data) or data
    mirror = Mirror(server, proxy.address, size=8 * LARGE, token=TOKEN, **theirs)
    mirror.fuses[0].append(Crash)
    proxy.cuts_left = 4
    while proxy.cuts_left:
        mirror.move()
    assert not any(word in b"".join(heard) for word in (b"observations", b"GET /"))


@pytest.mark.parametrize("scheme", ["wss", "tcp"])
def test_local_hands_its_clients_the_keys(scheme, keys, closing):
    server = closing(BridgeServer(1, launcher=Local(Counter), **protection(scheme, keys[0])[0]))
    assert server.reset().observations.tolist() == [[0]]


@pytest.mark.parametrize(
    ("scheme", "complaint"), [("wss", "did not prove who it is"), ("tcp", "the CURVE key")]
)
def test_a_client_with_another_key_or_none_does_not_join(scheme, complaint, keys, closing):
    server = closing(BridgeServer(1, **protection(scheme, keys[0])[0]))
    for options in (protection(scheme, keys[1])[1], {}):
        client = Client(Counter, server.addresses[0], connect_timeout=0, **options)
        assert complaint in str(client.outcome())
    assert server.status()["filled"] == 0


def test_a_client_may_trust_a_signed_certificate_or_its_ca(closing, tmp_path):
    ca, cert = tmp_path / "ca.pem", tmp_path / "cert.pem"
    for flags in (
        "-subj /CN=ca -out ca.pem -keyout ca.key -addext keyUsage=critical,keyCertSign",
        "-subj /CN=signed -out cert.pem -keyout key.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
    ):
        command = f"openssl req -x509 -newkey ed25519 -nodes {flags}".split()
        subprocess.run(command, cwd=tmp_path, check=True)
    server = closing(BridgeServer(2, timeout=30, **protection("wss", tmp_path)[0]))
    for trusted in (ca, cert):
        Client(Counter, server.addresses[0], tls_ca=str(trusted))
    assert server.reset().observations.tolist() == [[0], [0]]


def test_a_certificate_for_another_name_is_refused(keys, closing):
    ours, theirs = protection("wss", keys[0])
    url = closing(BridgeServer(1, **ours)).addresses[0].replace("localhost", "127.0.0.1")
    assert "mismatch" in str(Client(Counter, url, **theirs).outcome())


@pytest.mark.parametrize("scheme", ["wss", "tcp"])
def test_a_client_with_a_key_never_falls_back_to_plain_text(scheme, keys, closing):
    server = closing(BridgeServer(1, listen=address(scheme.replace("wss", "ws"))))
    url, options = server.addresses[0].replace("ws:", "wss:"), protection(scheme, keys[0])[1]
    assert "No stepwire server" in str(Client(Counter, url, connect_timeout=0, **options).outcome())


def test_a_key_file_of_the_wrong_kind_is_a_clear_error(keys):
    with pytest.raises(BridgeError, match="secret file"):
        BridgeServer(1, listen=address("tcp"), curve_key=keys[0] / "trainer.key")
    with pytest.raises(BridgeError, match="Cannot load tls_cert"):
        BridgeServer(1, listen=address("wss"), tls_cert=keys[0] / "cert.pem")


@pytest.mark.parametrize("subprotocols", [None, ["stepwire.v1"]])
def test_a_web_page_gets_in_only_if_its_origin_is_allowed(closing, caplog, subprotocols):
    server = closing(BridgeServer(1, port=0, allowed_origins="https://ours.example"))
    options = {"subprotocols": subprotocols, "proxy": None}
    for origin in ("https://theirs.example", "https://ours.example.theirs.example", "null"):
        with (
            pytest.raises(InvalidStatus, match="403"),
            connect(server.addresses[0], origin=origin, **options),
        ):
            pass
    until(lambda: "allowed_origins" in caplog.text)
    with connect(server.addresses[0], origin="https://ours.example", **options) as page:
        assert page.ping().wait(30)


PROBES = [
    b"",
    b"G",
    b"GET / HTTP/1.1\r\nHost: a\r\n\r\n",
    b"HEAD / HTTP/1.0\r\n\r\n",
    b"POST /login HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\na=1",
    b"GET /\x1b[2J\xff HTTP/1.1\r\nOrigin: \x1b[2J\r\n\r\n",
    b"GET / HTTP/1.1\r\nCookie: " + b"a" * 50_000,
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    b"SSH-2.0-OpenSSH_9.6\r\n",
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
    b"\xff" + bytes(8) + b"\x7f\x03\x01NULL",
    b"\xff" * 64,
    b"\x01\x00" + b"\x05\x00hello",
    *(random.Random(seed).randbytes(200) for seed in range(8)),
]


@pytest.mark.parametrize("scheme", ["shm", "tcp", "ws", "wss"][sys.platform != "linux" :])
def test_scanners_probes_and_half_open_connections_disturb_nothing(scheme, keys, closing, caplog):
    ours, theirs = {"listen": address(scheme)}, {}
    if scheme == "wss":
        ours, theirs = protection(scheme, keys[0])
    mirror = Mirror(server := closing(BridgeServer(4, **ours)), **theirs)
    for probe in PROBES:
        for ending in ("stay", "close", "reset"):
            stranger = closing(dial(server.addresses[0]))
            with contextlib.suppress(ConnectionError):
                stranger.sendall(probe)
            if ending == "reset":
                stranger.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if ending != "stay":
                stranger.close()
        mirror.move()
    assert each_client(server, "reconnects") == [0, 0]
    assert caplog.text.count("Turned away") <= 20
    assert not any("\x1b" in message for message in caplog.messages)


def test_a_zeromq_peer_that_skips_the_handshake_is_not_heard(closing):
    mirror = Mirror(server := closing(BridgeServer(4, listen=address("tcp"))))
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger, stranger.rcvtimeo = 0, 30_000
        stranger.connect(server.addresses[0])
        for parts in ([frame({"type": "result", "seq": 2})], [b"", b""], [b"a"] * 9000):
            stranger.send_multipart(parts)
            assert b"stop" in next(filter(None, iter(stranger.recv, None)))
            mirror.step()


@pytest.mark.parametrize("link", ["shm", "ws"][sys.platform != "linux" :])
def test_idle_connections_cannot_keep_a_client_out(link, closing):
    server = closing(BridgeServer(1, listen=address(link), max_pending=4))
    idle = [closing(dial(server.addresses[0])) for _ in range(12)]
    Client(Walk, server.addresses[0])
    server.reset()
    for sock in idle[:8]:
        while sock.recv(1000):
            pass
    assert len(server._run.loop._pending.handshakes) <= 4


def test_a_client_that_is_crowded_out_as_it_resumes_keeps_its_slots(closing):
    server = closing(BridgeServer(1, listen=address("ws"), max_pending=1, timeout=30))
    proxy = closing(Proxy(server.addresses[0]))
    Client(Counter, proxy.address)
    server.reset()

    def crowd(data):
        if data.startswith(b"\x82"):  # its hello, after the upgrade
            proxy.change = lambda data: data
            closing(dial(server.addresses[0]))
            until(lambda: "max_pending" in server._run.loop._pending.refusals.last)
        return data

    proxy.change = crowd
    proxy.hang_up()
    assert server.step([[0]]).observations.tolist() == [[1]]
    assert "max_pending" in server._run.loop._pending.refusals.last


def test_peers_that_are_turned_away_and_never_hang_up_do_not_pile_up(closing):
    server = closing(BridgeServer(1, port=0))
    for stranger in [closing(dial(server.addresses[0])) for _ in range(200)]:
        stranger.sendall(PROBES[2])
    assert stranger.recv(12) == b"HTTP/1.1 426"
    assert len(server._run.loop._poller.lingering) <= 128
    assert closing(RawClient(server.addresses[0])).answer["type"] == "welcome"
