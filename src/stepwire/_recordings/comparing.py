"""Finds where two recordings first differ.

Each slot's history is compared by itself, as a list of moves, so it does not matter how the slots
were shared among clients.
"""

from collections import deque
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stepwire._errors import ProtocolError
from stepwire._recordings.file import RecordingFile
from stepwire._recordings.likeness import are_equal
from stepwire._records.recording_format import Asked, Part, has_pickle, requests_in
from stepwire._wire import messages as m
from stepwire._wire.arrays import parse_dtype
from stepwire._wire.resets import PER_ENV
from stepwire._wire.values import PLAIN
from stepwire._wording import printable

_MOST_WAITING = 100_000  # moves that one recording may be ahead by, before the slots are divided
_BY_THE_TRAINER = ("action", "seed", "options", "call")
_STEP, _IDLE, _RESET, _CALL, _LOSS = "step", "idle", "reset", "call", "loss"
# The order within one step. An env's error keeps its client's later envs from moving at all.
_GIVEN, _ERROR, _OTHER_MOVE, _RESULT = range(4)
_RAISED = "an error"  # in place of an observation's digest


class Difference(NamedTuple):
    step: int
    slot: int
    what: str
    values: tuple[str, str] | None  # in words, if the recordings hold them

    @property
    def is_the_trainers(self) -> bool:
        return self.what in _BY_THE_TRAINER


class _Move(NamedTuple):
    """One thing that happens to one slot. What is not known is None, and is not compared."""

    kind: str
    step: int
    given: dict[str, Any]  # by the trainer, under the names that a difference has
    gave: dict[str, Any] = {}  # noqa: RUF012
    is_automatic: bool = False  # a reset that is a part of its step


class _TooFarApart(Exception):
    pass


def compare(a: RecordingFile, b: RecordingFile) -> tuple[Difference | None, Difference | None]:
    """The first difference, and up to there the first pickles that may or may not differ."""
    doubts: list[Difference] = []
    found = _first_difference(a, b, doubts)
    doubt = min(doubts, default=None)
    return found, None if doubt and found and doubt.step > found.step else doubt


def _first_difference(
    a: RecordingFile, b: RecordingFile, doubts: list[Difference]
) -> Difference | None:
    counts = a.header.num_envs, b.header.num_envs
    found = _in_slots(a, b, range(min(counts)), doubts)
    if found is None and counts[0] != counts[1]:
        return Difference(0, min(counts), "length", (f"{counts[0]} slots", f"{counts[1]} slots"))
    if found is None and a.begins != b.begins:
        at = min(min(a.begins or [0]), min(b.begins or [0]))
        return Difference(at, 0, "length", (_beginning(a), _beginning(b)))
    return found and found[1]


def _beginning(file: RecordingFile) -> str:
    return f"begins at a checkpoint of step {min(file.begins)}" if file.begins else "is whole"


# The least of these is the first difference.
_Ranked = tuple[tuple[Any, ...], Difference]


