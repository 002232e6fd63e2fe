"""Questions about an env that can be answered without running it or importing its library."""

import inspect
from collections import ChainMap
from typing import Any

import gymnasium
import numpy as np

from stepwire._client.apis import tensors
from stepwire._client.apis.layers import owner_of, wrappers_of
from stepwire._wire.messages import class_name


def class_names(value: Any) -> list[str]:
    """Of its class and their bases, as in 'gym.Env'."""
    return [class_name(kind) for kind in type(value).__mro__]


def attribute(env: Any, name: str) -> Any:
    """That of the outermost wrapper which has it, else None."""
    return getattr(owner_of(env, name), name, None)


def counters(batch: Any, size: int) -> dict[tuple[int, str], Any]:
    """By layer and name, the attributes that hold an integer, or one for each of `size` envs."""
    layers = wrappers_of(batch)
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv):
        layers += [layer for env in layers[-1].envs for layer in wrappers_of(env)]
    found = {}
    for layer in layers:
        owners = layer, *type(layer).__mro__
        for name, value in ChainMap(*(getattr(each, "__dict__", {}) for each in owners)).items():
            is_array = isinstance(value, (np.ndarray, np.generic)) or tensors.is_tensor(value)
            if is_array and value.shape in ((), (size,)) and "int" in str(value.dtype):
                found[id(layer), name] = value.tolist()
            elif type(value) is int:
                found[id(layer), name] = value
    return found


def takes(env: Any, method: str, argument: str) -> bool | None:
    """Whether the method names the argument, through wrappers that pass their keywords on.

    None if it takes any keyword, and so may or may not heed this one.
    """
    for layer in wrappers_of(env):
        try:
            parameters = inspect.signature(getattr(layer, method)).parameters
        except (AttributeError, TypeError, ValueError):  # as for a method written in C
            return None
        if argument in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return None
