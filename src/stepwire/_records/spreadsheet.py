"""Reads a log that a spreadsheet has saved: its titles, delimiters and numbers.

In a comma-separated file whose counts have no thousands marks, the dot of `1.234` is a decimal
point. Any other file is refused unless its other cells settle the question.
"""

import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepwire._records.log_format import COLUMNS, HEADER, Table, Unreadable
from stepwire._wording import printable

NOT_A_LOG = (
    f"it is not an episode log, which is a CSV file with the header {HEADER}. Check the path; "
    "from a spreadsheet, save as CSV with one column for each name."
)
_COUNT_LIMIT = 2**53  # a count passes through a float
_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# What a spreadsheet that takes "." for a thousands mark makes of -123.456789.
_POINT_LOST = re.compile(r"-?\d{1,3}(\.\d{3}){2,}")

Row = tuple[int, list[str]]  # a line's number, and its cells in the order of COLUMNS

_SPELLINGS = {
    mark: re.compile(
        # Thousands are grouped in threes or, in India, in twos before the last three.
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{other} '])"
        rf"(?:\d{{2,3}}(?P=group))*\d{{3}})(?:[{mark}](?P<fraction>\d*))?(?P<power>e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# Typographic and full-width forms of the signs and marks, and the bytes that Windows has for some.
_LOOKALIKES = str.maketrans(
    "\u2212\u2013\uff0d\uff0e\uff0c\u00a0\u202f\u2009\u2019\udc96\udca0\udc92", "---.,   '- '"
)


@functools.lru_cache(4096)
def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it: none, '.', ',' or both."""
    # A leading apostrophe and ="..." are how a spreadsheet marks a number kept as text.
    text = cell.translate(_LOOKALIKES).lower().lstrip("'=").strip('" ')
    if text.lstrip("+-") in ("nan", "inf", "infinity") and text[1] not in "+-":
        return dict.fromkeys(_SPELLINGS, float(text))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    found = {}
    for mark, spelling in _SPELLINGS.items():
        match = spelling.fullmatch(text)
        if match and (match["whole"] or match["fraction"]):
            part = match.groupdict("")
            whole = part["whole"].replace(part["group"], "")
            found[mark] = float(f"{part['sign']}{whole}.{part['fraction']}{part['power']}")
    return found


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b\udca0#'\" ").lower() for cell in cells]


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    columns: tuple[str, ...] = COLUMNS  # those that are read

    def foreign(self) -> str:
        """How it differs from the writer's."""
        if self.delimiter != ",":
            return f"its columns are separated by {_DELIMITERS[self.delimiter]}"
        return "" if tuple(self.names) == self.columns else "columns were added or moved"

    def rows(self, text: str, first_line: int) -> Iterator[Row]:
        delimiter, names, columns = self
        places = [names.index(column) for column in columns]
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number = first_line - 1 + reader.line_num
            if not "".join(cells).strip(" \t\xa0\udca0`"):  # empty, or a pasted log's fence
                continue
            if not cells[0].isdecimal() and _names(cells) == names:
                raise Unreadable(
                    f"line {number} repeats the header. If logs were joined, give each its own "
                    "file."
                )
            if len(cells) <= max(places) or "".join(cells[len(names) :]).strip():
                raise Unreadable(
                    f"line {number} has {len(cells)} cell(s) where the header has {len(names)}: "
                    f"'{printable(delimiter.join(cells), 100)}'. Correct or delete that line."
                )
            yield number, [cells[place].strip() for place in places]


def find_header(
    lines: list[str], columns: tuple[str, ...] = COLUMNS, if_none: str = NOT_A_LOG
) -> tuple[int, Header]:
    """The header's index, and what it says."""
    nearest: list[str] = []
    for at, line in enumerate(lines):
        if not any(column in line.lower() for column in columns):
            continue  # quickly, since an unrelated file can have very long lines
        for delimiter in _DELIMITERS:
            names = _names(line.split(delimiter))
            found = [column for column in columns if column in names]
            if len(found) == len(columns):
                names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                for column in columns:
                    if names.count(column) > 1:
                        raise Unreadable(f"it has two columns named {column}. Rename one.")
                if set(columns) <= set(names):
                    return at, Header(delimiter, names, columns)
            nearest = max(nearest, found, key=len)
    if 2 < len(nearest) < len(columns):
        missing = " or ".join(column for column in columns if column not in nearest)
        header = ",".join(columns)
        raise Unreadable(f"it has no column named {missing}. The header must name {header}.")
    raise Unreadable(if_none)


def are_unmarked(rows: Iterable[Row]) -> bool:
    """Whether Python reads every number as it stands, which is several times faster."""
    try:
        for _, (step, slot, episode, reward, length) in rows:
            float(reward)
            if not 0 <= (int(step) | int(slot) | int(episode) | int(length)) < _COUNT_LIMIT:
                return False
    except ValueError:
        return False
    return True


def table(rows: list[Row], mark: str | None, columns: tuple[str, ...] = COLUMNS) -> Table:
    """`mark` is the rows' `decimal_mark`, or None if they `are_unmarked`."""
    values = [_readings(cell)[mark] if mark else float(cell) for _, row in rows for cell in row]
    return np.array(values, np.float64).reshape(-1, len(columns))


def decimal_mark(rows: Iterable[Row], columns: tuple[str, ...] = COLUMNS) -> str:
    """The mark under which every cell is a number, and every count a whole one."""
    proof: dict[str, str] = {}
    doubt = point_lost = ""
    fractions = False
    for number, cells in rows:
        for column, cell in zip(columns, cells, strict=True):
            fits = _readings(cell)
            if column != "return":
                fits = {m: v for m, v in fits.items() if v.is_integer() and 0 <= v < _COUNT_LIMIT}
            if len(fits) == 2 and fits["."] == fits[","]:
                continue
            where = f"line {number} has '{printable(cell, 60)}' as its {column}"
            if not fits:
                kind = "number" if column == "return" else "count"
                raise Unreadable(f"{where}, which is not a {kind}. Correct or delete that line.")
            if len(fits) == 1:
                proof.setdefault(next(iter(fits)), where)
            elif abs(fits["."] - fits[","]) > 0:
                doubt = doubt or where
            if column == "return":
                fractions = fractions or "," in cell
                if _POINT_LOST.fullmatch(cell):
                    point_lost = point_lost or where
    if point_lost and not fractions:
        raise Unreadable(
            f"{point_lost}: a spreadsheet seems to have taken the decimal point for a thousands "
            "mark. Use the original log, or import it again with '.' as the decimal mark."
        )
    advice = "Save it with one decimal mark and no thousands marks."
    if len(proof) > 1:
        raise Unreadable(f"it mixes number formats: {proof['.']}, but {proof[',']}. {advice}")
    if doubt and not proof:
        raise Unreadable(
            f"{doubt}, and nothing in the file shows whether that is a decimal or a thousands "
            "mark. Save it with six decimals in the return column."
        )
    return next(iter(proof), ".")
