"""Finds what a script has set in installed libraries, whose modules are too many to record.

That is the usual process-wide settings, and what statements at the script's top level assign.
"""

import ast
import contextlib
import linecache
import sys
from collections.abc import Callable, Container, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from stepwire.launch._trainer_state.modules import SCRIPT_NAMES, look_up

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


def script_source() -> str:
    """Empty for a notebook or `python -c`."""
    script = sys.modules["__main__"]
    return "".join(linecache.getlines(getattr(script, "__file__", None) or "", vars(script)))


def top_level_targets() -> list[ast.Attribute | ast.Subscript]:
    """Such as `config.SCALE`, if assigned outside functions, classes and the `__main__` guard."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError):  # an edit is in progress
        nodes.append(ast.parse(script_source()))
    for node in nodes:
        nodes += filter(_always_runs, ast.iter_child_nodes(node))
    targets = (node for node in nodes if isinstance(node, (ast.Attribute, ast.Subscript)))
    return [node for node in targets if isinstance(node.ctx, ast.Store)]


def _always_runs(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return "__name__" not in ast.unparse(node.test)
    return not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda))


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


def assignments(targets: list[Any], carried: Container[str]) -> Iterator[Setting]:
    """Such as `cv2.config.LIMIT = 5`, each with the value that is there now."""
    for target in targets:
        try:
            module, path, owner = _locate(ast.unparse(target.value).split("."))
            is_item = isinstance(target, ast.Subscript)
            key = ast.literal_eval(target.slice) if is_item else target.attr
            value = owner[key] if is_item else getattr(owner, key)
        except Exception:  # it is not in a module or a class, or the script has not got that far
            continue
        others = module in carried or module in ("", *SCRIPT_NAMES)
        if not others and module.partition(".")[0] not in sys.stdlib_module_names:
            apply = partial(_assign, module, path, key, is_item)
            yield Setting(module, ast.unparse(target), value, apply)


def _locate(names: list[str]) -> tuple[str, str, Any]:
    """What these names lead to from the script: its module, its path in there, and itself."""
    path: list[str] = []
    module, value = "", sys.modules["__main__"]
    for name in names:
        value = getattr(value, name)
        if isinstance(value, ModuleType):
            module, path = value.__name__, []
        elif isinstance(value, type):
            module, path = value.__module__, [value.__qualname__]
        else:
            path.append(name)
    return module, ".".join(path), value


def _assign(module: str, path: str, key: Any, is_item: bool, value: Any) -> None:
    owner = look_up(module, path)
    if is_item:
        owner[key] = value
    else:
        setattr(owner, key, value)
