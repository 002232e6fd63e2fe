"""One connection from the client, driven by hand and read with the server's own dialects."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from stepwire._check.table_driver import TableDriver
from stepwire._check.verdicts import Fault
from stepwire._errors import BridgeError, ProtocolError
from stepwire._links.base import Link
from stepwire._options import Options
from stepwire._wire import frames
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wording import printable
from stepwire.server._client_info import ClientInfo
from stepwire.server._dialects import plugrl
from stepwire.server._dialects.base import Dialect
from stepwire.server._dialects.client_batch import Reply
from stepwire.server._dialects.native import NativeDialect
from stepwire.server._joining.introductions import TokenExchange, read_infer, read_join, welcome
from stepwire.server._joining.run_spaces import RunSpaces
from stepwire.server._seat_connection import dismiss
from stepwire.server._state import Seat

_RANDOM_BYTES = 16
_MOST_UNREAD = 8
ALWAYS_GRANTED = {Feature.RESUME, Feature.AGENTS}
HORIZON = 3  # of the chunks that a PlugRL client gets


@dataclass
class RunSettings:
    """What the server's side holds, over all connections."""

    options: Options
    spaces: RunSpaces
    run: bytes


class Peer:
    """It owns one connection's unread messages, and the number of its last request."""

    client: ClientInfo
    dialect: Dialect
    observations: Layout
    actions: Layout
    join: m.Join
    place: Seat

    def __init__(
        self, link: Link, settings: RunSettings, wait: Callable[[Callable[[], object], str], None]
    ) -> None:
        self.link, self._settings, self._wait = link, settings, wait
        self.native = True
        self.authorization = ""
        self.exchange = TokenExchange()
        self.inbox: deque[Sequence[Buffer] | ProtocolError] = deque()
        self.down = ""  # why, once it is
        self.features: frozenset[str] = frozenset()  # that it lists
        self.granted: frozenset[str] = frozenset()  # that it was asked to use
        self.seq = 0
        self.table: TableDriver | None = None  # while its steps and chunks go through that
        self.unknown_key = False  # whether to add one to the next request, as a later server may
        self.reused = self.sent_frames = False  # whether it has, so far

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        self.native, self.authorization = native, authorization
        if not native:
            horizon, dim = (
                self._settings.options["action_horizon"],
                self._settings.spaces.action_dim([]),
            )
            self.link.send(plugrl.metadata(None, horizon, dim))
        return True

    def on_message(self, parts: Sequence[Buffer]) -> None:
        if len(self.inbox) < _MOST_UNREAD:  # more is a fault, which those that are kept show
            self.inbox.append(parts)

    def on_protocol_error(self, error: ProtocolError) -> None:
        self.inbox.append(error)
        self.link.close()

    def on_closed(self, reason: str) -> None:
        self.down = reason

    def dismiss(self, code: m.StopCode) -> None:
        if not self.down:
            dialect = NativeDialect if self.native else plugrl.PlugRLDialect
            dismiss(self.link, dialect, code, "stepwire check is trying this on purpose")
            self.down = "it was dismissed"

    def next(self, due: str) -> Sequence[Buffer]:
        self._wait(lambda: self.inbox or self.down, due)
        if not self.inbox:
            raise Fault(f"the link went down while {due} was due: {printable(self.down)}")
        message = self.inbox.popleft()
        if isinstance(message, ProtocolError):
            raise Fault(str(message))
        return message

    def read_handshake(self) -> None:
        """Hear the client out, up to where a server would seat it or turn it away."""
        if not self.native:
            self._infer = self.next("an `infer`")[0]
            return
        hello = self._expect(m.Hello)
        self.link.send(m.pack_message(self.exchange.challenge(hello)))
        self.join = self._expect(m.Join)
        for name, given in (("nonce", hello.nonce), ("id", self.join.id)):
            if len(given) != _RANDOM_BYTES:
                raise Fault(f"its `{name}` has {len(given)} bytes, not {_RANDOM_BYTES}")
        self.features = frozenset(self.join.features)

    def _expect(self, kind: type[m.Message]) -> Any:
        due = f"a `{kind.__name__.lower()}`"
        message = m.unpack_message(m.FROM_STRANGER, self.next(due))
        if type(message) is not kind:
            raise Fault(f"it sent a `{type(message).__name__.lower()}` while {due} was due")
        return message

    def seat(self, wanted: Collection[str] = (), token: str | None = None) -> None:
        """Read its spaces and welcome it, with the proof that `token` gives."""
        settings = self._settings
        options, self.granted = settings.options, self.features & {*ALWAYS_GRANTED, *wanted}
        if self.native:
            client = read_join(self.join, "", options, settings.spaces, self.granted)
            self.link.send(welcome(settings.run, self.granted, options, self.exchange.proof(token)))
        else:
            client = read_infer(self._infer, "", options, settings.spaces)
        actions = client.actions or settings.spaces.actions
        if actions is None:
            raise BridgeError(
                "The client speaks PlugRL, which declares no action space. Give it with "
                "--action-space, as in box:7 or discrete:2."
            )
        client.dialect.bind(client.observations, actions)
        self.client, self.dialect, self.features = client, client.dialect, client.features
        self.observations, self.actions = client.observations, actions
        self.place = Seat(client, client.dialect.size, None)

    def resume(self, earlier: "Peer") -> None:
        """Go on where a connection that was cut left off, with the schemas that it announced."""
        self.seq, self.dialect, self.client = earlier.seq, earlier.dialect, earlier.client
        self.place = earlier.place

    @contextlib.contextmanager
    def at_a_table(self) -> Iterator[TableDriver]:
        layouts = self.observations, self.actions
        with contextlib.closing(TableDriver(self.place, self.link, layouts, self._wait)) as driver:
            self.table = driver
            try:
                yield driver
            finally:
                self.table = None

    def send(self, request: m.Request) -> Reply | None:
        """Returns the reply if it needs no message. A request that has a number keeps it."""
        request.seq = self.seq = request.seq or self.seq + 1
        message = self.dialect.encode(request)
        if not isinstance(message, bytes):
            return message
        if self.unknown_key:
            header = {**m.unpack_message(m.ANYTHING, [message]), "from_a_later_version": [1]}
            message, self.unknown_key = m.pack_message(cast(m.Message, header)), False
        self.link.send(message)
        return None

    def ask(self, request: m.Request) -> Reply:
        reply: Reply | m.Leave | None
        if self.table and isinstance(request, (m.Step, m.Chunk)):
            request.seq = self.seq = self.seq + 1
            reply = self.table.ask(request, lambda: self.inbox or self.down)
        else:
            reply = self.send(request)
        due = f"the answer to a `{type(request).__name__.lower()}`"
        while reply is None:
            parts = self.next(due if self.native else "a `feedback` or the `infer` after it")
            reply = self.dialect.decode(parts, request)
            self._note_savings(parts)
        if isinstance(reply, m.Leave):
            raise Fault(f"it left while {due} was due: {printable(reply.reason)}")
        if reply.seq != request.seq:
            raise Fault(f"it answered request {reply.seq} when {request.seq} was due")
        return reply

    def _note_savings(self, parts: Sequence[Buffer]) -> None:
        """The dialects hide these, and the report should not pass what was never tried."""
        if not self.native:
            self.reused = self.reused or decode(m.ANYTHING, parts[0]).get("reuse") is not None
        else:
            self.sent_frames |= parts[0][:4] == frames.MARK
