"""Times contenders in turn, so that a change in the machine's speed hits all alike."""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil

MB = 1e6


@dataclass
class Contender:
    step: Callable[[], object]
    close: Callable[[], object]
    awake: Callable[[], Any] = contextlib.nullcontext  # entered for each of its turns


def race(contenders: Mapping[str, Contender], rounds: int, turn: float) -> dict[str, list[float]]:
    """Each one's seconds per step, in every round. Closes them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    try:
        for _ in range(rounds):
            shuffle(order)
            for name in order:
                with contenders[name].awake():
                    _time(contenders[name].step, turn / 5)  # to wake its processes and caches
                    times[name].append(_time(contenders[name].step, turn))
    finally:
        for contender in contenders.values():
            contender.close()
    return times


def _time(step: Callable[[], object], seconds: float) -> float:
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not count:
        _kept = step()  # as a trainer holds one step's result while it takes the next
        count += 1
    return elapsed / count


def speedup(times: Mapping[str, list[float]], name: str, baseline: str) -> float:
    return median(theirs / ours for ours, theirs in zip(times[name], times[baseline], strict=True))


def memory() -> int:
    """Of this process and all below it, with shared pages divided among their users."""
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown."""
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(flush=True)
