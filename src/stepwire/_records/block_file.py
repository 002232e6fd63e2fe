"""A temporary file that is only added to, in compressed blocks that are each about some slots.

After its first line, each block has three little-endian uint32: a first slot, a number of slots,
and the size of its data. A block with no data voids all earlier ones for its slots, whose envs have
given way to new ones. Any other is one LZ4 block with its size before it.
"""

import contextlib
import mmap
import struct
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import lz4.block

from stepwire._errors import BridgeError

HEADER = b"stepwire history 1\n"
_HEAD = struct.Struct("<III")  # the first slot, the number of slots, and the bytes that follow
_PIECE = 1 << 30  # msgpack's own limit is 4 GiB


class Block(NamedTuple):
    slots: range
    data: bytes
    wanted: list[int]  # those of its slots that the reader has asked for, and that it holds for


def packed(slots: range, data: bytes) -> bytes:
    """A block as it is stored. One without data voids all that came before it for its slots."""
    data = data and lz4.block.compress(data)
    return _HEAD.pack(slots.start, len(slots), len(data)) + data


class BlockFile:
    """It owns the file, which is made at the first write, and given up if it grows too large."""

    def __init__(self, limit: float) -> None:
        self._limit, self.size = limit, 0
        self._file: IO[bytes] | None = None
        self.gap = ""  # why it has been given up

    def append(self, block: bytes) -> None:
        if self.size + len(block) > self._limit:
            self.give_up("It has outgrown max_history_bytes.")
        self._write(block if self.size else HEADER + block)

    def _write(self, data: Any) -> None:
        if self.gap:
            return
        try:
            # With a buffer, a full disk would show only later, in a replay or at the close.
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(self.size)
            self.size, rest = self.size + len(data), memoryview(data)
            while rest:  # a disk that fills up takes a part, and refuses the rest
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.give_up(f"It could not be written to disk: {error.strerror}.")

    def give_up(self, why: str) -> None:
        self.gap = self.gap or why
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.size = None, 0

    def _read(self, at: int, size: int) -> bytes:
        if not self._file:
            raise BridgeError(f"The history was given up while it was being repeated. {self.gap}")
        self._file.seek(at)
        return self._file.read(size)

    def _heads(self, end: int) -> Iterator[tuple[int, range, int]]:
        """Where each block's data begins, its slots, and its size."""
        at = len(HEADER)
        while at < end:
            first, count, size = _HEAD.unpack(self._read(at, _HEAD.size))
            yield at + _HEAD.size, range(first, first + count), size
            at += _HEAD.size + size

    def blocks(self, slots: range) -> Iterator[Block]:
        """Those that hold for any of these slots, in order. Others may be added meanwhile."""
        end, voided_at = self.size, dict.fromkeys(slots, 0)
        for at, held, size in self._heads(end):
            if not size:
                voided_at.update(dict.fromkeys(_common(held, slots), at))
        for at, held, size in self._heads(end):
            if size and (wanted := [s for s in _common(held, slots) if voided_at[s] < at]):
                yield Block(held, lz4.block.decompress(self._read(at, size)), wanted)

    @contextlib.contextmanager
    def pieces(self, further: Iterable[bytes]) -> Iterator[list[memoryview]]:
        """The file as it would be with `further` blocks, without a copy of it in memory."""
        tail = memoryview(b"".join([b"" if self.size else HEADER, *further]))
        with contextlib.ExitStack() as views:
            pieces = []
            if self._file:
                mapped = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)
                whole = views.enter_context(memoryview(views.enter_context(mapped)))
                starts = range(0, self.size, _PIECE)
                pieces = [views.enter_context(whole[at : at + _PIECE]) for at in starts]
            yield [*pieces, tail]

    def load(self, pieces: Iterable[memoryview]) -> None:
        """In place of what it holds. Its limit counts again from the next block."""
        self.close()
        self.gap = ""
        for piece in pieces:
            self._write(piece)


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
