"""Questions about an env that can be answered without running it or importing its library."""

import inspect
from typing import Any

from stepwire._client.apis.layers import owner_of, wrappers_of
from stepwire._wire.messages import class_name


def class_names(value: Any) -> list[str]:
    """Of its class and their bases, as in 'gym.Env'."""
    return [class_name(kind) for kind in type(value).__mro__]


def attribute(env: Any, name: str) -> Any:
    """That of the outermost wrapper which has it, else None."""
    return getattr(owner_of(env, name), name, None)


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
