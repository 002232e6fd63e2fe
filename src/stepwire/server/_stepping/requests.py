"""What the trainer asks of the whole batch, and each client's part of it.

Every request is built before any is sent, so a mistake or a refusal leaves the run as it was.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from stepwire._numbers import check_number
from stepwire._options import Options
from stepwire._slot_arguments import check_mask, check_slots, pack_seeds
from stepwire._wire import messages as m
from stepwire._wire.actions import check_actions, pack_actions
from stepwire._wire.arrays import Array
from stepwire._wire.features import MODES, Feature
from stepwire._wire.layout import Layout
from stepwire._wire.resets import PER_ENV, ResetCall
from stepwire._wire.values import Codec
from stepwire._wording import name_slots
from stepwire.server._state import Core, PendingStep, Seat
from stepwire.server._stepping.copies import check_no_copies
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requirements import require, require_of
from stepwire.server._stepping.sent_values import (
    check_call,
    check_options,
    check_reachable,
    pack_value,
)

log = logging.getLogger("stepwire")

_START, _STEP = attrgetter("start"), bytes([m.STEP])


class RequestBuilder:
    """Checks the trainer's arguments against the clients' features, and makes their requests."""

    def __init__(self, options: Options, core: Core, episodes: Episodes, actions: Layout) -> None:
        self._options, self._core, self._episodes = options, core, episodes
        self._layout, self._count = actions, core.num_envs
        self._checked_modes: set[str] = set()
        self._warned_of_seeds = False
        self.spin = False  # whether clients may stay awake for a moment after a step

    def reset(self, seeds: Any, options: Any, mask: Any, rebuild: bool) -> PendingStep:
        if rebuild:
            require(self._core, self._options, Feature.REBUILD)
        pending = PendingStep((self._count,), {}, step=self._episodes.step)
        if mask is not None:
            pending.ops = check_mask("the reset mask", mask, self._count) * np.uint8(m.RESET)
        seeds = pack_seeds(seeds, self._count)
        check_no_copies(self._core.seats, seeds)
        call = options if isinstance(options, ResetCall) else None
        options, pack = check_options(call.options if call else options, self._count), _packer()
        for seat in self._core.seats:
            own = [pack("options", each, seat) for each in _part(options, seat) or ()]
            request = pending.requests[seat] = m.Reset(_part(seeds, seat), own or None)
            if call:
                request.keywords = _keywords(call, seat, pack)
            if Feature.SEED not in seat.client.features:
                self._drop_seeds(seat, request)
        if self._core.in_flight:  # then it is only for the clients whose slots it resets
            ops = pending.ops
            seats = [seat for seat in pending.requests if ops is None or ops[seat.rows].any()]
            self._core.check_not_in_flight(seats)
            pending.requests = {seat: pending.requests[seat] for seat in seats}
            pending.slots = [slot for seat in seats for slot in seat.slots]
            pending.shape = (len(pending.slots),)
        self._core.divide()  # so that each seat knows its last observations
        _share_ops(pending, m.RESET, Feature.RESET_MASK)
        for seat, reset in pending.requests.items() if rebuild else ():
            if isinstance(reset, m.Reset) and any(m.ops_of(reset, seat.size)):
                self._core.rebuild_before(seat, reset)
        return pending

    def _drop_seeds(self, seat: Seat, request: m.Reset) -> None:
        if any(request.options or ()):
            require_of([seat], Feature.SEED, "The reset has options")
        if request.seeds and not self._warned_of_seeds:
            self._warned_of_seeds = True
            log.warning("Client %s seeds its own envs, so the seed is ignored.", seat)
        request.seeds = request.options = request.keywords = None

    def _check_mode(self, autoreset: str) -> None:
        if autoreset not in MODES:
            raise ValueError("autoreset must be 'same_step', 'next_step' or 'disabled'")
        require(self._core, self._options, autoreset)
        self._checked_modes.add(autoreset)

    def check_step(self, actions: Any, count: int, autoreset: str) -> list[Any]:
        """The actions' columns, which later changes to the trainer's arrays do not reach."""
        columns = self._own_columns(actions, (count,))
        if autoreset not in self._checked_modes:
            self._check_mode(autoreset)
        return columns

    def _own_columns(self, actions: Any, shape: tuple[int, ...]) -> list[Any]:
        columns = check_actions(self._layout, actions, shape)
        return [each.copy() if type(each) is np.ndarray else each for each in columns]

    def share(self, pending: PendingStep, seats: Iterable[Seat]) -> None:
        """Give those of the seats that need to be asked their requests for a step or a chunk."""
        for seat in seats:
            pending.requests[seat] = self.request_for(pending, seat)
        if pending.ops is not None:
            _share_ops(pending, m.STEP, Feature.MASK)

    def request_for(self, pending: PendingStep, seat: Seat, rows: Any = None) -> m.Advance:
        """`rows` is where the seat's actions are, if not at its slots."""
        client, columns = seat.client, pending.actions or ()
        cast = client.dialect.casts_actions
        packed = pack_actions(self._layout, columns, rows or seat.rows, cast, client.codec)
        request: m.Advance
        if pending.reset_if:
            request = self._chunk_for(pending, seat, packed)
        else:
            request = m.Step(packed, pending.autoreset, spin=self.spin)
        if pending.ops is not None and (ops := pending.ops[seat.rows].tobytes()).strip(_STEP):
            request.ops = ops
        if pending.into:
            pairs = zip(pending.into, client.dialect.layout.leaves, strict=True)
            request.into = [offset + seat.start * leaf.nbytes for offset, leaf in pairs]
        return request

    def step_some(self, actions: Any, slots: Any, mask: Any, autoreset: str) -> PendingStep:
        """The actions and the mask have a row for each of `slots`, in any order."""
        given = check_slots(slots, self._count)
        columns = self.check_step(actions, len(given), autoreset)
        places = self._places(given)
        self._core.check_not_in_flight(places)
        rows: dict[Seat, Any] = {}
        for seat, at in places.items():
            if len(at) < seat.size:
                raise ValueError(
                    f"The slots of client {seat} travel together, so `slots` must name all of them "
                    "or none. For smaller groups, use more clients."
                )
            in_order = seat.size == 1 or given[at[0] : at[0] + seat.size] == list(seat.slots)
            rows[seat] = (
                slice(at[0], at[0] + seat.size) if in_order else sorted(at, key=given.__getitem__)
            )
        pending = PendingStep((len(given),), {}, columns, autoreset == "same_step", slots=given)
        for seat, own in rows.items():
            pending.requests[seat] = self.request_for(pending, seat, own)
        if mask is not None or not self._episodes.over.keys().isdisjoint(given):
            chosen = np.zeros(self._count, bool)
            chosen[given] = True if mask is None else check_mask("mask", mask, len(given))
            self.choose_ops(pending, chosen, autoreset)
            _share_ops(pending, m.STEP, Feature.MASK)
        return pending

    def choose_ops(self, pending: PendingStep, mask: Any, autoreset: str) -> None:
        pending.is_plain = False
        if mask is None:
            ops = pending.ops = np.full(self._count, m.STEP, np.uint8)
            over = list(self._episodes.over)
        else:
            ops = pending.ops = check_mask("mask", mask, self._count) * np.uint8(m.STEP)
            over = [slot for slot in self._episodes.over if ops[slot]]
        if autoreset == "next_step":
            ops[over] = m.RESET
        elif over:
            require_of(self._places(over), Feature.NO_AUTORESET)

    def chunk(
        self, actions: Any, autoreset: bool, limit: int | None, endless: bool, seeds: Any
    ) -> PendingStep:
        """With `endless`, terminations are ignored. It has no requests yet."""
        if autoreset not in (False, True):
            raise ValueError(f"a chunk's autoreset must be True or False, not {autoreset!r}")
        check_number("max_episode_steps", limit, 1, whole=True, optional=True)
        seeds = pack_seeds(seeds, self._count)
        given = np.shape(self._layout.split(actions)[0])
        shape = self._count, max(1, given[1] if len(given) > 1 else 1)
        columns, step = self._own_columns(actions, shape), self._episodes.step + 1
        pending = PendingStep(shape, {}, columns, autoreset, step, limit=limit, seeds=seeds)
        rule = m.IF_TRUNCATED | (0 if endless else m.IF_TERMINATED)
        rules = np.full(self._count, rule if autoreset else 0, np.uint8)
        if autoreset and limit is not None:
            rules[self._episodes.elapsed + shape[1] >= limit] = m.ALWAYS
        pending.reset_if, pending.ignore_terminations = rules.tobytes(), endless
        return pending

    def _chunk_for(self, pending: PendingStep, seat: Seat, actions: list[Any]) -> m.Advance:
        length, seeds = pending.shape[1], _part(pending.seeds, seat)
        chunk = m.Chunk(actions, length, pending.reset_if[seat.rows], seeds, spin=self.spin)
        if Feature.CHUNK not in seat.client.features:
            return self._downgrade_chunk(pending, seat, chunk)
        if length > 1:
            chunk.success_keys, chunk.every_step = pending.success_keys, pending.every_step
        return chunk

    def ask_for_sub_steps(self, pending: PendingStep, success_keys: Any, every_step: bool) -> bool:
        """Returns False if the chunk must be run in parts instead, which tells the same."""
        keys = (success_keys,) if isinstance(success_keys, str) else tuple(success_keys)
        if not all(isinstance(key, str) and m.is_unicode(key) for key in keys):
            raise TypeError(f"success_keys must be a list of str, not {success_keys!r}")
        pending.success_keys, pending.every_step = tuple(map(str, keys)), bool(every_step)
        if pending.shape[1] == 1:
            return True
        seats = self._core.seats
        able = [seat for seat in seats if Feature.CHUNK in seat.client.features]
        if len(able) < len(seats):  # the others stop where their episodes end, so parts will not do
            require_of(seats if every_step else able, Feature.SUB_STEPS)
        elif all(self._can_tell(seat, pending) for seat in seats):
            self._core.require(Feature.SUB_STEPS)
        else:
            return False
        return True

    def _can_tell(self, seat: Seat, pending: PendingStep) -> bool:
        """Half of a message is left for the infos, and for observations that are no arrays."""
        observations = seat.size * (pending.shape[1] + 1) * seat.client.dialect.layout.nbytes
        fits = not pending.every_step or 2 * observations <= self._options["max_message_bytes"]
        return fits and Feature.SUB_STEPS in seat.client.features

    def part(self, whole: PendingStep, at: int, ended: Array) -> PendingStep:
        """One sub-step as a chunk of its own. The last also resets the `ended` slots, if any do."""
        pending = msgspec.structs.replace(
            whole,
            shape=(self._count, 1),
            requests={},
            actions=[column[:, at : at + 1].copy() for column in whole.actions or ()],
            autoreset=whole.autoreset and at + 1 == whole.shape[1],
            step=self._episodes.step + 1,
        )
        if pending.autoreset:
            rules = zip(whole.reset_if, ended, strict=True)
            pending.reset_if = bytes(m.ALWAYS if over else rule for rule, over in rules)
        else:
            pending.reset_if, pending.seeds = bytes(self._count), None
        return pending

    def _downgrade_chunk(self, pending: PendingStep, seat: Seat, chunk: m.Chunk) -> m.Advance:
        """The chunk for a client that resets only at its episodes' own ends."""
        summed = Feature.SUMMED_CHUNK in seat.client.features
        special = chunk.seeds or pending.ignore_terminations or not pending.autoreset
        if special or (chunk.length > 1 and not summed):
            require_of([seat], Feature.CHUNK)
        if chunk.length == 1:
            require_of([seat], Feature.SAME_STEP)
            return m.Step(chunk.actions, True)
        clients = f"for {seat.client.dialect.name} clients"
        if (pending.limit or 0) % chunk.length:  # its one summed reward could not be divided
            raise ValueError(f"{clients}, max_episode_steps must be whole chunks")
        if chunk.length != self._options["action_horizon"]:
            raise ValueError(f"{clients}, set action_horizon to {chunk.length}")
        return chunk

    def calls(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: Sequence[int],
        layer: m.Layer | None = None,
    ) -> dict[Seat, m.Call]:
        check_call(op, name, kwargs, layer)
        if op in m.SETS and len(args) != len(slots):
            raise ValueError(f"{len(args)} values cannot be set in {len(slots)} slots")
        calls, pack, args = {}, _packer(), list(args)
        for seat, mine in self._places(slots).items():
            if not seat.client.codec.trusted:
                check_reachable(op, name, args, kwargs)
            given = [args[at] for at in mine] if op in m.SETS else args
            calls[seat] = m.Call(
                op,
                str(name),
                [slots[at] - seat.start for at in mine],
                [pack(f"a value for '{name}'", value, seat) for value in given],
                {str(key): pack(f"'{key}'", value, seat) for key, value in kwargs.items()},
                layer=layer if Feature.LAYERS in seat.client.features else None,
            )
            calls[seat].watched = self._core.policy.watches(seat, calls[seat])
        require_of(calls, Feature.CALL)
        self._core.check_not_in_flight(calls)
        return calls

    def _places(self, slots: Sequence[int]) -> dict[Seat, list[int]]:
        """For each client that has any of `slots`, where in that list its own are."""
        seats = self._core.seats
        found: dict[Seat, list[int]] = {}
        for at, slot in enumerate(slots):
            found.setdefault(seats[bisect_right(seats, slot, key=_START) - 1], []).append(at)
        return found


