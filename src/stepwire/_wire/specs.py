"""An `EnvSpec` as plain fields, for a peer that takes no pickles.

`gymnasium.make` imports and calls what a spec names, and Gymnasium's env checker does so unasked.
So a peer's spec keeps its entry point only if it names nothing but envs and wrappers that this
process has already.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from stepwire._wire.imported import find_class, path_of

_FACTS = ("id", "reward_threshold", "nondeterministic", "max_episode_steps", "kwargs")
_SWITCHES = ("order_enforce", "disable_env_checker")
_ONLY_IN_0_29 = ("autoreset", "apply_api_compatibility")


def facts_of(spec: EnvSpec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in _FACTS}


def recipe_of(spec: EnvSpec) -> dict[str, Any]:
    """The further fields that rebuild the env. There are none if they could not do so exactly."""
    entry_point = _named(spec.entry_point)
    if not entry_point or any(getattr(spec, name, False) for name in _ONLY_IN_0_29):
        return {}
    wrappers = [[each.name, each.entry_point, each.kwargs] for each in spec.additional_wrappers]
    switches = {name: getattr(spec, name) for name in _SWITCHES}
    return {"entry_point": entry_point, "wrappers": wrappers, **switches}


def build(fields: Mapping[str, Any]) -> EnvSpec:
    spec = EnvSpec(**{name: fields[name] for name in _FACTS})
    if "entry_point" not in fields:
        return spec
    entry_point, registered = fields["entry_point"], gymnasium.registry.get(spec.id)
    wrappers = tuple(WrapperSpec(*each) for each in fields["wrappers"])
    if not all(find_class(each.entry_point, gymnasium.Wrapper) for each in wrappers):
        return spec
    if registered and _named(registered.entry_point) == entry_point:
        spec.entry_point = registered.entry_point
        spec.vector_entry_point = registered.vector_entry_point
    elif find_class(entry_point, gymnasium.Env):
        spec.entry_point = entry_point
    else:
        return spec
    spec.additional_wrappers = wrappers
    spec.order_enforce, spec.disable_env_checker = (bool(fields[name]) for name in _SWITCHES)
    return spec


def _named(entry_point: Any) -> str | None:
    if isinstance(entry_point, str):
        return entry_point
    return path_of(entry_point) if hasattr(entry_point, "__qualname__") else None
