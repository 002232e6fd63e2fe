"""Loading a checkpoint: it becomes the run's record, from which each seat's envs are restored.

With envs="reset", the episodes that the checkpoint interrupted are not logged.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._errors import BridgeError
from stepwire._records.entries import Entry, ScriptedRequest
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire.server._batch import Batch
from stepwire.server._checkpoint import Saved, SavedSeat, check_fits, from_plain, restorer_of
from stepwire.server._recovery.journal import Journal
from stepwire.server._recovery.policy import for_replacement
from stepwire.server._recovery.regrouping import regrouped
from stepwire.server._recovery.restoring import LOADING, Restorer
from stepwire.server._run import Run
from stepwire.server._state import PendingStep, Recovery, Seat

_read_entry = msgspec.msgpack.Decoder(Entry).decode


def load(run: Run, state: Mapping[str, Any], resets: bool) -> Batch:
    """All that can be refused is, before anything changes. The run's files are moved last."""
    restorer, saved = restorer_of(run), from_plain(state)
    run.check_allowed("reset")
    check_fits(saved, run)
    loading = Loading(saved, run.core.seats, restorer, resets)
    moves = [run.episodes.plan_log(saved.log), run.order.plan(saved.order)]
    if run.recorder:
        position = saved.recording or None
        moves.append(run.recorder.plan(position, saved.episodes, saved.log, state["digest"]))
    batch = run.guard(_restore, run, saved, loading)
    for move_file in moves:
        run.guard(move_file)
    return batch


def _restore(run: Run, saved: Saved, loading: "Loading") -> Batch:
    if not run.core.started:
        run.start()
    loading.install()
    run.episodes.restore(saved.episodes)
    pending = loading.last_step()
    pending.step = run.episodes.step
    run.stepper.prepare(pending)
    run.core.begin_step(pending)
    run.clients.restore(pending.requests, pending.step, partial(_plan, run, loading))
    return run.receive()


def _plan(run: Run, loading: "Loading", seat: Seat) -> Recovery:
    """Envs that are restored go on with their recording. Those that start anew are new to it."""
    plan = loading.plan(seat)
    return (
        run.recorder.following(seat, plan, lost=True) if run.recorder and loading.resets else plan
    )


class Loading:
    """One load. It owns the list of the clients whose envs must first give way to new ones."""

    def __init__(self, saved: Saved, seats: list[Seat], restorer: Restorer, resets: bool) -> None:
        """With `resets`, the envs begin new episodes. It raises if it must, and changes nothing."""
        self._saved, self._seats, self.resets = saved, seats, resets
        self._restorer, self._record = restorer, restorer.record
        journals = list(map(self._record.of, seats))
        if any(each.has_resets or each.methods for each in journals):
            raise BridgeError(
                "A checkpoint is loaded into a new run, before any reset or method call. It "
                "repeats the calls that were made before it was saved."
            )
        if resets and (gap := next(filter(None, (old.calls_gap for old in saved.seats)), "")):
            raise BridgeError(f"The checkpoint cannot give new envs the trainer's calls. {gap}")
        self._spoiled = [seat.client for seat in seats if self._may_be_used(seat)]
        self._entries_are_history = saved.replay_from == "start" and not saved.history
        has_history = bool(saved.history) or self._entries_are_history
        trusting = saved.replay_from == "episode"
        self._occasion = LOADING._replace(trusting=trusting, has_history=has_history)

    def _may_be_used(self, seat: Seat) -> bool:
        """Whether something may have been done to its envs that the checkpoint does not hold."""
        used = seat.client.join and seat.client.join.used
        if used and Feature.REBUILD not in seat.client.features:
            raise BridgeError(
                f"The envs of client {seat} have served an earlier run, and it cannot make them "
                "again. Start that client anew before you load a checkpoint."
            )
        return seat in self._record.touched or (used is None and not self._restorer.is_launched)

    def install(self) -> None:
        """Make the checkpoint's record the run's."""
        saved, record = self._saved, self._record
        record.logbooks.load(saved.logbooks)
        if self.resets or not self._occasion.has_history:
            if record.keeps_history:
                record.history.load([])
        else:
            record.history.load(saved.history)
            for old in saved.seats if self._entries_are_history else ():
                for entry in _entries(old):
                    record.history.add(old.slots, entry)
                record.history.flush(old.slots)
            record.history.note_as_reset(range(saved.num_envs))
        for seat in self._seats:
            record.journals[seat] = self._journal(seat)

    def _journal(self, seat: Seat) -> Journal:
        record = self._record
        olds = [old for old in self._saved.seats if set(old.slots) & set(seat.slots)]
        steps = self._saved.replay_from != "start"
        # What was within the limit for several seats may not be for one.
        journal = Journal(seat.slots, math.inf, steps)
        for entry in regrouped([(old.slots, _entries(old)) for old in olds], seat.slots):
            journal.add(entry)
        journal.limit = record.max_replay_bytes
        for old in olds:
            for each in old.fingerprints:
                if (slot := old.slots[each.env]) in seat.slots:
                    env = slot - seat.start
                    journal.fingerprints[env] = msgspec.structs.replace(each, env=env)
        if gap := journal.gap() or next(filter(None, (old.gap for old in olds)), ""):
            record.outdated[seat] = gap
        return journal

    def last_step(self) -> PendingStep:
        """Whose answer the trainer gets: a reset of all envs, or of none, which only shows them."""
        count = self._saved.num_envs
        if self.resets:
            return PendingStep((count,), {seat: self._new_episodes(seat) for seat in self._seats})
        requests: dict[Seat, m.Advance] = {s: m.Reset(ops=bytes(s.size)) for s in self._seats}
        return PendingStep((count,), requests, ops=np.zeros(count, np.uint8))

    def _new_episodes(self, seat: Seat) -> m.Reset:
        """Their seeds follow from the checkpoint, so that they repeat no earlier ones."""
        step = self._saved.episodes.step
        seeds = [xxh3_64_intdigest(f"{step} {slot}".encode()) >> 33 for slot in seat.slots]
        resets = (each.request for each in self._record.of(seat).entries())
        first = next((each for each in resets if isinstance(each, m.Reset)), m.Reset())
        logbooks = self._record.logbooks.of(seat.slots)
        given = any(logbooks) and Feature.FINGERPRINT in seat.client.features
        return m.Reset(seeds, keywords=first.keywords, logbooks=logbooks if given else None)

    def plan(self, seat: Seat) -> Recovery:
        """It begins again for each client that takes the seat."""
        if seat.client in self._spoiled:
            self._spoiled.remove(seat.client)
            yield from self._restorer.new_envs(seat)
        if self.resets:
            yield from self._restorer.repeat_calls(seat, self._without_steps(seat), LOADING)
        else:
            yield from self._restorer.restore(seat, self._occasion)
        reply = yield for_replacement(seat.task)
        self._record.outdated.pop(seat, None)  # a gap in episodes that are over is none
        return reply

    def _without_steps(self, seat: Seat) -> Iterator[ScriptedRequest]:
        """The calls, and the resets that restore what the envs had saved. Nothing is compared."""
        journal = self._record.of(seat)
        script = journal.calls_alone() if seat in self._record.outdated else journal.script()
        for request, entry, _ in script:
            if not entry.read and not isinstance(request, (m.Step, m.Chunk)):
                yield ScriptedRequest(request, entry, [])


def _entries(old: SavedSeat) -> Iterator[Entry]:
    return map(_read_entry, old.entries)
