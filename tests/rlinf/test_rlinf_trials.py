"""Which trials a run meets, and what it reports of their success."""

import functools
import itertools

import numpy as np
import pytest

from stepwire.rlinf import PlugRLEnv, RLinfEnv
from stepwire.rlinf._config import Config
from stepwire.rlinf._seeds import Seeds
from tests.helpers import plugrl_client
from tests.helpers.envs import Counter
from tests.helpers.threads import Threads
from tests.helpers.trials import LIMIT, FlyBy, in_process

# As in RLinf's LIBERO configs.
EVALUATION = {
    "is_eval": True,
    "ignore_terminations": True,
    "use_fixed_reset_state_ids": True,
    "max_episode_steps": LIMIT,
}


@pytest.fixture
def make(closing):
    def make(env=FlyBy, num_envs=2, offset=0, instances=1, **cfg):
        return closing(RLinfEnv({"launcher": Threads(env), **cfg}, num_envs, offset, instances))

    return make


def forward(env, length):
    return env.chunk_step(np.ones((env.num_envs, length, 1), np.float32))


def trials(env, rounds, length):
    """Each finished episode's first observation, and its success as RLinf's worker reads it."""
    starts, found = env.reset()[0]["states"].tolist(), []
    for _ in range(rounds * LIMIT // length):
        observations, _, terminations, truncations, infos = forward(env, length)
        for slot in (terminations | truncations)[:, -1].nonzero().flatten().tolist():
            won = infos[-1]["final_info"]["episode"]["success_once"][slot].item()
            found.append((tuple(starts[slot]), won))
            starts[slot] = observations[-1]["states"][slot].tolist()
    return found


@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("fixed", [True, False])
def test_each_evaluation_meets_the_same_distinct_trials_on_all_ranks(make, length, fixed):
    cfg = {**EVALUATION, "use_fixed_reset_state_ids": fixed, "seed": 7, "verify": True}
    ranks = [make(offset=rank, instances=2, **cfg) for rank in range(2)]
    expected = sorted(map(in_process, range(7, 27)))
    assert len(set(expected)) == 20 and 5 < sum(won for _, won in expected) < 15
    for _ in range(2):
        assert sorted(trial for env in ranks for trial in trials(env, 5, length)) == expected


def test_an_env_s_trials_do_not_depend_on_when_the_others_finish(make):
    env = make(functools.partial(FlyBy, True), **{**EVALUATION, "ignore_terminations": False})
    found = trials(env, 12, 2)
    own = [list(map(in_process, range(slot, 99, 2))) for slot in range(2)]
    met = [[trial for trial in found if trial in each] for each in own]
    assert len(met[0]) != len(met[1]) and len(met[0]) + len(met[1]) == len(found)
    assert met == [each[: len(part)] for each, part in zip(own, met, strict=True)]


def test_an_evaluation_without_auto_reset_has_new_trials_in_each_of_its_epochs(make):
    env, seeds = make(Counter, is_eval=True, auto_reset=False, rollout_epoch=3), []
    for _ in range(2 * 3):
        env.reset()
        seeds += env.server.call("get", "last_seed")
        env.update_reset_state_ids()
    assert seeds == [*range(6)] * 2


@pytest.mark.parametrize("auto_reset", [True, False])
def test_ordered_ids_count_up_through_training(make, auto_reset):
    cfg = {"use_ordered_reset_state_ids": True, "group_size": 2, "auto_reset": auto_reset}
    env, seeds = make(Counter, 4, seed=10, **cfg), []
    env.reset()
    for _ in range(3):
        seeds.append(env.server.call("get", "last_seed"))
        forward(env, 3)
        if not auto_reset:
            env.update_reset_state_ids()
            env.reset()
    assert seeds == [[10, 10, 11, 11], [12, 12, 13, 13], [14, 14, 15, 15]]


def test_training_with_fixed_ids_draws_new_ones_for_each_episode(make):
    env, seeds = make(Counter, use_fixed_reset_state_ids=True, seed=4), []
    env.reset()
    for _ in range(4):
        seeds += env.server.call("get", "last_seed")
        forward(env, 3)
    assert seeds[:2] == [4, 5] and len(set(seeds)) == 8 and min(seeds[2:]) > 10**9


@pytest.mark.parametrize("key", ["use_fixed_reset_state_ids", "use_ordered_reset_state_ids"])
def test_no_id_comes_twice_in_a_long_run(key):
    """So many that ids drawn at random from 31 bits would, nine times in ten."""
    used, generator = [], np.random.default_rng(0)
    for rank in range(4):
        seeds = Seeds(Config({key: True}, 500, rank, 4), can_seed_autoresets=True)
        used += seeds.for_reset()
        for number in range(100):
            offered, ended = seeds.for_autoreset(), np.flatnonzero(generator.random(500) < 0.5)
            used += [offered[slot] for slot in ended]
            seeds.used(ended.tolist())
            if number % 30 == 0:
                seeds.update()
    assert len(set(used)) == len(used) > 100_000 and 0 <= min(used) <= max(used) < 2**31


class Scripted(Counter):
    """Succeeds at the steps in `wins`, and terminates from step `length` on."""

    def __init__(self, wins, length, key="is_success"):
        super().__init__(length)
        self.wins, self.key = wins, key

    def step(self, action):
        return *super().step(action)[:4], {self.key: self.t in self.wins}


def first_episode(env, length):
    infos = env.reset()[1]
    while "final_info" not in infos:
        infos = forward(env, length)[4][-1]
    episode = infos["final_info"]["episode"]
    return episode["success_once"].item(), episode["success_at_end"].item()


@pytest.mark.parametrize(
    ("wins", "once", "at_end"), [([2], True, False), ([6], True, True), ([7, 8], False, False)]
)
def test_success_counts_at_each_sub_step_of_the_episode_and_at_no_later_one(
    make, wins, once, at_end
):
    env = make(functools.partial(Scripted, wins, 6), 1)
    assert [first_episode(env, length) for length in (1, 4, 8)] == [(once, at_end)] * 3


def test_an_episode_s_success_stands_while_its_env_is_stepped_on(make):
    env = make(functools.partial(Scripted, [2], 2), 1, auto_reset=False)
    env.reset()
    for _ in range(2):
        episode = forward(env, 4)[4][-1]["episode"]
        assert episode["success_once"].item() and episode["success_at_end"].item()


def test_the_config_can_name_the_key_for_success(make):
    solver = functools.partial(Scripted, [2], 6, "solved")
    assert first_episode(make(solver, 1, success_keys="solved"), 4) == (True, False)
    env = make(functools.partial(Scripted, [2], 6), 1, success_keys=[], is_eval=True)
    env.reset()
    assert "success_once" not in forward(env, 4)[4][-1]["episode"]


@pytest.mark.parametrize(
    ("says", "figures"), [("episode", (True, False)), ("is_step_success", (True, True))]
)
def test_a_plugrl_client_s_success_inside_a_chunk_counts(closing, monkeypatch, says, figures):
    """Its env's episode ends at the third of four sub-steps."""
    kind = plugrl_client.Batch
    step, episodes = kind.step, itertools.count()

    def succeed_at_first(self, chunk):
        feedback, ended = step(self, chunk)
        info, won = feedback["data"]["info"], np.array([next(episodes) == 0])
        info.update({says: {**info["episode"], "s": won} if says == "episode" else won})
        return feedback, ended

    monkeypatch.setattr(kind, "step", succeed_at_first)
    cfg = {"port": 0, "action_dim": 2, "action_horizon": 4, "state_keys": "t", "timeout": 30}
    env = closing(PlugRLEnv(cfg))
    plugrl_client.start_client(env.port, plugrl_client.Probe(0))
    env.reset()
    for expected in (figures, (False, False)):
        episode = env.chunk_step(np.zeros((1, 4, 2)))[4][-1]["final_info"]["episode"]
        assert (episode["success_once"].item(), episode["success_at_end"].item()) == expected
