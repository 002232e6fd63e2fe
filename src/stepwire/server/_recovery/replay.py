"""on_client_lost="replay": a replacement lives the lost episodes again, and must match them."""

import logging

from stepwire.server._recovery.policy import Policy, for_replacement
from stepwire.server._recovery.record import Record, play
from stepwire.server._state import Recovery, Seat

log = logging.getLogger("stepwire")


class Replay(Policy):
    """Plays a seat's journal to its replacement, and then gives that the open task."""

    journals: Record

    def obstacle(self, seat: Seat) -> str:
        return self.journals.of(seat).gap()

    def recover(self, seat: Seat) -> Recovery:
        script = self.journals.of(seat).script()
        compared = yield from play(seat, script, "took a lost client's place")
        log.warning(
            "Client %s has taken the lost client's place. Its observations, rewards and flags "
            "were the same in the %d resets and steps that it repeated.",
            seat,
            compared,
        )
        return (yield for_replacement(seat.task))
