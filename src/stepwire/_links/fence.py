"""A memory fence, for processes that pass data through shared memory.

Python has none of its own, and ARM's CPUs reorder reads and writes.
"""

import threading
from collections.abc import Callable


def new_fence() -> Callable[[], object]:
    """On any CPU, no read or write before a call of it is overtaken by one after that call.

    It releases a lock and takes it again. Both happen in one call of C code, so that no signal can
    come between them. One thread at a time may use it.
    """
    lock = threading.Lock()
    lock.acquire()
    return zip(iter(lock.release, ...), iter(lock.acquire, ...), strict=False).__next__
