"""The record of a run: what goes into its journals and its history, and what they are good for.

A step adds its actions to the history, and under 8 bytes for each env. With replay_from="start",
the history has no limit but its disk.
"""

import logging
import math
from collections.abc import Collection
from typing import Literal

import msgspec

from stepwire._records.entries import Entry
from stepwire._records.history import History, Logbooks
from stepwire._wire import messages as m
from stepwire._wording import name_slots, printable
from stepwire.server._dialects.client_batch import Reply
from stepwire.server._recovery.journal import Journal, entries_of
from stepwire.server._state import Seat

log = logging.getLogger("stepwire")

ReplayFrom = Literal["auto", "episode", "start"]

# By Gymnasium's own rules these change nothing. HER calls the last three for every batch.
PROMISED = {"state_dict", "compute_reward", "compute_terminated", "compute_truncated"}
_READS = {"render", "get_wrapper_attr", "has_wrapper_attr"}
# MaskablePPO asks this at every step. It is quicker to keep than to watch.
_EVERY_STEP = "action_masks"
_NO_HISTORY = "No history is kept with replay_from='episode'."


class Record:
    """It owns a journal for each seat, the history and the logbooks, and decides what they keep."""

    def __init__(
        self,
        replay_from: ReplayFrom | None,
        max_replay_bytes: int,
        max_history_bytes: int,
        read_only: Collection[str],
    ) -> None:
        """Without `replay_from`, it keeps only the calls."""
        self.replay_from, self.max_replay_bytes = replay_from, max_replay_bytes
        limits = {"auto": max_history_bytes, "start": math.inf}
        self.history, self.logbooks = (
            History(limits.get(replay_from or "", 0)),
            Logbooks(max_history_bytes),
        )
        self._promised = PROMISED.union(read_only)
        self.journals: dict[Seat, Journal] = {}
        # Seats whose journal is of no use until they have repeated their whole history, and why.
        self.outdated: dict[Seat, str] = {}
        self.touched: set[Seat] = set()  # by a call that is more than a look at an attribute
        self.keeps_history = replay_from in limits
        self._has_warned = False
        if not self.keeps_history:
            self.history.file.give_up(_NO_HISTORY)

    def close(self) -> None:
        self.history.file.close()
        self.logbooks.file.close()

    def of(self, seat: Seat) -> Journal:
        if seat not in self.journals:
            steps = self.replay_from in ("auto", "episode")
            self.journals[seat] = Journal(seat.slots, self.max_replay_bytes, steps)
        return self.journals[seat]

    def watches(self, seat: Seat, call: m.Call) -> bool:
        """Whether its client is to say if the call has changed an env."""
        return bool(self.replay_from) and self._is_read(seat, call) and call.name != _EVERY_STEP

    def _is_read(self, seat: Seat, call: m.Call) -> bool:
        if call.op not in m.METHOD_CALLS:
            return call.op not in m.SETS
        is_state = bool(seat.client.agents) and (call.op, call.name) == ("call", "state")
        named = call.name in _READS or call.name in self._promised or call.name == _EVERY_STEP
        return named or is_state

    def add(self, seat: Seat, request: m.Request, reply: Reply, step: int) -> None:
        entries = entries_of(request, reply, step, seat.size)
        if type(request) is m.Call:
            entries = self._worth_keeping(seat, request, reply, entries)
        journal = self.journals.get(seat) or self.of(seat)
        for entry in entries:
            if entry.saved_states:
                self.add_to_logbooks(seat, entry)
            journal.add(entry)
            self.add_to_history(seat, entry)
        if journal.overflowed and self.history.file.gap:
            self._warn_of_a_journal(seat)

    def add_rebuild(self, seat: Seat, request: m.Rebuild) -> None:
        entry = Entry(seat.step, request)
        self.add_to_logbooks(seat, entry)
        self.of(seat).add(entry)
        self.add_to_history(seat, entry)

    def _worth_keeping(
        self, seat: Seat, call: m.Call, reply: Reply, entries: list[Entry]
    ) -> list[Entry]:
        changed = getattr(reply, "changed", None)
        if changed or call.op in m.SETS or (changed is None and call.op == "call"):
            self.touched.add(seat)
        if not (self._is_read(seat, call) or getattr(reply, "only_read", False)):
            return entries
        if changed is None:
            changed = call.op != "wrapped" and call.name not in self._promised
        read = Entry(seat.step, msgspec.structs.replace(call, watched=False), read=True)
        return [read] if changed and self.replay_from else []

    def add_to_logbooks(self, seat: Seat, entry: Entry) -> None:
        """It takes the pieces out of the entry. A logbook that a reset restores is one too."""
        if type(entry.request) is m.Rebuild:
            for env in entry.request.envs:
                self.logbooks.forget(seat.slots, env)
        for env, whole in enumerate(getattr(entry.request, "logbooks", None) or ()):
            self.logbooks.add(seat.slots, env, whole)
        for each in entry.fingerprints:
            self.logbooks.add(seat.slots, each.env, each.logbook)
            each.logbook = b""

    def add_to_history(self, seat: Seat, entry: Entry) -> None:
        history = self.history
        if not history.file.gap:
            history.add(seat.slots, entry)
            if history.file.gap and self.keeps_history:
                self._warn_of_the_history()

    def _warn_of_the_history(self) -> None:
        outlook = "only if repeating its present episodes passes the check"
        if self.replay_from == "start":
            outlook = "no more"
        log.warning(
            "The envs' history has been given up. %s The run goes on, and a lost client can be "
            "replaced %s.",
            self.history.file.gap,
            outlook,
        )

    def _warn_of_a_journal(self, seat: Seat) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The record of client %s has outgrown max_replay_bytes. The run goes on, but "
                "losing that client now would stop it. %s",
                seat,
                self.of(seat).gap(calls_alone=not self.replay_from),
            )

    def start_again(self, seat: Seat) -> None:
        """The seat has new envs, whose past is only what they are asked from now on."""
        self.history.start_again(seat.slots)
        self.logbooks.start_again(seat.slots)

    def journal_gap(self, seat: Seat) -> str:
        """Why the seat's present episodes cannot be repeated alone, or "" if they can."""
        return self.outdated.get(seat) or self.of(seat).gap()

    def unchecked(self, seat: Seat) -> str:
        """Why repeating them could not be checked by fingerprints, or "" if it could."""
        if self.of(seat).rebuilt:  # a fingerprint has only what has changed since an env was made
            return "A fingerprint cannot show what making its envs again has left in its process."
        for env, fingerprint in self.of(seat).fingerprints.items():
            if fingerprint is None:
                return "No fingerprint of its envs' state was sent."
            if fingerprint.unseen:
                where, what = name_slots([seat.start + env]), printable(fingerprint.unseen, 300)
                return f"A fingerprint cannot show the state of the env in {where}: {what}."
        return ""

    def whole_history_gap(self) -> str:
        """As a sentence for an error, or "" if the history is whole."""
        gap = self.history.file.gap
        return gap and (gap if gap == _NO_HISTORY else f"The whole history is not at hand. {gap}")
