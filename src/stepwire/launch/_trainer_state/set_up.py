"""Finds the values which only say that a process has done a one-time set-up.

After `if not started: start(); started = True`, only the trainer has started anything. A client
that took its flag, or its handle from `if handle is None: handle = connect()`, would never start.
"""

import dis
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from stepwire.launch._trainer_state.snapshot import function_in


def marks_of_set_up(
    owner: Any, fresh: dict[Any, Any], wanted: dict[Any, Any], failed: set[Any]
) -> Iterator[str]:
    """Among the members of a module or class, as imported and as the trainer has them."""
    suspects = {
        name
        for name, value in fresh.items()
        if (value is False and wanted.get(name) is True)
        or (value is None and type(wanted.get(name)) in (int, bool))
    }
    if not suspects or not isinstance(owner, (ModuleType, type)):
        return
    values = list(fresh.values())
    values += [each for value in values if isinstance(value, type) for each in vars(value).values()]
    for function in filter(None, map(function_in, values)):
        written, once = _assigned_by(function, isinstance(owner, ModuleType))
        changed = {name for name in written if wanted.get(name) is not fresh.get(name)}
        # If its work was to set other values, and they have arrived, then it is done here too.
        if changed <= suspects & once or written & failed:
            yield from suspects & once


def _assigned_by(function: FunctionType, in_module: bool) -> tuple[set[str], set[str]]:
    """The names that it assigns, and those that it reads and then sets to True or by a call."""
    scope, distance = ("GLOBAL", 1) if in_module else ("ATTR", 2)  # from the value to its store
    steps = list(dis.get_instructions(function))
    read, written, once = set(), set(), set()
    for index, step in enumerate(steps):
        if step.opname == f"LOAD_{scope}":
            read.add(step.argval)
        elif step.opname == f"STORE_{scope}":
            written.add(step.argval)
            value = steps[index - distance]
            if step.argval in read and (value.argval is True or value.opname.startswith("CALL")):
                once.add(step.argval)
    return written, once
