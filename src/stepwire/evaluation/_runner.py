"""Runs episodes on a server's slots, each from a reset with its own seed until its own end."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwire._errors import BridgeError, RemoteError
from stepwire._opening import client_slots
from stepwire._wire.actions import batch_rows
from stepwire._wire.layout import Layout
from stepwire._wire.sub_steps import SUCCESS, UNTOLD, success_in
from stepwire._wording import printable
from stepwire.evaluation._episodes import Outcome, Planned
from stepwire.evaluation._policies import Policy, Rows, chunks_in, rows_of
from stepwire.evaluation._schedule import Schedule
from stepwire.evaluation._videos import Videos
from stepwire.server import Batch, BridgeServer, interruptible_step

log = logging.getLogger("stepwire")

LONGEST_EPISODE = 120_000  # steps, without max_steps. Atari's games may have 108,000 frames.
_SUCCESS_KEYS = ("is_success", "success")
_CRASH = "its client's process ended at this step, each time that the episode was run"


@dataclass
class _Running:
    """All that is kept of an episode, so nothing of it can reach the slot's next one."""

    planned: Planned
    reward: float = 0.0
    length: int = 0
    told: int = UNTOLD  # the best that its infos have said of success
    queue: deque[Any] = field(default_factory=deque)  # the rest of a chunk of actions

    def outcome(self) -> Outcome:
        return Outcome(self.reward, self.length, self.told == SUCCESS if self.told else None)


