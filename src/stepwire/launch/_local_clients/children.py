"""A fleet of processes on this machine: tells why one has ended, replaces it, and ends them."""

import contextlib
import errno
import logging
import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Generic, TypeVar

from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, show_output
from stepwire._processes.supervisor import send_signal
from stepwire.launch._jobs import GRACE, wait_for_closing

log = logging.getLogger("stepwire")

# Besides those for each client: the server's own, and those for starting a process.
_SPARE_DESCRIPTORS = 4


class Child(ABC):
    """Owns one client. `process` is the subreaper that it runs under."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process

    @abstractmethod
    def client_pid(self) -> int:
        """Or 0, if it has not started."""

    def trouble(self) -> str:
        """Why it is ending, if it has said so."""
        return ""

    def has_ended(self) -> bool:
        if self.process.returncode is not None:
            return True
        if (code := self.process.poll()) is None:
            return False
        if sys.platform != "win32" and code < 0 and (pid := self.client_pid()):
            send_signal(-pid, signal.SIGKILL)  # the subreaper itself may have been the victim
        return True

    def account(self) -> str:
        said, code = self.trouble(), self.process.returncode
        if said or not code:
            return said
        if code < 0:
            return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
        if code >= 1 << 31:  # Windows' code for a crash, which is known by its hexadecimal form
            return f"its process exited with status 0x{code:X}"
        return f"its process exited with status {code}"

    def end(self, force: bool) -> None:
        """Signal it, and whatever it has started."""
        if self.has_ended():
            return
        if sys.platform == "win32":
            self.process.kill()
        else:
            send_signal(self.process.pid, signal.SIGALRM if force else signal.SIGTERM)
            send_signal(self.process.pid, signal.SIGCONT)


C = TypeVar("C", bound=Child)


class Children(Fleet, Generic[C]):
    """Owns a run's processes, from the first of each place to those that are still dying."""

    descriptors_each = 1  # its link

    def __init__(self, first_slots: Sequence[int]) -> None:
        self._indices = {first_slot: index for index, first_slot in enumerate(first_slots)}
        self._folder = os.getcwd()
        self._latest: dict[int, C] = {}
        self._running: dict[int, C] = {}
        self._dying: list[C] = []
        self._resources = contextlib.ExitStack()
        try:
            with self._explaining():
                self._prepare()
                _check_room_for(len(first_slots) * self.descriptors_each + _SPARE_DESCRIPTORS)
            for first_slot in first_slots:
                self.restart(first_slot)
        except BaseException:
            self.stop(grace=0)
            raise

    @abstractmethod
    def _prepare(self) -> None:
        """Make what all its processes need, and leave that to `_resources` to close."""

    @abstractmethod
    def _start(self, index: int, predecessor: int) -> C:
        """`predecessor` is the id of the process that had this place, or 0 if none is left."""

    def _report(self) -> None:
        """Log whatever the clients have let the trainer know."""

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = ""
            if error.errno in (errno.EMFILE, errno.ENFILE):
                advice = (
                    " The trainer has run out of file descriptors, and needs "
                    f"{self.descriptors_each} for each of its {len(self._indices)} clients. "
                    "Raise `ulimit -n`, or lower clients."
                )
            raise BridgeError(f"Cannot start a client process: {error}.{advice}") from None

    def restart(self, first_slot: int) -> None:
        if first_slot not in self._indices:
            raise BridgeError(
                f"The lost client from slot {first_slot} cannot be replaced, since the launcher "
                "started none there. A program must join with the STEPWIRE_FIRST_SLOT and "
                "STEPWIRE_NUM_ENVS that it is given."
            )
        if old := self._running.pop(first_slot, None):
            self._dying.append(old)
        predecessor = 0
        if (old := self._latest.get(first_slot)) and not old.has_ended():
            old.end(force=True)
            predecessor = old.process.pid
        with self._explaining():
            child = self._start(self._indices[first_slot], predecessor)
        self._running[first_slot] = self._latest[first_slot] = child

    def exits(self) -> dict[int, str]:
        self._report()
        self._dying = [child for child in self._dying if not child.has_ended()]
        found = {}
        for first_slot, child in list(self._running.items()):
            # One that has given its reason may take a while to exit, and nobody need wait for that.
            if child.has_ended() or child.trouble():
                found[first_slot] = child.account()
                self._dying.append(self._running.pop(first_slot))
        return found

    def stop(self, closing: Collection[int] = (), grace: float = GRACE) -> None:
        running, self._running = self._running, {}
        children = [*running.values(), *self._dying]
        idle = {slot: child for slot, child in running.items() if slot in closing}
        try:
            wait_for_closing(lambda seconds: not _survivors(list(idle.values()), seconds))
            for slot, child in idle.items():
                if child.process.returncode:
                    why = child.account() + show_output(self.output(slot))
                    log.warning("The client from slot %d did not close: %s", slot, why)
            for child in _survivors(children, grace):
                child.end(force=False)
            _survivors(children, grace)
            self._report()
        finally:
            for child in children:
                child.end(force=True)
            _survivors(children, GRACE)
            self._latest, self._dying = {}, []
            self._resources.close()


def _check_room_for(count: int) -> None:
    """Without a descriptor for its link, a client would wait in silence to be let in."""
    with contextlib.ExitStack() as copies:
        for _ in range(count):
            copies.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _survivors(children: list[C], patience: float) -> list[C]:
    """Wait until none has ended for `patience` seconds: hundreds take a while to exit."""
    deadline = time.monotonic() + patience
    while children and time.monotonic() < deadline:
        time.sleep(0.005)
        alive = [child for child in children if not child.has_ended()]
        if len(alive) < len(children):
            children, deadline = alive, time.monotonic() + patience
    return children
