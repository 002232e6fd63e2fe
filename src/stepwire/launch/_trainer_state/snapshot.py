"""Records the values in the trainer's own modules, for clients that import those modules afresh.

The trainer cannot know what its script has changed, so it records everything, and a client takes
what differs. Each value is a `Node`. One with members, such as a class or a config dict, can be
updated in place, so a lock in one member does not keep the others from arriving.
"""

import argparse
import contextlib
import enum
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from stepwire.launch._trainer_state import own_code
from stepwire.launch._trainer_state.own_code import SCRIPT_NAMES
from stepwire.launch._trainer_state.packing import LARGE, NotSmall, Packer

TOO_LARGE = "it is large, and no import statement leads from the env to its module"
PROCESS_BOUND = "it holds something that belongs to one process"
# Of one global's members and theirs. Beyond it, pickling whole is much quicker.
_MOST_MEMBERS = 1000
_FUNCTION_MEMBERS = ("__defaults__", "__kwdefaults__")  # an import computes them from settings
_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"}


@dataclass(eq=False)
class Node:
    """One of the trainer's objects. Numbers, short strings and None stand for themselves."""

    identity: int  # so that two names for one object stay so
    label: tuple[str, ...]
    # How to get it: a module and a name there, a part, or the reason that there is no way.
    source: tuple[str, str] | int | str = ""
    members: dict[Any, Any] | None = None
    is_class_of_it: bool = False  # `source` gives the class, of which an empty one is to be filled


def is_atom(value: Any) -> bool:
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) < LARGE
    return value is None or kind is int or kind is float or kind is bool


def function_in(value: Any) -> FunctionType | None:
    if type(value) in (staticmethod, classmethod, property):
        value = value.fget if type(value) is property else value.__func__
    return value if type(value) is FunctionType else None


def label_of(value: Any) -> tuple[str, ...]:
    """Equal for the objects that one statement makes in two processes."""
    kind = type(value)
    label = str(kind.__module__), kind.__name__
    if function := function_in(value):
        code = function.__code__
        line = code.co_firstlineno if code.co_name == "<lambda>" else 0
        return *label, str(function.__globals__.get("__name__")), f"{code.co_name}:{line}"
    return (*label, str(value.__module__), value.__name__) if issubclass(kind, type) else label


def members_of(owner: Any) -> dict[Any, Any]:
    """Without what Python itself keeps in a module or a class."""
    if type(owner) in (list, tuple):
        return dict(enumerate(owner))
    if type(owner) is dict:
        return dict(owner)
    if function := function_in(owner):
        members: dict[Any, Any] = {name: getattr(function, name) for name in _FUNCTION_MEMBERS}
        for index, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty one
                members[index] = cell.cell_contents
        return members | vars(function)
    if issubclass(type(owner), ModuleType):
        names = own_code.globals_of(owner).copy()
        return {
            name: value
            for name, value in names.items()
            if not name.startswith("__")
            and sys.modules.get(f"{names['__name__']}.{name}", owner) is not value
        }
    names = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, type):
        names.pop("__annotate_func__", None)  # Python 3.14's, whose closure is the class's own dict
        return {k: v for k, v in names.items() if not k.startswith("__") or function_in(v)}
    return names


