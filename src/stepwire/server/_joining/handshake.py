"""Connections that hold no slots yet: handshakes, the token, and the limits on strangers."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepwire._errors import ProtocolError, TooLarge, printable
from stepwire._links.base import Link
from stepwire._wire import auth, plugrl
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.plugrl_data import WrongKeys
from stepwire.server._client_info import dismiss
from stepwire.server._joining.spaces import IncompatibleClient
from stepwire.server._options import Options
from stepwire.server._state import NoRoom

log = logging.getLogger("stepwire")

_HELLO_BYTES = 4 << 10
_JOIN_BYTES = 16 << 20
_WARNINGS_A_MINUTE = 20
# A PlugRL client cannot resume, so it is worth waiting longer for its machine.
_PLUGRL_PATIENCE = 6


class Admitter(Protocol):
    def admit_native(self, link: Link, scheme: str, join: m.Join, proof: bytes) -> None: ...
    def admit_plugrl(self, link: Link, scheme: str, infer: Buffer) -> None: ...
    def action_dim(self) -> int | None: ...


class PendingConnections:
    def __init__(
        self, options: Options, admission: Admitter, status: Callable[[], dict[str, Any]]
    ) -> None:
        self.options, self.admission, self.status = options, admission, status
        self.handshakes: dict[Handshake, float] = {}  # and their deadlines, oldest first
        self.last_refusal = ""
        self._warned_at: deque[float] = deque(maxlen=_WARNINGS_A_MINUTE)

    def accept(self, scheme: str, link: Link) -> "Handshake":
        if len(self.handshakes) >= self.options.max_pending:
            # The oldest goes, so that idle connections cannot keep a real client out.
            self._put_off(next(iter(self.handshakes)), "too many are joining (max_pending)")
        handshake = Handshake(self, link, scheme)
        self.handshakes[handshake] = time.monotonic() + self.options.join_timeout
        return handshake

    def check_timers(self, now: float) -> None:
        for handshake, deadline in list(self.handshakes.items()):
            if now < deadline:
                break
            self._put_off(handshake, "it did not join in time (join_timeout)")

    def _put_off(self, handshake: "Handshake", reason: str) -> None:
        # Not a resync, which would make a client that was resuming give up its slots.
        self.report(handshake.peer, reason)
        handshake.turn_away("wait", reason)

    def close(self, reason: str) -> None:
        for handshake in list(self.handshakes):
            handshake.turn_away("done", reason)

    def report(self, peer: str, reason: str) -> None:
        """A stranger cannot flood the log."""
        now = time.monotonic()
        flooded = len(self._warned_at) == _WARNINGS_A_MINUTE and now < self._warned_at[0] + 60
        repeated = reason == self.last_refusal and now < self._warned_at[-1] + 10
        self.last_refusal = reason
        if not flooded and not repeated:
            self._warned_at.append(now)
            log.warning("Turned away %s: %s.", peer, reason)


class Handshake:
    def __init__(self, pending: PendingConnections, link: Link, scheme: str) -> None:
        self._pending, self._options, self._link, self._scheme = (
            pending,
            pending.options,
            link,
            scheme,
        )
        self.peer = link.peer
        self._native = True
        self._nonces = b""
        self._allow(_HELLO_BYTES)

    def _allow(self, size: int) -> None:
        self._link.limit = min(size, self._options.max_message_bytes)

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        options = self._options
        if not native:
            if not auth.accepts_api_key(options.token, authorization):
                return False
            self._native = False
            self._allow(options.max_message_bytes)
            self._link.tolerate_silence(options.link_settings.silence * _PLUGRL_PATIENCE)
            dim = self._pending.admission.action_dim()
            self._link.send(plugrl.metadata(options.num_envs, options.action_horizon, dim))
        return True

    def on_message(self, parts: Sequence[Buffer]) -> None:
        try:
            if self._native:
                self._shake_hands(m.unframe(m.FROM_STRANGER, parts))
            else:
                self._pending.admission.admit_plugrl(self._link, self._scheme, parts[0])
                del self._pending.handshakes[self]
        except NoRoom as error:
            self.turn_away("wait" if error.soon else "full", str(error))
        except (IncompatibleClient, WrongKeys) as error:
            self.turn_away("refused", str(error))
        except ProtocolError as error:
            self.on_protocol_error(error)

    def _shake_hands(self, message: m.Hello | m.Join | m.Watch) -> None:
        token = self._options.token
        if isinstance(message, m.Hello) == bool(self._nonces):
            raise ProtocolError("it must send one hello, and then a join")
        if isinstance(message, m.Hello):
            if m.VERSION not in message.versions:
                raise IncompatibleClient(
                    f"this server speaks only version {m.VERSION} of the protocol"
                )
            nonce = auth.nonce()
            self._nonces = message.nonce + nonce
            self._allow(_JOIN_BYTES)
            self._link.send(m.frame(m.Challenge(m.VERSION, nonce)))
            return
        if not auth.accepts(token, b"client", self._nonces, message.proof):
            raise IncompatibleClient(
                "its token is missing or wrong. Give it the trainer's STEPWIRE_TOKEN"
            )
        if message.proof and not token:  # it would take its slots, distrust us, and leave
            raise IncompatibleClient(
                "it has a token and the trainer has none. Give both the same, or neither"
            )
        proof = auth.prove(token, b"server", self._nonces)
        if isinstance(message, m.Watch):
            self._link.send(m.frame(m.Status(self._pending.status(), proof)))
            self._link.close()
        else:
            self._allow(self._options.max_message_bytes)
            self._pending.admission.admit_native(self._link, self._scheme, message, proof)
        del self._pending.handshakes[self]

    def on_protocol_error(self, error: ProtocolError) -> None:
        if not isinstance(error, TooLarge):
            self.turn_away("resync", str(error))
        elif self._link.limit < self._options.max_message_bytes:
            self.turn_away(
                "refused", f"its handshake is past the limit of {self._link.limit} bytes"
            )
        else:
            self.turn_away("refused", str(error))

    def on_closed(self, reason: str) -> None:
        del self._pending.handshakes[self]

    def turn_away(self, code: m.StopCode, reason: str) -> None:
        del self._pending.handshakes[self]
        reason = printable(reason, 4000)
        if code not in ("done", "wait"):
            self._pending.report(self.peer, reason)
        dismiss(self._link, self._native, code, reason)
