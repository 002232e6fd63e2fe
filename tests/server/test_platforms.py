"""What differs between machines: proxies, certificates, socket options, quotas and libraries."""

import http.server
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading

import pytest

from stepwire import BridgeServer, _compat
from stepwire._client import session
from stepwire._links import tls
from stepwire._processes import cores
from tests.helpers.envs import Counter
from tests.helpers.faults import Client
from tests.helpers.manual import example
from tests.helpers.support import address, until


class Refusing(http.server.BaseHTTPRequestHandler):
    """A reverse proxy that lets nobody through."""

    def do_GET(self):
        self.server.asked.append(self.requestline.split()[1])
        self.send_error(self.server.status)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy():
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.asked, server.status = [], 401
        server.url = f"ws://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("", "/"),
        ("/stepwire/", "/stepwire/"),
        ("?key=sesame", "/?key=sesame"),
        ("/proxy/8800/;v=1?key=sesame%2F&to=a@b#top", "/proxy/8800/;v=1?key=sesame%2F&to=a@b"),
        ("/é %20/", "/%C3%A9%20%20/"),
    ],
)
def test_a_path_and_a_query_are_sent_as_given_and_the_query_is_not_shown(
    proxy, caplog, given, sent
):
    caplog.set_level("DEBUG")
    error = Client(Counter, proxy.url + given, connect_timeout=0).outcome()
    assert set(proxy.asked) == {sent}
    assert "sesame" not in f"{error} {caplog.text}"


@pytest.mark.parametrize("protocol", ["HTTP/1.0", "HTTP/1.1"])
@pytest.mark.parametrize(
    ("status", "said"),
    [
        (401, "HTTP 401 Unauthorized; a proxy in front"),
        (404, "HTTP 404 Not Found; check the address's scheme and path"),
        (502, "HTTP 502 Bad Gateway; if that is a proxy"),
    ],
)
def test_a_proxy_s_status_is_reported(proxy, monkeypatch, protocol, status, said):
    monkeypatch.setattr(Refusing, "protocol_version", protocol)
    proxy.status = status
    assert said in str(Client(Counter, proxy.url, connect_timeout=0).outcome())


def test_a_trainer_serves_any_path_and_query(closing):
    server = closing(BridgeServer(1, listen=address("ws")))
    Client(Counter, server.addresses[0] + "/stepwire/?key=1")
    assert server.reset().observations.tolist() == [[0]]


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return socket.has_dualstack_ipv6()


@pytest.mark.skipif(not has_ipv6_loopback(), reason="it needs IPv6")
@pytest.mark.parametrize("scheme", ["ws", "tcp"])
def test_the_ipv6_wildcard_takes_both_families(closing, scheme):
    server = closing(BridgeServer(2, listen=f"{scheme}://[::]:0", token="both sides hold this"))
    for host in ("127.0.0.1", "[::1]"):
        Client(Counter, server.addresses[0].replace("[::]", host), token="both sides hold this")
    assert server.reset().observations.tolist() == [[0], [0]]


@pytest.mark.skipif(sys.platform != "linux", reason="shm:// needs Linux")
def test_a_shm_name_that_cannot_be_seen_mentions_network_namespaces():
    error = Client(Counter, address("shm"), connect_timeout=0).outcome()
    assert "same network namespace" in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the openssl of a Linux system")
def test_a_ca_that_strict_checks_refuse_is_explained_and_both_fixes_work(
    closing, tmp_path, monkeypatch
):
    def make(name, *flags):
        command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj"]
        command += [f"/CN={name}", "-out", f"{name}.pem", "-keyout", f"{name}.key", *flags]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return str(tmp_path / f"{name}.pem")

    def serve(*flags):
        ca, signed = make("ca", *flags), ("-CA", "ca.pem", "-CAkey", "ca.key")
        signed += "-addext", "basicConstraints=CA:FALSE"
        own = make("own", "-addext", "subjectAltName=DNS:localhost", *signed)
        options = {"listen": "wss://localhost:0", "tls_key": tmp_path / "own.key"}
        return closing(BridgeServer(1, tls_cert=own, timeout=30, **options)), ca, own

    def strict(settings, usual=tls.client_context):
        context = usual(settings)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(tls, "client_context", strict)
    server, ca, own = serve()
    said = str(Client(Counter, server.addresses[0], tls_ca=ca).outcome())
    assert "key usage" in said and "Python 3.13" in said
    Client(Counter, server.addresses[0], tls_ca=own)
    assert server.reset().observations.tolist() == [[0]]
    server, ca, _ = serve(*said.split("`")[-2].split())
    Client(Counter, server.addresses[0], tls_ca=ca)
    assert server.reset().observations.tolist() == [[0]]


