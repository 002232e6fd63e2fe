"""The main program of a client that `Local` starts."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback

from stepwire._errors import BridgeError

_CHECK_EVERY = 0.5
_GRACE = 2.0


def _follow(parent: int) -> None:
    """End with the trainer, even if it is killed and an env is stuck."""
    while os.getppid() == parent:
        time.sleep(_CHECK_EVERY)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE)
    os.killpg(0, signal.SIGKILL)


def main() -> int:
    with open(os.dup(0), "r+b") as channel:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        parent, sys.path[:], work = pickle.load(channel)
        # The envs are closed on the way out. Only the launcher and `_follow` should send this.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if sys.platform != "win32":  # there, a parent's id outlives it
            threading.Thread(target=_follow, args=(parent,), daemon=True).start()
        try:
            pickle.loads(work).run()
        except Exception as error:
            said = str(error) if isinstance(error, BridgeError) else traceback.format_exc()
            channel.seek(0, os.SEEK_END)
            channel.write(said.strip().encode(errors="backslashreplace"))
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
