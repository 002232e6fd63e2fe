"""Takes a long container of plain data as one piece, which is much quicker than item by item."""

import marshal
import sys
from collections.abc import Iterable
from itertools import chain, compress
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
PIECE = ("piece",)  # the member's key
_LONG = 256
_PLAIN = ATOMS | {tuple, list, dict}


def is_long(value: Any) -> bool:
    return type(value) in (list, dict, set) and len(value) > _LONG


def in_one_piece(items: list[Any] | dict[Any, Any]) -> dict[Any, Any] | None:
    """The members of a fresh copy of a container's items, or None if they are few or not plain.

    An item that something else refers to stays a member of its own, so that it stays shared.
    """
    if not is_long(items) or (type(items) is dict and not ATOMS.issuperset(map(type, items))):
        return None
    values = list(items.values()) if type(items) is dict else list(items)
    apart = {}
    if not ATOMS.issuperset(map(type, values)):
        # The container, its copy and `values` refer to each, as do these three lists to the probe.
        probe: list[Any] = [[]]
        others = probe.copy(), probe.copy()
        shared = _are_shared(values, max(map(sys.getrefcount, others[0])))
        apart = {at: values[at] for at in compress(range(len(values)), shared)}
        for at in apart:
            values[at] = None
        if 2 * len(apart) > len(values) or not _is_tree(values):
            return None
    # Later versions of the format also record which strings happen to be shared.
    piece = marshal.dumps((list(items) if type(items) is dict else None, values), 2)
    return {PIECE: piece} | {("item", at): value for at, value in apart.items()}


def items_of(members: dict[Any, Any]) -> Any:
    """The items, or a dict's pairs."""
    keys, values = marshal.loads(members[PIECE])
    for key, value in members.items():
        if key != PIECE:
            values[key[1]] = value
    return values if keys is None else list(zip(keys, values, strict=True))


def _are_shared(values: list[Any], usual: int) -> Iterable[bool]:
    counts, kinds = list(map(sys.getrefcount, values)), list(map(type, values))
    return [
        kind not in _PLAIN or (count > usual and kind in (list, dict))
        for count, kind in zip(counts, kinds, strict=True)
    ]


def _is_tree(values: list[Any]) -> bool:
    """Whether all that they hold is plain, and is held by nothing else. So it has no cycle."""
    probe: list[Any] = [[]]
    usual = max(map(sys.getrefcount, probe.copy()))
    while containers := [each for each in values if type(each) not in ATOMS]:
        dicts = [each.values() for each in containers if type(each) is dict]
        values = [*chain.from_iterable(containers), *chain.from_iterable(dicts)]
        del containers, dicts
        if not ATOMS.issuperset(map(type, values)) and any(_are_shared(values, usual)):
            return False
    return True
