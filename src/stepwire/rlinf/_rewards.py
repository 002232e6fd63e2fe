"""RLinf's `reward_coef` and `use_rel_reward`, which RLinf leaves to each env class."""

from collections.abc import Sequence

import numpy as np

from stepwire._wire.arrays import Array


class Rewards:
    """Turns what the clients pay into what RLinf trains on, and owns each slot's last reward."""

    def __init__(self, coefficient: float, relative: bool, num_envs: int) -> None:
        self.unchanged = coefficient == 1 and not relative
        self._coefficient, self._relative = coefficient, relative
        self._previous = np.zeros(num_envs)
        # An env is stepped on after its episode's end, so this may be older than `_previous`.
        self._last_in_episode = np.zeros(num_envs)

    def convert(self, paid: Array, in_episode: Array, lost: Sequence[int]) -> Array:
        """One chunk, `[slots, sub-steps]`. A slot's first `in_episode` sub-steps are its episode's.

        The `lost` slots took no step, so their rewards of 0 are no drop from the previous ones.
        """
        scaled = paid * self._coefficient
        if not self._relative:
            return scaled
        relative = np.diff(scaled, axis=1, prepend=self._previous[:, None])
        relative[list(lost)] = 0
        self._previous = scaled[:, -1].copy()
        for slot in np.flatnonzero(in_episode > 0):
            self._last_in_episode[slot] = scaled[slot, : in_episode[slot]][-1]
        return relative

    def returns(self, paid: Array) -> Array:
        """The sum of each episode's converted rewards, given the sum of those that were `paid`."""
        # Differences add up to the last value.
        return self._last_in_episode.copy() if self._relative else paid * self._coefficient

    def restart(self, slots: Array) -> None:
        self._previous[slots] = self._last_in_episode[slots] = 0