def _in_slots(
    a: RecordingFile, b: RecordingFile, slots: range, doubts: list[Difference]
) -> _Ranked | None:
    try:
        return _Comparison(a, b, slots, doubts).run()
    except _TooFarApart:
        halves = slots[: len(slots) // 2], slots[len(slots) // 2 :]
    return min(filter(None, (_in_slots(a, b, half, doubts) for half in halves)), default=None)


class _Comparison:
    """It goes through `a` in its order, which is that of cause and effect.

    It owns the moves that it has read from `b` and has yet to meet in `a`.
    """

    def __init__(
        self, a: RecordingFile, b: RecordingFile, slots: range, doubts: list[Difference]
    ) -> None:
        self._doubts = doubts  # which keeps only the first
        self._a, self._b, self._slots = _frames(a), _frames(b), slots
        self._parts = a.header.actions, b.header.actions
        self._waiting: dict[int, deque[_Move]] = {slot: deque() for slot in slots}
        self._count = 0
        self._has_ended = False  # whether `b` has
        # By slot, the last step that one of them lacks, since it begins at a checkpoint.
        both = zip_longest(a.begins, b.begins, fillvalue=-1) if a.begins != b.begins else ()
        self._lacking = dict(enumerate(map(max, both)))

    def _moves(self, events: list[Asked]) -> Iterator[tuple[int, _Move]]:
        """Values are kept as their bytes, so that a nan equals itself."""
        for event in filter(None, (whole.narrowed(self._slots) for whole in events)):
            for env, move in (_advances if isinstance(event.request, m.Advance) else _calls)(event):
                if move.step > self._lacking.get(slot := event.first + env, -1):
                    yield slot, move

    def run(self) -> _Ranked | None:
        extra: list[_Ranked] = []
        for number, ours in enumerate(self._a):
            if not self._count and (theirs := next(self._b, None)):
                if _essence(ours) == _essence(theirs):
                    continue
                self._put_by(theirs)
            found: dict[int, _Ranked] = {}
            for slot, move in self._moves(ours):
                if slot in found:  # its later moves are out of step
                    continue
                if not (other := self._next(slot)):
                    extra = [min([*extra, _length(slot, move, ("goes on", "has ended"))])]
                elif ranked := self._compare(slot, move, other):
                    found[slot] = (0, number, *ranked[0]), ranked[1]
            if found:
                return min(found.values())
            if self._has_ended and not self._count:
                break
        while not self._count and self._read():
            pass
        for slot, moves in self._waiting.items():
            extra += [_length(slot, moves[0], ("has ended", "goes on"))] if moves else []
        return min(extra, default=None)

    def _put_by(self, events: list[Asked]) -> None:
        for slot, move in self._moves(events):
            self._waiting[slot].append(move)
            self._count += 1

    def _read(self) -> bool:
        if self._count > _MOST_WAITING and len(self._slots) > 1:
            raise _TooFarApart
        events = next(self._b, None)
        self._has_ended = events is None
        self._put_by(events or [])
        return not self._has_ended

    def _next(self, slot: int) -> _Move | None:
        moves = self._waiting[slot]
        while not moves:
            if not self._read():
                return None
        self._count -= 1
        return moves.popleft()

    def _compare(self, slot: int, a: _Move, b: _Move) -> _Ranked | None:
        if a[:4] == b[:4]:
            return None
        first = min(a, b, key=lambda move: (_when(move), move.kind != _LOSS))
        values: Any = None
        if (a.kind, a.step) != (b.kind, b.step):
            whats = {_STEP: "action", _IDLE: "action", _LOSS: "truncated"}
            what, rank = whats.get(first.kind, "call"), _OTHER_MOVE
            values = tuple(
                _in_words(move, parts) if _when(move) == _when(first) else "none"
                for move, parts in zip((a, b), self._parts, strict=True)
            )
        else:
            ours, theirs = a.given | a.gave, b.given | b.gave
            for what in (key for key in ours if None not in (ours[key], theirs.get(key))):
                if (is_same := _are_equal(what, ours[what], theirs[what])) is False:
                    break
                if is_same is None:
                    self._doubts[:] = [min([*self._doubts, Difference(a.step, slot, what, None)])]
            else:
                return None
            has_raised = _RAISED in (ours[what], theirs[what])
            rank = _GIVEN if what in a.given else _ERROR if has_raised else _RESULT
            if what != "observation" or has_raised:
                values = (
                    _show(what, ours[what], self._parts[0]),
                    _show(what, theirs[what], self._parts[1]),
                )
        return (*_when(first), rank, slot), Difference(first.step, slot, what, values)


def _are_equal(what: str, ours: Any, theirs: Any) -> bool | None:
    if ours == theirs or what not in _BY_THE_TRAINER:
        return bool(ours == theirs)
    if what == "action":  # each leaf is an array's bytes, or a packed value
        ours, theirs = (
            m.to_msgpack([leaf if leaf[0] else m.ANYTHING.decode(leaf[1]) for leaf in action])
            for action in (ours, theirs)
        )
    return are_equal(ours, theirs)


def _when(move: _Move) -> tuple[int, bool]:
    """Calls and resets come between the step that they are counted with and the next."""
    return move.step, move.kind in (_CALL, _RESET) and not move.is_automatic


def _length(slot: int, move: _Move, values: tuple[str, str]) -> _Ranked:
    return (1, move.step, slot), Difference(move.step, slot, "length", values)


def _frames(file: RecordingFile) -> Iterator[list[Asked]]:
    """A look at an attribute is no difference, since each adapter takes its own."""
    for events in file.frames():
        if asked := [event for event in requests_in(events) if not event.read]:
            yield asked


def _essence(events: list[Asked]) -> bytes:
    """Saved states hold such things as times, so they differ between equal runs."""
    return m.to_msgpack([msgspec.structs.replace(event, states=[]) for event in events])


# From events to the moves of their envs.


def _calls(event: Asked) -> Iterator[tuple[int, _Move]]:
    request: Any = event.request
    for at, env in enumerate(request.envs):
        if event.lost:
            yield env, _Move(_LOSS, event.after_of(env) + 1, {})
            continue
        call: Any = None
        if type(request) is m.Call:
            is_set = request.op in m.SETS
            args = request.args[at : at + 1] if is_set else request.args
            call = [is_set, request.name, args, request.kwargs, event.fails]
        yield env, _Move(_CALL, event.after_of(env), {"call": m.to_msgpack(call)})


def _reset(step: int, request: Any, env: int, seen: Any, is_automatic: bool) -> _Move:
    seed, options = (
        column[env] if (column := getattr(request, name, None)) else None
        for name in ("seeds", "options")
    )
    keywords = getattr(request, "keywords", None) or {}
    if more := {key: keywords[key] for key in keywords if key not in PER_ENV}:
        options = {"options": options, **more}
    given = {"seed": m.to_msgpack(seed), "options": m.to_msgpack(options)}
    return _Move(_RESET, step, given, {"observation": seen}, is_automatic)


def _advances(event: Asked) -> Iterator[tuple[int, _Move]]:
    request: Any = event.request
    length, begun = event.steps(), set(event.begun())
    seen: list[Any] = [_RAISED if event.fails else None] * event.count
    finals, outcomes = seen, [[(None, None, None)] * length] * event.count
    if event.digests:
        records = event.records()
        seen, finals = records["observation"].tolist(), records["final observation"].tolist()
        bits = [("reward", "<u8"), ("terminated", "?"), ("truncated", "?")]
        outcomes = records["steps"].view(bits).tolist()
    for env, op in enumerate(m.ops_of(request, event.count)):
        after = event.after_of(env)
        if op == m.SKIP:
            if event.lockstep:
                yield env, _Move(_IDLE, after + 1, {})
            continue
        if op == m.STEP:
            last = finals[env] if env in begun else seen[env]
            for at, (reward, terminated, truncated) in enumerate(outcomes[env]):
                action = [
                    _row(each, env * length + at, event.count * length) for each in request.actions
                ]
                gave = {
                    "observation": last if at + 1 == length else None,
                    "reward": reward,
                    "terminated": terminated,
                    "truncated": truncated,
                }
                yield env, _Move(_STEP, after + at + 1, {"action": action}, gave)
        if op == m.RESET or env in begun:
            yield env, _reset(after + length, request, env, seen[env], length > 0)


def _row(column: Any, row: int, rows: int) -> tuple[str, bytes]:
    """Its dtype, or "" if it is a packed value, and its bytes."""
    if type(column) is list:
        return "", m.to_msgpack(column[row])
    size = len(column.data) // rows
    return column.dtype, column.data[row * size : (row + 1) * size]


# Words for values.


def _in_words(move: _Move, parts: list[Part]) -> str:
    if move.kind in (_STEP, _CALL):
        ((what, value),) = move.given.items()
        return _show(what, value, parts)
    return {_IDLE: "none", _RESET: "a reset", _LOSS: "a new env, as after a lost client"}[move.kind]


def _show(what: str, value: Any, parts: list[Part]) -> str:
    if what == "action":
        shown = [_show_leaf(leaf, part) for leaf, part in zip(value, parts, strict=False)]
        named = (f"{part.name} = {each}" for part, each in zip(parts, shown, strict=False))
        text = shown[0] if len(shown) == 1 else ", ".join(named)
    elif what == "reward":
        text = repr(np.uint64(value).view(np.float64).item())
    elif what == "call":
        text = _show_call(m.ANYTHING.decode(value))
    elif what == "observation":
        text = value if value == _RAISED else "an observation"
    else:
        text = _unpacked(m.ANYTHING.decode(value)) if type(value) is bytes else repr(value)
    return printable(text, 1000)


def _show_leaf(leaf: tuple[str, bytes], part: Part) -> str:
    dtype, data = leaf
    if not dtype:
        return _unpacked(m.ANYTHING.decode(data))
    array = np.frombuffer(data, parse_dtype(dtype)).reshape(part.shape)
    text = np.array2string(array, floatmode="unique", separator=", ")
    return f"{' '.join(text.split())} ({array.dtype})"


def _show_call(call: Any) -> str:
    if call is None:
        return "the env is made again"
    is_set, name, args, kwargs, fails = call
    words = ", ".join([*map(_unpacked, args), *(f"{k}={_unpacked(kwargs[k])}" for k in kwargs)])
    text = f"{name} = {words}" if is_set else f"{name}({words})"
    return f"{text}, which raised" if fails else text


def _unpacked(packed: Any) -> str:
    try:
        with np.printoptions(floatmode="unique"):
            return repr(PLAIN.unpack(packed))
    except ProtocolError:
        return "a pickled value" if has_pickle(packed) else "a value that cannot be read"
