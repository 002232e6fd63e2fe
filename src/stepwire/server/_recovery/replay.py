"""on_client_lost="replay": a replacement lives the lost episodes again, and must match them."""

import logging

import numpy as np

from stepwire._errors import Diverged, name_slots, printable
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.native import length_of
from stepwire.server._client_info import ClientInfo
from stepwire.server._event_loop import EventLoop
from stepwire.server._recovery.journal import Entry, Journal
from stepwire.server._recovery.policy import Recovery
from stepwire.server._state import Seat

log = logging.getLogger("stepwire")


class Replay(Recovery):
    def __init__(self, loop: EventLoop) -> None:
        super().__init__(loop)
        limit = loop.options.max_replay_bytes
        self._journals = {seat: Journal(seat.size, limit) for seat in loop.core.seats}
        self._warned = False

    def record(self, seat: Seat[ClientInfo], request: m.Request, reply: m.Reply, step: int) -> None:
        journal = self._journals[seat]
        journal.record(request, reply, step)
        if isinstance(request, m.Reset):
            self.failed.discard(seat)
        if journal.forgotten and not self._warned:
            self._warned = True
            log.warning(
                "The episodes of client %s have outgrown max_replay_bytes. The run goes on, but "
                "until they end, losing that client would stop it.",
                seat.client,
            )

    def check_possible(self, seat: Seat[ClientInfo], step: int) -> None:
        if seat in self.failed:
            raise self.loop.loss(
                seat.client, step, "A step in which an env raised cannot be replayed."
            )
        if forgotten := sorted(seat.start + env for env in self._journals[seat].forgotten):
            advice = f"The episodes in {name_slots(forgotten)} are too long for max_replay_bytes."
            raise self.loop.loss(seat.client, step, advice)

    def rebuild(self, seat: Seat[ClientInfo], step: int) -> None:
        journal = self._journals[seat]
        if journal.methods:
            log.warning("%s", self._of_calls(seat))
        for request, entry, envs in journal.script():
            reply = self.insist(seat, [request], step)
            if entry:
                self._compare(seat, request, reply, entry, envs)
        log.warning("Client %s has replayed its episodes, and they match.", seat.client)

    def _of_calls(self, seat: Seat[ClientInfo]) -> str:
        names = printable(", ".join(sorted(self._journals[seat].methods)))
        return names and f"Calls are not replayed. If these changed an env, that is lost: {names}."

    def _compare(
        self,
        seat: Seat[ClientInfo],
        request: m.Request,
        reply: m.Result,
        entry: Entry,
        envs: list[int],
    ) -> None:
        expected = np.frombuffer(entry.digests, digests.record_type(length_of(entry.request)))[envs]
        found = np.frombuffer(reply.digests, digests.record_type(length_of(request)))[envs]
        if isinstance(request, m.Reset):  # the entry may also hold the step before the reset
            first = expected["observation"]
            expected = found.copy()
            expected["observation"] = first
        if difference := digests.first_difference(expected, found):
            row, field = difference
            raise seat.client.error(
                Diverged,
                f"took a lost client's place, but its replay diverged at step {entry.step}: the "
                f"{field} differs. The env may have state or randomness outside its np_random. Use "
                f"on_client_lost='truncate' for such an env. {self._of_calls(seat)}".rstrip(),
                entry.step,
                seat.start + envs[row],
            )
