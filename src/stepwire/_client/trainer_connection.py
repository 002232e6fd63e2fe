"""A connection to a server, from the dialling side."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from stepwire import _links
from stepwire._errors import BridgeError, ProtocolError
from stepwire._links import owners
from stepwire._links.address import Address
from stepwire._links.base import KEEPALIVE, KEEPALIVE_RANGE, Link, LinkSettings
from stepwire._links.poller import Poller
from stepwire._numbers import check_number
from stepwire._wire import auth
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.frames import MARK, RequestFrames
from stepwire._wording import printable

_connections: "weakref.WeakSet[TrainerConnection]" = weakref.WeakSet()


class TrainerConnection:
    """It owns the link, if there is one, and the messages that have come and not been read."""

    decoder = m.FROM_SERVER
    called, caller = "server", "client"  # what errors name the two sides

    def __init__(
        self,
        connect: str,
        token: str | None,
        keepalive: float = KEEPALIVE,
        tls_ca: str | None = None,
        curve_key: str | None = None,
        secret: str | None = None,
        *,
        insecure: bool = False,
    ) -> None:
        """`secret` is for one of Local's own children, and makes each side trust the other."""
        check_number("keepalive", keepalive, *KEEPALIVE_RANGE)
        self.secret = secret
        self.address = Address.parse(connect)
        for name, given, scheme in (("tls_ca", tls_ca, "wss"), ("curve_key", curve_key, "tcp")):
            if given and self.address.scheme != scheme:
                raise ValueError(f"{name} is for {scheme}://, and would not protect {connect}")
        self.token = auth.find_token(token)
        self._insecure = _is_insecure(insecure)
        self.settings = LinkSettings(
            m.SUBPROTOCOL, keepalive=keepalive, tls_ca=tls_ca, curve_key=curve_key
        )
        self.poller = Poller()
        self.link: Link | None = None
        self.inbox: deque[Any] = deque()
        self.why_down = ""
        self.frames: RequestFrames | None = None  # how to read them, if it serves envs
        # An env's fork inherits the socket and the poller, and must leave both to its parent.
        self.in_a_fork = False
        _connections.add(self)

    def check_not_in_a_fork(self) -> None:
        if self.in_a_fork:
            raise BridgeError(
                "This process is a fork of a client, so it cannot serve the client's envs. End a "
                "fork with sys.exit() or os._exit(), also when it raises."
            )

    def open(self, introduce: Callable[[bytes], m.Message]) -> Any:
        """Dial, shake hands, and send what `introduce` makes of the proof.

        Returns the server's answer, or None if the server cannot be reached.
        """
        self._forget()
        try:
            self.link = self._dial()
        except OSError as error:
            self.why_down = error.strerror or str(error)
            return None
        try:
            return self._shake_hands(introduce)
        except BaseException:
            self._forget()  # so that an unproven server is neither obeyed nor told anything
            raise

    def _dial(self) -> Link:
        return _links.dial(self.address, self.poller, self.settings, self)

    def _forget(self) -> None:
        self.hang_up()
        self.inbox.clear()

    def _shake_hands(self, introduce: Callable[[bytes], m.Message]) -> Any:
        nonces = auth.nonce()
        answer = self._ask(m.Hello([m.VERSION], nonces))
        if answer is not None and type(answer) is not m.Stop:
            try:
                self._check_owner()
            except OSError:  # of a server that was never identified, only a stop counts
                answer = next((each for each in self.inbox if type(each) is m.Stop), None)
                self._forget()
                self.why_down = "the connection closed"
        if type(answer) is m.Challenge:
            nonces += answer.nonce
            introduction = introduce(auth.prove(self.token, b"client", nonces))
            if isinstance(introduction, m.Join):
                introduction.child_proof = auth.prove(self.secret, b"client", nonces)
            answer = self._ask(introduction)
        if answer is None or type(answer) is m.Stop:
            self.hang_up()
        elif not auth.accepts(self.token, b"server", nonces, getattr(answer, "proof", b"")):
            raise BridgeError(
                f"The {self.called} at {self.address} does not hold this {self.caller}'s token, so "
                "it may not be yours. Give both the same STEPWIRE_TOKEN, or unset it for both."
            )
        elif not auth.accepts(self.secret, b"server", nonces, getattr(answer, "parent_proof", b"")):
            raise BridgeError(
                f"The server at {self.address} is not the one that started this client."
            )
        return answer

    def _check_owner(self) -> None:
        """Without a token, that is all there is to know a server by. Raises OSError if it left."""
        if self.token or self._insecure or not owners.can_tell():
            return
        if not self.link:
            raise ConnectionResetError
        if who := owners.stranger(self.link, on_this_machine_only=True):
            raise BridgeError(
                f"The server at {self.address} belongs to {who}, so it may not be yours. Give both "
                "the same STEPWIRE_TOKEN. Or, if you trust every user of this machine, pass "
                "--insecure, which in Python is insecure=True."
            )

    def _ask(self, message: m.Message) -> Any:
        deadline = time.monotonic() + self.settings.handshake_timeout
        if self.link:
            self.link.send(m.pack_message(message))
        while self.link and not self.inbox:
            if time.monotonic() > deadline:
                self.why_down = "the server did not answer"
                return None
            self.poller.poll(0.5)
        answer = self.inbox.popleft() if self.inbox else None
        if isinstance(answer, ProtocolError):
            raise self.blame(answer)
        return answer

    def blame(self, error: object) -> BridgeError:
        return BridgeError(f"{self.address} is not a working stepwire server: {printable(error)}.")

    def hang_up(self) -> None:
        if self.link:
            self.link.close()
            self.link = None

    def close(self) -> None:
        if not self.in_a_fork:
            self.hang_up()
            self.poller.close(0.25)

    def on_message(self, parts: Sequence[Buffer]) -> None:
        try:
            if self.frames and parts[0][:4] == MARK:
                self.inbox.append(self.frames.read(parts[0]))
            else:
                self.inbox.append(m.unpack_message(self.decoder, parts))
        except ProtocolError as error:
            self.on_protocol_error(error)

    def on_protocol_error(self, error: ProtocolError) -> None:
        self.inbox.append(error)
        self.hang_up()

    def on_closed(self, reason: str) -> None:
        self.link, self.why_down = None, reason

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        return False


def _is_insecure(given: bool) -> bool:
    if given not in (False, True):
        raise ValueError(f"insecure must be False or True, not {given!r}")
    return given or os.environ.get("STEPWIRE_INSECURE") == "1"


def _disown_connections() -> None:
    """In a process that was just forked."""
    for connection in _connections:
        connection.in_a_fork, connection.link = True, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_connections)
