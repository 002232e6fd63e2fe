"""From a Gymnasium id, `module:factory` or callable to live envs."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any, TypeAlias

import gymnasium

from stepwire._client.apis.adapting import adapt
from stepwire._client.apis.layers import has_agents, wrappers_of
from stepwire._client.apis.parallel import agents_of
from stepwire._client.fingerprints.shared import SharedState
from stepwire._client.launched import making_slot
from stepwire._errors import BridgeError
from stepwire._wire.layout import Layout
from stepwire._wording import printable

Factory: TypeAlias = Callable[..., Any]
EnvSource: TypeAlias = str | Factory | Sequence[Factory]


def check_source(env: Any) -> None:
    listed = isinstance(env, Sequence) and env and all(map(callable, env))
    if not (isinstance(env, str) or callable(env) or listed):
        raise TypeError(
            "env must be a Gymnasium id, 'module:factory', a callable that makes an env, "
            f"or a list of such callables, not {printable(repr(env), 100)}"
        )


class Origin:
    """Where a client's envs come from. It owns what is known of the state that they share."""

    def __init__(
        self, source: EnvSource, kwargs: Mapping[str, Any], first_slot: int | None
    ) -> None:
        self._source, self._kwargs, self._first_slot = source, kwargs, first_slot
        self.shared = SharedState()

    def make(self, count: int | None) -> Any:
        """A list of envs, or one vector env."""
        with self.shared.making():
            return make_envs(self._source, count, self._kwargs, self._first_slot)

    def make_again(self, old: Any, number: int, offset: int) -> Any:
        """A successor for the env with that number, whose first slot has that offset."""
        source = self._source
        if not (isinstance(source, str) or callable(source)):
            source = source[number]
        slot = None if self._first_slot is None else self._first_slot + offset
        (env,) = make_envs(source, None, self._kwargs, slot)
        (_check_agents if has_agents(old) else _check_spaces)([old, env])
        return env


def make_envs(
    source: EnvSource, count: int | None, kwargs: Mapping[str, Any], first_slot: int | None = None
) -> Any:
    """A list of envs, or one vector env."""
    if isinstance(source, str):
        source = find_factory(source)
    check_source(source)
    factories = [source] * (count or 1) if callable(source) else source
    if (count or 0) % len(factories):  # it may be a multiple, if each env has several agents
        raise _wrong_count(len(factories), count)
    envs: list[Any] = []
    cores: set[int] = set()
    slots = 1  # of each env
    try:
        for factory in factories:
            with making_slot(first_slot, len(envs) * slots):
                envs.append(factory(**kwargs))
            _refuse_foreign_vector_env(envs[-1])
            core = wrappers_of(envs[-1])[-1]
            cores.add(id(getattr(core, "unwrapped", core)))
            if len(cores) < len(envs):
                raise BridgeError(
                    "The factory returned the same env twice. It must make a new one each time."
                )
            if not has_agents(envs[-1]):
                envs[-1] = adapt(envs[-1])
            if isinstance(envs[-1], gymnasium.vector.VectorEnv):
                alone = len(envs) == 1 and (callable(source) or len(factories) == 1)
                _check_size(envs[-1], count, alone)
                return envs[0]
            if any(map(has_agents, (envs[0], envs[-1]))):
                slots = _check_agents(envs)
                if callable(source) and len(envs) == _whole_envs(count, slots):
                    break
            else:
                _check_spaces(envs)
            if not callable(source) and count not in (None, len(source), len(source) * slots):
                raise _wrong_count(len(source), count)
    except BaseException:
        close_envs(envs)
        raise
    return envs


def _wrong_count(factories: int, count: int | None) -> ValueError:
    return ValueError(f"env has {factories} factories, but num_envs is {count}")


def _whole_envs(slots: int | None, agents: int) -> int:
    """A launcher cannot know the number of agents, so the server puts its mistake right."""
    if slots and slots % agents and slots > 1 and "STEPWIRE_CLIENT_INDEX" not in os.environ:
        raise BridgeError(
            f"This client is to serve {slots} slots, but each env takes a slot for each of its "
            f"{agents} agents. Make num_envs a multiple of {agents}."
        )
    return -(-(slots or 1) // agents)


def close_envs(envs: Sequence[Any]) -> None:
    """In order, and all of them even if one raises."""
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            stack.callback(getattr(env, "close", lambda: None))


def find_factory(name: str) -> Factory:
    module_name, _, attribute = name.rpartition(":")
    hint = "An env is a Gymnasium id, module:EnvId or module:factory."
    if _is_file(module_name):
        raise BridgeError(
            f"Cannot make '{name}': name a module, not a file, as in "
            f"'{PurePath(module_name).stem}:{attribute}', and start the client in its folder."
        )
    if module_name:
        hint = f"Nor has the module {module_name} a factory named '{attribute}'."
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise BridgeError(
                f"Cannot make '{name}': {error}. Install it, or start the client in its folder."
            ) from None
        if hasattr(module, attribute):
            factory: Factory = getattr(module, attribute)
            return factory
    elif name.startswith("ALE/") and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    return partial(_make_registered, name, hint)


def _is_file(module_name: str) -> bool:
    in_folder = module_name.startswith(".") or "/" in module_name or "\\" in module_name
    return in_folder or (module_name.endswith(".py") and os.path.isfile(module_name))


def _make_registered(name: str, hint: str, /, **kwargs: Any) -> Any:
    try:
        return gymnasium.make(name, **kwargs)
    except gymnasium.error.Error as error:
        raise BridgeError(f"Cannot make '{name}': {error} {hint}") from None


def _refuse_foreign_vector_env(env: Any) -> None:
    """These have an env's or a VectorEnv's names, with other meanings."""
    packages = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    if hasattr(type(env), "env_method"):
        kind = "an SB3"
    elif "supersuit" in packages and hasattr(env, "num_envs"):
        kind = "a SuperSuit"
    else:
        return
    raise BridgeError(
        f"The factory returned a {type(env).__name__}, not a Gymnasium env. That is {kind} vector "
        "env, which is not served. Have the factory return one env, since the bridge batches them."
    )


def _check_size(env: Any, count: int | None, alone: bool) -> None:
    if not alone:
        raise BridgeError("A list of factories must make single envs, but one made a VectorEnv.")
    if count not in (None, env.num_envs):
        raise BridgeError(
            f"The factory made a VectorEnv of {env.num_envs} envs, but this client is to serve "
            f"{count}. Make the two equal."
        )


def _check_agents(envs: list[Any]) -> int:
    """Returns how many agents each has."""
    both = [agents_of(env) for env in (envs[0], envs[-1]) if has_agents(env)]
    if len(both) < 2 or not both[0].equals(both[1]):
        raise BridgeError(
            f"Env {len(envs) - 1} and env 0 differ in their possible_agents, or in those agents' "
            "spaces. All envs must agree in both."
        )
    return len(both[0])


def _check_spaces(envs: list[Any]) -> None:
    first, env = envs[0], envs[-1]
    for name in ("observation_space", "action_space"):
        if not Layout(getattr(env, name), name).fits(Layout(getattr(first, name), name)):
            raise BridgeError(
                f"Env {len(envs) - 1} has the {name} {getattr(env, name)}, but env 0 has "
                f"{getattr(first, name)}. All envs must agree in keys, shapes and dtypes."
            )
