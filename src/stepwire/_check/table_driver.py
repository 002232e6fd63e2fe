"""Puts one client's steps and chunks to it through a table, with the server's own code."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from stepwire._check.verdicts import Fault
from stepwire._links.readiness import RUNG
from stepwire._wire import messages as m
from stepwire._wire.arrays import parse_dtype
from stepwire._wire.layout import Layout
from stepwire._wire.table import ASKED, FOR_ANY, FOR_THE_LAST, ON_THE_LINK
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._state import Seat
from stepwire.server._stepping.table import Bells, Form, Table, row_room

# For its first requests, the client gets so long to fall asleep, which tries both ways to wake it.
_SLEEPY_REQUESTS, _TIME_TO_FALL_ASLEEP = 6, 0.05

Wait = Callable[[Callable[[], object], str], None]


class TableDriver:
    """It owns the client's present table and the bells, and counts the answers that came there."""

    def __init__(self, seat: Seat, link: Any, layouts: tuple[Layout, Layout], wait: Wait) -> None:
        """`link` is on shm://."""
        self._seat, self._link, self._layouts, self._wait = seat, link, layouts, wait
        self._closing = contextlib.ExitStack()
        self._bells = Bells.make(self._closing)
        link.poller.add(self._bells.server, bool, RUNG)  # it only ends a wait
        self._closing.callback(link.poller.remove, self._bells.server)
        self._table: Table | None = None
        self._asked = self.answered = 0

    def close(self) -> None:
        self._closing.close()

    def _table_for(self, request: m.Step | m.Chunk) -> Table:
        columns: Any = request.actions
        form = Form(tuple(parse_dtype(column.dtype) for column in columns))
        if isinstance(request, m.Chunk):
            form = form._replace(length=request.length, success_keys=request.success_keys)
        else:
            form = form._replace(mode="same_step" if request.autoreset else "disabled")
        seat, table = self._seat, self._table
        if not table or (table.form, table.room) != (form, row_room([seat], self._layouts[0])):
            table = self._table = Table(form, [seat], seat.size, self._layouts)
            if table.invite({seat: self._link}, self._bells, spin=False):
                raise Fault("it does not read its socket")
        return table

    def ask(
        self, request: m.Step | m.Chunk, has_spoken: Callable[[], object]
    ) -> ClientBatch | None:
        """The answer, or None if that is on the link."""
        table = self._table_for(request)
        self._asked += 1
        if self._asked <= _SLEEPY_REQUESTS:
            time.sleep(_TIME_TO_FALL_ASLEEP)
        place = table.whole if self._asked % 2 else table.places[self._seat]
        table.watched.flag[0] = FOR_THE_LAST if self._asked % 2 else FOR_ANY
        columns: Any = request.actions
        table.ask(place, [column.data for column in columns], request)
        self._wait(lambda: table.turns()[0] != ASKED or has_spoken(), "the end of its turn")
        if table.turns()[0] == ON_THE_LINK:
            return None
        if (reply := table.take(place)) is None:
            raise Fault("it must write 2 or 3 as its turn, before anything goes on its link")
        self._wait(self._has_rung, "a write to the bell of the server, which sleeps,")
        reply.seq, self.answered = request.seq, self.answered + 1
        return reply

    def _has_rung(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            return bool(os.eventfd_read(self._bells.server))
        return False
