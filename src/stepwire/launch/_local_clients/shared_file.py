"""The nameless file through which `Local` and its clients talk outside the link.

It is every client's standard input. It holds the run's parts, written once, and a report for each
client. All sides map it, so it costs the trainer no descriptor for each client.
"""

import mmap
import pickle
import struct
import tempfile
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import IO

from stepwire._wording import printable

_TEXT_LIMIT = 20_000
# A report's fields, by their offsets.
_PID, _SEEDED, _TROUBLE_SIZE, _TROUBLE, _IMPORTS, _REPORT_SIZE = 0, 16, 64, 80, 1 << 17, 1 << 19
_UNCARRIED_SIZE, _UNCARRIED, _UNCARRIED_LIMIT = 100_000, 100_016, 5_000
_NUMBER = struct.Struct("Q")


def create(parts: Sequence[bytes], clients: int) -> IO[bytes]:
    """The layout is the reports, the parts, the parts' edges, and where those edges begin."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        start = file.seek(clients * _REPORT_SIZE)  # a hole, which takes no room until it is used
        file.writelines(parts)
        edges = list(accumulate(map(len, parts), initial=start))
        file.write(pickle.dumps(edges) + _NUMBER.pack(edges[-1]))
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


def read_parts(memory: mmap.mmap) -> list[memoryview]:
    """For a client. The trainer never unpickles anything from the file."""
    (end,) = _NUMBER.unpack(memory[-_NUMBER.size :])
    whole = memoryview(memory)
    return [whole[start:stop] for start, stop in pairwise(pickle.loads(whole[end:]))]


def map_reports(file: IO[bytes], clients: int) -> mmap.mmap:
    return mmap.mmap(file.fileno(), clients * _REPORT_SIZE)


class Report:
    """What one client tells the trainer, and the replacements that come after it.

    `turn` counts the clients that have had its place. A number is stored with its writer's turn,
    so that one client's id or trouble is never taken for another's.
    """

    def __init__(self, memory: mmap.mmap, index: int, turn: int) -> None:
        self._memory, self._start, self._turn = memory, index * _REPORT_SIZE, turn

    @property
    def pid(self) -> int:
        return self._read_number(_PID)

    @pid.setter
    def pid(self, pid: int) -> None:
        self._write_number(_PID, pid)

    @property
    def seeded(self) -> str:
        """The function with which envs that share the process have seeded a global generator."""
        size = self._memory[self._start + _SEEDED]
        return self._read(_SEEDED + 1, size)

    @seeded.setter
    def seeded(self, name: str) -> None:
        self._memory[self._start + _SEEDED] = self._write(_SEEDED + 1, name)

    @property
    def trouble(self) -> str:
        """Why the client is ending."""
        return self._read(_TROUBLE, self._read_number(_TROUBLE_SIZE))

    @trouble.setter
    def trouble(self, text: str) -> None:
        size = self._write(_TROUBLE, printable(text, _TEXT_LIMIT, lines=True)[-_TEXT_LIMIT - 8 :])
        self._write_number(_TROUBLE_SIZE, size)

    @property
    def uncarried(self) -> list[str]:
        """The values in the trainer's modules that this client could not be given."""
        return self._read(_UNCARRIED, self._read_number(_UNCARRIED_SIZE)).splitlines()

    def add_uncarried(self, line: str) -> None:
        text = "\n".join([*self.uncarried, printable(line, 300)])[:_UNCARRIED_LIMIT]
        self._write_number(_UNCARRIED_SIZE, self._write(_UNCARRIED, text))

    @property
    def imports(self) -> memoryview:
        """Room for the record of the files that were imported in this place."""
        return memoryview(self._memory)[self._start + _IMPORTS : self._start + _REPORT_SIZE]

    def _write_number(self, offset: int, number: int) -> None:
        # The trainer may read at any time, so the turn is written last, and read first.
        _NUMBER.pack_into(self._memory, self._start + offset + _NUMBER.size, number)
        _NUMBER.pack_into(self._memory, self._start + offset, self._turn)

    def _read_number(self, offset: int) -> int:
        if _NUMBER.unpack_from(self._memory, self._start + offset)[0] != self._turn:
            return 0
        return int(_NUMBER.unpack_from(self._memory, self._start + offset + _NUMBER.size)[0])

    def _write(self, offset: int, text: str) -> int:
        data, start = text.encode(), self._start + offset
        self._memory[start : start + len(data)] = data
        return len(data)

    def _read(self, offset: int, size: int) -> str:
        start = self._start + offset
        data = self._memory[start : min(start + size, self._start + _IMPORTS)]
        return printable(data.decode(errors="replace"), 2 * _TEXT_LIMIT, lines=True)
