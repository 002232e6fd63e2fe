"""Where a client asks to sit, how long it waits for a server, and when it joins again."""

import logging

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._numbers import check_number
from stepwire._wire.messages import Stop
from stepwire._wording import printable

log = logging.getLogger("stepwire")

_MAX_RESYNCS = 3
# The reason for a resync that is no fault of the client's, and so does not count towards those.
HANDED_OVER = "a newer bridge has taken over the address"


class ServerGone(BridgeError):
    """No server answered in time."""


class JoinPolicy:
    """A client's options for joining. It owns what is remembered from one session to the next."""

    def __init__(
        self,
        first_slot: int | None,
        stay: bool,
        connect_timeout: float | None,
        reconnect_timeout: float,
    ) -> None:
        check_number("first_slot", first_slot, 0, whole=True, optional=True)
        check_number("connect_timeout", connect_timeout, 0, optional=True)
        check_number("reconnect_timeout", reconnect_timeout, 0)
        self.first_slot, self._stay = first_slot, stay
        self.connect_timeout, self.reconnect_timeout = connect_timeout, reconnect_timeout
        self._resyncs = 0
        self._said: str | None = None

    def joins_again(self, ending: Stop | ServerGone, served: int, address: Address) -> bool:
        """After a session of that many requests. It raises if the client has failed."""
        stay = self._stay
        if isinstance(ending, ServerGone):
            if not stay or not served:
                raise ending
            log.warning("%s", ending)
            return True
        code, reason = ending.code, printable(ending.reason, 4000)
        in_vain = code == "resync" and served <= 1 and reason != HANDED_OVER
        self._resyncs = self._resyncs + 1 if in_vain else 0
        if self._resyncs > _MAX_RESYNCS or (code == "refused" and not (stay and served)):
            raise BridgeError(f"The server at {address} refused this client: {reason}.")
        if reason != self._said or served:
            self._said = reason
            level = logging.INFO if code == "done" else logging.WARNING
            log.log(level, "Told to %s: %s.", "rejoin" if code == "resync" else "stop", reason)
        if not stay:
            self.connect_timeout = self.reconnect_timeout
        return stay or code == "resync"


def gave_up_slots(ending: Stop | ServerGone, served: int) -> bool:
    """Whether its envs have been used in a run that it must now join as a newcomer."""
    return isinstance(ending, Stop) and ending.code == "resync" and served > 0


def pause_after(served: int) -> float:
    return 0.1 if served else 0.5
