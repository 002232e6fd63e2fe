"""Decides when a table is laid out, and follows the seats that are asked in it one by one."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces

from stepwire._errors import ProtocolError
from stepwire._links.poller import Poller
from stepwire._links.readiness import RUNG
from stepwire._links.waiting import Watched
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wire.table import ASKED, FOR_ANY, FOR_THE_LAST, ON_THE_LINK
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._seat_connection import SeatConnection
from stepwire.server._state import Core, Group, Presence, Seat
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.table import Bells, Form, Table, row_room

log = logging.getLogger("stepwire")

_NEEDED = {Feature.TABLE, Feature.COLUMNS, Feature.ANY_DTYPE}
_AWAITED = ASKED, ON_THE_LINK


class Seating(msgspec.Struct):
    """How the seats are asked for requests of one form."""

    apart: Sequence[Seat]  # each on its own link
    together: Sequence[Group] = ()  # in the table
    form: Form | None = None
    # The mode, dtype and shape with which one array of actions is known to have that form.
    usual: tuple[str, Any, tuple[int, ...]] | None = None
    ask: Any = None  # `Table.ask`, for all that are together
    take: Callable[[], ClientBatch | None] = type(None)  # `Table.take`, if that is all seats


class Tables:
    """It owns the present table, the bells, and the list of seats that owe it an answer alone.

    Any change of clients outdates a table. It then takes no more requests, and once none is open in
    it another is laid out. So a client that was given up can write only where nobody reads.
    """

    def __init__(self, core: Core, connections: Mapping[Seat, SeatConnection]) -> None:
        self._core, self._connections = core, connections
        self.table: Any = None  # the newest
        self.seating = self.on_links = Seating(())
        self._open: dict[Seat, int] = {}  # each with its number among the table's seats
        self._missed: object = None  # the last form that found no table, and when
        self._bells: Bells | None = None
        self._closing = contextlib.ExitStack()

    def begin(
        self,
        poller: Poller,
        layouts: tuple[Layout, Layout],
        buffers: BatchBuffers | None,
        spin: bool,
    ) -> None:
        """Once the run starts. Until then it does nothing."""
        self._poller, self._layouts, self._spin = poller, layouts, spin
        self._buffers = buffers if buffers and buffers.region else None
        self.seating = self.on_links = Seating(self._core.seats)

    def close(self) -> None:
        self.add_times()
        self._closing.close()
        self._open.clear()
        self.table, self.seating = None, self.on_links

    # Laying a table out.

    def seating_for(self, form: Form) -> Seating:
        """A form gets a table when it comes twice in a row, so one that is rare costs nothing."""
        if form == self.seating.form:
            return self.seating
        missed, self._missed = self._missed, (form, self.table and self.table.asked_at)
        if missed != self._missed or self._open or not all(map(self._is_settled, self._core.seats)):
            return self.on_links
        self.outdate()
        self.add_times()
        self._lay_out(form)
        return self.seating

    def _is_settled(self, seat: Seat) -> bool:
        here = seat.presence is Presence.HERE and seat.recovery is None
        return here and not self._core.policy.diverts(seat)

    def _is_able(self, seat: Seat, form: Form) -> bool:
        link, features = self._connections[seat].link, seat.client.features
        region = link and link.region
        return (
            region is not None
            and (self._buffers is None or region is self._buffers.region)
            and features >= _NEEDED
            and (not form.length or Feature.CHUNK in features)
        )

    def _lay_out(self, form: Form) -> None:
        core, (observations, actions) = self._core, self._layouts
        possible = observations.fixed and actions.fixed and hasattr(os, "eventfd")
        seats = [seat for seat in core.seats if possible and self._is_able(seat, form)]
        self.table = None
        try:
            while seats and (left_out := self._invite(form, seats)):
                self.table, seats = None, [seat for seat in seats if seat not in left_out]
        except OSError as error:
            log.info("There is no table for the clients (%s), so steps take their links.", error)
        at_table = self.table.places if self.table else ()
        for seat, connection in self._connections.items():
            connection.is_at_table = seat in at_table
        apart = [seat for seat in core.seats if seat not in at_table]
        self.seating = Seating(apart, (), form)
        if table := self.table:
            self.seating.together, self.seating.ask = table.groups, partial(table.ask, table.whole)
            if not apart:
                self.seating.take = partial(table.take, table.whole)
        plain = actions.plain
        if plain and (isinstance(plain.space, spaces.Box) or form.dtypes == (plain.dtype,)):
            self.seating.usual = form.mode, form.dtypes[0], (core.num_envs, *plain.shape)

    def _invite(self, form: Form, seats: list[Seat]) -> list[Seat]:
        if self._bells is None:
            self._bells = Bells.make(self._closing)
            self._poller.add(self._bells.server, bool, RUNG)  # it only ends a wait
            self._closing.callback(self._poller.remove, self._bells.server)
        into = self._buffers.first_offsets if self._buffers else None
        table = self.table = Table(form, seats, self._core.num_envs, self._layouts, into)
        links: Any = {seat: self._connections[seat].link for seat in seats}
        return table.invite(links, self._bells, self._spin)

    def outdate(self) -> None:
        """Every seat then stands for itself, and the answers that are in the table are taken."""
        self.seating = self.on_links
        self.divide()

    def take_together(self) -> list[ClientBatch]:
        """Each group's answer, once all are there. If one is wrong, it divides the step."""
        with contextlib.suppress(ProtocolError):
            if all(shared := [*map(self.table.take, self.table.of_groups)]):
                self.table.note_times()
                return shared
        self.divide()
        return []

    # Seats one by one.

    def divide(self) -> None:
        """From now on, each seat of an open step is waited for by itself."""
        for seat in self._core.divide():
            self._open[seat] = self.table.places[seat].first
            self._connections[seat].asked_at = self.table.asked_at
        self.serve()

    def ask(self, seat: Seat) -> bool:
        """Put the seat's request in the table, unless the seat has no place there."""
        table, request = self.table, seat.request
        if table is None or (place := table.places.get(seat)) is None:
            return False
        table.tell_first_ready(bool(self._core.in_flight))
        table.ask(place, [column.data for column in request.actions], request)
        self._open[seat], self._connections[seat].asked_at = place.first, table.asked_at
        return True

    def serve(self) -> bool:
        """Take the answers of those seats. Returns whether there were any."""
        if not self._open:
            return False
        turns = self.table.turns()
        done = [seat for seat, number in self._open.items() if turns[number] not in _AWAITED]
        for seat in done:
            if self._open.pop(seat, None) is not None:  # an earlier one's loss may have taken it
                self._take(seat)
        return bool(done)

    def _take(self, seat: Seat) -> None:
        table, connection = self.table, self._connections[seat]
        place = table.places[seat]
        try:
            if (reply := table.take(place)) is None:
                raise ProtocolError("it has written over its turn in the table")
            reply.seq, reply.seconds = seat.seq, table.seconds_of(place)
            connection.on_reply(reply)
        except ProtocolError as error:
            connection.on_protocol_error(error)

    def release(self, seat: Seat) -> None:
        """Its client has spoken on the link, or is lost, so no answer is to come in the table."""
        self.divide()
        if self._open.pop(seat, None) is not None:
            self.table.withdraw(seat)

    def check_room(self, seat: Seat) -> None:
        """After a reply on the link, which may have had longer rows than any before."""
        if self.seating.together:
            needed, room = row_room([seat], self._layouts[0]), self.table.room
            if needed[0] > room[0] or needed[1] > room[1]:
                self.outdate()

    # Waiting.

    def all_answered(self) -> bool:
        """Whether nothing is awaited any more, in the table or on a link."""
        core = self._core
        if core.unanswered:
            return False
        if core.pending is None or not core.pending.together:
            return True
        return self.table.watched.has_news()  # type: ignore[no-any-return]

    def watched(self) -> Watched | None:
        if self.table is None:
            return None
        asleep = FOR_ANY if self._core.in_flight else FOR_THE_LAST
        return Watched(self._has_news, self.table.watched.flag, asleep)

    def _has_news(self) -> bool:
        if self._open:
            return self.serve()
        pending = self._core.pending
        return pending is not None and bool(pending.together) and self.all_answered()

    # Times.

    def check_timers(self, now: float, patience: float) -> None:
        """Deadlines are each seat's own, so a step that has lasted for `patience` is divided."""
        pending = self._core.pending
        if pending and pending.together:
            if self.all_answered():
                self.table.note_times()
            elif now > self.table.asked_at + patience:
                self.divide()
        self.add_times()

    def add_times(self) -> None:
        """Tell the connections. All that a step took beyond its slowest envs is link time."""
        if not self.table or not self.table.times:
            return
        (waits, rows), self.table.times = zip(*self.table.times, strict=True), []
        with np.errstate(all="ignore"):  # the clients' own word may be anything
            seconds = np.frombuffer(b"".join(rows), "<f8").reshape(len(rows), -1)
            on_the_link = float(np.fmax(waits - seconds.max(axis=1), 0).sum())
            in_envs = seconds.sum(axis=0).tolist()
        for seat, own in zip(self.table.seats, in_envs, strict=True):
            connection = self._connections[seat]
            connection.answers += len(rows)
            connection.env_seconds += own
            connection.total_seconds += own + on_the_link
