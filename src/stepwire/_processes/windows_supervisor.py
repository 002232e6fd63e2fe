"""`supervisor` for Windows, which has no process groups to signal and nothing to adopt.

This process puts itself in a job object, and so all that it starts. Only it holds the job, so
however it ends, Windows then ends the rest. It imports nothing of stepwire.
"""

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import marshal
import mmap
import os
import subprocess
import threading
from ctypes import wintypes
from typing import Any, NoReturn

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


def outlive(parent: int) -> None:
    """Return once that process has ended."""
    with contextlib.suppress(OSError):  # it has already
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)


def run_client(trainer: int, grace: float, command: list[str]) -> NoReturn:
    """Run one of `Local`'s clients, and end with its status."""
    _winapi.ExitProcess(_start(trainer, grace, command, stdin=0).wait())


def run_program(trainer: int, grace: float, words: list[str]) -> NoReturn:
    """Run one of `Command`'s clients, with the files that `supervisor.run_program` describes."""
    from supervisor import OUTPUT_BYTES, PID_BYTES  # type: ignore[import-not-found]

    with mmap.mmap(os.dup(0), 0) as programs:  # to Windows' mmap, descriptor 0 means no file
        path, arguments, variables = marshal.loads(programs)[int(words[0])]
    reading, writing = os.pipe()

    def keep_end() -> None:
        end = b""
        while data := os.read(reading, 1 << 16):
            end = (end + data)[-OUTPUT_BYTES:]
            with contextlib.suppress(OSError):  # a full disk must not block the program
                os.lseek(1, PID_BYTES, os.SEEK_SET)
                os.write(1, end)

    keeper = threading.Thread(target=keep_end, daemon=True)
    keeper.start()
    streams = {"stdin": subprocess.DEVNULL, "stdout": writing, "stderr": writing}
    try:
        code = _start(trainer, grace, arguments, executable=path, env=variables, **streams).wait()
    except OSError as error:
        code = 126
        os.write(writing, f"Cannot run {path}: {error.strerror}.".encode(errors="replace"))
    os.close(writing)
    keeper.join(grace)
    _winapi.ExitProcess(code)


def _start(
    trainer: int, grace: float, command: list[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """When the trainer has gone, the client has `grace` seconds to end by itself."""
    # The client inherits this. So Ctrl-C reaches only the trainer, which says stop.
    _kernel.SetConsoleCtrlHandler(None, True)
    job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
    _kernel.SetInformationJobObject(
        job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    _kernel.AssignProcessToJobObject(job, wintypes.HANDLE(_winapi.GetCurrentProcess()))

    def watch() -> None:
        outlive(trainer)
        threading.Event().wait(grace)
        _winapi.ExitProcess(1)

    threading.Thread(target=watch, daemon=True).start()
    return subprocess.Popen(command, **options)
