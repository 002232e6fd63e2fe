"""Seats a client that has shown the token, or says why not."""

import hmac
import logging
import math

from gymnasium import spaces

from stepwire._errors import OptionError, ProtocolError, TooLarge, printable
from stepwire._links.base import Link
from stepwire._wire import auth, values
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.layout import Layout
from stepwire._wire.native import NativeDialect
from stepwire._wire.plugrl import PlugRLDialect
from stepwire._wire.plugrl_data import WrongKeys
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._joining.spaces import IncompatibleClient, RunSpaces
from stepwire.server._state import NoRoom

log = logging.getLogger("stepwire")

_ID_BYTES = 16
_DISPENSABLE = {"resume", "lz4", "summed_chunk"}


class Admission:
    def __init__(self, clients: Clients) -> None:
        self._clients, self._core = clients, clients.core
        self._options = options = clients.options
        self._run = auth.nonce()
        self.run_spaces = RunSpaces(options)
        self.settled = False
        replay = options.on_client_lost == "replay"
        self._wanted = {"resume", options.compression, "replay" if replay else None}
        self._wanted.add("digest" if replay or options.verify else None)

    def action_dim(self) -> int | None:
        actions = self.run_spaces.so_far(self._clients.seated)[1]
        if actions and isinstance(actions.space, spaces.Box):
            return math.prod(actions.space.shape)
        return None

    def admit_native(self, link: Link, scheme: str, join: m.Join, proof: bytes) -> None:
        options = self._options
        client = self._returning(join)
        fresh = client is None
        if client is None:
            client = self._native(link, join)
            self._seat(client, join.num_envs, join.first_slot)
        chosen = sorted(client.features & self._wanted)
        limits = options.max_message_bytes, options.max_depth
        link.send(m.frame(m.Welcome(self._run, chosen, *limits, proof)))
        self._clients.attach(client, link, scheme, fresh)

    def _returning(self, join: m.Join) -> ClientInfo | None:
        if join.run not in (None, self._run):
            raise IncompatibleClient(
                "it belongs to an earlier run, which has ended. Start it again"
            )
        if "resume" in join.features:
            if len(join.id) < _ID_BYTES:
                raise IncompatibleClient(
                    f"to resume, a client needs an `id` of {_ID_BYTES} random bytes"
                )
            for client in self._clients.seated:
                known = client.join and hmac.compare_digest(client.join.id, join.id)
                if known and client.seat.presence != "lost":
                    return client
        if join.run is not None:
            # A resync has it join anew, as a replacement for itself.
            refusal = ProtocolError if self._core.replaceable else IncompatibleClient
            raise refusal("it was away for too long, and has lost its slots (reconnect_timeout)")
        return None

    def _native(self, link: Link, join: m.Join) -> ClientInfo:
        options, size = self._options, join.num_envs
        if not 1 <= size <= options.max_envs_per_client:
            most = options.max_envs_per_client
            raise IncompatibleClient(
                f"it has {size} envs, and a client may have 1 to {most} (max_envs_per_client)"
            )
        try:
            declared = self.run_spaces.declared
            observations = declared(bytes(join.observation_space), "observation", size)
            actions = declared(bytes(join.action_space), "action", size)
            packed = decode(m.ANYTHING, join.metadata) if join.metadata else {}
            metadata = values.unpack(packed, options.max_depth)
        except TooLarge:
            raise IncompatibleClient(
                f"the spaces of its {size} envs are too large for one message. Raise the "
                f"server's max_message_bytes from {options.max_message_bytes}, or give each "
                "client fewer envs"
            ) from None
        except ProtocolError as error:
            raise IncompatibleClient(str(error)) from None
        features = frozenset(join.features)
        digested = "digest" in features & self._wanted
        name = printable(join.name, 64) or link.peer
        return ClientInfo(
            self._clients,
            NativeDialect(size, observations, options.max_depth, digested, options.verify),
            f"{name}, process {join.pid}" if join.pid else name,
            features,
            observations,
            actions,
            join,
            metadata if isinstance(metadata, dict) else {},
        )

    def admit_plugrl(self, link: Link, scheme: str, infer: Buffer) -> None:
        options = self._options
        try:
            limits = options.max_depth, options.max_envs_per_client
            dialect = PlugRLDialect(infer, self.run_spaces.selection, *limits)
            if options.action_horizon > 1 and dialect.size > 1:
                raise WrongKeys(
                    f"with an action_horizon of {options.action_horizon}, a PlugRL client must "
                    f"hold one env, and this one has {dialect.size}: an episode that ended early "
                    "would split them. Start one client for each env, or use native clients",
                    "action_horizon",
                )
        except WrongKeys as error:
            if not self._core.seats and not self.settled:
                # No client has fitted yet, so the options are the likelier mistake.
                self._clients.fault = OptionError(
                    f"The first client does not fit: {error}.", error.option, error.value
                )
            raise
        observations = Layout(dialect.space, "observation")
        client = ClientInfo(self._clients, dialect, link.peer, dialect.features, observations)
        self._seat(client, dialect.size, None)
        self._clients.attach(client, link, scheme, True)

    def _seat(self, client: ClientInfo, size: int, first_slot: int | None) -> None:
        if self._clients.ending:
            raise NoRoom("the run is over")
        self.run_spaces.check(client, self._clients.seated)
        fitting = [s for s in self._core.seats if s.size == size and first_slot in (None, s.start)]
        if self.settled:
            self.run_spaces.bind(client)
            # A replacement is sent what was meant for the lost client.
            inherited = [seat.client.features for seat in fitting if seat.presence == "lost"]
            needed = self._clients.required.union(*inherited[:1]) - _DISPENSABLE
            if lacking := needed - client.features:
                raise IncompatibleClient(
                    f"this run needs the feature '{min(lacking)}', which it lacks"
                )
        try:
            client.seat = self._core.join(client, size, first_slot)
        except NoRoom as error:
            # A supervisor may start a replacement before the loss has been noticed.
            error.soon |= self._core.replaceable and any(map(self._clients.is_late, fitting))
            raise
        log.info("Client %s has joined.", client)

    def settle(self) -> None:
        """Fix the spaces, once all slots are filled. That may cost a PlugRL client its seat."""
        seated = self._clients.seated
        self.run_spaces.settle(seated)
        self.settled = True
        for client in seated:
            try:
                self.run_spaces.bind(client)
            except ProtocolError as error:
                self._clients.lose(client, str(error), "refused")
