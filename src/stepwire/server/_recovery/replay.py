"""on_client_lost="replay": a replacement lives the lost episodes again, and must match them."""

import logging

from stepwire.server._recovery.policy import Policy, for_replacement
from stepwire.server._recovery.restoring import REPLACING, Restorer
from stepwire.server._state import Recovery, Seat

log = logging.getLogger("stepwire")


class Replay(Policy):
    """Has a replacement's envs restored, and then gives that the open task."""

    restorer: Restorer

    def obstacle(self, seat: Seat) -> str:
        return self.restorer.obstacle(seat)

    def recover(self, seat: Seat) -> Recovery:
        compared = yield from self.restorer.restore(seat, REPLACING)
        log.warning(
            "Client %s has taken the lost client's place. Its observations, rewards and flags "
            "were the same in the %d resets and steps that it repeated.",
            seat,
            compared,
        )
        return (yield from self.carry_out(seat, for_replacement(seat.task)))
