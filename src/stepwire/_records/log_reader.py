"""Reads an episode log: as written, still being written, or saved again by a spreadsheet."""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepwire._errors import BridgeError
from stepwire._records import spreadsheet
from stepwire._records.log_format import HEADER, ROW, LoggedEpisode, Table, Unreadable, parse_rows
from stepwire._wording import printable

_BLOCK = 1 << 17  # characters that are read at a time
_LONGEST_LINE = 1 << 20
_TITLE_LINES = 100
_KEEP_BYTES = "surrogateescape"  # a title need not be UTF-8, and must keep its size
_COUNT = "[0-9]{1,15}"
_WRITERS_ROWS = re.compile(
    rf"(?:{_COUNT},{_COUNT},{_COUNT},(?:-?[0-9]+\.?[0-9]*|nan|-?inf),{_COUNT}\r?\n)*"
)


class _Span(NamedTuple):
    """Some whole lines of the file."""

    line: int  # the number of the first
    characters: int
    as_written: bool


class Rows(NamedTuple):
    """Some rows of the file."""

    table: Table
    text: str
    lines: list[int] | None  # each row's line in `text`; None if it is as the writer left it

    def size_before(self, row: int) -> int:
        """In bytes."""
        lines = io.StringIO(self.text, newline="").readlines()
        return _size("".join(lines[: self.lines[row] if self.lines else row]))

    def written_from(self, row: int) -> bytes:
        """That row and the rest, as the writer spells them."""
        if self.lines is None:
            return self.text[self.size_before(row) if row else 0 :].replace("\r", "").encode()
        return "".join(ROW % tuple(each) for each in self.table[row:].tolist()).encode()


