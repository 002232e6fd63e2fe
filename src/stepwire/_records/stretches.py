"""A stretch of one seat's history: its requests in columns, and a running digest for each env."""

from array import array
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._records.entries import Entry
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array

_replace = msgspec.structs.replace
_WITHOUT_OPS = (m.Call, m.Rebuild)
_MARKED = ("observation", "reward", "terminated or truncated flag")
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class _Form(msgspec.Struct, array_like=True):
    """What many entries have in common: all but their step, digests, ops and actions' bytes."""

    entry: Entry
    sizes: list[int]  # of the ops, and of each column of actions
    has_results: bool


class _Stored(msgspec.Struct):
    """Version 1. A field may be added with a default, but none may change."""

    forms: list[msgspec.Raw]
    form_numbers: bytes
    steps: bytes  # for each entry, how many more than for the one before
    data: bytes
    sums: bytes  # for each env, the digest of all its results
    marks: bytes  # for each result, a few bits, by which an error finds the step and the field


class Results:
    """The digests of a stretch's resets and steps, as they come."""

    def __init__(self, size: int) -> None:
        self._size, self._everyone = size, bytes([m.STEP]) * size
        # For each run of requests with as many sub-steps: that number, the ops and the digests.
        self._runs: list[tuple[int, bytearray, bytearray]] = []

    def add(self, request: Any, records: bytes) -> None:
        length = m.length_of(request)
        if not self._runs or self._runs[-1][0] != length:
            self._runs.append((length, bytearray(), bytearray()))
        _, ops, joined = self._runs[-1]
        ops += request.ops or self._everyone
        joined += records

    def summary(self) -> tuple[Array, Array]:
        """Each env's running digest, and the marks as [field, result, env]."""
        size = self._size
        sums, marks = [0] * size, [np.zeros((len(_MARKED), 0, size), "<u2")]
        for length, ops, joined in self._runs:
            took_part = np.frombuffer(bytes(ops), np.uint8).reshape(-1, size, 1) != m.SKIP
            as_bytes = np.frombuffer(bytes(joined), np.uint8).reshape(len(took_part), size, -1)
            as_bytes = as_bytes * took_part
            sums = list(map(xxh3_64_intdigest, as_bytes.swapaxes(0, 1).copy(), sums))
            records = as_bytes.view(digests.record_type(length))[..., 0]
            steps = records["steps"]
            rewards = steps["reward"].copy().view("<u8")
            fields = (
                records["observation"] ^ records["final observation"],
                ((rewards ^ rewards >> np.uint64(32)) * _MIXER >> np.uint64(48)).sum(axis=2),
                (steps["terminated"] + 256 * steps["truncated"]).sum(axis=2),
            )
            marks.append(np.array([field.astype("<u2") for field in fields]))
        return np.array(sums, "<u8"), np.concatenate(marks, axis=1)


class OpenStretch:
    """One that is being written. It owns the columns, and keeps no entry."""

    def __init__(self, size: int) -> None:
        self._forms: dict[bytes, int] = {}
        self._numbers: list[int] = []
        self._steps = array("q")
        self._data, self._results = bytearray(), Results(size)
        self._usual: dict[tuple[Any, ...], int] = {}  # the numbers of plain steps' forms
        self.count = self.size = 0

    def add(self, entry: Entry) -> None:
        request: Any = entry.request
        parts = [] if type(request) in _WITHOUT_OPS else [request.ops or b""]
        key: Any = None
        if type(request) is m.Step and entry.digests and not entry.saved_states:
            key = request.autoreset, not request.ops
        for each in getattr(request, "actions", ()):
            if type(each) is m.ActionArray:
                parts.append(each.data)
                key = key and (key, each.dtype)
            else:
                key = None
        number = self._usual.get(key)
        if number is None:
            number = self._number_of_form(entry, parts)
            if key:
                self._usual[key] = number
        self._numbers.append(number)
        self._steps.append(entry.step)
        self._data += (data := b"".join(parts))
        if entry.digests:
            self._results.add(request, entry.digests)
        self.count += 1
        self.size += len(data) + len(entry.digests)

    def _number_of_form(self, entry: Entry, parts: list[bytes]) -> int:
        request: Any = _replace(entry.request, seq=0)
        if hasattr(request, "quiet"):
            request.quiet = False
        if type(request) not in _WITHOUT_OPS:
            request = _replace(request, ops=None, into=None, spin=False)
        if hasattr(request, "actions"):
            request.actions = list(map(_without_data, request.actions))
        bare = _replace(entry, step=0, request=request, digests=b"")
        form = m.to_msgpack(_Form(bare, list(map(len, parts)), bool(entry.digests)))
        if form not in self._forms:
            self._forms[form] = len(self._forms)
            self.size += len(form)
        return self._forms[form]

    def encode(self) -> bytes:
        numbers = np.array(self._numbers, "<u4")
        steps = np.diff(self._steps.tolist(), prepend=0).astype("<i8")
        sums, marks = self._results.summary()
        columns = numbers.tobytes(), steps.tobytes(), bytes(self._data)
        forms = list(map(msgspec.Raw, self._forms))
        return m.to_msgpack(_Stored(forms, *columns, sums.tobytes(), marks.tobytes()))


def _without_data(actions: Any) -> Any:
    return m.ActionArray(actions.dtype, b"") if type(actions) is m.ActionArray else actions


class Stretch:
    """One that has been read back."""

    def __init__(self, data: bytes, size: int) -> None:
        self._stored, self._size = msgspec.msgpack.decode(data, type=_Stored), size
        self._repeated, self._steps = Results(size), list[int]()

    def entries(self) -> Iterator[tuple[Entry, bool]]:
        """Each without its digests, and whether it had any."""
        stored, at = self._stored, 0
        forms = [msgspec.msgpack.decode(each, type=_Form) for each in stored.forms]
        steps = np.frombuffer(stored.steps, "<i8").cumsum().tolist()
        for number, step in zip(np.frombuffer(stored.form_numbers, "<u4"), steps, strict=True):
            form, parts = forms[number], []
            for size in form.sizes:
                parts.append(stored.data[at : at + size])
                at += size
            request = _filled(form.entry.request, iter(parts))
            yield _replace(form.entry, step=step, request=request), form.has_results

    def note_repeated(self, entry: Entry, records: bytes | None) -> None:
        """For each entry that had digests: those that it has given this time, if it was asked."""
        nothing = b"" if records else digests.no_records(self._size, m.length_of(entry.request))
        self._repeated.add(entry.request, records or nothing)
        self._steps.append(entry.step)

    def first_difference(self, envs: list[int]) -> tuple[int, int, str] | None:
        """The step, env and field at which these envs' results have differed, if they have."""
        sums, marks = self._repeated.summary()
        differing = np.array(envs)[(sums != np.frombuffer(self._stored.sums, "<u8"))[envs]]
        if not len(differing):
            return None
        wrong = marks != np.frombuffer(self._stored.marks, "<u2").reshape(marks.shape)
        places = np.argwhere(wrong[:, :, differing].transpose(1, 2, 0)).tolist()
        if not places:
            return self._steps[-1], int(differing[0]), "result of this step or an earlier one"
        entry, env, field = places[0]
        return self._steps[entry], int(differing[env]), _MARKED[field]


def _filled(request: Any, parts: Iterator[bytes]) -> Any:
    if type(request) in _WITHOUT_OPS:
        return _replace(request)
    request = _replace(request, ops=next(parts) or None)
    if type(request) is not m.Reset:
        request.actions = [
            m.ActionArray(each.dtype, next(parts)) if type(each) is m.ActionArray else each
            for each in request.actions
        ]
    return request
