"""Whom a host lets in, what it takes from them, and what it makes of bad input."""

import enum
import random
import subprocess

import pytest

from stepwire import BridgeError, BridgeServer, run_client
from stepwire._cli import main
from stepwire._links import websocket
from stepwire._wire import messages as m
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Remote
from stepwire.launch._leasing import fleet
from tests.helpers import fuzzing, host_fuzzing
from tests.helpers.faults import each_client, kill
from tests.helpers.hosts import DRIFT, Drift, Host, Twins
from tests.helpers.manual import blocks
from tests.helpers.proxy import dial
from tests.helpers.support import pids
from tests.helpers.users import ALICE, User, needs_root


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "ws://0.0.0.0:0"], "Other machines can reach ws://0.0.0.0:0"),
        (["--listen", "tcp://127.0.0.1:0"], "A host listens on ws:// or wss://"),
        (["--listen", "wss://127.0.0.1:0"], "wss:// needs --tls-cert"),
        (["--tls-cert", "cert.pem"], "A certificate would not protect ws://"),
    ],
)
def test_a_host_refuses_to_start_unprotected(flags, message, capsys, monkeypatch, caplog):
    monkeypatch.setattr("sys.path", [])
    with caplog.at_level("WARNING", "stepwire"):  # which puts the logger's level back
        assert main(["serve", DRIFT, *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": []}, "hosts must be an address"),
        ({"hosts": "rig:8800"}, "is not an address"),
        ({"hosts": "tcp://127.0.0.1:1"}, "listens on ws:// or wss://"),
        ({"hosts": ["ws://127.0.0.1:1"] * 2}, "twice"),
        ({"tls_ca": "cert.pem"}, "tls_ca is for wss://"),
        ({"clients": 0}, "clients must be"),
        ({"env_kwargs": {"f": print}}, r"env_kwargs\['f'\] would not reach a host as it is"),
        ({"env_kwargs": {"e": enum.IntEnum("E", "A").A}}, "would not reach a host as it is"),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Remote(**{"hosts": "ws://127.0.0.1:1", **arguments})


def test_arguments_that_are_too_large_are_refused_at_once():
    with pytest.raises(ValueError, match="bytes at most"):
        Remote("ws://127.0.0.1:1", env_kwargs={"big": bytes(9 << 20)})


def test_only_the_arguments_that_the_owner_allows_are_taken(host):
    with pytest.raises(BridgeError, match="hold start, and this host allows size, label, fail"):
        BridgeServer(1, launcher=Remote(host.address, env_kwargs={"start": 1, "size": 2}))


def test_a_run_over_tls_needs_the_token_and_the_certificate(tmp_path, closing):
    command = blocks("running/security.md", "sh", "TLS on `wss://`")[0]
    script = command.replace("trainer.example", "localhost")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    flags = "--tls-cert", "cert.pem", "--tls-key", "key.pem"
    host = closing(
        Host(DRIFT, *flags, listen="wss://localhost:0", cwd=tmp_path, STEPWIRE_TOKEN="ours")
    )
    trust = {"token": "ours", "tls_ca": tmp_path / "cert.pem"}
    for wrong, message in [
        ({"token": None}, "refused this trainer: its token is missing or wrong"),
        ({"token": "theirs"}, "refused this trainer: its token is missing or wrong"),
        ({"tls_ca": None}, "did not prove who it is"),
    ]:
        with pytest.raises(BridgeError, match=message):
            BridgeServer(1, launcher=Remote(host.address, **trust | wrong))
    assert "the client of" not in host.output()

    launcher = Remote(host.address, 2, **trust)
    envs = closing(BridgeVectorEnv(2, launcher=launcher, on_client_lost="replay"))
    twins = Twins(envs)
    kill(pids(envs.server)[0])
    twins.step()
    assert each_client(envs.server, "link") == ["wss", "wss"]
    assert envs.call("variable", "STEPWIRE_TOKEN") == (None, None)
    with pytest.raises(BridgeError, match="so it is private"):
        envs.get_attr("_np_random")


@needs_root
def test_another_user_is_kept_out(host, closing):
    def lease(tell, address):
        BridgeServer(1, launcher=Remote(address))

    assert fleet  # imported while the files can still be read
    said = closing(User(ALICE, lease, host.address)).hear()
    assert f"refused this trainer: it belongs to another user (uid {ALICE})" in said


def test_each_kind_of_peer_at_the_wrong_address_is_told_so(host, closing):
    with pytest.raises(BridgeError, match="this is a host, which has envs of its own"):
        run_client(Drift, connect=host.address)
    trainer = closing(BridgeServer(1, listen="ws://127.0.0.1:0"))
    with pytest.raises(BridgeError, match="is a trainer, and not a host"):
        BridgeServer(1, launcher=Remote(trainer.addresses[0]))
    with pytest.raises(BridgeError, match="it has a token and the host has none"):
        BridgeServer(1, launcher=Remote(host.address, token="ours"))


def test_used_or_forged_tickets_and_stray_bytes_do_not_disturb_a_run(host, closing, monkeypatch):
    tickets, connect = [], websocket.connect

    def noting(address, settings, ticket=""):
        tickets.append(ticket)
        return connect(address, settings, ticket)

    monkeypatch.setattr(websocket, "connect", noting)
    envs = closing(BridgeVectorEnv(1, launcher=Remote(host.address)))
    twins, used = Twins(envs), max(tickets)
    for ticket in (used, used.replace(".00000001.", ".00000002.")):
        with dial(host.address) as sock:
            sock.sendall(fuzzing.UPGRADE + f"Sec-WebSocket-Protocol: {ticket}\r\n\r\n".encode())
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
    for stray in (b"", b"\x16\x03", b"GET / HT", b"\xff" * 100, b"GET / HTTP/1.1\r\n\r\n"):
        closing(dial(host.address)).sendall(stray)
    assert host.status()["room"] == 7
    twins.step()
    assert each_client(envs.server, "reconnects") == [0]


def test_a_request_that_arrives_in_pieces_is_answered(host, closing):
    sock = closing(dial(host.address))
    sock.sendall(fuzzing.UPGRADE)
    host.status()  # by now it has seen the first piece
    sock.sendall(f"Sec-WebSocket-Protocol: {m.SUBPROTOCOL}\r\n\r\n".encode())
    assert sock.recv(100).startswith(b"HTTP/1.1 101")


def test_a_web_page_is_kept_out(host, closing):
    sock = closing(dial(host.address))
    headers = f"Origin: https://page.example\r\nSec-WebSocket-Protocol: {m.SUBPROTOCOL}\r\n\r\n"
    sock.sendall(fuzzing.UPGRADE + headers.encode())
    assert sock.recv(100).startswith(b"HTTP/1.1 403")


def test_mutated_messages_are_served_or_refused(caplog):
    """Anything else raises."""
    cases, chance = host_fuzzing.cases(), random.Random(0)
    corpus = fuzzing.corpus(cases)
    for data in corpus:
        fuzzing.run(cases, data)
    assert "Turned away" not in caplog.text
    for data in corpus * 150:
        fuzzing.run(cases, fuzzing.mutate(data, chance) or data[: chance.randrange(len(data))])
    assert "Turned away" in caplog.text
