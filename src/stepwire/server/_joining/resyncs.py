"""Ends the loop of a client that is told to start again, and makes the same mistake each time."""

from stepwire._errors import ProtocolError
from stepwire._links.base import host_of
from stepwire.server._dialects.plugrl import StaleStart, UnfitObservation

_TRIES = 4
_FORGET_AFTER = 10.0
_MOST_REMEMBERED = 256


class Resyncs:
    """It owns a count of the recent faults in first messages, for each machine and fault.

    A PlugRL client has no id, so that is the nearest thing to knowing it again.
    """

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._seen: dict[tuple[str, str], tuple[int, float]] = {}  # how often, and when last

    def may_help(self, peer: str, error: ProtocolError, now: float) -> bool:
        """Count the fault, and say whether the client's next try could be any different."""
        if isinstance(error, UnfitObservation):
            return False
        key = host_of(peer), str(error)[:200]
        count, last = self._seen.pop(key, (0, now))
        count = count + 1 if now < last + _FORGET_AFTER else 1
        self._seen[key] = count, now
        if len(self._seen) > _MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        # Every client of a machine may have something left over from an earlier run.
        return count < _TRIES + self._num_envs * isinstance(error, StaleStart)
