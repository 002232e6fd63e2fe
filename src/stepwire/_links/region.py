"""Memory that two processes share."""

import mmap
import os


class Region:
    """An anonymous file, so there is no name to clean up and /dev/shm's size does not matter."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory: mmap.mmap | None = None

    @classmethod
    def create(cls) -> "Region":
        import fcntl

        fd = os.memfd_create("stepwire", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        # Nobody can shrink it under a mapping, which would be a SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return cls(fd)

    def reserve(self, size: int) -> None:
        """Commit the pages now, so that a lack of memory is an OSError here and not a SIGBUS."""
        os.posix_fallocate(self.fd, 0, size)

    @property
    def memory(self) -> mmap.mmap:
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, 0)
        return self._memory

    def close(self) -> None:
        """The mapping lives on for as long as any array points into it."""
        self._memory = None
        os.close(self.fd)