class LogFile:
    """A log's layout, and its rows a block at a time. Raises `BridgeError` rather than guess."""

    foreign = ""
    """How the layout differs from the writer's, if rows cannot be appended to it."""
    torn = b""
    """The file's last bytes, if they are a line that may be cut short. They are in no block."""
    lacks = ""
    """What must follow the file, less `torn`, before a row can: a header or a line end."""
    newline = "\n"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._piped: bytes | None = None  # what cannot be read twice
        self._spans: list[_Span] = []
        self._head = ""  # the titles and the header
        self._mark: str | None = None  # the decimal mark, if any number needs it to be known
        with self._open() as file:
            self._survey(file)

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        try:
            if self._piped is None and self._path.is_fifo():
                self._piped = self._path.read_bytes()
            with self._path.open("rb") if self._piped is None else io.BytesIO(self._piped) as file:
                self._encoding = json.detect_encoding(file.read(4))
                file.seek(0)
                with io.TextIOWrapper(file, self._encoding, _KEEP_BYTES, newline="") as text:
                    yield text
            return
        except OSError as error:
            cause = f"{error.strerror}. Check the path."
        except UnicodeError:
            cause = spreadsheet.NOT_A_LOG
        except (Unreadable, csv.Error) as error:
            cause = str(error)
        raise BridgeError(f"Cannot read the episode log {printable(self._path)}: {cause}")

    def _survey(self, file: io.TextIOWrapper) -> None:
        lines = [file.readline(_BLOCK) for _ in range(_TITLE_LINES)]
        if self._encoding == "utf-8" and HEADER.startswith(lines[0]):
            self.lacks = HEADER[len(lines[0]) :] + "\n"
            return
        at, self._header = spreadsheet.find_header(lines)
        self._head = "".join(lines[: at + 1])
        self.newline = "\r\n" if self._head.endswith("\r\n") else "\n"
        self.lacks = "" if self._head.endswith(("\n", "\r")) else self.newline
        self.foreign = self._header.foreign()
        if not self._encoding.startswith("utf-8"):
            self.foreign = f"it is encoded as {self._encoding.upper()}"
        file.seek(0)
        file.read(len(self._head))
        line, last = at + 2, ""
        while not last and (text := _whole_lines(file, line)):
            # Only our own writer is ever caught in mid-line, and only in a layout it appends to.
            if not self.foreign:
                end = max(text.rfind("\n"), text.rfind("\r")) + 1
                text, last = text[:end], text[end:]
            as_written = not self.foreign and bool(_WRITERS_ROWS.fullmatch(text))
            self._spans.append(_Span(line, len(text), as_written))
            line += text.count("\n") + text.count("\r") - text.count("\r\n")
        self._choose_mark()
        if last:
            self._judge_last_line(last, line)
        if self._mark == ",":
            self.foreign = self.foreign or "it has decimal commas"

    def _texts(self) -> Iterator[tuple[_Span, str]]:
        with self._open() as file:
            file.read(len(self._head))
            for span in self._spans:
                yield span, file.read(span.characters)

    def _choose_mark(self) -> None:
        def rows(skip_written: bool) -> Iterator[spreadsheet.Row]:
            return chain.from_iterable(
                self._header.rows(text, span.line)
                for span, text in self._texts()
                if not (skip_written and span.as_written)
            )

        if self._header.delimiter != "," or not spreadsheet.are_unmarked(rows(skip_written=True)):
            self._mark = spreadsheet.decimal_mark(rows(skip_written=False))

    def _judge_last_line(self, last: str, line: int) -> None:
        """It has no line end, and counts only if its length cannot have had another digit."""
        mark = self._mark
        self._spans.append(_Span(line, len(last), as_written=False))
        with contextlib.suppress(Unreadable, csv.Error):
            self._choose_mark()
            if not any(map(self._may_be_cut, self._block(self._spans[-1], last).table)):
                self.lacks = self.newline
                return
        self._spans.pop()
        self._mark, self.torn = mark, last.encode(errors=_KEEP_BYTES)

    def _may_be_cut(self, row: Table) -> bool:
        step, slot, _, _, length = row.tolist()
        began = 0
        for block in self.blocks():
            steps, slots = block.table.T[:2]
            began = steps[(slots == slot) & (steps < step)].max(initial=began)
        return bool(length * 10 <= step - began)

    def _block(self, span: _Span, text: str) -> Rows:
        if span.as_written and self._mark != ",":
            return Rows(parse_rows(text), text, None)
        rows = list(self._header.rows(text, span.line))
        lines = [number - span.line for number, _ in rows]
        return Rows(spreadsheet.table(rows, self._mark), text, lines)

    def blocks(self, first: int = 0) -> Iterator[Rows]:
        for span, text in islice(self._texts(), first, None):
            yield self._block(span, text)

    def placed_blocks(self) -> Iterator[tuple[int, Rows]]:
        """Each with its offset in bytes. The log must not be `foreign`."""
        offset = len(self._head.encode(self._encoding, _KEEP_BYTES))
        for block in self.blocks():
            yield offset, block
            offset += _size(block.text)


def _size(text: str) -> int:
    return len(text.encode(errors=_KEEP_BYTES))


def _whole_lines(file: io.TextIOWrapper, line: int) -> str:
    """About a block of text, which does not end inside a line or a quoted cell."""
    parts = [file.read(_BLOCK), file.readline(_LONGEST_LINE)]
    quotes, room = sum(part.count('"') for part in parts), _BLOCK
    while quotes % 2 and room > 0 and parts[-1].endswith(("\n", "\r")):
        parts.append(file.readline(_LONGEST_LINE))
        quotes, room = quotes + parts[-1].count('"'), room - len(parts[-1])
    if len(parts[-1]) == _LONGEST_LINE:
        number = line + "".join(parts)[:-1].count("\n")
        raise Unreadable(f"line {number} has over a million characters. Delete that line.")
    return "".join(parts)


class Log(NamedTuple):
    table: Table
    torn: bytes

    @property
    def episodes(self) -> list[LoggedEpisode]:
        return [
            LoggedEpisode(int(step), int(slot), int(episode), reward, int(length))
            for step, slot, episode, reward, length in self.table.tolist()
        ]


def read_log(path: str | os.PathLike[str]) -> Log:
    """All the log's finished episodes, in file order."""
    file = LogFile(path)
    tables = [block.table for block in file.blocks()]
    return Log(np.concatenate([parse_rows(""), *tables]), file.torn)
