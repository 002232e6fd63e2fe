"""`Local`'s fleet: starts its processes, tells why one has ended, and ends them."""

import contextlib
import errno
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from stepwire._errors import BridgeError
from stepwire._subreaper import send_signal
from stepwire.launch import _board
from stepwire.launch._inheritance import Descriptors, Settings, flags_and_variables
from stepwire.launch._jobs import GRACE, Job, pack_jobs, wait_for_closing
from stepwire.launch._module_state import ModuleState
from stepwire.launch._parcel import Packer
from stepwire.launch._subprocess import command, under_subreaper

log = logging.getLogger("stepwire")

# Besides a link for each client: the server's own, and those for starting a process.
_SPARE_DESCRIPTORS = 4


class _Child:
    """Owns one client. On POSIX, `process` is the subreaper that it runs under."""

    def __init__(self, process: "subprocess.Popen[bytes]", report: _board.Report) -> None:
        self.process, self.report = process, report

    def has_ended(self) -> bool:
        if self.process.returncode is not None:
            return True
        if (code := self.process.poll()) is None:
            return False
        if sys.platform != "win32" and code < 0 and (pid := self.report.pid):
            send_signal(-pid, signal.SIGKILL)  # the subreaper itself may have been the victim
        return True

    def account(self) -> str:
        said, code = self.report.trouble, self.process.returncode
        if said or not code:
            return said
        if code < 0:
            return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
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


class Processes:
    """Owns a run's clients, and all that is needed to start a replacement as the first was."""

    def __init__(self, jobs: Sequence[Job], variables: Mapping[str, str]) -> None:
        flags, inherited = flags_and_variables()
        self._command = under_subreaper(command("_child", flags), GRACE)
        self._variables, self._folder = {**inherited, **variables}, os.getcwd()
        self._indices = {job.slots.start: index for index, job in enumerate(jobs)}
        self._turns = dict.fromkeys(self._indices, 0)
        self._latest: dict[int, _Child] = {}
        self._running: dict[int, _Child] = {}
        self._dying: list[_Child] = []
        self._warned_of_seeding = False
        self._uncarried: set[str] = set()
        self._resources = contextlib.ExitStack()
        try:
            with self._explaining():
                self._write_board(jobs)
                _check_room_for(len(jobs) + _SPARE_DESCRIPTORS, self._file.fileno())
            for first_slot in self._indices:
                self.restart(first_slot)
        except BaseException:
            self.stop(grace=0)
            raise

    def _write_board(self, jobs: Sequence[Job]) -> None:
        self._descriptors = self._resources.enter_context(contextlib.closing(Descriptors()))
        packer = Packer(self._descriptors.reduce)
        with self._descriptors.spawning():
            packed = pack_jobs(jobs, packer)
            settings = Settings(self._descriptors)
            state = ModuleState(packer)
            # A daemon could have no children. Each Process takes the trainer's next number.
            self._parts = [
                packer.add((settings, state, multiprocessing.Process(daemon=False), job))
                for job in packed
            ]
        self._file = self._resources.enter_context(_board.create(packer.parts, len(jobs)))
        self._reports = self._resources.enter_context(_board.map_reports(self._file, len(jobs)))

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
        if old := self._running.pop(first_slot, None):
            self._dying.append(old)
        predecessor = 0
        if (old := self._latest.get(first_slot)) and not old.has_ended():
            old.end(force=True)
            predecessor = old.process.pid
        self._turns[first_slot] += 1
        index, turn = self._indices[first_slot], self._turns[first_slot]
        report = _board.Report(self._reports, index, turn)
        with self._explaining():
            process = subprocess.Popen(
                [*self._command, *map(str, (index, self._parts[index], turn, predecessor))],
                stdin=self._file,
                env=self._variables,
                cwd=self._folder,
                pass_fds=self._descriptors.inherited,
            )
        self._running[first_slot] = self._latest[first_slot] = _Child(process, report)

    def exits(self) -> dict[int, str]:
        self._warn_of_seeding()
        self._warn_of_uncarried()
        self._dying = [child for child in self._dying if not child.has_ended()]
        found = {}
        for first_slot, child in list(self._running.items()):
            # One that has given its reason may take a while to exit, and nobody need wait for that.
            if child.has_ended() or child.report.trouble:
                found[first_slot] = child.account()
                self._dying.append(self._running.pop(first_slot))
        return found

    def _warn_of_seeding(self) -> None:
        seeders = (child.report.seeded for child in self._latest.values())
        if not self._warned_of_seeding and (seeder := next(filter(None, seeders), "")):
            self._warned_of_seeding = True
            log.warning(
                "Envs that share a process call %s, so they draw from one generator, and the run "
                "depends on the number of clients. Give Local as many clients as there are envs, "
                "or use each env's own np_random.",
                seeder,
            )

    def _warn_of_uncarried(self) -> None:
        lines = {line for child in self._latest.values() for line in child.report.uncarried}
        if new := sorted(lines - self._uncarried):
            self._uncarried |= lines
            log.warning(
                "The trainer's value of %s cannot be sent, so clients keep what their own import "
                "gave them. If the env needs it, set it in the env's factory.",
                " and of ".join(new),
            )

    def stop(self, closing: Collection[int] = (), grace: float = GRACE) -> None:
        running, self._running = self._running, {}
        children = [*running.values(), *self._dying]
        idle = {slot: child for slot, child in running.items() if slot in closing}
        try:
            wait_for_closing(lambda seconds: not _survivors(list(idle.values()), seconds))
            for slot, child in idle.items():
                if child.process.returncode:
                    log.warning("The client from slot %d did not close: %s", slot, child.account())
            for child in _survivors(children, grace):
                child.end(force=False)
            _survivors(children, grace)
            self._warn_of_seeding()
            self._warn_of_uncarried()
        finally:
            for child in children:
                child.end(force=True)
            _survivors(children, GRACE)
            self._latest, self._dying = {}, []
            self._resources.close()


def _check_room_for(count: int, descriptor: int) -> None:
    """Without a descriptor for its link, a client would wait in silence to be let in."""
    with contextlib.ExitStack() as copies:
        for _ in range(count):
            copies.callback(os.close, os.dup(descriptor))


def _survivors(children: list[_Child], patience: float) -> list[_Child]:
    """Wait until none has ended for `patience` seconds: hundreds take a while to exit."""
    deadline = time.monotonic() + patience
    while children and time.monotonic() < deadline:
        time.sleep(0.005)
        alive = [child for child in children if not child.has_ended()]
        if len(alive) < len(children):
            children, deadline = alive, time.monotonic() + patience
    return children
