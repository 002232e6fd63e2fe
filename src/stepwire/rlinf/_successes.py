"""RLinf's `success_once` and `success_at_end`, over every sub-step of an episode."""

import numpy as np

from stepwire._wire.arrays import Array
from stepwire._wire.sub_steps import SUCCESS, success_in
from stepwire.rlinf._config import Config
from stepwire.server import Batch


class Successes:
    """It owns both figures as they stood after each sub-step of the last chunk."""

    def __init__(self, config: Config) -> None:
        self.once = np.zeros((config.num_envs, 1), bool)
        self.at_end = self.once.copy()
        # RLinf averages a figure over the episodes that have it. An env may speak of success only
        # when it has some, so an evaluation must not leave out the episodes before the first.
        self.reported = config.is_eval and bool(config.success_keys)
        self._is_wanted = bool(config.success_keys)

    def count(self, batch: Batch, in_episode: Array) -> None:
        """`in_episode` is false for the sub-steps that an env ran after its episode's end."""
        if not batch.sub_steps or not self._is_wanted:
            return
        told = batch.sub_steps.successes
        succeeded = (told == SUCCESS) & in_episode
        self.once = self.once[:, -1:] | np.logical_or.accumulate(succeeded, axis=1)
        # Counted from 1, so that an episode which was over before the chunk stands as it stood.
        latest = in_episode.cumsum(axis=1)
        self.at_end = np.take_along_axis(np.hstack([self.at_end[:, -1:], succeeded]), latest, 1)
        self.reported |= bool(told.any())
        for slot, (_, info) in batch.finals.items():
            episode = info.get("episode")  # in which a PlugRL client sums up its own sub-steps
            if isinstance(episode, dict) and (verdict := success_in(episode, ["s"])):
                self.once[slot, -1] |= verdict == SUCCESS
                self.reported = True

    def restart(self, slots: Array) -> None:
        self.once[slots] = self.at_end[slots] = False
