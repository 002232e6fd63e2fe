"""A small program that runs another, and then ends whatever that one has started.

It stands between a `CommandEnv` and bash, and between the trainer and each client of `Local` or
`Command`. It starts once for each of them, so it imports little, and nothing of stepwire.
"""

import contextlib
import ctypes
import marshal
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CHECK_EVERY = 0.25
# The file of a program's output begins with its id, and then has at most this much of the end.
PID_BYTES, OUTPUT_BYTES = 16, 16 << 10


def outlive(parent: int) -> None:
    """Return once this process's parent has ended."""
    while os.getppid() == parent:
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
    """Run one of `Local`'s clients, and end in the way that it did."""
    return _end_as(_supervise(trainer, grace, lambda: os.execvp(command[0], command)))


def run_program(trainer: int, grace: float, words: list[str]) -> int:
    """Run one of `Command`'s clients, and end in the way that it did.

    Standard input is a file of every client's path, arguments and variables, of which `words` has
    an index. Those variables might not suit this Python. Standard output is a file too, which is
    given the end of the program's output, so that no flood fills a disk or keeps the trainer busy.
    """
    import fcntl

    index = int(words[0])
    path, arguments, variables = marshal.loads(os.pread(0, os.fstat(0).st_size, 0))[index]
    # Held until this process ends. So a replacement waits until the ports and files are free.
    fcntl.lockf(0, fcntl.LOCK_EX, 1, index)
    reading, writing = os.pipe()

    def become_program() -> None:
        os.pwrite(1, b"%d" % os.getpid(), 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(path, arguments, variables)
        except OSError as error:
            advice = "It must be built for this machine, or begin with #! and a program that exists"
            os.write(2, os.fsencode(f"Cannot run {path}: {error.strerror}. {advice}."))
            os._exit(126)

    def keep_end() -> None:
        end = b""
        while data := os.read(reading, 1 << 16):
            end = (end + data)[-OUTPUT_BYTES:]
            with contextlib.suppress(OSError):  # a full disk must not block the program
                os.pwrite(1, end, PID_BYTES)

    keeper = threading.Thread(target=keep_end, daemon=True)
    code = _supervise(trainer, grace, become_program, keeper)
    os.close(writing)
    keeper.join(grace)
    return _end_as(code)


def _supervise(
    trainer: int, grace: float, execute: Callable[[], object], *threads: threading.Thread
) -> int:
    """Fork a client, start the threads, and return its code once all that it started has ended.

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
    client = _start_bound_to_us(execute)
    for number in passed_on:
        signal.signal(number, lambda got, _: send_signal(-client, passed_on[signal.Signals(got)]))

    def watch() -> None:
        outlive(trainer)
        send_signal(client, signal.SIGTERM)
        time.sleep(grace)
        send_signal(-client, signal.SIGKILL)

    # The threads keep the signals blocked, so that they interrupt the wait below.
    for thread in (threading.Thread(target=watch, daemon=True), *threads):
        thread.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    return _wait_and_clear(client)


def _start_bound_to_us(execute: Callable[[], object]) -> int:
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
    execute()
    os._exit(1)


def _end_as(code: int) -> int:
    """Die of the signal that the client died of, or else return its status."""
    if code >= 0:
        return code
    import resource

    number = -code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the client's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number


if __name__ == "__main__":
    sys.exit(run_script(int(sys.argv[1])))
