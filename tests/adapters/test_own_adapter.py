"""What `BridgeServer` offers a user's adapter, which is all that stepwire's own adapters use."""

import ast
import os
import socket

import gymnasium
import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, Diverged, Unsupported
from stepwire._errors import AddressInUse
from stepwire.server import ResetCall
from tests.helpers.support import ROOT, assert_same, log_rows
from tests.helpers.threads import Threads

SOURCE = ROOT / "src/stepwire"
ADAPTERS = ["_opening.py", "gym", "pettingzoo.py", "rlinf", "sandbox", "sb3", "tianshou.py", "trl"]
ONES = np.ones(2, int)


def pole():
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))


class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **given):
        self.steps = 0
        return 0, {"keywords": sorted(given), "number": given.get("seed") or 0}

    def step(self, action):
        self.steps += 1
        return 1, 1.0, self.steps == 2, False, {"steps": self.steps}


@pytest.fixture
def serve(closing):
    return lambda env, **options: closing(BridgeServer(2, launcher=Threads(env), **options))


def private_members(code):
    """Of a server or a batch, by the names that adapters have for those."""
    return [
        node.attr
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and ast.unparse(node.value).endswith(("server", "opened", "batch"))
    ]


def test_no_adapter_reaches_a_private_member():
    assert private_members("self.server._run.lock, batch._infos, self._mode") == ["_infos", "_run"]
    tops = [SOURCE / name for name in ADAPTERS]
    paths = [path for top in tops for path in (top.rglob("*.py") if top.is_dir() else [top])]
    assert {path: found for path in paths if (found := private_members(path.read_text()))} == {}


def test_the_status_has_a_client_s_host_process_and_features(serve):
    server = serve(Echo)
    server.wait()
    for client in server.status()["clients"]:
        assert (client["host"], client["pid"]) == (socket.gethostname()[:64], os.getpid())
        assert "mask" in client["features"] and "summed_chunk" not in client["features"]


def test_a_reset_and_a_call_have_two_halves(serve):
    server = serve(Echo)
    server.send_reset(5, ResetCall(None, {"seed": None, "options": None}))
    assert server.recv().infos[1] == {"keywords": ["options", "seed"], "number": 6}
    results = server.send_call("get", "steps")
    assert server.busy and not server.abandoned
    assert results() == [0, 0] and not server.busy


def test_an_abandoned_step_needs_a_reset(serve):
    server = serve(Echo)
    server.abandon()  # with nothing to give up
    server.reset()
    server.send(ONES)
    server.abandon()
    assert server.abandoned and server.busy
    with pytest.raises(BridgeError, match=r"[Rr]eset"):
        server.step(ONES)
    server.reset()
    assert not server.abandoned and server.step(ONES).infos[0] == {"steps": 1}


def test_vector_infos_are_gymnasium_s_for_all_rows_or_some(serve):
    server = serve(Echo)
    in_process = gymnasium.vector.SyncVectorEnv([Echo] * 2, autoreset_mode="SameStep")
    first = server.reset(3)
    assert first.vector_infos([1])["number"].tolist() == [4]
    in_process.reset(seed=3)
    assert_same(server.step(ONES).vector_infos(), in_process.step(ONES)[4])
    last = server.step(ONES).vector_infos([1, 0])
    assert last["final_info"]["steps"].tolist() == [2, 2] and last["_final_obs"].all()


def test_a_call_can_look_in_one_layer(serve):
    server = serve(pole)
    assert server.call("has", "gravity", layer="innermost") == [True, True]
    assert server.call("has", "gravity", layer="outermost") == [False, False]
    with pytest.raises(ValueError, match="layer must be"):
        server.call("has", "gravity", layer="inner")


def test_verify_finds_what_an_adapter_has_changed(serve):
    server = serve(pole, verify=True)
    with pytest.raises(BridgeError, match="no batch to verify"):
        server.verify(None, {}, (None, None, None))
    server.reset(0)
    batch = server.step(ONES)
    assert server.verifying
    server.verify(batch.observations, {}, (batch.rewards, None, None))
    with pytest.raises(Diverged, match="reward"):
        server.verify(batch.observations, {}, (batch.rewards / 2, None, None))


def test_an_episode_that_an_adapter_ends_is_logged_once(serve, tmp_path):
    server = serve(Echo, episode_log=tmp_path / "log.csv")
    server.reset()
    server.step(ONES)
    server.finish_episodes([1]), server.finish_episodes([1])
    assert server.ended == [1]
    assert [row[1] for row in log_rows(tmp_path / "log.csv")] == [1]
    with pytest.raises(ValueError, match="the slots are 0 to 1"):
        server.finish_episodes([2])


def test_a_feature_can_be_required_of_some_slots(serve):
    server = serve(Echo)
    server.require("summed_chunk", slots=[])
    with pytest.raises(Unsupported, match="I need it, but client"):
        server.require("summed_chunk", "I need it", [1])


def test_a_bridge_need_not_take_an_address_over(serve):
    older = serve(Echo, listen="tcp://127.0.0.1:0")
    with pytest.raises(AddressInUse, match="in use by another bridge"):
        BridgeServer(1, listen=older.addresses[0], take_over_address=False)
    assert older.reset().observations.tolist() == [0, 0]
