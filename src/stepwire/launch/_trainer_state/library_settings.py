"""Finds what a script has set in installed libraries, whose modules are too many to record.

That is the usual process-wide settings, and what the user's code assigns in them.
"""

import ast
import contextlib
import re
import sys
from collections.abc import Callable, Container, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from stepwire.launch._trainer_state.modules import SCRIPT_NAMES, look_up
from stepwire.launch._trainer_state.script import Target, parsed, targets_in

_ASSIGNMENT = re.compile(r"^\w+[.\[][^=\n(]*=(?!=)", re.MULTILINE)
# By module: the function that reads a setting, and the one that takes its result.
_USUAL = {
    "decimal": [("getcontext", "setcontext")],
    "socket": [("getdefaulttimeout", "setdefaulttimeout")],
    "torch": [
        ("get_default_dtype", "set_default_dtype"),
        ("get_default_device", "set_default_device"),
        ("get_float32_matmul_precision", "set_float32_matmul_precision"),
        ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
        ("get_num_threads", "set_num_threads"),
        ("is_grad_enabled", "set_grad_enabled"),
    ],
}


class Setting(NamedTuple):
    module: str  # after whose import it is applied
    name: str
    value: Any
    apply: Callable[[Any], None]
    read: Callable[[], Any] | None = None  # what a client has there, which may do as it is


def usual_settings() -> Iterator[Setting]:
    for module, pairs in _USUAL.items():
        for read, write in pairs:
            # It may not be imported, or be a version that lacks the setting or refuses to read it.
            with contextlib.suppress(AttributeError, RuntimeError):
                value = getattr(sys.modules.get(module), read)()
                yield Setting(
                    module, f"{module}.{read}()", value, partial(_set, module, read, write)
                )


def _set(module: str, read: str, write: str, value: Any) -> None:
    current = look_up(module, read)()
    if write == "set_num_threads":  # no more than this client's share of the cores
        value = min(value, current)
    if value != current:
        look_up(module, write)(value)


def assignments(targets: list[Target], scope: str, carried: Container[str]) -> Iterator[Setting]:
    """Such as `cv2.config.LIMIT = 5` in the module `scope`, each with its present value."""
    for target in targets:
        try:
            module, path, owner = _locate(ast.unparse(target.value).split("."), scope)
            is_item = isinstance(target, ast.Subscript)
            key = (
                target.attr if isinstance(target, ast.Attribute) else ast.literal_eval(target.slice)
            )
            value = owner[key] if is_item else getattr(owner, key)
        except Exception:  # it is not in a module or a class, or the script has not got that far
            continue
        others = module in carried or module in ("", *SCRIPT_NAMES)
        if not others and module.partition(".")[0] not in ("stepwire", *sys.stdlib_module_names):
            place = module, path, key, is_item
            yield Setting(
                module, ast.unparse(target), value, partial(_assign, *place), partial(_read, *place)
            )


def top_level_targets(source: str) -> list[Target]:
    """Of a module, found without parsing all of it."""
    trees = (tree for line in _ASSIGNMENT.findall(source) for tree in parsed(line + "0"))
    return targets_in(node for tree in trees for node in ast.walk(tree))


def _locate(names: list[str], scope: str) -> tuple[str, str, Any]:
    """What these names lead to from that module: its module, its path in there, and itself."""
    path: list[str] = []
    module, value = "", sys.modules[scope]
    for name in names:
        value = getattr(value, name)
        if isinstance(value, ModuleType):
            module, path = value.__name__, []
        elif isinstance(value, type):
            module, path = value.__module__, [value.__qualname__]
        else:
            path.append(name)
    return module, ".".join(path), value


def _read(module: str, path: str, key: Any, is_item: bool) -> Any:
    owner = look_up(module, path)
    return owner[key] if is_item else getattr(owner, key)


def _assign(module: str, path: str, key: Any, is_item: bool, value: Any) -> None:
    owner = look_up(module, path)
    if is_item:
        owner[key] = value
    else:
        setattr(owner, key, value)
