"""Connections that hold no slots yet: handshakes, the token, and the limits on strangers."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stepwire._errors import IncompatibleClient, ProtocolError, TooLarge
from stepwire._links.base import Link
from stepwire._links.refusals import Refusals
from stepwire._options import Options
from stepwire._wire import auth
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wording import printable
from stepwire.server._dialects import plugrl
from stepwire.server._dialects.base import Dialect
from stepwire.server._dialects.native import NativeDialect
from stepwire.server._joining.admission import Admission
from stepwire.server._joining.introductions import TokenExchange
from stepwire.server._joining.resyncs import Resyncs
from stepwire.server._joining.tokenless import check_tokenless
from stepwire.server._seat_connection import dismiss
from stepwire.server._state import NoRoom

_JOIN_BYTES = 16 << 20
# A PlugRL client cannot resume, so it is worth waiting longer for its machine.
_PLUGRL_PATIENCE = 6
# A client that would try again at once hears only after this long that it must wait.
_PAUSE = 0.5


class PendingConnections:
    """It owns the handshakes that are under way, and their deadlines."""

    def __init__(
        self, options: Options, admission: Admission, status: Callable[[], dict[str, Any]]
    ) -> None:
        self.options, self.admission, self.status = options, admission, status
        self.handshakes: dict[Handshake, float] = {}  # and their deadlines, oldest first
        self.resyncs = Resyncs(options["num_envs"])
        self.refusals = Refusals()

    def accept(self, scheme: str, link: Link) -> "Handshake":
        if len(self.handshakes) >= self.options["max_pending"]:
            # The oldest goes, so that idle connections cannot keep a real client out.
            self._put_off(next(iter(self.handshakes)), "too many are joining (max_pending)")
        handshake = Handshake(self, link, scheme)
        self.handshakes[handshake] = time.monotonic() + self.options["join_timeout"]
        return handshake

    def check_timers(self, now: float) -> None:
        for handshake, deadline in list(self.handshakes.items()):
            if now < deadline:
                continue
            if handshake.must_wait:
                handshake.turn_away("wait", handshake.must_wait)
            else:
                self._put_off(handshake, "it did not join in time (join_timeout)")

    def _put_off(self, handshake: "Handshake", reason: str) -> None:
        # Not a resync, which would make a client that was resuming give up its slots.
        self.refusals.report(handshake.peer, reason)
        handshake.turn_away("wait", reason)

    def close(self, reason: str) -> None:
        for handshake in list(self.handshakes):
            handshake.turn_away("done", reason)


class Handshake:
    """Hears one new connection out, until it is seated or turned away."""

    def __init__(self, pending: PendingConnections, link: Link, scheme: str) -> None:
        self._pending, self._options, self._link, self._scheme = (
            pending,
            pending.options,
            link,
            scheme,
        )
        self.peer = link.peer
        self.must_wait = ""  # why, until it is told so
        self._dialect: type[Dialect] = NativeDialect
        self._exchange = TokenExchange()
        self._api_key: str | None = None
        self._allow(m.MAX_HELLO_BYTES)

    def _allow(self, size: int) -> None:
        self._link.limit = min(size, self._options["max_message_bytes"])

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        options = self._options
        if not native:
            is_shown = partial(auth.accepts_api_key, authorization=authorization)
            self._api_key = self._pending.admission.token_of(is_shown)
            if not is_shown(self._api_key):
                return False
            self._check_owner(self._api_key, wants_slots=True)
            self._dialect = plugrl.PlugRLDialect
            self._allow(options["max_message_bytes"])
            self._link.tolerate_silence(options["link_settings"].silence * _PLUGRL_PATIENCE)
            admission = self._pending.admission
            dim = admission.action_dim()
            self._link.send(plugrl.metadata(admission.num_envs, options["action_horizon"], dim))
        return True

    def on_message(self, parts: Sequence[Buffer]) -> None:
        if self.must_wait:
            return
        try:
            if self._dialect is NativeDialect:
                self._shake_hands(m.unpack_message(m.FROM_STRANGER, parts))
            else:
                self._pending.admission.admit_infer(
                    self._link, self._scheme, parts[0], self._api_key
                )
                del self._pending.handshakes[self]
        except NoRoom as error:
            if error.soon and self._dialect.rejoins_at_once:
                self.must_wait = str(error)
                self._pending.handshakes[self] = time.monotonic() + _PAUSE
            else:
                self.turn_away("wait" if error.soon else error.code, str(error))
        except IncompatibleClient as error:
            self.turn_away("refused", str(error))
        except ProtocolError as error:
            self.on_protocol_error(error)

    def _shake_hands(self, message: m.Hello | m.Join | m.Watch) -> None:
        admission, exchange = self._pending.admission, self._exchange
        if isinstance(message, m.Hello) == bool(exchange.nonces):
            raise ProtocolError("it must send one hello, and then a join")
        if isinstance(message, m.Hello):
            self._link.send(m.pack_message(exchange.challenge(message)))
            self._allow(_JOIN_BYTES)
            return
        token = admission.token_of(partial(exchange.proves, proof=message.proof))
        exchange.check(token, message.proof)
        self._check_owner(token, wants_slots=isinstance(message, m.Join))
        if isinstance(message, m.Watch):
            self._link.send(m.pack_message(m.Status(self._pending.status(), exchange.proof(token))))
            self._link.close()
        else:
            self._allow(self._options["max_message_bytes"])
            admission.admit_join(self._link, self._scheme, message, exchange, token)
        del self._pending.handshakes[self]

    def _check_owner(self, token: str | None, *, wants_slots: bool) -> None:
        if not token:
            try:
                check_tokenless(self._options, self._link, wants_slots=wants_slots)
            except OSError:
                raise IncompatibleClient("it hung up before its user could be looked up") from None

    def on_protocol_error(self, error: ProtocolError) -> None:
        if not isinstance(error, TooLarge):
            in_vain = self._dialect.rejoins_at_once and not self._pending.resyncs.may_help(
                self.peer, error, time.monotonic()
            )
            self.turn_away("refused" if in_vain else "resync", str(error))
        elif self._link.limit < self._options["max_message_bytes"]:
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
            self._pending.refusals.report(self.peer, reason)
        dismiss(self._link, self._dialect, code, reason)
