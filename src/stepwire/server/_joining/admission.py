"""Seats a client that has shown the token, or says why not."""

import hmac
import secrets
from collections.abc import Callable
from functools import partial

from stepwire._errors import BridgeError, IncompatibleClient, OptionError, ProtocolError
from stepwire._launcher import Share
from stepwire._links.base import Link
from stepwire._options import Options
from stepwire._wire import auth
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.features import Feature
from stepwire._wire.values import Codec
from stepwire._wording import name_slots
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._joining.grouping import Grouping
from stepwire.server._joining.introductions import (
    TokenExchange,
    platform_notices,
    read_infer,
    read_join,
    welcome,
)
from stepwire.server._joining.run_spaces import RunSpaces
from stepwire.server._notices import Notices
from stepwire.server._state import Core, NoRoom, Presence, Seat

_ID_BYTES = 16
_ENV_BYTES = 64  # of a reply, for each env's reward, flags and digests
# A replacement need not have these, even if the lost client did, unless the run requires them.
_DISPENSABLE = {
    Feature.RESUME,
    Feature.LZ4,
    Feature.COLUMNS,
    Feature.TABLE,
    Feature.SUMMED_CHUNK,
    Feature.KEYWORDS,
    Feature.LAYERS,
    Feature.FINGERPRINT,
    Feature.REBUILD,
    Feature.SUB_STEPS,
}


