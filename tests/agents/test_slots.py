"""Envs with several agents, a slot for each, against the same slots in-process."""

import enum
import shlex
import sys
import threading
from functools import partial

import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, RemoteError, Unsupported, run_client
from stepwire._cli import main
from stepwire.gym import BridgeEnv, BridgePool, BridgeVectorEnv
from stepwire.launch import Command, Launcher, Local
from tests.helpers.agents import SCOUT_ENDS_AT, Skirmish, Slots, in_process_vec_env, unlike
from tests.helpers.faults import Client, kill
from tests.helpers.support import (
    ROOT,
    STEPWIRE,
    address,
    assert_same,
    log_rows,
    pids,
    until,
    weights,
)
from tests.helpers.threads import Threads

SKIRMISH = "tests.helpers.agents:Skirmish"


def actions_for(size):
    random = np.random.default_rng(0)
    while True:
        yield random.integers(3, size=size)


def assert_reset(server, slots, seed):
    batch, rows = server.reset(seed), slots.reset(seed)
    assert_same(batch.observations, slots.batch([seen for seen, _ in rows]))
    assert batch.infos == {slot: info for slot, (_, info) in enumerate(rows)}


def assert_steps(server, slots, actions, count):
    for _ in range(count):
        chosen = next(actions)
        batch, (rows, finals) = server.step(chosen), slots.step(chosen)
        seen, rewards, terminated, truncated, infos = zip(*rows, strict=True)
        assert_same(batch.observations, slots.batch(seen))
        assert_same(batch.rewards, np.array(rewards))
        assert (tuple(batch.terminated), tuple(batch.truncated)) == (terminated, truncated)
        assert batch.infos == dict(enumerate(infos))
        assert_same(batch.finals, finals)


def episodes_in(log):
    return sorted((slot, reward, length) for _, slot, _, reward, length in log_rows(log))


def test_each_agent_has_its_own_rows_and_its_own_episode_in_the_log(link, tmp_path):
    log, slots = tmp_path / "log.csv", Slots(Skirmish, 4)
    options = {"listen": address(link), "verify": True, "episode_log": log}
    with BridgeServer(12, launcher=Threads(Skirmish, 2), **options) as server:
        assert_reset(server, slots, 5)
        assert_steps(server, slots, actions_for(12), 60)
    assert episodes_in(log) == sorted(slots.episodes)
    captains, scouts, reliefs = (
        [length for slot, _, length in slots.episodes if slot % 3 == agent] for agent in range(3)
    )
    assert sum(scouts) < sum(captains) and 0 < len(reliefs) < len(captains)


@pytest.mark.parametrize("replay_from", ["episode", "start"])
def test_a_killed_client_and_a_checkpoint_change_nothing(replay_from, tmp_path):
    log, slots, actions = tmp_path / "log.csv", Slots(Skirmish, 4), actions_for(12)
    options = {"on_client_lost": "replay", "replay_from": replay_from, "episode_log": log}
    with BridgeServer(12, launcher=Local(SKIRMISH, 2), verify=True, **options) as server:
        assert_reset(server, slots, 1)
        assert server.call("call", "promote", [2.0]) == [env.promote(2.0) for env in slots.envs] * 3
        assert_steps(server, slots, actions, 23)
        kill(pids(server)[1])
        assert_steps(server, slots, actions, 10)
        saved = server.state_dict()
        assert any(book["scout"]["end"] for book in slots.books)  # whose length must be saved
    with BridgeServer(12, launcher=Threads(Skirmish, 4), **options) as server:
        server.load_state_dict(saved)
        assert_steps(server, slots, actions, 20)
        assert server.call("get", "promotions") == [1] * 12
    assert episodes_in(log) == sorted(slots.episodes)


def test_a_lost_client_truncates_all_of_its_agents(tmp_path):
    options = {"on_client_lost": "truncate", "episode_log": tmp_path / "log.csv", "verify": True}
    with BridgeServer(6, launcher=Local(SKIRMISH, 2), **options) as server:
        before = server.reset(0)
        kill(pids(server)[0])
        batch = server.step(np.zeros(6, int))
        assert batch.truncated.tolist() == [True] * 3 + [False] * 3
        for slot in range(3):
            assert_same(batch.finals[slot][0]["place"], before.observations["place"][slot])
            assert batch.finals[slot][1] == {"client_lost": True, "alive": False}
        assert [batch.infos[slot]["alive"] for slot in range(3)] == [True, True, False]
        assert log_rows(tmp_path / "log.csv") == []


