"""A trainer's standing connection to one host."""

import contextlib
import os
import socket
import threading
import time
from dataclasses import replace
from typing import NamedTuple

from stepwire._client.trainer_connection import TrainerConnection
from stepwire._errors import BridgeError
from stepwire._launcher import LaunchSpec
from stepwire._links.base import SILENT_PERIODS
from stepwire._processes import lookup
from stepwire._wire import hosts
from stepwire._wire import messages as m
from stepwire._wording import printable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_LARGEST_OFFER = 64 << 20


class Terms(NamedTuple):
    """What a trainer brings to every host."""

    env_kwargs: dict[str, bytes]
    token: str | None
    tls_ca: str | None


class _HostConnection(TrainerConnection):
    decoder = hosts.FROM_HOST
    called, caller = "host", "trainer"


class Lease(threading.Thread):
    """Tells a host what is wanted, and keeps its newest offer. It owns the link for that.

    Its own thread dials and waits, so that no step does. Other threads only read its attributes,
    each of which is replaced whole, and `news` is set whenever one has changed.
    """

    def __init__(self, host: str, terms: Terms, plan: LaunchSpec, news: threading.Event) -> None:
        self._connection = _HostConnection(host, terms.token, plan.keepalive, terms.tls_ca)
        self.address, self.token = self._connection.address, self._connection.token
        limited = replace(self._connection.settings, max_message_bytes=_LARGEST_OFFER)
        self.settings = self._connection.settings = limited
        super().__init__(name=f"stepwire lease on {self.address}", daemon=True)
        self._terms, self._plan, self._news = terms, plan, news
        self.offer: hosts.Offer | None = None  # while the link is up
        self.why_down = ""  # after an attempt has failed
        self.down_since = time.monotonic()
        self.refusal: BridgeError | None = None  # of the last attempt
        self._wanted: tuple[bytes, list[hosts.Order]] = b"", []
        self.run_id = b""  # the host's name for the run, once it has answered
        self._give_up_at: float | None = None  # once it is released
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._connection.poller.add(self._bell.fileno(), lambda _: self._bell.recv(4096))
        self.start()

    def want(self, run: bytes, orders: list[hosts.Order]) -> None:
        """They are dropped if the host has forgotten that run."""
        if (run, orders) != self._wanted:
            self._wanted = run, orders
            self._ring()

    def release(self, within: float) -> None:
        """The thread ends once the host has ended the run's clients, or after that many seconds."""
        self._give_up_at = time.monotonic() + within
        self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # it has been rung enough, or the thread has ended
            self._ringer.send(b"\0")

    def run(self) -> None:
        connection, pause = self._connection, _FIRST_PAUSE
        with self._bell, self._ringer, contextlib.closing(connection):
            while self._has_business():
                try:
                    if self._open():
                        pause = _FIRST_PAUSE
                        self._converse()
                except BridgeError as error:
                    self.refusal, connection.why_down = error, str(error).rstrip(".")
                if self.offer:
                    self.down_since = time.monotonic()
                self.why_down, self.offer = connection.why_down or "it has hung up", None
                self._news.set()
                connection.hang_up()
                connection.poller.check_timers(time.monotonic())
                if self._has_business():
                    connection.poller.poll(pause := min(pause * 2, _LONGEST_PAUSE))

    def _has_business(self) -> bool:
        """A run that is released while the link is down is worth a few more attempts."""
        give_up_at = self._give_up_at
        return give_up_at is None or (bool(self.run_id) and time.monotonic() < give_up_at)

    def _open(self) -> bool:
        def introduce(proof: bytes) -> hosts.Lease:
            return hosts.Lease(
                keepalive=float(self._plan.keepalive),
                patience=float(min(self._plan.reconnect_timeout, hosts.LONGEST_PATIENCE)),
                env_kwargs=self._terms.env_kwargs,
                run=self.run_id,
                proof=proof,
                name=m.as_unicode(socket.gethostname()),
                machine=lookup.machine(),
                pid=os.getpid(),
            )

        return self._hear(self._connection.open(introduce))

    def _hear(self, message: object) -> bool:
        """Returns whether the conversation goes on."""
        if isinstance(message, hosts.Offer):
            self.run_id, self.refusal, self.offer = message.run, None, message
            self._news.set()
            return True
        if isinstance(message, m.Stop) and message.code == "resync":
            raise BridgeError(
                f"{self.address} is a trainer, and not a host. Start one with `stepwire serve`."
            )
        if isinstance(message, m.Stop) and message.code == "refused":
            reason = printable(message.reason, 4000)
            raise BridgeError(f"The host at {self.address} refused this trainer: {reason}.")
        if isinstance(message, m.Stop):
            self._connection.why_down = printable(message.reason)
            if message.code == "done":
                self.run_id = b""
        elif message is not None:
            raise self._connection.blame(
                message if isinstance(message, Exception) else "out of order"
            )
        return False

    def _converse(self) -> None:
        connection, told, said_farewell = self._connection, None, False
        period = min(self._plan.keepalive, SILENT_PERIODS) / SILENT_PERIODS
        while True:
            while connection.inbox:
                if not self._hear(connection.inbox.popleft()):
                    return
            link, wanted = connection.link, self._wanted
            if not link:
                return
            if self._give_up_at is not None and not said_farewell:  # however late it has become
                link.send(m.pack_message(hosts.Release()))
                said_farewell = True
            elif not self._has_business():
                return
            elif wanted is not told and wanted[0] == self.run_id:
                link.send(m.pack_message(hosts.Want(wanted[1])))
                told = wanted
            connection.poller.poll(period)
            connection.poller.check_timers(time.monotonic())