class Runner:
    """It owns the episode that each slot is running, and the last observations."""

    def __init__(
        self,
        server: BridgeServer,
        policy: Policy,
        videos: Videos,
        finished: Callable[[Planned, Outcome], None],
        max_steps: int | None,
        rebuilds: bool,
    ) -> None:
        self.server, self._policy, self._videos, self._finished = server, policy, videos, finished
        self._max_steps, self._rebuilds = max_steps, rebuilds
        self._seen = Layout(server.observation_space, "observation")
        self._actions = Layout(server.action_space, "action")
        # Without masks, a slot that has no episode steps along, and what it gives is dropped.
        self._masks_steps = server.supports("mask")
        self._running: dict[int, _Running] = {}
        self._observations: Any = None  # None while all slots must be reset

    def run(self, episodes: Sequence[Planned]) -> None:
        self._schedule = schedule = Schedule(episodes, client_slots(self.server))
        while schedule or self._running:
            if len(self._running) < self.server.num_envs:
                self._begin_episodes()
            if self._running:
                self._step()

    def _begin_episodes(self) -> None:
        taken = self._schedule.assign({slot: each.planned for slot, each in self._running.items()})
        for slot, planned in taken.items():
            self._running[slot] = _Running(planned)
            self._videos.begin(slot, planned)
        slots, resets = range(self.server.num_envs), set(taken)
        if self._observations is None:
            resets.update(slots)
        elif not self._masks_steps:
            resets.update(self.server.ended)
        if not resets:
            return
        # An env may need options, so a slot without an episode is reset as one that has one.
        model = self._running[min(taken or self._running)].planned
        seeds = [taken.get(slot, model).seed if slot in resets else None for slot in slots]
        options = [taken.get(slot, model).options for slot in slots]
        if self._masks_steps:  # which a vector env does not, and that needs all of them alike
            options = [options[slot] if slot in resets else None for slot in slots]
        try:
            batch = self.server.reset(seeds, options, self._mask(resets), rebuild=self._rebuilds)
        except RemoteError as error:
            self._after_error(error)
            return
        self._observations = batch.observations
        self._videos.add_frames(list(taken))

    def _mask(self, slots: Collection[int]) -> Any:
        count = self.server.num_envs
        return None if len(slots) == count else np.array([slot in slots for slot in range(count)])

    def _step(self) -> None:
        running, slots = self._running, range(self.server.num_envs)
        if asked := [slot for slot in slots if slot in running and not running[slot].queue]:
            self._ask_the_policy(asked)
        chosen = {slot: each.queue.popleft() for slot, each in running.items()}
        unused = next(iter(chosen.values()))  # for the slots without an episode
        self._take(batch_rows(self._actions, [chosen.get(slot, unused) for slot in slots]))
        if self._max_steps is None:
            self._check_lengths()

    @interruptible_step
    def _take(self, actions: Any) -> None:
        """Once the envs have answered, Ctrl-C waits until the episodes that ended are safe."""
        running = self._running
        mask = self._mask(running) if self._masks_steps else None
        try:
            batch = self.server.step(actions, mask, "disabled")
        except RemoteError as error:
            self._after_error(error)
            return
        self._observations = batch.observations
        ended = self._count(batch)
        if ended and any(map(self._videos.films, ended)):
            ended = self._film_the_end(ended)
        else:
            self._videos.add_frames(list(running))
        if ended:
            self._finish({slot: running[slot].outcome() for slot in ended})

    def _ask_the_policy(self, slots: list[int]) -> None:
        asked = [self._running[slot] for slot in slots]
        rows = Rows(
            np.array([each.planned.number for each in asked]),
            np.array([each.planned.seed for each in asked], self._seed_type(asked)),
            [each.planned.options for each in asked],
            np.array(slots),
            np.array([each.length for each in asked]),
            self._seen,
        )
        answer = self._policy(rows_of(self._seen, self._observations, slots), rows)
        for each, chunk in zip(asked, chunks_in(self._actions, answer, len(slots)), strict=True):
            each.queue.extend(chunk)

    @staticmethod
    def _seed_type(asked: Sequence[_Running]) -> Any:
        """Left to itself, numpy would make floats of a large seed and a small one."""
        return object if any(each.planned.seed >> 63 for each in asked) else np.int64

    def _count(self, batch: Batch) -> list[int]:
        """Returns the slots whose episode has come to its own end, or to `max_steps`."""
        rewards, truncated = batch.rewards.tolist(), batch.truncated.tolist()
        terminated, infos, ended = batch.terminated.tolist(), batch.infos, []
        for slot, each in sorted(self._running.items()):
            if info := infos.get(slot):
                if truncated[slot] and info.get("client_lost"):
                    self._after_cut(slot, info.get("env_error"))
                    continue
                each.told = max(each.told, success_in(info, _SUCCESS_KEYS))
            each.reward += rewards[slot]
            each.length += 1
            if terminated[slot] or truncated[slot] or each.length == self._max_steps:
                ended.append(slot)
        return ended

    def _film_the_end(self, ended: list[int]) -> list[int]:
        """A lost client shows in its next step, but these take none. Returns those that stand."""
        before = self.server.status()["clients"]
        self._videos.add_frames(list(self._running))
        after = self.server.status()["clients"]
        for slots, old, new in zip(client_slots(self.server), before, after, strict=True):
            if old["restarts"] != new["restarts"]:  # so the last frame may be a new env's
                for slot in [each for each in ended if each in slots and self._videos.films(each)]:
                    self._after_cut(slot, None)
        return [slot for slot in ended if slot in self._running]

    def _check_lengths(self) -> None:
        for each in self._running.values():
            if each.length >= LONGEST_EPISODE:
                raise BridgeError(
                    f"The episode with the seed {each.planned.seed} has not ended in "
                    f"{LONGEST_EPISODE:,} steps. Pass max_steps, to say where episodes are cut."
                )

    def _after_cut(self, slot: int, env_error: str | None) -> None:
        """The server has truncated the episode, since its env raised or its client was lost."""
        each = self._running[slot]
        if env_error is not None:
            self._fail(slot, env_error)
        elif self._schedule.note_loss(each.planned, each.length):
            self._fail(slot, _CRASH)
        else:
            self._put_back(slot)

    def _after_error(self, error: RemoteError) -> None:
        """The server needs all slots reset after it, so the other episodes begin again."""
        if len(error.slots) != 1 or error.slots[0] not in self._running:
            raise error
        log.warning("%s", error)
        self._fail(error.slots[0], error.env_error)
        for slot in list(self._running):
            self._put_back(slot)
        self._observations = None

    def _fail(self, slot: int, error: str) -> None:
        message = printable(error, 2000).strip()
        self._finish({slot: Outcome.of_error(self._running[slot].length, message)})

    def _put_back(self, slot: int) -> None:
        self._videos.discard(slot)
        self._schedule.put_back(self._running.pop(slot).planned)

    def _finish(self, outcomes: Mapping[int, Outcome]) -> None:
        """A row is written even if its video cannot be."""
        self.server.finish_episodes([slot for slot in outcomes if not outcomes[slot].error])
        episodes = {slot: self._running.pop(slot).planned for slot in outcomes}
        try:
            for slot, planned in episodes.items():
                self._videos.finish(slot, planned, outcomes[slot].success)
        finally:
            for slot, planned in episodes.items():
                self._finished(planned, outcomes[slot])
