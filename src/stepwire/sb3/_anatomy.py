"""Sorts the objects that callbacks hold into kinds, and reads and changes each kind in place."""

import abc
import argparse
import collections
import concurrent.futures
import contextlib
import copyreg
import csv
import dis
import enum
import functools
import inspect
import io
import logging
import os
import sys
import threading
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper
from tqdm import tqdm

from stepwire.sb3 import _files, _pickles

# How a member is reached, and its name. A "link" leads on to other objects, but cannot be set.
Key = tuple[str, Any]
Members = dict[Key, Any]


class Kind(enum.Enum):
    CONSTANT = "cannot change"
    BUNDLE = "cannot change, but its members can, like a tuple"
    TOOL = "belongs to the process and has no state of the run, like a lock"
    OPEN = "has members that can be set"
    ENV = "is restored by repeating what it was asked, and has a few members too"
    VALUE = "is restored whole and in place, like an array or a file"
    SEALED = "can only be replaced with a copy, like an iterator"


CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, PurePath, types.ModuleType),
    *(np.generic, np.dtype, torch.device, torch.dtype),
)
CODE = type, types.FunctionType, types.ModuleType
_BUNDLES = tuple, frozenset, types.MethodType, types.BuiltinMethodType, functools.partial
_TOOLS = (
    *(logging.Logger, logging.Handler, tqdm, ProgressBarCallback, _pickles.CSV_WRITER),
    *(threading.Thread, threading.Event, concurrent.futures.Executor, *_pickles.LOCKS),
    torch.utils.hooks.RemovableHandle,
)
_ALWAYS_OPEN = BaseCallback, VecEnvWrapper, torch.nn.Module, torch.optim.Optimizer, types.CellType
_SEQUENCES = list, set, collections.deque
_OPEN_BASES = {
    *(object, abc.ABC, typing.Generic, types.SimpleNamespace, *argparse.Namespace.__mro__),
    *(dict, collections.defaultdict, collections.OrderedDict, collections.Counter, *_SEQUENCES),
    csv.DictWriter,
}
_SB3 = "stable_baselines3.", "sb3_contrib."
_OPEN_PACKAGES = *_SB3, "gymnasium.spaces.", "torch.optim."
_NOT_STATE = (
    (BaseCallback, {"model", "locals", "globals"}),
    (VecEnvWrapper, {"class_attributes"}),
    (torch.nn.Module, {name for name in vars(torch.nn.Module()) if "hook" in name}),
)
_OF_ENVS = "env", "envs", "action_space", "_seeds", "_options"
_OF_MONITORS = "episode_returns episode_lengths episode_times total_steps t_start results_writer"


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is part of the user's project, and not of an installed library."""
    if str(module).partition(".")[0] in {*sys.stdlib_module_names, "stepwire"}:
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(PurePath(file).parts)


def _is_users_module(value: object) -> bool:
    if type(value) is not types.ModuleType:
        return False
    is_python = str(vars(value).get("__file__")).endswith(".py") or "__path__" in vars(value)
    return is_python and _is_users(value.__name__)


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if _is_users_module(value):
        return Kind.OPEN
    if isinstance(value, CONSTANTS):
        return Kind.CONSTANT
    if isinstance(value, _BUNDLES):
        return Kind.BUNDLE
    if isinstance(value, _pickles.ENVS) and not isinstance(value, VecEnvWrapper):
        return Kind.ENV
    if isinstance(value, type):
        is_open = _is_users(value.__module__) and not issubclass(value, enum.Enum)
        return Kind.OPEN if is_open else Kind.CONSTANT
    if isinstance(value, _TOOLS) or _is_ours(value) or _is_stream(value):
        return Kind.TOOL
    if isinstance(value, types.FunctionType):
        return Kind.OPEN if _is_users(value.__module__) or value.__closure__ else Kind.CONSTANT
    if isinstance(value, np.ndarray):
        return Kind.VALUE if value.flags.writeable and value.dtype != object else Kind.SEALED
    if isinstance(value, _ALWAYS_OPEN) or _has_only_open_bases(cls):
        return Kind.OPEN
    in_place = _files.is_file(value) or _files.is_writer(value) or _setter(value)
    return Kind.VALUE if in_place else Kind.SEALED


