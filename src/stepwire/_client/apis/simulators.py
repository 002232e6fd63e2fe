"""A simulator that steps a whole batch, perhaps as tensors, as a Gymnasium vector env of arrays."""

import copy
from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from stepwire import _compat
from stepwire._client.apis import tensors
from stepwire._client.apis.inspecting import attribute, counters
from stepwire._client.apis.layers import Adapter
from stepwire._client.apis.old_gym import to_gymnasium_space
from stepwire._errors import BridgeError
from stepwire._wire.digests import digest_rows
from stepwire._wire.layout import Layout
from stepwire._wire.resets import with_signature_of

FINAL_OBS = ("final_obs", "final_observation")  # simulators use either, on any Gymnasium
_VectorEnv: Any = gymnasium.vector.VectorEnv


def final_observations(infos: Any) -> Any:
    return next((infos[key] for key in FINAL_OBS if key in infos), None)


class BatchedSimulator(Adapter, _VectorEnv):  # type: ignore[misc]
    """Owns what is known of a simulator: its autoreset mode, and the device of its actions."""

    def __init__(self, env: Any, mode: str | None, has_finals: bool, action_device: Any) -> None:
        self.env, self.closed = env, False
        self.num_envs = attribute(env, "num_envs")
        if not isinstance(self.num_envs, Integral):
            raise BridgeError(
                f"A batched simulator needs `num_envs`, which this {type(env).__name__} lacks."
            )
        self.num_envs = int(self.num_envs)
        self.single_observation_space = _single_space(env, "observation_space")
        self.single_action_space = _single_space(env, "action_space")
        self.render_mode, self.spec = getattr(env, "render_mode", None), getattr(env, "spec", None)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        # None if nothing names it.
        self.named_mode = mode or _compat.mode_of(env) or (None if has_finals else "same_step")
        if self.named_mode:
            self.metadata["autoreset_mode"] = _compat.mode_value(self.named_mode)
        self._has_finals, self._action_device = has_finals, action_device
        # Until its first step: a VectorEnv that gives tensors may still be written to take arrays.
        self._may_want_arrays = action_device is None and isinstance(env, _VectorEnv)
        self._resets: list[tuple[dict[str, Any], int]] = []  # so far, with what they gave

    # Made only on demand, since the bounds of a batch of images are large.

    @cached_property
    def observation_space(self) -> Any:
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Any:
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @with_signature_of(_VectorEnv.reset)
    def reset(self, **arguments: Any) -> Any:
        kept = copy.deepcopy(arguments) if self._may_want_arrays else {}
        result = self.env.reset(**arguments)
        _check_result(result, "reset", "observations", "infos")
        if self._action_device is None:
            device = tensors.device_of(result[0], attribute(self.env, "device"))
            self._action_device = device or "numpy"
            self._may_want_arrays &= device is not None
        result = tensors.to_arrays(result)
        if self._may_want_arrays:
            self._resets.append((kept, self._digest(result[0])))
        return result

    def step(self, actions: Any) -> Any:
        result = self._step(actions)
        _check_result(result, "step", "observations", "rewards", "terminated", "truncated", "infos")
        seen, rewards, terminated, truncated, infos = tensors.to_arrays(result)
        if not self._has_finals and final_observations(infos) is None:
            ended = np.logical_or(terminated, truncated)
            if ended.any():
                infos = {**infos, _compat.FINAL_OBS: seen, f"_{_compat.FINAL_OBS}": ended}
        return seen, rewards, terminated, truncated, infos

    def _step(self, actions: Any) -> Any:
        given = tensors.to_tensors(actions, self._action_device)
        resets, self._resets, self._may_want_arrays = self._resets, [], False
        counted = counters(self.env, self.num_envs) if resets else {}
        try:
            return self.env.step(given)
        except (TypeError, AttributeError) as error:
            as_arrays = given is actions
            if ("ndarray" if as_arrays else "Tensor") not in str(error):
                raise
            if resets and all(map(self._repeats, resets)) and self._still_has(counted):
                self._action_device = "numpy"
                return self.env.step(actions)
            other, option = ("tensors", "cuda") if as_arrays else ("numpy arrays", "numpy")
            raise TypeError(
                f"{error}. If the simulator wants its actions as {other}, have the factory "
                f"return stepwire.adapt(env, action_device='{option}')"
            ) from error

    def forget_resets(self) -> None:
        """Something else has changed the envs since, which repeating the resets would undo."""
        if self._resets:
            self._resets, self._may_want_arrays = [], False

    def _repeats(self, reset: tuple[dict[str, Any], int]) -> bool:
        again = tensors.to_arrays(self.env.reset(**reset[0])[0])
        return self._digest(again) == reset[1]

    def _still_has(self, counted: dict[tuple[int, str], Any]) -> bool:
        """A curriculum that has counted the failed step or the extra reset would run ahead."""
        now = counters(self.env, self.num_envs)
        return all(now.get(key) == count for key, count in counted.items())

    def _digest(self, observations: Any) -> int:
        layout = Layout(self.single_observation_space, "observation")
        return hash(tuple(digest_rows(layout, layout.split(observations), [0] * self.num_envs)))

    def render(self) -> Any:
        frames = tensors.to_arrays(self.env.render())
        of_the_scene = getattr(frames, "ndim", 0) == 3 and frames.shape[-1] in (3, 4)
        return (frames,) * self.num_envs if of_the_scene else frames

    def close(self, **kwargs: Any) -> None:
        if not self.closed:
            self.closed = True
            getattr(self.env, "close", lambda: None)(**kwargs)

    def __del__(self) -> None:
        """Gymnasium's would close a simulator that others still hold."""


def _single_space(env: Any, name: str) -> Any:
    space = attribute(env, f"single_{name}")
    space = attribute(env, name) if space is None else space
    if space is None:
        raise BridgeError(
            f"A batched simulator needs `single_{name}`, which this {type(env).__name__} lacks."
        )
    return to_gymnasium_space(space)


def _check_result(result: Any, method: str, *names: str) -> None:
    if not isinstance(result, (tuple, list)) or len(result) != len(names):
        raise BridgeError(f"a batched simulator's {method} must return ({', '.join(names)})")
