"""Close the bridges in RLinf's workers when the training script ends.

RLinf never closes an env, and Ray ends a worker without running any more Python in it, so
clients could not tell a finished run from a crash. Each bridge therefore keeps a key in Ray's
key-value store. The script changes those keys on its way out and waits for the bridges to close
and delete them. A call to the worker would not do: an interrupted run leaves it busy.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 15.0


def close_with_script(close: Callable[[], None], closed: threading.Event) -> None:
    """In a Ray worker, call `close` when the script ends, unless `closed` is set first."""
    if (found := _store()) is None:
        return
    store, prefix = found
    key = prefix + uuid.uuid4().hex
    store._internal_kv_put(key, b"open")

    def watch() -> None:
        # Ray's errors here mean that it is going down, and this process with it.
        with contextlib.suppress(Exception):
            while not closed.wait(_POLL_SECONDS) and store._internal_kv_get(key) == b"open":
                pass
        close()
        with contextlib.suppress(Exception):
            store._internal_kv_del(key)

    threading.Thread(target=watch, name="stepwire-rlinf-watch", daemon=True).start()


@functools.cache
def close_at_exit() -> None:
    """Have every client told to stop when this training script ends or is interrupted.

    `register()` and the patch call it for you. In one of RLinf's workers it does nothing.
    """
    if "WORKER_NAME" not in os.environ:
        # A thread that outlives the main one runs before any atexit handler, Ray's included.
        threading.Thread(target=_close_after_main, name="stepwire-rlinf-exit", daemon=False).start()


def _close_after_main() -> None:
    threading.main_thread().join()
    found, ray = _store(), sys.modules.get("ray")
    # Any of Ray's helpers may import the patched module, and its end is not the script's.
    if not found or not ray or ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return
    store, prefix = found
    deadline = time.monotonic() + _PATIENCE_SECONDS
    asked: set[bytes] = set()
    while (keys := set(store._internal_kv_list(prefix))) and time.monotonic() < deadline:
        for key in keys - asked:
            store._internal_kv_put(key, b"close")
        asked |= keys
        time.sleep(_POLL_SECONDS)


def _store() -> tuple[Any, str] | None:
    """Ray's key-value store and this run's prefix in it, if this process is part of a run."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    from ray.experimental import internal_kv

    return internal_kv, f"stepwire/{ray.get_runtime_context().get_job_id()}/"
