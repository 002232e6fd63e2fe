"""`resume` restores the model and the envs, and the next `learn` restores its callbacks."""

import copy
import inspect
import io
import logging
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import (
    _archive,
    _logger,
    _model,
    _outputs,
    _pickles,
    _randomness,
    _start_up,
    _wrappers,
)
from stepwire.sb3._checkpoint import Project
from stepwire.sb3._held_envs import Repetition
from stepwire.sb3._objects import Restoration, Undo

Model = TypeVar("Model", bound=BaseAlgorithm)
_log = logging.getLogger("stepwire")


class _Pending(NamedTuple):
    """What is left of a checkpoint for `learn` to restore."""

    path: Path
    chance: dict[str, Any]
    project: dict[str, Any] | None  # None in a file of version 1
    in_model: dict[int, Any]
    observations: Any
    is_exact: bool


def resume(
    algorithm: type[Model],
    path: str | os.PathLike[str],
    env: VecEnv,
    *,
    envs: Literal["replay", "reset"] = "replay",
) -> Model:
    """The model that `Checkpoint` saved, with `env`, a new bridge, brought to where it was then.

    With `envs="reset"`, which is for envs that are not deterministic, they begin new episodes.
    Go on with `model.learn(total - model.num_timesteps, callbacks, reset_num_timesteps=False)`.
    The file holds pickles, so load only one that you trust.
    """
    if envs not in ("replay", "reset"):
        raise ValueError(f'envs must be "replay" or "reset", not {envs!r}')
    bridge, _ = _wrappers.unwrap(env)
    path = Path(os.path.expanduser(path)).absolute()
    saved_model, run = _archive.read(path)
    if run["algorithm"] != algorithm.__name__:
        raise BridgeError(
            f"The checkpoint is of another algorithm: {printable(run['algorithm'])}, not "
            f"{algorithm.__name__}. Give resume() that class."
        )
    env = _wrappers.complete(env, run["wrappers"])
    generators, seeds = _randomness.global_state(), list(bridge._seeds)
    try:
        model = _load(algorithm, saved_model, env, run["device"])
        if run.get("replay_buffer") is not None:
            vars(model)["replay_buffer"] = run["replay_buffer"]
        parts = _model.Parts(model)
        state, in_model = _pickles.load(run["model"], parts.find) if "model" in run else _old(run)
        observations = bridge.load_state_dict(run["envs"], envs=envs)
    except BaseException:  # load() has seeded the generators and the envs' next reset
        _randomness.restore_global(generators)
        bridge._seeds = seeds
        raise
    _model.restore(model, parts, state)
    if isinstance(buffer := getattr(model, "replay_buffer", None), HerReplayBuffer):
        buffer.set_env(env)
    if envs == "reset":
        _model.begin_new_episodes(model)
    observations = copy.deepcopy(observations)  # out of the bridge's few buffers
    left = _Pending(
        path, run["chance"], run.get("project"), in_model, observations, envs == "replay"
    )
    _continue_at_next_learn(model, left)
    return model


def _old(run: dict[str, Any]) -> tuple[dict[str, Any], dict[int, Any]]:
    """The model's state, from a file of version 1."""
    return {**run, "bridge": {"reset_infos": run["reset_infos"]}, "settings": {}}, {}


def _load(algorithm: type[Model], saved: io.BytesIO, env: VecEnv, device: str) -> Model:
    try:
        with warnings.catch_warnings():
            # SB3 would go on with the default in place of, say, a schedule that it cannot unpickle.
            warnings.filterwarnings("error", "Could not deserialize")
            model = algorithm.load(saved, env, device=device, force_reset=False)
    except (ValueError, ImportError, UserWarning) as error:
        raise BridgeError(
            f"The checkpoint's model does not fit this run: {printable(error)}. Use the envs, "
            "wrappers and packages that the saved run had."
        ) from error
    if str(model.device) != device:
        raise BridgeError(
            f"The checkpoint is of a run on {device}, and on {model.device} it would go on as "
            "another. Resume it on a machine with that device."
        )
    return model


