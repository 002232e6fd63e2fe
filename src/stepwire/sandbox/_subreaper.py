"""The program between a `CommandEnv` and bash. It ends whatever the command started.

It does so when bash exits, or when its own standard input closes: the env's time limit has passed,
or the client has died. It starts once for each command, so it imports little.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        return []  # there is no /proc, or its ids are another namespace's
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _kill(target: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(target, signal.SIGKILL)


def main(script: int) -> int:
    if sys.platform == "linux":
        # Orphans become our children, even those that left the shell's group, as daemons do.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.set_inheritable(script, False)
    shell = os.posix_spawnp(
        "bash",
        ["bash", "-c", 'eval "$(cat)"'],  # which leaves the command an empty standard input
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, script, 0)],
        setpgroup=0,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores them
    )

    def watch() -> None:
        os.read(0, 1)
        _kill(-shell)

    signal.signal(signal.SIGTERM, lambda *_: _kill(-shell))
    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != shell:
        pass
    _kill(-shell)
    with contextlib.suppress(ChildProcessError):  # raised once none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    _kill(child)
                os.wait()
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
