"""A resumed `learn` restores its callbacks, their envs and their files.

More kinds of env and algorithm, and real kills, are in tests/heavy/test_resumed_projects.py.
"""

import collections
import contextlib
import csv
import dataclasses
import enum
import gc
import importlib
import itertools
import random
import socket
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import (
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EveryNTimesteps,
    ProgressBarCallback,
    StopTrainingOnNoModelImprovement,
)
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from torch.utils.tensorboard import SummaryWriter

from stepwire import BridgeError, Diverged
from stepwire.sb3 import Checkpoint, resume
from tests.helpers.projects import (
    SHORT,
    KillAt,
    Killed,
    Passive,
    Script,
    evaluation,
    files,
    noisy,
    seeded,
)
from tests.helpers.resuming import PENDULUM
from tests.helpers.support import assert_same, weights
from tests.helpers.trainers import small

pytestmark = pytest.mark.filterwarnings(
    "ignore:Training and eval env", "ignore:rich is experimental"
)


@pytest.fixture(autouse=True)
def dead_runs_files():
    """A stopped run closes no file, as a killed one would not. None is left for a later test."""
    yield
    gc.collect()


def usual_project(out, model):
    held_out = VecNormalize(VecMonitor(DummyVecEnv([SHORT]), f"{out}/eval"), training=False)
    held_out.seed(1)
    patience = StopTrainingOnNoModelImprovement(100)
    periodic = CheckpointCallback(10, out / "models", save_vecnormalize=True)
    nested = CallbackList([EveryNTimesteps(22, CheckpointCallback(1, out, "nested")), periodic])
    evaluating = evaluation(held_out, out, None, patience)
    return [evaluating, nested], lambda: (
        (evaluating.best_mean_reward, patience.no_improvement_evals),
        held_out.episode_count,
    )


USUAL = Script(
    usual_project,
    settings=lambda out: {"n_steps": 8, "tensorboard_log": str(out / "tb")},
    wrap=lambda env, out: VecNormalize(VecMonitor(env, f"{out}/train")),
    learn={"log_interval": 3},
)


def test_the_best_model_and_all_logs_are_those_of_an_undisturbed_run(tmp_path):
    ours, theirs = USUAL.ends(tmp_path, stops=(14, 60, 40, 126))
    assert ours == theirs
    assert {"best_model.zip", "evaluations.npz", "tb/A2C_0", "eval.monitor.csv"} < set(ours)


def test_what_the_dead_run_wrote_after_its_checkpoint_is_set_aside(tmp_path):
    USUAL._replace(every=1000).stop(tmp_path / "ours", 120)
    (tmp_path / "ours/out/evaluations.npz").write_bytes(b"torn")
    later = (tmp_path / "ours/out/models/rl_model_100_steps.zip").read_bytes()
    (tmp_path / "ours/out/tb/A2C_7").mkdir()  # another run's, which SB3 would go on in
    short = USUAL._replace(total=16)
    short.run(tmp_path / "ours")
    short.run(tmp_path / "theirs", in_process=True)
    assert (tmp_path / "ours/out/models/rl_model_100_steps.zip.undone").read_bytes() == later
    for path in tmp_path.rglob("*.undone"):
        path.unlink()
    assert files(tmp_path / "ours/out") == files(tmp_path / "theirs/out")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


LEVELS = [{"g": 10.0}, {"g": 5.0}, {"g": 2.0}]
totals = collections.Counter()
calls = 0


