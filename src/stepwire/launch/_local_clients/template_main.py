"""The main program of a template, from which `Local`'s clients are forked."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType

from stepwire._processes import template
from stepwire._processes.board import Board
from stepwire.launch._jobs import Job
from stepwire.launch._local_clients import client_main
from stepwire.launch._local_clients.client_main import Cargo, Plan
from stepwire.launch._local_clients.inheritance import Descriptors
from stepwire.launch._trainer_state.modules import own_modules

# Slow to import, and known to start no thread and to open no device as they are.
_LIBRARIES = ("torch", "stable_baselines3")


def worth_importing(words: set[str]) -> list[str]:
    """The libraries that factories with these words in them will import.

    This only guesses, since a client imports for itself whatever its template lacks.
    """
    own = own_modules()
    reached = [name for name in own if words.issuperset(name.split("."))]
    packages = set(words)
    for name in reached:
        for value in list(vars(sys.modules[name]).values()):
            is_defined = type(value) is FunctionType or issubclass(type(value), type)
            if not is_defined and type(value) is not ModuleType:
                continue
            home = str(value.__module__ if is_defined else value.__name__)
            packages.add(home.partition(".")[0])
            if home in own and home not in reached and not home.startswith(f"{name}."):
                reached.append(home)
    return [name for name in _LIBRARIES if name in packages and name in sys.modules.keys() - own]


def main(trainer: int) -> int:
    """For a fresh interpreter. Its arguments are the modules to import, and the pipe of orders."""
    os.setpgid(0, 0)
    *modules, orders = sys.argv[1:]
    descriptor, cargoes = client_main.take_standard_input(), []
    for name in ("stepwire._links.shm", *modules):
        with contextlib.suppress(Exception):  # a client that needs it will tell why
            importlib.import_module(name)
    if modules:
        _skip_destructors_so_far()

    def prepare(board: Board) -> None:
        cargoes.append(Cargo(board))
        if cargoes[0].carrier:
            cargoes[0].carrier.prepare_template()

    report = template.serve(trainer, int(orders), descriptor, prepare)
    gc.enable()
    return cargoes[0].run(report, forked=True)


def _skip_destructors_so_far() -> None:
    """torch's take a fifth of a second in each client, and only free memory.

    C runs its exit functions last to first, so those of a simulator that is loaded later still run.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes the exit status on
        libc.on_exit(libc._exit, None)
        getattr(libc, "__cxa_atexit")(libc.fflush, None, None)


def as_fork(
    descriptor: int,
    descriptors: Descriptors,
    variables: Mapping[str, str],
    jobs: Sequence[Job],
    plans: Sequence[Plan],
    orders: int,
) -> int:
    """For a fork of the trainer."""
    descriptors.close_trainers_end()
    client_main.close_standard_input()
    os.environ.update(variables)
    if torch := sys.modules.get("torch"):  # with more, it would wait for threads that are not here
        torch.set_num_threads(1)
    report = template.serve(os.getppid(), orders, descriptor, lambda board: None)
    job = jobs[report.place]
    return client_main.run(plans[report.place], report, job.environ, lambda: job, True)
