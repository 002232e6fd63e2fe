"""The episodes that an evaluation is to run, and what comes of each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from stepwire._numbers import check_number
from stepwire._wire import values
from stepwire._wire.messages import to_msgpack

MOST_EPISODES = 1_000_000

_CODEC = values.Codec(trusted=True)  # what it pickles is only digested


class Planned(NamedTuple):
    """An episode to be run."""

    number: int  # its place among the seeds
    seed: int
    options: Mapping[str, Any] | None
    task: str
    options_digest: str


class Outcome(NamedTuple):
    """Of a finished episode."""

    reward: float
    length: int
    success: bool | None  # None if no info has said
    error: str = ""

    @staticmethod
    def of_error(length: int, error: str) -> "Outcome":
        return Outcome(math.nan, length, None, error or "an error without a message")


def plan(seeds: Iterable[int], options: Any) -> list[Planned]:
    if not isinstance(seeds, Iterable):
        raise TypeError(
            f"seeds must have a seed for each episode, as range(100) has, not {seeds!r}"
        )
    listed = list(islice(seeds, MOST_EPISODES + 1))
    if not 0 < len(listed) <= MOST_EPISODES:
        raise ValueError(f"seeds must have at least one seed, and at most {MOST_EPISODES:,}")
    for seed in listed:
        check_number("a seed", seed, 0, whole=True)
    if options is None or isinstance(options, Mapping):
        options = [options] * len(listed)
    if not isinstance(options, Sequence) or len(options) != len(listed):
        raise ValueError(
            f"options must be a dict, or a list with one for each of the {len(listed)} seeds"
        )
    distinct = {id(each): each for each in options}
    described = {key: _described(each) for key, each in distinct.items()}
    return [
        Planned(number, int(seed), *described[id(each)])
        for number, (seed, each) in enumerate(zip(listed, options, strict=True))
    ]


def _described(options: Any) -> tuple[Mapping[str, Any] | None, str, str]:
    """A copy, the name of its task, and its digest."""
    if options is None:
        return None, "", ""
    if not isinstance(options, Mapping):
        raise TypeError(f"an episode's options must be a dict, not a {type(options).__name__}")
    ordered = _in_order(options)
    digested = digest(ordered)
    if "task" in options:
        return deepcopy(options), str(options["task"]), digested
    shown = [f"{key}={value}" for key, value in ordered.items() if _is_simple(value)]
    if len(shown) < len(options):  # so that options which differ are never one task
        shown.append(f"options {digested}")
    return deepcopy(options), ", ".join(shown), digested


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, (str, int, float))


def _in_order(value: Any) -> Any:
    """The same in every process, and however its dicts were put together."""
    if isinstance(value, Mapping):
        return {key: _in_order(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, (set, frozenset)):
        return sorted(map(_in_order, value), key=repr)
    if isinstance(value, (list, tuple)):
        return list(map(_in_order, value))
    return value.item() if isinstance(value, np.generic) else value


def digest(value: Any) -> str:
    return xxh3_64_hexdigest(to_msgpack(_CODEC.pack(value)))
