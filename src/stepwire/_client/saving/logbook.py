"""An env's logbook: state that is too large to save before every reset, so only its growth is.

The server joins an env's pieces, and gives them back when it restores the env.
"""

import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

from stepwire._client.saving import global_generators
from stepwire._client.saving.monitors import MonitorPieces, monitors_of
from stepwire._wire import messages as m
from stepwire._wire.values import PLAIN

_LENGTH = struct.Struct("<I")


class Logbook:
    """Of one env's Monitors. A client's first env also notes where the global generators began."""

    def __init__(self, env: Any, leads: bool) -> None:
        self._monitors = [MonitorPieces(each) for each in monitors_of(env)]
        # A client in another thread shares its generators with a program that may be the trainer.
        self._keeps_generators = leads and threading.current_thread() is threading.main_thread()
        self._owes_generators = self._keeps_generators
        self.has_set_generators = False
        self.unsent = b""  # pieces, of which there are several if a request has failed

    def generators(self) -> bytes:
        """Their states, until its first piece has been written."""
        states = self._owes_generators and global_generators.states()
        return m.to_msgpack(PLAIN.pack(states)) if states else b""

    def restore_generators(self, saved: bytes) -> None:
        if saved and self._keeps_generators:
            self.has_set_generators = True
            for name, state in PLAIN.unpack(m.ANYTHING.decode(saved)).items():
                if name in sys.modules:
                    global_generators.set_state(name, state)

    def write(self) -> None:
        """Add a piece to `unsent`, if there is anything new."""
        parts = [self.generators(), *(each.next_piece() for each in self._monitors)]
        self._owes_generators = False
        if any(parts):
            data = m.to_msgpack(PLAIN.pack(parts))
            self.unsent += _LENGTH.pack(len(data)) + data

    def restore(self, whole: bytes) -> None:
        pieces = list(_pieces(whole))
        self.restore_generators(pieces[0][0])
        self._owes_generators, self.unsent = False, b""
        for place, monitor in enumerate(self._monitors, 1):
            monitor.restore(piece[place] for piece in pieces if piece[place:] and piece[place])


def _pieces(whole: bytes) -> Iterator[list[Any]]:
    at = 0
    while at < len(whole):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(whole, at)[0]
        yield PLAIN.unpack(m.ANYTHING.decode(whole[start:at]))
