"""Brings new envs to where the record says: the quick way if that can be checked, else the whole.

The quick way repeats only the present episodes. It is a guess that nothing else matters, so both
its results and the envs' fingerprints must match. The whole history is exact whatever envs hide.
"""

import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeAlias

from stepwire._errors import BridgeError, ClientLost, Diverged
from stepwire._records.entries import Entry, ScriptedRequest
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wording import name_slots, printable
from stepwire.server._dialects.client_batch import Reply
from stepwire.server._recovery.playing import (
    Mismatch,
    Playing,
    differing,
    play,
    play_history,
    rebuild,
    remote_error,
)
from stepwire.server._recovery.record import Record
from stepwire.server._state import NewClientNeeded, Seat

log = logging.getLogger("stepwire")

# From a title and the last step, it makes the function that is told each step that is reached.
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
Asking: TypeAlias = Generator[m.Request, Reply, None]

_AUDIT = "`stepwire audit` tests an env, and names the cause."
_SAVE_IT = (
    "If the env keeps state across resets, give it state_dict and load_state_dict. If it is not "
    "deterministic"
)


class Occasion(NamedTuple):
    """Why envs are being restored."""

    why: str  # as in "Client A took a lost client's place"
    way_out: str  # for an env that is not deterministic
    # The run that made the record took on trust that its envs hide nothing between episodes.
    trusting: bool = False
    has_history: bool = True  # or else the history is to begin with what restores the envs


REPLACING = Occasion("took a lost client's place", "use on_client_lost='truncate'")
LOADING = Occasion(
    "was to restore a checkpoint", 'load it with envs="reset", which starts new episodes'
)


