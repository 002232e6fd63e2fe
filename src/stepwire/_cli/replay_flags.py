"""What the commands that live a recording's episodes again have in common."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from stepwire._cli import common_flags
from stepwire._errors import BridgeError
from stepwire._processes.sigterm import unwind_on_sigterm
from stepwire._wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recording", type=Path, metavar="RECORDING", help="the file that recording= has written")
    add("env", metavar="ENV", help="the run's env: a Gymnasium id, module:EnvId or module:factory")
    add("--env-kwargs", type=common_flags.json_object, metavar="JSON", help="arguments for the env")
    add("--trust", action="store_true", help="load pickles in the file, which can run any code")


@contextlib.contextmanager
def making_envs() -> Iterator[None]:
    common_flags.find_modules_here()
    unwind_on_sigterm()  # so that no half of a file is left
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:  # a factory may raise anything
        raise BridgeError(f"{type(error).__name__}: {printable(error, 2000)}") from None
