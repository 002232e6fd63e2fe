"""An entry of a journal: one request, and what is needed to repeat it and compare."""

from typing import Any

import msgspec

from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.columns import Columns, Reply

_replace = msgspec.structs.replace


class Entry(msgspec.Struct, omit_defaults=True):
    """Checkpoints hold these, so a field may be added with a default, but none may change."""

    step: int
    request: m.Reset | m.Step | m.Chunk | m.Call
    digests: bytes = b""  # none if the envs' results are not known
    generators: list[tuple[int, Any]] = []  # by env, its saved state before the reset or call
    fails: bool = False
    replaceable: bool = False  # a set that only stores a value, so a later one makes it needless

    def envs(self, size: int) -> list[int]:
        """Those that it did something to."""
        if isinstance(self.request, m.Call):
            return self.request.envs
        ops = self.request.ops
        return [env for env in range(size) if ops is None or ops[env] != m.SKIP]


def entries_of(request: Any, reply: Reply, step: int, size: int) -> list[Entry]:
    """A request that failed part-way is two: what was carried out, and what failed."""
    if isinstance(reply, Columns):
        return [Entry(step, request, reply.digests, reply.generators or [])]
    whole = Entry(step, request, generators=reply.generators or [])
    if isinstance(reply, m.Returned):
        return [_replace(whole, replaceable=request.op in m.SETS and not reply.ran_setter)]
    envs, done = whole.envs(size), reply.carried_out
    if done is None and reply.env in envs:
        done = envs.index(reply.env)
    if done is None:
        return [_replace(whole, fails=True)]
    parts = (range(min(done, len(envs))), False), (range(len(envs))[done : done + 1], True)
    return [_replace(_part(whole, list(at), size), fails=fails) for at, fails in parts if at]


def _part(entry: Entry, positions: list[int], size: int) -> Entry:
    """The entry for only some of its envs, which are given by their positions in `envs`."""
    request, every = entry.request, entry.envs(size)
    envs = [every[at] for at in positions]
    if isinstance(request, m.Call):
        args = [request.args[at] for at in positions] if request.op in m.SETS else request.args
        request = _replace(request, envs=envs, args=args)
    else:
        request = only(request, envs, size)
    generators = [pair for pair in entry.generators if pair[0] in envs]
    return _replace(entry, request=request, generators=generators)


def only(request: Any, envs: list[int], size: int) -> Any:
    """The reset, step or chunk with all other envs left untouched."""
    given = m.ops_of(request, size)
    ops = bytearray(size)
    for env in envs:
        ops[env] = given[env]
    return _replace(request, ops=bytes(ops))


def moved(entry: Entry, old: range, new: range) -> Entry | None:
    """The entry of a seat with the `old` slots for one with the `new`, if it concerns any."""
    every = entry.envs(len(old))
    positions = [at for at, env in enumerate(every) if old[env] in new]
    if not positions:
        return None
    entry, shift = _part(entry, positions, len(old)), old.start - new.start

    def rows(items: Any, filler: Any) -> Any:
        """A list with an item for each env, or bytes with an equal share for each."""
        if not items:
            return items
        width = len(items) // len(old)
        first, stop = max(old.start, new.start), min(old.stop, new.stop)
        kept = items[(first - old.start) * width : (stop - old.start) * width]
        return filler * (width * (first - new.start)) + kept + filler * (width * (new.stop - stop))

    request, changes = entry.request, dict[str, Any]()
    if isinstance(request, m.Call):
        changes["envs"] = [env + shift for env in request.envs]
    for name, filler in (
        ("ops", b"\0"),
        ("reset_if", b"\0"),
        ("seeds", [None]),
        ("options", [None]),
    ):
        if hasattr(request, name):
            changes[name] = rows(getattr(request, name), filler)
    if isinstance(request, (m.Step, m.Chunk)):
        changes["actions"] = [
            m.Column(part.dtype, rows(part.data, b"\0"))
            if isinstance(part, m.Column)
            else rows(part, [None])
            for part in request.actions
        ]
    return _replace(
        entry,
        request=_replace(request, **changes),
        digests=rows(entry.digests, b"\0"),
        generators=[(env + shift, state) for env, state in entry.generators],
    )


def expected_records(entry: Entry) -> Any:
    return digests.read_records(entry.digests, m.length_of(entry.request))
