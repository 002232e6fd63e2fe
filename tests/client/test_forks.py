"""A process that an env forks may end as it likes, and its parent's run goes on."""

import os
import sys

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv

from stepwire import BridgeServer
from stepwire.gym import BridgeVectorEnv
from tests.helpers.support import address, assert_same

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class Forking(gymnasium.Wrapper):
    """Each step has a fork that exits with status 3, or else raises."""

    def step(self, action):
        if not (child := os.fork()):
            raise SystemExit(3) if action else ValueError("in the fork")
        print("the fork's status:", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        return super().step(action)

    def close(self):
        print("closed", flush=True)


gymnasium.register("Forking-v0", lambda: Forking(gymnasium.make("CartPole-v1")))
ENV = f"{__name__}:Forking-v0"


def steps_equal_those_in_process(link, start_client, actions):
    server = BridgeServer(1, listen=address(link), timeout=60)
    client = start_client(server.addresses[0])
    ours, theirs = BridgeVectorEnv(server), SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")])
    with server:
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        for action in actions:
            assert_same(ours.step([action]), theirs.step([action]))
        assert server.status()["clients"][0]["reconnects"] == 0
    output = client.stdout.read()
    assert client.wait() == 0, output
    return output


def test_a_fork_that_exits_or_raises_touches_neither_the_link_nor_the_envs(link, client):
    output = steps_equal_those_in_process(link, lambda where: client(ENV, where), [1, 0, 1])
    assert output.count("status: 3") == 2
    assert output.count("status: 1") == output.count("is a fork of a client") == 1
    assert output.splitlines().count("closed") == 1


def test_a_fork_of_a_simulator_with_its_own_loop_does_not_leave_the_run(link, spawn):
    def start(where):
        program = sys.executable, "-m", "tests.helpers.own_loop", ENV, 1
        return spawn(*program, STEPWIRE_CONNECT=where)

    output = steps_equal_those_in_process(link, start, [1, 0, 1])
    assert output.count("status: 3") == 2
    assert output.count("is a fork of a client") == 1
