"""The command lines that start this package's programs as children of the trainer."""

import multiprocessing.spawn
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stepwire._errors import BridgeError


def command(module: str, flags: Sequence[str] = (), collects: bool = True) -> list[str]:
    """Runs the module's `main(trainer's pid)`, with any words that are added in `sys.argv[1:]`.

    Unlike `-m`, it finds stepwire and all else on the trainer's own path, and only there.
    Unless it `collects`, it starts with the garbage collector off, which makes imports quicker.
    """
    end = 1 + len(sys.path)
    program = ("" if collects else "import gc; gc.disable(); ") + (
        f"import sys; sys.path[:] = sys.argv[1:{end}]; del sys.argv[1:{end}]; "
        f"from stepwire.launch.{module} import main; sys.exit(main({os.getpid()}))"
    )
    return [_python(), *flags, "-c", program, *map(str, sys.path)]


def supervisor(function: str, grace: float, flags: Sequence[str] = ()) -> list[str]:
    """Runs that function of the supervisor's. Any words that are added are its last argument."""
    module = "windows_supervisor" if sys.platform == "win32" else "supervisor"
    # Imported and not run by its path, since stepwire may be in a zip file.
    program = (
        "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
        f"from stepwire._processes.{module} import {function}; "
        f"{function}({os.getpid()}, {grace}, sys.argv[2:])"
    )
    return [_python(), *flags, "-S", "-c", program, str(Path(__file__).parents[2])]


def interpreter_flags() -> list[str]:
    """Those that `multiprocessing` passes on, and the -X options that it does not know."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return flags


def _python() -> str:
    # PyInstaller, cx_Freeze and py2exe set the first, and Nuitka the second.
    if getattr(sys, "frozen", False) or hasattr(sys.modules.get("__main__"), "__compiled__"):
        raise BridgeError(
            "This program is a frozen executable, so it has no Python with which a launcher "
            "could start processes. Leave the launcher out, and start each client yourself, as a "
            "process that calls stepwire.run_client."
        )
    return os.fsdecode(multiprocessing.spawn.get_executable())
