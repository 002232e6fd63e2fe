"""Lets envs that share a process each draw on the global generators as if it were alone there."""

import sys
import threading
from collections.abc import Iterator
from typing import Any

from stepwire._client.saving import global_generators

_COMMON = None  # in place of an env's number, for all that have no states of their own


class OwnGenerators:
    """It owns the states of the global generators, for each env whose turn it is not."""

    in_use = False  # whether any env of this process has had states of its own

    def __init__(self, slots_per_env: int) -> None:
        self._slots = slots_per_env
        self._seeded: set[int] = set()
        self._turn: int | None = _COMMON
        self._kept: dict[int | None, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._seeded)

    def give_turn(self, slot: int) -> None:
        """Until the next turn, the generators are those of that slot's env."""
        env = slot // self._slots
        turn = env if env in self._seeded else _COMMON
        if turn != self._turn:
            self._kept[self._turn], self._turn = global_generators.states(), turn
            for name, state in self._kept.pop(turn, {}).items():
                global_generators.set_state(name, state)

    def begin(self, slot: int, seed: int | None) -> None:
        """It is the turn of a new env. Without a seed, it shares the generators as any other."""
        # A client in another thread shares its generators with a program that may be the trainer.
        if seed is None or threading.current_thread() is not threading.main_thread():
            self._seeded.discard(slot // self._slots)
            self.give_turn(slot)
            return
        OwnGenerators.in_use = True
        self._seeded.add(slot // self._slots)
        self.give_turn(slot)
        for name, (_, _, function) in global_generators.FUNCTIONS.items():
            if name in sys.modules:
                getattr(sys.modules[name], function)(seed)


class InTurn:
    """Stands in for a list of envs, and gives each its turn as it is taken out."""

    def __init__(self, envs: list[Any], generators: OwnGenerators) -> None:
        self._envs, self._generators = envs, generators

    def __getitem__(self, slot: int) -> Any:
        self._generators.give_turn(slot)
        return self._envs[slot]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self._envs)))
