"""Waits for links and for shared memory at once, and stays awake only while that pays."""

import os
import time
from typing import ClassVar, Protocol

from stepwire._links.poller import Poller
from stepwire._processes import cores

# A few times what it takes to fall asleep and be woken. Beyond that there is little left to gain.
_LONGEST_SPIN = 200e-6
# After a spin that was in vain, it only sleeps for up to so many times as long as that one took.
_MOST_REST_FACTOR, _LONGEST_REST = 256, 2.0
_clock = time.perf_counter
_yield = getattr(os, "sched_yield", lambda: None)


class Watched(Protocol):
    """Shared memory, whose news makes a descriptor ready only if it has been told to."""

    def has_news(self) -> bool: ...

    def fall_asleep(self) -> bool:
        """Ask to be woken from now on. Returns `has_news`."""

    def wake_up(self) -> None: ...


class Waiter:
    """It owns what a process has learned about whether staying awake pays."""

    # For a client that shares all cores with others: the core that it spins on. The system often
    # wakes two on one core, and sees no reason to part them while the trainer spins on the other.
    home_core: ClassVar[int | None] = None

    def __init__(self, poller: Poller) -> None:
        self._poll = poller.poll
        self._rest_until = self._rest_factor = 0.0
        self._has_slept = True  # since it last spun

    def wait(self, timeout: float, spin: bool, watched: Watched | None) -> bool:
        """Serve what is ready, or wait up to `timeout` for it. Returns whether there was news.

        With `spin`, it may stay awake for a moment first.
        """
        if spin and (began := _clock()) > self._rest_until and self._spin(began, watched):
            return True
        self._has_slept = True
        if watched is None:
            return self._poll(timeout)
        try:
            return watched.fall_asleep() or self._poll(timeout)
        finally:
            watched.wake_up()

    def _spin(self, began: float, watched: Watched | None) -> bool:
        """It gives way to any process that needs the core.

        A spin that outlasts its moment has wasted it, or has lost the core to a busy process for a
        whole time slice. Each such spin makes the rest after the next one longer.
        """
        if self._has_slept:
            self._has_slept = False
            if self.home_core is not None:
                cores.move_to_core(self.home_core)
                began = _clock()
        until, now = began + _LONGEST_SPIN, began
        while not (found := watched is not None and watched.has_news()) and now < until:
            _yield()
            now = _clock()
            if found := (watched is not None and watched.has_news()) or self._poll(0):
                break
        if now < until:
            self._rest_factor *= 0.98
        else:
            self._rest_until = now + min(self._rest_factor * (now - began), _LONGEST_REST)
            self._rest_factor = min(2 * self._rest_factor + 1, _MOST_REST_FACTOR)
        return found
