"""The cores that a process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# The variables that limit the threads of numerical libraries.
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
