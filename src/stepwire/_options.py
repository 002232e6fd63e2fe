"""The server's options, each with its type, default and range. docs/reference.md explains them."""

import difflib
import math
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from gymnasium import Space

from stepwire._errors import BridgeError
from stepwire._launcher import Launcher
from stepwire._links import address
from stepwire._links.address import Address
from stepwire._links.base import KEEPALIVE, KEEPALIVE_RANGE, RECONNECT_TIMEOUT, LinkSettings
from stepwire._numbers import check_number
from stepwire._wire import auth, messages, values

_MIB = 1 << 20

_Path: TypeAlias = str | os.PathLike[str]
_Names: TypeAlias = str | Sequence[str]


class Default(NamedTuple):
    """An option's value if it is left out, and what its type does not say of the others."""

    value: Any
    least: float = 0  # if it is a number
    most: float = math.inf
    must_be: str = ""  # its classes in words, if they are to be checked


_A_PATH, _A_SPACE = Default(None, must_be="a path"), Default(None, must_be="a Gymnasium space")
_A_LAUNCHER = Default(None, must_be="a launcher, such as stepwire.launch.Local(env)")


class ServerOptions(TypedDict, total=False):
    """The keywords of `BridgeServer`."""

    listen: Annotated[_Names | None, Default(None)]
    host: Annotated[str | None, Default(None)]
    port: Annotated[int | None, Default(None, 0, 65535)]
    take_over_address: Annotated[bool, Default(True)]
    launcher: Annotated[Launcher | None, _A_LAUNCHER]
    count_whole_envs: Annotated[bool, Default(False)]
    timeout: Annotated[float | None, Default(600.0)]
    episode_log: Annotated[_Path | Literal[False] | None, _A_PATH]
    recording: Annotated[_Path | None, _A_PATH]
    record_order: Annotated[_Path | None, _A_PATH]
    follow_order: Annotated[_Path | None, _A_PATH]

    action_space: Annotated[Space[Any] | None, _A_SPACE]
    default_action_space: Annotated[Space[Any] | None, _A_SPACE]
    observation_space: Annotated[Space[Any] | None, _A_SPACE]
    state_keys: Annotated[_Names | None, Default(None)]
    optional_state_keys: Annotated[_Names | None, Default(None)]
    image_key: Annotated[_Names | None, Default(None)]
    action_horizon: Annotated[int, Default(1, least=1)]
    flat_actions: Annotated[bool, Default(False)]

    on_client_lost: Annotated[Literal["raise", "replay", "truncate"], Default("raise")]
    on_env_error: Annotated[Literal["raise", "truncate"], Default("raise")]
    step_timeout: Annotated[float | None, Default(None, least=0.001)]
    replay_from: Annotated[Literal["auto", "episode", "start"], Default("auto")]
    checkpoints: Annotated[bool, Default(False)]
    read_only_calls: Annotated[Sequence[str], Default(())]
    verify: Annotated[bool, Default(False)]
    compression: Annotated[Literal[None, "lz4"], Default(None)]
    keepalive: Annotated[float, Default(KEEPALIVE, *KEEPALIVE_RANGE)]
    reconnect_timeout: Annotated[float, Default(RECONNECT_TIMEOUT)]
    max_restarts: Annotated[int, Default(5)]
    max_replay_bytes: Annotated[int, Default(256 * _MIB, least=1)]
    max_history_bytes: Annotated[int, Default(4096 * _MIB, least=1)]

    token: Annotated[str | None, Default(None, must_be="a str")]
    insecure: Annotated[bool, Default(False)]
    tls_cert: Annotated[str | None, Default(None)]
    tls_key: Annotated[str | None, Default(None)]
    curve_key: Annotated[str | None, Default(None)]
    allowed_origins: Annotated[Sequence[str], Default(())]

    max_message_bytes: Annotated[int, Default(256 * _MIB, 1024, (1 << 32) - 1)]
    max_depth: Annotated[int, Default(values.MAX_DEPTH, 4, 128)]
    max_envs_per_client: Annotated[int, Default(65536, least=1)]
    max_pending: Annotated[int, Default(512, least=1)]
    join_timeout: Annotated[float, Default(60.0, 0, 86400)]


class AdapterOptions(ServerOptions, total=False):
    """The keywords of an adapter, whose first argument need not be the number of slots."""

    num_envs: Annotated[int, Default(None, 1, 1 << 20)]


@dataclass(frozen=True)
class RunToken:
    """The token that a run goes by, wherever it has come from."""

    text: str | None = field(repr=False)
    is_made: bool  # by a launcher, which gives each of its programs a token of its own
    is_required: bool  # of every peer


class Options(AdapterOptions):
    """All of those, checked and with their defaults filled in, and what follows from them."""

    addresses: list[Address]
    run_token: RunToken
    link_settings: LinkSettings
    records_steps: bool


_DECLARED = {
    name: get_args(hint)
    for name, hint in get_type_hints(AdapterOptions, include_extras=True).items()
}
DEFAULTS: Mapping[str, Any] = {name: default.value for name, (_, default) in _DECLARED.items()}


