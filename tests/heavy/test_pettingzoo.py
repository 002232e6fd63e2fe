"""PettingZoo's own envs and tests, each against the local env."""

import copy
import sys
import warnings
from functools import partial

import numpy as np
import pettingzoo
import pytest
from mpe2.simple_spread_v4 import parallel_env as simple_spread
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from stable_baselines3 import PPO

from stepwire import BridgeError, BridgeServer
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.pettingzoo import BridgeParallelEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.agents import Shuffled, Skirmish, Slots, in_process_vec_env, unlike
from tests.helpers.faults import kill
from tests.helpers.manual import example
from tests.helpers.support import ROOT, address, assert_same, log_rows, pids, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import small

parallel = partial(partial, pettingzoo.make, "parallel")
KNIGHTS = parallel("butterfly/knights_archers_zombies-v11")
STOCK = [parallel("mpe/simple_spread-v4"), parallel("mpe/simple_speaker_listener-v4"), KNIGHTS]
NAMES = ["simple_spread", "simple_speaker_listener", "knights_archers_zombies"]


class Pair:
    """A bridged env and a local one, whose results are compared at every call."""

    def __init__(self, bridged, local):
        self.bridged, self.local = bridged, local
        self.episodes, self.early_ends = [], 0
        for number, agent in enumerate(local.possible_agents):
            assert bridged.action_space(agent) == local.action_space(agent)
            assert bridged.observation_space(agent) == local.observation_space(agent)
            self.bridged.action_space(agent).seed(number)

    def compare(self, ours, theirs):
        assert self.bridged.agents == self.local.agents
        self.shown = list(theirs[0])
        assert_same(ours[0], copy.deepcopy(dict(theirs[0])))
        assert list(ours[1:]) == list(theirs[1:])
        assert list(map(list, ours)) == list(map(list, theirs))  # the order of their keys
        assert_same(self.bridged.state(), self.local.state())

    def reset(self, seed=None):
        self.compare(self.bridged.reset(seed), self.local.reset(seed))
        self.books = {agent: [0.0, 0] for agent in self.local.possible_agents}

    def step(self, count):
        for _ in range(count):
            agents = list(self.local.agents)
            actions = {agent: self.bridged.action_space(agent).sample() for agent in agents}
            result = self.local.step(actions)
            self.compare(self.bridged.step(actions), result)
            for agent, reward in result[1].items():
                self.books[agent][0] += reward
                self.books[agent][1] += agent in agents
            if self.local.agents:
                self.early_ends += len(set(agents) - set(self.local.agents))
            else:
                books = enumerate(self.books.values())
                self.episodes += [(slot, round(r, 6), n) for slot, (r, n) in books if n]
                self.reset()


def episodes_in(log):
    return [(slot, reward, length) for _, slot, _, reward, length in log_rows(log)]


@pytest.mark.parametrize("make", STOCK, ids=NAMES)
def test_pettingzoos_own_tests_pass(make, closing):
    env = closing(BridgeParallelEnv(launcher=Local(make)))
    for seed, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        parallel_api_test(env, num_cycles=300)
    parallel_seed_test(lambda: BridgeParallelEnv(launcher=Threads(make)), num_cycles=50)
    assert env.state() in env.state_space


@pytest.mark.parametrize(
    "make", [*STOCK, Skirmish, unlike, Shuffled], ids=[*NAMES, "own", "own unlike", "own shuffled"]
)
def test_it_gives_the_local_results_across_a_kill_and_a_checkpoint(make, closing, tmp_path):
    log, steps = tmp_path / "log.csv", 200 if make is KNIGHTS else 31
    options = {"verify": True, "on_client_lost": "replay", "episode_log": log}
    pair = Pair(closing(BridgeParallelEnv(launcher=Local(make), **options)), make())
    pair.reset(4)
    pair.step(steps)
    kill(*pids(pair.bridged.server))
    pair.step(steps)
    saved, generators = pair.bridged.state_dict(), pair.bridged.action_spaces
    pair.bridged.close()

    pair.bridged = closing(
        BridgeParallelEnv(launcher=Threads(make), listen=address("ws"), **options)
    )
    pair.bridged.action_spaces = generators
    shown = pair.bridged.load_state_dict(saved)[0]
    assert pair.bridged.agents == pair.local.agents
    assert list(shown) == [key for key in pair.shown if key in (*pair.local.agents, "common")]
    pair.step(steps)
    assert episodes_in(log) == pair.episodes != []
    assert pair.early_ends or make in STOCK[:2]


