"""Changes a client's objects until they are like the trainer's, in place wherever that can be.

It does its best and reports nothing, since `checking` has the last word.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stepwire.launch._trainer_state.anatomy import (
    ABSENT,
    Anatomy,
    Members,
    bytes_of,
    contents,
    fill,
    has_identity,
    is_argument,
    is_identical,
    make,
    same_atom,
)
from stepwire.launch._trainer_state.checking import Checker
from stepwire.launch._trainer_state.modules import LibraryGlobals, look_up
from stepwire.launch._trainer_state.snapshot import Node, Reference, Snapshot

# They are filled last. Nothing is made from their contents, and most cycles lead through them.
_LATER = ("class", "function", "cell")


class Change(NamedTuple):
    """An object that differed from the trainer's."""

    owner: Any
    name: Any  # the key under which it was found
    fresh: Members  # as this client's import had left them


class Matcher:
    """Owns the changes that it has made, and the pairs of objects that are not yet checked."""

    def __init__(
        self, snapshot: Snapshot, anatomy: Anatomy, checker: Checker, libraries: LibraryGlobals
    ) -> None:
        self._snapshot, self._anatomy, self._checker = snapshot, anatomy, checker
        self._libraries = libraries
        self.changes: dict[int, Change] = {}  # by the owner's id
        self._later: deque[tuple[Any, Node, Any]] = deque()
        self._edits = self._failures = 0
        self.may_import = True  # or else it does without whatever could run the user's code
        self.forget_pairs()

    def forget_pairs(self, distrusted: Iterable[Any] = ()) -> None:
        """`distrusted` are objects that have not taken their state, and are to be made anew."""
        self._paired: dict[Reference, Any] = {}
        self._taken: set[int] = set()
        self._unfinished: list[tuple[Any, Node, Any]] = []
        self._distrusted = {id(each): each for each in distrusted}
        self.unpickled: set[int] = set()  # those that were, and are all that a pickle would give

    def restore(self, owner: Any, members: Members) -> None:
        """Give a module or a dict these members of the trainer's."""
        self._libraries.update()
        self._later.append((owner, Node(("module",), members, None), None))
        self._work_off()

    def finish(self) -> None:
        """Fill what had to wait for a half-imported module. An import may have kept hold of it."""
        self._later += self._unfinished
        self._unfinished = []
        self._work_off()

    def _work_off(self) -> None:
        while self._later:
            with contextlib.suppress(Exception):
                self._update(*self._later.popleft())

    def _update(self, owner: Any, node: Node, name: Any, is_new: bool = False) -> None:
        kind = node.label[0]
        before: Members = {}
        if not (is_new and kind == "reduced"):  # compiled code can crash if it has no state yet
            (kind, *_), before = self._anatomy.dissect(owner)
        edits, failures, imports = self._edits, self._failures, len(sys.modules)
        wanted, is_whole = {}, True
        for key, reference in node.members.items():
            mine = before.get(key, ABSENT)
            try:
                value = mine if is_argument(key) else self._value_for(reference, mine, key)
            except Exception:
                value, is_whole = mine, False
                self._failures += 1
            if value is not ABSENT:
                wanted[key] = value
        if not is_whole and kind in _LATER:
            self._unfinished.append((owner, node, name))
        # An import may have changed it meanwhile. A reduction's members are new each time.
        is_stale = len(sys.modules) != imports and kind != "reduced"
        now = self._anatomy.dissect(owner)[1] if is_stale else before
        same = is_identical(
            wanted, now if kind == "dict" else {k: now[k] for k in wanted if k in now}
        )
        same = same and len(wanted) == len(now)
        if not (same and is_whole) and not is_new:
            self.changes.setdefault(id(owner), Change(owner, name, before))
        # A set's or a dict's hashes, and whatever a state stands for, follow a changed member.
        if not same or (self._edits != edits and kind in ("reduced", "set", "dict")):
            self._edits += kind not in _LATER
            fill(owner, kind, wanted, now)
            if wanted.get(("digest",)) != now.get(("digest",)):
                data = np.frombuffer(self._snapshot.unpacker.parts[node.source], owner.dtype)
                _overwrite(owner, data.reshape(owner.shape))
        if is_new and kind == "reduced" and self._distrusted and self._failures == failures:
            self.unpickled.add(id(owner))

    def _value_for(self, reference: Any, mine: Any, name: Any) -> Any:
        if type(reference) is not tuple:
            return mine if same_atom(reference, mine) else reference
        for pairs in (self._checker.settled, self._paired):
            if reference in pairs:
                return pairs[reference]
        node = label, members, _ = self._snapshot[reference]
        if label[0] == "named":
            return _not_none(look_up(label[1], label[2], self.may_import))
        my_label, my_members = self._anatomy.dissect(mine)
        fits = my_label == label and (label[0] == "opaque" or self._is_free(mine))
        fits = fits and not (label[0] == "reduced" and id(mine) in self._distrusted)
        if fits and label[0] == "array" and not mine.flags.writeable:
            fits = members.get(("digest",)) == my_members.get(("digest",))
        if label[0] in ("opaque", "large"):
            return self._pair(reference, _not_none(mine if fits else None))

        is_tuple, edits = label[0] in ("tuple", "frozenset"), self._edits
        candidates = my_members if fits else {}
        arguments = {
            key: self._value_for(each, candidates.get(key, ABSENT), key)
            for key, each in members.items()
            if is_tuple or is_argument(key)
        }
        if reference in self._paired:  # by way of a cycle
            return self._paired[reference]
        mine_had = {k: v for k, v in candidates.items() if is_tuple or is_argument(k)}
        fits = fits and is_identical(arguments, mine_had) and (is_tuple or self._edits == edits)
        if fits and ("state",) in members and not has_identity(mine):  # others may share it
            state = my_members.get(("state",), ABSENT)
            fits = self._value_for(members["state",], state, name) is state and self._edits == edits
        value = mine if fits else self._make(node, arguments)
        if reference in self._paired:  # by way of an import
            return self._paired[reference]
        self._pair(reference, value)
        if label[0] in _LATER:
            self._later.append((value, node, name))
        elif not is_tuple:
            self._update(value, node, name, is_new=not fits)
        return value

    def _is_free(self, mine: Any) -> bool:
        """Whether it may be changed: it stands for no other object, and is no library's."""
        taken = id(mine) in self._taken or id(mine) in self._checker.settled_ids
        is_value = not has_identity(mine) and not self._anatomy.is_users(type(mine).__module__)
        return is_value or not (taken or self._libraries.name_of(mine))

    def _pair(self, reference: Reference, value: Any) -> Any:
        self._paired[reference] = value
        self._taken.add(id(value))
        return value

    def _make(self, node: Node, arguments: Members) -> Any:
        (kind, *_), _, source = node
        unpacker, names = self._snapshot.unpacker, None
        if kind in ("tuple", "frozenset"):
            return (tuple if kind == "tuple" else frozenset)(contents(arguments))
        if kind == "class" and type(source) is dict:  # one that was made by a function
            references = *source.values(), node.members["__bases__"]
            metaclass, slots, bases = (self._value_for(each, ABSENT, None) for each in references)
            body = {"__module__": node.label[1]} | ({} if slots is None else {"__slots__": slots})
            return metaclass(node.label[2], bases, body)
        if kind == "class" and type(source) is int and self.may_import:
            return unpacker.load(source)
        if kind == "class":
            return look_up(source[0], source[1], self.may_import)
        if kind == "function" and source:
            names = unpacker.globals.setdefault(source[0], {"__name__": source[1]})
            for submodule in source[2]:
                look_up(submodule, "", self.may_import)
        elif kind == "function":
            names = vars(look_up(node.label[1], "", self.may_import))
        return make(node.label, list(arguments.values()), names)

    def set_members(self, owner: Any, members: Members) -> None:
        (kind, *_), now = self._anatomy.dissect(owner)
        if not is_identical(members, now):
            fill(owner, kind, members, now)

    @contextlib.contextmanager
    def undoing(self, others: Iterable[Any]) -> Iterator[None]:
        """For code whose effects the trainer's values already hold: takes back what it changes.

        That is in the objects that have differed, which are all that it can have changed there
        and left so, and in `others`.
        """
        owners = {id(each): each for each in others}
        owners |= {key: change.owner for key, change in self.changes.items()}
        arrays = [(each, each.copy()) for each in owners.values() if isinstance(each, np.ndarray)]
        saved = [(each, self._anatomy.dissect(each)[1]) for each in owners.values()]
        try:
            yield
        finally:
            for array, copy in arrays:
                if array.flags.writeable and not np.array_equal(array, copy):
                    _overwrite(array, copy)
            for owner, members in saved:
                self.set_members(owner, members)


def _not_none(value: Any) -> Any:
    if value is None:
        raise LookupError("this client has nothing of the kind")
    return value


def _overwrite(array: Any, data: Any) -> None:
    if is_locked := not array.flags.writeable:
        array.flags.writeable = True
    plain = np.asarray(array)
    if plain.dtype.names and plain.flags.c_contiguous and not plain.dtype.hasobject:
        bytes_of(plain)[...] = bytes_of(data)  # with the padding between its fields
    else:
        plain[...] = data
    if is_locked:
        array.flags.writeable = False
