"""Tells which of some named values are no longer as they were when the envs were made.

A value that is still as it was made is left out of a fingerprint. That hides no difference: a
replacement would have its own made value there even if it repeated the whole history. So a process
id, or the time at which an env was made, does not count against it.
"""

import os
import time
from collections.abc import Iterable
from typing import Any

from stepwire._client.fingerprints.kinds import Unseen
from stepwire._client.fingerprints.walking import ATOMS, Remembered, TooMuchState, Walk

_ABSENT = object()
_REMOVED, _PROCESS_ID, _CLOCK = range(3)  # in place of digests
_CLOCKS = time.time, time.perf_counter, time.monotonic


def read_clocks() -> list[float]:
    return [clock() for clock in _CLOCKS]


class Parts:
    """It owns the digest that each value had at first."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}
        self._atoms: dict[str, Any] = {}  # which need no digest while they are the same object
        self._memory: dict[str, Remembered] = {}
        self._too_large: dict[str, str] = {}

    def changes(
        self,
        values: dict[str, Any],
        walk: Walk,
        since: Iterable[float] = (),
        excused: bool = False,
    ) -> dict[str, int]:
        """By name, the digests of those that have changed.

        A number that a clock has shown `since` those readings counts as any other such number.
        If they are `excused`, what cannot be seen is left out, and otherwise it raises `Unseen`.
        """
        atoms, made, changed = self._atoms, self._made, {}
        for name, value in values.items():
            if atoms.get(name, _ABSENT) is value:
                continue
            try:
                digest = self._digest(name, value, walk)
            except Unseen as error:
                if excused:
                    continue
                raise Unseen(f"{name} holds {error}") from None
            if digest != made.get(name):
                changed[name] = _bound_to_process(value, since) or digest
        if not values.keys() >= made.keys():
            changed |= dict.fromkeys(made.keys() - values.keys(), _REMOVED)
        return changed

    def _digest(self, name: str, value: Any, walk: Walk) -> int:
        if name in self._too_large:
            raise Unseen(self._too_large[name])
        counts = walk.objects, walk.bytes
        try:
            return walk.digest(value, self._memory, name)
        except TooMuchState as error:
            self._too_large[name] = str(error)
            walk.objects, walk.bytes = counts
            raise

    def note_as_made(self, values: dict[str, Any], walk: Walk) -> None:
        for name, value in values.items():
            self._atoms.pop(name, None)
            try:
                self._made[name] = self._digest(name, value, walk)
            except Unseen:
                continue
            if type(value) in ATOMS:
                self._atoms[name] = value


def _bound_to_process(value: Any, since: Iterable[float]) -> int | None:
    """To hide a difference, the values of two processes would both have to be such by chance."""
    if type(value) is int and value == os.getpid():
        return _PROCESS_ID
    if type(value) is float and any(
        start <= value <= clock() for start, clock in zip(since, _CLOCKS, strict=False)
    ):
        return _CLOCK
    return None
