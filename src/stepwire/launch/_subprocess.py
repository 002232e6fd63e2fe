"""Starts one of this package's programs as a child of the trainer, which it can watch."""

import os
import sys
import time

_CHECK_EVERY = 0.25


def command(module: str) -> list[str]:
    """Runs the module's `main(trainer's pid)`.

    Unlike `-m`, it finds stepwire and all else on the trainer's own path, and only there.
    """
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from stepwire.launch.{module} import main; sys.exit(main({os.getpid()}))"
    )
    return [sys.executable, "-c", program, *map(str, sys.path)]


def is_orphan(parent: int) -> bool:
    return sys.platform != "win32" and os.getppid() != parent  # there, the id outlives it


def outlive(parent: int) -> None:
    while not is_orphan(parent):
        time.sleep(_CHECK_EVERY)
