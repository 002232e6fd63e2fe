"""Waits for links and for shared memory at once, and stays awake only while that pays.

Waking up is slow. But a busy neighbour, a slow policy or a slow env must not share the cores with a
process that only waits.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from stepwire._links.fence import new_fence
from stepwire._links.poller import Poller

# About 0.2 ms of its own time, which is a few times what it takes to fall asleep and be woken.
_LOOKS = range(100)
# A busy process that is given the core keeps it for longer than this.
_LONGEST_SPIN = 1e-3
# After a spin that was in vain, it only sleeps for up to so many times as long as that one took.
_MOST_REST_FACTOR, _LONGEST_REST = 256, 2.0
_clock = time.perf_counter
_yield = getattr(os, "sched_yield", lambda: None)


class Watched(NamedTuple):
    """Shared memory, whose news makes a descriptor ready only while a flag there asks for that."""

    has_news: Callable[[], bool]
    flag: memoryview  # of one byte, which is 0 while this process is awake
    asleep: int = 1
    may_be_late: Callable[[], object] = bool  # whether nobody else waits for this process's turn


_NOTHING = Watched(bool, memoryview(bytearray(1)))


class Waiter:
    """It owns what a process has learned about whether staying awake pays."""

    def __init__(self, poller: Poller) -> None:
        self._poll, self._fence = poller.poll, new_fence()
        self._rest_until = self._rest_factor = 0.0

    def wait(self, timeout: float, spin: bool, watched: Watched | None) -> None:
        """Serve what is ready, or wait up to `timeout` for that or for news.

        With `spin`, it may stay awake for a moment first.
        """
        has_news, flag, asleep, may_be_late = watched or _NOTHING
        if spin and (now := _clock()) > self._rest_until and self._spin(now, has_news, may_be_late):
            return
        flag[0] = asleep
        self._fence()
        if not has_news():
            self._poll(timeout)
        flag[0] = 0

    def _spin(
        self, began: float, has_news: Callable[[], bool], may_be_late: Callable[[], object]
    ) -> bool:
        """It gives way to any process that needs the core.

        A spin that outlasts its moment has wasted it, or has lost the core to a busy process for a
        whole time slice. Each such spin makes the rest after the next one longer.
        """
        until, found = began + _LONGEST_SPIN, False
        for _ in _LOOKS:
            found = has_news() or _yield() or has_news() or _yield() or has_news() or self._poll(0)
            if (now := _clock()) > until or found:
                break
        if found and (now < until or may_be_late()):
            self._rest_factor *= 0.98
        else:
            self._rest_until = now + min(self._rest_factor * (now - began), _LONGEST_REST)
            self._rest_factor = min(2 * self._rest_factor + 1, _MOST_REST_FACTOR)
        return found
