"""The table: shared memory with a row for each slot, through which local clients take steps.

The server writes the requests and never reads them back. It copies the answers out, and checks its
copy a column at a time. Whatever it does for one seat costs the same as for all adjacent ones.
"""

import contextlib
import math
import os
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stepwire._errors import ProtocolError, Topic
from stepwire._links.base import Link
from stepwire._links.fence import new_fence
from stepwire._links.region import Region
from stepwire._links.waiting import Watched
from stepwire._wire import frames, sub_steps
from stepwire._wire import messages as m
from stepwire._wire.layout import Layout
from stepwire._wire.table import ANSWERED, ASKED, FOR_THE_LAST, NO_TURN, NOTHING
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._dialects.native_frames import FramesDialect
from stepwire.server._info_columns import InfoColumns, InfoLayout, KnownLayouts, Run, runs_of
from stepwire.server._state import Seat, Span, groups_of

MOST_BYTES = 1 << 30
_MOST_INFO_BYTES = 16 << 10  # every step copies the room for them, so longer ones take the link
_LINE = 64  # of a cache. Each column begins one.
_FIRST_READY = 1  # the place of that flag, after the byte that says whether the server sleeps
_NUMBER = struct.Struct("<q")
_monotonic = time.monotonic


class Form(NamedTuple):
    """What all requests of one table have in common."""

    dtypes: tuple[Any, ...]  # of the actions
    mode: str = ""  # of autoreset, if they are steps
    length: int = 0  # if they are chunks
    success_keys: tuple[str, ...] = ()


class Bells(NamedTuple):
    """Two eventfds, each of which wakes whoever sleeps on that side."""

    clients: int
    server: int

    @staticmethod
    def make(closing: contextlib.ExitStack) -> "Bells":
        files = []
        for _ in Bells._fields:
            files.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            closing.callback(os.close, files[-1])
        return Bells(*files)


class Place:
    """Where the table has the rows of a span, and the turns of that span's seats."""

    layouts: KnownLayouts[bytes]
    finals: list[tuple[Any, ...]]  # for each env: its number, its reader, and where both rows are
    wake: Callable[[], object]

    def __init__(self, table: "Table", span: Span, seats: Sequence[Seat], first: int) -> None:
        """`first` is the number of the first seat among the table's."""
        self.span, self.seats, self.first = span, seats, first
        self.numbers = slice(first, first + len(seats))
        self.into = table.into(span.start) if table.into else []
        self.at = at = {
            name: slice(start + span.start * width, start + span.slots.stop * width)
            for name, (start, width) in table.by_slot.items()
        } | {
            name: slice(start + first * width, start + (first + len(seats)) * width)
            for name, (start, width) in table.by_seat.items()
        }
        self.turns, self.asleep, self.seconds = at["turn"], at["asleep"], at["seconds"]
        self.actions = [at[name] for name in table.action_columns]
        self.observations = [at[name] for name in table.observation_columns]
        self.asked, self.answered = bytes([ASKED]) * len(seats), bytes([ANSWERED]) * len(seats)
        self.awake, self.all_step = bytes(len(seats)), bytes([m.STEP]) * span.size
        names = "rewards", "terminated", "truncated", "info_schemas", "final_schemas", "digests"
        copied = [*map(at.get, names), at["infos"], *([] if table.into else self.observations)]
        self.copy_out = _copier(copied)
        # The flags and the finals' numbers of an answer that needs no further look.
        self.nothing_ends = None if table.form.length else (bytes(span.size),) * 3
        self.uneventful = None if table.into else self.nothing_ends


