"""Reads an order file. docs/trainers/first-ready.md has the format."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from stepwire._errors import BridgeError
from stepwire._wording import printable

_MARK, _VERSION = "stepwire order", "1"
HEADER = f"{_MARK} {_VERSION}"
_LONGEST_LINE = 8 << 20  # enough for a batch of a million clients


class OrderPosition(NamedTuple):
    """A run's first-ready batches so far. Checkpoints hold it, so its digest must never change."""

    batches: int = 0
    digest: int = 0

    def plus(self, batch: str, clients: "Division") -> "OrderPosition":
        digest = xxh3_64_intdigest(batch.encode(errors="replace"), self.digest ^ clients.digest)
        return OrderPosition(self.batches + 1, digest)

    def line(self, word: str) -> str:
        return f"{word} {self.batches} {self.digest:016x}\n"


class Division(NamedTuple):
    """The line that gives each client's number of slots."""

    text: str = ""
    digest: int = 0

    @classmethod
    def of(cls, sizes: Sequence[object]) -> "Division":
        text = " ".join(["clients", *map(str, sizes)])
        return cls(text, xxh3_64_intdigest(text.encode(errors="replace")))


class OrderReader:
    """It goes through an order file, or its `.undone`, and knows where in the run it is."""

    def __init__(self, path: Path) -> None:
        self._name = printable(path)
        self._file = path.open(encoding="utf-8", errors="surrogateescape", newline="")
        self.line = self.offset = 0  # of the end of the last line that was read
        self.position, self.clients = OrderPosition(), Division()
        self.torn = False
        self._words = self._read_words()
        try:
            self._read_version()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _read_words(self) -> Iterator[list[str]]:
        """A last line without a line end may have been cut short by a kill, so it is left out."""
        while (line := self._file.readline(_LONGEST_LINE)).endswith(("\n", "\r")):
            self.line += 1
            self.offset += len(line.encode(errors="surrogateescape"))
            if words := line.removeprefix("\ufeff").split():
                yield words
        self.torn = bool(line.strip())

    def _read_version(self) -> None:
        *mark, version = next(self._words, [""])
        if mark != _MARK.split():
            raise BridgeError(
                f"{self._name} is not an order file: it does not begin with '{_MARK}' in UTF-8. "
                "Name a file that record_order has written."
            )
        if version != _VERSION:
            raise BridgeError(
                f"The order file {self._name} has the version {printable(version, 20)}, and this "
                f"stepwire reads version {_VERSION}. If a newer release wrote it, upgrade."
            )

    def __iter__(self) -> Iterator[list[str]]:
        """Each line's words, once it has been taken into account."""
        for words in self._words:
            if words[0] == "clients":
                self.clients = Division.of(words[1:])
            elif words[0] in ("after", "undone"):
                try:
                    _, batches, digest = words
                    self.position = OrderPosition(int(batches), int(digest, 16))
                except ValueError:
                    raise self.misfit(f"'{printable(' '.join(words), 60)}' is damaged") from None
            else:
                self.position = self.position.plus(" ".join(words), self.clients)
            yield words

    def reach(self, position: OrderPosition) -> bool:
        """Read on to that position. False if the file does not pass through it."""
        for _ in self:
            if self.position.batches >= position.batches:
                break
        return self.position == position

    def misfit(self, why: str) -> BridgeError:
        return BridgeError(
            f"The run no longer fits the order file {self._name} at line {self.line}: {why}. "
            "Use the clients, batch size and length of the run that recorded it."
        )
