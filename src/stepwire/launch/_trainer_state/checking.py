"""Compares what a client has with what the trainer had: by content, by code and by what is shared.

It shares nothing with the carrying but the way that objects are taken apart. So whatever that has
missed or got wrong is found here.
"""

from collections import deque
from typing import Any, NamedTuple

from stepwire.launch._trainer_state.anatomy import ABSENT, Anatomy, Members, has_identity, same_atom
from stepwire.launch._trainer_state.modules import is_at
from stepwire.launch._trainer_state.snapshot import Reference, Snapshot

_Path = tuple[Any, ...]
_DIFFERS = "it cannot be copied"


class Difference(NamedTuple):
    path: _Path  # a module's name, and then the keys of members
    owners: _Path  # this client's object for each of those keys
    why: str

    @property
    def is_hopeless(self) -> bool:
        """Whether the trainer's value was not even sent."""
        return self.why.startswith(("it is an object", "it is large"))

    def __str__(self) -> str:
        name = self.path[0]
        for key in self.path[1:]:
            key = key[-1] if type(key) is tuple and key[0] in ("cell", "global") else key
            if type(key) is not tuple and key != "__dict__":
                name += f".{key}" if str(key).isidentifier() else f"[{key!r}]"
        return f"{name} ({self.why})"


class Checker:
    """Owns the pairs of the trainer's objects and this client's that have been found alike."""

    def __init__(self, snapshot: Snapshot, anatomy: Anatomy) -> None:
        self._snapshot, self._anatomy = snapshot, anatomy
        self.settled: dict[Reference, Any] = {}  # these are the env's to change from now on
        self.settled_ids: set[int] = set()

    def check(self, roots: dict[str, tuple[Members, Any]]) -> tuple[list[Difference], Members]:
        """`roots` has, by name, the trainer's members and the module or dict that should match.

        Returns the differences, and the new pairs, for `settle`.
        """
        self._found: list[Difference] = []
        self._pairs: dict[Reference, Any] = {}
        self._ids: set[int] = set()
        self._waiting: deque[tuple[Any, Any, _Path, _Path]] = deque()
        for name, (theirs, owner) in roots.items():
            self._compare_members(theirs, self._anatomy.dissect(owner)[1], (name,), (owner,))
        while self._waiting:
            reference, mine, path, owners = self._waiting.popleft()
            if why := self._compare(reference, mine, path, owners):
                self._found.append(Difference(path, owners, why))
        return self._found, self._pairs

    def settle(self, pairs: Members) -> None:
        self.settled |= pairs
        self.settled_ids.update(map(id, pairs.values()))

    def _compare_members(self, theirs: Members, ours: Members, path: _Path, owners: _Path) -> None:
        for key, wanted in theirs.items():
            mine = ours.get(key, ABSENT)
            if type(wanted) is tuple:
                self._waiting.append((wanted, mine, (*path, key), owners))
            elif not same_atom(wanted, mine):
                self._found.append(Difference((*path, key), owners, _DIFFERS))
        for key in ours.keys() - theirs.keys():
            self._found.append(Difference((*path, key), owners, "the trainer has none"))

    def _compare(self, reference: Reference, mine: Any, path: _Path, owners: _Path) -> str:
        paired = self.settled.get(reference, self._pairs.get(reference, ABSENT))
        if paired is mine and mine is not ABSENT:
            return ""
        label, members, source = self._snapshot[reference]
        if label[0] == "named":
            return (
                ""
                if is_at(label[1], label[2], mine)
                else f"it is {'.'.join(label[1:])} in the trainer"
            )
        my_label, my_members = self._anatomy.dissect(mine)
        if my_label != label:
            return _why_not(label)
        if source is None and members.get(("digest",)) != my_members.get(("digest",)):
            return _why_not(("large",))
        if has_identity(mine) or label[0] == "object":
            if paired is not ABSENT or id(mine) in self._ids or id(mine) in self.settled_ids:
                return "other names share it in the trainer than in a client"
            self._ids.add(id(mine))
        if (
            label[0] == "dict"
            and list(members) != list(my_members)
            and not members.keys() ^ my_members
        ):
            return "its keys are in another order"
        if paired is ABSENT:
            self._pairs[reference] = mine
        self._compare_members(members, my_members, path, (*owners, mine))
        return ""


def _why_not(label: tuple[Any, ...]) -> str:
    if label[0] == "large":
        return "it is large, and the env is not seen to import its module"
    if label[0] == "opaque":
        kind = label[2] if label[1] == "builtins" else label[1]
        return f"it is an object of {kind}, which cannot be copied"
    return _DIFFERS