def _copier(places: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """One call that copies these parts of a buffer, which are in order."""
    codes, end = "", 0
    for place in places:
        codes, end = f"{codes}{place.start - end}x{place.stop - place.start}s", place.stop
    return struct.Struct(codes).unpack_from


def _rooms(column: slice, count: int) -> list[slice]:
    width = (column.stop - column.start) // count
    return [
        slice(column.start + row * width, column.start + (row + 1) * width) for row in range(count)
    ]


def _dialect(seat: Seat) -> FramesDialect:
    return seat.client.dialect  # type: ignore[return-value]


def row_room(seats: Sequence[Seat], observations: Layout) -> tuple[int, int]:
    """The bytes for an info and for a final observation, by the rows that they have sent."""
    infos = {size for seat in seats for size in _dialect(seat).info_sizes}
    finals = {size for seat in seats for size in _dialect(seat).final_sizes}
    return (
        max((size for size in infos if size <= _MOST_INFO_BYTES), default=0),
        max(finals | {observations.nbytes}),
    )


class Table:
    """It owns the memory. It is laid out once, for requests of one form to certain seats."""

    def __init__(
        self,
        form: Form,
        seats: Sequence[Seat],
        count: int,
        layouts: tuple[Layout, Layout],
        into: Callable[[int], list[int]] | None = None,
    ) -> None:
        """Raises OSError if there is no memory for it.

        The run has `count` slots. If clients write large observations into the batch, `into` tells
        where a slot's rows are in the first of the batches.
        """
        self.form, self.seats, self.into = form, seats, into
        self._writes_more = True  # than the actions. `ops` stays while all envs go on stepping.
        self.room = self._info_bytes, self._final_bytes = row_room(seats, layouts[0])
        self._region = Region.create()
        try:
            self._region.reserve(self._lay_out(count, *layouts))
            self._memory = self._region.memory
        except OSError:
            self._region.close()
            raise
        self._fence = new_fence()
        self.asked_at = 0.0
        self._reset_if = bytearray(count)
        self._placed = bytearray(len(seats))  # not 0 if the seat is to write into the batch
        self._has_more, self._step = bool(into or form.length), m.Step([], form.mode == "same_step")
        self._dialects: list[Any] = [None] * count
        for seat in seats:
            self._dialects[seat.rows] = [_dialect(seat)] * seat.size
        self.places = {seat: self._place(seat, [seat], at) for at, seat in enumerate(seats)}
        self.groups = groups_of(seats)
        self.of_groups = [
            self._place(g, g.seats, self.places[g.seats[0]].first) for g in self.groups
        ]
        self.whole = self._place(Span(0, count), seats, 0)
        view = memoryview(self._memory)
        all_answered = partial(view[self.whole.turns].__eq__, self.whole.answered)
        self.watched = Watched(all_answered, view[:1], FOR_THE_LAST)
        # For each step: how long it took, and a float64 for each seat's time in its envs.
        self.times: list[tuple[float, bytes]] = []

    def _lay_out(self, count: int, observations: Layout, actions: Layout) -> int:
        """Give each column its start, beside its bytes for one seat or slot. Returns the size."""
        form, length = self.form, self.form.length or 1
        given = {
            f"action {index}": length * math.prod(leaf.shape) * dtype.itemsize
            for index, (leaf, dtype) in enumerate(zip(actions.leaves, form.dtypes, strict=True))
        }
        seen = {f"seen {index}": leaf.nbytes for index, leaf in enumerate(observations.leaves)}
        self.action_columns, self.observation_columns = list(given), list(seen)
        by_slot = {
            "ops": 1,
            "reset_if": bool(form.length),
            "seeds": 8 * bool(form.length),
            **given,
            **frames.reply_widths(length, _dialect(self.seats[0]).digested),
            "infos": self._info_bytes,
            **seen,
            "successes": (length - 1) * bool(form.success_keys),
            "finals": self._final_bytes,
            "final_infos": self._info_bytes,
        }
        size = _LINE  # for the server's flags

        def starts(widths: Mapping[str, int], rows: int) -> Iterator[tuple[str, tuple[int, int]]]:
            nonlocal size
            for name, width in widths.items():
                yield name, (size, width)
                size += -(-rows * width // _LINE) * _LINE

        by_seat = {"turn": 1, "asleep": 1, "seconds": 8, "shift": 8}
        self.by_seat = dict(starts(by_seat, len(self.seats)))
        self.by_slot = dict(starts(by_slot, count))
        if size > MOST_BYTES:
            raise OSError(f"a table of {size} bytes is too large")
        return size + _LINE  # so that an empty column, too, begins inside it

    def _place(self, span: Span, seats: Sequence[Seat], first: int) -> Place:
        place = Place(self, span, seats, first)
        place.layouts = KnownLayouts(partial(_info_layout, span, seats, self._info_bytes))
        readers = [each and each.read_final for each in self._dialects[span.rows]]
        rooms = (_rooms(place.at[name], span.size) for name in ("finals", "final_infos"))
        place.finals = list(zip(range(span.size), readers, *rooms, strict=True))
        return place

    def invite(self, links: Mapping[Seat, Link], bells: Bells, spin: bool) -> list[Seat]:
        """Send each client the table. Returns those to whom that was not possible."""
        self.whole.wake = partial(os.eventfd_write, bells.clients, 1)
        form, left_out = self.form, []
        of_all = {"server": 0, "first_ready": _FIRST_READY, "turns": self.whole.turns.start}
        with contextlib.closing(self._region):
            for seat, place in self.places.items():
                at = {name: part.start for name, part in place.at.items()}
                message = m.Table(
                    clients=len(self.seats),
                    dtypes=[dtype.str for dtype in form.dtypes],
                    autoreset=form.mode == "same_step",
                    length=form.length,
                    success_keys=form.success_keys,
                    spin=spin,
                    info_bytes=self._info_bytes,
                    final_bytes=self._final_bytes,
                    actions=list(map(at.pop, self.action_columns)),
                    observations=list(map(at.pop, self.observation_columns)),
                    at=at | of_all,
                    into=place.into or None,
                )
                place.wake = partial(links[seat].send, b"")
                files = self._region.fd, *bells
                if not links[seat].send_with_files(m.pack_message(message), files):
                    left_out.append(seat)
        return left_out

    # Requests.

    def ask(self, place: Place, actions: Sequence[Any], request: Any) -> None:
        """`request` is a step or a chunk for the place's span. `actions` are its columns' bytes."""
        memory = self._memory
        any(map(memory.__setitem__, place.actions, actions))
        if self._writes_more or request.ops is not None:
            self._write_more(place, request)
        self.asked_at = _monotonic()
        self._fence()
        memory[place.turns] = place.asked
        self._fence()
        if memory[place.asleep] != place.awake:
            place.wake()

    def _write_more(self, place: Place, request: Any) -> None:
        memory, span = self._memory, place.span
        memory[place.at["ops"]] = place.all_step if request.ops is None else request.ops
        self._writes_more = self._has_more or request.ops is not None or place is not self.whole
        if place is self.whole:
            self.tell_first_ready(False)
        if self.into:
            shift = request.into[0] - place.into[0] if request.into else NOTHING
            memory[place.at["shift"]] = _NUMBER.pack(shift) * len(place.seats)
            self._placed[place.numbers] = place.awake if shift == NOTHING else place.asked
        if self.form.length:
            memory[place.at["reset_if"]] = self._reset_if[span.rows] = request.reset_if
            seeds = [NOTHING if seed is None else seed for seed in request.seeds or ()]
            memory[place.at["seeds"]] = np.array(seeds or [NOTHING] * span.size, "<i8").data

    def tell_first_ready(self, is_so: bool) -> None:
        """A trainer that never waits takes its clients' core at times, and they need not mind."""
        self._memory[_FIRST_READY] = is_so

    def withdraw(self, seat: Seat) -> None:
        """Nothing more is awaited from it, so another client must be the last to answer."""
        self._memory[self.places[seat].turns.start] = NO_TURN

    # Answers.

    def turns(self) -> bytes:
        return self._memory[self.whole.turns]

    def note_times(self) -> None:
        """Of a step that all its seats have just answered."""
        self.times.append((_monotonic() - self.asked_at, self._memory[self.whole.seconds]))

    def seconds_of(self, place: Place) -> float:
        return struct.unpack_from("<d", self._memory, place.seconds.start)[0]  # type: ignore[no-any-return]

    def take(self, place: Place) -> ClientBatch | None:
        """The answer for a place, or None unless all its seats have given one.

        Raises ProtocolError if it is wrong.
        """
        if self._memory[place.turns] != place.answered:
            return None
        self._fence()
        rewards, terminated, truncated, numbers, finals, digests, infos, *observations = (
            place.copy_out(self._memory)
        )
        layout: Any = place.layouts[numbers]
        rows = ClientBatch(
            0,
            rewards,
            terminated,
            truncated,
            observations,
            digests,
            layout and InfoColumns(layout, infos),
        )
        if (terminated, truncated, finals) != place.uneventful:
            self._read_more(place, rows, finals)
        return rows

    def _read_more(self, place: Place, rows: ClientBatch, finals: bytes) -> None:
        if self.into:
            if self._placed[place.first]:
                rows.observations = [None] * len(place.observations)
            else:
                rows.observations = [*map(self._memory.__getitem__, place.observations)]
            if (rows.terminated, rows.truncated, finals) == place.nothing_ends:
                return
        rows.has_ends = True
        m.check_flags(rows.terminated + rows.truncated)
        if any(finals):
            rows.finals = self._read_finals(place, finals)
        request = self._read_chunk(place, rows) if self.form.length else self._step
        self._dialects[place.span.start].check_finals(rows, request)

    def _read_chunk(self, place: Place, rows: ClientBatch) -> m.Chunk:
        """Add what it tells of its sub-steps. Returns the request, as far as its resets go."""
        span, dialect = place.span, self._dialects[place.span.start]
        request = m.Chunk([], self.form.length, bytes(self._reset_if[span.rows]))
        if self.form.success_keys:
            told = m.Earlier(self._memory[place.at["successes"]])
            rows.earlier = sub_steps.read(told, request, span.size, dialect.layout, dialect.codec)
        return request

    def _read_finals(self, place: Place, numbers: bytes) -> list[m.Final]:
        memory, info_numbers = self._memory, self._memory[place.at["final_info_schemas"]]
        return [
            read(env, numbers[env], memory[row], info_numbers[env], memory[info_row])
            for env, read, row, info_row in compress(place.finals, numbers)
        ]


def _info_layout(span: Span, seats: Sequence[Seat], stride: int, numbers: bytes) -> InfoLayout:
    """Each client has its own numbers for schemas, but equal schemas are one object."""
    runs = []
    for seat in seats:
        start = seat.start - span.start
        for number, first, stop in runs_of(numbers[start : start + seat.size]):
            schema = _dialect(seat).schema(number, of_info=True)
            if schema.size > stride:
                raise ProtocolError("an info's row is longer than `info_bytes`", Topic.SHAPES)
            runs.append(Run(schema, start + first, start + stop, (start + first) * stride, stride))
    return InfoLayout(runs, span.size, span.size * stride)
