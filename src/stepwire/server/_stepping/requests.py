"""What the trainer asks of the whole batch, and each client's part of it.

Every request is built before any is sent, so a mistake or a refusal leaves the run as it was.
"""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stepwire._errors import check_number
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.columns import check_actions, pack_actions
from stepwire._wire.layout import Layout
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._state import Seat
from stepwire.server._stepping.arguments import (
    check_call,
    check_mask,
    pack_options,
    pack_seeds,
    pack_value,
)
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.features import require

log = logging.getLogger("stepwire")


@dataclass(slots=True)
class PendingStep:
    """A reset, step or chunk, from when it is sent until it is received."""

    shape: tuple[int, ...]  # of its rewards
    requests: list[m.Advance]
    ops: Array | None = None  # None if every slot does the same
    columns: list[Any] | None = None  # the actions; None for a reset
    autoreset: bool = False
    limit: int | None = None
    ignore_terminations: bool = False
    step: int = 0  # of the run, once it is sent


# Nearly every step is the last one again, with other actions. So its order is used again: here
# are its mode, dtype and shape, the order, and which bytes of the actions each request takes.
_Usual: TypeAlias = tuple[tuple[Any, ...], PendingStep, list[tuple[m.Column, slice]]]


class RequestBuilder:
    def __init__(self, clients: Clients, episodes: Episodes, actions: Layout) -> None:
        self._clients, self._core, self._episodes = clients, clients.core, episodes
        self._layout, self._count = actions, clients.core.num_envs
        self._depth = clients.options.max_depth
        self._warned_of_seeds = False
        self._usual: _Usual | None = None

    def reset(self, seeds: Any, options: Any, mask: Any) -> PendingStep:
        order = PendingStep((self._count,), [])
        if mask is not None:
            order.ops = check_mask("the reset mask", mask, self._count) * np.uint8(m.RESET)
        seeds = pack_seeds(seeds, self._count)
        options = pack_options(options, self._count, self._depth)
        for seat in self._core.seats:
            request = m.Reset(_part(seeds, seat), _part(options, seat))
            request.ops = _ops(order, seat, m.RESET)
            if request.ops:
                require(self._clients, "reset_mask", [seat])
            if "seed" not in seat.client.features:
                self._drop_seeds(seat, request)
            order.requests.append(request)
        return order

    def _drop_seeds(self, seat: Seat[ClientInfo], request: m.Reset) -> None:
        if any(request.options or ()):
            require(self._clients, "seed", [seat], "The reset has options")
        if request.seeds and not self._warned_of_seeds:
            self._warned_of_seeds = True
            log.warning("Client %s seeds its own envs, so the seed is ignored.", seat.client)
        request.seeds = request.options = None

    def check_mode(self, autoreset: str) -> None:
        if autoreset not in ("same_step", "next_step", "disabled"):
            raise ValueError("autoreset must be 'same_step', 'next_step' or 'disabled'")
        if autoreset == "next_step" and self._clients.options.on_client_lost == "truncate":
            require(self._clients, "mask", why="Truncating under NEXT_STEP needs masks")
        require(self._clients, autoreset)

    def step(self, actions: Any, mask: Any, autoreset: str) -> PendingStep:
        plain = type(actions) is np.ndarray and mask is None and not self._episodes.over
        if plain and self._usual:
            form, order, shares = self._usual
            if form == (autoreset, actions.dtype, actions.shape):
                order.columns, data = [actions], actions.tobytes()
                for column, share in shares:
                    column.data = data[share]
                return order
        order = self._new_step(actions, mask, autoreset)
        # Recovery keeps requests, and a replacement may need its actions in another dtype.
        if plain and not self._core.replaceable:
            self._keep(order, actions, autoreset)
        return order

    def _keep(self, order: PendingStep, actions: Array, autoreset: str) -> None:
        leaf = self._layout.plain
        if leaf and actions.dtype == leaf.dtype:
            shares = []
            for seat, request in zip(self._core.seats, order.requests, strict=True):
                assert isinstance(request, m.Step) and isinstance(request.actions[0], m.Column)
                share = slice(seat.start * leaf.nbytes, seat.slots.stop * leaf.nbytes)
                shares.append((request.actions[0], share))
            self._usual = (autoreset, actions.dtype, actions.shape), order, shares

    def _new_step(self, actions: Any, mask: Any, autoreset: str) -> PendingStep:
        if autoreset not in self._clients.required:
            self.check_mode(autoreset)
        shape, same_step, spin = (self._count,), autoreset == "same_step", self._clients.spin
        columns = check_actions(self._layout, actions, shape)
        order = PendingStep(shape, [], None, columns, same_step)
        for seat in self._core.seats:
            order.requests.append(m.Step(self._actions(columns, seat), same_step, spin=spin))
        if mask is not None or self._episodes.over:
            self._choose_ops(order, mask, autoreset)
        return order

    def _choose_ops(self, order: PendingStep, mask: Any, autoreset: str) -> None:
        count = self._count
        chosen = np.ones(count, bool) if mask is None else check_mask("mask", mask, count)
        order.ops = chosen * np.uint8(m.STEP)
        over = [slot for slot in self._episodes.over if chosen[slot]]
        if autoreset == "next_step":
            order.ops[over] = m.RESET
        elif over:
            require(self._clients, "no_autoreset", list(self._places(over)))
        for seat, request in zip(self._core.seats, order.requests, strict=True):
            request.ops = _ops(order, seat, m.STEP)
            if request.ops and m.SKIP in request.ops:
                require(self._clients, "mask", [seat])

    def _actions(self, columns: list[Any], seat: Seat[ClientInfo]) -> list[Any]:
        cast = "any_dtype" not in seat.client.features and seat.client.native
        return pack_actions(self._layout, columns, seat.rows, cast, self._depth)

    def chunk(
        self, actions: Any, autoreset: bool, limit: int | None, endless: bool, seeds: Any
    ) -> PendingStep:
        """With `endless`, terminations are ignored."""
        if autoreset not in (False, True):
            raise ValueError(f"a chunk's autoreset must be True or False, not {autoreset!r}")
        check_number("max_episode_steps", limit, 1, whole=True, optional=True)
        seeds = pack_seeds(seeds, self._count)
        given = np.shape(self._layout.split(actions)[0])
        shape = self._count, max(1, given[1] if len(given) > 1 else 1)
        columns = check_actions(self._layout, actions, shape)
        order = PendingStep(shape, [], None, columns, autoreset, limit, endless)
        rule = m.IF_TRUNCATED | (0 if endless else m.IF_TERMINATED)
        rules = np.full(self._count, rule if autoreset else 0, np.uint8)
        if autoreset and limit is not None:
            rules[self._episodes.elapsed + shape[1] >= limit] = m.ALWAYS
        for seat in self._core.seats:
            packed, reset_if = self._actions(columns, seat), rules[seat.rows].tobytes()
            chunk = m.Chunk(packed, shape[1], reset_if, _part(seeds, seat), spin=self._clients.spin)
            able = "chunk" in seat.client.features
            order.requests.append(chunk if able else self._downgrade_chunk(order, seat, chunk))
        return order

    def _downgrade_chunk(
        self, order: PendingStep, seat: Seat[ClientInfo], chunk: m.Chunk
    ) -> m.Advance:
        """The chunk for a client that resets only at its episodes' own ends."""
        summed = "summed_chunk" in seat.client.features
        special = chunk.seeds or order.ignore_terminations or not order.autoreset
        if special or (chunk.length > 1 and not summed):
            require(self._clients, "chunk", [seat])
        if chunk.length == 1:
            require(self._clients, "same_step", [seat])
            return m.Step(chunk.actions, True)
        if (order.limit or 0) % chunk.length:  # its one summed reward could not be divided
            raise ValueError("for PlugRL clients, max_episode_steps must be whole chunks")
        if chunk.length != self._clients.options.action_horizon:
            raise ValueError(f"for PlugRL clients, set action_horizon to {chunk.length}")
        return chunk

    def calls(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: Sequence[int],
    ) -> dict[Seat[ClientInfo], m.Call]:
        check_call(op, name)
        if op in m.SETS and len(args) != len(slots):
            raise ValueError(f"{len(args)} values cannot be set in {len(slots)} slots")
        packed = [pack_value(f"a value for '{name}'", value, self._depth) for value in args]
        named = {key: pack_value(f"'{key}'", value, self._depth) for key, value in kwargs.items()}
        calls = {}
        for seat, mine in self._places(slots).items():
            given = [packed[at] for at in mine] if op in m.SETS else packed
            calls[seat] = m.Call(op, name, [slots[at] - seat.start for at in mine], given, named)
        require(self._clients, "call", list(calls))
        return calls

    def _places(self, slots: Sequence[int]) -> dict[Seat[ClientInfo], list[int]]:
        """For each client that has any of `slots`, where in that list its own are."""
        seats = self._core.seats
        starts = [seat.start for seat in seats]
        found: dict[Seat[ClientInfo], list[int]] = {}
        for at, slot in enumerate(slots):
            found.setdefault(seats[bisect_right(starts, slot) - 1], []).append(at)
        return found


def _part(items: list[Any] | None, seat: Seat[ClientInfo]) -> list[Any] | None:
    """A client's items, or None if they are all None."""
    mine = items[seat.rows] if items else []
    return mine if any(item is not None for item in mine) else None


def _ops(order: PendingStep, seat: Seat[ClientInfo], usual: int) -> bytes | None:
    if order.ops is None:
        return None
    ops = order.ops[seat.rows].tobytes()
    return None if ops.count(usual) == seat.size else ops