def test_an_env_that_raises_truncates_all_of_its_agents_and_no_others():
    launcher = Threads([partial(Skirmish, raises_at=2), Skirmish])
    with BridgeServer(6, launcher=launcher, on_env_error="truncate", verify=True) as server:
        server.reset(0)
        server.step(np.zeros(6, int))
        batch = server.step(np.zeros(6, int))
        assert batch.truncated.tolist() == [True] * 3 + [False] * 3 and not batch.episodes
        assert [info["alive"] for _, info in batch.finals.values()] == [False] * 3
        assert all("called off" in info["env_error"] for _, info in batch.finals.values())


def test_under_next_step_and_in_a_pool_an_env_is_reset_as_one(tmp_path):
    log, slots, actions = tmp_path / "log.csv", Slots(Skirmish, 4), actions_for(12)
    with BridgePool(12, batch_size=6, launcher=Threads(Skirmish, 4), episode_log=log) as pool:
        pool.async_reset(seed=3)
        due = {slot: (seen, 0, 0, 0, info) for slot, (seen, info) in enumerate(slots.reset(3))}
        for _ in range(60):
            observations, rewards, terminated, truncated, info = pool.recv()
            ids, chosen = info["env_id"], next(actions)
            for row, slot in enumerate(ids):
                seen, reward, *flags, own = due[slot]
                assert_same(observations["place"][row], seen["place"])
                found = rewards[row], terminated[row], truncated[row], info["alive"][row]
                assert found == (np.float32(reward), *flags, own["alive"])
            for first in ids[::3]:
                if slots.envs[first // 3].agents:
                    rows = slots.step_env(first // 3, chosen)
                else:
                    rows = [(seen, 0, 0, 0, own) for seen, own in slots.reset_env(first // 3)]
                due |= dict(enumerate(rows, first))
            pool.send(chosen[ids], ids)
        pool.recv(), pool.recv()
    assert episodes_in(log) == sorted(slots.episodes) != []


def test_ppo_ends_with_the_in_process_weights_and_maskable_ppo_gets_each_agents_mask(closing):
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    from stepwire.sb3 import BridgeVecEnv
    from tests.helpers.trainers import small

    env = closing(BridgeVecEnv(6, launcher=Threads(Skirmish, 2)))
    settings = {"policy": "MultiInputPolicy", "n_steps": 32, "batch_size": 96, "n_epochs": 1}
    models = [small(PPO, each, **settings) for each in (env, in_process_vec_env(Skirmish, 2))]
    for model in models:
        model.set_random_seed(0)
        model.learn(384)
    assert weights(models[0]) == weights(models[1])

    small(MaskablePPO, env, **settings).learn(192)
    shown = env.reset()["action_mask"].astype(bool)
    shown[[2, 5]] = True  # those have yet to come
    assert_same(np.array(env.env_method("action_masks")), shown)


@pytest.mark.parametrize(
    ("num_envs", "launcher", "sizes"),
    [
        (9, Local(SKIRMISH, 2), [6, 3]),
        (9, Command([*STEPWIRE, "client", SKIRMISH], 2, environ={"PYTHONPATH": str(ROOT)}), [6, 3]),
        (None, Threads([Skirmish] * 2, 2), [3, 3]),
        (6, Threads([Skirmish] * 2, 2), [3, 3]),
    ],
)
def test_a_launcher_gives_each_client_whole_envs(num_envs, launcher, sizes, closing, capfd):
    envs = closing(BridgeVectorEnv(num_envs, launcher=launcher))
    assert [client["num_envs"] for client in envs.server.status()["clients"]] == sizes
    assert_reset(envs.server, Slots(Skirmish, envs.num_envs // 3), 0)
    assert "Told to stop" not in capfd.readouterr().err


def test_a_mask_must_take_whole_envs_and_a_call_reaches_each_env_once(closing):
    envs = closing(BridgeVectorEnv(6, launcher=Threads(Skirmish)))
    envs.reset(seed=0)
    splitting, zeros = np.arange(6) < 4, np.zeros(6, int)
    with pytest.raises(ValueError, match="splits an env: slots 3-5 are its agents"):
        envs.step(zeros, splitting)
    with pytest.raises(ValueError, match="splits an env"):
        envs.reset(options={"reset_mask": splitting})
    envs.step(zeros, np.arange(6) < 3)
    assert envs.render() == ("time 1",) * 3 + ("time 0",) * 3
    assert envs.call("promote", 2.0) == (1,) * 6
    envs.set_attr("level", [1, 1, 1, 2, 2, 2])
    with pytest.raises(RemoteError, match="agents of one env share its 'level'"):
        envs.set_attr("level", list(range(6)))
    assert envs.get_attr("level") == (1, 1, 1, 2, 2, 2)
    with pytest.raises(Unsupported, match="several agents"):
        envs.server.step_chunk(np.zeros((6, 2), int))


def renamed(ids):
    env = Skirmish()
    env.possible_agents, env.sizes = ids, dict.fromkeys(ids, 2)
    return env


Side = enum.Enum("Side", "RED BLUE")


class Nameless(Skirmish):
    def __init__(self):
        super().__init__()
        del self.possible_agents


class InTurns(Skirmish):
    def agent_iter(self):
        yield from self.agents


@pytest.mark.parametrize(
    ("num_envs", "env", "advice"),
    [
        (3, unlike, "differ in their spaces.*pad_observations_v0.*BridgeParallelEnv"),
        (1, Skirmish, "Make num_envs a multiple of 3, such as 3"),
        (4, Skirmish, "Make num_envs a multiple of 3"),
        (3, [Skirmish] * 3, "For these factories, make it 9 or leave it out"),
        (3, partial(renamed, [*Side, "relief"]), "Make its possible_agents text, numbers or"),
        (3, Nameless, "set possible_agents"),
        (3, InTurns, "turn-based AECEnv.*aec_to_parallel"),
        (6, [Skirmish, unlike], "differ in their possible_agents, or in those agents' spaces"),
    ],
)
def test_what_cannot_be_served_gets_advice(num_envs, env, advice):
    with pytest.raises(BridgeError, match=advice):
        BridgeVectorEnv(num_envs, launcher=Threads(env))


def test_the_adapter_for_one_plain_env_names_the_one_for_agents():
    with pytest.raises(BridgeError, match=r"use stepwire\.pettingzoo\.BridgeParallelEnv"):
        BridgeEnv(launcher=Threads(Skirmish))


@pytest.mark.parametrize("ids", [np.arange(3), range(3), [("red", 0), ("red", 1), ("blue", 0)]])
def test_possible_agents_may_be_any_sequence_of_plain_keys(ids):
    with BridgeServer(3, launcher=Threads(partial(renamed, ids))) as server:
        server.wait()
        assert server._run.seats()[0].client.agents.ids == list(ids)


class Stragglers(Launcher):
    """Six clients for six slots at first, of which only those that begin an env are quick."""

    started_for = ()

    def start(self, plan):
        self.started_for += (plan.slots_per_env,)
        if plan.slots_per_env == 1:
            plan.shares(6)
        return Threads(Skirmish, 2).start(plan)


def test_clients_that_cut_an_env_are_started_again_even_if_the_others_fill_the_run():
    launcher = Stragglers()
    with BridgeServer(6, launcher=launcher) as server:
        assert_reset(server, Slots(Skirmish, 2), 0)
    assert launcher.started_for == (1, 3)


def test_a_misplaced_stranger_does_not_keep_a_lost_client_from_being_replaced():
    options = {"on_client_lost": "replay", "listen": address("ws"), "token": "a" * 32}
    slots, actions = Slots(Skirmish, 1), actions_for(3)
    with BridgeServer(3, launcher=Local(SKIRMISH, 1), **options) as server:
        assert_reset(server, slots, 0)
        with pytest.raises(BridgeError, match="Make it a multiple of 3"):
            run_client(Skirmish, connect=server.addresses[0], first_slot=1, token="a" * 32)
        kill(*pids(server))
        assert_steps(server, slots, actions, 3)


def test_a_client_that_leaves_before_the_run_binds_no_later_one(client):
    with BridgeServer(6, listen=address("ws")) as server:
        first = client(SKIRMISH, server.addresses[0])
        until(lambda: server.status()["clients"])
        first.terminate()
        until(lambda: not server.status()["clients"])
        Client("CartPole-v1", server.addresses[0], num_envs=6)
        assert server.reset(0).observations.shape == (6, 4)


def test_a_step_that_fails_logs_each_agents_own_episode_of_the_envs_before(tmp_path):
    log, seeds = tmp_path / "log.csv", [SCOUT_ENDS_AT[2]] * 6
    launcher = Threads([Skirmish, partial(Skirmish, raises_at=4)])
    with BridgeServer(6, launcher=launcher, episode_log=log) as server:
        server.reset(seeds)
        with pytest.raises(RemoteError, match="called off"):
            for _ in range(4):
                server.step(np.zeros(6, int))
    assert [(slot, length) for slot, _, length in episodes_in(log)] == [(0, 4), (1, 2)]


def test_an_info_that_cannot_be_copied_does_not_stop_the_run():
    def add_to_infos(env, *dicts):
        for info in dicts[4].values():
            info["lock"] = threading.Lock()

    with BridgeServer(3, launcher=Threads(partial(Careless, add_to_infos))) as server:
        server.reset(SCOUT_ENDS_AT[2])
        batch = [server.step(np.zeros(3, int)) for _ in range(4)][-1]
        assert batch.finals[0][1]["time"] == 4 and "lock" not in batch.finals[0][1]


class Delegating(Skirmish):
    """A part of it holds its generator, and draws only after the episode's second step."""

    def __init__(self):
        super().__init__()
        self.parts = [self.rng]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        return super().reset(None, options)

    def step(self, actions):
        if self.time >= 2:
            self.level = self.parts[0].random()
        return super().step(actions)

    def state_dict(self):
        return self.level

    def load_state_dict(self, level):
        self.level = level


def test_a_generator_that_the_env_has_handed_to_its_parts_is_restored():
    slots, actions = Slots(Delegating, 1), actions_for(3)
    with BridgeServer(3, launcher=Threads(Delegating), checkpoints=True) as server:
        assert_reset(server, slots, SCOUT_ENDS_AT[2])
        assert_steps(server, slots, actions, 5)
        saved = server.state_dict()
    with BridgeServer(3, launcher=Threads(Delegating), checkpoints=True) as server:
        server.load_state_dict(saved)
        assert_steps(server, slots, actions, 10)


def test_a_client_that_does_not_fit_the_runs_agents_is_refused(client):
    with BridgeServer(9, listen=address("ws")) as server:
        client(SKIRMISH, server.addresses[0])
        until(lambda: server.status()["clients"])
        for env, options, reason in [
            ("CartPole-v1", {}, "the run's envs have 3 agents, unlike its own"),
            (unlike, {}, "same possible_agents, with the same spaces"),
            (Skirmish, {"first_slot": 4}, "Make it a multiple of 3"),
        ]:
            with pytest.raises(BridgeError, match=reason):
                run_client(env, connect=server.addresses[0], **options)


class Careless(Skirmish):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def step(self, actions):
        result = super().step(actions)
        self.mistake(self, *result)
        return result


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda env, *_: env.agents.append("spy"), "'spy' is in .* but not in its possible_agents"),
        (lambda env, *_: env.agents.remove("captain"), "'captain' has left .* both false"),
        (lambda env, seen, *_: seen.pop("captain"), "'captain' .* has no observation"),
        (lambda env, *dicts: dicts[2].update(captain=True), "'captain' has ended, yet"),
    ],
)
def test_an_env_that_breaks_pettingzoos_contract_stops_the_step(mistake, said):
    with BridgeServer(3, launcher=Threads(partial(Careless, mistake))) as server:
        server.reset(0)
        with pytest.raises(RemoteError, match=said):
            server.step(np.zeros(3, int))


# Our own client, with one line changed.
FAULTY = """
import sys, stepwire._client.apis.parallel as parallel, stepwire._cli
{}
sys.exit(stepwire._cli.main(["client", "tests.helpers.agents:{}", "--num-envs", "6"]))
"""


def check(capsys, monkeypatch, env, fault=""):
    monkeypatch.chdir(ROOT)
    command = shlex.join([sys.executable, "-c", FAULTY.format(fault, env)])
    status = main(["check", "--client", command])
    return status, " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("env", ["Skirmish", "unlike"])
def test_our_client_passes_the_check(capsys, monkeypatch, env):
    status, report = check(capsys, monkeypatch, env)
    assert status == 0 and "passed agents passed" in report, report


def test_the_check_finds_an_agent_whose_end_is_not_told(capsys, monkeypatch):
    fault = "parallel.PaddedEnv._note_end = lambda *_: None"
    status, report = check(capsys, monkeypatch, "Skirmish", fault)
    assert (status, report.count("FAILED")) == (1, 1), report
    assert "FAILED agents Found: the agent in slot" in report
