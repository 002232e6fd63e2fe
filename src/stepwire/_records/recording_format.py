"""What a recording's frames hold.

The file begins with the line `stepwire recording 1`, which ends with the format's version. Each
frame has a little-endian head and then its data, as msgpack. The head is one byte for the kind, the
data's size twice as uint32, and the data's XXH3-64, whose seed is the previous frame's checksum, or
0, XOR the kind. The kinds are:

1. The header: the clients' sizes and versions, and the shapes of the spaces.
2. A list of events. An `asked` has a request of the protocol for `count` slots from `first`, with
   the digests and saved states of its reply. A `finished` is a row of the episode log.
3. A checkpoint was loaded. The run goes on from where it stood when the file had the size `to`.

Files hold these structs, so a field may be added with a default, but none may change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout

_replace = msgspec.structs.replace
_PICKLE = m.to_msgpack({"$": "pickle"})[1:]


class Part(NamedTuple):
    """One leaf of a space."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.shape}"


def parts_of(layout: Layout) -> list[Part]:
    return [Part(leaf.name, leaf.dtype.name, leaf.shape) for leaf in layout.leaves]


class Client(msgspec.Struct):
    num_envs: int
    runs_on: dict[str, str]


class Header(msgspec.Struct):
    """The first frame."""

    stepwire: str  # the version that wrote it
    clients: list[Client]  # in slot order
    observations: list[Part]
    actions: list[Part]
    slots_per_env: int  # more than 1 if an env has several agents
    contains_errors: bool  # on_env_error="truncate"

    @property
    def num_envs(self) -> int:
        return sum(client.num_envs for client in self.clients)


class Jump(msgspec.Struct):
    """A checkpoint was loaded: the run goes on from where it stood when the file had that size."""

    to: int
    checkpoint: str  # its digest
    steps: list[int]  # that each slot had taken


class Event(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Asked(Event):
    """One request to the envs of adjacent slots, and what came of it. Envs count from `first`."""

    first: int
    count: int
    after: int | list[int]  # the steps before it, of all those slots or of each
    request: m.Reset | m.Step | m.Chunk | m.Call | m.Rebuild
    digests: bytes = b""  # none if the envs' results are not known
    states: list[tuple[int, Any]] = []  # by env, what it saved before a reset or a call
    fails: bool = False
    read: bool = False  # a call that only looks at an attribute
    lost: bool = False  # a rebuild that stands for a lost client's replacement
    lockstep: bool = False  # a step of the run, which counts even for the envs that sit it out

    def after_of(self, env: int) -> int:
        return self.after if isinstance(self.after, int) else self.after[env]

    def envs(self) -> list[int]:
        """Those that it did something to."""
        if not isinstance(self.request, m.Advance):
            return self.request.envs
        return [env for env, op in enumerate(m.ops_of(self.request, self.count)) if op]

    def records(self) -> Array:
        return digests.read_records(self.digests, m.length_of(self.request))

    def steps(self) -> int:
        """By how many it takes the count of steps on."""
        return m.length_of(self.request) if isinstance(self.request, (m.Step, m.Chunk)) else 0

    def begun(self) -> list[int]:
        """The envs that begin an episode with it."""
        request = self.request
        if isinstance(request, m.Call):
            is_reset = request.name == "reset" and request.op in m.METHOD_CALLS
            return request.envs if is_reset and not self.fails else []
        if not self.digests or isinstance(request, m.Rebuild):
            return []
        if isinstance(request, m.Reset):
            return self.envs()
        steps = self.records()["steps"]
        due = m.due_for_reset(request, steps["terminated"].tobytes(), steps["truncated"].tobytes())
        return due + [env for env, op in enumerate(request.ops or b"") if op == m.RESET]

    def narrowed(self, slots: range) -> "Asked | None":
        """Its part for those of its slots, if it is about any of them."""
        start, stop = max(slots.start - self.first, 0), min(slots.stop - self.first, self.count)
        if stop - start == self.count:
            return self
        if start >= stop or not (request := _narrowed(self.request, start, stop, self.count)):
            return None
        return _replace(
            self,
            first=self.first + start,
            count=stop - start,
            after=self.after if isinstance(self.after, int) else self.after[start:stop],
            request=request,
            digests=_rows(self.digests, start, stop, self.count),
            states=[(env - start, state) for env, state in self.states if start <= env < stop],
        )


class Finished(Event):
    """An episode has ended, as in a row of the episode log."""

    step: int
    slot: int
    number: int
    reward: float
    length: int


AnyEvent = Asked | Finished


def requests_in(events: list[AnyEvent]) -> Iterator[Asked]:
    return (event for event in events if type(event) is Asked)


def has_pickle(packed: Any) -> bool:
    return _PICKLE in m.to_msgpack(packed)


def _rows(column: Any, start: int, stop: int, count: int) -> Any:
    """Of a list or of bytes, which have a row for each env."""
    if type(column) is m.ActionArray:
        return m.ActionArray(column.dtype, _rows(column.data, start, stop, count))
    return column and column[start * len(column) // count : stop * len(column) // count]


def _narrowed(request: Any, start: int, stop: int, count: int) -> Any:
    changes = {
        name: _rows(column, start, stop, count)
        for name in ("ops", "seeds", "options", "reset_if", "saved_states")
        if (column := getattr(request, name, None))
    }
    if isinstance(request, (m.Step, m.Chunk)):
        changes["actions"] = [_rows(column, start, stop, count) for column in request.actions]
    elif isinstance(request, (m.Call, m.Rebuild)):
        if not (places := [at for at, env in enumerate(request.envs) if start <= env < stop]):
            return None
        changes["envs"] = [request.envs[at] - start for at in places]
        if isinstance(request, m.Call) and request.op in m.SETS:
            changes["args"] = [request.args[at] for at in places]
        if isinstance(request, m.Rebuild) and request.global_seeds:
            changes["global_seeds"] = [request.global_seeds[at] for at in places]
    return _replace(request, **changes)
