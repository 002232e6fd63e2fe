"""How each system lets one process look up another by its id.

`machine` names the processes that can see each other's ids, and is empty if that is unknown.

psutil is not used: every client and its supervisor look one up as they start, and importing it
takes about 8 ms, where a fork takes about 1 ms.
"""

import ctypes
import os
import sys
import time
from functools import cache

_CHECK_EVERY = 0.25

if sys.platform == "win32":
    import _winapi

    _TIME_OF_DAY = 3  # a record that begins with the time of the boot, to 100 ns
    _NO_SUCH_PROCESS = 87

    @cache
    def machine() -> str:
        record = (ctypes.c_int64 * 6)()
        query = ctypes.WinDLL("ntdll").NtQuerySystemInformation
        if query(_TIME_OF_DAY, record, ctypes.sizeof(record), None):
            return ""
        return f"{record[0]} {os.environ.get('COMPUTERNAME')}"  # a container has its own name

    def _is_gone(pid: int) -> bool:
        if not 0 < pid < 1 << 32:
            return False
        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError as error:
            return error.winerror == _NO_SUCH_PROCESS
        try:
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
        finally:
            _winapi.CloseHandle(handle)

elif sys.platform == "darwin":
    import contextlib
    import select

    @cache
    def machine() -> str:
        boot, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        ctypes.CDLL(None).sysctlbyname(
            b"kern.bootsessionuuid", boot, ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return boot.value.decode()

    def _is_gone(pid: int) -> bool:
        # Unlike a signal, this also fails for a process that its parent has not yet waited for.
        try:
            event = select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)
            with contextlib.closing(select.kqueue()) as queue:
                queue.control([event], 0)
        except (OSError, OverflowError, ValueError) as error:
            return isinstance(error, ProcessLookupError)
        return False

else:

    def _read(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    @cache
    def machine() -> str:
        try:
            boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
            # /proc may show another namespace than ours, or hide other users' processes.
            if os.readlink("/proc/self") == str(os.getpid()):
                return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
        except OSError:
            pass
        return ""

    def _is_gone(pid: int) -> bool:
        try:
            return _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] in (b"Z", b"X")
        except OSError as error:
            return isinstance(error, (FileNotFoundError, ProcessLookupError))


def has_ended(its_machine: str, pid: int) -> bool:
    """True only if the process is known to be gone."""
    return bool(its_machine) and its_machine == machine() and _is_gone(pid)


def outlive(owner: int, parent: int | None = None) -> None:
    """Return once `owner` has ended. It is this process's parent, unless `parent` stands between.

    Where processes cannot be looked up, the parent's end is taken for the owner's.
    """
    can_look = sys.platform == "win32" or machine()
    while not _is_gone(owner) if can_look else os.getppid() == (parent or owner):
        time.sleep(_CHECK_EVERY)
