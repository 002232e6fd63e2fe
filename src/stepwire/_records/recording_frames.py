"""A recording as a file: a first line, and then frames whose checksums form a chain."""

import os
import re
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from stepwire._errors import BridgeError
from stepwire._wording import printable

VERSION = 1
FIRST_LINE = b"stepwire recording %d\n" % VERSION
# The size comes twice, so that a damaged one is not taken for the end of a torn file.
_HEAD = struct.Struct("<BIIQ")


class Kind(IntEnum):
    HEADER = 1
    EVENTS = 2
    JUMP = 3


class Place(NamedTuple):
    """The end of a frame. Its checksum stands for all that the file holds before it."""

    offset: int = len(FIRST_LINE)
    checksum: int = 0


class Frame(NamedTuple):
    kind: int
    data: bytes
    end: Place


def framed(kind: int, data: bytes, after: Place) -> tuple[bytes, Place]:
    """The frame's bytes, and where it will end."""
    size, checksum = len(data), xxh3_64_intdigest(data, after.checksum ^ kind)
    frame = _HEAD.pack(kind, size, size, checksum) + data
    return frame, Place(after.offset + len(frame), checksum)


class FrameReader:
    """Reads and checks the frames of an open file."""

    def __init__(self, file: IO[bytes], path: object) -> None:
        self._file, self.name = file, printable(path)
        self.size = os.fstat(file.fileno()).st_size
        found = re.fullmatch(rb"stepwire recording (\d+)\n", file.readline(40))
        if not self.size:
            raise BridgeError(
                f"The recording {self.name} is empty. Its run has not reset its envs."
            )
        if not found:
            raise BridgeError(
                f"{self.name} is not a recording, which is the file that a bridge writes with "
                "recording=PATH. If it was one, it may have been compressed, or copied as text."
            )
        if int(found[1]) != VERSION:
            raise BridgeError(
                f"The recording {self.name} has the format version {int(found[1])}, and this "
                f"stepwire reads version {VERSION}. If a newer release wrote it, upgrade."
            )

    def frames(self, place: Place, stop: float = float("inf")) -> Iterator[Frame]:
        """From that place up to the offset `stop`, or to the last frame that is whole."""
        file, (offset, chain), stop = self._file, place, min(stop, self.size)
        file.seek(offset)
        while offset + _HEAD.size <= stop:
            head = file.read(_HEAD.size)
            kind, size, again, checksum = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
            end = offset + _HEAD.size + size
            if size == again and end > stop:
                return
            data = file.read(size) if size == again else b""
            if size != again or xxh3_64_intdigest(data, chain ^ kind) != checksum:
                if (data or head).endswith(b"\0") and self._has_only_zeros_left():
                    return  # as a power cut leaves it
                raise self.damaged(offset)
            offset, chain = end, checksum
            yield Frame(kind, data, Place(offset, chain))

    def _has_only_zeros_left(self) -> bool:
        return not any(piece.strip(b"\0") for piece in iter(lambda: self._file.read(1 << 20), b""))

    def decode(self, frame: Frame, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
        try:
            return decoder.decode(frame.data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self.damaged(frame.end.offset - len(frame.data) - _HEAD.size) from None

    def damaged(self, offset: int) -> BridgeError:
        return BridgeError(
            f"The recording {self.name} is damaged at byte {offset}. Use another copy of it, or a "
            f"copy of its first {offset} bytes, which are whole."
        )
