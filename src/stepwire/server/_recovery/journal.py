"""What one seat's envs were asked in their present episodes, so that others can be asked it.

A step costs its actions, 34 bytes for each env, and about 600 bytes more. Method calls, failed ones
too, stay for the whole run, whereas a new value of a plain attribute replaces the old one. The
steps cannot be used while an episode is too long for the limit, or after an env has raised in a
step and until it is reset.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from stepwire._records.entries import Entry, ScriptedRequest, only, part, with_states
from stepwire._wire import messages as m
from stepwire._wording import name_slots, printable
from stepwire.server._dialects.client_batch import ClientBatch, Reply

_ENTRY_BYTES = 512  # the Python objects around a request
_LASTING = (m.Call, m.Rebuild)  # they have no results, and their effects outlive an episode
_replace = msgspec.structs.replace


class _Kept(NamedTuple):
    number: int
    entry: Entry
    size: int


class Journal:
    """It owns every call and set, and the steps back to each env's last reset, within a limit.

    Without `steps` it keeps only what the calls need, and its script begins no episode.
    """

    def __init__(self, slots: range, limit: float, steps: bool) -> None:
        self.slots, self.size = slots, len(slots)
        self.limit, self._steps = limit, steps
        self.overflowed = False  # whether it has ever had to leave something out
        self.has_resets = False
        self.methods: set[str] = set()  # whose calls it has been given
        self.fingerprints: dict[int, m.Fingerprint | None] = {}  # by env, after its last reset
        self.rebuilt: dict[int, int] = {}  # by env, the number of the entry that last made it again
        self._recent: deque[_Kept] = deque()  # since the oldest episode that is going on
        self._earlier: dict[int, _Kept] = {}  # by number: calls, and the envs' first resets
        self._sets: dict[tuple[Any, ...], int] = {}  # earlier ones that a later one would replace
        # By env, the numbers of the entries that began its first episode and its present one.
        self._first: dict[int, int] = {}
        self._start: dict[int, int] = {}
        self._forgotten: set[int] = set()  # envs whose present episode outgrew the limit
        self._failed: set[int] = set()  # envs whose state an error has made unknown
        self._lost_calls = False
        self._count = self._bytes = 0

    def add(self, entry: Entry) -> None:
        self._count += 1
        kind = type(entry.request)
        if kind is not m.Step:
            if entry.read and not self._steps:
                return
            self._note(entry)
        if kind not in _LASTING and self._steps and not entry.digests:
            self._failed.update(entry.envs(self.size))
            return
        if kind is m.Reset and len(self._first) < self.size and not entry.fails:
            for env in entry.envs(self.size):
                self._first.setdefault(env, self._count)
        if self._steps or kind in _LASTING or self._count in self._first.values():
            size = len(m.to_msgpack(entry)) + _ENTRY_BYTES
            self._recent.append(_Kept(self._count, entry, size))
            self._bytes += size
        if entry.saved_states and kind is not m.Call:
            for env, _ in entry.saved_states:
                self._start[env] = self._count
                self._forgotten.discard(env)
                self._failed.discard(env)
                self.fingerprints[env] = None
            self.fingerprints.update((each.env, each) for each in entry.fingerprints)
            self._trim()
        elif not self._start:
            self._trim()
        if self._bytes > self.limit:
            self._shed()

    def _note(self, entry: Entry) -> None:
        request = entry.request
        self.has_resets |= type(request) is m.Reset
        is_method = isinstance(request, m.Call) and request.op not in m.SETS and not entry.read
        if isinstance(request, m.Call) and is_method and len(self.methods) < 20:
            self.methods.add(request.name)
        if isinstance(request, m.Rebuild):
            self._forget(request.envs)

    def _forget(self, envs: list[int]) -> None:
        """These have been made again, so nothing that they were asked before counts."""
        for env in envs:
            self.rebuilt[env] = self._count
            for by_env in (self._first, self._start, self.fingerprints):
                by_env.pop(env, None)
        self._forgotten.difference_update(envs)
        self._failed.difference_update(envs)
        for kept in [kept for kept in self._earlier.values() if not self._outlives_episodes(kept)]:
            self._bytes -= self._earlier.pop(kept.number).size
        self._sets = {key: number for key, number in self._sets.items() if number in self._earlier}

    def _not_rebuilt_since(self, kept: _Kept) -> list[int]:
        """Positions among the entry's envs."""
        envs = kept.entry.envs(self.size)
        return [at for at, env in enumerate(envs) if self.rebuilt.get(env, 0) <= kept.number]

    def _outlives_episodes(self, kept: _Kept) -> bool:
        """Whatever a read has changed for longer than its episode shows in a fingerprint."""
        kind = type(kept.entry.request)
        if kind in _LASTING:
            return not kept.entry.read and bool(self._not_rebuilt_since(kept))
        return kind is m.Reset and kept.number in self._first.values()

    def _trim(self) -> None:
        oldest = min(self._start.values(), default=self._count + 1)
        while self._recent and self._recent[0].number < oldest:
            kept = self._recent.popleft()
            if self._outlives_episodes(kept) and not self._lost_calls:
                self._archive(kept)
            else:
                self._bytes -= kept.size

    def _archive(self, kept: _Kept) -> None:
        self._earlier[kept.number], call = kept, kept.entry.request
        if not (kept.entry.replaceable and isinstance(call, m.Call)):
            self._sets.clear()  # it may have read what they stored
            return
        key = call.op, call.name, call.layer, *call.envs
        if key in self._sets:
            self._bytes -= self._earlier.pop(self._sets[key]).size
        self._sets[key] = kept.number

    def _shed(self) -> None:
        """An env that masks keep idle pins entries that no episode needs any more."""
        self._recent = deque(
            kept
            for kept in self._recent
            if self._outlives_episodes(kept) or self._starting(kept) or self._going_on(kept)
        )
        self._bytes = sum(kept.size for kept in self._all())
        nearly_full = self.limit * 0.9  # or the next entry would have us sift them all again
        if self._bytes > nearly_full:
            self.overflowed = True
            self._forgotten.update(self._start)
            self._start.clear()
            self._trim()
        if self._bytes > nearly_full:
            self._lost_calls, self._earlier, self._sets, self._bytes = True, {}, {}, 0

    def _all(self) -> Iterator[_Kept]:
        return chain(self._earlier.values(), self._recent)

    def _starting(self, kept: _Kept) -> list[int]:
        return [env for env, number in self._start.items() if number == kept.number]

    def _going_on(self, kept: _Kept) -> list[int]:
        stepped = set(kept.entry.envs(self.size))
        return [env for env, start in self._start.items() if start < kept.number and env in stepped]

    def entries(self) -> Iterator[Entry]:
        """Adding these to a new journal makes an equal one, if this has no gap."""
        return (kept.entry for kept in self._all())

    def script(self) -> Iterator[ScriptedRequest]:
        """What brings new envs to where these are."""
        return self._script(self._start)

    def calls_alone(self) -> Iterator[ScriptedRequest]:
        """What gives new envs the calls and sets, and no episode."""
        return self._script({})

    def _script(self, starts: dict[int, int]) -> Iterator[ScriptedRequest]:
        # A call from an earlier episode may need what a reset creates, so one goes before it.
        called = {
            env
            for number, entry, _ in self._all()
            if isinstance(entry.request, m.Call) and not entry.read
            for env in entry.request.envs
            if self._first.get(env, number) < number < starts.get(env, self._count + 1)
        }
        for kept in self._all():
            entry = kept.entry
            if entry.read:
                begun = self._going_on(kept) if starts else []
                if places := [at for at, env in enumerate(entry.envs(self.size)) if env in begun]:
                    yield ScriptedRequest(part(entry, places, self.size).request, entry, [])
                continue
            if isinstance(entry.request, m.Rebuild):  # the envs are new, but lack its seeds
                if starts and (places := self._not_rebuilt_since(kept)):
                    entry = part(entry, places, self.size)
                    yield ScriptedRequest(entry.request, entry, [])
                continue
            if isinstance(entry.request, m.Call):
                if not (places := self._not_rebuilt_since(kept)):
                    continue
                entry = part(entry, places, self.size)
                restored = with_states(entry, self.size) if starts else entry.request
                yield ScriptedRequest(restored, entry, [])
                continue
            if envs := [env for env in called if self._first[env] == kept.number]:
                request = self._reset(entry, envs)
                unseeded = {} if starts else {"seeds": None, "saved_states": None}
                yield ScriptedRequest(_replace(request, **unseeded), entry, [])
            if starts and (envs := self._going_on(kept)):
                yield ScriptedRequest(only(entry.request, envs, self.size), entry, envs)
            if starts and (envs := self._starting(kept)):
                yield ScriptedRequest(self._reset(entry, envs), entry, envs)

    def _reset(self, entry: Entry, envs: list[int]) -> m.Request:
        """The reset that began these envs' episodes, whether it was asked for or automatic."""
        seeds, options = (getattr(entry.request, name, None) for name in ("seeds", "options"))
        keywords = getattr(entry.request, "keywords", {})  # an automatic reset has none
        reset = only(m.Reset(seeds, options, keywords=keywords), envs, self.size)
        return with_states(_replace(entry, request=reset), self.size)

    def gap(self, calls_alone: bool = False) -> str:
        """Why its script would not do what it should, or "" if it would."""
        if self._lost_calls:
            names = printable(", ".join(sorted(self.methods)) or "sets")
            return (
                f"The trainer's calls ({names}) are too many for max_replay_bytes. Name those "
                "that change nothing in read_only_calls."
            )
        if not self._steps and not calls_alone:
            return "Its episodes were not recorded apart from its whole history."
        if self._failed and not calls_alone:
            return "A step in which an env raised cannot be replayed."
        if self._forgotten and not calls_alone:
            slots = name_slots([self.slots[env] for env in sorted(self._forgotten)])
            return f"The episodes in {slots} are too long for max_replay_bytes."
        return ""


def entries_of(request: Any, reply: Reply, step: int, size: int) -> list[Entry]:
    """A request that failed part-way is two: what was carried out, and what failed."""
    if isinstance(reply, ClientBatch):
        if not reply.saved_states:
            return [Entry(step, request, reply.digests)]
        fingerprints = reply.fingerprints or []
        return [Entry(step, request, reply.digests, reply.saved_states, fingerprints=fingerprints)]
    whole = Entry(step, request, saved_states=reply.saved_states or [])
    if isinstance(reply, m.Returned):
        return [replace(whole, replaceable=request.op in m.SETS and not reply.ran_setter)]
    envs, done = whole.envs(size), reply.carried_out
    if done is None and reply.env in envs:
        done = envs.index(reply.env)
    if done is None:
        return [replace(whole, fails=True)]
    parts = (range(min(done, len(envs))), False), (range(len(envs))[done : done + 1], True)
    return [replace(part(whole, list(at), size), fails=fails) for at, fails in parts if at]
