"""Processes: how a client's ends, and what one can tell about another and about their machine."""

import os
import signal
from functools import cache
from pathlib import Path
from typing import NoReturn


class SIGTERM(SystemExit):
    """Unwinds a client, so that its envs are closed. The trainer is told its name."""


def unwind_on_sigterm() -> None:
    def unwind(number: int, frame: object) -> NoReturn:
        signal.signal(number, lambda *_: None)  # a second must not cut the closing short
        raise SIGTERM(128 + number)

    signal.signal(signal.SIGTERM, unwind)


@cache
def machine() -> str:
    """Equal in two processes only if each can look the other up by its id. Empty if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # /proc may show another namespace than ours, or hide other users' processes.
        if os.readlink("/proc/self") == str(os.getpid()):
            return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    except OSError:
        pass
    return ""


def has_ended(its_machine: str, pid: int) -> bool:
    """True only if the process is known to be gone."""
    if not its_machine or its_machine != machine():
        return False
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"Z", b"X")
    except OSError as error:
        return isinstance(error, (FileNotFoundError, ProcessLookupError))


def usable_cores() -> int:
    """The cores this process may run on, or fewer if a container limits its CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores or 1
    return max(1, min(cores or 1, quota // period))
