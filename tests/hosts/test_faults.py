"""Links, clients, hosts and trainers that fail in the middle of a run."""

import signal
import sys

import gymnasium
import numpy as np
import psutil
import pytest

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Remote
from stepwire.launch._leasing.hosted_client import HostedClient
from tests.helpers.faults import Ageing, each_client, kill, time_the_next_hang
from tests.helpers.hosts import DRIFT, Host, Twins, has_gone
from tests.helpers.proxy import Proxy
from tests.helpers.support import assert_same, pids, reserved_address, until

REPLAY = {"on_client_lost": "replay", "timeout": 60}


def test_cut_links_lose_no_step(host, closing):
    proxy = closing(Proxy(host.address, seed=1, within=1500))
    envs = closing(BridgeVectorEnv(4, launcher=Remote(proxy.address, 2), verify=True, timeout=60))
    twins, before = Twins(envs), pids(envs.server)
    proxy.hang_up()  # the lease's link too
    twins.step()
    proxy.cuts_left = 8
    while proxy.cuts_left:
        twins.step()
    twins.step()
    assert pids(envs.server) == before
    assert min(each_client(envs.server, "reconnects")) > 0
    envs.close()
    until(lambda: not host.status()["runs"])  # the lease may need the proxy to say that it is over


def test_a_link_that_only_its_client_knows_to_be_dead_is_dialled_again(host, closing, monkeypatch):
    proxy = closing(Proxy(host.address))
    envs = closing(BridgeVectorEnv(1, launcher=Remote(proxy.address), timeout=60))
    twins = Twins(envs)
    monkeypatch.setattr(HostedClient, "is_linked", True)
    proxy.hang_up()
    twins.step()
    assert each_client(envs.server, "reconnects") == [1]


def test_the_host_replaces_a_killed_client(host, closing):
    envs = closing(BridgeVectorEnv(8, launcher=Remote(host.address, 2), **REPLAY))  # all its room
    twins = Twins(envs)
    twins.set_attr("gain", 2.0)
    for victim in (1, 0, 1):
        twins.step(4)
        kill(pids(envs.server)[victim])
    twins.step()
    assert each_client(envs.server, "restarts") == [1, 2]


def test_a_warm_client_s_replacement_repeats_the_whole_history_if_it_must(closing, caplog):
    host = closing(Host("tests.helpers.faults:Ageing", "--warm", 1))
    until(lambda: host.status()["warm_ready"], 60)
    envs = closing(BridgeVectorEnv(1, launcher=Remote(host.address), **REPLAY))
    here, action = gymnasium.vector.SyncVectorEnv([Ageing]), np.ones((1, 2), np.float32)
    assert_same(envs.reset(seed=0)[0], here.reset(seed=0)[0])
    for step in range(60):
        if step == 40:
            kill(*pids(envs.server))
        assert_same(envs.step(action)[:4], here.step(action)[:4])
    assert "whole history" in caplog.text


def test_the_host_replaces_a_client_that_hangs(host, closing, tmp_path):
    launcher = Remote(host.address, env_kwargs={"label": str(tmp_path / "hang")})
    envs = closing(BridgeVectorEnv(1, launcher=launcher, **REPLAY))
    twins, client = Twins(envs), psutil.Process(*pids(envs.server))
    (tmp_path / "hang").touch()
    time_the_next_hang(envs.server, 1.5)
    twins.step()
    until(lambda: has_gone(client))


def test_by_default_a_lost_client_ends_the_run_with_the_host_s_account(host, closing):
    envs = closing(BridgeVectorEnv(2, launcher=Remote(host.address, 2)))
    twins, earlier = Twins(envs), len(host.output())
    kill(pids(envs.server)[1])
    until(lambda: "was killed by signal 9" in host.output()[earlier:])
    # A host on this machine leaves the trainer its own way to find out, which may be quicker.
    with pytest.raises(ClientLost, match=r"its process (was killed by signal 9|has ended)"):
        twins.step()


def test_a_lost_host_s_slots_move_or_wait_for_room(closing, caplog):
    address = reserved_address(closing)
    first = closing(Host(DRIFT, "--max-envs", 4, listen=address))
    second = closing(Host(DRIFT, "--max-envs", 4, listen=reserved_address(closing)))
    addresses = [first.address, second.address]
    envs = closing(BridgeVectorEnv(4, launcher=Remote(addresses, 2), **REPLAY))
    twins = Twins(envs)
    twins.step(4)
    assert [each.status()["room"] for each in (first, second)] == [2, 2]

    first.kill()
    twins.step()
    assert second.status()["room"] == 0
    assert f"Moving slots 0-1 to the host at {addresses[1]}" in caplog.text

    second.kill(signal.SIGTERM)
    assert second.process.returncode == 128 + signal.SIGTERM
    until(lambda: "Waiting for a host with room for slots" in caplog.text)
    again = closing(Host(DRIFT, listen=address))
    twins.step()
    assert [run["num_envs"] for run in again.status()["runs"]] == [4]


# With "elsewhere", the host cannot look up its process, as if it were on another machine.
TRAINER = """
import sys, time
from stepwire import BridgeServer
from stepwire._processes import lookup
from stepwire.launch import Remote

if sys.argv[2] == "elsewhere":
    lookup.machine = lambda: ""
server = BridgeServer(8, launcher=Remote(sys.argv[1], 2), reconnect_timeout=float(sys.argv[3]))
server.reset()
print("under way", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(("where", "patience"), [("here", 600), ("elsewhere", 1)])
def test_a_dead_trainer_s_room_goes_to_the_next(host, spawn, closing, where, patience):
    trainer = spawn(sys.executable, "-c", TRAINER, host.address, where, patience)
    assert "under way\n" in iter(trainer.stdout.readline, "")
    clients = [each for each in host.family() if each.ppid() != host.process.pid]
    trainer.kill()
    trainer.wait()
    Twins(closing(BridgeVectorEnv(8, launcher=Remote(host.address)))).step()
    assert len(clients) == 4
    assert all(map(has_gone, clients))


def test_a_host_that_does_not_answer_is_named_and_left_out(host, closing, caplog):
    address = reserved_address(closing)
    with pytest.raises(BridgeError, match=f"No stepwire host answers. {address} cannot be reached"):
        BridgeServer(2, launcher=Remote(address), reconnect_timeout=0)
    launcher = Remote([address, host.address])
    Twins(closing(BridgeVectorEnv(2, launcher=launcher, reconnect_timeout=0.2))).step()
    assert f"Going on without a host. {address} cannot be reached" in caplog.text
