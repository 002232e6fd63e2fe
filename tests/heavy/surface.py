"""Prints, as JSON, the public names, arguments and flags of whichever stepwire this Python has."""

import contextlib
import importlib
import inspect
import io
import json
import re

import stepwire
from stepwire._cli import main

MODULES = ["", ".server", ".sb3", ".gym", ".rlinf", ".trl", ".sandbox", ".launch"]
COMMANDS = ["client", "demo", "plot", "check", "status"]


def arguments(function):
    """Each one's name, kind and default; None for what is not a Python function."""
    if not inspect.isfunction(function):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("stepwire")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    public = {name for name in names if not name.startswith("_")}
    return {name: arguments(getattr(kind, name, None)) for name in {"__init__", *public}}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"--[a-z][a-z-]*", shown.getvalue().partition("\n\n")[0])))


def surface():
    found = {f"stepwire {command} {flag}": None for command in COMMANDS for flag in flags(command)}
    for module in map(importlib.import_module, [f"stepwire{name}" for name in MODULES]):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = arguments(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": given for member, given in members(value).items()}
                public = [base for base in value.__mro__[1:] if "._" not in base.__module__]
                public += [base for base in value.__mro__[1:] if hasattr(stepwire, base.__name__)]
                found |= {f"{path} is a {base.__name__}": None for base in public}
    return found


if __name__ == "__main__":
    print(json.dumps(surface()))
