"""Reads a log that a spreadsheet has saved: its encodings, titles, delimiters and numbers."""

import codecs
import contextlib
import csv
import re
from collections.abc import Iterator

from stepwire._log.format import COLUMNS, HEADER, LoggedEpisode, Unreadable
from stepwire._wording import printable

_TITLE_LINES = 100
_COUNT_LIMIT = 2**53  # a count passes through a float
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# What a spreadsheet that takes "." for a thousands mark makes of -123.456789.
_POINT_LOST = re.compile(r"-?\d{1,3}(\.\d{3}){2,}")

_Row = tuple[int, list[str]]  # a line's number, and its cells in the order of COLUMNS

_SPELLINGS = {
    mark: re.compile(
        # Thousands are grouped in threes or, in India, in twos before the last three.
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{other} '])"
        rf"(?:\d{{2,3}}(?P=group))*\d{{3}})(?:[{mark}](?P<fraction>\d*))?(?P<power>e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# Typographic and full-width forms of the signs and marks.
_LOOKALIKES = str.maketrans("\u2212\u2013\uff0d\uff0e\uff0c\u00a0\u202f\u2009\u2019", "---.,   '")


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


def decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether it was UTF-16."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Headers and numbers are ASCII, so a title in some other 8-bit encoding does no harm.
    # Of the rest, only Windows' no-break space and dash can be part of a number.
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    return text, wide


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b#'\" ").lower() for cell in cells]


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, its delimiter and its column names."""
    nearest: list[str] = []
    for at, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in DELIMITERS:
            names = _names(line.split(delimiter))
            found = [column for column in COLUMNS if column in names]
            if len(found) == len(COLUMNS):
                names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                for column in COLUMNS:
                    if names.count(column) > 1:
                        raise Unreadable(f"it has two columns named {column}. Rename one.")
                if set(COLUMNS) <= set(names):
                    return at, delimiter, names
            nearest = max(nearest, found, key=len)
    if 2 < len(nearest) < len(COLUMNS):
        missing = " or ".join(column for column in COLUMNS if column not in nearest)
        raise Unreadable(f"it has no column named {missing}. The header must name {HEADER}.")
    raise Unreadable(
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
            raise Unreadable(
                f"line {number} repeats the header. If logs were joined, give each its own file."
            )
        if len(cells) <= max(places) or "".join(cells[len(names) :]).strip():
            raise Unreadable(
                f"line {number} has {len(cells)} cell(s) where the header has {len(names)}: "
                f"'{printable(delimiter.join(cells), 100)}'. Correct or delete that line."
            )
        yield number, [cells[place].strip() for place in places]


def read_rows(
    lines: list[str], at: int, delimiter: str, names: list[str]
) -> tuple[list[LoggedEpisode], str]:
    """The episodes, and the decimal mark that the file uses."""
    if delimiter == ",":
        # The writer's own spelling, which is several times faster to read.
        with contextlib.suppress(ValueError):
            episodes = [
                LoggedEpisode(int(step), int(slot), int(episode), float(reward), int(length))
                for _, (step, slot, episode, reward, length) in _rows(lines, at, delimiter, names)
            ]
            if all(0 <= (e.step | e.slot | e.episode | e.length) < _COUNT_LIMIT for e in episodes):
                return episodes, "."
    rows = list(_rows(lines, at, delimiter, names))
    values = {cell: _readings(cell) for cell in {cell for _, cells in rows for cell in cells}}
    mark = _decimal_mark(rows, values)
    episodes = []
    for _, cells in rows:
        step, slot, episode, reward, length = (values[cell][mark] for cell in cells)
        episodes.append(LoggedEpisode(int(step), int(slot), int(episode), reward, int(length)))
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