def parse_options(**given: Any) -> Options:
    for name in given.keys() - DEFAULTS.keys():
        close = difflib.get_close_matches(name, DEFAULTS, 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"There are: {', '.join(DEFAULTS)}."
        raise TypeError(f"stepwire has no option '{name}'. {hint}")
    for name, value in given.items():
        if name != "num_envs":  # which the launcher may imply
            _check(name, value)
    options = cast(Options, {**DEFAULTS, **given})
    _count_envs(options)
    _list_names(options)
    options["records_steps"] = options["checkpoints"] or options["on_client_lost"] == "replay"
    if options["replay_from"] == "start" and not options["records_steps"]:
        raise ValueError("replay_from='start' is for on_client_lost='replay' or checkpoints=True")
    if options["episode_log"] is not False:
        options["episode_log"] = (
            options["episode_log"]
            or os.environ.get("STEPWIRE_EPISODE_LOG")
            or os.environ.get("PLUGRL_BRIDGES_EPISODE_LOG")
        )
    options["run_token"] = _run_token(options)
    options["addresses"] = [Address.parse(text) for text in _listen(options)]
    _check_protection(options)
    options["link_settings"] = _link_settings(options)
    return options


def _check(name: str, value: Any) -> None:
    """Hold a value against its option's declaration."""
    hint, (_, least, most, must_be) = _DECLARED[name]
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    literals = [each for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
    if must_be:
        classes = tuple(get_origin(k) or k for k in kinds if get_origin(k) is not Literal)
        if not isinstance(value, classes) and not any(value is each for each in literals):
            raise TypeError(f"{name} must be {must_be}, not a {type(value).__name__}")
    elif int in kinds or float in kinds:
        check_number(name, value, least, most, whole=int in kinds, optional=NoneType in kinds)
    elif (choices := (False, True) if hint is bool else literals) and value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _count_envs(options: Options) -> None:
    count: int | None = options["num_envs"]
    if count is None and options["launcher"]:
        count, options["count_whole_envs"] = options["launcher"].num_envs, True
    if count is None:
        raise ValueError("num_envs is required: how many envs the clients have in all")
    _check("num_envs", count)
    options["num_envs"] = int(count)


def _list_names(options: Options) -> None:
    """A single name stands for a list of it."""
    origins, calls = options["allowed_origins"], options["read_only_calls"]
    options["allowed_origins"] = [origins] if isinstance(origins, str) else origins
    options["read_only_calls"] = [calls] if isinstance(calls, str) else list(calls)
    if not all(isinstance(name, str) for name in options["read_only_calls"]):
        raise TypeError("read_only_calls must be the names of methods, each a str")


def _run_token(options: Options) -> RunToken:
    chosen, launcher = auth.find_token(options["token"]), options["launcher"]
    if chosen or not launcher:
        return RunToken(chosen, is_made=False, is_required=bool(chosen))
    # Even where others need none, it is how the launcher's clients and the server know each other.
    return RunToken(secrets.token_urlsafe(32), launcher.makes_token, launcher.makes_token)


def _listen(options: Options) -> list[str]:
    listen, host, port = options["listen"], options["host"], options["port"]
    if host is not None or port is not None:
        if listen is not None:
            raise ValueError("give either listen, or host and port, which are short for it")
        usual = Address.parse(address.DEFAULT)
        return [str(Address("ws", host or usual.host, usual.port if port is None else port))]
    if listen is None:
        if not options["launcher"]:
            return [address.DEFAULT]
        chosen = options["launcher"].default_listen()
        return [chosen.replace("ws://", "tcp://", 1) if options["curve_key"] else chosen]
    if isinstance(listen, Sequence) and not isinstance(listen, str) and listen:
        return list(listen)
    return [str(listen)]


def _check_protection(options: Options) -> None:
    schemes = {each.scheme for each in options["addresses"]}
    if "wss" in schemes and not options["tls_cert"]:
        raise ValueError("wss:// needs tls_cert, and tls_key unless the key is in that file")
    for name, scheme in (("tls_cert", "wss"), ("tls_key", "wss"), ("curve_key", "tcp")):
        if options.get(name) and scheme not in schemes:
            raise ValueError(f"{name} is for {scheme}://, and listen has no such address")
    for each in options["addresses"]:
        try:
            local = each.is_local
        except OSError as error:
            raise BridgeError(f"Cannot listen on {each}: {error.strerror}.") from None
        if not local and not options["run_token"].is_required and not options["insecure"]:
            keyless = " A PlugRL client that cannot send an API key needs one of the last two."
            raise BridgeError(
                f"Other machines can reach {each}, and any of them could join. Set a token "
                "(token=..., or STEPWIRE_TOKEN on both sides), or listen on 127.0.0.1 and let "
                "clients in through an SSH tunnel, or pass insecure=True if you trust the "
                f"whole network.{keyless if each.scheme in ('ws', 'wss') else ''}"
            )


def _link_settings(options: Options) -> LinkSettings:
    cert, key, curve_key = options["tls_cert"], options["tls_key"], options["curve_key"]
    return LinkSettings(
        messages.SUBPROTOCOL,
        max_message_bytes=options["max_message_bytes"],
        keepalive=options["keepalive"],
        handshake_timeout=options["join_timeout"],
        origins=options["allowed_origins"],
        tls_cert=cert and os.fspath(cert),
        tls_key=key and os.fspath(key),
        curve_key=curve_key and os.fspath(curve_key),
    )
