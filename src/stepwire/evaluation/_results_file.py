"""The results file on disk, which has a row for each episode as soon as that has finished.

The rows are sorted when the evaluation ends.
"""

import contextlib
import csv
import io
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._records import lock
from stepwire._records.log_format import Unreadable
from stepwire._wording import printable
from stepwire.evaluation._episodes import Outcome, Planned
from stepwire.evaluation._paths import unused_path
from stepwire.evaluation._results_format import HEADER, Stamp, read, spelled

log = logging.getLogger("stepwire")

_MOST_BYTES = 1 << 30


class ResultsFile:
    """The only writer of one file. It owns the lock, and the lines that the file should have."""

    def __init__(
        self, path: str | os.PathLike[str], episodes: Sequence[Planned], stamp: Stamp
    ) -> None:
        """A file that it refuses is left as it was."""
        self._path, self._name = Path(os.path.expanduser(path)).resolve(), printable(path)
        self._episodes, self._stamp = episodes, stamp
        self.earlier: dict[int, Outcome] = {}  # what was in the file
        with self._worded(), contextlib.ExitStack() as undo:
            if self._path.exists() and not self._path.is_file():
                raise Unreadable("it is not a file. Name one, such as eval.csv.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._locked(self._path, "a+")
            undo.callback(self.close)
            if os.fstat(self._file.fileno()).st_size > _MOST_BYTES:
                raise Unreadable("it has over 1 GiB, so it is no results file. Name another.")
            if not HEADER.startswith(data := self._path.read_bytes()):
                self.earlier = read(data, episodes, stamp)
            self._lines = {n: spelled(episodes[n], each, stamp) for n, each in self.earlier.items()}
            self._take_over(data)
            undo.pop_all()

    @contextlib.contextmanager
    def _worded(self) -> Iterator[None]:
        try:
            yield
            return
        except OSError as error:
            cause = f"{error.strerror}. Name a file that you can write, on a disk with room."
        except (Unreadable, csv.Error) as error:
            cause = str(error)
        raise BridgeError(f"Cannot use the results file {self._name}: {cause}")

    def _locked(self, path: Path, mode: str) -> io.FileIO:
        file = io.FileIO(path, mode)
        if not lock.acquire(file, f"results file {self._name}"):
            file.close()
            raise Unreadable("another evaluation is writing it. Wait for that, or name another.")
        return file

    def _take_over(self, data: bytes) -> None:
        """Bring the file to the form in which it is written, unless nothing is to be added."""
        ours = self._whole()
        if data.startswith(ours) and b"\n" not in data[len(ours) :]:
            self._file.truncate(len(ours))
            self._written = self._state()
        elif ours.startswith(data):
            self._append(ours[len(data) :])
        elif len(self._lines) < len(self._episodes):
            self._keep_a_copy()
            self._rewrite()
        else:
            self._lines.clear()

    def _whole(self) -> bytes:
        return HEADER + b"".join(self._lines.values())

    def _state(self) -> tuple[int, ...]:
        with contextlib.suppress(FileNotFoundError):
            found = self._path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return ()

    def _keep_a_copy(self) -> None:
        """Unless the file has nothing but what it is about to get again."""
        if self._path.exists() and not self._whole().startswith(self._path.read_bytes()):
            copy = unused_path(self._path.with_stem(f"{self._path.stem}-edited"))
            shutil.copyfile(self._path, copy)
            log.warning(
                "Another program has changed the results file %s. Its version is kept as %s.",
                self._name,
                printable(copy.name),
            )

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(self._file.fileno())
        self._written = self._state()

    def _rewrite(self) -> None:
        """At every moment, the path has a whole file."""
        new = unused_path(self._path.with_name(f".{self._path.name}.new"))
        try:
            with new.open("xb") as file:
                file.write(self._whole())
                file.flush()
                os.fsync(file.fileno())
            if self._path.exists():
                shutil.copymode(self._path, new)
            self.close()  # Windows replaces no file that is open
            new.replace(self._path)
        finally:
            new.unlink(missing_ok=True)
        self._file = self._locked(self._path, "a+")
        self._written = self._state()

    def add(self, planned: Planned, outcome: Outcome) -> None:
        line = self._lines[planned.number] = spelled(planned, outcome, self._stamp)
        with self._worded():
            if self._state() == self._written:
                self._append(line)
            else:  # an editor has saved over it, and may have dropped the latest rows
                self._keep_a_copy()
                self._rewrite()

    def finish(self) -> None:
        """Put the rows in the order of the seeds, so that the file is the same on any slots."""
        if list(self._lines) != sorted(self._lines):
            with self._worded():
                self._keep_a_copy()
                self._lines = dict(sorted(self._lines.items()))
                self._rewrite()

    def close(self) -> None:
        if not self._file.closed:
            lock.release(self._file)
            self._file.close()
