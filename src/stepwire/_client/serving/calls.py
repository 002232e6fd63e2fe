"""What a remote call does to an env, or to the envs inside a VectorEnv."""

import inspect
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from stepwire import _compat
from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.layers import Adapter, owner_of, wrappers_of
from stepwire._errors import Unsupported
from stepwire._wire.messages import METHOD_CALLS, SETS, Call, CallOp


@dataclass
class Notes:
    """What a server that keeps a record needs to know of a call."""

    carried_out: int | None = None  # for how many envs, if that is known
    ran_code: bool = False  # a method, or a setter
    changed: bool | None = None  # whether it has changed an env, if it was watched and that shows
    saved_states: list[tuple[int, Any]] = field(default_factory=list)


def apply_each(
    envs: Iterable[Any], request: Call, args: list[Any], kwargs: dict[str, Any], notes: Notes
) -> list[Any]:
    """A set has one argument for each env. Any other call gives every env all of them."""
    is_set = request.op in SETS
    return [
        apply(env, request, args[position : position + 1] if is_set else args, kwargs, notes)
        for position, env in enumerate(envs)
    ]


def apply(
    env: Any, request: Call, args: Sequence[Any], kwargs: dict[str, Any], notes: Notes
) -> Any:
    op, name = request.op, request.name
    if op == "wrapped":
        return _is_wrapped(env, name)
    if request.layer:
        own = [layer for layer in wrappers_of(env) if not isinstance(layer, Adapter)]
        env = own[0 if request.layer == "outermost" else -1]
        if op == "has":
            return hasattr(env, name)
        owner = env
    elif op in ("get", *METHOD_CALLS):  # as in-process, the innermost's property runs only once
        owner = owner_of(env, name, wrappers_only=True)
    else:
        owner = None if op == "set_outer" else owner_of(env, name)
    if op in SETS:
        target = env if owner is None else owner
        if isinstance(target, Adapter) and name not in dir(target):
            target = target.env  # the outermost of the factory's own
        hooked = any("__setattr__" in vars(kind) for kind in type(target).__mro__[:-1])
        notes.ran_code |= hooked or inspect.isdatadescriptor(getattr(type(target), name, None))
        return setattr(target, name, *args)
    if op == "has":
        return owner is not None
    value = getattr(wrappers_of(env)[-1] if owner is None else owner, name)
    if op == "call" or (op == "get_or_call" and callable(value)):
        notes.ran_code = True
        return value(*args, **kwargs)
    return value


def _is_wrapped(env: Any, name: str) -> bool:
    """Classes are compared by name, so nothing is imported on the server's word."""
    return any(name in class_names(wrapper) for wrapper in wrappers_of(env)[:-1])


def runs_no_code(env: Any, request: Call) -> bool:
    """Whether the call is sure only to look up an attribute, if it finds one at all."""
    if request.op == "call":
        return False
    for layer in wrappers_of(env):
        for kind in type(layer).__mro__[:-1]:
            names = vars(kind)
            hooked = "__getattr__" in names or "__getattribute__" in names
            if hooked or hasattr(type(names.get(request.name)), "__get__"):
                return False
        if callable(inspect.getattr_static(layer, request.name, None)):
            return False
    return True


def apply_to_vector(
    env: Any, request: Call, args: list[Any], kwargs: dict[str, Any], notes: Notes
) -> list[Any]:
    op, name, inner = request.op, request.name, env.unwrapped
    if name == "render" and op in METHOD_CALLS:
        frames = env.render()
        return [None if frames is None else frames[index] for index in request.envs]
    if isinstance(inner, SyncVectorEnv):
        return apply_each(
            [inner.envs[index] for index in request.envs], request, args, kwargs, notes
        )
    kind = type(inner).__name__
    if op not in ("get", "has", "wrapped") and request.envs != list(range(env.num_envs)):
        raise Unsupported(f"a client's {kind} can only call or set '{name}' on all of its envs")
    if isinstance(inner, AsyncVectorEnv):
        notes.ran_code = op in METHOD_CALLS  # its workers do not say
        results = _ask_workers(inner, op, name, args, kwargs)
        return [results[index] for index in request.envs]
    # A batched simulator is one object, so it has one answer for all of its envs.
    if op in SETS:
        if any(value != request.args[0] for value in request.args):
            raise Unsupported(f"a client's {kind} has one '{name}' for all of its envs")
        request, args = msgspec.structs.replace(request, op="set"), args[:1]
    return [apply(env, request, args, kwargs, notes)] * len(request.envs)


def _ask_workers(
    env: Any, op: CallOp, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    if op == "wrapped":
        env.set_attr("_stepwire_is_wrapped", _is_wrapped_in_worker)
        answers = list(env.call("_stepwire_is_wrapped", name))
        if None in answers:
            raise Unsupported("an AsyncVectorEnv with its own worker cannot tell its wrappers")
        return answers
    if op in SETS:
        return [env.set_attr(name, args)] * env.num_envs
    # A worker that is asked for what it lacks ends, and takes its env with it.
    present = _compat.workers_have(env, name)
    if op == "has":
        if present is None:
            raise Unsupported("Gymnasium 0.29's AsyncVectorEnv cannot tell what its envs have")
        return present
    if present is not None and not all(present):
        raise AttributeError(f"env {present.index(False)} has no attribute '{name}'")
    if op == "get":
        return list(env.call("get_wrapper_attr", name))
    return list(env.call(name, *args, **kwargs))


def _is_wrapped_in_worker(name: str) -> bool | None:
    """Gymnasium's worker calls an env's attribute without the env, which is the worker's `env`."""
    env = sys._getframe(1).f_locals.get("env")
    return _is_wrapped(env, name) if isinstance(env, Env) else None
