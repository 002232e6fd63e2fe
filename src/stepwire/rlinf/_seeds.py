"""Which seed each episode starts from. A seed is this env type's "reset state id"."""

from collections.abc import Iterable

import numpy as np


class Seeds:
    """A group's envs get the same seeds in the same order. No two groups of a run do."""

    def __init__(self, seed: int, num_envs: int, offset: int, group_size: int, fixed: bool) -> None:
        self._groups = [(offset * num_envs + slot) // group_size for slot in range(num_envs)]
        self._fixed = fixed
        # A lone env goes on with its own generator, as it does under the other adapters.
        self._seed_autoresets = fixed or group_size > 1
        self.restart(seed)

    def restart(self, seed: int) -> None:
        self._seed, self._round = seed, 0
        self._use([seed + group for group in self._groups])

    def update(self) -> None:
        """Move on to new ids."""
        self._round += 1
        self._use([_mix(self._seed, self._round, group) for group in self._groups])

    def for_reset(self) -> list[int | None]:
        self._use(self.ids)
        self.used(range(len(self.ids)))
        return list(self.ids)

    def for_autoreset(self) -> list[int | None] | None:
        """Each slot's next seed, should its episode end. Report those that did to `used`."""
        return list(self._next) if self._seed_autoresets else None

    def used(self, slots: Iterable[int]) -> None:
        if self._seed_autoresets and not self._fixed:
            for slot in slots:
                self._next[slot] = _mix(self._next[slot])

    def _use(self, ids: list[int]) -> None:
        self.ids, self._next = ids, list(ids)


def _mix(*numbers: int) -> int:
    # Not seed + n: training would walk into the seeds of evaluation. 31 bits suit any simulator.
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 1)
