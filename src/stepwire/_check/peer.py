"""One connection from the client, driven by hand and read with the server's own dialects."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from gymnasium import Space
from gymnasium.spaces import Box

from stepwire._check.blame import blame
from stepwire._check.verdicts import Fault
from stepwire._errors import BridgeError, ProtocolError, printable
from stepwire._links.base import Link
from stepwire._wire import auth, plugrl, spaces, values
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.layout import Layout
from stepwire._wire.native import NativeDialect
from stepwire._wire.plugrl_data import Selection
from stepwire.server._client_info import dismiss
from stepwire.server._options import Options

_DEPTH = values.MAX_DEPTH
_RANDOM_BYTES = 16
_MOST_UNREAD = 8
HORIZON = 3  # of the chunks that a PlugRL client gets


@dataclass
class RunSettings:
    """What the server's side holds, over all connections."""

    action_space: Space[Any] | None
    selection: Selection
    run: bytes
    horizon: int = 1


class Peer:
    dialect: NativeDialect | plugrl.PlugRLDialect
    observations: Layout
    actions: Layout
    join: m.Join

    def __init__(
        self, link: Link, settings: RunSettings, wait: Callable[[Callable[[], object], str], None]
    ) -> None:
        self.link, self._settings, self._wait = link, settings, wait
        self.native = True
        self.authorization = ""
        self.nonces = b""
        self.inbox: deque[Sequence[Buffer] | ProtocolError] = deque()
        self.down = ""  # why, once it is
        self.features: frozenset[str] = frozenset()  # that it lists
        self.granted: frozenset[str] = frozenset()  # that it was asked to use
        self.seq = 0
        self.unknown_key = False  # whether to add one to the next request, as a later server may
        self.compressed = self.reused = False  # whether it has, so far

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        self.native, self.authorization = native, authorization
        if not native:
            space = self._settings.action_space
            dim = math.prod(space.shape) if isinstance(space, Box) else None
            metadata = decode(m.ANYTHING, plugrl.metadata(0, self._settings.horizon, dim))
            del metadata["data"]["num_envs"]  # as many as the client turns out to have
            self.link.send(m.to_msgpack(metadata))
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
            dismiss(self.link, self.native, code, "stepwire check is trying this on purpose")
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
        if m.VERSION not in hello.versions:
            raise Fault(f"its `versions` lacks {m.VERSION}")
        nonce = auth.nonce()
        self.nonces = hello.nonce + nonce
        self.link.send(m.frame(m.Challenge(m.VERSION, nonce)))
        self.join = self._expect(m.Join)
        for name, given in (("nonce", hello.nonce), ("id", self.join.id)):
            if len(given) != _RANDOM_BYTES:
                raise Fault(f"its `{name}` has {len(given)} bytes, not {_RANDOM_BYTES}")
        self.features = frozenset(self.join.features)

    def _expect(self, kind: type[m.Message]) -> Any:
        due = f"a `{kind.__name__.lower()}`"
        message = m.unframe(m.FROM_STRANGER, self.next(due))
        if type(message) is not kind:
            raise Fault(f"it sent a `{type(message).__name__.lower()}` while {due} was due")
        return message

    def seat(self, wanted: Collection[str] = (), token: str | None = None) -> None:
        """Read its spaces and welcome it, with the proof that `token` gives."""
        most = Options.max_envs_per_client
        self.granted = self.features & {"resume", *wanted}
        if not self.native:
            self._seat_plugrl(most)
            return
        join = self.join
        if not 1 <= join.num_envs <= most:
            raise Fault(f"it has {join.num_envs} envs, and a client may have 1 to {most}")
        self.observations, self.actions = (
            Layout(spaces.build(decode(m.ANYTHING, described), _DEPTH), root)
            for described, root in (
                (join.observation_space, "observation"),
                (join.action_space, "action"),
            )
        )
        if join.metadata:
            values.unpack(decode(m.ANYTHING, join.metadata))
        digested = "digest" in self.granted
        self.dialect = NativeDialect(join.num_envs, self.observations, _DEPTH, digested)
        proof = auth.prove(token, b"server", self.nonces)
        limits = Options.max_message_bytes, _DEPTH
        self.link.send(m.frame(m.Welcome(self._settings.run, sorted(self.granted), *limits, proof)))

    def _seat_plugrl(self, most: int) -> None:
        try:
            self.dialect = plugrl.PlugRLDialect(self._infer, self._settings.selection, _DEPTH, most)
            if self._settings.action_space is None:
                raise BridgeError(
                    "The client speaks PlugRL, which declares no action space. Give it with "
                    "--action-space, as in box:7 or discrete:2."
                )
            self.observations = Layout(self.dialect.space, "observation")
            self.actions = Layout(self._settings.action_space, "action")
            self.dialect.bind(self.observations, self.actions)
        except ProtocolError as error:
            raise Fault(str(error), blame(error)) from None
        self.features = self.dialect.features

    def send(self, request: m.Request) -> m.Reply | None:
        """Returns the reply if it needs no message. A request that has a number keeps it."""
        request.seq = self.seq = request.seq or self.seq + 1
        message = self.dialect.encode(request)
        if not isinstance(message, bytes):
            return message
        if self.unknown_key:
            header = {**m.unframe(m.ANYTHING, [message]), "from_a_later_version": [1]}
            message, self.unknown_key = m.frame(cast(m.Message, header)), False
        self.link.send(message)
        return None

    def ask(self, request: m.Request) -> m.Reply:
        reply: m.Reply | m.Leave | None = self.send(request)
        due = f"the answer to a `{type(request).__name__.lower()}`"
        while reply is None:
            parts = self.next(due if self.native else "a `feedback` or the `infer` after it")
            try:
                reply = self.dialect.decode(parts, request)
            except ProtocolError as error:
                native = (parts, self.observations, self.dialect.size) if self.native else None
                raise Fault(str(error), blame(error, native)) from None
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
        elif "lz4" in self.granted and not self.compressed:
            columns = getattr(m.unframe(m.FROM_CLIENT, parts), "observations", ())
            self.compressed = any(type(column) is m.Compressed for column in columns)
