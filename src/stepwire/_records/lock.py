"""A lock on an open file that keeps out other writers, not readers, and dies with its process."""

import io
import logging
import os
import sys
import weakref

if sys.platform == "win32":
    import msvcrt

    def _set(file: io.FileIO, locked: bool) -> None:
        # Windows bars readers from a locked range, so lock a byte that no log will reach.
        file.seek(1 << 40)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        finally:
            file.seek(0, os.SEEK_END)

else:
    import fcntl

    def _set(file: io.FileIO, locked: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)

    def _close_inherited() -> None:
        # A forked child shares the lock, and would keep it after its parent was killed.
        for file in list(_held):
            file.close()

    os.register_at_fork(after_in_child=_close_inherited)

_held: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


def acquire(file: io.FileIO, what: str) -> bool:
    """False if someone else has the lock."""
    try:
        _set(file, True)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks. That should not stop a run.
        logging.getLogger("stepwire").warning(
            "Cannot lock the %s: %s. Make sure that no other run writes to it.",
            what,
            error.strerror,
        )
        return True
    _held.add(file)
    return True


def release(file: io.FileIO) -> None:
    """Closing would not do: a child forked outside Python may still hold the descriptor."""
    if file in _held:
        _held.discard(file)
        _set(file, False)
