"""Turns what a run's envs are asked, and what they answer, into the events of its recording."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from operator import attrgetter
from typing import Any

import msgspec

from stepwire._errors import BridgeError
from stepwire._options import Options
from stepwire._records.position import LogPosition
from stepwire._records.recording_format import (
    AnyEvent,
    Asked,
    Client,
    Finished,
    Header,
    has_pickle,
    parts_of,
)
from stepwire._records.recording_frames import Place
from stepwire._records.recording_writer import RecordingWriter
from stepwire._version import __version__
from stepwire._wire import messages as m
from stepwire._wire.actions import pack_actions
from stepwire._wire.layout import Layout
from stepwire.server._dialects.client_batch import ClientBatch, Reply
from stepwire.server._recovery.journal import entries_of
from stepwire.server._recovery.policy import rebuild_for
from stepwire.server._recovery.record import PROMISED
from stepwire.server._state import PendingStep, Recovery, Seat, Span
from stepwire.server._stepping.episodes import EpisodeCounts, Episodes

_replace = msgspec.structs.replace
_ALL = slice(None)
# The fields of a request that are only about its way to a client, with their defaults.
_OF_THE_LINK = {
    "seq": 0,
    "into": None,
    "quiet": False,
    "spin": False,
    "watched": False,
    "logbooks": None,
}


class RecordingPosition(msgspec.Struct):
    """How far a recording had got when a checkpoint was saved."""

    place: Place
    episodes: dict[int, int]  # by slot, the number of the last that has finished


class Recorder:
    """It owns the recording's writer, and the events that wait for a step or a call to end.

    A step or a chunk of the whole batch is one event, whatever the number of clients.
    """

    _writer: RecordingWriter  # once it is open
    _sent: m.Step | m.Chunk  # the latest, for the whole batch

    def __init__(self, options: Options, episodes: Episodes) -> None:
        self._options, self._episodes = options, episodes
        self._unchanging = PROMISED.union(options["read_only_calls"])
        self._held: list[Asked] = []
        self._told: set[Seat] = set()  # whose answer is already recorded, as it really came about
        self._numbers: dict[int, int] = {}
        self._generators: dict[int, Any] = {}  # by slot, the global ones as it last saved them
        self._is_uneven = False  # whether the slots may have taken different numbers of steps

    def open(self, files: ExitStack) -> None:
        """`files` is closed with the run."""
        path = self._options["recording"]
        assert path is not None
        self._writer = RecordingWriter(path, self._options["records_steps"])
        files.callback(self.close)
        if self._episodes.log:  # which may go on from an earlier run's
            self._numbers = self._episodes.log.position().episodes
        self._episodes.listener = self._note_finished

    def is_at(self, path: Any) -> bool:
        return hasattr(self, "_writer") and self._writer.is_at(path)

    def describe(self, seats: Sequence[Seat], observations: Layout, actions: Layout) -> None:
        """The run's clients and spaces are fixed."""
        self._actions, self._seats = actions, seats
        self._header = Header(
            __version__,
            [Client(s.size, s.client.join.runs_on if s.client.join else {}) for s in seats],
            parts_of(observations),
            parts_of(actions),
            len(seats[0].client.agents or (None,)),
            self._options["on_env_error"] == "truncate",
        )

    def begin(self) -> None:
        """Before each reset. Until the first, the file may yet be claimed by a checkpoint."""
        if not self._writer.has_begun:
            self._writer.begin(self._header)

    def close(self) -> None:
        # What is held came after the last step, and a shutdown should run to its end.
        with closing(self._writer), suppress(BridgeError):
            self.flush()

    # What happens.

    def note_actions(self, pending: PendingStep) -> None:
        """As it is sent, since the trainer may change what is no array before the answer."""
        if pending.actions is not None:
            self._sent = self._request(pending)

    def note_step(
        self, pending: PendingStep, parts: Mapping[Span, Any], rows: ClientBatch | None = None
    ) -> None:
        """A reset, step or chunk. Without their joined `rows`, some parts have no results."""
        if pending.actions is None:
            self.note_each(pending.requests, parts)
            return
        count = pending.shape[0]
        whole = Asked(0, count, self._after(range(count)), self._sent, lockstep=True)
        if rows and not self._told:
            whole.digests = rows.digests
            for span, part in parts.items():
                if part.saved_states:
                    whole.states += self._states(span.start, part.saved_states, 0)
            self._write([whole])
            return
        events = []
        for span, part in parts.items():
            if self._is_news(span, part) and (own := whole.narrowed(span.slots)):
                states = self._states(span.start, part.saved_states or (), span.start)
                events.append(_replace(own, digests=part.digests, states=states))
        self._write(events)

    def _request(self, pending: PendingStep) -> m.Step | m.Chunk:
        codec, columns = self._seats[0].client.codec, pending.actions or ()
        actions = pack_actions(self._actions, columns, _ALL, False, codec)
        if not pending.reset_if:
            ops = None if pending.ops is None else pending.ops.tobytes()
            return m.Step(actions, pending.autoreset, ops=ops)
        chunk = m.Chunk(actions, pending.shape[1], pending.reset_if, pending.seeds)
        if chunk.length > 1:  # what it tells of its sub-steps is a part of its digests
            chunk.success_keys, chunk.every_step = pending.success_keys, pending.every_step
        return chunk

    def note_each(self, requests: Mapping[Seat, m.Advance], replies: Mapping[Any, Any]) -> None:
        """Requests that seats had for themselves: a reset, or those of a first-ready batch."""
        events = []
        for seat, request in requests.items():
            if self._is_news(seat, replies.get(seat)):
                events += self._events_of_task(seat, request, replies[seat])
            self._is_uneven |= type(request) is not m.Reset
        self._write(events)

    def _is_news(self, span: Any, reply: Any) -> bool:
        """Whether it is an answer with results that has yet to be recorded."""
        if span in self._told:
            self._told.remove(span)
            return False
        return type(reply) is ClientBatch

    def note_other(self, seat: Seat, task: m.Request, reply: Reply) -> None:
        """The answer to a call or a rebuild, or any failure."""
        if seat in self._told:
            self._told.remove(seat)
        else:
            self._held += self._events_of_task(seat, task, reply)

    def following(self, seat: Seat, recovery: Recovery, lost: bool = False) -> Recovery:
        """The same recovery, each of whose requests is recorded in place of the seat's task.

        With `lost`, it begins with other envs than the seat has had.
        """
        if lost:
            every = m.Rebuild(list(range(seat.size)))
            self._held.append(
                Asked(seat.start, seat.size, self._after(seat.slots), every, lost=True)
            )
        reply: Any = None
        while True:
            try:
                request = recovery.send(reply)
            except StopIteration as done:
                self._told.add(seat)
                return done.value  # type: ignore[no-any-return]
            reply = yield request
            self._held += self._events(seat, request, reply)

    def _note_finished(self, rows: Sequence[tuple[int, int, float, int]]) -> None:
        events = []
        for step, slot, reward, length in rows:
            number = self._numbers[slot] = self._numbers.get(slot, 0) + 1
            events.append(Finished(step, slot, number, reward, length))
        self._write(events)

    def flush(self) -> None:
        self._write([])

    def _write(self, events: Sequence[AnyEvent]) -> None:
        if not self._writer.has_begun:
            return
        if self._held:  # in an order that does not depend on which client answered first
            events, self._held = [*sorted(self._held, key=attrgetter("first")), *events], []
        if events:
            self._writer.write(events)

    # One seat's events.

    def _events_of_task(self, seat: Seat, task: m.Request, reply: Reply) -> list[Asked]:
        events = self._events(seat, task, reply)
        if task is seat.rebuilding:
            making = rebuild_for(seat.rebuilding, seat.size)
            return [Asked(seat.start, seat.size, self._after(seat.slots), making), *events]
        return events

    def _events(self, seat: Seat, task: Any, reply: Reply) -> list[Asked]:
        request = _replace(task, **{k: v for k, v in _OF_THE_LINK.items() if hasattr(task, k)})
        after = self._after(seat.slots)
        if type(request) is m.Reset and not any(m.ops_of(request, seat.size)):
            return []
        if type(request) is m.Rebuild:
            return [Asked(seat.start, seat.size, after, request)]
        if getattr(request, "saved_states", None):
            request.saved_states = list(map(_without_pickles, request.saved_states))
        is_read = False
        if type(request) is m.Call:
            is_promised = request.op in m.METHOD_CALLS and request.name in self._unchanging
            if is_promised or request.op == "wrapped":
                return []
            is_read = request.op in ("get", "has") or getattr(reply, "only_read", False)
        events = []
        for entry in entries_of(request, reply, 0, seat.size):
            states = self._states(seat.start, entry.saved_states, seat.start)
            results = entry.digests, states, entry.fails, is_read
            events.append(Asked(seat.start, seat.size, after, entry.request, *results))
        return events

    def _after(self, slots: range) -> int | list[int]:
        return list(map(self._episodes.step_of, slots)) if self._is_uneven else self._episodes.step

    def _states(
        self, start: int, saved: Sequence[tuple[int, Any]], first: int
    ) -> list[tuple[int, Any]]:
        """Those of a span from slot `start`, for an event from slot `first`."""
        return [
            (start + env - first, self._without_repeats(start + env, _without_pickles(state)))
            for env, state in saved
        ]

    def _without_repeats(self, slot: int, state: Any) -> Any:
        """A client's first env saves the global generators too, which are large and seldom move."""
        rest = state[-1] if type(state) is list and state else None
        if type(rest) is not dict or not rest.get("global"):
            return state
        if rest["global"] == self._generators.get(slot):
            return [*state[:-1], {**rest, "global": b""}]
        self._generators[slot] = rest["global"]
        return state

    # Checkpoints.

    def position(self) -> RecordingPosition:
        self.flush()
        return RecordingPosition(self._writer.place(), dict(self._numbers))

    def plan(
        self,
        position: RecordingPosition | None,
        counts: EpisodeCounts,
        log: LogPosition | None,
        checkpoint: str,
    ) -> Callable[[], None]:
        """Refuse a checkpoint that the file cannot follow, or return the call that takes it there.

        The checkpoint's run is the one that goes on, so the calls so far count for nothing.
        """
        steps = [counts.step + own for own in counts.own_steps]
        move_file = self._writer.plan(
            position.place if position else None, checkpoint, steps, self._header
        )
        counted = position or log
        self._numbers = dict(counted.episodes) if counted else {}
        self._held, self._is_uneven = [], any(counts.own_steps)
        return move_file


def _without_pickles(state: Any) -> Any:
    """A state is only a short cut, but for its first part: the generator, for an unseeded env."""
    if not has_pickle(state):
        return state
    return _without_pickles(state[0]) if type(state) is list else None
