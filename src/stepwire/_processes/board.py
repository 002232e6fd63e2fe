"""The nameless file through which a process gives its children their work, and hears their fate.

It has room for each *place* that a child can hold, and then *parts*, which are written once. All
sides map it, so it costs no descriptor for each child. Each supervisor imports this module.
"""

import contextlib
import marshal
import mmap
import struct
import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise

WORDS_LIMIT = 1 << 16
# A place has the turn that is wanted, a report for even turns and one for odd, and spare room.
_REPORTS, _REPORT_SIZE, _SPARE, _PLACE_SIZE = 16, 64 + WORDS_LIMIT, 3 << 16, 1 << 19
_NUMBER = struct.Struct("q")


def room_for(places: int) -> int:
    """The size of a board that has no parts yet. It is a hole, which takes no disk until used."""
    return places * _PLACE_SIZE


def packed(parts: Sequence[bytes], places: int) -> list[bytes]:
    """What follows the places: the parts, their edges, and where those edges begin."""
    edges = list(accumulate(map(len, parts), initial=room_for(places)))
    return [*parts, marshal.dumps(edges), _NUMBER.pack(edges[-1])]


class Board:
    """One process's view of the file, as long as that was when the view was made."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)

    def parts(self) -> list[memoryview]:
        """For a child. Its owner reads only numbers and text from the file."""
        (end,) = _NUMBER.unpack(self.memory[-_NUMBER.size :])
        whole = memoryview(self.memory)
        return [whole[start:stop] for start, stop in pairwise(marshal.loads(whole[end:]))]


class _Number:
    """A field of a report, which is None until it has been written.

    It is stored with its writer's turn, so that one child's is never taken for another's.
    """

    def __init__(self, index: int) -> None:
        self._offset = index * 2 * _NUMBER.size

    def __get__(self, report: "Report", owner: type) -> int | None:
        at = report.start + self._offset
        if _NUMBER.unpack_from(report.memory, at)[0] != report.turn:
            return None
        return int(_NUMBER.unpack_from(report.memory, at + _NUMBER.size)[0])

    def __set__(self, report: "Report", number: int) -> None:
        # It may be read at any time, so the turn is written last, and read first.
        at = report.start + self._offset
        _NUMBER.pack_into(report.memory, at + _NUMBER.size, number)
        _NUMBER.pack_into(report.memory, at, report.turn)


class Report:
    """What is known of one child. `turn` counts the children that have had its place."""

    supervisor, pid = _Number(0), _Number(1)  # the ids of both processes
    code = _Number(2)  # as Popen's, once the child and all that it started have ended
    _size = _Number(3)

    def __init__(self, board: Board, place: int, turn: int) -> None:
        self._board, self.memory, self.place, self.turn = board, board.memory, place, turn
        self._place = place * _PLACE_SIZE
        self.start = self._place + _REPORTS + turn % 2 * _REPORT_SIZE

    @property
    def words(self) -> bytes:
        """The end of its output, or why it is ending."""
        return self.memory[self.start + 64 : self.start + 64 + min(self._size or 0, WORDS_LIMIT)]

    @words.setter
    def words(self, data: bytes) -> None:
        data = data[-WORDS_LIMIT:]
        self.memory[self.start + 64 : self.start + 64 + len(data)] = data
        self._size = len(data)

    @property
    def is_wanted(self) -> bool:
        """False once its owner has ended it, which may be before it has started."""
        return bool(_NUMBER.unpack_from(self.memory, self._place)[0] == self.turn)

    @is_wanted.setter
    def is_wanted(self, wanted: bool) -> None:
        if wanted or self.is_wanted:
            _NUMBER.pack_into(self.memory, self._place, self.turn * wanted)

    @property
    def spare(self) -> memoryview:
        """Room for what the children of one place leave to each other."""
        return memoryview(self.memory)[self._place + _SPARE : self._place + _PLACE_SIZE]

    def wait_for_place(self) -> None:
        """Until the supervisor before this one has ended, and so its ports and files are free."""
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.lockf(self._board.descriptor, fcntl.LOCK_EX, 1, self.place)
