"""`Local`'s fleet: gives its processes their work, and reads their reports."""

import contextlib
import logging
import multiprocessing
import subprocess
from collections.abc import Mapping, Sequence

from stepwire._processes.command_lines import command, under_subreaper
from stepwire.launch._jobs import GRACE, Job, pack_jobs
from stepwire.launch._local_clients import shared_file
from stepwire.launch._local_clients.children import Child, Children
from stepwire.launch._local_clients.inheritance import (
    Descriptors,
    ProcessSettings,
    flags_and_variables,
)
from stepwire.launch._trainer_state.module_state import ModuleState
from stepwire.launch._trainer_state.packing import Packer

log = logging.getLogger("stepwire")


class _ReportingChild(Child):
    """A client that tells its id and its trouble through the shared file."""

    def __init__(self, process: "subprocess.Popen[bytes]", report: shared_file.Report) -> None:
        super().__init__(process)
        self.report = report

    def client_pid(self) -> int:
        return self.report.pid

    def trouble(self) -> str:
        return self.report.trouble


class Processes(Children[_ReportingChild]):
    """Owns all that is needed to start a replacement as the first client was started."""

    def __init__(self, jobs: Sequence[Job], variables: Mapping[str, str]) -> None:
        flags, inherited = flags_and_variables()
        self._command = under_subreaper(command("_local_clients.client_main", flags), GRACE)
        self._jobs, self._variables = jobs, {**inherited, **variables}
        self._turns = [0] * len(jobs)
        self._warned_of_seeding = False
        self._uncarried: set[str] = set()
        super().__init__([job.slots.start for job in jobs])

    def _prepare(self) -> None:
        jobs = self._jobs
        self._descriptors = self._resources.enter_context(contextlib.closing(Descriptors()))
        packer = Packer(self._descriptors.reduce)
        with self._descriptors.spawning():
            packed = pack_jobs(jobs, packer)
            settings = ProcessSettings(self._descriptors)
            state = ModuleState(packer)
            # A daemon could have no children. Each Process takes the trainer's next number.
            self._parts = [
                packer.add((settings, state, multiprocessing.Process(daemon=False), job))
                for job in packed
            ]
        self._file = self._resources.enter_context(shared_file.create(packer.parts, len(jobs)))
        self._reports = self._resources.enter_context(
            shared_file.map_reports(self._file, len(jobs))
        )

    def _start(self, index: int, predecessor: int) -> _ReportingChild:
        self._turns[index] += 1
        turn = self._turns[index]
        process = subprocess.Popen(
            [*self._command, *map(str, (index, self._parts[index], turn, predecessor))],
            stdin=self._file,
            env={**self._variables, **self._jobs[index].environ},
            cwd=self._folder,
            pass_fds=self._descriptors.inherited,
        )
        return _ReportingChild(process, shared_file.Report(self._reports, index, turn))

    def _report(self) -> None:
        self._warn_of_seeding()
        self._warn_of_uncarried()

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
