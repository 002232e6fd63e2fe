"""Records the trainer's objects as a graph, for clients that import their modules afresh.

The trainer cannot know what its script has changed, so it records everything, and a client takes
what differs. An atom stands for itself, and any other object is a `Node` behind a reference.
"""

import enum
import logging
import marshal
import sys
from collections import deque
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from stepwire.launch._trainer_state.anatomy import (
    Anatomy,
    Label,
    Members,
    bytes_of,
    has_identity,
)
from stepwire.launch._trainer_state.modules import SCRIPT_NAMES, LibraryGlobals, is_at
from stepwire.launch._trainer_state.packing import LARGE, Packer, Unpacker
from stepwire.launch._trainer_state.plain_data import ATOMS, PIECE

Reference = tuple[int, int]  # the number of a table, and the object's id in the trainer
# Of a module that the env is not known to import: the members that are recorded, and the size up
# to which an array is at least compared. So the trainer's data sets stay out of the clients.
_FEW_MEMBERS, _MOST_COMPARED = 20_000, 256 << 20
_MOST_MEMBERS = 20_000_000  # of any module, since an object may make new ones as it is read


class Node(NamedTuple):
    label: Label
    members: Members
    source: Any  # what else it takes to make one, such as the part with an array's bytes


class Recorder:
    """Owns the references of all that it has recorded, and the table that is being filled."""

    def __init__(self, packer: Packer, carried: set[str]) -> None:
        self._packer, self._anatomy = packer, Anatomy(carried)
        self._libraries = LibraryGlobals(carried)
        self._libraries.update()
        self._references: dict[int, tuple[Reference, Any]] = {}  # the value is kept so ids last
        self._waiting: deque[Any] = deque()
        self._whole: dict[int, Any] = {}  # the nodes of the tables that have no limit
        self.tables: list[int] = []  # their parts

    def record(self, members: Members, whole: bool = True, fresh: Any = None) -> int:
        """Returns the number of a new table. `fresh` is recorded even if a library holds it."""
        self._room = _MOST_MEMBERS if whole else _FEW_MEMBERS
        table: dict[int, Any] = {0: (("module",), self._refer_to(members), None)}
        while self._waiting:
            value = self._waiting.popleft()
            name = self._name_of(value, by_holder=value is not fresh)
            table[id(value)] = (("named", *name), {}, None) if name else self._node(value, whole)
        self._whole.update(table if whole else ())
        self.tables.append(self._packer.add_bytes(marshal.dumps(table)))
        return len(self.tables) - 1

    def has_any(self, ids: set[int]) -> bool:
        return any(
            self.reference_to(self._references[n][1]) for n in ids & self._whole.keys() - {0}
        )

    def reference_to(self, value: Any) -> Reference | None:
        """If a factory that holds it should get the modules' own object, in place of a copy."""
        if id(value) not in self._whole or not self._is_copied(value):
            return None
        if not has_identity(value) and self._whole[id(value)][0][0] != "object":
            return None
        reached = {id(value): value}
        waiting = [value]
        for each in waiting:
            label, members, _ = self._whole[id(each)]
            if label[0] in ("opaque", "large"):  # such as a Queue, which only a pickle can share
                return None
            for _, identity in (one for one in members.values() if type(one) is tuple):
                member = self._references[identity][1]
                if identity not in reached and self._is_copied(member):
                    reached[identity] = member
                    waiting.append(member)
        return self._references[id(value)][0]

    def _is_copied(self, value: Any) -> bool:
        """By a pickle, which finds a module's definitions by name and tracks the script's."""
        kind = self._whole[id(value)][0][0]
        if kind in ("class", "function"):
            home = value.__module__
            return home not in SCRIPT_NAMES and not is_at(home, value.__qualname__, value)
        return bool(kind != "named")

    def _refer_to(self, members: Members) -> Members:
        for value in members.values():
            if type(value) not in ATOMS and id(value) not in self._references:
                self._references[id(value)] = (len(self.tables), id(value)), value
                self._waiting.append(value)
        known = self._references
        return {k: v if type(v) in ATOMS else known[id(v)][0] for k, v in members.items()}

    def _name_of(self, value: Any, by_holder: bool) -> tuple[str, str] | None:
        """Where a client finds its own, if it is a module or a library's."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            name = str(object.__getattribute__(value, "__dict__").get("__name__"))
            return (name, "") if sys.modules.get(name) is value else None
        is_defined = kind is FunctionType or issubclass(kind, type)
        home = (value if is_defined else kind).__module__
        if self._anatomy.is_users(home) or (
            kind is FunctionType and self._anatomy.is_users(value.__globals__.get("__name__"))
        ):
            return None
        if is_defined and is_at(home, value.__qualname__, value):
            return home, value.__qualname__
        # Which library has an equal tuple, or the same logger, is chance.
        is_libraries = by_holder and has_identity(value) and not issubclass(kind, logging.Logger)
        return self._libraries.name_of(value) if is_libraries else None

    def _node(self, value: Any, whole: bool) -> Any:
        size = 0 if whole else _size_of(value)
        if self._room < 0 or size > _MOST_COMPARED:
            return ("large",), {}, None
        label, members = self._anatomy.dissect(value)
        self._room -= len(members) + len(members.get(PIECE, b"")) // 64
        source: Any = None
        if label[0] == "array" and ("digest",) in members and size < LARGE:
            source = self._packer.add_bytes(bytes_of(value).tobytes())
        elif label[0] == "class":
            source = self._source_of_class(value)
        elif label[0] == "function" and label[1] is None:
            used = [each for each in members.values() if isinstance(each, ModuleType)]
            inner = cloudpickle.cloudpickle._find_imported_submodules(value.__code__, used)
            names = value.__globals__
            source = id(names), str(names.get("__name__")), [each.__name__ for each in inner]
        return label, self._refer_to(members), source

    def _source_of_class(self, kind: type) -> Any:
        home = kind.__module__
        if home not in SCRIPT_NAMES and is_at(home, kind.__qualname__, kind):
            return home, kind.__qualname__
        if home not in SCRIPT_NAMES and not issubclass(kind, enum.Enum):
            return self._refer_to({0: type(kind), 1: vars(kind).get("__slots__", None)})
        try:
            return self._packer.add(kind)
        except Exception:  # a client that has no such class of its own will say so
            return None


def _size_of(value: Any) -> int:
    """In bytes, if it is an array or a tensor, and roughly if it is a plain container."""
    if type(value) in (list, tuple, dict, set):
        return _MOST_COMPARED * len(value) // (10 * _FEW_MEMBERS)
    is_array = str(type(value).__module__).partition(".")[0] in ("numpy", "torch")
    size = getattr(value, "nbytes", 0) if is_array else 0
    return size if type(size) is int else 0


class Snapshot:
    """A client's view of what was recorded. It owns the tables that it has loaded."""

    def __init__(self, unpacker: Unpacker, tables: Sequence[int]) -> None:
        self.unpacker, self._parts = unpacker, tables
        self._tables: dict[int, dict[int, Any]] = {}

    def __getitem__(self, reference: Reference) -> Node:
        """The reference `(table, 0)` has the members with which that table began."""
        table, identity = reference
        if table not in self._tables:
            self._tables[table] = marshal.loads(self.unpacker.parts[self._parts[table]])
        return Node(*self._tables[table][identity])
