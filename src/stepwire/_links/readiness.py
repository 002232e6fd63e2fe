"""Which descriptors are ready: Linux's epoll, or its interface on any other system.

The `selectors` module does the same everywhere, but its wrapper costs as much as the system call.
"""

import select
import selectors
import time
from typing import Any

READ, WRITE = 1, 4  # epoll's own. Any other bit means that a read will tell what happened.
# For an eventfd that is never read: each write to it wakes every process that watches it, once.
RUNG = READ | 1 << 31

_EVENTS = {READ: selectors.EVENT_READ, READ | WRITE: selectors.EVENT_READ | selectors.EVENT_WRITE}


class _Portable:
    """As much of epoll's interface as the poller uses, on top of `selectors`."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.unregister, self.close = self._selector.unregister, self._selector.close

    def register(self, fd: int, events: int) -> None:
        self._selector.register(fd, _EVENTS[events])

    def modify(self, fd: int, events: int) -> None:
        self._selector.modify(fd, _EVENTS[events])

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        if not self._selector.get_map():  # Windows cannot wait on nothing
            time.sleep(timeout)
            return []
        return [
            (key.fd, events & selectors.EVENT_READ | WRITE * bool(events & selectors.EVENT_WRITE))
            for key, events in self._selector.select(timeout)
        ]


Readiness: Any = getattr(select, "epoll", _Portable)
