"""Finds the class that a peer names, among those that this process has imported by itself."""

import inspect
import sys
from typing import Any


def path_of(kind: Any) -> str:
    """As in 'json.decoder:JSONDecodeError'."""
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(path: str, base: type) -> type | None:
    """The subclass of `base` at that path, if any. No code runs, not even a lazy module's."""
    module, _, qualified_name = path.partition(":")
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = inspect.getattr_static(found, name, None)
    return found if issubclass(type(found), type) and type.__subclasscheck__(base, found) else None
