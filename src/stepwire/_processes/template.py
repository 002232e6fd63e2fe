"""A template: a process that has done what many children need, and forks each with its supervisor.

Its owner asks for a child by writing a place and a turn to a pipe. All else goes by the board.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

from stepwire._processes import lookup
from stepwire._processes.board import Board, Report
from stepwire._processes.children import GRACE, Child, Places, signal_supervisor
from stepwire._processes.supervisor import send_signal, supervise

_ORDER = struct.Struct("qq")
_CHECK_EVERY = 0.25


class Template:
    """Owns the process, and the pipe to it."""

    def __init__(self, start: Callable[[int], "subprocess.Popen[bytes] | _Fork"]) -> None:
        """`start` makes the process, given the descriptor that it is to `serve`."""
        reading, self._orders = os.pipe()
        try:
            self.process = start(reading)
        except BaseException:
            os.close(self._orders)
            raise
        finally:
            os.close(reading)

    @classmethod
    def fresh(cls, command: Sequence[str], pass_fds: Sequence[int], **options: Any) -> "Template":
        """A new interpreter, whose last argument is the descriptor. `options` are Popen's."""
        return cls(
            lambda orders: subprocess.Popen(
                [*command, str(orders)], pass_fds=[*pass_fds, orders], **options
            )
        )

    @classmethod
    def of_this_process(cls, main: Callable[[int], int]) -> "Template":
        """A fork, which runs `main` with the descriptor. Its children end when `main` returns."""
        return cls(lambda orders: _Fork(lambda: main(orders)))

    def start(self, places: Places, place: int) -> Child:
        report = places.next_report(place)
        with contextlib.suppress(BrokenPipeError):  # it has died, which the child will show
            os.write(self._orders, _ORDER.pack(place, report.turn))
        return _Forked(report, self)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._orders)


class _Fork:
    """A fork of this process, with the few methods of Popen's that a template needs."""

    def __init__(self, main: Callable[[], int]) -> None:
        self._code: int | None = None
        self._pid = _fork()
        if not self._pid:
            _never_returning(main)

    def poll(self, flags: int | None = None) -> int | None:
        if self._code is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG if flags is None else flags)
            except ChildProcessError:  # SIGCHLD is ignored, so there is no status to be had
                pid, status = self._pid, 0
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def wait(self) -> None:
        self.poll(0)

    def kill(self) -> None:
        if self.poll() is None:
            send_signal(self._pid, signal.SIGKILL)


class _Forked(Child):
    """Its supervisor is the template's child, so only its report and its id tell of it."""

    def __init__(self, report: Report, template: Template) -> None:
        super().__init__(report)
        self._template = template

    def _supervisors_code(self) -> int | None:
        report = self.report
        if pid := report.supervisor:
            if lookup.has_ended(lookup.machine(), pid):
                return -signal.SIGKILL
            return None if lookup.machine() else report.code
        if report.code is not None or not report.is_wanted:  # it will never start
            return -signal.SIGKILL
        if (code := self._template.process.poll()) is not None:
            report.is_wanted = False  # its supervisor may have been forked just before
        return code

    def _signal(self, force: bool) -> None:
        if pid := self.report.supervisor:
            signal_supervisor(pid, force)


def serve(owner: int, orders: int, descriptor: int, prepare: Callable[[Board], None]) -> Report:
    """Be the template. This returns only in a child, and gives it its report.

    `prepare` runs once the board is complete, before the first child is forked.
    """
    os.setpgid(0, 0)  # Ctrl-C is for the owner
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    board = None
    while os.getppid() == owner:  # a fork of the owner may hold the pipe open for ever
        if not _is_readable(orders):
            continue
        if not (order := os.read(orders, _ORDER.size)):
            break
        if board is None:
            prepare(board := Board(descriptor))
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no supervisor is left a zombie
            _flush()
            gc.freeze()  # or a child's collector would write to, and so copy, every page
        report, template = Report(board, *_ORDER.unpack(order)), os.getpid()
        try:
            if not _fork_supervisor():
                os.close(orders)
                supervise(owner, GRACE, report)
                return report
        except OSError as error:
            report.words = f"its process cannot be started: {error}".encode()
            report.code = 1
            if os.getpid() != template:
                break
    os._exit(0)


def _is_readable(descriptor: int) -> bool:
    waiting = select.poll()  # `select.select` refuses a high descriptor
    waiting.register(descriptor, select.POLLIN)
    return bool(waiting.poll(_CHECK_EVERY * 1000))


def _fork() -> int:
    _flush()  # or what is waiting there would be written twice
    with warnings.catch_warnings():
        # The threads are stepwire's own, whose locks are replaced in a fork, or else the user's,
        # who has asked for a fork.
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        return os.fork()


def _fork_supervisor() -> int:
    """Without Python's fork hooks, which take a tenth of a quick start, if no thread needs them.

    A supervisor uses nothing that they renew, and they all run when it forks its child.
    """
    if threading.active_count() > 1:
        return _fork()
    if (pid := _c_library().fork()) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(pid)


@cache
def _c_library() -> Any:
    return ctypes.PyDLL(None, use_errno=True)  # whose calls keep the interpreter's lock


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _never_returning(main: Callable[[], int]) -> NoReturn:
    """The frames above are the owner's, and so are the functions that wait for the exit."""
    code = 1
    try:
        atexit._clear()
        code = main()
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)
