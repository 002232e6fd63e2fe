"""Entries for a seat whose slots were divided among other seats when they were recorded."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from stepwire._records.entries import Entry, part
from stepwire._wire import messages as m

_replace = msgspec.structs.replace
_BYTES_BY_ENV = ("ops", "reset_if")
_LISTS_BY_ENV = ("seeds", "options", "saved_states", "logbooks")


class Placed(NamedTuple):
    """An entry, and the slots of the seat that it was recorded for."""

    entry: Entry
    slots: range


def rows(pieces: Iterable[tuple[Any, range]], new: range) -> Any:
    """Each piece has an item, or an equal share of bytes, for each of its slots, or is empty."""
    whole: Any = None
    for items, old in pieces:
        if items:
            width = len(items) // len(old)
            if whole is None:
                whole = ([None] if type(items) is list else bytearray(1)) * (width * len(new))
            first, stop = max(old.start, new.start), min(old.stop, new.stop)
            kept = items[(first - old.start) * width : (stop - old.start) * width]
            whole[(first - new.start) * width : (stop - new.start) * width] = kept
    return bytes(whole) if type(whole) is bytearray else whole


def narrowed(placed: Placed, slots: Collection[int]) -> Placed | None:
    """The entry for only those of its envs that are in `slots`, if any is."""
    entry, old = placed
    places = [at for at, env in enumerate(entry.envs(len(old))) if old[env] in slots]
    return Placed(part(entry, places, len(old)), old) if places else None


def joined(parts: Sequence[Placed], new: range) -> Entry:
    """One entry for the `new` slots, from narrowed ones that are `_alike`."""
    first = parts[0].entry
    request, changes = first.request, dict[str, Any]()
    for name in (*_BYTES_BY_ENV, *_LISTS_BY_ENV):
        if hasattr(request, name):
            changes[name] = rows(((getattr(e.request, name), old) for e, old in parts), new)
    if isinstance(request, (m.Call, m.Rebuild)):
        changes["envs"] = [parts[0].slots[env] - new.start for env in request.envs]
    elif not isinstance(request, m.Reset):
        changes["actions"] = [
            _joined_actions(parts, leaf, new) for leaf in range(len(request.actions))
        ]
    return _replace(
        first,
        request=_replace(request, **changes),
        digests=rows(((entry.digests, old) for entry, old in parts), new) or b"",
        saved_states=[(old[env] - new.start, s) for e, old in parts for env, s in e.saved_states],
        fingerprints=[
            _replace(each, env=old[each.env] - new.start)
            for entry, old in parts
            for each in entry.fingerprints
        ],
    )


def _joined_actions(parts: Sequence[Any], leaf: int, new: range) -> Any:
    given = [(entry.request.actions[leaf], old) for entry, old in parts]
    if isinstance(first := given[0][0], m.ActionArray):
        return m.ActionArray(
            first.dtype, rows(((each.data, old) for each, old in given), new) or b""
        )
    return rows(given, new)


def _alike(one: Entry, other: Entry) -> bool:
    """Whether they are shares of one step or chunk of the run."""

    def form(entry: Any) -> Any:
        request = entry.request
        dtypes = [getattr(each, "dtype", None) for each in request.actions]
        mode = getattr(request, "autoreset", None), m.length_of(request)
        return entry.step, entry.fails, bool(entry.digests), mode, dtypes

    both = [isinstance(each.request, (m.Step, m.Chunk)) for each in (one, other)]
    return all(both) and form(one) == form(other)


def regrouped(seats: Iterable[tuple[range, Iterable[Entry]]], new: range) -> Iterator[Entry]:
    """The entries of the old seats, each with its slots, in the order of the run's steps."""
    streams = [_narrowed_each(entries, old, new) for old, entries in seats]
    heads = {at: head for at, stream in enumerate(streams) if (head := next(stream, None))}
    while heads:
        # A step's own request comes before the calls and resets that have its number.
        first = min(heads, key=lambda at: _place_in_the_run(heads[at].entry))
        together = [
            at for at in heads if at == first or _alike(heads[first].entry, heads[at].entry)
        ]
        yield joined([heads[at] for at in together], new)
        for at in together:
            if head := next(streams[at], None):
                heads[at] = head
            else:
                del heads[at]


def _narrowed_each(entries: Iterable[Entry], old: range, new: range) -> Iterator[Placed]:
    return filter(None, (narrowed(Placed(entry, old), new) for entry in entries))


def _place_in_the_run(entry: Entry) -> tuple[int, bool]:
    return entry.step, not isinstance(entry.request, (m.Step, m.Chunk))
