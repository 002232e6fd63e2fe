"""Processes: how a client's ends, and what one can tell about another and about their machine."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from stepwire import _process_lookup

if sys.platform == "win32":
    from stepwire._windows_subreaper import outlive as outlive
else:
    from stepwire._subreaper import outlive as outlive

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class SIGTERM(SystemExit):
    """Unwinds a client, so that its envs are closed. The trainer is told its name."""


def unwind_on_sigterm() -> None:
    """In this process alone. A fork, such as an env's simulator, ends on SIGTERM as usual."""

    def unwind(number: int, frame: object) -> NoReturn:
        signal.signal(number, ignore)  # a second must not cut the closing short
        raise SIGTERM(128 + number)

    def ignore(number: int, frame: object) -> None:
        """Unlike SIG_IGN, it is not inherited by a program that is started meanwhile."""

    previous = signal.signal(signal.SIGTERM, unwind)
    if hasattr(os, "register_at_fork"):
        _restore_in_forks(previous or signal.SIG_DFL, (unwind, ignore))


def sigterm_after(parent: int) -> None:
    """For Windows, where no other process can send this one SIGTERM."""

    def watch() -> None:
        outlive(parent)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, name="stepwire-parent", daemon=True).start()


def _restore_in_forks(previous: Any, ours: tuple[Any, ...]) -> None:
    # The signal is held back across the fork, or one that is sent at once would be lost.
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) in ours:  # an env may have set its own
            signal.signal(signal.SIGTERM, previous)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)


@cache
def machine() -> str:
    """Equal in two processes only if each can look the other up by its id. Empty if unknown."""
    return _process_lookup.machine()


def has_ended(its_machine: str, pid: int) -> bool:
    """True only if the process is known to be gone."""
    return bool(its_machine) and its_machine == machine() and _process_lookup.is_gone(pid)


def usable_cores() -> int:
    """The cores this process may run on, or fewer if a container limits its CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_cpu_quotas()]))


def _cpu_quotas() -> Iterator[int]:
    """In whole cores, of this process's control group and of each one above it.

    A container may see its own group at the top, under a path that only its host has.
    """
    try:
        groups = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        groups = ["0::/", "1:cpu:/"]
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if not controllers:  # version 2
            top, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no quota is "max" in version 2
                text = " ".join((top / group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:  # and -1 in version 1
                    yield quota // period


def move_to_core(number: int) -> None:
    """Move this thread to that one of its cores, counted round. It is free to move on."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [allowed[number % len(allowed)]])
            os.sched_setaffinity(0, allowed)
