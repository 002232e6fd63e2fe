"""What the trainer asks of the whole batch, and each client's part of it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from stepwire._errors import BridgeError
from stepwire._lockstep import Seat
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.arrays import Array
from stepwire._wire.columns import pack_actions
from stepwire._wire.layout import Layout
from stepwire.server._member import Member


@dataclass(slots=True)
class Order:
    """A reset, step or chunk, from when it is sent until it is received."""

    shape: tuple[int, ...]  # of its rewards
    requests: list[m.Advance]
    ops: Array | None = None  # None if every slot does the same
    columns: list[Any] | None = None  # the actions; None for a reset
    autoreset: bool = False
    limit: int | None = None
    ignore_terminations: bool = False


def check_mask(name: str, mask: Any, num_envs: int) -> Array:
    array: Array = np.asarray(mask)
    if array.dtype != bool or array.shape != (num_envs,):
        raise ValueError(
            f"{name} must be a bool array of shape ({num_envs},), not {array.dtype} {array.shape}"
        )
    return array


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
    return [None if seed is None else values.pack(int(seed)) for seed in seeds]


def pack_options(options: Any, num_envs: int, depth: int) -> list[Any] | None:
    if options is None or isinstance(options, dict):
        return None if options is None else [values.pack(options, depth)] * num_envs
    if not isinstance(options, Sequence) or len(options) != num_envs:
        raise ValueError(f"options must be a dict, or a list with one for each of {num_envs} slots")
    return [values.pack(each, depth) for each in options]


def part(items: list[Any] | None, seat: Seat[Member]) -> list[Any] | None:
    """A client's items, or None if they are all None."""
    mine = items[seat.rows] if items else []
    return mine if any(item is not None for item in mine) else None


def ops_of(order: Order, seat: Seat[Member], usual: int) -> bytes | None:
    if order.ops is None:
        return None
    ops = order.ops[seat.rows].tobytes()
    return None if ops.count(usual) == seat.size else ops


def actions_of(order: Order, seat: Seat[Member], layout: Layout, depth: int) -> list[Any]:
    assert order.columns is not None
    cast = "any_dtype" not in seat.client.features and seat.client.native
    return pack_actions(layout, order.columns, seat.rows, cast, depth)


def reset_rules(order: Order, elapsed: Array) -> bytes:
    """When each env is to be reset at the end of a chunk."""
    if not order.autoreset:
        return bytes(order.shape[0])
    rule = m.IF_TRUNCATED | (0 if order.ignore_terminations else m.IF_TERMINATED)
    rules = np.full(order.shape[0], rule, np.uint8)
    if order.limit is not None:
        rules[elapsed + order.shape[1] >= order.limit] = m.ALWAYS
    return rules.tobytes()


def check_call(op: str, name: str) -> None:
    if op not in m.CALL_OPS:
        raise ValueError(f"op must be one of {', '.join(m.CALL_OPS)}, not {op!r}")
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be a str, not a {type(name).__name__}")
    if name.startswith("_") and op != "wrapped":
        raise BridgeError(
            f"'{name}' begins with an underscore, so it is private and cannot be reached "
            "through the bridge. Give the env a public method or property for it."
        )


def places(slots: Sequence[int], seats: Sequence[Seat[Member]]) -> dict[Seat[Member], list[int]]:
    """For each client that has any of `slots`, where in that list its own are."""
    starts = [seat.start for seat in seats]
    found: dict[Seat[Member], list[int]] = {}
    for at, slot in enumerate(slots):
        found.setdefault(seats[bisect_right(starts, slot) - 1], []).append(at)
    return found
