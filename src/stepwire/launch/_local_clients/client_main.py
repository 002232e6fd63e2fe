"""The main program of a client that `Local` starts."""

import mmap
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from functools import partial
from typing import NoReturn

from stepwire._links.poller import Poller
from stepwire._processes import lookup, sigterm
from stepwire.launch._jobs import GRACE, PackedJob, trouble_of
from stepwire.launch._local_clients import shared_file
from stepwire.launch._local_clients.edits import ImportRecord
from stepwire.launch._local_clients.seeding import SeedingWatch
from stepwire.launch._trainer_state.module_state import ModuleState
from stepwire.launch._trainer_state.packing import Unpacker

# How long a replacement waits for what the client before it had started to be gone.
_PREDECESSOR_ENDS_WITHIN = 10.0


def main(trainer: int) -> int:
    index, part, turn, predecessor = map(int, sys.argv[1:])
    with open(os.dup(0), "rb") as standard_input:  # to Windows' mmap, descriptor 0 means no file
        memory = mmap.mmap(standard_input.fileno(), 0)
    if sys.platform == "win32":
        sigterm.sigterm_after(trainer)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    report = shared_file.Report(memory, index, turn)
    report.pid = os.getpid()
    _wait_for_end(predecessor)
    unpacker = Unpacker(shared_file.read_parts(memory))
    settings, state, identity, job = unpacker.load(part)
    return int(settings.run_as(identity, partial(_work, job, state, unpacker, report)))


def _wait_for_end(pid: int) -> None:
    """Until then, its simulators may hold the ports and files that ours need."""
    machine, deadline = lookup.machine(), time.monotonic() + _PREDECESSOR_ENDS_WITHIN
    while pid and machine and not lookup.has_ended(machine, pid) and time.monotonic() < deadline:
        time.sleep(0.005)


def _work(
    job: PackedJob, state: ModuleState, unpacker: Unpacker, report: shared_file.Report
) -> None:
    pid = os.getpid()
    try:
        sigterm.unwind_on_sigterm()
        trouble, status = trouble_of(partial(_serve, job, state, unpacker, report)), 1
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
    report.trouble = report.trouble or trouble
    deadline = threading.Timer(GRACE, os._exit, [status])  # an env's thread could last for ever
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


def _serve(
    packed: PackedJob, state: ModuleState, unpacker: Unpacker, report: shared_file.Report
) -> None:
    def stop_for_edit(path: str) -> NoReturn:
        # Reported at once, since the importer may catch whatever is raised.
        report.trouble = (
            f"{path} has changed since the run began, so a replacement would run other code than "
            "the client before it. Leave the env's files as they are during a run, or run a copy."
        )
        sys.exit(1)

    os.environ.update(packed.bare.environ)  # the trainer's PYTHON variables have been put back
    ImportRecord(report.imports, stop_for_edit).install()
    state.install(unpacker, report.add_uncarried)
    job = packed.unpack(unpacker)
    if len(job.slots) > 1:
        job = replace(job, env=SeedingWatch(partial(setattr, report, "seeded")).watching(job.env))
    Poller.home_core = job.home_core
    job.run()