class Admission:
    """It owns the run's id and spaces, and decides who gets a seat."""

    def __init__(self, options: Options, core: Core, clients: Clients, notices: Notices) -> None:
        self._options, self._core, self._clients = options, core, clients
        self._run = auth.nonce()
        self.run_spaces = RunSpaces(options)
        self.grouping = Grouping(options, core, clients)
        self.settled = False
        trusting = options["launcher"] and options["launcher"].trusts_clients
        self.secret = secrets.token_urlsafe(32) if trusting else None
        self._notices = notices
        self._codecs = {
            trusted: Codec(
                options["max_depth"], trusted, lambda what: notices.warn("The trainer", [what])
            )
            for trusted in (False, True)
        }
        repeatable = options["records_steps"] or options["recording"] is not None
        wanted = {
            Feature.RESUME: True,
            Feature.COLUMNS: True,
            Feature.AGENTS: True,
            Feature.LZ4: options["compression"] == "lz4",
            Feature.REPLAY: repeatable,
            Feature.FINGERPRINT: options["records_steps"],
            Feature.DIGEST: repeatable or options["verify"],
            Feature.CONTAIN_ERRORS: options["on_env_error"] == "truncate",
        }
        self._wanted: set[str] = {feature for feature in wanted if wanted[feature]}

    @property
    def _seated(self) -> list[ClientInfo]:
        return [seat.client for seat in self._core.seats]

    @property
    def num_envs(self) -> int:
        return self._core.num_envs

    def action_dim(self) -> int | None:
        return self.run_spaces.action_dim(self._seated)

    def token_of(self, is_shown: Callable[[str], bool]) -> str | None:
        """The token that a client shows, or else the one that it lacks, if it needs one."""
        token = self._options["run_token"]
        known = filter(None, [*self._clients.own_tokens, token.text])
        return next(filter(is_shown, known), token.text if token.is_required else None)

    def admit_join(
        self, link: Link, scheme: str, join: m.Join, exchange: TokenExchange, token: str | None
    ) -> None:
        options, trusted = self._options, exchange.proves_child(self.secret, join)
        returning = seat = self._returning(join, trusted)
        if seat is None:
            granted, codec = self._wanted.intersection(join.features), self._codecs[trusted]
            check = partial(self._check_sizes, join.num_envs, link)
            client = read_join(join, link.peer, options, self.run_spaces, granted, codec, check)
            self._check_room_for_finals(join.num_envs, link, client.observations.nbytes)
            rebuilds = options["records_steps"] and Feature.REBUILD in client.features
            client.is_stale, client.has_had_other_envs = bool(rebuilds and join.used), join.remade
            seat = self._seat(client, join.first_slot, token)
            self._notices.warn(f"Client {seat}", join.notices)
            if self._loses_something(client):
                self._notices.warn(f"Client {seat}", join.notices_of_loss)
            if Feature.DIGEST in self._wanted:  # the run compares bytes
                self._notices.warn(f"Client {seat}", platform_notices(join))
        proofs = exchange.proof(token), exchange.proof(self.secret if trusted else None)
        link.send(welcome(self._run, seat.client.features & self._wanted, options, *proofs))
        (self._clients.resume if returning else self._clients.attach)(seat, link, scheme)

    def _loses_something(self, client: ClientInfo) -> bool:
        """Whether its replacement would lack what earlier episodes have left behind."""
        policy, past = self._options["on_client_lost"], self._options["replay_from"]
        has_logbooks = Feature.FINGERPRINT in client.features
        return policy == "truncate" or (
            (policy, past) == ("replay", "episode") and not has_logbooks
        )

    def _check_sizes(self, size: int, link: Link, observation: int, action: int) -> None:
        """Refuse what would be refused anyway once its spaces had been built."""
        self._check_room_for_finals(size, link, observation)
        self.run_spaces.check_sizes(observation, action, self._seated)

    def _check_room_for_finals(self, size: int, link: Link, observation: int) -> None:
        """If all its episodes end together, one reply holds two observations for each env."""
        options = self._options
        in_the_batch = link.region and options["on_client_lost"] != "truncate"
        needed = size * (observation * (1 if in_the_batch else 2) + _ENV_BYTES)
        if needed > (limit := options["max_message_bytes"]):
            raise IncompatibleClient(
                f"when the episodes of its {size} envs end together, its reply has about {needed} "
                f"bytes. Raise the server's max_message_bytes from {limit}, or "
                "give each client fewer envs"
            )

    def _returning(self, join: m.Join, trusted: bool) -> Seat | None:
        if join.run not in (None, self._run):
            raise IncompatibleClient(
                "it belongs to an earlier run, which has ended. Start it again"
            )
        if join.id in self._clients.banned:
            raise IncompatibleClient("it took longer than step_timeout, and has lost its slots")
        if Feature.RESUME in join.features:
            if len(join.id) < _ID_BYTES:
                raise IncompatibleClient(
                    f"to resume, a client needs an `id` of {_ID_BYTES} random bytes"
                )
            for seat in self._core.seats:
                known = seat.client.join and hmac.compare_digest(seat.client.join.id, join.id)
                if (
                    known
                    and seat.presence is not Presence.LOST
                    and trusted == seat.client.codec.trusted
                ):
                    return seat
        if join.run is not None:
            # A resync has it join anew, as a replacement for itself.
            refusal = ProtocolError if self._core.policy.replaces else IncompatibleClient
            raise refusal("it was away for too long, and has lost its slots (reconnect_timeout)")
        return None

    def admit_infer(self, link: Link, scheme: str, infer: Buffer, token: str | None) -> None:
        try:
            client = read_infer(infer, link.peer, self._options, self.run_spaces)
        except OptionError as error:
            if not self._core.seats and not self.settled:
                # No client has fitted yet, so the options are the likelier mistake.
                message = f"The first client does not fit: {error}."
                self._core.fail(OptionError(message, error.option, error.value))
            raise IncompatibleClient(str(error)) from None
        self._clients.attach(self._seat(client, None, token), link, scheme)

    def _check_share(self, share: Share, size: int, first_slot: int | None) -> None:
        whole_envs = share.num_envs + -share.num_envs % self.grouping.slots_per_env
        if size == whole_envs and first_slot in (None, share.first_slot):
            return
        place = "" if first_slot is None else f" from slot {first_slot}"
        fault = (
            f"was started to serve {name_slots(share.slots)}, but offers {size} "
            f"env{'s' * (size > 1)}{place}. It must go by "
            "STEPWIRE_NUM_ENVS and STEPWIRE_FIRST_SLOT, or be passed {num_envs} and {first_slot}"
        )
        if not self.settled:
            self._core.fail(BridgeError(f"The launcher's client {share.index} {fault}."))
        raise IncompatibleClient(f"it {fault}")

    def _seat(self, client: ClientInfo, first_slot: int | None, token: str | None) -> Seat:
        core, size = self._core, client.dialect.size
        if core.ending:
            raise NoRoom("the run is over")
        share = self._clients.own_tokens.get(token or "")
        self.grouping.check(client, share.first_slot if share else first_slot, self.settled)
        if share:
            self._check_share(share, size, first_slot)
            first_slot = share.first_slot
        self.run_spaces.check(client, self._seated)
        fitting = core.replaceable_by(size, first_slot)
        if self.settled:
            self.run_spaces.bind(client)
            # A replacement is sent what was meant for the lost client.
            lost = [seat.client for seat in fitting if seat.presence is Presence.LOST][:1]
            for earlier in lost:
                self.run_spaces.check_replacement(client, earlier)
            needed = core.required.union(*(each.features - _DISPENSABLE for each in lost))
            if lacking := needed - client.features:
                raise IncompatibleClient(
                    f"this run needs the feature '{min(lacking)}', which it lacks"
                )
        try:
            return core.join(client, size, first_slot)
        except NoRoom as error:
            # A supervisor may start a replacement before the loss has been noticed.
            error.soon |= any(map(self._clients.may_be_dead, fitting))
            raise

    def settle(self) -> None:
        """Fix the spaces, once all slots are filled. That may cost a client its seat."""
        self.run_spaces.settle(self._seated)
        self.settled = True
        for seat in self._core.seats:
            try:
                self.run_spaces.bind(seat.client)
            except ProtocolError as error:
                self._clients.lose(seat, str(error), "refused")
