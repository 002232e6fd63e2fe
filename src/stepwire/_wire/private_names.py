"""Which calls would reach a name that begins with an underscore. Both sides refuse those."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stepwire._wire.messages import METHOD_CALLS

# Methods that reach an attribute by its name, such as get_wrapper_attr, or a vector env's call.
_ACCESSOR = re.compile(
    r"(^|[._])(get|set|has|del)?attr(ibute)?s?($|_)|(^|\.)(call|env_method)($|_)"
)
_NOT_NAMES = ("value", "values")


def private_name(op: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The first that the call would reach, directly or through any number of accessors."""
    if op == "wrapped":  # it names a class
        return None
    names, positional = [name], iter(args)
    keywords = [value for key, value in kwargs.items() if key not in _NOT_NAMES]
    while names:
        for each in names:
            if each.startswith("_") or "._" in each:
                return each
        if op not in METHOD_CALLS or not any(map(_ACCESSOR.search, names)):
            break
        # Accessors differ in what they call their first argument, so any keyword may be it.
        given = [next(positional, None), *keywords]
        names, keywords = [each for value in given for each in _texts(value)], []
    return None


def _texts(value: Any) -> list[str]:
    several = value if isinstance(value, (list, tuple)) else [value]
    return [each for each in several if isinstance(each, str)]
