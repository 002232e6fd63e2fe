"""Finds the lines at which an env's code reaches for what no seed fixes."""

import builtins
import contextlib
import datetime
import dis
import inspect
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stepwire._client.fingerprints.kinds import is_global_draw
from stepwire._client.fingerprints.shared import KNOWN, generator_states, is_users, with_inner

CLOCK, ENTROPY, PROCESS, HASH, FILE = "clock", "entropy", "process", "hash", "file"
_COUNTERS = [
    name + unit
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
]
_DATES = datetime.datetime.now, datetime.datetime.utcnow, datetime.datetime.today
_CALENDAR = time.localtime, time.gmtime, time.strftime, time.ctime, datetime.date.today
_SOURCES: dict[Any, str] = {
    **dict.fromkeys([*(getattr(time, name) for name in _COUNTERS), *_DATES, *_CALENDAR], CLOCK),
    **dict.fromkeys([os.getpid, builtins.id], PROCESS),
    **dict.fromkeys([builtins.open, os.listdir, os.scandir], FILE),
    os.urandom: ENTROPY,
    builtins.hash: HASH,
}
_MOST_LINES = 50_000  # after each of which the global generators are read
_LEAP = 40 * 86400 + 3607.3  # seconds, which change every part of a date


def is_a_clock(value: Any) -> bool:
    """Or what stands in for one, where the clocks run ahead."""
    if isinstance(value, (type, types.FunctionType)):
        return value.__module__ in (__name__, "datetime")
    return type(value) is types.BuiltinFunctionType and _SOURCES.get(value) == CLOCK


def _is_envs(frame: types.FrameType) -> bool:
    return _is_envs_module(frame.f_globals)


def _is_envs_module(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] not in KNOWN


def _line_of(frame: types.FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_importing(frame: types.FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def _profiling(function: Any) -> Iterator[None]:
    earlier = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(earlier)


class Calls:
    """It owns, for each source, the first few calls of it, as in 'time() at maze.py:12'."""

    def __init__(self) -> None:
        self.found: dict[str, list[str]] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return _profiling(self._hear)

    def _hear(self, frame: Any, event: str, function: Any) -> None:
        if event != "c_call" or not (source := _SOURCES.get(function)):
            return
        # Libraries read clocks and files for reasons of their own, but entropy is for their caller.
        while source in (ENTROPY, FILE) and frame and not _is_envs(frame):
            is_ours = frame.f_globals.get("__name__", "").startswith("stepwire.")
            frame = None if is_ours else frame.f_back
        if frame and _is_envs(frame) and len(calls := self.found.get(source, [])) < 3:
            call = f"{function.__name__}() at {_line_of(frame)}"
            is_own_clock = source == CLOCK and is_users(frame.f_code.co_filename)
            if call not in calls and (is_own_clock or not _is_importing(frame)):
                self.found[source] = [*calls, call]


def changed_generator(before: dict[str, bytes], after: dict[str, bytes]) -> str:
    """The module of the first global generator that has been drawn on or seeded, or ""."""
    return next((name for name, state in before.items() if after.get(name) != state), "")


class Draws:
    """It owns, by module, the first line of the env's code that used that global generator."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._lines_left = _MOST_LINES

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier, self._states, self._line = sys.gettrace(), generator_states(), ""
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _enter(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if _is_envs(frame) and not _is_importing(frame):
            return self._follow(frame, event, value)
        return None

    def _follow(self, frame: types.FrameType, event: str, value: Any) -> Any:
        self._lines_left -= 1
        if self._lines_left < 0:
            return None
        before, self._states = self._states, generator_states()
        if (name := changed_generator(before, self._states)) and self._line:
            self.found.setdefault(name, self._line)
        caller = frame.f_back if event == "return" else frame
        self._line = _line_of(caller) if caller and _is_envs(caller) else ""
        return self._follow


def written_draws(values: Iterable[Any]) -> list[str]:
    """Where the functions among these name a global generator's, as in 'randint() at maze.py:3'."""
    found = []
    for function in values:
        if type(function) is types.FunctionType and _is_envs_module(function.__globals__):
            for code in with_inner(function.__code__):
                file = os.path.basename(code.co_filename)
                found += [f"{name}() at {file}:{at}" for name, at in _draws(code, function)]
    return list(dict.fromkeys(found))


def _draws(code: types.CodeType, function: types.FunctionType) -> Iterator[tuple[str, int]]:
    """It follows names such as np.random.normal from module to module."""
    lines, line, named = dict(dis.findlinestarts(code)), code.co_firstlineno, None
    for each in dis.get_instructions(code):
        line = lines.get(each.offset) or line
        if each.opname == "LOAD_GLOBAL":
            named = function.__globals__.get(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(named) is types.ModuleType:
            named = vars(named).get(each.argval)
        else:
            named = None
        if inspect.isroutine(named) and is_global_draw(named):
            yield each.argval, line


class RacingClocks:
    """For the env's code, each reading of a clock is weeks after the last. It cannot be undone."""

    def __init__(self) -> None:
        self._ahead, self._met = 0.0, set[int]()
        self._thread: int | None = None  # in which the env's code is running
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # by the id of what each stands in for
        for name in _COUNTERS:
            scale = 10**9 if name.endswith("_ns") else 1
            self._replace(time, name, self._counter(getattr(time, name), scale))
        self._replace(datetime, "datetime", self._dates())

    def _replace(self, module: Any, name: str, stand_in: Any) -> None:
        self._stand_ins[id(getattr(module, name))] = getattr(module, name), stand_in
        setattr(module, name, stand_in)

    def _leap(self) -> float:
        """How far ahead the clock is for the caller's caller. The client's link needs true ones."""
        if threading.get_ident() != self._thread or not _is_envs(sys._getframe(2)):
            return 0.0
        self._ahead = (self._ahead + _LEAP) % (1000 * 365 * 86400)  # a date has a last year
        return self._ahead

    def _counter(self, read: Callable[[], Any], scale: int) -> Callable[[], Any]:
        return lambda: (now := read()) + type(now)(self._leap() * scale)

    def _dates(self) -> type:
        leap, real = self._leap, datetime.datetime

        def reader(read: Callable[..., datetime.datetime]) -> Any:
            return staticmethod(lambda *a, **k: read(*a, **k) + datetime.timedelta(seconds=leap()))

        readers = {read.__name__: reader(read) for read in _DATES}
        return type("datetime", (real,), {"__module__": __name__, **readers})

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with _profiling(self._hear):
                yield
        finally:
            self._thread = None

    def _hear(self, frame: types.FrameType, event: str, _: Any) -> None:
        """A module may have taken a clock's function before it was replaced."""
        names = frame.f_globals
        if event == "call" and id(names) not in self._met and _is_envs(frame):
            self._met.add(id(names))
            known = self._stand_ins
            names.update({k: known[id(v)][1] for k, v in names.items() if id(v) in known})
