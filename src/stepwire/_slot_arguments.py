"""Checks masks, slots and seeds, for the server and for adapters that look at them first."""

from numbers import Integral
from typing import Any

import numpy as np

from stepwire._wire import values
from stepwire._wire.arrays import Array


def check_mask(name: str, mask: Any, num_envs: int) -> Array:
    array: Array = np.asarray(mask)
    if array.dtype != bool or array.shape != (num_envs,):
        raise ValueError(
            f"{name} must be a bool array of shape ({num_envs},), not {array.dtype} {array.shape}"
        )
    return array


def check_slots(slots: Any, num_envs: int) -> list[int]:
    array = np.asarray(slots)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"slots must be a list of ints, not {array.dtype} {array.shape}")
    listed: list[int] = array.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < num_envs:
        raise ValueError(f"the slots are 0 to {num_envs - 1}, and {listed} names another")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{listed} names a slot twice")
    return listed


def pack_seeds(seeds: Any, num_envs: int) -> list[Any] | None:
    """One number stands for itself and those after it, as in Gymnasium."""
    if isinstance(seeds, Integral):
        seeds = range(int(seeds), int(seeds) + num_envs)
    if seeds is None:
        return None
    if not hasattr(seeds, "__len__") or len(seeds) != num_envs:
        raise ValueError(
            f"the seed must be an int, or a list with one for each of {num_envs} slots"
        )
    for seed in seeds:
        if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
            raise ValueError(f"a seed must be None or an int of at least 0, not {seed!r}")
    return [None if seed is None else values.PLAIN.pack(int(seed)) for seed in seeds]
