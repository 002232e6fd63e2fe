"""Gives a client's own modules the values that `snapshot` recorded, as each is imported."""

import contextlib
import pickle
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import xxhash

from stepwire.launch._trainer_state.packing import Unpacker
from stepwire.launch._trainer_state.set_up import marks_of_set_up
from stepwire.launch._trainer_state.snapshot import (
    PROCESS_BOUND,
    TOO_LARGE,
    Node,
    function_in,
    label_of,
    look_up,
    members_of,
)

_ABSENT = object()


class _Unavailable(Exception):
    """The trainer's value cannot be had here."""


class Restorer:
    """Owns the pairing of the trainer's objects with this client's, and the changes to those."""

    def __init__(self, unpacker: Unpacker, assigned: set[str], tell: Callable[[str], None]) -> None:
        self._unpacker, self._tell = unpacker, tell
        self._assigned = assigned  # by the script itself, so they are settings
        self._paired: dict[int, Any] = {}  # by the trainer's id
        self._taken: dict[int, Any] = {}  # by ours
        # Each changed object, with its members as its import left them, and as they should be.
        self._changed: dict[int, tuple[Any, dict[Any, Any], dict[Any, Any]]] = {}
        self._depth = 0
        self._unfinished: list[tuple[ModuleType, dict[str, Any]]] = []
        self._missed: dict[str, str] = {}
        self._fatal: Exception | None = None

    def run_import(self, part: int, module: ModuleType, execute: Callable[[], None]) -> None:
        """The trainer's values already hold what this import does to other modules."""
        if not self._depth:
            for key, (owner, fresh, _) in self._changed.items():
                self._changed[key] = owner, fresh, members_of(owner)  # with the env's own changes
        self._depth += 1
        try:
            self._execute(execute)
            self._unfinished.append((module, self._unpacker.load_plain(part)))
            self._restore(*self._unfinished[-1], last_try=False)
            while self._depth == 1 and self._unfinished:
                self._restore(*self._unfinished[0], last_try=True)
        finally:
            self._depth -= 1

    def _execute(self, execute: Callable[[], None]) -> None:
        try:
            execute()
        except Exception as error:
            if not self._changed or error is self._fatal:
                raise
            # It may have refused to register a name that the trainer's table has already.
            for owner, fresh, _ in self._changed.values():
                _set_members(owner, fresh)
            try:
                execute()
            except Exception as again:
                self._fatal = again
                raise again from None
        finally:
            for owner, _, wanted in self._changed.values():
                _set_members(owner, wanted)

    def _restore(self, module: ModuleType, nodes: dict[str, Any], last_try: bool) -> None:
        """A value may name a module that is only half imported, so a failure is tried again."""
        self._update(module, nodes, module.__name__)
        missed = [path for path in self._missed if path.startswith(module.__name__ + ".")]
        if last_try or not missed:
            self._unfinished = [each for each in self._unfinished if each[0] is not module]
        for path in missed:
            reason = self._missed.pop(path)
            if last_try:
                self._tell(f"{path} ({reason})")

    def _update(self, owner: Any, nodes: dict[Any, Any], path: str) -> None:
        before, wanted, failed = members_of(owner), {}, set()
        for key, node in nodes.items():
            mine = before.get(key, _ABSENT)
            try:
                wanted[key] = self._value_for(node, mine, f"{path}.{key}")
            except _Unavailable as error:
                failed.add(key)
                if mine is not _ABSENT:
                    wanted[key] = mine
                if not _seems_unchanged(node, mine):
                    self._missed[f"{path}.{key}"] = str(error)
        for name in set(marks_of_set_up(owner, before, wanted, failed)) - self._assigned:
            wanted[name] = before[name]
            self._missed[f"{path}.{name}"] = "it records a set-up that each process does for itself"
        if not _are_identical(before, wanted):
            _set_members(owner, wanted)
            fresh = self._changed.get(id(owner), (owner, before))[1]
            self._changed[id(owner)] = owner, fresh, wanted

    def _value_for(self, node: Any, mine: Any, path: str) -> Any:
        if type(node) is not Node:
            same = type(mine) is type(node) and pickle.dumps(mine) == pickle.dumps(node)
            return mine if same else node
        if node.identity in self._paired:
            return self._paired[node.identity]
        if node.members is None:
            value = self._fetch(node, mine)
            if value is not mine and isinstance(node.source, int) and self._fits(node, mine):
                value = mine if (ours := _digest(mine)) and ours == _digest(value) else value
            return self._pair(node, value)
        if node.label == ("builtins", "tuple"):
            old = members_of(mine) if type(mine) is tuple else {}
            new = [self._value_for(n, old.get(i, _ABSENT), path) for i, n in node.members.items()]
            same = type(mine) is tuple and _are_identical(old, dict(enumerate(new)))
            return self._pair(node, mine if same else tuple(new))
        is_new = not self._fits(node, mine)
        value = self._pair(node, self._fetch(node, mine) if is_new else mine)
        self._update(value, node.members, path)
        if lacking := [each for each in self._missed if each.startswith(path + ".")]:
            del self._paired[node.identity], self._taken[id(value)]  # for the next try
            if is_new and node.is_class_of_it:
                reasons = [self._missed.pop(each) for each in lacking]
                raise _Unavailable(reasons[0])
        return value

    def _fits(self, node: Node, mine: Any) -> bool:
        return mine is not _ABSENT and id(mine) not in self._taken and label_of(mine) == node.label

    def _pair(self, node: Node, value: Any) -> Any:
        self._paired[node.identity] = self._taken[id(value)] = value
        return value

    def _fetch(self, node: Node, mine: Any) -> Any:
        source = node.source
        if isinstance(source, str):
            raise _Unavailable(source)
        try:
            value = self._unpacker.load(source) if isinstance(source, int) else look_up(*source)
        except Exception as error:
            raise _Unavailable(f"{type(error).__name__}: {error}") from None
        if node.is_class_of_it:
            return (value if value in (list, dict, SimpleNamespace) else object).__new__(value)
        if value is mine and label_of(value) != node.label:
            raise _Unavailable("its name means something else in a new process")
        return value


def _seems_unchanged(node: Node, mine: Any) -> bool:
    """A lock that could not be sent, where the import made a lock here too, is taken for that."""
    if not isinstance(node.source, str) or node.source == TOO_LARGE or label_of(mine) != node.label:
        return False
    return node.source == PROCESS_BOUND or _digest(mine) is None


def _are_identical(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


def _set_members(owner: Any, members: dict[Any, Any]) -> None:
    now = members_of(owner)
    if _are_identical(now, members):
        return
    if type(owner) is list:
        owner[:] = members.values()
    elif type(owner) is dict:
        owner.clear()  # for the order of its keys
        owner.update(members)
    else:
        target: Any = function_in(owner) or owner
        # Past a frozen dataclass's refusal, or whatever else a class does on assignment.
        base: Any = type if isinstance(owner, type) else object
        for name in now.keys() - members.keys():
            if isinstance(name, str):
                base.__delattr__(target, name)
        for name, value in members.items():
            if isinstance(name, int):
                target.__closure__[name].cell_contents = value
            elif now.get(name, _ABSENT) is not value:
                base.__setattr__(target, name, value)


def _digest(value: Any) -> bytes | None:
    """Of its pickle, if it has one. Many objects have no `==` that compares their contents."""
    digest = xxhash.xxh3_128()
    with contextlib.suppress(Exception):
        cloudpickle.dump(value, SimpleNamespace(write=digest.update))
        return digest.digest()
    return None
