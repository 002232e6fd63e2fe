"""State that belongs to a client's process: in its envs' classes and modules, and its generators.

The code that counts is the user's own, and that of the packages which define the env and its
wrappers. Of a module, only those globals count that such code names.
"""

import contextlib
import dis
import importlib.machinery
import itertools
import marshal
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from stepwire._client.fingerprints.kinds import STATELESS, Unseen
from stepwire._client.fingerprints.parts import Parts
from stepwire._client.fingerprints.walking import Walk
from stepwire._client.saving import global_generators
from stepwire._processes.handles import package_of

# Their envs and wrappers keep nothing in a class or a module.
KNOWN = STATELESS | {"gym", "gymnasium", "stable_baselines3", "stepwire"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class SharedState:
    """It owns the list of what is watched, and how all that was when the envs were made."""

    def __init__(self) -> None:
        self._packages: set[str] = set()  # that define an env or a wrapper
        self._met: dict[int, Any] = {}  # code, by its id
        self._classes: dict[str, Any] = {}
        self._modules: dict[str, dict[str, Any]] = {}  # the globals of each
        self._used: dict[int, set[str]] = {}  # by the id of those, the names that count
        self._names: set[str] = set()  # all that the code uses, as attributes too
        self._imported = 0  # how many modules there were when those names were last looked up
        self._compiled = ""  # a library that the code uses, and whose state cannot be seen
        self._parts = Parts()
        self._generators: dict[str, bytes] = {}  # their states before any env drew on them
        self._watched: set[str] = set()

    def meet(self, code: Any) -> None:
        """Watch a class, function or module that an env holds or uses, if it counts."""
        if id(code) in self._met:
            return
        if issubclass(type(code), type):
            if self._counts(getattr(code, "__module__", "builtins")):
                _add(self._classes, code.__name__, code)
            for base in code.__bases__:
                self.meet(base)
        elif type(code) is types.FunctionType:
            if self._counts(code.__globals__.get("__name__")):
                _add(self._modules, str(code.__globals__.get("__name__")), code.__globals__)
                used = self._used.setdefault(id(code.__globals__), set())
                for each in with_inner(code.__code__):
                    self._names.update(each.co_names)
                    used.update(
                        i.argval for i in dis.get_instructions(each) if "GLOBAL" in i.opname
                    )
                self._imported = 0
        else:
            self._meet_module(object.__getattribute__(code, "__dict__"))
        self._met[id(code)] = code

    def _meet_module(self, names: dict[str, Any]) -> None:
        name = str(names.get("__name__"))
        if str(names.get("__file__")).endswith(_COMPILED):
            if name.partition(".")[0] not in KNOWN:
                self._compiled = name
        elif self._counts(name):
            _add(self._modules, name, names)
            self._used[id(names)] = self._names  # any attribute may be one of this module's

    def _counts(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if package in KNOWN:
            return False
        file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
        return package in self._packages or is_users(file)

    def meet_layers(self, layers: list[Any]) -> None:
        self._packages.update(package_of(kind) for each in layers for kind in type(each).__mro__)
        for layer in layers:
            self.meet(type(layer))

    def values(self) -> dict[str, Any]:
        """All that is watched, by name."""
        if self._imported != len(sys.modules):  # a function may import a module by itself
            self._imported = len(sys.modules)
            for name in self._names & sys.modules.keys():
                if issubclass(type(module := sys.modules[name]), types.ModuleType):
                    self.meet(module)
        values = {
            f"{label}.{name}": value
            for label, kind in self._classes.items()
            for name, value in vars(kind).items()
            if not _is_bookkeeping(name, value)
        }
        for label, names in self._modules.items():
            used = (name for name in self._used[id(names)] & names.keys() if name[:2] != "__")
            values |= {f"{label}.{name}": names[name] for name in used}
        return values

    def _in_rounds(self) -> Iterator[dict[str, Any]]:
        """All values, and again those of whatever a walk of the last ones has met."""
        given: set[str] = set()
        while values := {k: v for k, v in self.values().items() if k not in given}:
            given.update(values)
            met = len(self._met)
            yield values
            if met == len(self._met):
                return

    def note_as_made(self, walk: Walk) -> None:
        """Of what is not watched yet. An env has just been made."""
        for values in self._in_rounds():
            self._parts.note_as_made({k: values[k] for k in values.keys() - self._watched}, walk)
            self._watched.update(values)
        self.count_draws_from_here()

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """What the block changes is part of making envs, unless earlier envs had changed it."""
        earlier = self._parts.changes(self.values(), Walk((), self.meet), excused=True)
        yield
        self._watched.intersection_update(earlier)

    def count_draws_from_here(self) -> None:
        self._generators = generator_states()

    def changes(self, walk: Walk, excused: bool) -> tuple[dict[str, int], dict[str, int]]:
        """The digests of the values that have changed, and those of the generators."""
        while True:
            met, changed = len(self._met), self._parts.changes(self.values(), walk, (), excused)
            if met == len(self._met):
                break
        if self._compiled and not excused:
            raise Unseen(f"its code uses the compiled library {self._compiled}")
        drawn = generator_states().items() - self._generators.items()
        return changed, {f"the global generator of {n}": xxh3_64_intdigest(s) for n, s in drawn}


def is_users(file: str) -> bool:
    """Rather than an installed library's."""
    return _LIBRARY_FOLDERS.isdisjoint(file.split(os.sep))


def _add(by_label: dict[str, Any], name: str, value: Any) -> None:
    """Several may have one name."""
    for label in itertools.chain([name], (f"{name} {number}" for number in itertools.count(2))):
        if by_label.setdefault(label, value) is value:
            return


def generator_states() -> dict[str, bytes]:
    # The arrays in them have one dtype and shape, which is all that this format leaves out.
    return {name: marshal.dumps(state, 2) for name, state in global_generators.states().items()}


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from with_inner(each)


def _is_bookkeeping(name: str, value: Any) -> bool:
    """Whether Python keeps this in a class for itself."""
    is_special = name[:2] == "__" or name == "_abc_impl"
    return is_special and type(value) is not types.FunctionType
