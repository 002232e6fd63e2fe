"""The listener and the client's process, which the rules start, seat and end as they need."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterator

from stepwire import _links
from stepwire._check.client_process import ClientProcess
from stepwire._check.peer import ALWAYS_GRANTED, Peer, RunSettings
from stepwire._check.verdicts import Fault, NotChecked
from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._links.base import Link, LinkSettings, Listener
from stepwire._links.poller import Poller
from stepwire._links.region import can_share_memory
from stepwire._links.stream import Stream
from stepwire._options import DEFAULTS
from stepwire._wire import messages as m

_TICK = 0.01
_LAST_WORDS = 0.5
_MOST_PEERS = 64


class Harness:
    """It owns the listener, the client's process and its connections."""

    def __init__(self, line: str, address: Address, timeout: float, settings: RunSettings) -> None:
        self.settings = settings
        self.peer: Peer | None = None  # seated
        self.can_resync = False  # once that is known, it saves starting the command again
        self._line, self._timeout = line, timeout
        self._command: ClientProcess | None = None
        self._waiting: list[Peer] = []
        self._latest: Peer | None = None
        self._poller = Poller()
        self._listener = self._listen(address)
        self.address = self._listener.address
        self._is_told_where = not address.port  # or it could not know the port

    def _listen(self, address: Address) -> Listener:
        settings = LinkSettings(m.SUBPROTOCOL, DEFAULTS["max_message_bytes"])
        try:
            return _links.listen(address, self._poller, settings, self._accept)
        except OSError as error:
            raise BridgeError(f"Cannot listen on {address}: {error}. Change --listen.") from None

    @contextlib.contextmanager
    def on_shared_memory(self) -> Iterator[None]:
        """In the block, the command is started for a shm:// address."""
        if self.address.scheme == "shm":
            yield
            return
        if not can_share_memory() or not self._is_told_where:
            raise NotChecked("it needs --listen shm://NAME, on Linux")
        usual, self.address = self.address, Address.parse(f"shm://check-{secrets.token_hex(8)}")
        self.end()
        try:
            with contextlib.closing(self._listen(self.address)):
                yield
                self.end()
        finally:
            self.address = usual

    def _accept(self, link: Link) -> Peer:
        if len(self._waiting) >= _MOST_PEERS:
            self._waiting.pop(0).link.close()
        self._waiting.append(Peer(link, self.settings, self.wait))
        return self._waiting[-1]

    def start(self, token: str = "") -> None:
        self.end()
        ours = {"STEPWIRE_CONNECT": str(self.address), "STEPWIRE_TOKEN": token}
        self._command = ClientProcess(self._line, {**os.environ, **ours})

    def wait(self, done: Callable[[], object], due: str) -> None:
        command, deadline = self._command, time.monotonic() + self._timeout
        assert command
        while not done():
            if time.monotonic() > deadline:
                raise Fault(f"{due} did not come within {self._timeout:g} s (--timeout)")
            ended = command.status is not None
            # What it sent before it ended is still heard.
            if not self._poller.poll(_TICK) and ended and not done():
                raise Fault(f"{command.fate} while {due} was due")
            self._poller.check_timers(time.monotonic())

    def _spoken(self) -> Peer | None:
        return next((peer for peer in self._waiting if peer.inbox), None)

    def next_connection(self, due: str = "a connection with a first message") -> Peer:
        """The next connection, heard out but not yet seated."""
        self.wait(self._spoken, due)
        peer = self._spoken()
        assert peer
        self._waiting.remove(peer)
        self._latest = peer
        peer.read_handshake()
        return peer

    def new_connection(self) -> Peer:
        """A new connection, from the running command if it can be had."""
        if self.peer and self.can_resync:
            self.peer.dismiss("resync")
        else:
            self.start()
        self.peer = None
        return self.next_connection()

    def seat(self, peer: Peer, wanted: Collection[str] = (), token: str | None = None) -> Peer:
        peer.seat(wanted, token)
        self.peer = peer
        return peer

    def session(self, *wanted: str) -> Peer:
        """A seated connection that uses just these of the features that a `welcome` turns on."""
        if self.peer and self.peer.granted - ALWAYS_GRANTED == set(wanted):
            return self.peer
        return self.seat(self.new_connection(), wanted)

    def cut(self, peer: Peer) -> None:
        """End a connection without a word, as a network would."""
        self.peer, peer.down = None, "it was cut"
        if isinstance(peer.link, Stream):
            peer.link.abort()
        else:  # ZeroMQ cannot hang up on one peer
            self._listener.close()
            self._listener = self._listen(self.address)

    def cut_first_connection(self) -> None:
        self.wait(lambda: self._waiting, "a connection")
        self.cut(self._waiting.pop(0))

    def exit_status(self, after: str) -> int:
        command, self.peer = self._command, None
        assert command
        self.wait(lambda: command.status is not None or self._spoken(), f"its exit after {after}")
        if command.status is None:
            raise Fault(f"it connected again after {after}")
        return command.status

    def output(self) -> str:
        if self._latest and self._latest.down:
            self._let_it_finish()
        return self._command.output() if self._command else ""

    def _let_it_finish(self) -> None:
        """A client that crashes often closes its link before it says why."""
        deadline = time.monotonic() + _LAST_WORDS
        while self._command and self._command.status is None and time.monotonic() < deadline:
            self._poller.poll(_TICK)

    def end(self) -> None:
        """End the command, and forget its connections."""
        command, self._command, self.peer = self._command, None, None
        if command:
            command.end()
            deadline = time.monotonic() + 1
            while self._poller.poll(0) and time.monotonic() < deadline:
                pass
        while self._waiting:
            self._waiting.pop().link.close()

    def close(self) -> None:
        try:
            self.end()
        finally:
            self._listener.close()
            self._poller.close(0)
