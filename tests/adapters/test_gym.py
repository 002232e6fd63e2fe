"""What people put on top of a Gymnasium VectorEnv gives what it gives on SyncVectorEnv."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from stepwire import BridgeError
from stepwire.gym import BridgeVectorEnv, NormalizeObservation, PlugRLVectorEnv
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import assert_same, log_rows
from tests.helpers.threads import Threads
from tests.helpers.trainers import Costly, Gadget, plugrl_server, rollout

SAME, NEXT, DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED
GADGETS = [partial(Gadget, length, reward=length / 10) for length in (2, 3, 4)]
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NAMED = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2,)))


@pytest.fixture
def bridge(closing):
    def make(factories, mode=SAME, kind=BridgeVectorEnv, **options):
        return closing(kind(launcher=Threads(factories, 2), autoreset_mode=mode, **options))

    return make


def test_calls_give_what_sync_vector_env_gives(bridge):
    def run(env):
        env.reset(seed=4)
        env.set_attr("length", [5, 6, 7])  # beneath the wrapper, where echo finds it
        env.set_attr("fresh", np.arange(3))
        with pytest.raises(ValueError, match="3"):
            env.set_attr("length", [1, 2])
        with pytest.raises(AttributeError, match="absent"):
            env.call("absent")
        return [
            [env.call("echo", 1, key=(2,)), env.get_attr("echo"), env.call("length")],
            [env.get_attr("fresh"), env.render(), env.render_mode, env.metadata],
            [env.np_random_seed, [each.bit_generator.state for each in env.np_random]],
        ]

    factories = [lambda: gymnasium.wrappers.TimeLimit(Gadget(), 9)] * 3
    env = bridge(factories, NEXT)
    assert_same(run(env), run(SyncVectorEnv(factories)))
    with pytest.raises(BridgeError, match="underscore"):
        env.get_attr("_max_episode_steps")


WRAPPERS = {
    "ClipAction": (None, {}),
    "RescaleAction": (None, {"min_action": 0.0, "max_action": 4.0}),
    "TransformAction": (None, {"func": np.negative}),
    "ClipReward": (None, {"min_reward": -0.5, "max_reward": 0.5}),
    "NormalizeReward": (None, {}),
    "TransformReward": (None, {"func": np.tanh}),
    "DictInfoToList": (None, {}),
    "NormalizeObservation": (None, {}),
    "TransformObservation": (None, {"func": np.negative}),
    "RescaleObservation": (None, {"min_obs": 0.0, "max_obs": 1.0}),
    "DtypeObservation": (None, {"dtype": np.float64}),
    "ReshapeObservation": (None, {"shape": (1, 3)}),
    "GrayscaleObservation": (IMAGE, {}),
    "ResizeObservation": (IMAGE, {"shape": (4, 4)}),
    "FlattenObservation": (NAMED, {}),
    "FilterObservation": (NAMED, {"filter_keys": ["b"]}),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_vector_wrapper_works_as_on_sync_vector_env(bridge, name):
    space, arguments = WRAPPERS[name]
    factories, wrap = [partial(Sampler, space)] * 3, partial(getattr(wrappers, name), **arguments)
    # Gymnasium's observation wrappers refuse SAME_STEP, on any vector env.
    for mode in [NEXT] if name.endswith("Observation") else [NEXT, SAME]:
        local = SyncVectorEnv(factories, autoreset_mode=mode)
        assert_same(rollout(wrap(bridge(factories, mode))), rollout(wrap(local)))


def test_vector_wrappers_work_on_a_plugrl_client(closing):
    def run(env):
        env = wrappers.RecordEpisodeStatistics(env)
        steps = rollout(wrappers.NormalizeReward(NormalizeObservation(env)), 60)[1:]
        return [step[:4] for step in steps], list(env.return_queue)

    local = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2, autoreset_mode=SAME)
    ours = run(closing(BridgeVectorEnv(plugrl_server("CartPole-v1", 2, 0))))
    assert_same(ours, run(local))
    assert ours[1]


def test_a_plugrl_client_can_leave_its_resets_to_the_trainer(closing):
    env = closing(BridgeVectorEnv(plugrl_server("CartPole-v1", 2, 0), autoreset_mode=DISABLED))
    local = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2, autoreset_mode=DISABLED)
    ours, theirs = ([result[:-1] for result in rollout(each, 60)] for each in (env, local))
    assert_same(ours, theirs)
    assert len(ours) > 61  # so there were resets on the way


def test_record_video_films_the_envs(bridge, tmp_path):
    def run(env):
        folder = tmp_path / type(env).__name__
        recorder = wrappers.RecordVideo(env, str(folder), step_trigger=lambda step: step == 0)
        rollout(recorder, 3)
        recorder.close()
        return [video.read_bytes() for video in folder.glob("*.mp4")]

    (video,) = run(bridge(GADGETS, NEXT))
    assert [video] == run(SyncVectorEnv(GADGETS))


@pytest.mark.parametrize("mode", [SAME, NEXT])
@pytest.mark.parametrize("source", ["wrapper", "option", "alias"])
def test_episode_statistics_equal_the_episode_log(bridge, tmp_path, mode, source):
    options = {"option": {"episode_stats": True}, "alias": {"kind": PlugRLVectorEnv}}
    env = bridge(GADGETS, mode, episode_log=tmp_path / "log", **options.get(source, {}))
    env = wrappers.RecordEpisodeStatistics(env) if source == "wrapper" else env
    found = []
    for step, (_, _, terminated, _, infos) in enumerate(rollout(env)[1:], 1):
        assert ("episode" in infos) == terminated.any()
        for slot in np.flatnonzero(infos.get("_episode", [])):
            reward, length, seconds = (infos["episode"][key][slot] for key in "rlt")
            found.append((step, slot, round(reward, 6), length))
            assert seconds > 0
    assert found == [(step, slot, *rest) for step, slot, _, *rest in log_rows(tmp_path / "log")]
    assert {row[1:] for row in found} == {(0, 0.4, 2), (1, 0.9, 3), (2, 1.6, 4)}


def test_episode_stats_survive_partial_resets_and_suit_dict_info_to_list(bridge):
    env = wrappers.DictInfoToList(bridge(GADGETS, DISABLED, episode_stats=True))
    infos = [result[-1] for result in rollout(env, 4)]
    lengths = [[each[slot]["episode"]["l"] for each in infos if each[slot]] for slot in range(3)]
    assert lengths == [[2, 2], [3], [4]]


def test_episode_stats_move_an_env_s_own_episode_aside(bridge):
    env = bridge([partial(Costly, 5)] * 2, NEXT, episode_stats=True)
    infos = [result[-1] for result in rollout(env, 3)[1:]]
    assert ["episode" in each for each in infos] == [False, False, True]
    assert infos[2]["episode"]["l"].tolist() == [3, 3]
    assert infos[2]["client_episode"].tolist() == [5, 5]


def scaled(observation, counted):
    """By the statistics of everything counted, after RunningMeanStd's slight prior."""
    data = np.concatenate(counted, dtype=float)
    weight = len(data) + 1e-4
    mean = data.sum(0) / weight
    variance = ((data**2).sum(0) + 1e-4) / weight - mean**2
    return pytest.approx(np.clip((observation - mean) / np.sqrt(variance + 1e-8), -1.5, 1.5), 1e-4)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_normalize_observation_counts_each_observation_once(bridge, mode):
    raw = bridge([Sampler] * 3, mode)
    env = NormalizeObservation(bridge([Sampler] * 3, mode), clip=1.5)
    counted, finals = [raw.reset(seed=0)[0]], 0
    assert env.reset(seed=0)[0] == scaled(counted[0], counted)
    for step in range(20):
        actions, mask = np.zeros((3, 3)), np.array([True, step % 2 == 0, step % 3 == 0])
        plain, _, terminated, truncated, plain_infos = raw.step(actions, mask)
        seen, *_, infos = env.step(actions, None if mask.all() else mask)
        counted.append(plain[mask])
        assert seen == scaled(plain, counted)
        assert seen in env.observation_space
        for slot in np.flatnonzero(infos.get("_final_obs", [])):
            assert infos["final_obs"][slot] == scaled(plain_infos["final_obs"][slot], counted)
            finals += 1
        if mode is DISABLED and (ended := terminated | truncated).any():
            plain = raw.reset(options={"reset_mask": ended})[0]
            counted.append(plain[ended])
            assert env.reset(options={"reset_mask": ended})[0] == scaled(plain, counted)
    assert (finals > 0) == (mode is SAME)


def test_normalize_observation_can_be_frozen_and_checks_its_arguments(bridge):
    env = NormalizeObservation(bridge([Counter] * 2))
    rollout(env, 2)
    env.update_running_mean, count = False, env.obs_rms.count
    assert_same(rollout(env), rollout(env))
    assert env.obs_rms.count == count
    with pytest.raises(ValueError, match="clip"):
        NormalizeObservation(env, clip=-1)
    with pytest.raises(TypeError, match="needs a Box"):
        NormalizeObservation(bridge([partial(Sampler, NAMED)] * 2))
