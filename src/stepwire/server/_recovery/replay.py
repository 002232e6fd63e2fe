"""on_client_lost="replay": a replacement lives the lost episodes again, and must match them."""

import logging

from stepwire._errors import Diverged, name_slots, printable
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.columns import Columns, Reply
from stepwire.server._recovery.journal import Entry, Journal
from stepwire.server._recovery.policy import Policy, for_replacement, insist
from stepwire.server._state import Recovery, Seat

log = logging.getLogger("stepwire")


class Replay(Policy):
    """It owns a journal for each seat."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._journals: dict[Seat, Journal] = {}
        self._failed: set[Seat] = set()  # an env raised, and no reset has followed
        self._warned = False

    def _journal(self, seat: Seat) -> Journal:
        if seat not in self._journals:
            self._journals[seat] = Journal(seat.size, self._max_bytes)
        return self._journals[seat]

    def record(self, seat: Seat, reply: Reply) -> None:
        if isinstance(reply, m.Failure):
            if isinstance(seat.task, m.Advance):
                self._failed.add(seat)
            return
        journal = self._journal(seat)
        journal.record(seat.task, reply, seat.step)
        if type(seat.task) is m.Reset:
            self._failed.discard(seat)
        if journal.forgotten and not self._warned:
            self._warned = True
            log.warning(
                "The episodes of client %s have outgrown max_replay_bytes. The run goes on, but "
                "until they end, losing that client would stop it.",
                seat,
            )

    def obstacle(self, seat: Seat) -> str:
        if seat in self._failed:
            return "A step in which an env raised cannot be replayed."
        if forgotten := sorted(seat.start + env for env in self._journal(seat).forgotten):
            return f"The episodes in {name_slots(forgotten)} are too long for max_replay_bytes."
        return ""

    def recover(self, seat: Seat) -> Recovery:
        journal = self._journal(seat)
        if journal.methods:
            log.warning("%s", self._of_calls(seat))
        for request, entry, envs in journal.script():
            reply = yield from insist(seat, request)
            if entry:
                self._compare(seat, request, reply, entry, envs)
        log.warning("Client %s has replayed its episodes, and they match.", seat)
        return (yield for_replacement(seat.task))

    def _of_calls(self, seat: Seat) -> str:
        names = printable(", ".join(sorted(self._journal(seat).methods)))
        return names and f"Calls are not replayed. If these changed an env, that is lost: {names}."

    def _compare(
        self, seat: Seat, request: m.Request, reply: Columns, entry: Entry, envs: list[int]
    ) -> None:
        expected = digests.read_records(entry.digests, m.length_of(entry.request))[envs]
        found = digests.read_records(reply.digests, m.length_of(request))[envs]
        if isinstance(request, m.Reset):  # the entry may also hold the step before the reset
            first = expected["observation"]
            expected = found.copy()
            expected["observation"] = first
        if difference := digests.first_difference(expected, found):
            row, field = difference
            raise seat.error(
                Diverged,
                f"took a lost client's place, but its replay diverged at step {entry.step}: the "
                f"{field} differs. The env may have state or randomness outside its np_random. Use "
                f"on_client_lost='truncate' for such an env. {self._of_calls(seat)}".rstrip(),
                entry.step,
                seat.start + envs[row],
            )
