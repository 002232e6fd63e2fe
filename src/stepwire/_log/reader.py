"""Reads an episode log: as written, still being written, or saved again by a spreadsheet."""

import csv
import io
import os
from pathlib import Path
from typing import NamedTuple

from stepwire._errors import BridgeError
from stepwire._log.format import COLUMNS, HEADER, LoggedEpisode, Unreadable
from stepwire._log.spreadsheet import DELIMITERS, decode, find_header, read_rows
from stepwire._wording import printable


class Log(NamedTuple):
    episodes: list[LoggedEpisode]
    torn: bytes = b""
    """The file's last bytes, if they are a line that may be cut short. Not in `episodes`."""
    foreign: str = ""
    """How the layout differs from the writer's, if rows cannot be appended to it."""
    newline: str = "\n"
    lacks: str = ""
    """What must follow the file, less `torn`, before a row can: a header or a line end."""


def read_log(path: str | os.PathLike[str]) -> Log:
    """The log's finished episodes in file order. Raises `BridgeError` rather than guess."""
    try:
        return _parse(Path(path).read_bytes())
    except OSError as error:
        cause = f"{error.strerror}. Check the path."
    except (Unreadable, csv.Error) as error:
        cause = str(error)
    raise BridgeError(f"Cannot read the episode log {printable(os.fspath(path))}: {cause}")


def _parse(data: bytes) -> Log:
    if HEADER.encode().startswith(data):
        return Log([], lacks=HEADER[len(data) :] + "\n")
    text, wide = decode(data)
    lines = io.StringIO(text, newline="").readlines()
    at, delimiter, names = find_header(lines)
    newline = "\r\n" if lines[at].endswith("\r\n") else "\n"

    foreign = ""
    if wide:
        foreign = "it is encoded as UTF-16"
    elif delimiter != ",":
        foreign = f"its columns are separated by {DELIMITERS[delimiter]}"
    elif tuple(names) != COLUMNS:
        foreign = "columns were added or moved"

    # Only our own writer is ever caught in mid-line, and only in a layout that it appends to.
    open_ended = not lines[-1].endswith(("\n", "\r"))
    last = lines.pop() if open_ended and not foreign and len(lines) > at + 1 else ""
    episodes, mark = read_rows(lines, at, delimiter, names)
    if mark == ",":
        foreign = foreign or "it has decimal commas"
    if last:
        try:
            whole, _ = read_rows([*lines, last], at, delimiter, names)
        except (Unreadable, csv.Error):
            whole = None
        if whole is None or (len(whole) > len(episodes) and _may_be_cut(whole)):
            torn = data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]
            return Log(episodes, torn, foreign, newline)
        episodes = whole
    return Log(episodes, b"", foreign, newline, newline if open_ended else "")


def _may_be_cut(episodes: list[LoggedEpisode]) -> bool:
    """Whether the last length could have had another digit, given when its slot last finished."""
    last = episodes[-1]
    began = max((e.step for e in episodes if e.slot == last.slot and e.step < last.step), default=0)
    return last.length * 10 <= last.step - began
