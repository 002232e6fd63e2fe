"""Decides which guards of `set_up` concern the values that were carried, and runs their blocks."""

import contextlib
import re
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from stepwire.launch._trainer_state.anatomy import ABSENT, ATOMS, Anatomy, is_identical
from stepwire.launch._trainer_state.checking import Difference
from stepwire.launch._trainer_state.generators import keeping_generators
from stepwire.launch._trainer_state.restoring import Change, Restorer
from stepwire.launch._trainer_state.set_up import Guard, GuardedFunction

_MOST_KEYS = 64  # a container with more is a cache, and no list of what has been set up


class _Flag:
    """A member that has differed, or a whole container. It owns this client's own value of it."""

    def __init__(self, anatomy: Anatomy, restorer: Restorer, change: Change, key: Any) -> None:
        self._anatomy, self._restorer, self._owner = anatomy, restorer, change.owner
        self.key, self.own = key, change.fresh if key is None else change.fresh.get(key, ABSENT)

    def read(self) -> Any:
        members = self._anatomy.dissect(self._owner)[1]
        return members if self.key is None else members.get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        members = value
        if self.key is not None:
            members = self._anatomy.dissect(self._owner)[1] | {self.key: value}
        self._restorer.set_members(
            self._owner, {k: v for k, v in members.items() if v is not ABSENT}
        )


class SetUps:
    """Owns the flags, by the word that code has for them, and what each guard has been asked."""

    def __init__(
        self,
        anatomy: Anatomy,
        restorer: Restorer,
        assigned: set[str],
        sources: Callable[[str], Iterable[str]],
    ) -> None:
        """`assigned` is by the script's top level. `sources` gives the user's code but one file."""
        self._anatomy, self._restorer = anatomy, restorer
        self._assigned, self._sources = assigned, sources
        self._flags: dict[Any, list[_Flag]] = {}
        self._known: set[int] = set()
        self._asked: set[Any] = set()

    def arrange(self, objects: Iterable[Any], differences: list[Difference]) -> list[Difference]:
        """For newly checked objects. Returns the differences that no set-up will make good."""
        self._find_flags(differences)
        missing = {word for each in differences for word in _words(each)}
        for function in [each for each in objects if type(each) is FunctionType]:
            code = function.__code__
            words = {
                *code.co_names,
                *code.co_freevars,
                *(c for c in code.co_consts if type(c) is str),
            }
            if not self._anatomy.is_users(function.__module__) or self._flags.keys().isdisjoint(
                words
            ):
                continue
            guarded = GuardedFunction(function)
            flagged = self._flags.keys() - self._assigned
            if not (guards := [guard for guard in guarded.guards if guard.flags & flagged]):
                continue
            hooks = [partial(self._run, g, g.stored & missing, code.co_filename) for g in guards]
            if not guarded.call_before(guards, list(hooks)):
                path = function.__module__, function.__qualname__
                differences.append(Difference(path, "its set-up cannot be run again"))
            made = set().union(*(guard.stored for guard in guards)) & missing & self._flags.keys()
            for flag in self._named(made):
                flag.write(flag.own)
            differences = [each for each in differences if made.isdisjoint(_words(each))]
        return differences

    def _find_flags(self, differences: list[Difference]) -> None:
        missing = {word for each in differences for word in _words(each)}
        for identity, change in self._restorer.changes.items():
            if identity in self._known:
                continue
            self._known.add(identity)
            (kind, *_), now = self._anatomy.dissect(change.owner)
            flag = partial(_Flag, self._anatomy, self._restorer, change)
            for key in filter(
                lambda key: type(key) is str, {**change.fresh, **now}.keys() | missing
            ):
                fresh, value = change.fresh.get(key, ABSENT), now.get(key, ABSENT)
                is_missing = key in missing and key in now
                if is_missing or not (is_identical({0: fresh}, {0: value}) or callable(fresh)):
                    self._flags.setdefault(key, []).append(flag(key))
            if kind in ("cell", "dict", "list", "set") and len(now) <= _MOST_KEYS:
                name = change.name[-1] if type(change.name) is tuple else change.name
                self._flags.setdefault(name, []).append(flag(None))

    def _named(self, words: set[str]) -> list[_Flag]:
        """A container counts as a whole only if none of its keys is named."""
        flags = [flag for word in words for flag in self._flags.get(word, ())]
        return [flag for flag in flags if flag.key is not None] or flags

    def _run(self, guard: Guard, missing: set[str], file: str, runs: Any, block: Any) -> None:
        inputs = _captured(runs)
        asked = (
            id(guard),
            *(v if type(v) in ATOMS else type(v) for v in inputs),
            *(id(each) for each in _captured(block) if callable(each)),
        )
        if asked in self._asked:
            return
        self._asked.add(asked)
        flags = self._named(guard.flags)
        if runs() and not guard.flags & missing:  # it is about to run anyway
            return
        handles = [flag for flag in self._named(guard.stored) if self._is_handle(flag, file)]
        kept = self._named(missing)
        with self._restorer.undoing(_surroundings(block)), keeping_generators() as has_drawn:
            for flag in flags:
                flag.write(flag.own)
            if not runs():
                return
            block()
            for flag in flags:
                flag.own = flag.read()
            values = [(flag, flag.read()) for flag in kept + handles * (not has_drawn())]
        for flag, value in values:
            flag.write(value)

    def _is_handle(self, flag: _Flag, file: str) -> bool:
        """A number in the place of None or -1, which no other code of the user's assigns."""
        if type(flag.read()) is not int or not (
            flag.own is None or (type(flag.own), flag.own) == (int, -1)
        ):
            return False
        assigns = re.compile(rf"(?<!self)\.{flag.key}\s*=[^=]|['\"]{flag.key}['\"]\s*[,\]]")
        return not any(map(assigns.search, self._sources(file)))


def _words(difference: Difference) -> set[str]:
    keys = (key[-1] if type(key) is tuple else key for key in difference.path[1:])
    return {key for key in keys if type(key) is str}


def _captured(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            values.append(cell.cell_contents)
    return values


def _surroundings(block: Any) -> list[Any]:
    """The generators that it may draw on, such as its env's, and the attributes of its objects."""
    objects = [*(block.__defaults__ or ()), *_captured(block)]
    attributes = [names for each in objects if type(names := getattr(each, "__dict__", 0)) is dict]
    objects += [value for names in attributes for value in names.values()]
    return attributes + [e.bit_generator for e in objects if type(e) is np.random.Generator]
