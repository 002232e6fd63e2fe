"""A host's room, and the clients that it has started ahead of time.

A run that needs the room of a trainer that has died waits until the host has taken that back.
"""

import logging
from collections.abc import Mapping

from stepwire._errors import BridgeError
from stepwire._processes import cores
from stepwire.launch._serving.door import Assignment, Brief
from stepwire.launch._serving.processes import Process, Processes
from stepwire.launch._serving.settings import HostSettings

log = logging.getLogger("stepwire")

_PAUSE_AFTER_A_FAILURE = 10.0


class Pool:
    """It owns the warm clients, and the count of the envs that runs hold."""

    def __init__(self, settings: HostSettings, processes: Processes) -> None:
        self._settings, self._processes = settings, processes
        self.cores = cores.usable_cores()
        self.warm: list[Process] = []
        self.warm_size = 0  # the slots of each, once one has made its env
        self._held: dict[Process, int] = {}  # until it is replaced, or dismissed and gone
        self._dismissed: list[Process] = []
        self._warm_again_at = 0.0

    @property
    def room(self) -> int:
        is_full = len(self._held) >= self._settings.max_clients
        return 0 if is_full else self._settings.max_envs - sum(self._held.values())

    @property
    def coming_free(self) -> int:
        return sum(self._held[process] for process in self._dismissed)

    @property
    def free_cores(self) -> int:
        return max(0, self.cores - len(self._held) + len(self._dismissed))

    @property
    def warm_ready(self) -> int:
        """None can be offered until `look` has learnt their size."""
        return sum(process.size > 0 for process in self.warm) if self.warm_size else 0

    def suits_warm(self, env_kwargs: Mapping[str, bytes]) -> bool:
        return env_kwargs == self._settings.env_kwargs

    def _brief(self, env_kwargs: Mapping[str, bytes], assignment: Assignment | None) -> Brief:
        settings, links = self._settings, self._settings.links
        return Brief(
            settings.env,
            dict(env_kwargs),
            settings.warm > 0,
            links.max_message_bytes,
            links.tls_cert,
            links.tls_key,
            assignment,
        )

    def take(self, env_kwargs: Mapping[str, bytes], assignment: Assignment) -> Process | None:
        """A client whose envs no run has used, unless there is no room for them."""
        size, brief = assignment.order.num_envs, self._brief(env_kwargs, assignment)
        if size > self.room:
            return None
        if self.warm and size == self.warm_size and self.suits_warm(env_kwargs):
            process = max(self.warm, key=lambda each: each.size)  # the oldest that is ready
            self.warm.remove(process)
            process.assign(brief)
        elif self._processes.has_a_place:
            process = self._processes.start(brief)
        else:
            return None
        self._held[process] = size
        return process

    def replace(self, old: Process, assignment: Assignment) -> Process:
        """With as many envs, which stay the run's meanwhile."""
        new = self._processes.start(self._brief(old.brief.env_kwargs, assignment), old)
        self._held[new] = self._held.pop(old)
        return new

    def renew(self, stale: Process) -> Process:
        """For a warm client that has found its code out of date, and has gone."""
        new = self._processes.start(stale.brief, stale, afresh=True)
        self._held[new] = self._held.pop(stale)
        return new

    def give_back(self, process: Process, force: bool) -> None:
        self._processes.dismiss(process, force)
        self._dismissed.append(process)

    def look(self, now: float) -> None:
        self._processes.look(now)
        for process in [each for each in self._dismissed if each.is_gone]:
            self._dismissed.remove(process)
            del self._held[process]
        for process in list(self.warm):
            self.warm_size = self.warm_size or process.size
            if process.fate is not None:
                self._lose_warm(process, now)
        while (
            len(self.warm) < self._settings.warm
            and self._processes.has_a_place
            and now >= self._warm_again_at
        ):
            self.warm.append(self._processes.start(self._brief(self._settings.env_kwargs, None)))

    def _lose_warm(self, process: Process, now: float) -> None:
        if not self.warm_size:  # none has ever worked, and the owner is likely still watching
            raise BridgeError(f"A warm env cannot be made: {process.fate}")
        log.warning("A warm client is lost: %s", process.fate)
        self.warm.remove(process)
        self._processes.dismiss(process, force=False)
        self._warm_again_at = now + _PAUSE_AFTER_A_FAILURE * (not process.size)
