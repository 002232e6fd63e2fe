"""Episode ends, masks, and what the log makes of them."""

import signal
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from stepwire import BridgeError, BridgeServer
from stepwire.gym import BridgeEnv, BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import address, assert_same, log_rows
from tests.helpers.threads import Threads

ONE = np.zeros((1, 1), np.float32)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "episodes.csv"


def test_a_counter_that_ends_at_3_shows_3_and_then_0(link, closing):
    options = {"listen": address(link), "autoreset_mode": "SameStep"}
    env = closing(BridgeVectorEnv(1, launcher=Threads(Counter), **options))
    env.reset()
    steps = [env.step(ONE) for _ in range(4)]
    assert [step[0].item() for step in steps] == [1, 2, 0, 1]
    assert steps[2][4]["final_obs"][0].item() == 3


@pytest.mark.parametrize(
    ("mode", "ends"), [("SameStep", [3, 6]), ("NextStep", [3, 7]), ("Disabled", [3, 6])]
)
def test_truncated_three_step_episodes_are_logged_alike_under_each_mode(closing, log, mode, ends):
    launcher = Threads(partial(Counter, 3, False, True, 0.1))
    env = closing(BridgeVectorEnv(1, launcher=launcher, autoreset_mode=mode, episode_log=log))
    env.reset()
    for _ in range(7):
        if env.step(ONE)[3][0] and mode == "Disabled":
            env.reset()
    assert log_rows(log) == [(ends[0], 0, 1, 0.3, 3), (ends[1], 0, 2, 0.3, 3)]


@pytest.mark.parametrize(("terminated", "truncated"), list(product([False, True], repeat=2)))
def test_every_pair_of_flags_survives_every_adapter(closing, terminated, truncated):
    launcher = Threads(partial(Counter, 1, terminated, truncated))
    vector, single, sb3 = (
        closing(kind(num_envs=1, launcher=launcher))
        for kind in (BridgeVectorEnv, BridgeEnv, BridgeVecEnv)
    )
    for env in (vector, single, sb3):
        env.reset()
    assert [flag.item() for flag in vector.step(ONE)[2:4]] == [terminated, truncated]
    assert single.step(ONE[0])[2:4] == (terminated, truncated)
    _, _, dones, (info,) = sb3.step(ONE)
    assert dones.item() is (terminated or truncated)
    assert info["TimeLimit.truncated"] is (truncated and not terminated)


def test_the_log_counts_neither_a_cut_episode_nor_steps_after_an_end(closing, log):
    env = closing(BridgeEnv(launcher=Threads(Counter), episode_log=log))
    for steps in (2, 5, 3):
        env.reset()
        for _ in range(steps):
            env.step(ONE[0])
    assert log_rows(log) == [(5, 0, 1, 3.0, 3), (10, 0, 2, 3.0, 3)]


def test_a_trainer_that_changes_the_rewards_does_not_change_the_log(closing, log):
    server = closing(BridgeServer(1, launcher=Threads(Counter), episode_log=log))
    server.reset()
    for _ in range(3):
        server.step(ONE).rewards[:] = 99
    assert log_rows(log) == [(3, 0, 1, 3.0, 3)]


@pytest.mark.parametrize("variable", ["STEPWIRE_EPISODE_LOG", "PLUGRL_BRIDGES_EPISODE_LOG"])
def test_a_killed_run_s_log_is_continued_under_one_header(spawn, log, variable):
    script = """if True:
        import os
        from stepwire import BridgeServer
        from stepwire.launch import Local
        server = BridgeServer(1, launcher=Local("tests.helpers.envs:Counter"))
        server.reset()
        for _ in range(4):
            server.step([[0.0]])
        os.kill(os.getpid(), 9)
    """
    for _ in range(2):
        trainer = spawn(sys.executable, "-c", script, **{variable: str(log)})
        assert trainer.wait() == -signal.SIGKILL
    assert log_rows(log) == [(3, 0, 1, 3.0, 3), (6, 0, 2, 3.0, 3)]


@pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
def test_a_masked_step_leaves_the_other_slots_untouched(link, closing, log, mode):
    options = {"listen": address(link), "episode_log": log, "verify": True}
    env = closing(BridgeVectorEnv(3, launcher=Threads(Sampler, 2), autoreset_mode=mode, **options))
    local, random = [Sampler() for _ in range(3)], np.random.default_rng(0)
    seen = [each.reset(seed=seed)[0] for each, seed in zip(local, (4, 4, 5), strict=True)]
    assert_same(env.reset(seed=[4, 4, 5])[0], np.array(seen))
    over, earned, rows = np.zeros(3, bool), [[], [], []], []
    for step in range(1, 60):
        if mode == AutoresetMode.DISABLED and over.all():
            seen = [each.reset()[0] for each in local]
            env.reset()
            over[:] = False
        mask = (random.random(3) < 0.6) & ~(over & (mode == AutoresetMode.DISABLED))
        actions = env.action_space.sample()
        rewards, flags = np.zeros(3), np.zeros((2, 3), bool)
        for slot in np.flatnonzero(mask).tolist():
            if not over[slot]:
                seen[slot], rewards[slot], *flags[:, slot], _ = local[slot].step(actions[slot])
                earned[slot].append(rewards[slot])
                over[slot] = flags[:, slot].any()
                if over[slot]:
                    rows.append((step, slot, round(sum(earned[slot]), 6), len(earned[slot])))
                    earned[slot] = []
                if not over[slot] or mode != AutoresetMode.SAME_STEP:
                    continue
            seen[slot], over[slot] = local[slot].reset()[0], False
        *outcome, infos = env.step(actions, mask=mask)
        assert_same(outcome, [np.array(seen), rewards, *flags])
        assert not any(column[~mask].any() for key, column in infos.items() if key[0] == "_")
    assert_same(env.get_attr("history"), tuple(each.history for each in local))
    assert len(rows) > 10
    assert [(*row[:2], *row[3:]) for row in log_rows(log)] == rows


@pytest.mark.parametrize("mask", [[1, 0], [True], np.array([0, 1]), "ab"])
def test_a_mask_must_be_a_bool_for_each_slot(closing, mask):
    env = closing(BridgeVectorEnv(2, launcher=Threads(Counter)))
    env.reset()
    with pytest.raises(ValueError, match=r"bool array of shape \(2,\)"):
        env.step(np.zeros((2, 1)), mask=mask)
    assert env.get_attr("steps") == (0, 0)


def test_stepping_an_ended_slot_with_autoreset_disabled_says_what_to_do(closing):
    launcher = Threads([Counter, partial(Counter, 1)])
    env = closing(BridgeVectorEnv(launcher=launcher, autoreset_mode=AutoresetMode.DISABLED))
    env.reset()
    env.step(np.zeros((2, 1)))
    with pytest.raises(BridgeError, match=r"slot 1 has ended.*reset_mask"):
        env.step(np.zeros((2, 1)))
    options = {"reset_mask": np.array([False, True]), "level": 2}
    env.reset(options=options)
    assert list(options) == ["reset_mask", "level"]
    assert env.get_attr("last_options") == (None, {"level": 2})


def test_each_slot_can_have_its_own_options(closing):
    env = closing(BridgeVectorEnv(3, launcher=Threads(Counter, 2)))
    env.reset(seed=[np.int64(3), None, 1 << 70], options=[{"task": "a"}, None, {"task": "c"}])
    assert_same(env.get_attr("last_seed"), (3, None, 1 << 70))
    assert env.get_attr("last_options") == ({"task": "a"}, None, {"task": "c"})


def test_a_reset_made_through_a_call_starts_the_episode_again(closing, log):
    env = closing(BridgeVecEnv(1, launcher=Threads(Counter), episode_log=log))
    env.reset()
    for step in range(5):
        if step == 2:
            env.env_method("reset")
        env.step(ONE)
    assert log_rows(log) == [(5, 0, 1, 3.0, 3)]