def look_up(module: str, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


def pack_own_modules(packer: Packer) -> dict[str, int]:
    """Returns each module's part. Call it after the envs are packed, which tells what they name."""
    waiting, libraries = own_code.own_and_library_modules()
    if not waiting:
        return {}
    recorder, parts = _Recorder(packer, set(waiting), libraries), {}
    while needed := [name for name in waiting if name.rpartition(".")[2] in packer.mentioned]:
        for name in needed:
            module = waiting.pop(name)
            packer.mentioned |= {*name.split("."), *own_code.words_in_imports(module)}
            parts[name] = recorder.pack(name, module, small_only=False)
    return parts | {name: recorder.pack(name, waiting[name], small_only=True) for name in waiting}


class _Recorder:
    """Owns the nodes of the module that is being packed, and the names of libraries' objects."""

    def __init__(self, packer: Packer, own: set[str], libraries: dict[str, ModuleType]) -> None:
        self._packer, self._own = packer, own
        # A copy of `random.random`, say, would have a generator that `random.seed` does not reach.
        self._in_libraries = {
            id(value): (module, name)
            for module in reversed(libraries)  # the one that defines it comes before its users
            for name, value in own_code.globals_of(libraries[module]).copy().items()
        }
        self._kept: list[Any] = []  # so that ids last
        self._nodes: dict[int, Node] = {}
        self._module, self._small_only, self._room = "", False, 0

    def pack(self, name: str, module: ModuleType, small_only: bool) -> int:
        self._module, self._small_only, self._nodes = name, small_only, {}
        return self._packer.add_plain(self._record_namespace(module))

    def _record_namespace(self, owner: Any) -> dict[str, Any]:
        nodes = {}
        for name, value in members_of(owner).items():
            self._room = _MOST_MEMBERS
            nodes[name] = self._record(value)
        return nodes

    def _record(self, value: Any, depth: int = 0) -> Any:
        if is_atom(value):
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        node = self._nodes[id(value)] = Node(id(value), label_of(value))
        self._kept.append(value)
        name = self._name_of(value)
        if not name and depth < 20 and self._is_plain(value):
            members = members_of(value)
            self._room -= len(members)
            node.source, node.is_class_of_it = self._source_of(type(value)), True
            node.members = {key: self._record(each, depth + 1) for key, each in members.items()}
            return node
        node.source = name or self._source_of(value)
        if name and name[0] in self._own:
            self._packer.mention(name[0])
        function = function_in(value)
        if function and (not name or name[0] == self._module):
            members = members_of(function)
            node.members = {key: self._record(each, depth + 1) for key, each in members.items()}
        elif issubclass(type(value), type) and value.__module__ == self._module:
            node.members = None if issubclass(value, enum.Enum) else self._record_namespace(value)
        return node

    def _is_plain(self, value: Any) -> bool:
        """Whether it is small, and no more than its members."""
        kind = type(value)
        if kind in (list, tuple, dict):
            return len(value) <= self._room and (kind is not dict or all(map(is_atom, value)))
        return kind in (object, SimpleNamespace, argparse.Namespace) or (
            self._room > 0
            and all(
                self._is_users(base.__module__) and not vars(base).keys() & _PICKLING_HOOKS
                for base in kind.__mro__[:-1]
            )
            and not hasattr(kind, "__del__")
        )

    def _is_users(self, module: Any) -> bool:
        return module in self._own or module in SCRIPT_NAMES

    def _name_of(self, value: Any) -> tuple[str, str] | None:
        """Where a client finds its own, by an import."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            name = str(own_code.globals_of(value).get("__name__"))
            return (name, "") if sys.modules.get(name) is value else None
        home = value.__module__ if issubclass(kind, type) else kind.__module__
        if kind is FunctionType:
            home = value.__globals__.get("__name__")
        if not self._is_users(home):
            return self._in_libraries.get(id(value))
        # A wrapper has the name of what it wraps, and may be the script's doing.
        with contextlib.suppress(Exception):  # a `__getattr__` may raise anything
            name = value.__qualname__
            if home in self._own and value.__module__ == home and look_up(home, name) is value:
                return home, name
        return None

    def _source_of(self, value: Any) -> tuple[str, str] | int | str:
        try:
            return self._name_of(value) or self._packer.add(
                value, reducer=self._reduce, small_only=self._small_only
            )
        except NotSmall:
            return TOO_LARGE
        except Exception as error:
            return str(error)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, (type, ModuleType)):
            return NotImplemented
        if name := self._name_of(value):
            return look_up, name
        is_shared = str(kind.__module__).startswith("multiprocessing.") or kind is np.memmap
        if is_shared or hasattr(kind, "__del__"):
            raise TypeError(PROCESS_BOUND)
        if self._small_only and hasattr(kind, "nbytes") and value.nbytes >= LARGE:
            raise NotSmall  # before a tensor is copied
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> Any:
        home = function.__globals__.get("__name__")
        state = function.__code__, function.__name__, function.__defaults__, function.__closure__
        if home in self._own and not self._name_of(function):
            # cloudpickle would give it a copy of its module's globals.
            return _function_of, (home, function.__kwdefaults__, vars(function), *state)
        if home in SCRIPT_NAMES and function.__module__ not in SCRIPT_NAMES:
            # Under the name that `functools.wraps` gave it, a client would find the original.
            renamed = FunctionType(state[0], function.__globals__, *state[1:])
            renamed.__kwdefaults__ = function.__kwdefaults__
            return _same, (renamed,)
        return NotImplemented


def _function_of(module: str, keywords: Any, attributes: Any, code: Any, *rest: Any) -> Any:
    function = FunctionType(code, vars(importlib.import_module(module)), *rest)
    function.__kwdefaults__, function.__dict__ = keywords, attributes
    return function


def _same(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
