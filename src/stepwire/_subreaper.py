"""A small program that runs another, and then ends whatever that one has started.

It stands between a `CommandEnv` and bash, and between the trainer and each of `Local`'s clients.
It starts once for each command or client, so it imports little, and nothing of stepwire.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CHECK_EVERY = 0.25


def outlive(parent: int) -> None:
    """Return once this process's parent has ended. On Windows its id outlives it, so never."""
    while sys.platform == "win32" or os.getppid() == parent:
        time.sleep(_CHECK_EVERY)


def send_signal(target: int, number: int) -> None:
    """To a process, or to a group if negative. Either may have ended."""
    with contextlib.suppress(OSError):
        os.kill(target, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _adopt_orphans() -> None:
    """They become our children, even those that left the program's group, as daemons do."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _children() -> list[int]:
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        return []  # there is no /proc, or its ids are another namespace's
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _wait_and_clear(leader: int) -> int:
    """Wait for a group's leader, and end all that it leaves. Returns its code, as Popen's."""
    while (ended := os.wait())[0] != leader:
        pass
    send_signal(-leader, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # raised once none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    send_signal(child, signal.SIGKILL)
                os.wait()
    return os.waitstatus_to_exitcode(ended[1])


def run_script(script: int) -> int:
    """Run bash on the script in that descriptor, until it exits or our standard input closes.

    That closes when the env's time limit has passed, or the client has died.
    """
    _adopt_orphans()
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
        send_signal(-shell, signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: send_signal(-shell, signal.SIGKILL))
    threading.Thread(target=watch, daemon=True).start()
    code = _wait_and_clear(shell)
    return code if code >= 0 else 128 - code


def run_client(trainer: int, grace: float, command: list[str]) -> int:
    """Run a client, and end in the way that it did.

    SIGTERM and SIGINT are passed on to its group, and SIGALRM kills that. When the trainer has
    gone, the client gets SIGTERM, and is killed after `grace` seconds.
    """
    # Out of the trainer's group, Ctrl-C reaches only the trainer, which says stop. A session of its
    # own would do that too, but Linux schedules sessions apart, and then none yields to another.
    os.setpgid(0, 0)
    _adopt_orphans()
    passed_on = {
        signal.SIGTERM: signal.SIGTERM,
        signal.SIGINT: signal.SIGINT,
        signal.SIGALRM: signal.SIGKILL,
    }
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)  # until there is a group to send them to
    client = _start_bound_to_us(command)
    for number in passed_on:
        signal.signal(number, lambda got, _: send_signal(-client, passed_on[signal.Signals(got)]))

    def watch() -> None:
        outlive(trainer)
        send_signal(client, signal.SIGTERM)
        time.sleep(grace)
        send_signal(-client, signal.SIGKILL)

    # The thread keeps the signals blocked, so that they interrupt the wait below.
    threading.Thread(target=watch, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    code = _wait_and_clear(client)
    if code < 0:
        _die_of(-code)
    return code


def _start_bound_to_us(command: list[str]) -> int:
    """In a group of its own. On Linux it is killed if we are, so it never runs unwatched."""
    parent = os.getpid()
    if child := os.fork():
        with contextlib.suppress(OSError):  # it has done so itself
            os.setpgid(child, child)
        return child
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return os.execvp(command[0], command)


def _die_of(number: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the client's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


if __name__ == "__main__":
    sys.exit(run_script(int(sys.argv[1])))
