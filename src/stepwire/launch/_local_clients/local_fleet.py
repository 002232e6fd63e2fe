"""`Local`'s fleets: give their processes their work, and have a template fork them."""

import contextlib
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from functools import partial

from stepwire._errors import BridgeError
from stepwire._launcher import Share
from stepwire._processes.children import Child, Program, Spawned
from stepwire._processes.command_lines import command
from stepwire._processes.template import Template
from stepwire.launch._jobs import Job, pack_jobs
from stepwire.launch._local_clients import last_words, template_main
from stepwire.launch._local_clients.client_main import Inheritance, Plan
from stepwire.launch._local_clients.console import Console
from stepwire.launch._local_clients.coverage_data import CoverageData
from stepwire.launch._local_clients.inheritance import (
    Descriptors,
    ProcessSettings,
    flags_and_variables,
)
from stepwire.launch._process_fleet import ProcessFleet
from stepwire.launch._trainer_state.generators import Generators
from stepwire.launch._trainer_state.module_state import ModuleState
from stepwire.launch._trainer_state.packing import Packer

# On macOS, a fork of a process that has imported numpy can crash in the system's libraries.
HAS_SAFE_FORK = sys.platform == "linux"


class _LocalFleet(ProcessFleet):
    """Owns all that is needed to start a replacement as the first client was started."""

    def __init__(self, jobs: Sequence[Job], variables: Mapping[str, str]) -> None:
        self._jobs, self._variables = jobs, variables
        super().__init__([job.slots.start for job in jobs])

    def _plans(self) -> list[Plan]:
        closing = self._resources.enter_context
        self._descriptors = closing(contextlib.closing(Descriptors()))
        self._console = closing(contextlib.closing(Console()))
        coverage = closing(contextlib.closing(CoverageData()))
        shared = self._descriptors.sentinel(), self._console.address, coverage.settings
        # A daemon could have no children. Each Process takes the trainer's next number.
        return [Plan(multiprocessing.Process(daemon=False), *shared) for _ in self._jobs]

    def _trouble(self, child: Child) -> str:
        return last_words.text_of(child.report.words)

    def start_error(self, first_slot: int, message: str) -> BridgeError:
        job, child = self._jobs[self._indices[first_slot]], self._latest[first_slot]
        return last_words.error_of(child.report.words, bool(job.secret), message, job.slots)

    def is_being_debugged(self) -> bool:
        return self._console.is_taken()


class ForksOfTrainer(_LocalFleet):
    """Its template is a fork of the trainer, so nothing needs to be carried."""

    def _prepare(self) -> None:
        plans = self._plans()
        self._places.write([])
        parts = self._places.file.fileno(), self._descriptors, self._variables, self._jobs, plans
        self._template = Template.of_this_process(partial(template_main.as_fork, *parts))
        self._resources.callback(self._template.close)

    def _start(self, index: int) -> Child:
        if self._template.process.poll() is not None:
            raise BridgeError(
                "A lost client cannot be replaced, since the fork of the trainer from which the "
                "clients come has been killed, and the trainer has changed since it was made."
            )
        return self._template.start(self._places, index)


class FreshClients(_LocalFleet):
    """Its clients come from fresh interpreters, and are given what they need of the trainer."""

    def __init__(
        self, jobs: Sequence[Job], variables: Mapping[str, str], module_values: bool
    ) -> None:
        self._flags, inherited = flags_and_variables()
        self._module_values = module_values
        self._templates: dict[frozenset[tuple[str, str]], Template] = {}
        super().__init__(jobs, {**inherited, **variables})

    def _prepare(self) -> None:
        jobs, plans = self._jobs, self._plans()
        packer = Packer(self._descriptors.reduce)
        alone = command("_local_clients.client_main", self._flags)
        for job in jobs:
            packer.add_bytes(
                Program(alone[0], alone, {**self._variables, **job.environ}, False).pack()
            )
        with self._descriptors.spawning():
            packed = pack_jobs(jobs, packer)
            inheritance = Inheritance(ProcessSettings(self._descriptors), Generators())
        if HAS_SAFE_FORK:  # they import their libraries while the modules are recorded
            self._command = command("_local_clients.template_main", self._flags, collects=False)
            self._command += template_main.worth_importing(packer.mentioned)
            for job in jobs:
                self._template_of(job)
        in_jobs = packer.seen.copy()
        state, recorder = ModuleState.record(packer) if self._module_values else (None, None)
        with self._descriptors.spawning():
            if recorder and recorder.has_any(in_jobs):
                packer.refer = recorder.reference_to
                packed = pack_jobs(jobs, packer)
                packer.refer = lambda _: None
            parts = [packer.add((p, inheritance, j)) for p, j in zip(plans, packed, strict=True)]
        packer.add((state, parts))
        self._places.write(packer.parts)

    def _template_of(self, job: Job) -> Template:
        """Libraries read variables as they are imported, so each `environ` has its own."""
        key = _chosen_variables(job)
        if key not in self._templates or self._templates[key].process.poll() is not None:
            is_shared = sum(_chosen_variables(each) == key for each in self._jobs) > 1
            self._templates[key] = Template.fresh(
                self._command,
                self._descriptors.inherited,
                stdin=self._places.file,
                env={**self._variables, **(dict(key) if is_shared else job.environ)},
                cwd=self._folder,
            )
            self._resources.callback(self._templates[key].close)
        return self._templates[key]

    def _start(self, index: int) -> Child:
        if HAS_SAFE_FORK:
            return self._template_of(self._jobs[index]).start(self._places, index)
        return Spawned(self._places, index, cwd=self._folder, pass_fds=self._descriptors.inherited)


def _chosen_variables(job: Job) -> frozenset[tuple[str, str]]:
    """Without those that only say which client it is."""
    return frozenset(item for item in job.environ.items() if item[0] not in Share(0, 0, 0).environ)