class Hoarder(Passive):
    """Keeps its state in many ways, and each of them decides the gravity."""

    made = 0

    def __init__(self, history, tally, model):
        super().__init__()
        self.history, self.tally, self.owner, self.lock = history, tally, model, threading.Lock()
        self.level, self.phase, self.gone = LEVELS[0], Phase.EARLY, True
        self.generators = np.random.default_rng(0), random.Random(0)
        self.ticks, self.cycle = itertools.count(), iter(range(1000))
        self.array, self.layer = np.zeros(2), torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.layer.weight), torch.nn.init.zeros_(self.layer.bias)
        self.optimiser = torch.optim.Adam(self.layer.parameters())
        self.note = lambda value: history.append(value)

    def _init_callback(self):
        self.first_timestep, self.recent = self.model.num_timesteps, collections.deque(maxlen=3)

    def _on_training_start(self):
        self.level = LEVELS[self.num_timesteps // 50]
        self.env, self.log, self.by_phase = self.training_env, self.logger, {}
        self.began = self.training_env.env_method("heavier", 1.0)[0]["g"]
        self.training_env.set_attr("g", 9.0)
        self.model._last_obs = self.training_env.reset()
        self.model.ent_coef += 0.25
        self.model.policy.log_std.data += 0.5
        self.model.policy.value_net.requires_grad_(False)

    def _on_rollout_start(self):
        global calls
        calls += 1
        totals[self.phase] += 1
        Hoarder.made += 1
        self.tally.count += 1
        self.array += self.locals.get("rewards", 0)
        self.recent.append(sum(each.random() for each in self.generators))
        self.layer(torch.ones(1)).backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        if self.n_calls == 16:
            del self.gone
            self.level, self.phase, self.later = LEVELS[1], Phase.LATE, (self.model, self.array)
            self.model.policy.value_net.requires_grad_(True)
        self.by_phase.setdefault(self.phase, []).append(self.num_timesteps - self.first_timestep)
        self.note(next(self.ticks) + next(self.cycle) + sum(self.recent) + self.layer.bias.item())
        self.log.record("level", self.level["g"])
        self.env.env_method("heavier", self.history[-1] / 100 + self.array.sum() / 100)


class Adjustable(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(PENDULUM())
        self.g = 10.0

    def heavier(self, more):
        self.g += float(more)
        return {"g": self.g}

    def step(self, action):
        self.unwrapped.g = self.g
        return super().step(action)


def test_callbacks_keep_their_state_in_the_objects_that_the_script_holds(tmp_path):
    def callbacks(out, model):
        global calls
        calls = Hoarder.made = 0  # as in a new process
        totals.clear()
        history, tally, steps = [], Tally(), 0
        hoarder = Hoarder(history, tally, model)

        def count(*_):
            nonlocal steps
            steps += 1
            return True

        def read():
            assert hoarder.later[0] is model is hoarder.owner and hoarder.later[1] is hoarder.array
            assert [level["g"] for level in LEVELS] == [10, 5, 2] and hoarder.level is LEVELS[1]
            own = hoarder.by_phase, hoarder.began, hasattr(hoarder, "gone")
            return history, tally, steps, calls, dict(totals), Hoarder.made, own

        return [hoarder, ConvertCallback(count), ProgressBarCallback()], read

    ours, theirs = Script(callbacks, make=Adjustable).ends(tmp_path)
    assert ours == theirs


CONFIG = """
LEVEL, seen = 0, []

class Counts:
    rollouts = 0

def note(value):
    seen.append(value)
"""


@pytest.mark.parametrize("reached", ["as a variable", "as an attribute", "by an import"])
def test_a_module_that_a_callback_changes_is_saved(tmp_path, monkeypatch, reached):
    (tmp_path / "project_config.py").write_text(CONFIG)
    monkeypatch.syspath_prepend(tmp_path)

    def callbacks(out, model):
        sys.modules.pop("project_config", None)  # as in a new process
        config = importlib.import_module("project_config")

        def by_an_import():
            import project_config

            return project_config

        class Raising(Passive):
            def _on_rollout_start(self):
                found = self.config or self.find()
                found.LEVEL += 1
                found.Counts.rollouts += 2
                found.note(found.LEVEL)

        raising = Raising()
        raising.config = config if reached == "as an attribute" else None
        raising.find = {"as a variable": lambda: config, "by an import": by_an_import}.get(reached)
        return [raising], lambda: (config.LEVEL, config.Counts.rollouts, config.seen)

    ours, theirs = Script(callbacks).ends(tmp_path)
    assert ours == theirs and ours["read"] == (8, 16, [*range(1, 9)])


class Writing(Passive):
    def __init__(self, out):
        super().__init__()
        self.out, self.given, self.rows = out, (out / "given.txt").open("w"), None

    def _on_training_start(self):
        self.appended = (self.out / "appended.txt").open("a")
        self.appended.write("started\n")
        self.board = SummaryWriter(self.out / "board")
        self.board.add_text("start", "once")

    def _on_rollout_end(self):
        if self.rows is None:
            self.late = (self.out / "late.csv").open("w", newline="")
            self.rows = csv.DictWriter(self.late, ["step"])
            self.rows.writeheader()
            self.late_board = SummaryWriter(self.out / "late")
        self.rows.writerow({"step": self.num_timesteps})
        for file in self.given, self.appended:
            print(self.num_timesteps, file=file)
        self.board.add_scalars("pair", {"a": self.n_calls, "b": 1}, self.num_timesteps)
        self.late_board.add_scalar("calls", self.n_calls, self.num_timesteps)
        self.logger.record_mean("mean", self.n_calls)

    def close(self):
        for each in self.given, self.appended, self.late, self.board, self.late_board:
            each.close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("when", ["always", "only in a fresh run"])
def test_open_files_and_a_logger_of_the_script_s_own_go_on_where_they_were(tmp_path, when):
    def callbacks(out, model):
        if when == "always" or model.num_timesteps == 0:
            model.set_logger(configure(str(out / "logs"), ["csv", "json", "tensorboard"]))
        writing = Writing(out)
        return [writing], writing.close

    script = Script(callbacks, make=lambda: Monitor(PENDULUM()), learn={"log_interval": 3})
    ours, theirs = script.ends(tmp_path, stops=(60, 126))
    assert "started" in ours.pop("appended.txt.undone")
    assert ours == theirs and len(ours["logs/progress.csv"]) == 2


class Secretive(gymnasium.Wrapper, gymnasium.utils.EzPickle):
    """Its pickle is a new env. It counts its episodes, and draws on numpy's global generator."""

    def __init__(self):
        gymnasium.Wrapper.__init__(self, SHORT())
        gymnasium.utils.EzPickle.__init__(self)
        self.episodes, self.bonuses = 0, []

    def add_bonus(self, bonus):
        self.bonuses.append(bonus)

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.episodes + sum(self.bonuses) + np.random.rand(), *rest


class Examiner(Passive):
    """Evaluates when it starts, and changes the evaluation env by a call and without one."""

    def __init__(self, envs):
        super().__init__()
        self.pendulum, self.envs = envs.envs[0].unwrapped, envs

    def _on_training_start(self):
        self.first_score = evaluate_policy(self.model, self.envs, 1, warn=False)
        self.own_env = seeded(SHORT())

    def _on_rollout_end(self):
        self.pendulum.g += 1
        self.envs.env_method("add_bonus", self.own_env.step([0.0])[1])


def test_an_evaluation_env_is_restored_whatever_it_hides(tmp_path):
    def callbacks(out, model):
        envs = DummyVecEnv([Secretive])
        envs.seed(3)
        examiner = Examiner(envs)
        return [examiner, evaluation(envs, out)], lambda: examiner.first_score

    ours, theirs = Script(callbacks).ends(tmp_path)
    assert ours == theirs


def test_an_evaluation_env_that_nobody_seeded_goes_on_as_it_would_have(tmp_path):
    script = Script(lambda out, model: ([evaluation(SHORT(), out)], list), every=64)
    script.run(tmp_path)
    undisturbed = files(tmp_path / "out")
    script.run(tmp_path)  # from half way
    assert files(tmp_path / "out") == undisturbed


def test_a_network_that_a_callback_never_trains_comes_back_too(tmp_path):
    @dataclasses.dataclass
    class Fixed(Passive):
        target: torch.nn.Module

        def __post_init__(self):
            super().__init__()
            self.target.bias.data += np.random.default_rng().random()

    def callbacks(out, model):
        fixed = Fixed(torch.nn.Linear(1, 1))
        return [fixed], fixed.target.bias.item

    script = Script(callbacks, total=16)
    assert script.run(tmp_path)[1] == script.run(tmp_path)[1]


def test_after_a_failed_restore_the_model_refuses_to_learn(tmp_path, closing):
    script = Script(lambda out, model: ([evaluation(noisy(SHORT), out)], list))
    script.stop(tmp_path, 40)
    model = resume(A2C, tmp_path / "run.zip", closing(script.bridge()))
    before = files(tmp_path / "out")
    for words in "EvalCallback.eval_env does not give the results", "call resume.. again":
        with pytest.raises(BridgeError, match=words):
            model.learn(64, script.callbacks(tmp_path / "out", model)[0], reset_num_timesteps=False)
    assert files(tmp_path / "out") == before


def test_a_model_s_attributes_come_back_as_they_were(tmp_path, closing):
    attributes = {"wins": {0: 12}, "pair": (1, 2), "rate": np.float64(0.5), "inf": [np.inf]}
    script, path = Script(None), tmp_path / "run.zip"
    model = small(A2C, closing(script.bridge()))
    vars(model).update(attributes, head=model.policy.value_net)
    model.learn(1, Checkpoint(path, 1))
    model = resume(A2C, path, closing(script.bridge()))
    assert_same({name: getattr(model, name) for name in attributes}, attributes)
    assert model.head is model.policy.value_net


class Rate:
    value = 1e-2

    def __call__(self, progress):
        return self.value


def test_an_object_that_the_model_and_a_callback_share_stays_one(tmp_path):
    rates = []

    class Halving(Passive):
        def _on_rollout_end(self):
            self.rate.value /= 2

    def settings(out):
        rates.append(Rate())
        return {"n_steps": 8, "learning_rate": rates[0]}

    def callbacks(out, model):
        halving = Halving()
        halving.rate = rate = rates.pop() if rates else Rate()
        return [halving], lambda: rate.value

    ours, theirs = Script(callbacks, settings=settings).ends(tmp_path)
    assert ours == theirs


def test_a_schedule_follows_a_variable_that_a_callback_sets(tmp_path):
    def script(folder, env, stop=None):
        path, rate = folder / "run.zip", 1e-2

        def decay(*_):
            nonlocal rate
            rate *= 0.9
            return True

        settings = {"n_steps": 8, "learning_rate": lambda _: rate}
        with contextlib.closing(env):
            model = resume(A2C, path, env) if path.exists() else small(A2C, env, **settings)
            callbacks = [ConvertCallback(decay)]
            callbacks += [KillAt(stop), Checkpoint(path, 1)] if stop else []
            model.learn(80 - model.num_timesteps, callbacks, reset_num_timesteps=False)
        return weights(model), rate

    for stop in 20, 50:
        with pytest.raises(Killed):
            script(tmp_path, Script(None).bridge(), stop)
    ours = script(tmp_path, Script(None).bridge(), np.inf)
    assert ours == script(tmp_path / "theirs", DummyVecEnv([PENDULUM] * 2))


class Connected(Passive):
    def __init__(self, connection):
        super().__init__()
        self.things, self.rollouts = {"link": connection}, 0

    def _on_rollout_end(self):
        self.rollouts += 1


class ConnectedWithMethods(Connected):
    def state_dict(self):
        return {"rollouts": self.rollouts}

    def load_state_dict(self, state):
        self.rollouts = state["rollouts"]


def test_what_cannot_be_saved_is_refused_by_name_before_the_first_step(tmp_path, closing):
    env, checkpoint = closing(Script(None).bridge()), Checkpoint(tmp_path / "run.zip", 1)
    ars, holding = small(ARS, env), small(A2C, env)
    holding.held_out = SHORT()
    for model, callbacks, words in [
        (small(A2C, env), [Connected(closing(socket.socket()))], r"Connected.things\['link'\]"),
        (
            small(A2C, env),
            [EveryNTimesteps(9, Connected(x for x in ""))],
            r"\.callback.*state_dict",
        ),
        (holding, [], "A2C.held_out"),
        (ars, [], "cannot save a run of ARS"),
    ]:
        with pytest.raises(BridgeError, match=words):
            model.learn(16, [*callbacks, checkpoint])
        assert model.num_timesteps == 0
    assert list(tmp_path.iterdir()) == []


def test_a_callback_with_state_dict_may_hold_anything(tmp_path, closing):
    def callbacks(out, model):
        callback = ConnectedWithMethods(closing(socket.socket()))
        return [callback], lambda: (callback.rollouts, callback.n_calls)

    ours, theirs = Script(callbacks).ends(tmp_path)
    assert ours == theirs


class Counting(Passive):
    def __init__(self, name):
        super().__init__()
        self.name, self.seen = name, []

    def _on_training_start(self):
        self.training_env.set_attr("last_started", self.name)

    def _on_rollout_end(self):
        self.seen.append(self.name)


def test_a_resumed_run_may_have_other_callbacks_and_settings(tmp_path, caplog):
    def resumed_with(*callbacks):
        path.write_bytes(saved)
        script = Script(lambda out, model: (callbacks, lambda: model.env.get_attr("last_started")))
        return script._replace(total=48).run(tmp_path)[1][0], [each.seen for each in callbacks]

    Script(lambda *_: ([Counting("a"), Counting("b")], list)).stop(tmp_path, 40)
    path = tmp_path / "run.zip"
    saved = path.read_bytes()
    assert resumed_with(Counting("b"), Counting("a")) == ("b", [[*"bbb"], [*"aaa"]])
    assert resumed_with(Counting("c"), Counting("b")) == ("b", [[*"aac"], [*"bbb"]])
    assert resumed_with(*map(Counting, "cab")) == ("c", [["c"], [*"aaa"], [*"bbb"]])
    assert "Counting.name is now 'c', where the saved run had 'a'" in caplog.text
    assert "without the callback" not in caplog.text
    assert resumed_with() == ("b", []) and "without the callback Counting" in caplog.text
    with pytest.raises(BridgeError, match="not clear which is which"):
        resumed_with(Counting("c"))


def test_a_script_may_call_learn_several_times(tmp_path):
    def script(folder, env, stop=None):
        path, counting = folder / "run.zip", Counting("a")
        model = resume(A2C, path, env) if path.exists() else small(A2C, env, n_steps=8)
        callbacks = [counting, evaluation(seeded(SHORT()), folder / "out")]
        if not model.num_timesteps:
            model.learn(16, callbacks)  # with no Checkpoint
        callbacks += [KillAt(stop), Checkpoint(path, 1)] if stop else []
        try:
            for end in 32, 80, 112:
                model.learn(end - model.num_timesteps, callbacks, reset_num_timesteps=False)
        finally:
            env.close()
        return weights(model), counting.seen, files(folder / "out")

    for stop in 36, 70, 100:
        with pytest.raises(Killed):
            script(tmp_path, Script(None).bridge(), stop)
    ours = script(tmp_path, Script(None).bridge(), np.inf)
    assert ours == script(tmp_path / "theirs", DummyVecEnv([PENDULUM] * 2))


def test_a_noisy_env_s_error_names_new_episodes_and_those_work(tmp_path):
    def callbacks(out, model):
        return [evaluation(Monitor(noisy(SHORT), f"{out}/eval"), out)], list

    for name, make in ("training", noisy), ("evaluation", PENDULUM):
        script, folder = Script(callbacks, make=make), tmp_path / name
        script.stop(folder, 70)
        before = files(folder / "out")
        with pytest.raises(Diverged, match='envs="reset"'):
            script.run(folder)
        assert script.run(folder, envs="reset")[0].num_timesteps == 128
        for path in folder.rglob("*.undone"):
            path.unlink()
        after = files(folder / "out")
        assert after["evaluations.npz"]["timesteps"] == list(range(12, 128, 12))
        assert after["evaluations.npz"]["results"][:5] == before["evaluations.npz"]["results"]
        assert after["eval.monitor.csv"][:10] == before["eval.monitor.csv"]
        assert len(after["eval.monitor.csv"]) == 20


def test_envs_is_one_of_two_words(tmp_path):
    with pytest.raises(ValueError, match='"replay" or "reset"'):
        resume(A2C, tmp_path / "run.zip", None, envs="new")
