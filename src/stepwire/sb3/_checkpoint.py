"""`Checkpoint` saves a training run at the start of a rollout, before any callback acts on it.

At that moment the model, its optimiser, its last observations and the envs all agree.
"""

import contextlib
import functools
import io
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from stepwire._errors import BridgeError
from stepwire.sb3 import _archive, _logger, _model, _pickles, _randomness, _start_up, _wrappers
from stepwire.sb3._objects import Objects
from stepwire.server import Unsettled

_STEP_RESULTS = int, float, np.generic, np.ndarray, torch.Tensor, list, tuple, dict


class Checkpoint(BaseCallback):
    """Saves the run to `path` at the first rollout, and again whenever `every` timesteps passed."""

    def __init__(self, path: str | os.PathLike[str], every: float) -> None:
        super().__init__()
        if not (isinstance(every, (int, float, np.number)) and every > 0):
            raise ValueError(f"every must be a positive number of timesteps, not {every!r}")
        self.path, self.every = Path(os.path.expanduser(path)), every
        _let_projects_lead()

    def _on_training_start(self) -> None:
        given = _flattened(self.locals["callback"], into_subclasses=True)
        if not any(isinstance(each, Project) and self in each.due for each in given):
            raise BridgeError(
                "Inside another callback, Checkpoint is not told when a rollout starts. Give it "
                "to learn() itself, alone or in a list."
            )

    def _on_step(self) -> bool:
        return True


@functools.cache
def _let_projects_lead() -> None:
    """From now on, a `learn` that is given a `Checkpoint` has a `Project` around its callbacks.

    That must see them before any has run, and SB3 has no hook so early.
    """
    init_callback = BaseAlgorithm._init_callback

    @functools.wraps(init_callback)
    def with_project(model: BaseAlgorithm, callback: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(callback, Project) and (project := Project(callback)).due:
            callback = project
        return init_callback(model, callback, *args, **kwargs)

    BaseAlgorithm._init_callback = with_project  # type: ignore[assignment]


def _flattened(callback: BaseCallback, into_subclasses: bool = False) -> Iterator[BaseCallback]:
    """The callback, and all that are in its lists."""
    yield callback
    if isinstance(callback, CallbackList) and (into_subclasses or type(callback) is CallbackList):
        for each in callback.callbacks:
            yield from _flattened(each, into_subclasses)


class Project(CallbackList):
    """The callbacks of one `learn`. It starts them, and saves when a `Checkpoint` is due."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, list):
            given = CallbackList(given)
        super().__init__([given if isinstance(given, BaseCallback) else ConvertCallback(given)])
        inside = _flattened(self.callbacks[0], into_subclasses=True)
        self.due: dict[Checkpoint, float] = {
            each: 0 for each in inside if isinstance(each, Checkpoint)
        }
        self.rollouts, self.is_exact = 0, True
        self.answers: _start_up.Answers = {}
        self.last_step: dict[str, Any] = {}

    def _init_callback(self) -> None:
        """The callbacks are set up a moment later, when they start."""
        if self.due and not isinstance(self.model, (OnPolicyAlgorithm, OffPolicyAlgorithm)):
            raise BridgeError(
                f"Checkpoint cannot save a run of {type(self.model).__name__}, which is in the "
                "middle of an update when a rollout starts. Use SB3's CheckpointCallback."
            )
        self.bridge = _wrappers.unwrap(self.model.env)[0]
        # With the bridge, since a later `learn` may be given the same callbacks or the same envs.
        self.objects: Objects = vars(self.bridge).setdefault("_callbacks_objects", Objects())

    def _on_training_start(self) -> None:
        leaves = []
        for each in _flattened(self.callbacks[0]):
            if type(each) is CallbackList:
                each.model, each.locals, each.globals = self.model, self.locals, self.globals
            else:
                leaves.append(each)
        self.stateful = [e for e in leaves if not isinstance(e, (Checkpoint, ProgressBarCallback))]
        self.find_parts()
        self.objects.list_given(self.stateful)
        self.start_all(leaves)

    def start_all(self, callbacks: Sequence[BaseCallback]) -> None:
        with self.objects.envs.starting(), _start_up.noting(self.bridge, self.answers):
            self.start(callbacks)

    def start(self, callbacks: Sequence[BaseCallback]) -> None:
        with self.objects.listing_what_starts(callbacks):
            together = CallbackList(list(callbacks))
            together.init_callback(self.model)
            together.on_training_start(self.locals, self.globals)
            self.find_parts()

    def find_parts(self) -> _model.Parts:
        parts = _model.Parts(self.model)
        self.objects.name_of, self.objects.stops = parts.name_of, parts.by_id
        return parts

    def describe(self, callback: BaseCallback) -> tuple[str, str]:
        """Its kind and its settings, by which a resumed run tells it from the others."""
        given = self.objects.listed[id(callback)].given or {}
        plain = {key: each for key, each in given.items() if isinstance(each, (int, float, str))}
        function = callback.callback if type(callback) is ConvertCallback else None
        return getattr(function, "__qualname__", type(callback).__name__), repr(plain)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        self.last_step = locals_
        super().update_child_locals(locals_)

    def _on_rollout_start(self) -> None:
        for checkpoint, due in self.due.items():
            if self.model.num_timesteps >= due:
                with contextlib.suppress(Unsettled):  # so it is still due at the next rollout
                    self._save(checkpoint.path)
                    self.due[checkpoint] = self.model.num_timesteps + checkpoint.every
        super()._on_rollout_start()

    def _on_rollout_end(self) -> None:
        self.rollouts += 1
        super()._on_rollout_end()

    def _save(self, path: Path) -> None:
        model, parts = self.model, self.find_parts()
        run = {
            "algorithm": type(model).__name__,
            "device": str(model.device),
            "envs": self.bridge.state_dict(),
            "wrappers": [_wrappers.describe(each) for each in _wrappers.unwrap(model.env)[1]],
            "chance": _randomness.save(model),
            "replay_buffer": getattr(model, "replay_buffer", None),
        }
        run["model"], in_model = _model.save(model, parts)
        run["project"] = {
            "callbacks": {id(each): self.describe(each) for each in self.stateful},
            "objects": self.objects.save(self.stateful, in_model),
            "answers": self.answers,
            "last_step": self._last_step(parts),
            "logger": _logger.save(model, self.locals.get("tb_log_name")),
            "rollouts": self.rollouts,
            "nanoseconds": time.time_ns() - model.start_time,
            "is_exact": self.is_exact,
        }
        saved_model = io.BytesIO()
        model.save(saved_model)
        _archive.write(path, saved_model.getvalue(), run)

    def _last_step(self, parts: _model.Parts) -> dict[str, bytes]:
        """What a callback finds in its `locals` when the next rollout starts, such as `infos`."""
        found = {}
        for name, value in self.last_step.items():
            if isinstance(value, _STEP_RESULTS):
                with contextlib.suppress(Exception):  # a callback that needs it gets a KeyError
                    found[name] = _pickles.dumps(value, parts.name_of)
        return found
