"""`Checkpoint` saves a training run at the start of a rollout, and `resume` goes on from there.

At that moment the model, its optimiser, its last observations and the envs all agree.
"""

import contextlib
import copy
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import _archive, _randomness, _wrappers
from stepwire.server._adapters import Unsettled

Model = TypeVar("Model", bound=BaseAlgorithm)


class Checkpoint(BaseCallback):
    """Saves the run to `path` at the first rollout, and again whenever `every` timesteps passed."""

    def __init__(self, path: str | os.PathLike[str], every: float) -> None:
        super().__init__()
        if not (isinstance(every, (int, float, np.number)) and every > 0):
            raise ValueError(f"every must be a positive number of timesteps, not {every!r}")
        self.path, self.every = Path(os.path.expanduser(path)), every
        self._due: float = 0

    def _on_training_start(self) -> None:
        self._due = 0
        callbacks = list(_flattened(self.locals["callback"]))
        if self not in callbacks:
            raise BridgeError(
                "Inside another callback, Checkpoint is not told when a rollout starts. Give it "
                "to learn() itself, alone or in a list."
            )
        for earlier in callbacks[: callbacks.index(self)]:
            if _acts_at_rollout_start(earlier) and not isinstance(earlier, Checkpoint):
                raise BridgeError(
                    f"Put Checkpoint before {type(earlier).__name__} in the list of callbacks. "
                    "What that does at the start of a rollout would be saved, and done a second "
                    "time after resume()."
                )

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._due:
            with contextlib.suppress(Unsettled):  # so it is still due at the next rollout
                _save(self.model, self.path)
                self._due = self.model.num_timesteps + self.every

    def _on_step(self) -> bool:
        return True


def _flattened(callback: BaseCallback) -> Iterator[BaseCallback]:
    if isinstance(callback, CallbackList):
        for each in callback.callbacks:
            yield from _flattened(each)
    else:
        yield callback


def _acts_at_rollout_start(callback: BaseCallback) -> bool:
    hooks = "on_rollout_start", "_on_rollout_start"
    return any(getattr(type(callback), hook) is not getattr(BaseCallback, hook) for hook in hooks)


def _save(model: BaseAlgorithm, path: Path) -> None:
    bridge, wrappers = _wrappers.unwrap(model.env)
    run = {
        "algorithm": type(model).__name__,
        "device": str(model.device),
        "envs": bridge.state_dict(),
        "reset_infos": bridge.reset_infos,
        "wrappers": [_wrappers.save(wrapper) for wrapper in wrappers],
        "chance": _randomness.save(model),
        # save() leaves out the buffer, and load() clears the others, such as an LSTM's last states.
        "attributes": {
            name: value
            for name, value in vars(model).items()
            if name == "replay_buffer" or name.startswith("_last_")
        },
    }
    saved_model = io.BytesIO()
    model.save(saved_model)
    _archive.write(path, saved_model.getvalue(), run)


def resume(algorithm: type[Model], path: str | os.PathLike[str], env: VecEnv) -> Model:
    """The model that `Checkpoint` saved, with `env`, a new bridge, brought to where it was then.

    Go on with `model.learn(total - model.num_timesteps, reset_num_timesteps=False)`. The file
    holds pickles, so load only one that you trust.
    """
    bridge, _ = _wrappers.unwrap(env)
    saved_model, run = _archive.read(Path(os.path.expanduser(path)))
    if run["algorithm"] != algorithm.__name__:
        raise BridgeError(
            f"The checkpoint is of another algorithm: {printable(run['algorithm'])}, not "
            f"{algorithm.__name__}. Give resume() that class."
        )
    env = _wrappers.complete(env, run["wrappers"])
    generators, seeds = _randomness.global_state(), list(bridge._seeds)
    try:
        model = _load(algorithm, saved_model, env, run["device"])
        bridge.load_state_dict(run["envs"])
    except BaseException:  # load() has seeded the generators and the envs' next reset
        _randomness.restore_global(generators)
        bridge._seeds = seeds
        raise
    bridge.reset_infos = run["reset_infos"]
    for wrapper, saved in zip(_wrappers.unwrap(env)[1], run["wrappers"], strict=True):
        _wrappers.restore(wrapper, saved)
    vars(model).update(run["attributes"])
    if isinstance(buffer := run["attributes"].get("replay_buffer"), HerReplayBuffer):
        buffer.set_env(env)
    _continue_at_next_learn(model, run["chance"])
    return model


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


def _continue_at_next_learn(model: BaseAlgorithm, chance: dict[str, Any]) -> None:
    """Undo what `learn` does for a fresh start, whichever callbacks it is given.

    SB3 has no hook for that, so two of the model's methods are shadowed until its first rollout.
    """
    setup_learn, excluded = model._setup_learn, model._excluded_save_params

    def setup_resumed(
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            raise BridgeError(
                "This would reset the envs and the schedules of a resumed run. Call "
                "model.learn(total - model.num_timesteps, reset_num_timesteps=False)."
            )
        noise = copy.deepcopy(model.action_noise)  # which is about to be reset
        total, given = setup_learn(total_timesteps, callback, False, *args, **kwargs)
        model.action_noise = noise
        return total, _Resumed(given, at_first_rollout)

    def at_first_rollout() -> None:
        # No sooner, since gSDE draws its noise just before, as it had when the run was saved.
        _randomness.restore(model, chance)
        for name in shadows:
            delattr(model, name)

    shadows: dict[str, Any] = {
        "_setup_learn": setup_resumed,
        "_excluded_save_params": lambda: [*excluded(), *shadows],
    }
    vars(model).update(shadows)


class _Resumed(CallbackList):
    """The callback that `learn` was given, with one action before it at the first rollout."""

    def __init__(self, given: BaseCallback, action: Callable[[], None]) -> None:
        super().__init__([given])
        self.model = given.model  # init_callback would set up the given one a second time
        self._actions = [action]

    def _on_rollout_start(self) -> None:
        if self._actions:
            self._actions.pop()()
        super()._on_rollout_start()
