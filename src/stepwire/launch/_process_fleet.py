"""A fleet of processes on this machine: tells why one has ended, replaces it, and ends them."""

import contextlib
import errno
import logging
import os
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence

from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, show_output
from stepwire._processes.children import GRACE, Child, Places, end_all, survivors
from stepwire.launch._jobs import wait_for_closing

log = logging.getLogger("stepwire")

# Besides one for each client's link: the server's own, and those for starting a process.
_SPARE_DESCRIPTORS = 4


class ProcessFleet(Fleet):
    """Owns a run's processes, from the first of each place to those that are still dying."""

    def __init__(self, first_slots: Sequence[int]) -> None:
        self._indices = {first_slot: index for index, first_slot in enumerate(first_slots)}
        self._folder = os.getcwd()
        self._latest: dict[int, Child] = {}
        self._running: dict[int, Child] = {}
        self._dying: list[Child] = []
        self._resources = contextlib.ExitStack()
        try:
            with self._explaining():
                self._places = Places(len(first_slots))
                self._resources.callback(self._places.close)
                self._prepare()
                _check_room_for(len(first_slots) + _SPARE_DESCRIPTORS)
            for first_slot in first_slots:
                self.restart(first_slot)
        except BaseException:
            self.terminate()
            raise

    @abstractmethod
    def _prepare(self) -> None:
        """Write the board's parts and make what else is needed, for `_resources` to close."""

    @abstractmethod
    def _start(self, index: int) -> Child: ...

    def _trouble(self, child: Child) -> str:
        """Why it is ending, if it has said so."""
        return ""

    def _report(self) -> None:
        """Log whatever the clients have let the trainer know."""

    def _account(self, child: Child) -> str:
        return self._trouble(child) or (f"its process {child.fate()}" if child.code else "")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = ""
            if error.errno in (errno.EMFILE, errno.ENFILE):
                advice = (
                    " The trainer has run out of file descriptors, and needs one for each of its "
                    f"{len(self._indices)} clients. Raise `ulimit -n`, or lower clients."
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
        if old := self._latest.get(first_slot):
            old.end(force=True)
        with self._explaining():
            child = self._start(self._indices[first_slot])
        self._running[first_slot] = self._latest[first_slot] = child

    def exits(self) -> dict[int, str]:
        self._report()
        self._dying = [child for child in self._dying if not child.has_ended()]
        found = {}
        for first_slot, child in list(self._running.items()):
            # One that has given its reason may take a while to exit, and nobody need wait for that.
            if child.has_ended() or self._trouble(child):
                found[first_slot] = self._account(child)
                self._dying.append(self._running.pop(first_slot))
        return found

    def stop(self, closing: Collection[int] = ()) -> None:
        idle = {slot: child for slot, child in self._running.items() if slot in closing}
        try:
            wait_for_closing(lambda seconds: not survivors(list(idle.values()), seconds))
            for slot, child in idle.items():
                if child.code:
                    why = self._account(child) + show_output(self.output(slot))
                    log.warning("The client from slot %d did not close: %s", slot, why)
            end_all(survivors([*self._running.values(), *self._dying], GRACE), GRACE)
            self._report()
        finally:
            self.terminate()

    def terminate(self) -> None:
        children = [*self._running.values(), *self._dying]
        self._latest, self._running, self._dying = {}, {}, []
        with self._resources:
            end_all([child for child in children if not child.has_ended()], 0)


def _check_room_for(count: int) -> None:
    """Without a descriptor for its link, a client would wait in silence to be let in."""
    with contextlib.ExitStack() as copies:
        for _ in range(count):
            copies.callback(os.close, os.open(os.devnull, os.O_RDONLY))
