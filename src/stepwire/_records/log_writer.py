"""Appends finished episodes to the log.

A row goes to the operating system on the step that ends its episode, but is synced to the disk only
when a checkpoint is saved. After a full disk the file has only whole rows. Missing folders are
created. On a file system without locks, the run goes on with a warning.

If the run that saved a checkpoint kept no log, loading it continues this one, with a warning.
"""

import contextlib
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._records import lock
from stepwire._records.log_format import HEADER, ROW, parse_rows
from stepwire._records.log_reader import LogFile
from stepwire._records.position import LogPosition, Route, Tally, find_route, highest_episodes
from stepwire._records.undone import Undone
from stepwire._wording import printable

logger = logging.getLogger("stepwire")

_COPY_IN_MEMORY = 256 << 10
_TALLY_EVERY = 64 << 10  # bytes of rows; to add them one by one would slow the steps


class EpisodeLog:
    """The only writer of one log file. An existing log is continued, its counters too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self._name = printable(self.path)
        self._folder = self.path.absolute().parent
        self._undone = Undone(self._folder / self.path.name, HEADER)
        self._tally, self._untallied = Tally(), bytearray()
        self._last_step = 0  # of the runs before this one
        self._episodes: dict[int, int] = {}
        self._newline = b"\n"
        self._unwritten = b""
        self._watching = True  # for changes that others make to the file
        # All that the file should hold, since an editor may write over it.
        self._copy = tempfile.SpooledTemporaryFile(_COPY_IN_MEMORY)  # noqa: SIM115
        with contextlib.ExitStack() as undo:
            try:
                self._file = self._open()
                undo.callback(self._copy.close)
                undo.callback(self._release)
                self._lock()
                self._continue()
            except OSError as error:
                raise BridgeError(
                    f"Cannot write the episode log {self._name}: {printable(error)}. "
                    "Give episode_log the path of a file that you can write, on a disk with room."
                ) from None
            undo.pop_all()

    def write(self, rows: Sequence[tuple[int, int, float, int]]) -> None:
        """Append `(step, slot, return, length)` rows, `step` counted from 1 in this run."""
        if self._file.closed:
            raise BridgeError(f"The episode log {self._name} is closed in this process.")
        lines = []
        for step, slot, reward, length in rows:
            episode = self._episodes[slot] = self._episodes.get(slot, 0) + 1
            lines.append(ROW % (self._last_step + step, slot, episode, reward, length))
        data = "".join(lines).encode()
        self._untallied += data
        if len(self._untallied) > _TALLY_EVERY:
            self._update_tally()
        self._unwritten += data.replace(b"\n", self._newline)
        try:
            self._rescue_if_changed()
            self._flush()
        except OSError as error:
            raise BridgeError(
                f"Cannot write to the episode log {self._name}: {error.strerror}. Make room on "
                "its disk. The rows in the file are intact, and these are kept for the next "
                f"write or close:\n{printable(self._missing_rows(), 2000, lines=True)}"
            ) from None

    def close(self) -> None:
        """Write what a full disk held back, and free the log for the next writer."""
        if self._file.closed:
            return
        try:
            self._rescue_if_changed()
            self._flush()
        except OSError as error:
            # write() has raised for these rows already, and a shutdown should run to its end.
            logger.error(
                "The episode log %s still cannot be written: %s. Append these rows to it:\n%s",
                self._name,
                error.strerror,
                self._missing_rows(),
            )
        finally:
            self._copy.close()
            self._release()

    def position(self) -> LogPosition:
        """For a checkpoint. The rows are synced, so that a power cut cannot leave it ahead."""
        self.write([])
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(self._file.fileno())
        self._update_tally()
        return LogPosition(self._last_step, dict(self._episodes), self._tally, self._undone.size())

    def _update_tally(self) -> None:
        self._tally = self._tally.plus(parse_rows(self._untallied.decode()))
        self._untallied.clear()

    def plan(self, position: LogPosition) -> Callable[[], None]:
        """Refuse a position that the log cannot reach, or return the call that takes it there."""
        self.write([])
        self._update_tally()
        route = Route(self._tally) if position.tally == self._tally else self._route_to(position)
        return partial(self._follow, position, route, self.path)

    def _route_to(self, position: LogPosition) -> Route:
        return find_route(self._folder / self.path.name, self._undone, position)

    def _follow(self, position: LogPosition, route: Route, planned_for: Path) -> None:
        self._rescue_if_changed()  # restoring the envs may have taken long
        if self.path != planned_for:
            route = self._route_to(position)
        try:
            if route.cut is not None:
                self._undone.add(route.leaving)
                self._file.truncate(route.cut)
                if self._watching:
                    self._copy.truncate(self._copy.seek(route.cut))
            for data in self._undone.read(route.returning):
                self._unwritten = data.replace(b"\r", b"").replace(b"\n", self._newline)
                self._flush()
        except OSError as error:
            self._unwritten = b""  # they are still in the other file
            raise self._undone.failure(f"episode log {self._name}", error) from None
        self._last_step, self._episodes = position.earlier_steps, dict(position.episodes)
        self._tally = route.tally
        self._undone.report(f"episode log {self._name}", route.cut is not None, route.returning)
        if route.lacks_rows:
            logger.warning(
                "The episode log %s lacks episodes from before the checkpoint, and goes on without "
                "them.",
                self._name,
            )

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Whether that is the file that is being written."""
        try:
            there = os.stat(os.path.expanduser(path))
            return not self._file.closed and os.path.samestat(there, os.fstat(self._file.fileno()))
        except OSError:
            return False

    def _is_intact(self) -> bool:
        size = os.fstat(self._file.fileno()).st_size
        return size == self._copy.tell() and self.is_at(self._folder / self.path.name)

    def _open(self) -> io.FileIO:
        if self.path.exists() and not self.path.is_file():
            raise OSError("it is a folder, pipe or device, not a file")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return io.FileIO(self.path, "a+")

    def _lock(self) -> None:
        if not lock.acquire(self._file, f"episode log {self._name}"):
            raise BridgeError(
                f"Another run is writing the episode log {self._name}. "
                "Close that run's env or server, or give this one its own episode_log. "
                "episode_log=False keeps none, even if STEPWIRE_EPISODE_LOG is set."
            )

    def _continue(self) -> None:
        way_out = "The file is unchanged; to start a new log, give episode_log another path."
        try:
            log = LogFile(self.path)
        except BridgeError as error:
            raise BridgeError(f"{error} {way_out}") from None
        if log.foreign:
            raise BridgeError(
                f"Cannot continue the episode log {self._name}: {log.foreign}, so new rows would "
                f"not match. Save it as UTF-8 CSV with commas and its five columns. {way_out}"
            )
        for block in log.blocks():
            self._last_step = int(block.table[:, 0].max(initial=self._last_step))
            for slot, episode in highest_episodes(block.table).items():
                self._episodes[slot] = max(self._episodes.get(slot, 0), episode)
            self._tally = self._tally.plus(block.table)
        if log.torn:
            self._set_aside(log.torn)
        self._file.seek(0)
        while self._watching and (data := self._file.read(_COPY_IN_MEMORY)):
            self._add_to_copy(data)
        self._newline = log.newline.encode()
        self._unwritten = log.lacks.encode()
        self._flush()

    def _set_aside(self, torn: bytes) -> None:
        aside = self.path.with_name(self.path.name + ".torn")
        with aside.open("ab") as file:
            file.write(torn + b"\n")
        self._drop_last(len(torn))
        logger.warning(
            "The last line of the episode log %s, '%s', has no line end and may have been cut "
            "short. It was moved to %s. The log continues after the row before it.",
            self._name,
            printable(torn.decode(errors="replace"), 100),
            printable(aside),
        )

    def _rescue_if_changed(self) -> None:
        """An editor replaces the file or writes over it, and either would lose rows."""
        if not self._watching or self._is_intact():
            return
        self._watching = False
        what = f"The episode log {self._name} was deleted or replaced, or changed, during the run."
        try:
            handle, name = tempfile.mkstemp(self.path.suffix, f"{self.path.stem}-", self._folder)
            self._copy.seek(0)
            with open(handle, "wb") as rescued:
                shutil.copyfileobj(self._copy, rescued)
            file = io.FileIO(name, "a+")
        except OSError as error:
            logger.warning("%s Further episodes are not logged there: %s.", what, error.strerror)
            return
        self._release()
        self._file, self.path, self._name = file, Path(name), printable(name)
        # A file system on which no file looks intact must not cause a copy on every write.
        self._watching = self._is_intact()
        self._lock()
        logger.warning("%s All its rows are now in %s, where it continues.", what, self._name)

    def _flush(self) -> None:
        # Taken first, so that a Ctrl-C during the write does not make close() repeat the rows.
        data, self._unwritten = self._unwritten, b""
        done = 0
        try:
            while done < len(data):
                done += self._file.write(data[done:])
        except OSError:
            whole = data.rfind(b"\n", 0, done) + 1
            # If even this fails, the next write completes the torn row instead.
            with contextlib.suppress(OSError):
                self._drop_last(done - whole)
                done = whole
            self._unwritten = data[done:]
            raise
        finally:
            self._add_to_copy(data[:done])

    def _add_to_copy(self, data: bytes) -> None:
        if not self._watching:
            return
        try:
            self._copy.write(data)
            self._copy.flush()  # or a forked child would write the buffer again as it exits
        except OSError as error:
            self._watching = False
            with contextlib.suppress(OSError):  # closing tries the same write
                self._copy.close()
            logger.warning(
                "Cannot keep a spare copy of the episode log %s: %s. The log goes on, but do not "
                "edit or move it during the run. Next time, set TMPDIR to a folder with room.",
                self._name,
                error.strerror,
            )

    def _drop_last(self, count: int) -> None:
        self._file.truncate(self._file.seek(0, os.SEEK_END) - count)

    def _missing_rows(self) -> str:
        return self._unwritten.decode().replace("\r", "").rstrip()

    def _release(self) -> None:
        with self._file:
            lock.release(self._file)