def _is_ours(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return str(value.__module__).startswith(__package__)
    return any(base.__module__.startswith(__package__) for base in type(value).__mro__)


def _is_stream(value: object) -> bool:
    standard = sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    is_null = isinstance(value, io.IOBase) and getattr(value, "name", None) == os.devnull
    return is_null or any(value is each for each in standard)


def _has_only_open_bases(cls: type) -> bool:
    return all(
        base in _OPEN_BASES
        or base.__module__.startswith(_OPEN_PACKAGES)
        or (_is_users(base.__module__) and (base.__dictoffset__ or "__slots__" in vars(base)))
        for base in cls.__mro__
    )


def has_own_methods(value: object) -> bool:
    """Whether it says by itself what its state is. A wrapper hands unknown names on to its env."""
    methods = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return methods and isinstance(value, (BaseCallback, VecEnvWrapper))


def members(value: Any) -> Members:
    """Of an object that is `OPEN` or an `ENV`."""
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # which an empty one raises
            return {("attribute", "cell_contents"): value.cell_contents}
        return {}
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, types.ModuleType):
        return _of_module(value)
    found: Members = {("attribute", name): each for name, each in _attributes(value).items()}
    if isinstance(value, dict):
        found.update({("item", key): each for key, each in value.items()})
    elif isinstance(value, _SEQUENCES):
        found["items", ""] = tuple(value)
    if _is_users(type(value).__module__) and kind_of(value) is Kind.OPEN:  # noqa: SIM102
        if not has_own_methods(value):
            found["link", "__class__"] = type(value)
    return found


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    if kind_of(value) is Kind.ENV:
        names = *_OF_ENVS, *(_OF_MONITORS.split() if isinstance(value, Monitor) else ())
        own = {name: found[name] for name in names if name in found}
        return {name: each for name, each in own.items() if _is_envs_part(name, each)}
    if has_own_methods(value):  # which need not know of SB3's own attributes, such as n_calls
        bases = [base for base in type(value).__mro__ if base.__module__.startswith(_SB3)]
        codes = [vars(base)["__init__"].__code__ for base in bases if "__init__" in vars(base)]
        found = {name: found[name] for code in codes for name in code.co_names if name in found}
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if hasattr(value, name):
            found[name] = getattr(value, name)
    if isinstance(value, collections.defaultdict):
        found["default_factory"] = value.default_factory
    hidden = [name for cls, names in _NOT_STATE if isinstance(value, cls) for name in names]
    return {name: each for name, each in found.items() if name not in hidden}


def _is_envs_part(name: str, value: Any) -> bool:
    """An env may well use `env` for a simulator that is no env."""
    inner = value if isinstance(value, list) else [value]
    return name not in ("env", "envs") or all(isinstance(each, gymnasium.Env) for each in inner)


def _of_function(function: types.FunctionType) -> Members:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found: Members = {("link", name): cell for name, cell in cells}
    found["link", "__defaults__"] = function.__defaults__
    found["link", "__kwdefaults__"] = function.__kwdefaults__
    for name, each in vars(function).items():
        found["link" if name.startswith("__") else "attribute", name] = each
    if _is_users(function.__globals__.get("__name__")):
        for name in _names(function.__code__, "_GLOBAL"):
            if name in function.__globals__:
                found["global", name] = function.__globals__[name]
        for name in _names(function.__code__, "IMPORT_NAME"):
            found["link", f"import {name}"] = sys.modules.get(name)
    return found


@functools.cache
def _names(code: types.CodeType, ending: str) -> list[str]:
    """The operands of the instructions with that ending, also in inner functions."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(ending)]
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names + [name for each in inner for name in _names(each, ending)]


def global_variables(value: Any) -> list[tuple[str, str]]:
    """The module and the name of each global that a function uses, if it holds no code."""
    found = _of_function(value) if isinstance(value, types.FunctionType) else {}
    data = [key for key, each in found.items() if not (callable(each) or inspect.ismodule(each))]
    return [(value.__module__, name) for how, name in data if how == "global"]


def sharing_variables(copy: Any, cells: Mapping[int, Any], shares_globals: bool) -> Any:
    """A function like an unpickled one, but with some other cells, or its module's own globals."""
    variables = copy.__globals__
    if shares_globals and (module := sys.modules.get(copy.__module__)):
        variables = vars(module)
        variables.update({**copy.__globals__, **variables})
    closure = tuple(cells.get(at, cell) for at, cell in enumerate(copy.__closure__ or ()))
    function = types.FunctionType(copy.__code__, variables, None, copy.__defaults__, closure)
    function.__kwdefaults__, function.__qualname__ = copy.__kwdefaults__, copy.__qualname__
    vars(function).update(vars(copy))
    return function