class Restorer:
    """It chooses the way, and words what goes wrong."""

    def __init__(self, record: Record, is_launched: bool, progress: Progress) -> None:
        """If clients are launched, new envs come in a new process."""
        self.record, self.is_launched, self._progress = record, is_launched, progress

    def obstacle(self, seat: Seat) -> str:
        """Why no replacement could be brought to where the seat's envs were."""
        whole = self.record.whole_history_gap()
        quick = whole and self._against_the_quick_way(seat, REPLACING)
        return quick and f"{quick} {whole}"

    def _against_the_quick_way(self, seat: Seat, occasion: Occasion) -> str:
        record = self.record
        if (gap := record.journal_gap(seat)) or record.replay_from == "episode":
            return gap
        if occasion.trusting:
            return ""
        if Feature.FINGERPRINT not in seat.client.features:
            return "It sends no fingerprints of its envs' state."
        return record.unchecked(seat)

    def unused_envs(self, seat: Seat) -> Asking:
        """Envs that have served an earlier run are made again, if their client can do that."""
        if seat.client.is_stale:
            yield from self._rebuild(seat)

    def new_envs(self, seat: Seat) -> Asking:
        """If it takes a new client, the seat's recovery begins again with that one."""
        if not self.is_launched and Feature.REBUILD in seat.client.features:
            return (yield from self._rebuild(seat))
        if not self.is_launched:  # a client that has served no request would keep its envs
            yield m.Reset(ops=bytes(seat.size), quiet=True)
        raise NewClientNeeded

    def _rebuild(self, seat: Seat) -> Asking:
        yield from rebuild(seat, m.Rebuild(list(range(seat.size))))
        seat.client.is_stale, seat.client.has_had_other_envs = False, True

    def restore(self, seat: Seat, occasion: Occasion) -> Playing:
        record = self.record
        yield from self.unused_envs(seat)
        no_whole = record.whole_history_gap()
        if not occasion.has_history:
            no_whole = "The checkpoint does not hold the envs' whole history."
        against = self._against_the_quick_way(seat, occasion)
        if no_whole and against:
            text = f"{occasion.why}, but cannot repeat its past. {against} {no_whole}"
            raise seat.error(ClientLost, text, seat.step)
        if no_whole or not (against or self._prefers_the_whole(seat)):
            try:
                return (yield from self._repeat_episodes(seat, occasion))
            except Mismatch as mismatch:
                if no_whole:
                    advice = f"{no_whole} {_SAVE_IT}, {occasion.way_out}. {_AUDIT}"
                    raise _error(seat, mismatch, occasion, advice) from None
                record.outdated[seat] = _in_words(seat, mismatch)
            yield from self.new_envs(seat)
        return (yield from self._repeat_history(seat, occasion))

    def _prefers_the_whole(self, seat: Seat) -> bool:
        """A try of the quick way must leave nothing that new envs in that process would find."""
        record = self.record
        fingerprints = filter(None, record.of(seat).fingerprints.values())
        shared = sorted(name for each in fingerprints for name in each.shared)
        if shared and not self.is_launched and record.replay_from == "auto":
            record.outdated[seat] = f"Its envs have changed {printable(shared[0], 100)}."
        return seat in record.outdated or record.replay_from == "start"

    def _repeat_episodes(self, seat: Seat, occasion: Occasion) -> Playing:
        record = self.record
        checks = record.replay_from != "episode" and Feature.FINGERPRINT in seat.client.features
        script, logbooks = record.of(seat).script(), record.logbooks.of(seat.slots)
        listener = None
        if not occasion.has_history:
            record.history.start_again(seat.slots)
            listener = partial(record.add_to_history, seat)
        return (yield from play(seat, script, logbooks, checks, listener))

    def _repeat_history(self, seat: Seat, occasion: Occasion) -> Playing:
        """The seat's journal and logbooks are written anew meanwhile."""
        record = self.record
        if record.replay_from != "start":
            reason = record.outdated.get(seat) or self._against_the_quick_way(seat, occasion)
            advice, journal = "", record.of(seat)
            could_be_quick = not (journal.gap() or journal.rebuilt)
            if Feature.FINGERPRINT in seat.client.features and could_be_quick:
                advice = (
                    " To make this quick, give the env state_dict() and load_state_dict(state), "
                    "with all that it keeps across a reset."
                )
            log.warning(
                "Client %s is repeating its envs' whole history. %s%s", seat, reason, advice
            )
        earlier = record.of(seat).fingerprints
        del record.journals[seat]
        record.outdated[seat] = "An earlier client was lost while it repeated that."
        record.logbooks.start_again(seat.slots)
        with self._progress(f"Repeating {name_slots(seat.slots)}", seat.step) as reached:

            def note(entry: Entry) -> None:
                record.add_to_logbooks(seat, entry)
                record.of(seat).add(entry)
                reached(entry.step)

            try:
                compared = yield from play_history(seat, record.history.blocks(seat.slots), note)
            except Mismatch as mismatch:
                advice = (
                    "It was repeating its envs' whole history, so either the env has been changed "
                    f"or it is not deterministic. If it is not, {occasion.way_out}. {_AUDIT}"
                )
                raise _error(seat, mismatch, occasion, advice) from None
        del record.outdated[seat]
        if seat.client.has_had_other_envs:
            self._check_its_process(seat, earlier, occasion)
        return compared

    def _check_its_process(
        self, seat: Seat, earlier: dict[int, m.Fingerprint | None], occasion: Occasion
    ) -> None:
        """New envs do not undo what the old ones did to their classes and modules."""
        for env, found in self.record.of(seat).fingerprints.items():
            expected = earlier.get(env)
            if not found or not expected or found.unseen or expected.unseen:
                continue
            if what := differing(expected.shared, found.shared):
                text = (
                    f"{occasion.why}, but {what}, since other envs have run in its process before. "
                    "Start that client anew."
                )
                raise seat.error(Diverged, text, seat.step)

    def repeat_calls(
        self, seat: Seat, script: Iterable[ScriptedRequest], occasion: Occasion
    ) -> Asking:
        """For envs that go on with new episodes. Their past begins with that script."""
        record = self.record
        yield from self.unused_envs(seat)
        record.start_again(seat)

        def note(entry: Entry) -> None:
            record.add_to_logbooks(seat, entry)
            record.add_to_history(seat, entry)

        try:
            yield from play(seat, script, listener=note)
        except Mismatch as mismatch:
            raise _error(seat, mismatch, occasion, "") from None


def _in_words(seat: Seat, mismatch: Mismatch) -> str:
    what = f"{mismatch.what} failed" if mismatch.failure else mismatch.what
    where = "" if mismatch.env is None else f" in {name_slots([seat.start + mismatch.env])}"
    return f"When only the present episodes are repeated, {what}{where} at step {mismatch.step}."


def _error(seat: Seat, mismatch: Mismatch, occasion: Occasion, advice: str) -> BridgeError:
    if mismatch.failure:
        when = f"to repeat {mismatch.what} when it {occasion.why},"
        error = remote_error(seat, mismatch.failure, when)
        return ClientLost(f"{error}\n\n{advice}".strip(), error.client, seat.slots, seat.step)
    text = f"{occasion.why}, but its replay diverged at step {mismatch.step}: {mismatch.what}."
    slot = None if mismatch.env is None else seat.start + mismatch.env
    return seat.error(Diverged, f"{text} {advice}".strip(), mismatch.step, slot)
