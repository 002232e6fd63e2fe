"""The owner's side of supervised processes: starts them, tells their fate, and ends them."""

import marshal
import os
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwire._processes import board, command_lines
from stepwire._processes.board import Board, Report
from stepwire._processes.supervisor import send_signal

# How long a child that has been told to stop gets if it was busy, and so may be stuck.
GRACE = 2.0


class Program(NamedTuple):
    """What a supervisor runs. One whose output is not kept gets the board, its place and turn."""

    path: str
    arguments: list[str]
    variables: dict[str, str]
    keeps_output: bool = True

    def pack(self) -> bytes:
        """As the part that has its place's number."""
        return marshal.dumps(tuple(self))


class Places:
    """Owns a board, and counts the children that each of its places has had."""

    def __init__(self, count: int) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._turns = [0] * count
        self.file.truncate(board.room_for(count))
        self._board = Board(self.file.fileno())

    def write(self, parts: Sequence[bytes]) -> None:
        """Once, and before any child starts."""
        self.file.seek(0, os.SEEK_END)
        self.file.writelines(board.packed(parts, len(self._turns)))
        self.file.flush()

    def next_report(self, place: int) -> Report:
        self._turns[place] += 1
        report = Report(self._board, place, self._turns[place])
        report.is_wanted = True
        return report

    def forget(self, place: int) -> None:
        """Clear what the children of an empty place have left to each other."""
        with Report(self._board, place, 0).spare as spare:
            spare[:] = bytes(len(spare))

    def close(self) -> None:
        self._board.memory.close()
        self.file.close()


class Child(ABC):
    """Owns one supervised process."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.code: int | None = None  # as Popen's, once `has_ended` has found it

    @abstractmethod
    def _supervisors_code(self) -> int | None:
        """None while the supervisor runs, or has yet to start."""

    @abstractmethod
    def _signal(self, force: bool) -> None: ...

    def has_ended(self) -> bool:
        if self.code is None and (code := self._supervisors_code()) is not None:
            reported = self.report.code
            self.code = code if reported is None else reported
            if reported is None and (pid := self.report.pid):  # the supervisor was the victim
                send_signal(-pid, signal.SIGKILL)
        return self.code is not None

    def fate(self) -> str:
        """How it has ended, as in "exited with status 3"."""
        code = self.code or 0
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code >= 1 << 31:  # Windows' code for a crash, which is known by its hexadecimal form
            return f"exited with status 0x{code:X}"
        return f"exited with status {code}"

    def words(self) -> str:
        """The end of its output, or why it is ending. It is not yet safe to show."""
        return self.report.words.decode(errors="replace")

    def end(self, force: bool) -> None:
        """Signal it, and whatever it has started."""
        self.report.is_wanted = False
        if not self.has_ended():
            self._signal(force)


def signal_supervisor(pid: int, force: bool) -> None:
    send_signal(pid, signal.SIGALRM if force else signal.SIGTERM)
    send_signal(pid, signal.SIGCONT)


class Spawned(Child):
    """Runs its place's `Program`, under a supervisor that is a new interpreter."""

    def __init__(self, places: Places, place: int, **options: Any) -> None:
        """`options` are Popen's."""
        super().__init__(places.next_report(place))
        command = command_lines.supervisor("run_program", GRACE)
        self._process = subprocess.Popen(
            [*command, str(place), str(self.report.turn)], stdin=places.file, **options
        )

    def _supervisors_code(self) -> int | None:
        return self._process.poll()

    def _signal(self, force: bool) -> None:
        if sys.platform == "win32":
            self._process.kill()
            survivors([self], GRACE)  # no lock there makes its replacement wait
        else:
            signal_supervisor(self._process.pid, force)


def survivors(children: list[Child], patience: float) -> list[Child]:
    """Wait until none has ended for `patience` seconds: hundreds take a while to exit."""
    deadline = time.monotonic() + patience
    while children and time.monotonic() < deadline:
        time.sleep(0.002)
        alive = [child for child in children if not child.has_ended()]
        if len(alive) < len(children):
            children, deadline = alive, time.monotonic() + patience
    return children


def end_all(children: list[Child], grace: float) -> None:
    """With SIGTERM, and after `grace` seconds by force."""
    try:
        for child in children:
            child.end(force=False)
        survivors(children, grace)
    finally:
        for child in children:
            child.end(force=True)
        survivors(children, GRACE)