def _continue_at_next_learn(model: BaseAlgorithm, pending: _Pending) -> None:
    """Undo what `learn` does for a fresh start, whichever callbacks it is given.

    SB3 has no hook for that, so some of the model's methods are shadowed until that `learn` ends.
    """
    real = {name: getattr(model, name) for name in _model.SHADOWED if hasattr(model, name)}
    saved, projects = pending.project, list[_Resumed]()
    rollouts = saved["rollouts"] if saved and isinstance(model, OnPolicyAlgorithm) else 0

    def learn(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(real["learn"]).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if saved and given.get("total_timesteps", 1) <= 0 and not given.get("reset_num_timesteps"):
            return model  # an earlier `learn` of the script, which the saved run had finished
        for named in given, given.get("kwargs", {}):
            if rollouts and named.get("log_interval"):
                named["log_interval"] = _Interval(named["log_interval"], rollouts)
        try:
            return real["learn"](*call.args, **call.kwargs)
        finally:
            if projects and projects[0].has_started:
                for name in shadows:
                    vars(model).pop(name, None)

    def setup_learn(
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if projects and projects[0].has_started:  # by the class's `learn`, and not its shadow
            given = total_timesteps, callback, reset_num_timesteps, tb_log_name, *args
            return real["_setup_learn"](*given, **kwargs)
        if reset_num_timesteps:
            raise BridgeError(
                "This would reset the envs and the schedules of a resumed run. Call "
                "model.learn(total - model.num_timesteps, reset_num_timesteps=False)."
            )
        if projects:
            raise BridgeError(
                "An earlier learn() has failed while it restored the callbacks. Make the envs and "
                "the callbacks anew, and call resume() again."
            )
        # The noise is about to be reset, and a callback may hold it.
        undo, first = Undo([model.action_noise], ()), model._num_timesteps_at_start
        reopened = saved and _logger.reopen(model, saved["logger"], tb_log_name)
        project = _Resumed(callback, pending)
        result = real["_setup_learn"](total_timesteps, project, False, tb_log_name, *args, **kwargs)
        undo.apply({})
        if saved:
            model._num_timesteps_at_start = first
            model.start_time = time.time_ns() - saved["nanoseconds"]
            if reopened:
                model._custom_logger = saved["logger"]["is_custom"]
        projects.append(project)
        return result

    def dump_logs(iteration: int = 0) -> None:
        real[dumping](iteration and iteration + rollouts)

    dumping = "dump_logs" if "dump_logs" in real else "_dump_logs"
    shadows: dict[str, Any] = {
        "learn": learn,
        "_setup_learn": setup_learn,
        "_excluded_save_params": lambda: [*real["_excluded_save_params"](), *shadows],
        **({dumping: dump_logs} if rollouts else {}),
    }
    vars(model).update(shadows)


class _Interval(int):
    """A `log_interval` for a `learn` that counts its rollouts from 0, though some are done."""

    done: int

    def __new__(cls, interval: int, done: int = 0) -> "_Interval":
        self = super().__new__(cls, interval)
        self.done = done
        return self

    def __rmod__(self, rollouts: int) -> int:
        return (rollouts + self.done) % int(self)


class _Resumed(Project):
    """The callbacks of the first `learn` after `resume`."""

    def __init__(self, given: Any, pending: _Pending) -> None:
        super().__init__(given)
        self._pending, self._chance, self.has_started = pending, [pending.chance], False

    def start_all(self, callbacks: Sequence[BaseCallback]) -> None:
        """Those that the saved run did not have start afterwards, and act as in any new run."""
        known: dict[int, BaseCallback] = {}
        if saved := self._pending.project:
            self.rollouts, self.answers = saved["rollouts"], saved["answers"]
            self.is_exact = saved["is_exact"] and self._pending.is_exact
            known = self._recognise(saved["callbacks"])
            if known:
                self._restore(saved, known)
            _logger.restore(self.model.logger, saved["logger"])
        with _start_up.noting(self.bridge, self.answers):
            started = set(map(id, known.values()))
            self.start([each for each in callbacks if id(each) not in started])
        self.has_started = True
        if saved:
            find = self.find_parts().find
            last_step = saved["last_step"].items()
            self.update_locals({name: _pickles.load(data, find)[0] for name, data in last_step})

    def _recognise(self, saved: Mapping[int, tuple[str, str]]) -> dict[int, BaseCallback]:
        """This run's callbacks by their saved ids: by kind and settings, or by kind and order."""
        left = {id(each): (each, *self.describe(each)) for each in self.stateful}
        known = {}
        for key, description in saved.items():
            if same := [at for at, found in left.items() if found[1:] == description]:
                known[key] = left.pop(same[0])[0]
        for kind in dict.fromkeys(name for key, (name, _) in saved.items() if key not in known):
            theirs = [key for key in saved if key not in known and saved[key][0] == kind]
            ours = [each for each, its_kind, _ in left.values() if its_kind == kind]
            if not ours:
                _log.warning("The resumed run goes on without the callback %s.", printable(kind))
            elif len(ours) != len(theirs):
                raise BridgeError(
                    f"The saved run had another number of callbacks of the kind {printable(kind)}, "
                    "with other settings, so it is not clear which is which. Keep the number or "
                    "the settings."
                )
            known.update(zip(theirs, ours, strict=False))
        return known

    def _restore(self, saved: Mapping[str, Any], known: Mapping[int, BaseCallback]) -> None:
        pending, model, envs = self._pending, self.model, self.objects.envs
        restoration = Restoration(self.objects, saved["objects"], known, pending.in_model)
        repetition = Repetition(envs, saved["objects"]["envs"], restoration.pairs, pending.is_exact)
        buffer = getattr(model, "replay_buffer", None)  # which is too large to remember
        unchanged, queued = _pickles.digest(buffer), (self.bridge._seeds, self.bridge._options)
        undo = Undo([model], {id(self.bridge), id(buffer), id(model.logger)})
        envs.repetition = repetition
        try:
            answering = _start_up.answering(self.bridge, saved["answers"], pending.observations)
            with envs.starting(), answering:
                ours = set(map(id, known.values()))
                self.start([each for each in self.stateful if id(each) in ours])
        finally:
            envs.repetition = None
        restoration.pair_what_started()
        repetition.finish()
        logger = model.logger, model._custom_logger
        undo.apply(restoration.replacements())
        model._logger, model._custom_logger = logger
        self.bridge._seeds, self.bridge._options = queued
        if _pickles.digest(buffer) != unchanged:
            again = vars(_archive.read(pending.path)[1]["replay_buffer"])
            vars(buffer).update({name: each for name, each in again.items() if name != "env"})
        restoration.restore(self.find_parts().find)
        envs.overlook_writes()

    def _on_rollout_start(self) -> None:
        if self._chance:
            # No sooner, since gSDE draws its noise just before, as it had when the run was saved.
            _randomness.restore(self.model, self._chance.pop())
        super()._on_rollout_start()

    def _on_training_end(self) -> None:
        super()._on_training_end()
        for listed in self.objects.listed.values() if self.is_exact else ():
            _outputs.remove_what_was_done_again(listed.value)
