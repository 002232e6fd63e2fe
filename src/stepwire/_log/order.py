"""Order files: which clients made up each first-ready batch.

docs/trainers/first-ready.md has the format.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._wording import printable

_MARK, _VERSION = "stepwire order", "1"
_LONGEST_LINE = 8 << 20  # enough for a batch of a million clients

PathOrNone = str | os.PathLike[str] | None


class OrderFiles:
    """It owns the file that a run records and the one that it follows. Either may be missing."""

    def __init__(self, record: PathOrNone, follow: PathOrNone, files: ExitStack) -> None:
        self.records, self.follows = record is not None, follow is not None
        self._line = 0  # of the followed file, the last that was read
        self._torn = False
        try:
            if follow is not None:
                self._name, path = printable(follow), Path(follow).expanduser()
                self._source = files.enter_context(
                    path.open(encoding="utf-8-sig", errors="replace")
                )
                self._lines = self._read_lines()
                self._read_version()
            if record is not None:
                path = Path(record).expanduser()
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = files.enter_context(path.open("ab", buffering=0))
                if self._file.tell():
                    raise BridgeError(
                        f"The order file {printable(record)} exists, and a run never overwrites "
                        "one. Delete it, or give record_order another path."
                    )
        except OSError as error:
            raise BridgeError(f"Cannot open an order file: {printable(error)}.") from None

    def _read_lines(self) -> Iterator[list[str]]:
        """A last line without a line end may have been cut short by a kill, so it is left out."""
        while (line := self._source.readline(_LONGEST_LINE)).endswith("\n"):
            self._line += 1
            if words := line.split():
                yield words
        self._torn = bool(line.strip())

    def _read_version(self) -> None:
        *mark, version = next(self._lines, [""])
        if mark != _MARK.split():
            raise BridgeError(
                f"{self._name} is not an order file: it does not begin with '{_MARK}' in UTF-8. "
                "Give follow_order a file that record_order has written."
            )
        if version != _VERSION:
            raise BridgeError(
                f"The order file {self._name} has the version {printable(version, 20)}, and this "
                f"stepwire reads version {_VERSION}. If a newer release wrote it, upgrade."
            )

    def begin(self, sizes: Sequence[int]) -> None:
        """The run's clients have so many slots each."""
        self._clients, ours = len(sizes), ["clients", *map(str, sizes)]
        if self.follows and (theirs := next(self._lines, [])) != ours:
            there, here = (printable(" ".join(words)) for words in (theirs, ours))
            raise self.misfit(f"it has '{there}', and this run has '{here}'")
        if self.records:
            self.write([f"{_MARK} {_VERSION}\nclients", *sizes])

    def write(self, words: Sequence[object]) -> None:
        """It reaches the operating system at once, so a killed trainer loses none."""
        data = f"{' '.join(map(str, words))}\n".encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise BridgeError(f"Cannot write to the order file: {error.strerror}.") from None

    def read(self) -> list[int]:
        """The clients of the next batch."""
        words = next(self._lines, None)
        if words is None and self._torn:
            raise self.misfit("the next line has no line end. If it is whole, add one")
        if words is None:
            raise self.misfit("the file ends there, and the run asks for another batch")
        numbers = [int(word) for word in words if word.isdecimal() and len(word) < 10]
        if len(set(numbers)) < len(words) or max(numbers) >= self._clients:
            raise self.misfit(f"'{printable(' '.join(words), 60)}' is not a list of its clients")
        return numbers

    def misfit(self, why: str) -> BridgeError:
        return BridgeError(
            f"The run no longer fits the order file {self._name} at line {self._line}: {why}. "
            "Use the clients, batch size and length of the run that recorded it."
        )
