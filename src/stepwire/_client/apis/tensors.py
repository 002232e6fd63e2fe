"""Between torch's tensors and numpy's arrays, without importing torch where the env has not."""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np


def _replace(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with each part of that kind changed. What has no such part stays the same object."""
    of_objects = isinstance(value, np.ndarray) and value.dtype == object
    if isinstance(value, kind) and not of_objects:
        return change(value)
    if isinstance(value, Mapping):
        old = list(value.values())
    elif isinstance(value, (list, tuple)) or of_objects:
        old = list(getattr(value, "flat", value))
    else:
        return value
    new = [_replace(part, kind, change) for part in old]
    if all(ours is theirs for ours, theirs in zip(new, old, strict=True)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value.keys(), new, strict=True))
    if of_objects:
        return np.fromiter(new, object, len(new)).reshape(value.shape)
    return new if isinstance(value, list) else tuple(new)


def to_arrays(value: Any) -> Any:
    """Every tensor in it as an array, from whatever device."""
    torch = sys.modules.get("torch")
    if torch is None:
        return value

    def to_array(tensor: Any) -> Any:
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()

    return _replace(value, torch.Tensor, to_array)


def to_tensors(value: Any, device: Any) -> Any:
    """Every array in it as a tensor of the same dtype, unless the device is "numpy"."""
    if device is None or device == "numpy":
        return value
    torch = importlib.import_module("torch")
    return _replace(value, (np.ndarray, np.generic), partial(torch.as_tensor, device=device))


def device_of(value: Any, declared: Any) -> Any:
    """None if it holds no tensor. Else `declared` if that names a device, or its first tensor's."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    found: list[Any] = []
    _replace(value, torch.Tensor, found.append)
    if not found:
        return None
    return declared if isinstance(declared, (str, torch.device)) else found[0].device


class TensorEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One env that works with tensors on some device, as one that takes and gives arrays."""

    def __init__(self, env: Any, action_device: Any) -> None:
        super().__init__(env)
        self._action_device = action_device

    def reset(self, **arguments: Any) -> Any:
        return to_arrays(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return to_arrays(self.env.step(to_tensors(action, self._action_device)))

    def render(self) -> Any:
        return to_arrays(self.env.render())
