"""Records an order file, and takes it to a checkpoint."""

import contextlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from stepwire._errors import BridgeError
from stepwire._records import lock
from stepwire._records.order_reader import HEADER, Division, OrderPosition, OrderReader
from stepwire._records.undone import Piece, Undone, read_pieces
from stepwire._wording import printable

logger = logging.getLogger("stepwire")


class _Branch(NamedTuple):
    """Some lines of `.undone`, and the clients at their two ends."""

    piece: Piece
    before: Division
    after: Division


class OrderWriter:
    """The only writer of one order file. It adds to an existing one only from a checkpoint."""

    def __init__(self, path: Path, may_resume: bool, files: ExitStack) -> None:
        self._path, self._what = path.absolute(), f"order file {printable(path)}"
        self._undone = Undone(self._path, HEADER)
        self._clients = self._written_clients = Division()  # this run's, and the file's last
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = files.enter_context(io.FileIO(path, "a"))
        self._is_ours = not self._size()
        if not may_resume:
            self.check_is_ours()
        if not lock.acquire(self._file, self._what):
            raise BridgeError(
                f"Another run is writing the {self._what}. Close that run's env or server, or "
                "give record_order another path."
            )
        files.callback(lock.release, self._file)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def check_is_ours(self) -> None:
        if not self._is_ours:
            raise BridgeError(
                f"The {self._what} exists, and a run never overwrites one. Load a checkpoint of "
                "the run that recorded it, delete it, or give record_order another path."
            )

    def begin(self, clients: Division) -> None:
        self._clients = clients
        if not self._size():
            self._write_header()

    def _write_header(self, more: str = "") -> None:
        self._write(f"{HEADER}\n{self._clients.text}\n{more}")
        self._written_clients = self._clients

    def write(self, batch: str) -> None:
        """It reaches the operating system at once, so a killed trainer loses none."""
        self.check_is_ours()
        change = "" if self._clients == self._written_clients else f"{self._clients.text}\n"
        self._write(f"{change}{batch}\n")
        self._written_clients = self._clients

    def _write(self, lines: str) -> None:
        try:
            self._append(lines.encode())
        except OSError as error:
            raise BridgeError(f"Cannot write to the {self._what}: {error.strerror}.") from None

    def _append(self, data: bytes) -> None:
        done = 0
        try:
            while done < len(data):
                done += self._file.write(data[done:])
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size() - done)
            raise

    def sync(self) -> None:
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(self._file.fileno())

    def plan(self, position: OrderPosition) -> Callable[[], None]:
        """Refuse a position that the file cannot reach, or return the call that takes it there."""
        if self._size():
            if route := self._route(position) or self._route_forward(position):
                return route
            with closing(OrderReader(self._path)) as reader:
                if any(words[0] not in ("clients", "after") for words in reader):
                    raise BridgeError(
                        f"The {self._what} cannot follow the checkpoint, since it does not hold "
                        "the batches of the checkpoint's run, and they cannot be found in "
                        f"{printable(self._undone.path)}. Put that run's files back, or give "
                        "record_order another path."
                    )
        return partial(self._begin_at, position)

    def _route(
        self, fork: OrderPosition, returning: Sequence[_Branch] = ()
    ) -> Callable[[], None] | None:
        """The call that cuts the file at `fork`, and adds those branches."""
        with closing(OrderReader(self._path)) as reader:
            if not reader.reach(fork) or (returning and returning[0].before != reader.clients):
                return None
            cut, clients = reader.offset, reader.clients
            end = max((reader.offset for _ in reader), default=cut)  # less a torn line
        mark = f"{clients.text}\n{fork.line('undone')}".encode()
        pieces = [branch.piece for branch in returning]

        def follow() -> None:
            try:
                if end > cut:
                    self._undone.add(chain([mark], read_pieces(self._path, [(cut, end)])))
                self._file.truncate(cut)
                for data in self._undone.read(pieces):
                    self._append(data)
            except OSError as error:
                raise self._undone.failure(self._what, error) from None
            self._is_ours = True
            self._written_clients = returning[-1].after if returning else clients
            self._undone.report(self._what, end > cut, pieces)

        return follow

    def _route_forward(self, position: OrderPosition) -> Callable[[], None] | None:
        """What led up to a branch in `.undone` was added there later, or is still in the file."""
        if not self._undone.size():
            return None
        branches: list[_Branch] = []
        with closing(OrderReader(self._undone.path)) as reader:
            fork, start, before = position, 0, reader.clients
            for words in reader:
                if words[0] == "undone":
                    fork, start, before = reader.position, reader.offset, reader.clients
                elif reader.position == position != fork:
                    branches.insert(0, _Branch((start, reader.offset), before, reader.clients))
                    position = fork
        return self._route(position, branches) if branches else None

    def _begin_at(self, position: OrderPosition) -> None:
        """The file holds no batch."""
        self._is_ours = True
        self._file.truncate(0)
        self._write_header(position.line("after") if position.batches else "")
        if position.batches:
            logger.warning("The %s lacks the batches from before the checkpoint.", self._what)
