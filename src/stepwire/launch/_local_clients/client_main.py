"""The life of a client that `Local` starts."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from stepwire._processes import sigterm
from stepwire._processes.board import Board, Report
from stepwire._processes.children import GRACE
from stepwire.launch._jobs import Job, trouble_of
from stepwire.launch._local_clients import last_words
from stepwire.launch._local_clients.console import ConsoleAddress
from stepwire.launch._local_clients.coverage_data import CoverageSettings, measuring
from stepwire.launch._local_clients.edits import ImportRecord
from stepwire.launch._local_clients.inheritance import ProcessSettings
from stepwire.launch._local_clients.remote_console import RemoteConsole
from stepwire.launch._local_clients.shared_seeds import SeedingWatch
from stepwire.launch._trainer_state.generators import Generators
from stepwire.launch._trainer_state.module_state import ModuleCarrier
from stepwire.launch._trainer_state.packing import Unpacker


@dataclass(frozen=True)
class Plan:
    """What a client needs besides its job, however it is started."""

    identity: multiprocessing.Process
    sentinel: int | None
    console: ConsoleAddress
    coverage: CoverageSettings | None


@dataclass(frozen=True)
class Inheritance:
    """What a fork of the trainer would have by itself."""

    settings: ProcessSettings
    generators: Generators


def main(trainer: int) -> int:
    """For a client that is a fresh interpreter. Its arguments are its place and turn."""
    board = Board(take_standard_input())
    if sys.platform == "win32":
        sigterm.sigterm_after(trainer)
    return Cargo(board).run(Report(board, *map(int, sys.argv[1:])), forked=False)


def take_standard_input() -> int:
    """Returns the board's descriptor. To Windows' mmap, descriptor 0 would mean no file."""
    descriptor = os.dup(0)
    close_standard_input()
    return descriptor


def close_standard_input() -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


class Cargo:
    """Owns what has been loaded of the board's parts. Making it runs no code of the user's."""

    def __init__(self, board: Board) -> None:
        self._unpacker = Unpacker(board.parts())
        state, self._parts = self._unpacker.load(-1)
        self.carrier = state and ModuleCarrier(state, self._unpacker)

    def run(self, report: Report, forked: bool) -> int:
        plan, inheritance, packed = self._unpacker.load(self._parts[report.place])
        inheritance.settings.install()

        def unpack() -> Job:
            inheritance.generators.install(packed.bare.slots.start)
            if self.carrier:
                self.carrier.install(partial(_stop_for_values, report))
            job: Job = packed.unpack(self._unpacker)
            if self.carrier:
                self.carrier.adopt_script()
            return job

        return run(plan, report, packed.bare.environ, unpack, forked)


def run(
    plan: Plan, report: Report, environ: Mapping[str, str], job: Callable[[], Job], forked: bool
) -> int:
    """Serve the job as that process of `multiprocessing`'s, and clean up as one does."""

    def serve() -> None:
        os.environ.update(environ)
        console = RemoteConsole(plan.console)
        console.install()
        with measuring(plan.coverage):
            ImportRecord(report.spare, partial(stop_for_edit, report)).install(forked)
            _serve(job(), console)

    plan.identity._target = partial(work, serve, report)  # type: ignore[attr-defined]
    return int(plan.identity._bootstrap(plan.sentinel))  # type: ignore[attr-defined]


def _serve(job: Job, console: RemoteConsole) -> None:
    def warn(seeder: str) -> None:
        console.warn_once(
            f"Envs that share a process call {seeder}, so they draw from one generator, and the "
            "run depends on the number of clients. Give Local as many clients as there are envs, "
            "or use each env's own np_random."
        )

    if len(job.slots) > 1:
        job = replace(job, env=SeedingWatch(warn).watching(job.env))
    job.run()


def work(serve: Callable[[], None], report: Report) -> None:
    """Serve, and leave last words in the report if that fails."""
    pid, raised = os.getpid(), list[Exception]()
    try:
        sigterm.unwind_on_sigterm()
        trouble, status = trouble_of(serve, raised.append), 1
    except sigterm.SIGTERM:
        trouble, status = "its process was sent SIGTERM", 128 + signal.SIGTERM
    except (SystemExit, KeyboardInterrupt):
        if os.getpid() != pid:  # an env's fork, which ends as it chose to
            raise
        trouble, status = traceback.format_exc().strip(), 1
    if not trouble:
        return
    if os.getpid() != pid:
        sys.exit(trouble)
    _stop(report, trouble, status, *raised)


def _stop(
    report: Report, trouble: str, status: int = 1, error: Exception | None = None
) -> NoReturn:
    """It is reported at once, since an importer may catch whatever is raised."""
    report.words = report.words or last_words.pack(trouble, error)
    deadline = threading.Timer(GRACE, os._exit, [status])  # an env's thread could last for ever
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


def stop_for_edit(report: Report, path: str) -> NoReturn:
    _stop(
        report,
        f"{path} has changed since the run began, so a replacement would run other code than the "
        "client before it. Leave the env's files as they are during a run, or run a copy.",
    )


def _stop_for_values(report: Report, names: str) -> NoReturn:
    _stop(
        report,
        f"it cannot be given the trainer's value of {names}, so its run could differ. If the env "
        "needs that, set it in the env's factory and not in the script, or pass "
        "start_method='fork'. Local(..., module_values=False) carries no values at all.",
    )