FEW_OPTIONS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t size) {
    if (level == IPPROTO_TCP && name != TCP_NODELAY) return errno = ENOPROTOOPT, -1;
    return ((typeof(&setsockopt))dlsym(RTLD_NEXT, "setsockopt"))(fd, level, name, value, size);
}
"""

ON_BOTH_LINKS = """
from stepwire import BridgeServer
from tests.helpers.envs import Counter
from tests.helpers.faults import Client

with BridgeServer(2, listen=["ws://127.0.0.1:0", "tcp://127.0.0.1:0"], timeout=20) as server:
    for address in server.addresses:
        Client(Counter, address)
    print(server.reset().observations.tolist())
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it preloads C code")
def test_socket_options_that_the_system_refuses_are_done_without(spawn, tmp_path):
    library = tmp_path / "few_options.so"
    build = "cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"
    subprocess.run(build, input=FEW_OPTIONS, text=True, check=True)
    output = spawn(sys.executable, "-c", ON_BOTH_LINKS, LD_PRELOAD=str(library)).stdout.read()
    assert "[[0.0], [0.0]]" in output


def version_1(folder, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}
    return {f"cpu/{folder}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("own", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("5:memory:/\n4:cpu,cpuacct:/docker/only-on-the-host\n0::/", version_1(".", 400_000), 4),
        ("4:cpu,cpuacct:/job", version_1(".", -1) | version_1("job", 50_000), 1),
        ("4:cpu:/\n3:cpuset:/job", version_1(".", -1) | version_1("job", 50_000), 64),
        (None, version_1(".", 500_000), 5),
        (None, {}, 64),
    ],
)
def test_a_cpu_quota_is_seen_in_either_version_of_cgroups(tmp_path, monkeypatch, own, files, count):
    for name, text in {**files, **({"own": own} if own else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cores.usable_cores() == count


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if "other bytes" in each.getMessage()]


@pytest.mark.parametrize(
    ("options", "theirs", "named"),
    [
        ({"verify": True}, {"numpy": "1.0"}, ["numpy"]),
        (
            {"on_client_lost": "replay"},
            {"platform": "Plan9 mips\x1b[2J", "gymnasium": "0.1"},
            ["platform", "gymnasium"],
        ),
        ({"verify": True}, {"node": "24"}, []),
        ({}, {"numpy": "1.0"}, []),
    ],
)
def test_clients_that_run_on_something_else_get_one_warning_if_bytes_are_compared(
    closing, caplog, monkeypatch, options, theirs, named
):
    def introduction(*arguments, usual=session.introduction):
        join = usual(*arguments)
        join.runs_on = join.runs_on | theirs
        return join

    monkeypatch.setattr(session, "introduction", introduction)
    server = closing(BridgeServer(2, listen=address("tcp"), **options))
    for _ in range(2):
        Client(Counter, server.addresses[0])
    until(lambda: server.status()["filled"] == 2)
    assert len(warnings_of(caplog)) == bool(named)
    said = "".join(warnings_of(caplog))
    assert [name for name, ours in _compat.runs_on().items() if f"has {ours}" in said] == named
    assert all(f"{name} {theirs[name][:10]}" in said for name in named) and "\x1b" not in said


def test_the_manual_s_example_finds_the_two_runs_the_same(spawn):
    output = spawn(sys.executable, "-c", example("running/platforms.md")).stdout.read()
    assert "is lost" in output and output.endswith("The two runs are the same.\n"), output
