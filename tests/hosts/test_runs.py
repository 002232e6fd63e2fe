"""Runs on hosts, held against the same envs in-process."""

import contextlib
import os
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwire import BridgeError, BridgeServer, RemoteError
from stepwire._cli import main
from stepwire._launcher import LaunchSpec
from stepwire._wire.hosts import Offer
from stepwire.evaluation import evaluate
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Remote
from stepwire.launch._leasing.division import divide
from stepwire.rlinf._config import Config
from stepwire.server._dialects.native_frames import FramesDialect
from tests.helpers.evaluated import in_process, rows_of, steer
from tests.helpers.faults import each_client, kill
from tests.helpers.hosts import DRIFT, Drift, Host, Twins
from tests.helpers.support import assert_same, pids, until


def test_every_run_gets_envs_that_no_run_has_used(host):
    for size, gain in ((4, 2.0), (2, None), (3, None)):
        with contextlib.closing(
            BridgeVectorEnv(size, launcher=Remote(host.address), verify=True)
        ) as envs:
            twins = Twins(envs)
            if gain:
                twins.set_attr("gain", gain)
            twins.step()
        until(lambda: host.status()["room"] == 8)


def test_steps_go_on_while_the_host_s_own_process_is_stopped(host, closing):
    twins = Twins(closing(BridgeVectorEnv(4, launcher=Remote(host.address), timeout=30)))
    host.process.send_signal(signal.SIGSTOP)
    try:
        twins.step()
    finally:
        host.process.send_signal(signal.SIGCONT)


def test_large_observations_land_in_the_batch(host, closing, monkeypatch):
    landed, decode = [], FramesDialect.decode_landed
    monkeypatch.setattr(FramesDialect, "decode_landed", lambda *a: landed.append(1) or decode(*a))
    launcher = Remote(host.address, 1, env_kwargs={"size": 100_000})
    Twins(closing(BridgeVectorEnv(2, launcher=launcher)), size=100_000).step(5)
    assert len(landed) >= 5


def test_an_evaluation_has_the_in_process_episodes_although_a_client_is_killed(host, closing):
    server = closing(BridgeServer(3, launcher=Remote(host.address, 2), on_client_lost="truncate"))
    server.wait()
    victims = pids(server)[:1]

    def policy(observations, rows):
        if victims and 5 in rows.seeds:
            kill(victims.pop())
        return steer(observations)

    result = evaluate(server, policy, range(10))
    assert rows_of(result) == in_process(Drift, lambda seed: steer, range(10))
    assert each_client(server, "restarts") == [1, 0]


