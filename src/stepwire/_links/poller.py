"""Waits on all of a process's links, in whichever thread is free to."""

import threading
import time
from collections.abc import Callable
from typing import Any

from stepwire._links.readiness import READ, Readiness

TICK = 0.05
_MOST_EVENTS = 32


class Poller:
    """It owns the descriptors and timers that a process's links wait on.

    Not thread-safe: its owner holds a lock around every use, of it and of its links.
    """

    def __init__(self) -> None:
        self._ready = Readiness()
        self._look = self._ready.poll
        self._callbacks: dict[int, Callable[[int], object]] = {}
        # ZeroMQ's descriptors signal only changes, so its sockets are asked before every wait.
        self.eager: list[Callable[[], bool]] = []
        self.timers: list[Callable[[float], None]] = []
        self.lingering: dict[Callable[[], None], float] = {}  # closing links and their deadlines
        self._streak = 0

    def add(self, fd: int, callback: Callable[[int], object], events: int = READ) -> None:
        self._ready.register(fd, events)
        self._callbacks[fd] = callback

    def watch(self, fd: int, events: int) -> None:
        self._ready.modify(fd, events)

    def remove(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._ready.unregister(fd)

    def poll(self, timeout: float, eagerly: bool = True) -> bool:
        """Serve what is ready, or wait up to `timeout` for it. Returns whether anything was.

        Without `eagerly`, it looks only at the descriptors.
        """
        if self.eager and eagerly and sum([serve() for serve in self.eager]):
            self._streak += 1
            if not self._streak & 31:  # now and then the other links get a turn regardless
                self.poll(0, False)
            return True
        ready = self._look(timeout, _MOST_EVENTS)
        for fd, events in ready:
            if fd in self._callbacks:  # an earlier one may have closed it
                self._callbacks[fd](events)
        return bool(ready)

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
