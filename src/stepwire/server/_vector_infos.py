"""Batches infos as Gymnasium's vector envs do, except where that would change a value."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from stepwire import _compat
from stepwire._wire.arrays import Array
from stepwire.server._info_columns import InfoColumns, is_stacked

# What some slots have at one place in their infos: a value for one slot, or else a part of a
# schema, with the table that has a row for each of the slots.
_Entry: TypeAlias = tuple[Sequence[int], Any, Array | None]
_FINAL_MASK = f"_{_compat.FINAL_OBS}"


def batch_infos(
    infos: Mapping[int, Mapping[Any, Any]] | InfoColumns,
    num_envs: int,
    finals: Mapping[int, tuple[Any, Any]] | None = None,
) -> dict[Any, Any]:
    """A column for each key, and under `_key` the mask of the slots that have it.

    Rows become columns as they are, with no dict made for their slots.
    """
    entries: list[_Entry] = []
    if not infos and finals:
        return _with_finals({}, entries, finals, num_envs)
    if isinstance(infos, InfoColumns):
        for slots, schema, table in infos.tables():
            entries.append((slots, schema.root, table))
        infos = infos.values or {}
    for slot, info in infos.items():
        entries.append(((slot,), info, None))
    if len(entries) > 1:
        entries.sort(key=_first_slot)  # keys come in the order of their first slots
    batched = _batch(entries, num_envs) if entries else {}
    return _with_finals(batched, entries, finals, num_envs) if finals else batched


def _first_slot(entry: _Entry) -> int:
    return entry[0][0]


def _with_finals(
    batched: dict[Any, Any],
    entries: list[_Entry],
    finals: Mapping[int, tuple[Any, Any]],
    num_envs: int,
) -> dict[Any, Any]:
    """The keys come where SyncVectorEnv puts them: with the first slot that ended."""
    last_seen, ended, last_infos = np.empty(num_envs, object), np.zeros(num_envs, bool), {}
    for slot, (observation, info) in finals.items():
        last_seen[slot], ended[slot] = observation, True
        if info or _compat.OLD:
            last_infos[slot] = info
    if _compat.OLD:
        final_info = _objects(last_infos, num_envs)
    else:
        final_info = batch_infos(last_infos, num_envs) if last_infos else {}
    ends = {
        _compat.FINAL_OBS: last_seen,
        _FINAL_MASK: ended,
        "final_info": final_info,
        "_final_info": ended.copy(),
    }
    if not batched:
        return ends
    first = min(finals) + _compat.OLD
    earlier = {key for entry in entries if entry[0][0] < first for key in _contents(entry)}
    return dict(islice(batched.items(), 2 * len(earlier))) | ends | batched | ends


def _contents(entry: _Entry) -> Any:
    _, source, table = entry
    return source if table is None else source.by_key


@lru_cache(maxsize=64)
def _all_true(num_envs: int) -> Array:
    return np.ones(num_envs, bool)


def _batch(dicts: list[_Entry], num_envs: int) -> dict[Any, Any]:
    batched: dict[Any, Any] = {}
    everyone = _all_true(num_envs)
    by_key: dict[Any, list[_Entry]] = {}
    for entry in dicts:
        for key, value in _contents(entry).items():
            by_key.setdefault(key, []).append((entry[0], value, entry[2]))
    for key, entries in by_key.items():
        batched[key] = _column(key, entries, num_envs)
        if len(entries[0][0]) == num_envs:
            batched[f"_{key}"] = everyone.copy()
        else:
            batched[f"_{key}"] = mask = np.zeros(num_envs, bool)
            for slots, _, _ in entries:
                mask[slots[0] if len(slots) == 1 else slots] = True
    return batched


def _column(key: Any, entries: list[_Entry], num_envs: int) -> Any:
    stackable = key != _compat.FINAL_OBS
    if stackable and (column := _stack_rows(entries, num_envs)) is not None:
        return column
    if stackable and _compat.NESTED_INFOS and all(map(_is_dict, entries)):
        return _batch(entries, num_envs)
    values: dict[int, Any] = {}
    for slots, value, table in entries:
        values.update(zip(slots, [value] if table is None else value.values(table), strict=True))
    in_order = sorted(values)
    if stackable and (stacked := _stack([values[slot] for slot in in_order])) is not None:
        if len(values) == num_envs:
            return stacked
        column = np.zeros((num_envs, *stacked.shape[1:]), stacked.dtype)
        column[in_order] = stacked
        return column
    return _objects(values, num_envs)


def _objects(values: Mapping[int, Any], num_envs: int) -> Any:
    column = np.empty(num_envs, object)
    for slot, value in values.items():
        column[slot] = value
    return column


def _is_dict(entry: _Entry) -> bool:
    _, value, table = entry
    return isinstance(value, dict) if table is None else bool(value.is_dict)


def _stack_rows(entries: list[_Entry], num_envs: int) -> Array | None:
    """One array, if all entries are rows of one kind of number that Gymnasium stacks."""
    slots, first, table = entries[0]
    if table is None or not is_stacked(first):
        return None
    rows: Array = table[first.field]
    if len(slots) == num_envs:
        return rows.copy()
    column = np.zeros((num_envs, *rows.shape[1:]), rows.dtype)
    for slots, part, table in entries:
        if table is None or part.node != first.node:
            return None
        column[slots] = table[part.field]
    return column


def _stack(values: Sequence[Any]) -> Array | None:
    """One array in the first value's dtype, or in a wider one if that would change any."""
    first = values[0]
    kind = type(first)
    if isinstance(first, np.ndarray) and _compat.NESTED_INFOS:
        if not all(isinstance(v, np.ndarray) and v.shape == first.shape for v in values):
            return None
        if all(value.dtype == first.dtype for value in values):
            return np.array(values, first.dtype)
    elif kind not in (int, float, bool) and not isinstance(first, np.number):
        return None
    elif len(set(map(type, values))) == 1:
        try:
            return np.array(values, kind)
        except OverflowError:
            return None
    elif not all(isinstance(value, (int, float, np.number, np.bool_)) for value in values):
        return None
    return _widen([np.asarray(value) for value in values])


def _widen(arrays: list[Array]) -> Array | None:
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        return None
    exact = np.array([array.tolist() for array in arrays], object)  # Python compares without loss
    for dtype in (arrays[0].dtype, np.result_type(*dtypes)):
        with np.errstate(all="ignore"):
            stacked = np.array([array.astype(dtype) for array in arrays])
            both_nan = (stacked != stacked) & (exact != exact)
            if ((stacked == exact) | both_nan).all():
                return stacked
    return None
