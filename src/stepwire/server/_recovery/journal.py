"""What one client has been asked since its current episodes began."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from stepwire._wire import messages as m
from stepwire._wire.columns import Columns, Reply
from stepwire.server._recovery.policy import SetAttributes

_ENTRY_BYTES = 512  # the Python objects around a request


class Entry(NamedTuple):
    number: int
    step: int
    request: m.Request
    digests: bytes
    size: int


class _Start(NamedTuple):
    """How an env's current episode began."""

    number: int  # of the entry
    seed: Any
    options: Any
    generator: Any


class Journal:
    """It owns one seat's requests and their digests, back to each env's last reset."""

    def __init__(self, size: int, limit: int) -> None:
        self.forgotten: set[int] = set()  # envs whose current episode outgrew the limit
        self.methods: set[str] = set()  # called by the trainer, and not replayed
        self._size, self._limit = size, limit
        self._entries: deque[Entry] = deque()
        self._starts: dict[int, _Start] = {}
        self._settings = SetAttributes()  # from before the oldest entry
        self._count = self._bytes = 0

    def record(self, request: m.Request, reply: Reply, step: int) -> None:
        if isinstance(request, m.Call) and request.op not in m.SETS:
            if request.op in ("call", "get_or_call") and request.name != "render":
                self.methods.add(request.name)
            return
        self._count += 1
        digests = reply.digests if isinstance(reply, Columns) else b""
        size = len(m.to_msgpack(request)) + len(digests) + _ENTRY_BYTES
        self._entries.append(Entry(self._count, step, request, digests, size))
        self._bytes += size
        if isinstance(reply, Columns) and reply.generators:
            self._begin(request, reply.generators)
        if self._bytes > self._limit:
            self._shed()

    def _begin(self, request: m.Request, generators: list[tuple[int, Any]]) -> None:
        seeds, options = getattr(request, "seeds", None), getattr(request, "options", None)
        for env, generator in generators:
            given = seeds and seeds[env], options and options[env]
            self._starts[env] = _Start(self._count, *given, generator)
            self.forgotten.discard(env)
        self._trim()

    def _trim(self) -> None:
        oldest = min((start.number for start in self._starts.values()), default=self._count + 1)
        while self._entries and self._entries[0].number < oldest:
            entry = self._entries.popleft()
            self._bytes -= entry.size
            if isinstance(entry.request, m.Call):
                self._settings.add(entry.request)

    def _shed(self) -> None:
        """An env that masks keep idle pins entries that no episode needs any more."""
        self._entries = deque(
            entry
            for entry in self._entries
            if isinstance(entry.request, m.Call) or self._starting(entry) or self._going_on(entry)
        )
        self._bytes = sum(entry.size for entry in self._entries)
        if self._bytes > self._limit * 0.9:  # or the next entry would have us sift them all again
            self.forgotten.update(self._starts)
            self._starts.clear()
            self._trim()

    def _starting(self, entry: Entry) -> list[int]:
        return [env for env, start in self._starts.items() if start.number == entry.number]

    def _going_on(self, entry: Entry) -> list[int]:
        ops = getattr(entry.request, "ops", None)
        return [
            env
            for env, start in self._starts.items()
            if start.number < entry.number and (ops is None or ops[env] == m.STEP)
        ]

    def script(self) -> Iterator[tuple[m.Request, Entry | None, list[int]]]:
        """Requests that rebuild the episodes, each with the entry and envs that it must match."""
        for call in self._settings.calls():
            yield call, None, []
        for entry in self._entries:
            request = entry.request
            if not isinstance(request, m.Advance):
                yield request, None, []
                continue
            if envs := self._going_on(entry):
                ops = self._ops(envs, m.STEP)
                yield msgspec.structs.replace(request, ops=ops, into=None, quiet=True), entry, envs
            if envs := self._starting(entry):
                starts = [self._starts[env] if env in envs else None for env in range(self._size)]
                given = ([start and start[field] for start in starts] for field in (1, 2, 3))
                yield m.Reset(*given, ops=self._ops(envs, m.RESET), quiet=True), entry, envs

    def _ops(self, envs: list[int], op: int) -> bytes:
        ops = bytearray(self._size)
        for env in envs:
            ops[env] = op
        return bytes(ops)
