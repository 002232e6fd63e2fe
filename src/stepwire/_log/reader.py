"""Reads an episode log: as written, still being written, or saved again by a spreadsheet."""

import codecs
import contextlib
import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepwire._errors import BridgeError, printable
from stepwire._log.numbers import readings

COLUMNS = ("step", "slot", "episode", "return", "length")
HEADER = ",".join(COLUMNS)
_TITLE_LINES = 100
_COUNT_LIMIT = 2**53  # a count passes through a float
_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# What a spreadsheet that takes "." for a thousands mark makes of -123.456789.
_POINT_LOST = re.compile(r"-?\d{1,3}(\.\d{3}){2,}")

_Row = tuple[int, list[str]]  # a line's number, and its cells in the order of COLUMNS


class Episode(NamedTuple):
    step: int
    slot: int
    episode: int
    reward: float
    length: int


class Log(NamedTuple):
    episodes: list[Episode]
    torn: bytes = b""
    """The file's last bytes, if they are a line that may be cut short. Not in `episodes`."""
    foreign: str = ""
    """How the layout differs from the writer's, if rows cannot be appended to it."""
    newline: str = "\n"
    lacks: str = ""
    """What must follow the file, less `torn`, before a row can: a header or a line end."""


class _Unreadable(Exception):
    """The cause, without the file's name."""


def read_log(path: str | os.PathLike[str]) -> Log:
    """The log's finished episodes in file order. Raises `BridgeError` rather than guess."""
    try:
        return _parse(Path(path).read_bytes())
    except OSError as error:
        cause = f"{error.strerror}. Check the path."
    except (_Unreadable, csv.Error) as error:
        cause = str(error)
    raise BridgeError(f"Cannot read the episode log {printable(os.fspath(path))}: {cause}")


def _parse(data: bytes) -> Log:
    if HEADER.encode().startswith(data):
        return Log([], lacks=HEADER[len(data) :] + "\n")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Headers and numbers are ASCII, so a title in some other 8-bit encoding does no harm.
    # Of the rest, only Windows' no-break space and dash can be part of a number.
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    lines = io.StringIO(text, newline="").readlines()
    at, delimiter, names = _find_header(lines)
    newline = "\r\n" if lines[at].endswith("\r\n") else "\n"

    foreign = ""
    if wide:
        foreign = "it is encoded as UTF-16"
    elif delimiter != ",":
        foreign = f"its columns are separated by {_DELIMITERS[delimiter]}"
    elif tuple(names) != COLUMNS:
        foreign = "columns were added or moved"

    # Only our own writer is ever caught in mid-line, and only in a layout that it appends to.
    open_ended = not lines[-1].endswith(("\n", "\r"))
    last = lines.pop() if open_ended and not foreign and len(lines) > at + 1 else ""
    episodes, mark = _convert(lines, at, delimiter, names)
    if mark == ",":
        foreign = foreign or "it has decimal commas"
    if last:
        try:
            whole, _ = _convert([*lines, last], at, delimiter, names)
        except (_Unreadable, csv.Error):
            whole = None
        if whole is None or (len(whole) > len(episodes) and _may_be_cut(whole)):
            torn = data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]
            return Log(episodes, torn, foreign, newline)
        episodes = whole
    return Log(episodes, b"", foreign, newline, newline if open_ended else "")


def _may_be_cut(episodes: list[Episode]) -> bool:
    """Whether the last length could have had another digit, given when its slot last finished."""
    last = episodes[-1]
    began = max((e.step for e in episodes if e.slot == last.slot and e.step < last.step), default=0)
    return last.length * 10 <= last.step - began


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b#'\" ").lower() for cell in cells]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, its delimiter and its column names."""
    nearest: list[str] = []
    for at, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            names = _names(line.split(delimiter))
            found = [column for column in COLUMNS if column in names]
            if len(found) == len(COLUMNS):
                names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                for column in COLUMNS:
                    if names.count(column) > 1:
                        raise _Unreadable(f"it has two columns named {column}. Rename one.")
                if set(COLUMNS) <= set(names):
                    return at, delimiter, names
            nearest = max(nearest, found, key=len)
    if 2 < len(nearest) < len(COLUMNS):
        missing = " or ".join(column for column in COLUMNS if column not in nearest)
        raise _Unreadable(f"it has no column named {missing}. The header must name {HEADER}.")
    raise _Unreadable(
        f"it is not an episode log, which is a CSV file with the header {HEADER}. Check the path; "
        "from a spreadsheet, save as CSV with one column for each name."
    )


