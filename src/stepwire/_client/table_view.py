"""A client's view of the table: it takes requests from there, and says when they are answered."""

import contextlib
import os
import struct
from functools import partial
from typing import Any

import numpy as np

from stepwire._client.serving.envs import Envs
from stepwire._client.serving.sheets import TableSheet
from stepwire._errors import BridgeError
from stepwire._links.base import Link
from stepwire._links.fence import new_fence
from stepwire._links.poller import Poller
from stepwire._links.readiness import RUNG
from stepwire._links.region import Region
from stepwire._links.waiting import Watched
from stepwire._wire import messages as m
from stepwire._wire.arrays import parse_dtype
from stepwire._wire.table import ANSWERED, ASKED, FOR_ANY, NOTHING, ON_THE_LINK

_SHIFT = struct.Struct("<q")


class TableView:
    """It owns the mapping and both bells. The table is good for as long as `link` is up."""

    def __init__(self, laid: m.Table, link: Link, poller: Poller, envs: Envs) -> None:
        self.link, self._laid, self._size = link, laid, envs.size
        with contextlib.ExitStack() as undo:
            files = link.take_files()
            for fd in files:
                undo.callback(os.close, fd)
            try:
                table, bell, self._servers_bell = files
                self._memory = memory = Region(table).memory
            except (ValueError, OSError):
                raise BridgeError(
                    "This client cannot open the memory that it shares with the trainer. It has "
                    "run out of file descriptors or of address space."
                ) from None
            self.sheet = TableSheet(memory, laid, envs.observations, envs.size, envs.digested)
            self._find_columns(envs)
            poller.add(bell, bool, RUNG)  # it only ends a wait
            undo.callback(poller.remove, bell)
            self.close = undo.pop_all().close
        self._fence = new_fence()

    def _find_columns(self, envs: Envs) -> None:
        laid, at, size = self._laid, self._laid.at, envs.size
        self._turn, self._server = at["turn"], at["server"]
        self._turns = slice(at["turns"], at["turns"] + laid.clients)
        self._ops, self._all_step = slice(at["ops"], at["ops"] + size), bytes([m.STEP]) * size
        batch = (size, laid.length) if laid.length else (size,)
        actions: Any = tuple(
            np.ndarray(batch + leaf.shape, parse_dtype(dtype), self._memory, start)
            for leaf, dtype, start in zip(
                envs.actions.leaves, laid.dtypes, laid.actions, strict=True
            )
        )
        view = memoryview(self._memory)
        is_asked = partial(view[self._turn : self._turn + 1].__eq__, bytes([ASKED]))
        asleep, first_ready = view[at["asleep"] : at["asleep"] + 1], at["first_ready"]
        self.watched = Watched(is_asked, asleep, may_be_late=partial(view.__getitem__, first_ready))
        self._has_more = bool(laid.into or laid.length)
        # One request is open at a time, so one object will do.
        self._request: Any = m.Step(actions, laid.autoreset, spin=laid.spin)
        if laid.length:
            self._request = m.Chunk(actions, laid.length, b"", None, laid.success_keys)
            self._request.spin = laid.spin

    def take(self, seq: int) -> m.Advance | None:
        """The request, if there is one. Its actions are views, which hold until it is answered."""
        memory = self._memory
        if memory[self._turn] != ASKED:
            return None
        self._fence()
        request, ops = self._request, memory[self._ops]
        request.seq, request.ops = seq, None if ops == self._all_step else ops
        if self._has_more:
            self._read_the_rest(request)
        return request  # type: ignore[no-any-return]

    def _read_the_rest(self, request: Any) -> None:
        memory, laid = self._memory, self._laid
        if laid.into:
            (shift,) = _SHIFT.unpack_from(memory, laid.at["shift"])
            request.into = None if shift == NOTHING else [*map(shift.__add__, laid.into)]
        if laid.length:
            request.reset_if = memory[laid.at["reset_if"] : laid.at["reset_if"] + self._size]
            seeds = struct.unpack_from(f"<{self._size}q", memory, laid.at["seeds"])
            request.seeds = [None if seed == NOTHING else seed for seed in seeds]

    def end_turn(self, is_in_the_table: bool) -> None:
        """If the reply is not, it goes on the link afterwards, which wakes the server by itself."""
        memory = self._memory
        if not is_in_the_table:
            memory[self._turn] = ON_THE_LINK
            return
        self._fence()
        memory[self._turn] = ANSWERED
        self._fence()
        wanted = memory[self._server]
        if wanted and (wanted == FOR_ANY or ASKED not in memory[self._turns]):
            os.eventfd_write(self._servers_bell, 1)