def _of_class(cls: type) -> Members:
    found: Members = {("link", "__bases__"): cls.__bases__}
    for name, each in vars(cls).items():
        function = each.fget if isinstance(each, property) else getattr(each, "__func__", each)
        if isinstance(function, types.FunctionType):
            found["link", name] = function
        elif not (name.startswith(("__", "_abc_")) or hasattr(type(each), "__get__")):
            found["attribute", name] = each
    return found


def _of_module(module: types.ModuleType) -> Members:
    found: Members = {}
    for name, each in vars(module).items():
        if name.startswith("__"):
            continue
        if not isinstance(each, CODE):
            found["attribute", name] = each
        elif isinstance(each, types.ModuleType) or _is_users(each.__module__):
            found["link", name] = each
    return found


def set_members(value: Any, wanted: Members) -> None:
    now = members(value)
    # Past a frozen dataclass's refusal. A class has no such way round, and needs none.
    owner: Any = type if isinstance(value, type) else object
    for how, name in now.keys() - wanted.keys():
        if how == "attribute":
            owner.__delattr__(value, name)
        elif how == "global":
            del value.__globals__[name]
    for (how, name), each in wanted.items():
        if how == "global":
            value.__globals__[name] = each
        elif how == "attribute" and not ((how, name) in now and now[how, name] is each):
            owner.__setattr__(value, name, each)
    if isinstance(value, dict):
        value.clear()
        for (how, key), each in wanted.items():
            if how == "item":
                value[key] = each
    elif isinstance(value, _SEQUENCES):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(wanted["items", ""])


def held(found: Mapping[Key, Any]) -> Iterator[tuple[tuple[Key, ...], Any]]:
    """The objects among some members that can change, also inside tuples, each with its way."""
    for key, value in found.items():
        if (kind := kind_of(value)) is Kind.BUNDLE:
            for keys, inner in held(dict(_bundled(value))):
                yield (key, *keys), inner
        elif kind is not Kind.CONSTANT:
            yield (key,), value


def _bundled(value: Any) -> Iterable[tuple[Key, Any]]:
    if isinstance(value, (tuple, frozenset)):
        return ((("item", at), each) for at, each in enumerate(value))
    names = "__self__", "__func__", "func", "args", "keywords"
    return ((("attribute", name), getattr(value, name, None)) for name in names)


def whole(value: Any) -> Any:
    """What is pickled of a `VALUE`."""
    if _files.is_file(value):
        return _files.save_file(value)
    return _files.save_writer(value) if _files.is_writer(value) else value


def set_whole(value: Any, saved: Any) -> None:
    if isinstance(saved, _files.SavedFile):
        _files.restore_file(value, saved)
    elif isinstance(saved, _files.SavedWriter):
        _files.restore_writer(value, saved)
    elif setter := _setter(value):
        setter(value, saved)


def from_whole(saved: Any) -> Any:
    if isinstance(saved, _files.SavedFile):
        return _files.reopen_file(saved)
    return _files.reopen_writer(saved) if isinstance(saved, _files.SavedWriter) else saved


def _setter(value: Any) -> Callable[[Any, Any], object] | None:
    def defines(name: str) -> bool:
        return getattr(type(value), name, None) is not getattr(object, name, None)

    if isinstance(value, np.ndarray):
        return np.copyto
    if isinstance(value, torch.Tensor):
        return _set_tensor
    if isinstance(value, np.random.Generator):
        return lambda ours, saved: set_whole(ours.bit_generator, saved.bit_generator)
    if defines("__getstate__") and defines("__setstate__"):
        return lambda ours, saved: ours.__setstate__(saved.__getstate__())
    special = any(map(defines, ("__new__", "__getstate__", "__reduce__", "__reduce_ex__")))
    if hasattr(value, "__dict__") and not special:
        return lambda ours, saved: vars(ours).update(vars(saved))
    return None


def _set_tensor(ours: torch.Tensor, saved: torch.Tensor) -> None:
    ours.data.copy_(saved.data)
    if ours.is_leaf:
        ours.requires_grad_(saved.requires_grad)
