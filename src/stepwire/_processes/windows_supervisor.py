"""`supervisor` for Windows, which has no process groups to signal and nothing to adopt.

This process puts itself in a job object, and so all that it starts. Only it holds the job, so
however it ends, Windows then ends the rest.
"""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import marshal
import os
import subprocess
import threading
from ctypes import wintypes
from typing import Any, NoReturn

from stepwire._processes.board import Board, Report
from stepwire._processes.lookup import outlive
from stepwire._processes.supervisor import keep_end

_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE = 0x2000

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("priorities", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def run_program(owner: int, grace: float, words: list[str]) -> NoReturn:
    """As `supervisor.run_program`."""
    board = Board(os.dup(0))  # to Windows' mmap, descriptor 0 means no file
    report = Report(board, *map(int, words))
    path, arguments, variables, keeps_output = marshal.loads(board.parts()[report.place])
    reading, writing = os.pipe()
    reader = threading.Thread(target=keep_end, args=(reading, report), daemon=True)
    reader.start()
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": writing, "stderr": writing}
    if not keeps_output:  # it reads the board itself
        arguments, streams = [*arguments, *words], {"stdin": 0}
    _contain(owner, grace)
    try:
        code = subprocess.call(arguments, executable=path, env=variables, **streams)
    except OSError as error:
        code = 126
        os.write(writing, f"Cannot run {path}: {error.strerror}.".encode(errors="replace"))
    os.close(writing)
    reader.join(grace)
    _winapi.ExitProcess(code)


def _contain(owner: int, grace: float) -> None:
    """When the owner has gone, the child has `grace` seconds to end by itself."""
    # The child inherits this. So Ctrl-C reaches only the owner, which says stop.
    _kernel.SetConsoleCtrlHandler(None, True)
    job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
    _kernel.SetInformationJobObject(
        job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    _kernel.AssignProcessToJobObject(job, wintypes.HANDLE(_winapi.GetCurrentProcess()))

    def watch() -> None:
        outlive(owner)
        threading.Event().wait(grace)
        _winapi.ExitProcess(1)

    threading.Thread(target=watch, daemon=True).start()