def test_it_renders_serves_a_client_started_by_hand_and_truncates(client, closing):
    server = closing(BridgeServer(3, listen=address("tcp"), on_client_lost="truncate"))
    first = client("tests.helpers.agents:Skirmish", server.addresses[0])
    env = BridgeParallelEnv(server)
    observations, _ = env.reset(seed=0)
    assert env.render() == "time 0"
    with pytest.raises(ValueError, match=r"\['scout'\] have none"):
        env.step({"captain": 0})
    first.kill()
    client("tests.helpers.agents:Skirmish", server.addresses[0])
    last, _, _, truncations, infos = env.step({"captain": 0, "scout": 0})
    assert_same(last, observations)
    assert truncations == {"captain": True, "scout": True} and env.agents == []
    assert infos["scout"] == {"client_lost": True}
    with pytest.raises(BridgeError, match="Reset it first"):
        env.step({})


def test_a_frame_is_the_local_one(closing):
    make = partial(simple_spread, render_mode="rgb_array", continuous_actions=True)
    env, local = closing(BridgeParallelEnv(launcher=Local(make))), make()
    env.reset(seed=0), local.reset(seed=0)
    assert_same(env.render(), np.ascontiguousarray(local.render()))
    with pytest.raises(ValueError, match="one dtype"):
        env.step(dict.fromkeys(env.agents, np.zeros(5)) | {"agent_0": np.zeros(5, np.float32)})


def test_agents_that_die_are_padded_under_a_vector_env(closing):
    envs = closing(BridgeVectorEnv(8, launcher=Threads(KNIGHTS), autoreset_mode="SameStep"))
    slots = Slots(KNIGHTS, 2)
    assert_same(envs.reset(seed=4)[0], slots.batch([seen for seen, _ in slots.reset(4)]))
    envs.action_space.seed(0)
    absent = 0
    while not absent:
        actions = envs.action_space.sample()
        (seen, rewards, *_, infos), (rows, _) = envs.step(actions), slots.step(actions)
        assert_same(seen, slots.batch([row[0] for row in rows]))
        assert rewards.tolist() == [row[1] for row in rows]
        assert infos["alive"].tolist() == [row[4]["alive"] for row in rows]
        absent = (~infos["alive"]).sum()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (partial(pettingzoo.make, "aec", "classic/tictactoe-v3"), "turn-based AECEnv"),
        (generated_agents_parallel_v0.parallel_env, "set possible_agents"),
        (STOCK[1], "differ in their spaces"),
    ],
)
def test_what_a_vector_env_cannot_serve_gets_advice(make, advice):
    with pytest.raises(BridgeError, match=advice):
        BridgeVecEnv(2, launcher=Threads(make))


def test_ppo_ends_with_the_in_process_weights_across_a_killed_client(closing):
    bridged = closing(BridgeVecEnv(12, launcher=Local(simple_spread, 2), on_client_lost="replay"))

    def kill_once(*_):
        if model.num_timesteps == 12 * 90:
            kill(pids(bridged.server)[1])
        return True

    found = []
    for env, callback in ((bridged, kill_once), (in_process_vec_env(simple_spread, 4), None)):
        model = small(PPO, env, n_steps=64, batch_size=256, n_epochs=2)
        found.append(weights(model.learn(12 * 192, callback)))
    assert found[0] == found[1]
    assert [client["restarts"] for client in bridged.server.status()["clients"]] == [0, 1]


@pytest.mark.timeout(600)
def test_the_example_learns(spawn, tmp_path):
    run = spawn(sys.executable, ROOT / "examples/many_agents_ppo.py", "--steps=96000", cwd=tmp_path)
    output = run.communicate()[0]
    assert run.returncode == 0, output
    returns = [row[3] for row in log_rows(tmp_path / "simple_spread.csv")]
    assert np.mean(returns[-600:]) > np.mean(returns[:600]) + 2


@pytest.mark.parametrize("heading", ["One policy for all agents", "One env, with nothing padded"])
def test_the_manuals_examples_run(heading):
    exec(example("envs/many-agents.md", heading), {})


def test_reset_passes_on_just_the_arguments_that_it_is_given(closing):
    def make():
        env = simple_spread()
        reset = env.reset

        def telling(**given):
            env.given = sorted(given)
            return reset(**given)

        env.reset = telling
        return env

    env, told = closing(BridgeParallelEnv(launcher=Local(make))), []
    for in_order, by_name in [((), {}), ((1,), {}), ((), {"options": None}), ((None, {}), {})]:
        env.reset(*in_order, **by_name)
        told.append(env.server.call("get", "given")[0])
    assert told == [[], ["seed"], ["options"], ["options", "seed"]]
