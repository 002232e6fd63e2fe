"""Any value, space and name with Local's own children. With others, nothing changes silently."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from stepwire import BridgeError, BridgeServer, ClientLost, RemoteError
from stepwire._wire import values
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from tests.helpers.faults import Client, each_client, kill
from tests.helpers.own_types import VALUES, Careful, Errands, Goal, Level, Owner, Point
from tests.helpers.raw import RawClient
from tests.helpers.support import address, assert_same, pids, until, warnings_in
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout


@pytest.fixture(scope="module")
def local():
    told = {**VALUES, "deep": {"lock": None, "goal": Goal("in")}}

    def make():
        env = Owner(told)
        env.told["deep"]["lock"], env.cycle = threading.Lock(), []
        env.cycle.append(env.cycle)
        return env

    with BridgeServer(1, launcher=Local(make)) as server:
        yield server


@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_as_sent_in_an_info_an_option_an_argument_and_a_result(local, name):
    value = VALUES[name]
    local.reset(options={"given": value})
    assert_same(local.step([[0]]).infos[0][name], value)
    assert_same(local.call("get", "last_options"), [{"given": value}])
    assert_same(local.call("call", "echo", kwargs={"value": value}), [value])


def test_what_cannot_be_pickled_either_is_left_out_of_an_info_with_one_warning(closing, caplog):
    make = lambda: Owner({"deep": {"lock": threading.Lock(), "goal": Goal("in")}})  # noqa: E731
    server = closing(BridgeServer(2, launcher=Local(make, 1)))
    server.reset()
    for _ in range(2):
        assert server.step([[0], [0]]).infos[1] == {"deep": {"goal": Goal("in")}}
    assert caplog.text.count("leaves 'deep.lock' (a lock cannot be pickled) out") == 1
    with pytest.raises(TypeError, match="a lock cannot be pickled"):
        server.call("call", "echo", [threading.Lock()])


def test_a_cycle_and_a_private_name_are_reached(local):
    (cycle,) = local.call("get", "cycle")
    assert cycle[0] is cycle
    local.call("set", "_secret", ["changed"])
    assert local.call("get", "_secret") == ["changed"]
    assert local.call("call", "__repr__")[0].startswith("<tests.helpers.own_types.Owner")


def test_a_class_from_the_script_arrives_as_itself_and_is_left_as_it_was(spawn):
    script = """if True:
        import enum, torch
        from stepwire.gym import BridgeVectorEnv
        from tests.helpers.envs import Counter

        class Score:
            made = 0

        class Env(Counter):
            def step(self, action):
                Score.made += 1
                return *super().step(action)[:4], {"score": Score(), "won": torch.tensor(True)}

        envs = BridgeVectorEnv([Env])
        envs.reset()
        Score.made = "the trainer's"
        infos = envs.step([[0.0]])[4]
        print(type(infos["score"][0]) is Score, Score.made, infos["won"][0].__repr__())
    """
    output = spawn(sys.executable, "-c", script).stdout.read()
    # On a busy machine, a notice of the wait for the client to close may follow.
    assert "True the trainer's tensor(True)" in output.splitlines()


def test_own_spaces_and_their_values_survive_verify_and_a_killed_client(closing):
    options = {"verify": True, "on_client_lost": "replay", "autoreset_mode": "SameStep"}
    env = closing(BridgeVectorEnv([Errands] * 2, **options))
    shared = Errands().observation_space

    def make():
        env = Errands()
        env.observation_space = shared  # SyncVectorEnv compares them
        return env

    local = SyncVectorEnv([make] * 2, autoreset_mode="SameStep")
    assert type(env.single_action_space) is Careful
    assert env.single_observation_space["task"].sample().name == "anywhere"
    assert_same(rollout(env, 4), rollout(local, 4))
    kill(pids(env.server)[1])
    assert_same(env.step(np.zeros(2, int)), local.step(np.zeros(2, int)))


def test_with_other_clients_own_spaces_travel_as_values_and_each_loss_is_named(closing, caplog):
    makers = [partial(Errands, plain=True)] * 2
    env = closing(BridgeVectorEnv(launcher=Threads(makers, 2), autoreset_mode="NextStep"))
    local = SyncVectorEnv(makers)
    ours, theirs = ([e.reset(seed=1), e.step(np.ones(2, int))] for e in (env, local))
    assert_same(ours, theirs)
    assert caplog.text.count("the space Words without its methods") == 1
    assert caplog.text.count("Careful as a plain Discrete, without its own sample. To keep") == 1
    with pytest.raises(NotImplementedError, match=r"Words.*Local"):
        env.single_observation_space.sample()


def test_with_other_clients_each_type_that_is_lost_is_named_once(closing, caplog):
    told = {"tensor": torch.ones(2, requires_grad=True), "level": Level.HARD, "at": Point(1, 2)}
    server = closing(BridgeServer(2, launcher=Threads(partial(Owner, told), 2)))
    server.reset()
    for _ in range(2):
        arrived = server.step([[0], [0]]).infos[1]
        assert_same(arrived, {"tensor": np.ones(2, np.float32), "level": 3, "at": (1, 2)})
        assert_same(server.call("call", "echo", [VALUES["default dict"]])[0], {"a": [1]})
    said = warnings_in(caplog)
    assert len(said) == 4 and all("start the client with Local" in each for each in said)
    for lost in ("a Tensor, which arrives as a plain ndarray", "a Level", "a Point"):
        assert any(each.startswith("Client") and lost in each for each in said)
    assert said[-1].startswith("The trainer sends a defaultdict")


def test_a_result_that_loses_its_type_is_named_too(closing, caplog):
    server = closing(BridgeServer(1, launcher=Threads(partial(Owner, Point(1, 2)))))
    assert_same(server.call("get", "told"), [(1, 2)])
    assert "sends a Point, which arrives as a plain tuple" in caplog.text


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class TestNothingIsUnpickled:
    """Each trap is sent to a server whose launcher does trust its own children."""

    @pytest.fixture
    def trap(self, tmp_path):
        yield Trap(tmp_path / "sprung")
        assert not (tmp_path / "sprung").exists()

    @pytest.fixture
    def vacant(self, closing, tmp_path):
        """Its launched client never gets as far as joining."""

        def start(**options):
            launcher = Local(lambda: until((tmp_path / "never").exists, 100))
            server = BridgeServer(1, listen=address("ws"), launcher=launcher, **options)
            return closing(server)

        return start

    def test_the_trap_springs_for_local_s_own_child(self, local, tmp_path):
        local.call("call", "echo", [Trap(tmp_path / "sprung")])
        assert (tmp_path / "sprung").exists()

    def test_from_a_stranger(self, vacant, closing, trap):
        server, pickled = vacant(), pickle.dumps(trap)
        join = partial(RawClient, server.addresses[0], child_proof=os.urandom(32))
        for field in (
            {"observation_space": {"type": "pickle", "data": pickled}},
            {"metadata": {"a": {"$": "pickle", "data": pickled}}},
        ):
            assert "pickles pass only between" in closing(join(**field)).answer["reason"]
        peer = closing(join())
        with ThreadPoolExecutor() as pool:
            resetting = pool.submit(server.reset)
            peer.reply(peer.receive(), infos=[{"a": {"$": "pickle", "data": pickled}}])
            assert "pickles pass only between" in str(resetting.exception())

    def test_from_a_client_that_has_the_token(self, vacant, trap, monkeypatch):
        server = vacant(token="the right one")

        def sneak(self, value):
            return {"$": "pickle", "data": pickle.dumps(value)}

        monkeypatch.setattr(values.Codec, "_pickle", sneak)
        Client(partial(Owner, {"a": trap}), server.addresses[0], token="the right one")
        server.reset()
        with pytest.raises(ClientLost, match="pickles pass only between"):
            server.step([[0]])

    def test_from_local_s_child_with_pickle_off(self, closing, trap):
        def make():
            values.Codec._pickle = lambda _, v: {"$": "pickle", "data": pickle.dumps(v)}
            return Owner({"a": Trap(path)})

        path = trap.path
        server = closing(BridgeServer(1, launcher=Local(make, pickle=False)))
        with pytest.raises(BridgeError, match="underscore"):
            server.call("get", "_secret")
        server.reset()
        with pytest.raises(ClientLost, match="pickles pass only between"):
            server.step([[0]])

    def test_nor_does_a_client_unpickle_what_a_stranger_sends(self, closing, trap, monkeypatch):
        server = closing(BridgeServer(1, launcher=Threads(Owner)))
        server.wait()
        monkeypatch.setattr(server._run.core.seats[0].client.codec, "trusted", True)
        with pytest.raises(RemoteError, match="pickles pass only between"):
            server.call("call", "echo", [trap])


def test_a_replacement_must_have_the_lost_client_s_bounds(closing):
    server = closing(BridgeServer(1, port=0, on_client_lost="truncate"))
    join = partial(RawClient, server.addresses[0])
    first = closing(join())
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reset)
        first.reply(first.receive())
    first.close()
    until(lambda: each_client(server, "state") == ["lost"])
    wider = {"type": "box", "dtype": "<f4", "shape": [1], "low": -2, "high": 2}
    assert "lost client's bounds" in closing(join(observation_space=wider)).answer["reason"]
    assert spaces.Box(-1, 1) == server.observation_space
