"""What a run keeps on disk: all that its envs have been asked, and their logbooks.

Checkpoints hold the history, so its format must stay readable. It is a block file whose first line
is `stepwire history 1`. A block has up to 256 of one client's requests, as a msgpack map:

    forms         each distinct request, without its `ops` and its actions' bytes, but with
                  their sizes
    form_numbers  for each request, a uint32 that names its form
    steps         for each request, an int64 that is its step less the one before
    data          each request's `ops` and actions in turn
    sums          for each env, a uint64 XXH3 of all its digests in the block
    marks         16 bits each of every observation, reward and pair of flags, by which
                  `Diverged` finds the step
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import msgspec

from stepwire._records.block_file import Block, BlockFile, packed
from stepwire._records.entries import Entry
from stepwire._records.stretches import OpenStretch
from stepwire._wire import messages as m

_MOST_ITEMS, _MOST_BYTES = 256, 4 << 20  # of a block that is still in memory
_read_pieces = msgspec.msgpack.Decoder(list[tuple[int, bytes]]).decode


class _OpenBlock(Protocol):
    count: int
    size: int  # in bytes

    def add(self, item: Any, /) -> None: ...
    def encode(self) -> bytes: ...


class _OpenPieces:
    def __init__(self, envs: int) -> None:
        self._pieces: list[tuple[int, bytes]] = []
        self.count = self.size = 0

    def add(self, piece: tuple[int, bytes]) -> None:
        self._pieces.append(piece)
        self.count, self.size = self.count + 1, self.size + len(piece[1])

    def encode(self) -> bytes:
        return m.to_msgpack(self._pieces)


class _Blocks:
    """It owns a file of blocks, and for each seat's slots the items of the next."""

    def __init__(self, limit: float, new_block: Callable[[int], _OpenBlock]) -> None:
        self.file, self._new_block = BlockFile(limit), new_block
        self._open: dict[range, _OpenBlock] = {}

    def _add(self, slots: range, item: Any) -> None:
        block = self._open.get(slots) or self._open.setdefault(slots, self._new_block(len(slots)))
        block.add(item)
        if block.count >= _MOST_ITEMS or block.size >= _MOST_BYTES:
            self.flush(slots)

    def _packed(self, slots: range) -> bytes:
        return packed(slots, self._open[slots].encode())

    def flush(self, slots: range) -> None:
        if slots in self._open:
            self.file.append(self._packed(slots))
            del self._open[slots]

    def start_again(self, slots: range) -> None:
        """Those envs have given way to new ones, to which none of this has happened."""
        self._open.pop(slots, None)
        if self.file.size:
            self.file.append(packed(slots, b""))

    def blocks(self, slots: range) -> Iterator[Block]:
        self.flush(slots)
        return self.file.blocks(slots)

    def pieces(self) -> AbstractContextManager[list[memoryview]]:
        """All of it, for a checkpoint. However often it is saved, its blocks stay as large."""
        return self.file.pieces(map(self._packed, self._open))

    def load(self, pieces: list[memoryview]) -> None:
        self._open.clear()
        self.file.load(pieces)


class History(_Blocks):
    """Asking new envs all of this brings them to where the present ones are."""

    def __init__(self, limit: float) -> None:
        super().__init__(limit, OpenStretch)
        self._reset: set[int] = set()  # slots whose env's state follows from what it is asked

    def add(self, slots: range, entry: Entry) -> None:
        if type(entry.request) is m.Rebuild:
            self._reset.difference_update(slots[env] for env in entry.request.envs)
        self._add(slots, self._with_first_states(slots, entry) if entry.saved_states else entry)

    def _with_first_states(self, slots: range, entry: Entry) -> Entry:
        """Only the saved states up to an env's first reset are kept, and no fingerprint."""
        firsts = [pair for pair in entry.saved_states if slots[pair[0]] not in self._reset]
        if not isinstance(entry.request, m.Call):
            self._reset.update(slots[env] for env, _ in firsts)
        # Empty ones show what kind of client has saved the states.
        marks = [m.Fingerprint(env) for env, _ in firsts if entry.fingerprints]
        return msgspec.structs.replace(entry, saved_states=firsts, fingerprints=marks)

    def start_again(self, slots: range) -> None:
        super().start_again(slots)
        self._reset.difference_update(slots)

    def note_as_reset(self, slots: range) -> None:
        """What has been loaded holds their first resets."""
        self._reset.update(slots)


class Logbooks(_Blocks):
    """For each env, the pieces that its client has sent with its fingerprints."""

    def __init__(self, limit: float) -> None:
        super().__init__(limit, _OpenPieces)

    def add(self, slots: range, env: int, piece: bytes | None) -> None:
        if piece and not self.file.gap:
            self._add(slots, (env, piece))

    def forget(self, slots: range, env: int) -> None:
        """That env has been made again. An empty piece stands for this."""
        if not self.file.gap:
            self._add(slots, (env, b""))

    def of(self, slots: range) -> list[bytes | None]:
        books = {slot: bytearray() for slot in slots}
        for block in self.blocks(slots):
            wanted = set(block.wanted)
            for env, piece in _read_pieces(block.data):
                if (slot := block.slots[env]) in wanted:
                    books[slot] += piece
                    if not piece:
                        books[slot].clear()
        return [bytes(book) or None for book in books.values()]
