"""A small process that runs a child, and then ends whatever that one has started.

One stands above each client of `Local`, `Command` and `stepwire check`, and above each command of
a `CommandEnv`. It starts once for each of them, so it imports little.
"""

import contextlib
import ctypes
import marshal
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from stepwire._processes import lookup
from stepwire._processes.board import Board, Report

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OUTPUT_BYTES = 16 << 10


def run_program(owner: int, grace: float, words: list[str]) -> NoReturn:
    """Run a program of the board that is our standard input. `words` begin with a place and turn.

    The place's part holds the program's path, arguments and variables, which might not suit this
    Python, and whether its output is kept. Only the end is, so no flood fills a disk.
    """
    board = Board(0)
    report = Report(board, *map(int, words))
    path, arguments, variables, keeps_output = marshal.loads(board.parts()[report.place])
    if not keeps_output:  # it reads the board itself
        supervise(owner, grace, report)
        _execute(path, [*arguments, *words], variables)
    reading, writing = os.pipe()
    supervise(owner, grace, report, lambda: keep_end(reading, report), writing)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(writing, 1)
    os.dup2(writing, 2)
    _execute(path, arguments, variables)


def run_script(owner: int, grace: float, words: list[str]) -> NoReturn:
    """Run bash on the script that is our standard input."""
    supervise(owner, grace)
    # This leaves the script's own commands an empty standard input.
    _execute("bash", ["bash", "-c", 'eval "$(cat)"'], dict(os.environ))


def _execute(path: str, arguments: list[str], variables: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(path, arguments, variables)
    except OSError as error:
        advice = "It must be built for this machine, or begin with #! and a program that exists"
        os.write(2, os.fsencode(f"Cannot run {path}: {error.strerror}. {advice}."))
        os._exit(126)


def keep_end(pipe: int, report: Report) -> None:
    end = b""
    while data := os.read(pipe, 1 << 16):
        report.words = end = (end + data)[-_OUTPUT_BYTES:]


def supervise(
    owner: int,
    grace: float,
    report: Report | None = None,
    read_output: Callable[[], None] = lambda: None,
    *childs_own: int,
) -> None:
    """Fork, and return only in the child. This process ends after all that the child started.

    SIGTERM and SIGINT are passed on to the child's group, and SIGALRM kills that. When `owner` has
    gone, the child gets SIGTERM, and is killed after `grace` seconds. `childs_own` are descriptors
    that this process closes, so that `read_output` can come to an end.
    """
    # Out of the owner's group, Ctrl-C reaches only the owner, which says stop. A session of its
    # own would do that too, but Linux schedules sessions apart, and then none yields to another.
    with contextlib.suppress(PermissionError):  # it leads a session already
        os.setpgid(0, 0)
    # Orphans become our children, even those that left the child's group, as daemons do.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    passed_on = {
        signal.SIGTERM: signal.SIGTERM,
        signal.SIGINT: signal.SIGINT,
        signal.SIGALRM: signal.SIGKILL,
    }
    parent = os.getppid()
    if report:
        report.wait_for_place()
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)  # until there is a group to send them to
    if report:
        report.supervisor = os.getpid()
        if not report.is_wanted:
            _end_as(-signal.SIGKILL, report)
    if not (child := _fork_bound_to_us(report)):
        return
    for descriptor in childs_own:
        os.close(descriptor)
    for number in passed_on:
        signal.signal(number, lambda got, _: send_signal(-child, passed_on[signal.Signals(got)]))

    def watch() -> None:
        lookup.outlive(owner, parent)
        send_signal(child, signal.SIGTERM)
        time.sleep(grace)
        send_signal(-child, signal.SIGKILL)

    # The threads keep the signals blocked, so that they interrupt the wait below.
    threading.Thread(target=watch, daemon=True).start()
    reader = threading.Thread(target=read_output, daemon=True)
    if childs_own:
        reader.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    code = _wait_and_clear(child)
    if childs_own:
        reader.join(grace)
    _end_as(code, report)


def send_signal(target: int, number: int) -> None:
    """To a process, or to a group if negative. Either may have ended."""
    with contextlib.suppress(OSError):
        os.kill(target, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.pythonapi.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _fork_bound_to_us(report: Report | None) -> int:
    """In a group of its own. On Linux it is killed if we are, so it never runs unwatched."""
    parent = os.getpid()
    if child := os.fork():
        with contextlib.suppress(OSError):  # it has done so itself
            os.setpgid(child, child)
        return child
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    if report:
        report.pid = os.getpid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return 0


def _wait_and_clear(leader: int) -> int:
    """Wait for a group's leader, and end all that it leaves. Returns its code, as Popen's."""
    while (ended := os.wait())[0] != leader:
        pass
    send_signal(-leader, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # raised once none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    send_signal(child, signal.SIGKILL)
                os.wait()
    return os.waitstatus_to_exitcode(ended[1])


def _children() -> list[int]:
    if not lookup.machine():
        return []  # there is no /proc, or its ids are another namespace's
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_as(code: int, report: Report | None) -> NoReturn:
    """With a shell's status for that code."""
    if report:
        report.code = code
    os._exit(code if code >= 0 else 128 - code)
