"""One client on a host, as its trainer sees it."""

import socket
import threading
import time

from stepwire._errors import BridgeError
from stepwire._launcher import Share
from stepwire._links import websocket
from stepwire._links.base import Link, LinkSettings
from stepwire._links.poller import Poller
from stepwire._links.stream import Stream
from stepwire._wire import hosts
from stepwire.launch._leasing.lease import Lease

_LEAST_BETWEEN_DIALS = 0.1


class HostedClient:
    """It owns the count of the links that were dialled to it, and the one that is under way."""

    def __init__(self, share: Share, number: int, lease: Lease, run: bytes) -> None:
        self.share, self.lease, self.run = share, lease, run
        self.order = hosts.Order(number, share.index, share.first_slot, share.num_envs)
        self.keys = hosts.Keys(lease.token, run, number)
        self.standing: hosts.Standing | None = None  # once its host has seen the order
        self.is_reported = False
        self.dials = 0
        self.why_unreached = ""
        self._link: Stream | None = None
        self._dialling: threading.Thread | None = None
        self._next_dial = 0.0
        self._lock = threading.Lock()  # for the next two
        self._connected: socket.socket | None = None
        self._is_dropped = False

    @property
    def is_linked(self) -> bool:
        return self._link is not None and self._link.state == "open"

    @property
    def has_ended(self) -> bool:
        return self.standing is not None and self.standing.fate is not None

    def new_link(self, poller: Poller, settings: LinkSettings) -> Link | None:
        """Dial if the client needs a link. A later call returns it."""
        if self._dialling and not self._dialling.is_alive():
            sock, self._connected, self._dialling = self._connected, None, None
            if sock:
                return self._upgrade(sock, poller, settings)
        awaits = self.standing.awaits if self.standing else 0
        # Either side may be the only one that knows the link to be dead.
        is_needed = awaits > self.dials or (self.dials and not self.is_linked)
        may_dial = not (self._dialling or self.has_ended or self.is_reported)
        if is_needed and may_dial and time.monotonic() >= self._next_dial:
            self.dials += 1
            self._next_dial = time.monotonic() + _LEAST_BETWEEN_DIALS
            self._dialling = threading.Thread(target=self._dial, name="stepwire dial", daemon=True)
            self._dialling.start()
        return None

    def _dial(self) -> None:
        lease = self.lease
        try:
            sock = websocket.connect(lease.address, lease.settings, self.keys.ticket(self.dials))
        except (OSError, BridgeError) as error:
            self.why_unreached = str(error)
            return
        with self._lock:
            if self._is_dropped:
                sock.close()
            else:
                self._connected = sock

    def _upgrade(self, sock: socket.socket, poller: Poller, settings: LinkSettings) -> Link | None:
        ticket = self.keys.ticket(self.dials)
        try:
            self._link = websocket.ask(sock, poller, settings, self.lease.address, ticket)
        except OSError as error:
            self.why_unreached = str(error)
            return None
        self.why_unreached = ""
        return self._link

    def drop(self) -> None:
        """A link that has been handed on is the server's to close."""
        with self._lock:
            self._is_dropped = True
            if self._connected:
                self._connected.close()
                self._connected = None
