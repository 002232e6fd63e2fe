"""Memory that two processes share."""

import ctypes
import errno
import mmap
import os
import sys

from stepwire._links import forks

# Linux's own numbers. A Python that was built against an old libc, as conda's is, has no names for
# them and no `os.memfd_create`, although the machine that it runs on has the call.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2


def _anonymous_file() -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    fd: int = create(b"stepwire", _MFD_CLOEXEC | _MFD_ALLOW_SEALING) if create else -1
    if fd < 0:
        number = ctypes.get_errno() if create else errno.ENOSYS
        raise OSError(number, f"there is no shared memory ({os.strerror(number)})")
    return fd


def can_share_memory() -> bool:
    """False on any system but Linux, and in a sandbox that forbids the calls."""
    if sys.platform != "linux":
        return False
    try:
        Region.create().close()
    except OSError:
        return False
    return True


class Region:
    """An anonymous file, so there is no name to clean up and /dev/shm's size does not matter."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory: mmap.mmap | None = None

    @classmethod
    def create(cls) -> "Region":
        import fcntl

        fd = _anonymous_file()
        try:
            # Nobody can shrink it under a mapping, which would be a SIGBUS.
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
        except OSError:
            os.close(fd)
            raise
        return cls(fd)

    def reserve(self, size: int) -> None:
        """Commit the pages now, so that a lack of memory is an OSError here and not a SIGBUS."""
        os.posix_fallocate(self.fd, 0, size)

    @property
    def memory(self) -> mmap.mmap:
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, 0)
            forks.keep_private(self._memory, [])
        return self._memory

    def close(self) -> None:
        """The mapping lives on for as long as any array points into it."""
        self._memory = None
        os.close(self.fd)
