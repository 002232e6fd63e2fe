"""The server's options. docs/reference.md explains each."""

import difflib
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from gymnasium import Space

from stepwire._errors import BridgeError
from stepwire._launcher import Launcher
from stepwire._links import address
from stepwire._links.address import Address
from stepwire._links.base import KEEPALIVE, KEEPALIVE_RANGE, RECONNECT_TIMEOUT, LinkSettings
from stepwire._numbers import check_number
from stepwire._wire import auth, messages, values

_MIB = 1 << 20
_MOST_ENVS = 1 << 20


class ServerOptions(TypedDict, total=False):
    """The keywords of `BridgeServer`, for editors and type checkers."""

    listen: str | Sequence[str] | None
    host: str | None
    port: int | None
    launcher: Launcher | None
    timeout: float | None
    episode_log: str | os.PathLike[str] | Literal[False] | None
    record_order: str | os.PathLike[str] | None
    follow_order: str | os.PathLike[str] | None

    action_space: Space[Any] | None
    observation_space: Space[Any] | None
    state_keys: str | Sequence[str] | None
    image_key: str | Sequence[str] | None
    action_horizon: int
    flat_actions: bool

    on_client_lost: Literal["raise", "replay", "truncate"]
    on_env_error: Literal["raise", "truncate"]
    step_timeout: float | None
    replay_from: Literal["auto", "episode", "start"]
    checkpoints: bool
    read_only_calls: Sequence[str]
    verify: bool
    compression: Literal["lz4"] | None
    keepalive: float
    reconnect_timeout: float
    max_restarts: int
    max_replay_bytes: int
    max_history_bytes: int

    token: str | None
    insecure: bool
    tls_cert: str | None
    tls_key: str | None
    curve_key: str | None
    allowed_origins: Sequence[str]

    max_message_bytes: int
    max_depth: int
    max_envs_per_client: int
    max_pending: int
    join_timeout: float


class AdapterOptions(ServerOptions, total=False):
    num_envs: int


class EnvCount(int):
    """A `num_envs` that counts envs, so that there are more slots if they have several agents."""


