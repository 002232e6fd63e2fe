"""The columns of a results file, how a row is spelled, and how the rows are read again."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwire._records import spreadsheet
from stepwire._records.log_format import Unreadable
from stepwire._wording import printable
from stepwire.evaluation._episodes import Outcome, Planned, digest

# `evaluation` is last, so a row that has all of it was not cut short.
COLUMNS = ("episode", "seed", "task", "return", "length", "success", "error", "evaluation")
HEADER = (",".join(COLUMNS) + "\n").encode()
_NUMBERS = ("episode", "return", "length")
_VERSION = "v1"
_STAMPED = re.compile(r"v\d+-\w{16}-\w{8}-\w{8}")
_MOST_TEXT = 4000
_TITLE_LINES = 100
_SUCCESS = re.compile(r"(?P<yes>1([.,]0+)?|true)|(?P<no>0([.,]0+)?|false)|", re.IGNORECASE)
_BEGUN = re.compile(r"\d+(,|$)")
_NOT_RESULTS = (
    f"it is not a results file, which is a CSV file with the header {','.join(COLUMNS)}. Name "
    "another file; from a spreadsheet, save as CSV with one column for each name."
)
_ANOTHER_FILE = "Go on with it as it was begun, or name another file."


class Stamp(NamedTuple):
    """What every row says of its evaluation: the format's version, and three digests."""

    version: str
    episodes: str
    spaces: str
    model: str

    @staticmethod
    def of(episodes: Sequence[Planned], max_steps: int | None, spaces: str, model: str) -> "Stamp":
        asked = [[each.seed, each.options_digest] for each in episodes], max_steps
        return Stamp(_VERSION, digest(asked), digest(spaces)[:8], digest(model)[:8])

    def __str__(self) -> str:
        return "-".join(self)

    def check(self, cell: str, line: int) -> None:
        found = cell.split("-")
        if found[0] != self.version and found[0][1:].isdecimal():
            raise Unreadable(
                f"line {line} has the format {printable(found[0], 20)}, and this stepwire reads "
                f"{self.version}. If a newer release wrote it, upgrade."
            )
        if list(map(len, found)) != list(map(len, self)) or found[0] != self.version:
            raise Unreadable(_wrong_cell(line, cell, "evaluation"))
        others = "other seeds, options or max_steps", "an env with other spaces", "another model"
        for ours, theirs, other in zip(self[1:], found[1:], others, strict=True):
            if ours != theirs:
                raise Unreadable(f"line {line} is of an evaluation with {other}. {_ANOTHER_FILE}")


def spelled(planned: Planned, outcome: Outcome, stamp: Stamp) -> bytes:
    """One line."""
    reward = "" if outcome.error else repr(outcome.reward)
    success = "" if outcome.success is None else int(outcome.success)
    first: Any = planned.number, planned.seed, _as_text(planned.task), reward, outcome.length
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(
        [*first, success, _as_text(outcome.error), str(stamp)]
    )
    return line.getvalue().encode()


def _as_text(text: str) -> str:
    """A spreadsheet takes no cell for a formula, a number or a date that has an apostrophe first.

    Where semicolons separate the cells, one that is in the text begins a cell too.
    """
    shown = printable(text, _MOST_TEXT)
    for sign in "=+-@":
        shown = shown.replace(f";{sign}", f"; {sign}")
    is_words = shown[:1].isalpha() and shown.upper() not in ("TRUE", "FALSE")
    return shown if is_words or not shown else f"'{shown}"


def read(data: bytes, episodes: Sequence[Planned], stamp: Stamp) -> dict[int, Outcome]:
    """By episode, in the order of the file. Raises Unreadable or csv.Error rather than guess."""
    try:
        text = data.decode(json.detect_encoding(data[:4]), "surrogateescape")
    except UnicodeError:
        raise Unreadable(_NOT_RESULTS) from None
    lines = io.StringIO(text, newline="").readlines()
    at, header = spreadsheet.find_header(lines[:_TITLE_LINES], COLUMNS, _NOT_RESULTS)
    lines = lines[at + 1 :]
    is_open = lines and not header.foreign() and not lines[-1].endswith(("\n", "\r"))
    if is_open and _BEGUN.match(lines[-1]) and not _STAMPED.search(lines[-1]):
        lines.pop()  # its writer was stopped in mid-line, so that episode is run again
    rows = [
        (line, dict(zip(COLUMNS, cells, strict=True)))
        for line, cells in header.rows("".join(lines), at + 2)
    ]
    for line, row in rows:
        stamp.check(row["evaluation"], line)
        row["return"] = "nan" if row["error"] else row["return"]
    numbers = _numbers([(line, [row[name] for name in _NUMBERS]) for line, row in rows], header)
    found: dict[int, Outcome] = {}
    for (line, row), (number, reward, length) in zip(rows, numbers, strict=True):
        said = _SUCCESS.fullmatch(row["success"])
        for name, fits in (
            ("episode", number.is_integer() and 0 <= number < len(episodes)),
            ("length", length.is_integer() and length >= 0),
            ("success", said is not None),
        ):
            if not fits:
                raise Unreadable(_wrong_cell(line, row[name], name))
        if number in found:
            raise Unreadable(f"line {line} repeats episode {number:.0f}. Delete one of the two.")
        error = row["error"].removeprefix("'")
        success = bool(said["yes"]) if said and said[0] and not error else None
        found[int(number)] = Outcome(reward, int(length), success, error)
    return found


def _numbers(rows: list[spreadsheet.Row], header: spreadsheet.Header) -> list[list[float]]:
    if header.delimiter == ",":
        try:
            return spreadsheet.table(rows, None, _NUMBERS).tolist()  # type: ignore[no-any-return]
        except ValueError:
            pass
    mark = spreadsheet.decimal_mark(rows, _NUMBERS)
    return spreadsheet.table(rows, mark, _NUMBERS).tolist()  # type: ignore[no-any-return]


def _wrong_cell(line: int, cell: str, column: str) -> str:
    return f"line {line} has '{printable(cell, 60)}' as its {column}. Correct or delete that line."
