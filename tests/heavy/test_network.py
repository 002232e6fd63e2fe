"""A trainer and its clients in separate network namespaces. Needs root, iproute2 and TUN."""

import hashlib
import json
import sys
import time

import pytest

from tests.heavy.network import HOSTS, Network
from tests.helpers import ordeals
from tests.helpers.support import STEPWIRE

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
from tests.helpers.faults import each_client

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
