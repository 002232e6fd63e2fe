"""A simulator that steps a whole batch, perhaps as tensors, as a Gymnasium vector env of arrays."""

from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from stepwire import _compat
from stepwire._client.apis import envpool, tensors
from stepwire._client.apis.inspecting import attribute
from stepwire._client.apis.layers import Adapter
from stepwire._client.apis.old_gym import to_gymnasium_space
from stepwire._errors import BridgeError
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
        self.named_mode = mode or _compat.mode_of(env)  # None if nothing names it
        if not self.named_mode and not has_finals:
            raise BridgeError(
                f"This {type(env).__name__} names no autoreset mode, and has no final observations "
                "to prove one. If it resets in the step that ends an episode, as Isaac Lab does, "
                "add autoreset_mode='SameStep' to stepwire.adapt."
            )
        if self.named_mode:
            self.metadata["autoreset_mode"] = _compat.mode_value(self.named_mode)
        self._has_finals, self._action_device = has_finals, action_device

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
        result = self.env.reset(**arguments)
        _check_result(result, "reset", "observations", "infos")
        if self._action_device is None:
            device = tensors.device_of(result[0], attribute(self.env, "device"))
            self._action_device = device or "numpy"
        return tensors.to_arrays(result)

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
        try:
            return self.env.step(given)
        except (TypeError, AttributeError, AssertionError) as error:
            as_arrays = given is actions
            if ("ndarray" if as_arrays else "Tensor") not in str(error):
                raise
            other, option = ("tensors", "cuda") if as_arrays else ("numpy arrays", "numpy")
            raise TypeError(
                f"{error}. If the simulator wants its actions as {other}, have the factory "
                f"return stepwire.adapt(env, action_device='{option}')"
            ) from error

    def render(self) -> Any:
        frames = tensors.to_arrays(envpool.render_all(self.env))
        if getattr(frames, "ndim", 0) == 3 and frames.shape[-1] in (3, 4):  # of the whole scene
            return (frames,) * self.num_envs
        if isinstance(frames, (np.ndarray, list, tuple)) and len(frames) != self.num_envs:
            raise BridgeError(
                "a batched simulator's render must return one frame of the whole scene, or one "
                f"for each of its {self.num_envs} envs, but it returned a batch of {len(frames)}"
            )
        return frames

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
