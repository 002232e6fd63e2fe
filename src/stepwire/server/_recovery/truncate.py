"""on_client_lost="truncate": lost episodes end on their last real observation."""

import copy
from collections import defaultdict
from typing import Any

import msgspec
import numpy as np

from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.layout import Layout
from stepwire._wire.native import length_of
from stepwire.server._batch import Batch, join_observations, outcomes
from stepwire.server._client_info import ClientInfo
from stepwire.server._event_loop import EventLoop
from stepwire.server._recovery.policy import Recovery, SetAttributes
from stepwire.server._state import Seat
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requests import PendingStep


class Truncate(Recovery):
    """A lost slot is cut at its next step, which a mask or a call may put off."""

    def __init__(self, loop: EventLoop, layout: Layout, episodes: Episodes) -> None:
        super().__init__(loop)
        self._layout, self._episodes = layout, episodes
        self._settings: dict[Seat[ClientInfo], SetAttributes] = defaultdict(SetAttributes)
        self._last: dict[
            Seat[ClientInfo], m.Result
        ] = {}  # untouched by the trainer, unlike a batch
        self.held: dict[int, Any] = {}  # lost slots' last real observations, while they are shown
        self._owed: set[int] = set()  # the slots that have yet to be cut
        self._cut: list[int] = []  # those cut by the open order

    def record(self, seat: Seat[ClientInfo], request: m.Request, reply: m.Reply, step: int) -> None:
        if isinstance(reply, m.Result):
            self._last[seat] = reply
        elif isinstance(request, m.Call) and request.op in m.SETS:
            self._settings[seat].add(request)

    def rebuild(self, seat: Seat[ClientInfo], step: int) -> None:
        if seat in self._last:
            self._hold(seat)
        self.insist(seat, [*self._settings[seat].calls(), m.Reset()], step)

    def _hold(self, seat: Seat[ClientInfo]) -> None:
        seen = join_observations(self._layout, [seat], [self._last[seat]], seat.size, None)
        rows = self._layout.rows(self._layout.split(seen), seat.size)
        for slot, row in zip(seat.slots, rows, strict=True):
            self.held.setdefault(slot, row)
        self._owed.update(set(seat.slots) - self._episodes.over)

    def divert(self, seat: Seat[ClientInfo], request: m.Request) -> m.Request:
        """The request to send instead, so that no new env takes a step meant for a lost one."""
        if not isinstance(request, (m.Step, m.Chunk)):
            return request
        ops = bytearray(request.ops or bytes([m.STEP]) * seat.size)
        cut = [
            slot for slot in self._owed if slot in seat.slots and ops[slot - seat.start] == m.STEP
        ]
        if not cut:
            return request
        if "mask" not in seat.client.features:
            self._hold(seat)
            self._cut += seat.slots
            return m.Reset()
        self._cut += cut
        for slot in cut:
            ops[slot - seat.start] = m.SKIP
        return msgspec.structs.replace(request, ops=bytes(ops))

    def redo(self, seat: Seat[ClientInfo], request: m.Request, step: int) -> m.Reply:
        return super().redo(seat, self.divert(seat, request), step)

    def fit(self, seat: Seat[ClientInfo], request: m.Request, reply: m.Result) -> m.Result:
        """Give the answer to a reset that stood in for a step the shape of that step's."""
        stood_in = seat.start in self._cut and "mask" not in seat.client.features
        if not stood_in or isinstance(request, m.Reset):
            return reply
        length = length_of(request)
        records = bytes(seat.size * digests.record_type(length).itemsize)
        return msgspec.structs.replace(reply, digests=records, **m.blank(seat.size * length))

    def patch(self, batch: Batch, order: PendingStep) -> None:
        # Before a reset, any cuts are left over from a step that ended in an env's error.
        cut, self._cut = set(() if order.columns is None else self._cut), []
        ended = self._restore_ends(batch)
        for slot in cut:
            if slot not in ended:
                batch.truncated.reshape(order.shape[0], -1)[slot, -1] = True
                batch.infos[slot] = {"client_lost": True}
                self._episodes.end(slot)
            elif ended[slot] and not order.autoreset:
                batch.infos[slot] = ended[slot]
            if order.autoreset:
                batch.finals[slot] = self.held.pop(slot), ended.get(slot, {"client_lost": True})
        self._owed -= cut
        for slot in self.held.keys() - cut:
            if order.ops is None or order.ops[slot] != m.SKIP:  # it shows its new env from now on
                del self.held[slot]
                self._owed.discard(slot)
        if self.held:
            batch.observations = self._show_held(batch.observations)

    def _restore_ends(self, batch: Batch) -> dict[int, Any]:
        """A PlugRL client may end episodes with its last words. Returns their infos, by slot."""
        infos, salvage = {}, self.loop.clients.salvage
        while salvage:
            seat, result = salvage.popitem()
            real = outcomes([result], (seat.size, *batch.rewards.shape[1:]))
            for final in result.finals or ():
                slot = seat.start + final.env
                self.held[slot], infos[slot] = final.observation, final.info
                shown = batch.rewards, batch.terminated, batch.truncated
                for column, rows in zip(shown, real, strict=True):
                    column[slot] = rows[final.env]
        return infos

    def _show_held(self, observations: Any) -> Any:
        layout = self._layout
        columns = [c if isinstance(c, np.ndarray) else list(c) for c in layout.split(observations)]
        for slot, observation in self.held.items():
            for column, value in zip(columns, layout.split(observation), strict=True):
                column[slot] = copy.deepcopy(value)
        return layout.join([tuple(c) if isinstance(c, list) else c for c in columns])
