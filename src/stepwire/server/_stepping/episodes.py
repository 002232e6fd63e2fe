"""Counts episodes, for every adapter and for the log."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import msgspec
import numpy as np

from stepwire._records.log_writer import EpisodeLog
from stepwire._records.position import LogPosition
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire.server._batch import Episode

logger = logging.getLogger("stepwire")

_RECENT = 100
_episode = partial(tuple.__new__, Episode)  # without the Python code of its own `__new__`


class EpisodeCounts(msgspec.Struct):
    """What a checkpoint holds of `Episodes`."""

    step: int
    returns: list[float]
    elapsed: list[int]
    final_lengths: dict[int, int]  # of the slots whose episode is over
    finished: int
    recent: list[float]
    own_steps: list[int]
    agent_lengths: dict[int, int]


class Episodes:
    """It owns the run's step count, each slot's episode so far, and the episode log."""

    def __init__(self, num_envs: int) -> None:
        self.step = 0  # those that all slots took together
        self.finished = 0
        self.recent: deque[float] = deque(maxlen=_RECENT)
        # The slots whose episode has ended, and which await a reset, each with its length.
        self.over: dict[int, int] = {}
        self.agent_lengths: dict[int, int] = {}  # of agents that missed some of their env's steps
        self.log: EpisodeLog | None = None
        self.listener: Callable[[list[tuple[int, int, float, int]]], None] | None = None  # of rows
        self._rows: list[tuple[int, int, float, int]] = []
        self.resize(num_envs)

    def resize(self, num_envs: int) -> None:
        """Before the first reset."""
        self.returns = np.zeros(num_envs)
        self._own_steps = np.zeros(num_envs, np.int64)  # those in first-ready batches
        self._origin = np.zeros(num_envs, np.int64)  # so that a usual step touches no length
        self._began = [time.perf_counter()] * num_envs

    @property
    def elapsed(self) -> Array:
        """Steps since each slot's reset."""
        return self.step - self._origin

    @property
    def lengths(self) -> Array:
        lengths = self.elapsed
        if self.over:
            lengths[list(self.over)] = list(self.over.values())
        return lengths

    def go_on(self, rewards: Array) -> None:
        """One step that all slots took, and in which none was over or ended."""
        self.step += 1
        self.returns += rewards

    def count(
        self, rewards: Array, terminated: Array, truncated: Array, active: Array | None
    ) -> dict[int, Episode]:
        """One step, which only the `active` slots took. Returns the episodes that it ended."""
        live = None
        if active is not None or self.over:
            live = np.ones(len(rewards), bool) if active is None else active.copy()
            self._origin += ~live
            live[list(self.over)] = False
            rewards = np.where(live, rewards, 0.0)
        self.go_on(rewards)
        if 1 not in terminated.tobytes() and 1 not in truncated.tobytes():
            return {}
        ends = terminated | truncated
        return self.finish((ends if live is None else ends & live).nonzero()[0].tolist())

    def count_some(
        self, slots: Array, rewards: Array, ends: Array, ops: Array | None
    ) -> dict[int, Episode]:
        """`count` for a first-ready batch, whose rows are those of `slots`."""
        self._own_steps[slots if ops is None else slots[ops != m.SKIP]] += 1
        if ops is not None or self.over:
            live = np.array([slot not in self.over for slot in slots.tolist()])
            if ops is not None:
                live &= ops == m.STEP
            slots, rewards, ends = slots[live], rewards[live], ends[live]
        self.returns[slots] += rewards
        self._origin[slots] -= 1
        return self.finish(slots[ends].tolist()) if 1 in ends.tobytes() else {}

    def step_of(self, slot: int) -> int:
        return self.step + int(self._own_steps.item(slot))

    @property
    def mean_step(self) -> int:
        return self.step + int(self._own_steps.mean())

    def shorten(self, slot: int, length: int) -> None:
        """The slot's episode has had `length` steps at most, whatever has been counted."""
        self._origin[slot] = max(self._origin.item(slot), self.step - length)

    def finish(self, slots: Sequence[int]) -> dict[int, Episode]:
        finished, now, step = {}, time.perf_counter(), self.step
        for slot in slots:
            length = step - self._origin.item(slot)
            self.over.setdefault(slot, length)
            if length := self.agent_lengths.get(slot, length):  # an agent may never have come
                reward = self.returns.item(slot)
                finished[slot] = _episode((reward, length, now - self._began[slot]))
                self.recent.append(reward)
                if self.log or self.listener:
                    self._rows.append((self.step_of(slot), slot, reward, length))
        self.finished += len(finished)
        return finished

    def end(self, slot: int) -> None:
        self.over.setdefault(slot, self.step - self._origin.item(slot))

    def restart(self, slots: Iterable[int]) -> None:
        now = time.perf_counter()
        for slot in slots:
            self.returns[slot], self._origin[slot], self._began[slot] = 0.0, self.step, now
            self.over.pop(slot, None)
            if self.agent_lengths:
                self.agent_lengths.pop(slot, None)

    def counts(self) -> EpisodeCounts:
        final_lengths = dict(sorted(self.over.items()))
        so_far = self.returns.tolist(), self.elapsed.tolist(), final_lengths
        own = self._own_steps.tolist(), dict(self.agent_lengths)
        return EpisodeCounts(self.step, *so_far, self.finished, list(self.recent), *own)

    def restore(self, counts: EpisodeCounts) -> None:
        self.step, self.finished = counts.step, counts.finished
        self.returns[:], self._origin[:] = counts.returns, counts.step - np.array(counts.elapsed)
        self._own_steps[:] = counts.own_steps
        self.recent.extend(counts.recent)
        self.agent_lengths.update(counts.agent_lengths)
        self.over.update(counts.final_lengths)

    def plan_log(self, position: LogPosition | None) -> Callable[[], None]:
        """Refuse a checkpoint that the log cannot follow, or return what follows `restore`."""
        return self.log.plan(position) if self.log and position else self._warn_of_unlogged

    def _warn_of_unlogged(self) -> None:
        if self.log and self.finished:
            logger.warning(
                "The checkpoint's run kept no episode log, so this one goes on from its last row."
            )

    def write(self) -> None:
        rows, self._rows = self._rows, []
        if rows and self.listener:
            self.listener(rows)
        if rows and self.log:
            self.log.write(rows)

    def close(self) -> None:
        if self.log:
            self.log.close()
