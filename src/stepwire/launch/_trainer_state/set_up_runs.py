"""Decides which guards of `set_up` concern the values that were carried, and runs their blocks."""

import contextlib
import linecache
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stepwire.launch._trainer_state.anatomy import ABSENT, Anatomy, is_identical
from stepwire.launch._trainer_state.caches import MOST_SET_UPS, recall_of
from stepwire.launch._trainer_state.checking import Difference
from stepwire.launch._trainer_state.generators import keeping_generators
from stepwire.launch._trainer_state.matching import Change, Matcher
from stepwire.launch._trainer_state.modules import SCRIPT_NAMES
from stepwire.launch._trainer_state.plain_data import ATOMS
from stepwire.launch._trainer_state.set_up import GuardedFunction

_MOST_SURROUNDINGS = 2000
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


class _Flag:
    """A member that has differed, or a whole container. It owns this client's own value of it."""

    def __init__(self, anatomy: Anatomy, matcher: Matcher, change: Change, key: Any) -> None:
        self._anatomy, self._matcher = anatomy, matcher
        self.owner, self.key = change.owner, key
        self.word = key or _word(change.name)  # by which code refers to it
        self.own = change.fresh if key is None else change.fresh.get(key, ABSENT)

    def read(self) -> Any:
        members = self._anatomy.dissect(self.owner)[1]
        return members if self.key is None else members.get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        members = value
        if self.key is not None:
            members = self._anatomy.dissect(self.owner)[1] | {self.key: value}
        present = {key: each for key, each in members.items() if each is not ABSENT}
        self._matcher.set_members(self.owner, present)

    def is_on(self, difference: Difference) -> bool:
        steps = zip(difference.owners, difference.path[1:], strict=True)
        return any(owner is self.owner and self.key in (None, key) for owner, key in steps)


class _SetUp(NamedTuple):
    """What a guard tests, what its block makes that could not be carried, and all that it sets."""

    tested: list[_Flag]
    missing: list[_Flag]
    stored: list[_Flag]
    function: Any
    takes_arguments: bool
    asked: set[Any]  # the inputs with which the guard has been reached


