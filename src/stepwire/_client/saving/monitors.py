"""SB3's `Monitor`, whose lists and file grow all run long, and so are saved a piece at a time."""

import contextlib
from collections.abc import Iterable
from typing import Any

from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.layers import wrappers_of

MONITOR = "stable_baselines3.Monitor"
LISTS = ("episode_returns", "episode_lengths", "episode_times")


class MonitorPieces:
    """It owns the count of how much of one Monitor's lists and file has been saved."""

    def __init__(self, monitor: Any) -> None:
        self._monitor, self._file = monitor, _file_that_it_empties(monitor)
        self._rows = self._bytes = 0
        self._has_begun = False

    def next_piece(self) -> list[Any] | None:
        """What has been added since the last piece, if anything has."""
        monitor, count = self._monitor, len(self._monitor.episode_returns)
        if self._has_begun and count == self._rows:
            return None
        first = self._rows if self._rows <= count else 0  # someone may have cleared the lists
        rows = [getattr(monitor, name)[first:] for name in LISTS]
        started = None if self._has_begun else monitor.t_start
        piece = [started, first, rows, self._bytes, self._new_text()]
        self._has_begun, self._rows = True, count
        return piece

    def _new_text(self) -> bytes:
        text = b""
        if self._file:
            # One that has been moved or deleted has no text left that could be lost.
            with contextlib.suppress(OSError), open(self._file.name, "rb") as file:
                file.seek(self._bytes)
                text = file.read()
        self._bytes += len(text)
        return text

    def restore(self, pieces: Iterable[list[Any]]) -> None:
        monitor, whole_text = self._monitor, bytearray()
        for started, first, rows, offset, text in pieces:
            monitor.t_start = started or monitor.t_start
            for name, items in zip(LISTS, rows, strict=True):
                getattr(monitor, name)[first:] = items
            whole_text[offset:] = text
        if self._file and whole_text:
            self._file.seek(0)
            self._file.buffer.write(whole_text)
            self._file.truncate()
        self._has_begun, self._rows = True, len(monitor.episode_returns)
        self._bytes = len(whole_text)


def _file_that_it_empties(monitor: Any) -> Any:
    """None if it has no file, or adds to one, which others may be adding to as well."""
    file = getattr(monitor.results_writer, "file_handler", None)
    return file if getattr(file, "mode", "").startswith("w") else None


def monitors_of(env: Any) -> list[Any]:
    return [layer for layer in wrappers_of(env) if MONITOR in class_names(layer)]


def would_empty_monitor_file(env: Any) -> bool:
    """Whether making this env again would empty the file that its Monitor writes."""
    return any(map(_file_that_it_empties, monitors_of(env)))