def test_runs_share_a_host_until_it_is_full(host, closing, capsys):
    first, second = (closing(BridgeVectorEnv(n, launcher=Remote(host.address, 1))) for n in (4, 3))
    with pytest.raises(BridgeError, match=r"too full for 2 envs\. ws:\S+ has room for 1\. Wait"):
        BridgeVectorEnv(2, launcher=Remote(host.address))
    Twins(first).step()
    Twins(second).step()
    until(lambda: len(host.status()["runs"]) == 2)
    assert main(["status", host.address]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"A host of {DRIFT}: room for 1 of 8 envs" in shown
    assert all(f"(trainer {os.getpid()}) here {n} 1 " in shown for n in (4, 3))


def test_of_two_trainers_that_want_the_same_room_one_gets_it(host, closing):
    outcomes, gate = [], threading.Barrier(2)

    def start():
        gate.wait()
        try:
            outcomes.append(BridgeServer(5, launcher=Remote(host.address, 1)))
        except BridgeError as error:
            outcomes.append(error)

    threads = [threading.Thread(target=start) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (server,) = [closing(each) for each in outcomes if isinstance(each, BridgeServer)]
    assert len(server.reset().observations) == 5
    assert sum("too full" in str(each) for each in outcomes) == 1


def test_clients_have_their_own_generators_and_know_their_slots(host, closing):
    envs = closing(BridgeVectorEnv(3, launcher=Remote(host.address, 3)))
    assert len(set(envs.call("draw"))) == len(set(pids(envs.server))) == 3
    assert envs.call("variable", "STEPWIRE_FIRST_SLOT") == ("0", "1", "2")


def test_env_kwargs_arrive_as_they_are(host, closing):
    label = (1, [2.5, None], {"a": np.arange(3, dtype=np.int8)})
    envs = closing(BridgeVectorEnv(1, launcher=Remote(host.address, env_kwargs={"label": label})))
    assert_same(envs.get_attr("label")[0], label)


def test_a_factory_s_error_reaches_the_trainer_and_the_host_goes_on(host):
    with pytest.raises(RemoteError, match=r"(?s)could not start: on ws:.*KeyError: 'no") as caught:
        BridgeVectorEnv(2, launcher=Remote(host.address, env_kwargs={"fail": "no licence"}))
    assert isinstance(caught.value, KeyError)
    until(lambda: host.status()["room"] == 8)


def test_a_checkpoint_moves_to_a_later_run_with_other_clients(host):
    with contextlib.closing(
        BridgeVectorEnv(4, launcher=Remote(host.address, 2), checkpoints=True)
    ) as envs:
        twins = Twins(envs)
        twins.set_attr("gain", 3.0)
        twins.step()
        state = envs.state_dict()
    with contextlib.closing(
        BridgeVectorEnv(4, launcher=Remote(host.address, 1), checkpoints=True)
    ) as twins.envs:
        twins.envs.load_state_dict(state)
        twins.step()


def test_rlinf_s_config_names_hosts(host, closing):
    launch = {"hosts": [host.address], "clients": 2, "env_kwargs": {"size": 5}}
    server = closing(BridgeServer(**Config({"launch": launch}, 4, 0, 1).server_options()))
    assert server.reset().observations.shape == (4, 5)
    assert each_client(server, "num_envs") == [2, 2]


def test_hosts_of_different_envs_are_refused(host, closing):
    other = closing(Host(DRIFT, "--env-kwargs", '{"size": 4}'))
    with pytest.raises(BridgeError, match=r"with other --env-kwargs\. All hosts of a run must"):
        BridgeServer(2, launcher=Remote([host.address, other.address]))


def test_warm_envs_are_made_ahead_used_once_and_never_out_of_date(tmp_path, closing):
    source = "from tests.helpers.hosts import Drift\nmake = lambda **k: Drift(label={!r}, **k)\n"
    (tmp_path / "mine.py").write_text(source.format("old"))
    flags = "--warm", 2, "--allow-kwarg", "size"
    host = closing(Host("mine:make", *flags, cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1"))

    def run(size, /, **kwargs):
        """Which of its envs were there before it began, and their labels."""
        until(lambda: host.status()["warm_ready"] == 2, 60)
        began = time.monotonic()
        with contextlib.closing(
            BridgeVectorEnv(size, launcher=Remote(host.address, env_kwargs=kwargs))
        ) as envs:
            twins = Twins(envs, **kwargs)
            twins.step()
            twins.set_attr("gain", 5.0)
            return [at < began for at in envs.get_attr("made_at")], set(envs.get_attr("label"))

    assert run(3) == ([True, True, False], {"old"})
    assert run(1, size=4) == ([False], {"old"})
    assert run(2) == ([True, True], {"old"})
    until(lambda: host.status()["warm_ready"] == 2, 60)
    (tmp_path / "mine.py").write_text(source.format("new"))
    assert run(3) == ([False] * 3, {"new"})


def test_a_warm_batch_is_served_whole(tmp_path, closing):
    source = "import gymnasium\nmake = lambda: gymnasium.make_vec('CartPole-v1', 3, 'sync')\n"
    (tmp_path / "mine.py").write_text(source)
    host = closing(Host("mine:make", "--warm", 1, cwd=tmp_path))
    until(lambda: host.status()["warm_ready"], 60)
    envs = closing(BridgeVectorEnv(6, launcher=Remote(host.address)))
    here = gymnasium.make_vec("CartPole-v1", 6, "sync")
    assert_same(envs.reset(seed=1)[0], here.reset(seed=1)[0])
    assert each_client(envs.server, "num_envs") == [3, 3]


def test_a_warm_host_stops_if_its_factory_asks_for_a_slot(tmp_path, closing):
    (tmp_path / "mine.py").write_text("import os\nmake = lambda: os.getenv('STEPWIRE_SLOT', 0)\n")
    host = closing(Host("mine:make", "--warm", 1, cwd=tmp_path))
    assert host.process.wait(60) == 1
    assert "A warm env cannot be made: The env's factory reads STEPWIRE_SLOT" in host.output()


def test_envs_with_agents_are_never_cut(closing):
    host = closing(Host("tests.helpers.agents:Shuffled"))
    server = closing(BridgeServer(3, launcher=Remote(host.address, 2), count_whole_envs=True))
    server.reset()
    agents = len(server.agent_spaces)
    assert agents > 1
    assert each_client(server, "num_envs") == [2 * agents, agents]


def offer(room, cores=1, warm=0, warm_size=0):
    return Offer(b"", "", {}, room, 0, cores, warm, warm_size, {})


def divided(size, clients, *offers):
    """The sizes of each host's clients."""
    division = divide(LaunchSpec((), size, None, 1, 1, None, None), clients, offers)
    homes = range(len(offers))
    return division and [[s.num_envs for s, at in division if at == home] for home in homes]


def test_slots_are_divided_by_room_and_then_by_cores():
    assert divided(12, None, offer(64, 2), offer(32, 3)) == [[4, 4], [2, 1, 1]]
    assert divided(12, 4, offer(9), offer(3)) == [[3, 3, 3], [3]]
    assert divided(5, None, offer(8, 0)) == [[5]]
    assert divided(5, None, offer(8, 2, warm=3, warm_size=1)) == [[1, 1, 1, 2]]
    assert divided(12, None, offer(64, 1, warm=1, warm_size=4)) == [[4, 4, 4]]
    assert divided(12, 2, offer(9), offer(3)) is None


@given(st.integers(1, 40), st.lists(st.tuples(*[st.integers(0, 20)] * 3), min_size=1, max_size=4))
def test_a_division_fits_whenever_the_room_adds_up(size, figures):
    sizes = divided(size, None, *(offer(*each, warm_size=1) for each in figures))
    rooms = [room for room, *_ in figures]
    assert (sizes is None) == (sum(rooms) < size)
    if sizes:
        assert sum(map(sum, sizes)) == size
        assert all(sum(own) <= room and all(own) for own, room in zip(sizes, rooms, strict=True))
