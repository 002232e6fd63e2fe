"""An env's wrappers, in whichever library's style, and the env beneath them."""

import sys
from typing import Any

import gymnasium

from stepwire._compat import OLD, VectorWrapper


class Adapter:
    """Gives `env` Gymnasium's API, and shows its public attributes."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.env, name)


def has_agents(env: Any) -> bool:
    """Whether it is one of PettingZoo's envs, whose spaces are methods that take an agent."""
    space = getattr(env, "observation_space", None)
    return callable(space) and not isinstance(space, gymnasium.Space)


def wrappers_of(env: Any) -> list[Any]:
    """The env and each layer beneath it, outermost first."""
    layers = [env]
    while (inner := _beneath(layers[-1])) is not None:
        layers.append(inner)
    return layers


def _beneath(layer: Any) -> Any:
    old_wrapper = getattr(sys.modules.get("gym"), "Wrapper", ())
    if isinstance(layer, (gymnasium.Wrapper, VectorWrapper, Adapter, old_wrapper)):
        return layer.env
    if has_agents(layer) and getattr(layer, "unwrapped", layer) is not layer:
        return vars(layer).get("aec_env", vars(layer).get("env"))
    return None


def owner_of(env: Any, name: str, wrappers_only: bool = False) -> Any:
    """The outermost layer that has the attribute itself, else None.

    All wrappers but those of Gymnasium 1.0 and later show what they wrap as their own.
    """
    layers = wrappers_of(env)
    for layer in layers[:-1] if wrappers_only else layers:
        keeps_apart = not OLD and isinstance(layer, (gymnasium.Wrapper, VectorWrapper))
        if hasattr(layer, name) if keeps_apart or layer is layers[-1] else name in dir(layer):
            return layer
    return None