class SetUps:
    """Owns the flags, and the user's functions that have not been found to guard one."""

    def __init__(
        self,
        anatomy: Anatomy,
        matcher: Matcher,
        assigned: set[str],
        sources: Callable[[str], Iterator[str]],
    ) -> None:
        """`assigned` is by the script's top level. `sources` gives the user's code but one file."""
        self._anatomy, self._matcher = anatomy, matcher
        self._assigned, self._sources = assigned, sources
        self.stop: Callable[[str], NoReturn]  # is given what cannot be run again
        self._flags: dict[int, list[_Flag]] = {}  # by their owner's id
        self._functions: list[FunctionType] = []
        self._selves: dict[str, list[Any]] = {}  # by module: its classes, and their instances

    def arrange(self, objects: Iterable[Any], differences: list[Difference]) -> list[Difference]:
        """For newly checked objects. Returns the differences that no set-up will make good."""
        new: list[Any] = []
        for each in objects:
            if recall := recall_of(each):
                recall.around = self._taking_back
            is_function = type(each) is FunctionType
            home = (each if is_function or issubclass(type(each), type) else type(each)).__module__
            if self._anatomy.is_users(home):
                (new if is_function else self._selves.setdefault(home, [])).append(each)
        self._functions += new
        functions = self._functions if self._find_flags(differences) else new
        words = {flag.word for flags in self._flags.values() for flag in flags}
        for function in [each for each in functions if not words.isdisjoint(_words_of(each))]:
            if self._flags_near(function, set()):
                differences = self._guard(function, differences)
        return differences

    def _find_flags(self, differences: list[Difference]) -> bool:
        """Returns whether there were new ones."""
        new = [change for key, change in self._matcher.changes.items() if key not in self._flags]
        for change in new:
            (kind, *_), now = self._anatomy.dissect(change.owner)
            keys = [key for key in change.fresh | now if type(key) is str]
            flags = [_Flag(self._anatomy, self._matcher, change, key) for key in [*keys, None]]
            whole = flags.pop()
            self._flags[id(change.owner)] = [
                flag
                for flag in flags
                if any(map(flag.is_on, differences))
                or not (callable(flag.own) or is_identical({0: flag.own}, {0: now.get(flag.key)}))
            ] + [whole] * (kind in ("cell", "dict", "list", "set") and len(now) <= MOST_SET_UPS)
        return bool(new)

    def _flags_near(self, function: FunctionType, words: set[str]) -> list[_Flag]:
        """Those that these words, and the ones in its code, lead to."""
        words, home = words | _words_of(function) | {"__dict__", "contents"}, function.__module__
        reached = [
            function.__globals__,
            sys.modules.get(home),
            *(function.__closure__ or ()),
            *self._selves.get(home, ()),
        ]
        seen = set(map(id, reached))
        for owner in reached:
            if type(owner) is not ModuleType or self._anatomy.is_users(owner.__name__):
                for key, value in self._anatomy.dissect(owner)[1].items():
                    if _word(key) in words and id(value) not in seen:
                        seen.add(id(value))
                        reached.append(value)
        flags = (flag for owner in reached for flag in self._flags.get(id(owner), ()))
        return [flag for flag in flags if flag.word in words]

    def _guard(self, function: FunctionType, differences: list[Difference]) -> list[Difference]:
        guarded, hooks, made = GuardedFunction(function), [], []
        for guard in guarded.guards:
            flags = self._flags_near(function, guard.stored)
            if tested := _named(flags, guard.flags - self._assigned):
                stored = _named(flags, guard.stored)
                missing = [flag for flag in stored if any(map(flag.is_on, differences))]
                set_up = _SetUp(tested, missing, stored, function, guard.takes_arguments, set())
                hooks.append((guard, partial(self._run, set_up)))
                made += missing
        if not hooks:
            return differences
        self._functions.remove(function)
        if not guarded.call_before(hooks):
            path = function.__module__, function.__qualname__
            return [*differences, Difference(path, (function,), "its set-up cannot be run again")]
        for flag in made:  # in place of half a copy
            flag.write(flag.own)
        return [each for each in differences if not any(flag.is_on(each) for flag in made)]

    def _run(self, set_up: _SetUp, runs: Any, block: Any) -> None:
        inputs = [each if type(each) in ATOMS else type(each) for each in _captured(runs)]
        asked = *inputs, *(id(each) for each in _captured(block) if callable(each))
        if asked in set_up.asked or len(set_up.asked) > MOST_SET_UPS:
            return
        set_up.asked.add(asked)
        if runs() and not set(set_up.tested) & set(set_up.missing):  # it is about to run anyway
            return
        handles = [flag for flag in set_up.stored if self._is_handle(flag, set_up.function)]
        # Such a block has made the value that it tests, and the client has the trainer's.
        is_lazy = not (set_up.missing or handles) and any(map(_holds_data, set_up.tested))
        with self._taking_back(*self._surroundings(block)) as has_drawn:
            for flag in set_up.tested:
                flag.write(flag.own)
            if not runs():
                return
            if set_up.takes_arguments and not is_lazy:
                self._check_arguments(set_up.function)
            with contextlib.suppress(*[Exception] * is_lazy):  # it may lack the script's arguments
                block()
            for flag in set_up.tested:
                flag.own = flag.read()
            kept = [(flag, flag.read()) for flag in set_up.missing + handles * (not has_drawn())]
        for flag, value in kept:
            flag.write(value)

    def _check_arguments(self, function: FunctionType) -> None:
        """If the script has called it with arguments, nobody knows them here."""
        call = re.compile(rf"(?<!def )\b{function.__name__}\(\s*[^\s)]")
        is_in_script = function.__module__ in SCRIPT_NAMES
        if (
            not is_in_script
            and function.__name__[:2] != "__"
            and call.search(next(self._sources("")))
        ):
            name = f"{function.__module__}.{function.__qualname__}"
            self.stop(f"{name} (the script has run its set-up with arguments of its own)")

    def _surroundings(self, block: Any) -> list[Any]:
        """Its variables, and the nearest of the objects that they lead to, such as its env's."""
        reached, seen = list(block.__closure__ or ()), set()
        for owner in reached:
            for member in self._anatomy.dissect(owner)[1].values():
                is_data = type(member) not in ATOMS and not isinstance(member, _CODE)
                if is_data and id(member) not in seen and len(reached) < _MOST_SURROUNDINGS:
                    seen.add(id(member))
                    reached.append(member)
        changeable = (list, dict, set, deque, CellType, np.ndarray, np.random.BitGenerator, Random)
        return [each for each in reached if isinstance(each, changeable)]

    @contextlib.contextmanager
    def _taking_back(self, *others: Any) -> Iterator[Callable[[], bool]]:
        with self._matcher.undoing(others), keeping_generators() as has_drawn:
            yield has_drawn

    def _is_handle(self, flag: _Flag, function: FunctionType) -> bool:
        """A number in the place of None or -1, which no other code of the user's assigns."""
        was_unset = flag.own is None or (type(flag.own) is int and flag.own == -1)
        if not was_unset or type(flag.read()) is not int:
            return False
        file = function.__code__.co_filename
        at_home = re.findall(
            rf"\b{flag.key}\s*=(?!=)\s*(?!\s|None|-1\b)", "".join(linecache.getlines(file))
        )
        elsewhere = re.compile(rf"(?<!self)\.{flag.key}\s*=[^=]|['\"]{flag.key}['\"]\s*[,\]]")
        return len(at_home) < 2 and not any(map(elsewhere.search, self._sources(file)))


def _holds_data(flag: _Flag) -> bool:
    return type(flag.owner) is dict if flag.key is None else type(flag.read()) not in ATOMS


def _word(key: Any) -> Any:
    return key[-1] if type(key) is tuple else key


def _words_of(function: FunctionType) -> set[str]:
    code = function.__code__
    return {*code.co_names, *code.co_freevars, *(c for c in code.co_consts if type(c) is str)}


def _named(flags: list[_Flag], words: set[str]) -> list[_Flag]:
    """A container counts as a whole only if none of its keys is named."""
    named = [flag for flag in flags if flag.word in words]
    by_key = {id(flag.owner) for flag in named if flag.key is not None}
    return [flag for flag in named if flag.key is not None or id(flag.owner) not in by_key]


def _captured(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            values.append(cell.cell_contents)
    return values
