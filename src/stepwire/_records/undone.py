"""The file that keeps the lines which a checkpoint has taken out of a log or an order file.

So no line is lost if the trainer is killed or the disk fills during a load, and the next load
finishes the move, for which it needs room for a second copy of this file. The file may be deleted
once the checkpoints whose lines are in it are no longer needed.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._wording import printable

logger = logging.getLogger("stepwire")

_BLOCK = 1 << 17

Piece = tuple[int, int]  # where some whole lines begin and end, in bytes


def read_pieces(path: Path, pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Whole lines, a block at a time."""
    for start, end in pieces:
        if start >= end:
            continue  # and the file need not exist
        with path.open("rb") as file:
            file.seek(start)
            while (left := end - file.tell()) > 0 and (data := file.read(min(left, _BLOCK))):
                yield data + file.readline(left - len(data))


class Undone:
    """It is only ever added to, and gets each line before the other file loses it."""

    def __init__(self, beside: Path, header: str) -> None:
        self.path = beside.with_name(beside.name + ".undone")
        self.header = f"{header}\n".encode()

    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def read(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        return read_pieces(self.path, pieces)

    def add(self, blocks: Iterable[bytes]) -> None:
        """All or none, whenever the disk fills or the process is killed."""
        draft, data = self.path.with_name(self.path.name + ".part"), b"\n"
        try:
            with draft.open("wb") as file:
                for data in self.read([(0, size)]) if (size := self.size()) else [self.header]:
                    file.write(data)
                if not data.endswith(b"\n"):
                    file.write(b"\n")
                file.writelines(blocks)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def report(self, what: str, has_cut: bool, returning: Sequence[Piece]) -> None:
        name = printable(self.path)
        if has_cut:
            logger.warning(
                "The %s follows the checkpoint back. Its later lines are now in %s.", what, name
            )
        if returning:
            logger.warning("The %s has the checkpoint's lines back from %s.", what, name)

    def failure(self, what: str, error: OSError) -> BridgeError:
        return BridgeError(
            f"The {what} cannot follow the checkpoint: {printable(error)}. Nothing is lost. Make "
            f"room on its disk, see that {printable(self.path)} can be written, and load the "
            "checkpoint again in a new run."
        )
