"""Recordings of real trainers and simulators, and the data sets that Minari loads from them."""

import json
import subprocess
import sys
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from stepwire import Recording
from stepwire._cli import main, replay_flags
from stepwire.sb3 import BridgeVecEnv, Checkpoint, resume
from tests.helpers.envs import Sampler
from tests.helpers.manual import blocks
from tests.helpers.recorded import Painter, assert_lived, diff, frame_stack, in_process, record
from tests.helpers.support import STEPWIRE, assert_same

SPACES = {
    "nested": spaces.Dict(
        camera=spaces.Box(0, 255, (40, 40, 3), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(3), spaces.Text(6), spaces.MultiBinary(2)]),
    ),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
}


def sampler(name="nested"):
    return Sampler(SPACES[name], SPACES["nested"])


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(replay_flags, "unwind_on_sigterm", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def export(run, env, name="runs/test-v0", *flags):
    return main(["export", str(run), env, "--minari", name, *flags])


def texts_in_tuples(value):
    if isinstance(value, dict):
        return {key: texts_in_tuples(value[key]) for key in value}
    return tuple(map(texts_in_tuples, value)) if isinstance(value, (tuple, list)) else value


@pytest.mark.parametrize(
    ("make", "env", "steps"),
    [
        (Painter, "tests.helpers.recorded:Painter", 40),
        (frame_stack, "tests.helpers.recorded:frame_stack", 40),
        (sampler, f"{__name__}:sampler", 20),
        (partial(gymnasium.make, "Hopper-v5"), "Hopper-v5", 80),
        (partial(gymnasium.make, "ale_py:ALE/Breakout-v5"), "ALE/Breakout-v5", 300),
    ],
    ids=["images", "frame stack", "nested", "Hopper", "Breakout"],
)
def test_a_data_set_equals_the_run_in_process(tmp_path, make, env, steps):
    assert export(record(tmp_path / "run.rec", make, steps, count=2), env) == 0
    dataset = minari.load_dataset("runs/test-v0")
    real = [episode for diary in in_process(make, 2, steps) for episode in diary]
    assert dataset.total_episodes == len(real) > 1
    assert dataset.observation_space == make().observation_space
    for loaded, episode in zip(dataset.iterate_episodes(), real, strict=True):
        found = loaded.observations, loaded.actions, loaded.rewards
        found += loaded.terminations, loaded.truncations
        assert_same(texts_in_tuples(found), tuple(episode.values()))


def test_a_seed_is_kept_if_minari_can_hold_it(tmp_path):
    with_seeds = partial(record, make=Painter, steps=30, count=1, clients=1)
    for version, seed in enumerate((7, 2**100)):
        run = with_seeds(tmp_path / f"{version}.rec", seed=seed)
        assert export(run, "tests.helpers.recorded:Painter", f"paint-v{version}") == 0
        (about,) = minari.load_dataset(f"paint-v{version}").storage.get_episode_metadata([0])
        assert about.get("seed") == (7, None)[version]


def test_errors_leave_no_data_set_and_spare_one_that_exists(tmp_path, capsys):
    def refused(*arguments):
        assert export(*arguments) == 1
        return capsys.readouterr().err

    env = "tests.helpers.recorded:Painter"
    run = record(tmp_path / "run.rec", [Painter, partial(Painter, gain=2)], count=2)
    assert "does not repeat slot 1" in refused(run, env)  # after slot 0's were written
    assert minari.list_local_datasets() == {}
    for name in ("../up-v0", "a/b-v0", "unversioned"):
        assert "Minari takes no data set named" in refused(run, env, name)
    assert "no finished episode" in refused(record(tmp_path / "none.rec", Painter, 0), env)
    odd = record(tmp_path / "odd.rec", partial(sampler, "sequence"))
    arguments = f"{__name__}:sampler", "odd-v0", "--env-kwargs", '{"name": "sequence"}'
    assert "cannot store the observation, which is a Sequence" in refused(odd, *arguments)

    assert export(run := record(tmp_path / "good.rec", Painter), env) == 0
    assert "exists already" in refused(run, env)
    assert minari.load_dataset("runs/test-v0").total_episodes


def test_an_env_that_hides_state_is_lived_through_its_whole_history(tmp_path):
    make = partial(gymnasium.make, "BipedalWalker-v3", max_episode_steps=120)
    recording = Recording(record(tmp_path / "run.rec", make, 700, count=2))
    diaries = in_process(make, 2, 700)
    for episode in list(recording.episodes())[-3:]:
        assert_lived(recording.replay(make, [episode]), diaries, 1)


class Glitch(gymnasium.ObservationWrapper):
    """Changes the last bit of one observation in slot 2."""

    def __init__(self, env, at):
        super().__init__(env)
        self.left = at

    def reset(self, *, seed=None, options=None):
        self.left = self.left if seed in (None, 2) else -1
        return self.env.reset(seed=seed, options=options)

    def observation(self, observation):
        self.left -= 1
        return observation if self.left else np.nextafter(observation, np.float32(9))


def train(path, steps, glitch=-1, wrong_action=-1, **options):
    """PPO in four slots. The last two arguments count the steps of one slot."""

    class Meddling(BridgeVecEnv):
        taken = 0

        def step_async(self, actions):
            self.taken += 1
            super().step_async(actions ^ ((np.arange(4) == 1) & (self.taken == wrong_action)))

    env = make_vec_env(
        "CartPole-v1",
        4,
        seed=0,
        wrapper_class=partial(Glitch, at=glitch),
        vec_env_cls=Meddling,
        vec_env_kwargs={"recording": path, **options},
    )
    PPO("MlpPolicy", env, n_steps=250, batch_size=1000, n_epochs=2, seed=0).learn(steps)
    env.close()
    return path


def test_diff_finds_one_action_and_one_observation_in_runs_of_ppo(tmp_path, steps=4000):
    usual, late = train(tmp_path / "usual.rec", steps), steps // 4 - 10
    others = {
        (None, None, None): train(tmp_path / "again.rec", steps, listen="ws://127.0.0.1:0"),
        (late, 1, "action"): train(tmp_path / "action.rec", steps, wrong_action=late),
        (late, 2, "observation"): train(tmp_path / "observation.rec", steps, glitch=late),
    }
    for (step, slot, what), other in others.items():
        done = subprocess.run([*STEPWIRE, "diff", usual, other, "--json"], capture_output=True)
        assert json.loads(done.stdout) == {
            "same": not step,
            "step": step,
            "slot": slot,
            "what": what,
        }
        assert done.returncode == bool(step)
    assert export(usual, "CartPole-v1") == 0


def test_a_resumed_sb3_run_has_the_recording_of_one_that_was_not_stopped(tmp_path, capsys):
    def make(name):
        options = {"recording": tmp_path / name, "checkpoints": True}
        return make_vec_env("CartPole-v1", 2, 0, vec_env_cls=BridgeVecEnv, vec_env_kwargs=options)

    for name, steps in ("whole.rec", 512), ("run.rec", 384):
        model = PPO("MlpPolicy", make(name), n_steps=64, n_epochs=1, seed=0)
        model.learn(steps, Checkpoint(saved := tmp_path / f"{name}.zip", 256))
        model.env.close()
    model = resume(PPO, saved, env := make("run.rec"))
    assert model.num_timesteps == 256
    model.learn(256, Checkpoint(saved, 256), reset_num_timesteps=False)
    env.close()
    assert diff(tmp_path / "whole.rec", tmp_path / "run.rec", capsys) is None


def test_the_manual_s_examples(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    recording, reading = blocks("recordings.md", "python")
    assert run(sys.executable, "-c", recording).returncode == 0
    comparing, *others = "".join(blocks("recordings.md", "sh")).splitlines()
    assert [run(*STEPWIRE, *comparing.split()[1:]).stdout] == blocks("recordings.md", "text")
    for line in others:
        assert (done := run(*STEPWIRE, *line.split()[1:])).returncode == 0, done.stderr
    assert len(list(tmp_path.glob("*.mp4"))) == 3
    assert (tmp_path / "videos/a-slot-2-episode-5.mp4").exists()
    assert minari.load_dataset("cartpole/random-v0").total_episodes > 20
    assert run(sys.executable, "-c", reading).stdout.count("\n") > 1
