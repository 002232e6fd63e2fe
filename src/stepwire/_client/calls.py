"""What a remote call does to one env."""

from collections.abc import Iterable, Sequence
from typing import Any

from stepwire import _compat
from stepwire._wire.messages import SETS, Call, CallOp, class_name


def apply_each(
    envs: Iterable[Any], request: Call, args: list[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """A set has one argument for each env. Any other call gives every env all of them."""
    op, name = request.op, request.name
    return [
        apply(env, op, name, args[position : position + 1] if op in SETS else args, kwargs)
        for position, env in enumerate(envs)
    ]


def apply(env: Any, op: CallOp, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op == "wrapped":
        # Classes are compared by name, so nothing is imported on the server's word.
        wrappers = _compat.wrappers_of(env)[:-1]
        kinds = {kind for wrapper in wrappers for kind in type(wrapper).__mro__}
        return name in map(class_name, kinds)
    if op == "set_outer":
        return setattr(env, name, *args)
    owner = _compat.owner_of(env, name)
    if op == "set":
        return setattr(owner, name, *args)
    if op == "has":
        return hasattr(owner, name)
    value = getattr(owner, name)
    if op == "call" or (op == "get_or_call" and callable(value)):
        return value(*args, **kwargs)
    return value
