"""Clients that are programs of any kind, on this machine."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from typing import Any

from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, Launcher, LaunchSpec, Share, show_output
from stepwire._numbers import check_number
from stepwire._processes.children import Child, Program, Spawned
from stepwire._wording import name_slots
from stepwire.launch._environ import Environ, Variables, as_text, fill
from stepwire.launch._local_clients.inheritance import flags_and_variables
from stepwire.launch._process_fleet import ProcessFleet

log = logging.getLogger("stepwire")


class Command(Launcher):
    """Runs `clients` copies of a program, which share the slots in order. No shell is involved.

    `{index}`, `{num_envs}`, `{first_slot}` and `{address}` are filled in, in `command` and in the
    values of `environ`. That may instead be a function from a client's index to its variables.
    """

    def __init__(
        self, command: Sequence[Any], clients: int = 1, *, environ: Environ = None
    ) -> None:
        if isinstance(command, (str, bytes)) or not isinstance(command, Sequence) or not command:
            raise TypeError(
                "command must be a list of a program and its arguments, such as "
                f"['./sim', '--envs', '{{num_envs}}'], not {command!r}. For a shell's syntax, "
                "write ['sh', '-c', '...']"
            )
        check_number("clients", clients, 1, whole=True)
        self._words = [as_text(f"command[{at}]", word) for at, word in enumerate(command)]
        if isinstance(command[0], os.PathLike):  # Path("./sim") has lost its dot
            self._words[0] = os.path.abspath(self._words[0])
        self._clients, self._variables = clients, Variables(environ)

    def start(self, plan: LaunchSpec) -> Fleet:
        shares = plan.shares(self._clients)
        return _Programs(shares, [self._program(plan, share) for share in shares])

    def _program(self, plan: LaunchSpec, share: Share) -> Program:
        # A program in Python hashes as its replacement will, and holds back none of its output.
        inherited = {"PYTHONUNBUFFERED": "1", **flags_and_variables()[1]}
        variables = inherited | plan.environ(share) | self._variables.of(share, plan.address)
        words = [fill(word, share, plan.address) for word in self._words]
        return Program(_find(words[0], variables), words, variables)


def _find(name: str, variables: Mapping[str, str]) -> str:
    # The trainer's virtual environment need not have been activated.
    folders = os.pathsep.join([*os.get_exec_path(variables), sysconfig.get_path("scripts")])
    if path := shutil.which(name, path=folders):
        return os.path.abspath(path)
    if os.path.isdir(name):
        why = "it is a folder"
    elif os.path.exists(name) and not os.access(name, os.X_OK):
        why = "it is not executable. Use chmod +x, or put its interpreter first in the list"
    elif os.path.exists(name):
        why = f"it is not on PATH. For the file in this folder, write {'./' + name!r}"
    elif " " in name:
        why = "there is no such program. Give each argument as an item of its own in the list"
    elif os.path.dirname(name):
        why = f"there is no file {os.path.abspath(name)}"
    else:
        why = "it is not on PATH. Install it, or give its path"
    raise BridgeError(f"Cannot run {name!r}: {why}.")


class _Programs(ProcessFleet):
    """Owns each client's command line and variables, as they were when the run began."""

    def __init__(self, shares: Sequence[Share], programs: Sequence[Program]) -> None:
        self._shares, self._programs = shares, programs
        self._replaced: list[tuple[Share, Child]] = []  # and not yet accounted for
        super().__init__([share.first_slot for share in shares])

    def _prepare(self) -> None:
        self._places.write([program.pack() for program in self._programs])

    def _start(self, index: int) -> Child:
        share, child = self._shares[index], Spawned(self._places, index, cwd=self._folder)
        if old := self._latest.get(share.first_slot):
            self._replaced.append((share, old))
        return child

    def _report(self) -> None:
        """The server replaces a client as soon as it misses it, so its last words come later."""
        for share, child in [each for each in self._replaced if each[1].has_ended()]:
            self._replaced.remove((share, child))
            if shown := show_output(child.words()):
                log.warning("The client of %s was replaced.%s", name_slots(share.slots), shown)

    def output(self, first_slot: int) -> str:
        child = self._latest.get(first_slot)
        return child.words() if child else ""
