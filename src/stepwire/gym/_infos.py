"""Batches infos as Gymnasium's vector envs do, except where that would change a value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepwire import _compat
from stepwire._wire.arrays import Array


def batch_infos(infos: Mapping[int, Mapping[Any, Any]], num_envs: int) -> dict[Any, Any]:
    """A column for each key, and under `_key` the mask of the slots that have it."""
    by_key: dict[Any, dict[int, Any]] = {}
    for slot, info in infos.items():
        for key, value in info.items():
            by_key.setdefault(key, {})[slot] = value
    batched: dict[Any, Any] = {}
    for key, values in by_key.items():
        batched[key] = _column(key, values, num_envs)
        batched[f"_{key}"] = mask = np.zeros(num_envs, bool)
        mask[slice(None) if len(values) == num_envs else list(values)] = True
    return batched


def _column(key: Any, values: dict[int, Any], num_envs: int) -> Any:
    given = list(values.values())
    if key != _compat.FINAL_OBS:
        if _compat.NESTED_INFOS and all(isinstance(value, dict) for value in given):
            return batch_infos(values, num_envs)
        stacked = _stack(given)
        if stacked is not None:
            if len(given) == num_envs:
                return stacked
            column = np.zeros((num_envs, *stacked.shape[1:]), stacked.dtype)
            column[list(values)] = stacked
            return column
    column = np.full(num_envs, None, object)
    for slot, value in values.items():
        column[slot] = value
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
