"""Which seed each episode starts from. A seed is this env type's "reset state id"."""

from collections.abc import Iterable

import numpy as np

from stepwire.rlinf._config import Config

_HALF = 1 << 30  # of the seeds below 2**31, which suit any simulator


class Seeds:
    """Each group has a sequence of ids, and no two of a run share one. It owns each slot's place.

    An id depends only on its group and its place, and never on when other envs finish.
    """

    def __init__(self, config: Config, can_seed_autoresets: bool) -> None:
        count, size = config.num_envs, config.group_size
        self._groups = [(config.offset * count + slot) // size for slot in range(count)]
        self._group_count = max(config.instances, config.offset + 1) * count // size
        self._ordered = config.ordered_seeds or config.is_eval
        # RLinf updates the ids after each epoch of an evaluation that has no automatic resets.
        self._period = (1 if config.auto_reset else config.epochs) if config.is_eval else None
        # A lone env in training goes on with its own generator, as under the other adapters.
        wanted = self._ordered or config.fixed_seeds or size > 1
        self._seeds_autoresets = wanted and can_seed_autoresets
        self.restart(config.seed)

    def restart(self, seed: int) -> None:
        self._seed = seed
        self._key = int(np.random.SeedSequence(seed).generate_state(1)[0])
        # By group: the place of the id for a reset, and the furthest that any env has taken.
        self._start, self._furthest = dict.fromkeys(self._groups, 0), dict.fromkeys(self._groups, 0)
        self._rewind()

    def update(self) -> None:
        """Move on to new ids, or after an evaluation's last epoch back to its first."""
        for group, start in self._start.items():
            self._furthest[group] += 1
            fresh = self._furthest[group]
            self._start[group] = (start + 1) % self._period if self._period else fresh
        self._rewind()

    def for_reset(self) -> list[int]:
        self._rewind()
        ids = list(self._next)
        self.used(range(len(ids)))
        return ids

    def for_autoreset(self) -> list[int] | None:
        """Each slot's next seed, should its episode end. Report those that did to `used`."""
        return list(self._next) if self._seeds_autoresets else None

    def used(self, slots: Iterable[int]) -> None:
        for slot in slots if self._seeds_autoresets else ():
            group = self._groups[slot]
            self._furthest[group] = max(self._furthest[group], self._places[slot])
            self._places[slot] += 1
            self._next[slot] = self._id(group, self._places[slot])

    def _rewind(self) -> None:
        self._places = [self._start[group] for group in self._groups]
        self._next = list(map(self._id, self._groups, self._places))

    def _id(self, group: int, place: int) -> int:
        number = place * self._group_count + group
        if self._ordered or not place:
            return self._seed + number
        # Far from the seed, so that training does not walk into the trials of evaluation.
        return (self._seed + _HALF + _shuffled(number + self._key)) % (2 * _HALF)


def _shuffled(number: int) -> int:
    """A permutation of the numbers below _HALF: each of its steps can be undone."""
    for odd in (0x2C1B3C6D, 0x297A2D39):
        number = number * odd % _HALF
        number ^= number >> 15
    return number
