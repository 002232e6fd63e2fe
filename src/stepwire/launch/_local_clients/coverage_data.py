"""If coverage.py is measuring the trainer, measures its clients too, and adds their lines to it."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_OPTIONS = ("branch", "cover_pylib", "include", "omit", "relative_files", "source", "source_pkgs")


class CoverageSettings(NamedTuple):
    folder: str  # for a file from each client
    options: dict[str, Any]


class CoverageData:
    """Owns the folder of the clients' files, in the trainer."""

    def __init__(self) -> None:
        library: Any = sys.modules.get("coverage")
        self._running = hasattr(library, "Coverage") and library.Coverage.current()
        self.settings = None
        if self._running:
            # A TemporaryDirectory would be gone before a bridge that closes as the program exits.
            self._folder = tempfile.mkdtemp(prefix="stepwire-")
            options = {name: self._running.get_option(f"run:{name}") for name in _OPTIONS}
            self.settings = CoverageSettings(self._folder, options)

    def close(self) -> None:
        if not self._running:
            return
        try:
            for file in Path(self._folder).glob("*.whole"):
                data = sys.modules["coverage"].CoverageData(str(file))
                data.read()
                self._running.get_data().update(data)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def measuring(settings: CoverageSettings | None) -> Iterator[None]:
    """In a client."""
    if settings is None:
        yield
        return
    pid = os.getpid()
    file = Path(settings.folder, str(pid))
    coverage = importlib.import_module("coverage").Coverage(str(file), config_file=False)
    for name, value in settings.options.items():
        coverage.set_option(f"run:{name}", value)
    # The trainer's report says what is missing. Here, nearly all is.
    unsaid = ["no-data-collected", "module-not-imported", "module-not-measured", "already-imported"]
    coverage.set_option("run:disable_warnings", unsaid)
    coverage.start()
    try:
        yield
    finally:
        if os.getpid() == pid:
            coverage.stop()
            coverage.save()
            with contextlib.suppress(FileNotFoundError):  # it has run no measured line
                file.rename(file.with_suffix(".whole"))  # so that a killed client's is not read
