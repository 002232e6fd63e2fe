"""RLinf's flat action vectors in the clients' action space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from stepwire._errors import BridgeError
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wording import printable
from stepwire.rlinf._config import Config


class Actions:
    """It owns the place of each part of the space in a flat action, and the bounds to clip to."""

    def __init__(self, space: Space[Any], config: Config, num_envs: int) -> None:
        self._layout, self._num_envs = Layout(space, "action"), num_envs
        leaves, taken = self._layout.leaves, printable(space)
        if not all(leaf.fixed for leaf in leaves):
            raise BridgeError(f"RLinf's actions are numbers, but the clients take {taken}.")
        self._edges = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        self.size = size = int(self._edges[-1])
        if config.action_dim not in (None, size):
            raise BridgeError(
                f"{config.action_dim_key} is {config.action_dim}, but the clients take "
                f"{size}: {taken}."
            )
        bounds = action_bounds(config, size, default=np.inf)
        self._bounds = bounds if config.clips and np.isfinite(bounds).any() else None

    def convert(self, chunk: Any) -> Any:
        chunk = as_array(chunk)
        if chunk.ndim != 3 or chunk.shape[::2] != (self._num_envs, self.size) or not chunk.size:
            raise ValueError(
                f"The actions have shape {chunk.shape}, not ({self._num_envs}, chunk, "
                f"{self.size}). The model's action_dim must be that of the clients' "
                f"{printable(self._layout.space)}."
            )
        if self._bounds:
            chunk = np.clip(chunk, *self._bounds).astype(chunk.dtype, copy=False)
        batch, columns = chunk.shape[:2], []
        parts = np.split(chunk, self._edges[:-1], axis=2)
        for leaf, part in zip(self._layout.leaves, parts, strict=True):
            part = part.reshape(batch + leaf.shape)
            columns.append(
                part if isinstance(leaf.space, spaces.Box) else leaf.conform(part, batch)
            )
        return self._layout.join(columns)


def as_array(actions: Any) -> Array:
    if isinstance(actions, torch.Tensor):
        actions = actions.detach().cpu()
        actions = (actions.float() if actions.dtype == torch.bfloat16 else actions).numpy()
    return np.asarray(actions)


def action_bounds(config: Config, size: int, default: float) -> tuple[Array, Array]:
    """`action_low` and `action_high`. A missing one is -`default` or `default`, if that fits."""
    given_low, given_high = config.bounds
    high = _bound("action_high", default if given_high is None else given_high, size)
    low = _bound("action_low", np.minimum(-default, high) if given_low is None else given_low, size)
    if given_high is None:
        high = np.maximum(low, high)
    if not (low <= high).all():
        raise ValueError(f"action_low ({given_low}) must not be above action_high ({given_high})")
    return low, high


def _bound(key: str, value: Any, size: int) -> Array:
    try:
        return np.broadcast_to(np.asarray(value, np.float64), (size,))
    except (TypeError, ValueError):
        raise ValueError(f"{key} must be a number or a list of {size}, not {value!r}") from None