def _packer() -> Callable[[str, Any, Seat], Any]:
    """Packs values for seats, and only once one that many of them get."""
    packed: dict[tuple[int, Codec], tuple[Any, Any]] = {}  # the value is kept so that its id lasts

    def pack(name: str, value: Any, seat: Seat) -> Any:
        key = id(value), seat.client.codec
        if key not in packed:
            packed[key] = value, pack_value(name, value, seat.client.codec)
        return packed[key][1]

    return pack


def _keywords(call: ResetCall, seat: Seat, pack: Callable[[str, Any, Seat], Any]) -> dict[str, Any]:
    keywords = call.keywords
    if seat.client.dialect.serves_a_vector_env and call.vector_keywords is not None:
        keywords = call.vector_keywords
    for key in sorted(keywords.keys() - PER_ENV):
        require_of([seat], Feature.KEYWORDS, f"The reset has the keyword {key!a}")
    return {key: pack(f"'{key}'", value, seat) for key, value in keywords.items()}


def _part(items: Sequence[Any] | None, seat: Seat) -> list[Any] | None:
    """A client's items, or None if they are all None."""
    mine = list(items[seat.rows]) if items else []
    return mine if any(item is not None for item in mine) else None


def _share_ops(pending: PendingStep, usual: int, for_masks: Feature) -> None:
    """Give each request its ops, and leave out the seats that need not be asked."""
    if pending.ops is None:
        return
    everyone = pending.ops.tobytes()
    for seat, request in list(pending.requests.items()):
        ops = everyone[seat.rows]
        if m.SKIP in ops:
            require_of([seat], for_masks)
            _check_whole_envs(seat, ops)
        if not any(ops) and pending.slots is None and _can_repeat(seat):
            del pending.requests[seat]
        elif ops.count(usual) != seat.size:
            request.ops = ops


def _check_whole_envs(seat: Seat, ops: bytes) -> None:
    count = len(seat.client.agents or ())
    for first in range(0, seat.size, count) if count else ():
        if len(set(ops[first : first + count])) > 1:
            slots = name_slots(seat.slots[first : first + count])
            raise ValueError(
                f"The mask splits an env: {slots} are its agents, which step and are reset "
                "together. Give all of them the same value in the mask."
            )


def _can_repeat(seat: Seat) -> bool:
    """Whether the server still has what the seat's envs would show again."""
    return seat.last is not None and not seat.called and None not in seat.last.observations
