"""Waits on all of a process's links, in whichever thread is free to."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

from stepwire._links.readiness import READ, Readiness
from stepwire._processes import cores

TICK = 0.05
# The 64-bit words of a mailbox's header that say that it holds a message, and that its reader must
# be woken.
FULL, ASLEEP = 0, 5
# The longest that it stays awake, and the most waits that it sleeps through when that has not paid.
_SPIN = 5e-3
_LONGEST_REST = 512
_LOOKS_AT_MAIL = range(8)  # for each look at the other links
# On a CPU that reorders a write and a later read, a message that comes just as its reader falls
# asleep can miss the flag. So the reader looks once more, this much later.
_SECOND_LOOK = 0.01
_MOST_EVENTS = 32
_clock = time.perf_counter
_yield = getattr(os, "sched_yield", lambda: None)


class Poller:
    """It owns the descriptors, mailboxes and timers that a process's links wait on.

    Not thread-safe: its owner holds a lock around every use, of it and of its links.
    """

    # For a client that shares all cores with others: the core that it spins on. The system often
    # wakes two on one core, and sees no reason to part them while the trainer spins on the other.
    home_core: ClassVar[int | None] = None

    def __init__(self) -> None:
        self._ready = Readiness()
        self._look = self._ready.poll
        self._callbacks: dict[int, Callable[[int], object]] = {}
        # ZeroMQ's descriptors signal only changes, so its sockets are asked before every wait.
        self.eager: list[Callable[[], bool]] = []
        self.timers: list[Callable[[float], None]] = []
        self.lingering: dict[Callable[[], None], float] = {}  # closing links and their deadlines
        self._streak = 0
        self.mailboxes: list[tuple[memoryview, Callable[[], None]]] = []
        self._rest = self._next_rest = 0  # in waits
        self._has_slept = True  # since it last spun

    def add(self, fd: int, callback: Callable[[int], object]) -> None:
        self._ready.register(fd, READ)
        self._callbacks[fd] = callback

    def watch(self, fd: int, events: int) -> None:
        self._ready.modify(fd, events)

    def remove(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._ready.unregister(fd)

    def watch_mailbox(self, header: memoryview, take: Callable[[], None]) -> None:
        self.mailboxes.append((header, take))

    def forget_mailbox(self, header: memoryview) -> None:
        # In place, so that a loop over them does not come to one whose link has just been closed.
        self.mailboxes[:] = [each for each in self.mailboxes if each[0] is not header]

    def poll(self, timeout: float) -> bool:
        """Serve what is ready, or wait up to `timeout` for it. Returns whether anything was."""
        if self._serve_unsignalled():
            self._streak += 1
            if not self._streak & 31:  # now and then the other links get a turn regardless
                self.serve_descriptors(0)
            return True
        if not timeout or not self.mailboxes:
            return self.serve_descriptors(timeout)
        mailboxes, self._has_slept = list(self.mailboxes), True
        for header, _ in mailboxes:
            header[ASLEEP] = 1
        try:
            return (
                self._serve_unsignalled()
                or self.serve_descriptors(min(timeout, _SECOND_LOOK))
                or self._serve_unsignalled()
                or self.serve_descriptors(max(timeout - _SECOND_LOOK, 0))
            )
        finally:
            for header, _ in mailboxes:
                header[ASLEEP] = 0

    def _serve_unsignalled(self) -> bool:
        """Serve the links whose messages make no descriptor ready."""
        served = False
        for header, take in self.mailboxes:
            if header[FULL]:
                take()
                served = True
        for serve in self.eager:
            served = serve() or served
        return served

    def serve_descriptors(self, timeout: float) -> bool:
        ready = self._look(timeout, _MOST_EVENTS)
        for fd, events in ready:
            if fd in self._callbacks:  # an earlier one may have closed it
                self._callbacks[fd](events)
        return bool(ready)

    def spin(self, timeout: float) -> bool:
        """`poll`, but stay awake for a moment first, giving way to any process that needs the core.

        A wait that outlasts the moment has wasted it, or shows that something else keeps the core.
        Each such wait doubles the number of the next ones that go straight to sleep.
        """
        if self._rest:
            self._rest -= 1
            return self.poll(timeout)
        if self._has_slept:
            self._has_slept = False
            if self.home_core is not None:
                cores.move_to_core(self.home_core)
        until = _clock() + _SPIN
        while True:
            for _ in _LOOKS_AT_MAIL:
                for header, take in self.mailboxes:
                    if header[FULL]:
                        take()
                        if self._next_rest or _clock() > until:
                            self._judge_spin(until)
                        return True
                _yield()
                if not self.mailboxes:
                    break
            if (served := self.poll(0)) or _clock() > until:
                self._judge_spin(until)
                return served or self.poll(timeout)

    def _judge_spin(self, until: float) -> None:
        if _clock() > until:
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
        else:
            self._next_rest = self._next_rest * 15 // 16

    def check_timers(self, now: float) -> None:
        for timer in list(self.timers):
            timer(now)
        for abort, deadline in list(self.lingering.items()):
            if now > deadline:
                abort()

    def close(self, linger: float) -> None:
        deadline = time.monotonic() + linger
        while self.lingering and time.monotonic() < deadline:
            self.poll(TICK)
        for abort in list(self.lingering):
            abort()
        self._ready.close()


class BackgroundPoller:
    """Serves the links from a second thread while the main one is busy elsewhere.

    It never waits for the lock, so a step's own I/O needs no hand-off between threads. `serve`
    returns whether it found anything to do.
    """

    def __init__(self, lock: Any, serve: Callable[[], bool], interval: float) -> None:
        self._lock, self._serve, self._interval = lock, serve, interval
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepwire-background", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        busy = False
        while not self._stopped.wait(0.001 if busy else self._interval):
            busy = False
            if self._lock.acquire(blocking=False):
                try:
                    busy = not self._stopped.is_set() and self._serve()
                finally:
                    self._lock.release()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
