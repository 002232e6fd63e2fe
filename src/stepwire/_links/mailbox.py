"""A box in shared memory for each direction of one shm:// connection.

While both processes are awake, a message passes through it with no system call. Each box holds one
message, and a POSIX semaphore says that it is there. Nobody ever waits on the semaphore: posting
and taking it is what orders the two processes' writes, on any CPU.
"""

import ctypes
import mmap
from collections.abc import Sequence

from stepwire._errors import ProtocolError
from stepwire._links.base import Link
from stepwire._links.poller import ASLEEP, FULL
from stepwire._links.region import Region
from stepwire._wire.arrays import Buffer

_BOX_BYTES = 128 << 10
_HEADER_BYTES = 64
CAPACITY = _BOX_BYTES - _HEADER_BYTES
_SIZE = 4  # the word of the header that follows the semaphore

_libc = ctypes.PyDLL(None)  # these calls never block, so they need not give up the GIL
_post, _take = _libc.sem_post, _libc.sem_trywait


def map_boxes(region: Region, *, create: bool) -> mmap.mmap:
    """Raises OSError if this process cannot use them, as a 32-bit one cannot."""
    if create:
        region.reserve(2 * _BOX_BYTES)
    memory = mmap.mmap(region.fd, 2 * _BOX_BYTES)
    for start in (0, _BOX_BYTES) if create else ():
        _libc.sem_init(_semaphore(memory, start), 1, 0)
    ours = (ctypes.c_uint64 * _SIZE)()
    _libc.sem_init(ours, 1, 0)
    if ours[FULL] or memory[: ctypes.sizeof(ours)] != bytes(ours):
        raise OSError("the semaphores of this process have another layout")
    return memory


def _semaphore(memory: mmap.mmap, start: int) -> object:
    return ctypes.byref(ctypes.c_char.from_buffer(memory, start))


class Mailbox:
    """One link's view of its two boxes. It keeps them mapped for as long as it lives."""

    def __init__(self, link: Link, memory: mmap.mmap, *, server: bool) -> None:
        self._link, self._memory = link, memory
        ours, theirs = (_BOX_BYTES, 0) if server else (0, _BOX_BYTES)
        self.incoming = memoryview(memory)[ours : ours + _HEADER_BYTES].cast("Q")
        self.outgoing = memoryview(memory)[theirs : theirs + _HEADER_BYTES].cast("Q")
        self._incoming_at, self._outgoing_at = ours + _HEADER_BYTES, theirs + _HEADER_BYTES
        self._our_semaphore = _semaphore(memory, ours)
        self._their_semaphore = _semaphore(memory, theirs)
        # The largest message to put in the peer's box. A client may not read its box at all, so the
        # server uses it only once the client has used the other.
        self._room = -1 if server else CAPACITY

    def post(self, message: Buffer, buffers: Sequence[Buffer] = ()) -> None:
        """`Link.post`."""
        header, size, start = self.outgoing, len(message), self._outgoing_at
        if buffers or size > self._room or header[FULL]:
            return self._link.send(message, buffers)
        self._memory[start : start + size] = message
        header[_SIZE] = size
        _post(self._their_semaphore)
        if header[ASLEEP]:
            self._link.send(b"")
        return None

    def take(self) -> None:
        """Deliver a copy, which the peer cannot change, of what `incoming[FULL]` announces."""
        link, start, self._room = self._link, self._incoming_at, CAPACITY
        if _take(self._our_semaphore) or (size := self.incoming[_SIZE]) > CAPACITY:
            error = ProtocolError("it has written over its mailbox in the shared memory")
            link.receiver.on_protocol_error(error)
        elif size > link.limit:
            link.receiver.on_protocol_error(link.too_large(size))
        else:
            link.receiver.on_message([self._memory[start : start + size]])
