"""Digests of what each env took and gave, which verification and replay compare."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._wire import values
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wire.messages import STEP, to_msgpack

HASHES = struct.Struct("<QQQ")
SUB_STEP = struct.Struct("<d??")
_STEP_RECORD = struct.Struct(HASHES.format + SUB_STEP.format[1:])
HASHED = ("action", "observation", "final observation")
OUTCOMES = ("reward", "terminated", "truncated")
SMALL = 4096  # bytes, below which a copy is quicker than a view


class _DigestCodec(values.Codec):
    """Equal values can have different pickles, so an object is digested by what it reduces to."""

    def pack_unknown(self, value: Any, depth: int) -> Any:
        if callable(value):
            return getattr(value, "__name__", "")
        try:
            state = value.__reduce_ex__(2)[1:3]
        except Exception:  # it cannot travel either, which is reported where it is sent
            state = None
        return [type(value).__name__, self._pack(state, depth)]


_CODEC = _DigestCodec(values.ANY_DEPTH)


@lru_cache(maxsize=16)
def record_type(length: int) -> np.dtype[Any]:
    """One env's record of a request with `length` sub-steps: HASHES, then a SUB_STEP for each."""
    hashes = [(name, "<u8") for name in HASHED]
    sub_step = [("reward", "<f8"), ("terminated", "?"), ("truncated", "?")]
    return np.dtype([*hashes, ("steps", sub_step, (length,))])


def read_records(data: bytes, length: int) -> Array:
    return np.frombuffer(data, record_type(length))


def no_records(count: int, length: int) -> bytes:
    return bytes(count * record_type(length).itemsize)


def of_idle_envs(earlier: bytes, count: int) -> bytes:
    """The records of envs that only show again what they showed with the `earlier` ones."""
    length = (len(earlier) // count - HASHES.size) // SUB_STEP.size
    idle = np.zeros(count, record_type(1))
    idle["observation"] = read_records(earlier, length)["observation"]
    return idle.tobytes()


def digest(layout: Layout, value: Any, seed: int = 0, cast: bool = True) -> int:
    """An observation is digested in its space's dtype, an action (`cast=False`) in its own."""
    plain = layout.plain
    data: Any
    if plain and type(value) is np.ndarray and value.dtype is plain.dtype:
        data = value.tobytes() if plain.nbytes < SMALL else value.ravel()
        return xxh3_64_intdigest(data, seed)
    for leaf, part in zip(layout.leaves, layout.split(value), strict=True):
        if not leaf.fixed:
            data = to_msgpack(_CODEC.pack(part))
        else:
            data = np.ascontiguousarray(leaf.conform(part) if cast else part)
        seed = xxh3_64_intdigest(data, seed)
    return seed


@lru_cache(maxsize=64)
def _splitter(size: int, count: int) -> Any:
    return struct.Struct(f"{size}s" * count).unpack


def digest_rows(layout: Layout, columns: Sequence[Any], seeds: list[int]) -> list[int]:
    """Each env's digest, from columns that are already in the right dtypes."""
    if not (count := len(seeds)):
        return seeds
    for leaf, column in zip(layout.leaves, columns, strict=True):
        rows: Any
        if not leaf.fixed:
            rows = [to_msgpack(_CODEC.pack(part)) for part in column]
        elif leaf.nbytes < SMALL:
            data = np.asarray(column).tobytes()
            rows = _splitter(len(data) // count, count)(data)
        else:
            rows = np.ascontiguousarray(column).reshape(count, -1)
        seeds = list(map(xxh3_64_intdigest, rows, seeds))
    return seeds


def of_those_that_step(actions: list[int], ops: Iterable[int] | None) -> list[int]:
    """An env that does not step takes no action, so its digest is 0."""
    if ops is None:
        return actions
    return [action if op == STEP else 0 for action, op in zip(actions, ops, strict=True)]


def records(
    layout: Layout,
    actions: Sequence[int],
    observations: Any,
    finals: Mapping[int, int],
    outcomes: Sequence[Array],
) -> Array:
    """The records of a whole batch. `actions` and `finals` are digests already."""
    count = len(actions)
    found = np.zeros(count, record_type(outcomes[0].size // count))
    found["action"] = actions
    found["observation"] = digest_rows(layout, layout.split(observations), [0] * count)
    for row, final in finals.items():
        found["final observation"][row] = final
    for name, outcome in zip(OUTCOMES, outcomes, strict=True):
        found["steps"][name] = outcome.reshape(count, -1)
    return found


def step_records(
    layout: Layout,
    actions: Sequence[int],
    observations: Any,
    finals: Mapping[int, int],
    outcomes: Sequence[Array],
) -> bytes:
    """The bytes of `records` for a step, which are several times quicker to make."""
    count = len(actions)
    seen = digest_rows(layout, layout.split(observations), [0] * count)
    ends = map(finals.get, range(count), repeat(0))
    return b"".join(map(_STEP_RECORD.pack, actions, seen, ends, *map(np.ndarray.tolist, outcomes)))


def first_difference(expected: Array, found: Array) -> tuple[int, str] | None:
    """The row and field at which two batches of records first differ."""
    if expected.tobytes() == found.tobytes():
        return None
    for row in range(len(expected)):
        for name in HASHED:
            if expected[name][row] != found[name][row]:
                return row, name
        for name in OUTCOMES:
            if expected["steps"][name][row].tobytes() != found["steps"][name][row].tobytes():
                return row, name
    return None