@dataclass
class Options:
    """The same with their defaults, once they have been checked."""

    num_envs: int
    listen: str | Sequence[str] | None = None
    host: str | None = None
    port: int | None = None
    launcher: Launcher | None = None
    timeout: float | None = 600.0
    episode_log: str | os.PathLike[str] | Literal[False] | None = None
    record_order: str | os.PathLike[str] | None = None
    follow_order: str | os.PathLike[str] | None = None

    action_space: Space[Any] | None = None
    observation_space: Space[Any] | None = None
    state_keys: str | Sequence[str] | None = None
    image_key: str | Sequence[str] | None = None
    action_horizon: int = 1
    flat_actions: bool = False

    on_client_lost: Literal["raise", "replay", "truncate"] = "raise"
    on_env_error: Literal["raise", "truncate"] = "raise"
    step_timeout: float | None = None
    replay_from: Literal["auto", "episode", "start"] = "auto"
    checkpoints: bool = False
    read_only_calls: Sequence[str] = ()
    verify: bool = False
    compression: Literal["lz4"] | None = None
    keepalive: float = KEEPALIVE
    reconnect_timeout: float = RECONNECT_TIMEOUT
    max_restarts: int = 5
    max_replay_bytes: int = 256 * _MIB
    max_history_bytes: int = 4096 * _MIB

    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    curve_key: str | None = None
    allowed_origins: Sequence[str] = ()

    max_message_bytes: int = 256 * _MIB
    max_depth: int = values.MAX_DEPTH
    max_envs_per_client: int = 65536
    max_pending: int = 512
    join_timeout: float = 60.0

    addresses: list[Address] = field(init=False)
    counts_envs: bool = field(init=False)

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.init]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        for name in given.keys() - cls.names():
            close = difflib.get_close_matches(name, cls.names(), 1)
            hint = (
                f"Did you mean '{close[0]}'?" if close else f"There are: {', '.join(cls.names())}."
            )
            raise TypeError(f"stepwire has no option '{name}'. {hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        self._check_kinds()
        self.counts_envs = self.num_envs is None or isinstance(self.num_envs, EnvCount)
        if self.num_envs is None and self.launcher:
            self.num_envs = self.launcher.num_envs
        self._check_numbers()
        self._check_recovery()
        self.num_envs = int(self.num_envs)
        if self.episode_log is not False:
            self.episode_log = (
                self.episode_log
                or os.environ.get("STEPWIRE_EPISODE_LOG")
                or os.environ.get("PLUGRL_BRIDGES_EPISODE_LOG")
            )
        self.token = auth.find_token(self.token)
        self.token_is_made = bool(not self.token and self.launcher and self.launcher.makes_token)
        self.requires_token = bool(self.token) or self.token_is_made  # of every peer
        if self.launcher and not self.token:
            # Even where others need none, it is how the launcher's clients and the server know
            # each other.
            self.token = secrets.token_urlsafe(32)
        self.addresses = [Address.parse(text) for text in self._listen()]
        self._check_protection()

    def _check_kinds(self) -> None:
        for name, choices in (
            ("on_client_lost", ("raise", "replay", "truncate")),
            ("on_env_error", ("raise", "truncate")),
            ("replay_from", ("auto", "episode", "start")),
            ("checkpoints", (False, True)),
            ("compression", (None, "lz4")),
            ("verify", (False, True)),
            ("flat_actions", (False, True)),
            ("insecure", (False, True)),
        ):
            if getattr(self, name) not in choices:
                allowed = " or ".join(map(repr, choices))
                raise ValueError(f"{name} must be {allowed}, not {getattr(self, name)!r}")
        for name, kind, what in (
            ("launcher", Launcher, "a launcher, such as stepwire.launch.Local(env)"),
            ("action_space", Space, "a Gymnasium space"),
            ("observation_space", Space, "a Gymnasium space"),
            ("token", str, "a str"),
            ("episode_log", (str, os.PathLike), "a path"),
            ("record_order", (str, os.PathLike), "a path"),
            ("follow_order", (str, os.PathLike), "a path"),
        ):
            value = getattr(self, name)
            unset = value is None or (value is False and name == "episode_log")
            if not unset and not isinstance(value, kind):
                raise TypeError(f"{name} must be {what}, not a {type(value).__name__}")
        if isinstance(self.allowed_origins, str):
            self.allowed_origins = [self.allowed_origins]
        names = self.read_only_calls
        self.read_only_calls = [names] if isinstance(names, str) else list(names)
        if not all(isinstance(name, str) for name in self.read_only_calls):
            raise TypeError("read_only_calls must be the names of methods, each a str")

    def _check_recovery(self) -> None:
        if self.replay_from == "start" and not self.records_steps:
            raise ValueError(
                "replay_from='start' is for on_client_lost='replay' or checkpoints=True"
            )

    def _check_numbers(self) -> None:
        if self.num_envs is None:
            raise ValueError("num_envs is required: how many envs the clients have in all")
        check_number("num_envs", self.num_envs, 1, _MOST_ENVS, whole=True)
        check_number("port", self.port, 0, 65535, whole=True, optional=True)
        check_number("timeout", self.timeout, 0, optional=True)
        check_number("step_timeout", self.step_timeout, 0.001, optional=True)
        check_number("keepalive", self.keepalive, *KEEPALIVE_RANGE)
        check_number("max_message_bytes", self.max_message_bytes, 1024, (1 << 32) - 1, whole=True)
        check_number("max_depth", self.max_depth, 4, 128, whole=True)
        check_number("max_restarts", self.max_restarts, 0, whole=True)
        check_number("reconnect_timeout", self.reconnect_timeout, 0)
        check_number("join_timeout", self.join_timeout, 0, 86400)
        limits = "max_replay_bytes", "max_history_bytes", "max_envs_per_client", "max_pending"
        for name in ("action_horizon", *limits):
            check_number(name, getattr(self, name), 1, whole=True)

    def _listen(self) -> list[str]:
        if self.host is not None or self.port is not None:
            if self.listen is not None:
                raise ValueError("give either listen, or host and port, which are short for it")
            usual = Address.parse(address.DEFAULT)
            port = usual.port if self.port is None else self.port
            return [str(Address("ws", self.host or usual.host, port))]
        if self.listen is None:
            return [self.launcher.default_listen() if self.launcher else address.DEFAULT]
        if isinstance(self.listen, Sequence) and not isinstance(self.listen, str) and self.listen:
            return list(self.listen)
        return [str(self.listen)]

    def _check_protection(self) -> None:
        schemes = {each.scheme for each in self.addresses}
        if "wss" in schemes and not self.tls_cert:
            raise ValueError("wss:// needs tls_cert, and tls_key unless the key is in that file")
        for name, scheme in (("tls_cert", "wss"), ("tls_key", "wss"), ("curve_key", "tcp")):
            if getattr(self, name) and scheme not in schemes:
                raise ValueError(f"{name} is for {scheme}://, and listen has no such address")
        for each in self.addresses:
            try:
                local = each.is_local
            except OSError as error:
                raise BridgeError(f"Cannot listen on {each}: {error.strerror}.") from None
            if not local and not self.requires_token and not self.insecure:
                keyless = " A PlugRL client that cannot send an API key needs one of the last two."
                raise BridgeError(
                    f"Other machines can reach {each}, and any of them could join. Set a token "
                    "(token=..., or STEPWIRE_TOKEN on both sides), or listen on 127.0.0.1 and let "
                    "clients in through an SSH tunnel, or pass insecure=True if you trust the "
                    f"whole network.{keyless if each.scheme in ('ws', 'wss') else ''}"
                )

    @property
    def records_steps(self) -> bool:
        return self.checkpoints or self.on_client_lost == "replay"

    @property
    def link_settings(self) -> LinkSettings:
        return LinkSettings(
            messages.SUBPROTOCOL,
            max_message_bytes=self.max_message_bytes,
            keepalive=self.keepalive,
            handshake_timeout=self.join_timeout,
            origins=self.allowed_origins,
            tls_cert=self.tls_cert and os.fspath(self.tls_cert),
            tls_key=self.tls_key and os.fspath(self.tls_key),
            curve_key=self.curve_key and os.fspath(self.curve_key),
        )
