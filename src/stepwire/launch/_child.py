"""The main program of a client that `Local` starts."""

import atexit
import os
import signal
import threading
import time

from stepwire._process import SIGTERM, unwind_on_sigterm
from stepwire.launch._jobs import GRACE, run_packed
from stepwire.launch._subprocess import is_orphan, outlive


def _follow(parent: int) -> None:
    """End with the trainer, even if it is killed and an env is stuck."""
    outlive(parent)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    _end_group(parent)


def _end_group(parent: int) -> None:
    """With the launcher gone, nobody else would end what the envs have started."""
    if os.getpgrp() == os.getpid() and is_orphan(parent):  # not in a fork of the client
        os.killpg(0, signal.SIGKILL)


def main(parent: int) -> int:
    with open(os.dup(0), "r+b") as channel:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        if os.name == "posix":
            atexit.register(_end_group, parent)
            threading.Thread(target=_follow, args=(parent,), daemon=True).start()
        try:
            unwind_on_sigterm()
            trouble = run_packed(channel.read())
            status = 1 if trouble else 0
        except SIGTERM:
            trouble, status = "its process was sent SIGTERM", 128 + signal.SIGTERM
        channel.seek(0, os.SEEK_END)
        channel.write(trouble.encode(errors="backslashreplace"))
    if status:  # the trainer hears of it by the exit, which an env's thread could put off for ever
        deadline = threading.Timer(GRACE, os._exit, [status])
        deadline.daemon = True
        deadline.start()
    return status
