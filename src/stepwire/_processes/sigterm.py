"""How a client ends on SIGTERM: by unwinding, so that its envs are closed."""

import os
import signal
import threading
from typing import Any, NoReturn

from stepwire._processes.lookup import outlive


class SIGTERM(SystemExit):
    """Unwinds a client, so that its envs are closed. The trainer is told its name."""


def unwind_on_sigterm() -> None:
    """In this process alone. A fork, such as an env's simulator, ends on SIGTERM as usual."""

    def unwind(number: int, frame: object) -> NoReturn:
        signal.signal(number, ignore)  # a second must not cut the closing short
        raise SIGTERM(128 + number)

    def ignore(number: int, frame: object) -> None:
        """Unlike SIG_IGN, it is not inherited by a program that is started meanwhile."""

    previous = signal.signal(signal.SIGTERM, unwind)
    if hasattr(os, "register_at_fork"):
        _restore_in_forks(previous or signal.SIG_DFL, (unwind, ignore))


def sigterm_after(parent: int) -> None:
    """For Windows, where no other process can send this one SIGTERM."""

    def watch() -> None:
        outlive(parent)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, name="stepwire-parent", daemon=True).start()


def _restore_in_forks(previous: Any, ours: tuple[Any, ...]) -> None:
    # The signal is held back across the fork, or one that is sent at once would be lost.
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) in ours:  # an env may have set its own
            signal.signal(signal.SIGTERM, previous)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)
