"""Carries what a script has set in installed libraries, whose modules are too many to record.

That is the usual process-wide settings, and what statements at the script's top level assign.
"""

import ast
import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stepwire.launch._trainer_state.own_code import own_and_library_modules
from stepwire.launch._trainer_state.packing import Packer, Unpacker
from stepwire.launch._trainer_state.script import assigned_in
from stepwire.launch._trainer_state.snapshot import look_up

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


@dataclass(frozen=True)
class Setting:
    name: str
    source: int | str  # the part with a function that is given the module, or why there is none


# A module's name, a setting's name, and what puts the setting in place in that module.
_Found = tuple[str, str, Callable[[ModuleType], None]]


def pack_settings(packer: Packer, syntax: list[ast.AST]) -> dict[str, list[Setting]]:
    """By the module after whose import they are applied."""
    settings: dict[str, list[Setting]] = {}
    for module, name, apply in (*_usual(), *_seeds(syntax), *_assignments(syntax)):
        try:
            source: int | str = packer.add(apply)
        except Exception as error:
            source = str(error)
        settings.setdefault(module, []).append(Setting(name, source))
    return settings


def apply_settings(
    settings: list[Setting],
    unpacker: Unpacker,
    tell: Callable[[str], None],
    module: ModuleType,
    execute: Callable[[], None],
) -> None:
    execute()
    for setting in settings:
        try:
            if isinstance(setting.source, str):
                raise TypeError(setting.source)
            unpacker.load(setting.source)(module)
        except Exception as error:
            tell(f"{setting.name} ({error})")


def _usual() -> Iterator[_Found]:
    for module, pairs in _USUAL.items():
        for read, write in pairs:
            # It may not be imported, or be a version that lacks the setting or refuses to read it.
            with contextlib.suppress(AttributeError, RuntimeError):
                value = getattr(sys.modules.get(module), read)()
                yield module, f"{module}.{read}()", partial(_set, read, write, value)


def _set(read: str, write: str, value: Any, module: ModuleType) -> None:
    current = getattr(module, read)()
    if write == "set_num_threads":  # no more than this client's share of the cores
        value = min(value, current)
    if value != current:
        getattr(module, write)(value)


def _seeds(syntax: list[ast.AST]) -> Iterator[_Found]:
    """After `np.random.seed(0)` at the top level, every kind of child starts from that seed.

    After one elsewhere only a fork does, and clients that draw the same numbers are seldom meant.
    """
    if not any(isinstance(s, ast.Call) and "seed" in ast.unparse(s.func) for s in syntax):
        return
    # `np.random.seed` takes the sequence away.
    if np.random.get_bit_generator().seed_seq is None:  # type: ignore[attr-defined]
        yield "numpy.random", "its seed", operator.methodcaller("set_state", np.random.get_state())
    # The seed that torch picks for itself has 64 bits.
    if (torch := sys.modules.get("torch")) and torch.initial_seed() < 1 << 32:
        yield "torch", "its seed", operator.methodcaller("set_rng_state", torch.get_rng_state())


def _assignments(syntax: list[ast.AST]) -> Iterator[_Found]:
    """Such as `CartPoleEnv.metadata["render_fps"] = 5`, each with the value that is there now."""
    targets = assigned_in(syntax)
    libraries = own_and_library_modules()[1] if targets else {}
    for target in targets:
        try:
            module, path, owner = _locate(ast.unparse(target.value).split("."))
            is_item = isinstance(target, ast.Subscript)
            key = (
                target.attr if isinstance(target, ast.Attribute) else ast.literal_eval(target.slice)
            )
            value = owner[key] if is_item else getattr(owner, key)
        except Exception:  # it is not in a module or a class, or the script has not got that far
            continue
        if module in libraries and module.partition(".")[0] not in sys.stdlib_module_names:
            yield module, ast.unparse(target), partial(_assign, path, key, is_item, value)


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


def _assign(path: str, key: Any, is_item: bool, value: Any, module: ModuleType) -> None:
    owner = look_up(module.__name__, path)
    if is_item:
        owner[key] = value
    elif isinstance(value, FunctionType) and getattr(owner, key, None) is value:
        raise TypeError("its name means something else in a new process")
    else:
        setattr(owner, key, value)
