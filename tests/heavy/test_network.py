"""A trainer and its clients or hosts in network namespaces. Needs root, iproute2 and TUN."""

import hashlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.heavy.network import HOSTS, Network
from tests.helpers import ordeals
from tests.helpers.faults import kill
from tests.helpers.hosts import Host
from tests.helpers.support import STEPWIRE, client_environment, until

pytestmark = pytest.mark.timeout(900)

ADDRESSES = [f"ws://{HOSTS[0]}:8800", f"tcp://{HOSTS[0]}:8801"]
TOKEN = {"STEPWIRE_TOKEN": "only-ours"}
TRAINER = """
import hashlib, json, sys
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.faults import each_client
from tests.helpers.ordeals import ppo

steps, options = json.loads(sys.argv[1])
env = BridgeVecEnv(4, verify=True, **options)
weights = ppo(env, steps, lambda step: step == 20 and print("under way", flush=True))
print(json.dumps([hashlib.sha256(weights).hexdigest(), each_client(env.server, "reconnects")]))
"""
STEPPER = """
import json, sys, time
from stepwire import BridgeServer
from stepwire._processes import lookup
from tests.helpers.faults import each_client

lookup.machine = lambda: ""  # so that it learns of the clients only through the network
server = BridgeServer(4, **json.loads(sys.argv[1])[1])
server.reset()
print("under way", flush=True)
while each_client(server, "state") != ["lost", "lost"]:
    time.sleep(0.05)
server.step([[0]] * 4)
"""


@pytest.fixture
def start(closing, spawn):
    """A run under way, with one client on ws:// and one on tcp://."""

    def run(script, steps, **timing):
        network = closing(Network(delay=0.02, loss=0.02))
        arguments = json.dumps([steps, {"listen": ADDRESSES, **timing}])
        trainer = spawn(*network.inside(0), sys.executable, "-c", script, arguments, **TOKEN)
        command = [*network.inside(1), *STEPWIRE, "client", ordeals.ENV, "--num-envs", 2]
        command += ["--env-kwargs", json.dumps(ordeals.KWARGS)]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in timing.items()]
        clients = [
            spawn(*command, "--connect", address, "--first-slot", slot, **TOKEN)
            for address, slot in zip(ADDRESSES, (0, 2), strict=True)
        ]
        assert "under way\n" in iter(trainer.stdout.readline, "")
        return network, trainer, clients

    return run


@pytest.mark.parametrize(
    ("steps", "partition", "timing"),
    [pytest.param(64, 7, {"keepalive": 1}, id="short"), pytest.param(512, 30, {}, id="soak")],
)
def test_delay_loss_and_a_partition_leave_the_weights_alone(start, steps, partition, timing):
    network, trainer, clients = start(TRAINER, steps, **timing)
    network.unplugged = True
    time.sleep(partition)
    network.unplugged = False
    output = trainer.communicate(timeout=600)[0]
    assert trainer.returncode == 0, output
    digest, reconnects = json.loads(output.splitlines()[-1])
    print(f"\n{network.lost} packets lost, {network.carried} carried, reconnects {reconnects}")
    assert digest == hashlib.sha256(ordeals.in_process(steps)).hexdigest()
    assert network.lost > 0
    assert min(reconnects) > 0
    # The stop itself may be among the lost packets, but the kernel sends it again.
    assert [client.wait(60) for client in clients] == [0, 0]


def test_both_sides_notice_a_partition_that_never_heals(start):
    network, trainer, clients = start(STEPPER, 0, keepalive=1, reconnect_timeout=1)
    network.unplugged, began = True, time.monotonic()
    assert "it was not back within 1 s" in trainer.communicate(timeout=60)[0]
    for client in clients:
        assert "No stepwire server answered" in client.communicate(timeout=60)[0]
        assert client.returncode == 1
    print(f"\nAll three had ended after {time.monotonic() - began:.1f} s")


# It closes at a signal, and waits for its client for as long as a busy machine may need.
CLOSER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from stepwire._links import base
base.PARTING_SECONDS = 60
from stepwire import BridgeServer

with BridgeServer(1, listen=sys.argv[1], keepalive=30) as server:
    server.reset()
    print("under way", flush=True)
    signal.sigwait([signal.SIGUSR1])
