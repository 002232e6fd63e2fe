"""A box in shared memory for each direction of one shm:// connection.

While both processes are awake, a message passes through it with no system call. Each box holds one
message, and a POSIX semaphore says that it is there. Nobody ever waits on the semaphore: posting
and taking it is what orders the two processes' writes, on any CPU.
"""

import ctypes
import mmap

from stepwire._errors import ProtocolError
from stepwire._links.poller import FULL
from stepwire._links.region import Region
from stepwire._wire.arrays import Buffer

_BOX_BYTES = 128 << 10
_HEADER_BYTES = 64
CAPACITY = _BOX_BYTES - _HEADER_BYTES
_SIZE = 4  # the word of the header that follows the semaphore

_libc = ctypes.PyDLL(None)  # these calls never block, so they need not give up the GIL
_post, _take = _libc.sem_post, _libc.sem_trywait


class _Box:
    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self.words = memoryview(memory)[start : start + _HEADER_BYTES].cast("Q")
        self.semaphore = ctypes.byref(ctypes.c_char.from_buffer(memory, start))
        self.message_at = start + _HEADER_BYTES


class Mailbox:
    """One side's view of the two boxes. It keeps them mapped for as long as it lives."""

    def __init__(self, region: Region, *, server: bool) -> None:
        if server:
            region.reserve(2 * _BOX_BYTES)
        self._memory = memory = mmap.mmap(region.fd, 2 * _BOX_BYTES)
        to_client, to_server = _Box(memory, 0), _Box(memory, _BOX_BYTES)
        self._in, self._out = (to_server, to_client) if server else (to_client, to_server)
        self.incoming, self.outgoing = self._in.words, self._out.words
        for box in (to_client, to_server) if server else ():
            _libc.sem_init(box.semaphore, 1, 0)

    def put(self, message: Buffer) -> bool:
        """Returns False if the message is too large, or the last one has not been taken."""
        box, size = self._out, len(message)
        if size > CAPACITY or box.words[FULL]:
            return False
        self._memory[box.message_at : box.message_at + size] = message
        box.words[_SIZE] = size
        _post(box.semaphore)
        return True

    def take(self) -> bytes:
        """A copy of the message that `incoming[FULL]` announces, which the peer cannot change."""
        box = self._in
        if _take(box.semaphore) or (size := box.words[_SIZE]) > CAPACITY:
            raise ProtocolError("it has written over its mailbox in the shared memory")
        return self._memory[box.message_at : box.message_at + size]
