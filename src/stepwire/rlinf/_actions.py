"""RLinf's flat action vectors in the clients' action space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from stepwire._errors import BridgeError, printable
from stepwire._wire.layout import Layout
from stepwire.rlinf._config import Config


class Actions:
    def __init__(self, space: Space[Any], config: Config, num_envs: int) -> None:
        self._layout, self._num_envs = Layout(space, "action"), num_envs
        leaves, taken = self._layout.leaves, printable(space)
        if not all(leaf.fixed for leaf in leaves):
            raise BridgeError(f"RLinf's actions are numbers, but the clients take {taken}.")
        self._edges = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        self._size = size = int(self._edges[-1])
        if config.action_dim not in (None, size):
            raise BridgeError(
                f"{config.action_dim_key} is {config.action_dim}, but the clients take "
                f"{size}: {taken}."
            )
        low, high = config.bounds
        self._bounds = None
        if low is not None or high is not None:
            self._bounds = _bound("action_low", low, size), _bound("action_high", high, size)
            if not (self._bounds[0] <= self._bounds[1]).all():
                raise ValueError(f"action_low ({low}) must not be above action_high ({high})")

    def convert(self, chunk: Any) -> Any:
        if isinstance(chunk, torch.Tensor):
            chunk = chunk.detach().cpu()
            chunk = (chunk.float() if chunk.dtype == torch.bfloat16 else chunk).numpy()
        chunk = np.asarray(chunk)
        if chunk.ndim != 3 or chunk.shape[::2] != (self._num_envs, self._size) or not chunk.size:
            raise ValueError(
                f"The actions have shape {chunk.shape}, not ({self._num_envs}, chunk, "
                f"{self._size}). The model's action_dim must be that of the clients' "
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


def _bound(key: str, value: Any, size: int) -> Any:
    if value is None:
        value = -np.inf if key == "action_low" else np.inf
    try:
        return np.broadcast_to(np.asarray(value, np.float64), (size,))
    except (TypeError, ValueError):
        raise ValueError(f"{key} must be a number or a list of {size}, not {value!r}") from None
