"""Real SIGINTs at chosen moments."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

from stepwire.server._interrupts import Interrupts
from tests.helpers.support import until


def interrupted_at(line, action, *arguments, times=1):
    """Run `action`, with SIGINT coming before the `line`-th line of Python that it runs.

    With 0, none comes. Returns whether it raised KeyboardInterrupt, and how many lines it ran.
    """
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        if event != "line" or count != line:
            return trace
        sys.settrace(None)
        count += 1
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return None

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        action(*arguments)
    except KeyboardInterrupt:
        return True, count
    finally:
        sys.settrace(before)
    assert not 0 < line <= count, "the signal was lost"
    return False, count


@contextlib.contextmanager
def ctrl_c_once(path):
    """SIGINT comes once a `Troubled` env has frozen at that path, and a bridge waits for it."""

    def press():
        until(Path(path).exists)
        # It may have frozen before the block has got as far as the call that is to be interrupted.
        until(lambda: isinstance(signal.getsignal(signal.SIGINT), Interrupts))
        os.kill(os.getpid(), signal.SIGINT)

    pressing = threading.Thread(target=press)
    pressing.start()
    try:
        yield
    finally:
        pressing.join()