def _rows(lines: list[str], at: int, delimiter: str, names: list[str]) -> Iterator[_Row]:
    places = [names.index(column) for column in COLUMNS]
    reader = csv.reader(lines[at + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        number = at + 1 + reader.line_num
        if not "".join(cells).strip(" \t\xa0`"):  # empty, or the fence around a pasted log
            continue
        if not cells[0].isdecimal() and _names(cells) == names:
            raise _Unreadable(
                f"line {number} repeats the header. If logs were joined, give each its own file."
            )
        if len(cells) <= max(places) or "".join(cells[len(names) :]).strip():
            raise _Unreadable(
                f"line {number} has {len(cells)} cell(s) where the header has {len(names)}: "
                f"'{printable(delimiter.join(cells), 100)}'. Correct or delete that line."
            )
        yield number, [cells[place].strip() for place in places]


def _convert(
    lines: list[str], at: int, delimiter: str, names: list[str]
) -> tuple[list[Episode], str]:
    """The episodes, and the decimal mark that the file uses."""
    if delimiter == ",":
        # The writer's own spelling, which is several times faster to read.
        with contextlib.suppress(ValueError):
            episodes = [
                Episode(int(step), int(slot), int(episode), float(reward), int(length))
                for _, (step, slot, episode, reward, length) in _rows(lines, at, delimiter, names)
            ]
            if all(0 <= (e.step | e.slot | e.episode | e.length) < _COUNT_LIMIT for e in episodes):
                return episodes, "."
    rows = list(_rows(lines, at, delimiter, names))
    values = {cell: readings(cell) for cell in {cell for _, cells in rows for cell in cells}}
    mark = _decimal_mark(rows, values)
    episodes = []
    for _, cells in rows:
        step, slot, episode, reward, length = (values[cell][mark] for cell in cells)
        episodes.append(Episode(int(step), int(slot), int(episode), reward, int(length)))
    return episodes, mark


def _decimal_mark(rows: list[_Row], values: dict[str, dict[str, float]]) -> str:
    """The mark under which every cell is a number, and every count a whole one."""
    proof: dict[str, str] = {}
    doubt = point_lost = ""
    fractions = False
    for number, cells in rows:
        for column, cell in zip(COLUMNS, cells, strict=True):
            fits = values[cell]
            if column != "return":
                fits = {m: v for m, v in fits.items() if v.is_integer() and 0 <= v < _COUNT_LIMIT}
            if len(fits) == 2 and fits["."] == fits[","]:
                continue
            where = f"line {number} has '{printable(cell, 60)}' as its {column}"
            if not fits:
                kind = "number" if column == "return" else "count"
                raise _Unreadable(f"{where}, which is not a {kind}. Correct or delete that line.")
            if len(fits) == 1:
                proof.setdefault(next(iter(fits)), where)
            elif abs(fits["."] - fits[","]) > 0:
                doubt = doubt or where
            if column == "return":
                fractions = fractions or "," in cell
                if _POINT_LOST.fullmatch(cell):
                    point_lost = point_lost or where
    if point_lost and not fractions:
        raise _Unreadable(
            f"{point_lost}: a spreadsheet seems to have taken the decimal point for a thousands "
            "mark. Use the original log, or import it again with '.' as the decimal mark."
        )
    advice = "Save it with one decimal mark and no thousands marks."
    if len(proof) > 1:
        raise _Unreadable(f"it mixes number formats: {proof['.']}, but {proof[',']}. {advice}")
    if doubt and not proof:
        raise _Unreadable(
            f"{doubt}, and nothing in the file shows whether that is a decimal or a thousands "
            "mark. Save it with six decimals in the return column."
        )
    return next(iter(proof), ".")
