"""Order files: which clients made up each first-ready batch."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._records.order_reader import Division, OrderPosition, OrderReader
from stepwire._records.order_writer import OrderWriter
from stepwire._wording import printable

PathOrNone = str | os.PathLike[str] | None


class OrderFiles:
    """It owns a run's count of batches, the file that it records and the one that it follows."""

    def __init__(
        self, record: PathOrNone, follow: PathOrNone, may_resume: bool, files: ExitStack
    ) -> None:
        self._files, self._position = files, OrderPosition()
        self._followed = None if follow is None else Path(follow).expanduser().absolute()
        self._writer: OrderWriter | None = None
        self.follows = follow is not None
        try:
            if self._followed:
                self._reader = files.enter_context(closing(OrderReader(self._followed)))
            if record is not None:
                path = Path(record).expanduser()
                is_followed = self._followed and path.exists() and path.samefile(self._followed)
                self._writer = OrderWriter(path, may_resume and not is_followed, files)
        except OSError as error:
            raise BridgeError(f"Cannot open an order file: {printable(error)}.") from None

    def begin(self, sizes: Sequence[int]) -> None:
        """The run's clients have so many slots each."""
        self._count, self._clients = len(sizes), Division.of(sizes)
        if self._writer:
            self._writer.begin(self._clients)

    def add(self, numbers: Sequence[int]) -> None:
        """Those clients have made up a batch."""
        batch = " ".join(map(str, numbers))
        if self._writer:
            self._writer.write(batch)
        self._position = self._position.plus(batch, self._clients)

    def read(self) -> list[int]:
        """The clients of the next batch."""
        reader = self._reader
        for words in reader:
            if words[0] == "after":
                raise self.misfit("it begins at a checkpoint, which this run has not loaded")
            if words[0] != "clients":
                break
        else:
            if reader.torn:
                raise self.misfit("the next line has no line end. If it is whole, add one")
            words = []
        if reader.clients != self._clients:
            there, here = printable(reader.clients.text), printable(self._clients.text)
            raise self.misfit(f"it has '{there}', and this run has '{here}'")
        if not words:
            raise self.misfit("the file ends there, and the run asks for another batch")
        numbers = [int(word) for word in words if word.isdecimal() and len(word) < 10]
        if len(set(numbers)) < len(words) or max(numbers) >= self._count:
            raise self.misfit(f"'{printable(' '.join(words), 60)}' is not a list of its clients")
        return numbers

    def misfit(self, why: str) -> BridgeError:
        return self._reader.misfit(why)

    def position(self) -> OrderPosition:
        """For a checkpoint. The file is synced, so that a power cut cannot leave it ahead."""
        if self._writer:
            self._writer.sync()
        return self._position

    def plan(self, position: OrderPosition | None) -> Callable[[], None]:
        """Refuse a position that a file cannot reach, or return the call that takes both there."""
        if position is None and self._writer:  # the first release's checkpoints have none
            self._writer.check_is_ours()
        goal = position or OrderPosition()
        try:
            reader = self._reader_at(self._followed, goal) if self._followed else None
            move_record = self._writer.plan(goal) if self._writer else None
        except OSError as error:
            raise BridgeError(f"Cannot read an order file: {printable(error)}.") from None

        def follow() -> None:
            if move_record:
                move_record()
            if reader:
                self._reader = reader
            self._position = goal

        return follow

    def _reader_at(self, path: Path, position: OrderPosition) -> OrderReader:
        reader = self._files.enter_context(closing(OrderReader(path)))
        if not reader.reach(position):
            raise BridgeError(
                f"The order file {printable(path)} is not of the checkpoint's run: it does not "
                f"begin with that run's {position.batches} batches. Give follow_order the file "
                "that the run recorded or followed."
            )
        return reader
