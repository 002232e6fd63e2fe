"""The log of peers that a trainer or a host has turned away."""

import logging
import time
from collections import deque

log = logging.getLogger("stepwire")

_WARNINGS_A_MINUTE = 20


class Refusals:
    """It owns the last reason and the times of its warnings, so that no peer can flood the log."""

    def __init__(self) -> None:
        self.last = ""
        self._warned_at: deque[float] = deque(maxlen=_WARNINGS_A_MINUTE)

    def report(self, peer: str, reason: str) -> None:
        now = time.monotonic()
        flooded = len(self._warned_at) == _WARNINGS_A_MINUTE and now < self._warned_at[0] + 60
        repeated = reason == self.last and now < self._warned_at[-1] + 10
        self.last = reason
        if not flooded and not repeated:
            self._warned_at.append(now)
            log.warning("Turned away %s: %s.", peer, reason)
