"""Clients that are programs of any kind, on this machine."""

import logging
import marshal
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, Launcher, LaunchSpec, Share, show_output
from stepwire._numbers import check_number
from stepwire._processes.command_lines import subreaper
from stepwire._processes.supervisor import OUTPUT_BYTES, PID_BYTES
from stepwire._wording import name_slots
from stepwire.launch._environ import Environ, Variables, as_text, fill
from stepwire.launch._jobs import GRACE
from stepwire.launch._local_clients.children import Child, Children
from stepwire.launch._local_clients.inheritance import flags_and_variables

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

    def _program(self, plan: LaunchSpec, share: Share) -> "_Program":
        # A program in Python hashes as its replacement will, and holds back none of its output.
        inherited = {"PYTHONUNBUFFERED": "1", **flags_and_variables()[1]}
        variables = inherited | plan.environ(share) | self._variables.of(share, plan.address)
        words = [fill(word, share, plan.address) for word in self._words]
        return _Program(_find(words[0], variables), words, variables)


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


class _Program(NamedTuple):
    path: str
    arguments: list[str]
    variables: dict[str, str]


class _PrintingChild(Child):
    """Also owns the file that holds the program's id and the end of its output."""

    def __init__(self, arguments: list[str], **options: Any) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            self._file.write(b" " * PID_BYTES)
            options.update(stdout=self._file, stderr=self._file)
            process: subprocess.Popen[Any] = subprocess.Popen(arguments, **options)
            super().__init__(process)
        except BaseException:
            self.close()
            raise

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    def client_pid(self) -> int:
        return int(self._read(0, PID_BYTES).strip() or 0)

    def output(self) -> str:
        start = max(PID_BYTES, os.fstat(self._file.fileno()).st_size - OUTPUT_BYTES)
        return self._read(start, OUTPUT_BYTES).decode(errors="replace")

    def close(self) -> None:
        self._file.close()


class _Programs(Children[_PrintingChild]):
    """Owns each client's command line and variables, as they were when the run began."""

    descriptors_each = 2  # its link and its output

    def __init__(self, shares: Sequence[Share], programs: Sequence[_Program]) -> None:
        self._shares, self._programs = shares, programs
        self._replaced: list[tuple[Share, _PrintingChild]] = []  # and not yet accounted for
        super().__init__([share.first_slot for share in shares])

    def _prepare(self) -> None:
        self._file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._file.write(marshal.dumps([tuple(program) for program in self._programs]))
        self._file.flush()

    def _start(self, index: int, predecessor: int) -> _PrintingChild:
        share, arguments = self._shares[index], [*subreaper("run_program", GRACE), str(index)]
        child = _PrintingChild(arguments, stdin=self._file, cwd=self._folder)
        if old := self._latest.get(share.first_slot):
            self._replaced.append((share, old))
        return child

    def _report(self) -> None:
        """The server replaces a client as soon as it misses it, so its last words come later."""
        for share, child in [each for each in self._replaced if each[1].has_ended()]:
            self._replaced.remove((share, child))
            if shown := show_output(child.output()):
                log.warning("The client of %s was replaced.%s", name_slots(share.slots), shown)
            child.close()

    def output(self, first_slot: int) -> str:
        child = self._latest.get(first_slot)
        return child.output() if child else ""

    def stop(self, closing: Collection[int] = (), grace: float = GRACE) -> None:
        for child in [*self._latest.values(), *(child for _, child in self._replaced)]:
            self._resources.callback(child.close)
        super().stop(closing, grace)