"""


@pytest.mark.parametrize("address", ADDRESSES)
def test_a_stop_that_is_lost_is_sent_again_after_the_client_s_heartbeat(closing, spawn, address):
    network = closing(Network(delay=0, loss=0))
    trainer = spawn(*network.inside(0), sys.executable, "-c", CLOSER, address, **TOKEN)
    flags = "--connect", address, "--keepalive", 3, "--reconnect-timeout", 0
    client = spawn(*network.inside(1), *STEPWIRE, "client", "CartPole-v1", *flags, **TOKEN)
    assert "under way\n" in iter(trainer.stdout.readline, "")

    def hear(side):
        before = len(network.said[side])
        until(lambda: len(network.said[side]) > before)

    hear(1)
    hear(0)  # which acknowledges all that the client has sent, so that its next is a heartbeat
    network.muted = {0}
    trainer.send_signal(signal.SIGUSR1)
    hear(1)
    network.muted = set()
    assert (client.wait(60), trainer.wait(60)) == (0, 0), client.stdout.read()


# At each of three steps it prints its clients' process ids, and waits for a line.
DIALLING_TRAINER = """
import hashlib, json, sys
from stepwire.launch import Remote
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.faults import each_client
from tests.helpers.ordeals import KWARGS, ppo
from stepwire._processes import lookup

lookup.machine = lambda: ""  # so that it learns of the clients only through the network
steps, hosts = json.loads(sys.argv[1])
options = dict(on_client_lost="replay", keepalive=1, reconnect_timeout=20, listen="ws://0.0.0.0:8800")
env = BridgeVecEnv(4, launcher=Remote(hosts, 4, env_kwargs=KWARGS), verify=True, **options)

def each_step(step):
    if step in (steps // 4, steps // 2, steps * 3 // 4):
        figures = [each_client(env.server, key) for key in ("pid", "reconnects", "restarts")]
        print(json.dumps(figures), flush=True)
        input()

weights = ppo(env, steps, each_step)
print(json.dumps([hashlib.sha256(weights).hexdigest(), each_client(env.server, "restarts")]))
"""
ESTABLISHED = "01"
DIAL_THE_TRAINER = f"import socket; socket.create_connection(('{HOSTS[0]}', 8800), 0.5)"


@pytest.mark.parametrize("steps", [pytest.param(64, id="short"), pytest.param(1024, id="soak")])
def test_a_trainer_that_cannot_be_dialled_outlives_a_cut_a_client_and_a_host(closing, steps):
    network = closing(Network(delay=0.002, loss=0.01, machines=3, firewall=True))
    flags = ordeals.ENV, "--max-envs", 4, "--allow-kwarg", *ordeals.KWARGS
    hosts = [
        closing(Host(*flags, listen=f"ws://{HOSTS[at]}:8800", before=network.inside(at), **TOKEN))
        for at in (1, 2)
    ]
    arguments = json.dumps([steps, [host.address for host in hosts]])
    command = [*network.inside(0), sys.executable, "-c", DIALLING_TRAINER, arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def go_on():
        print(file=trainer.stdin, flush=True)
        return json.loads(trainer.stdout.readline())

    def has_links(host):
        rows = Path(f"/proc/{host.process.pid}/net/tcp").read_text().splitlines()
        return any(row.split()[3] == ESTABLISHED for row in rows)

    with subprocess.Popen(command, env=client_environment(**TOKEN), **pipes) as trainer:
        try:
            pids, *_ = json.loads(trainer.stdout.readline())
            assert [host.status()["room"] for host in hosts] == [2, 2]
            assert set(pids[::2]) < {each.pid for each in hosts[0].family()}
            network.cut_off = {1}
            until(lambda: not has_links(hosts[0]))
            network.cut_off = set()
            same_pids, reconnects, restarts = go_on()
            assert (same_pids, restarts) == (pids, [0] * 4)
            assert min(reconnects[::2]) > 0

            kill(pids[3])
            assert go_on()[2] == [0, 0, 0, 1]

            assert not network.refused
            probe = [*network.inside(1), sys.executable, "-c", DIAL_THE_TRAINER]
            assert b"timed out" in subprocess.run(probe, capture_output=True).stderr
            until(lambda: network.refused)

            network.cut_off = {1}  # so that its clients cannot even say that they are leaving
            hosts[0].kill()
            digest, restarts = go_on()
            assert trainer.wait(60) == 0
        finally:
            trainer.kill()
    assert digest == hashlib.sha256(ordeals.in_process(steps)).hexdigest()
    assert restarts == [1, 0, 1, 1]
