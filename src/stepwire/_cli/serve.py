"""Serve this machine to trainers that dial in."""

import argparse
import logging
import os
import signal
import sys

from stepwire._cli import common_flags
from stepwire._errors import BridgeError
from stepwire._links.address import DEFAULT, Address
from stepwire._links.base import LinkSettings
from stepwire._options import DEFAULTS
from stepwire._processes import cores
from stepwire._wire import auth, hosts
from stepwire._wire import messages as m
from stepwire.launch._hosts import pack_kwargs
from stepwire.launch._serving import host
from stepwire.launch._serving.settings import HostSettings

_ENVS_PER_CORE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, module:EnvId or module:factory")
    add(
        "--listen",
        type=common_flags.address,
        default=DEFAULT,
        metavar="ADDRESS",
        help="a ws:// or wss:// address (default: %(default)s)",
    )
    add(
        "--max-envs",
        type=common_flags.number(1, 1 << 20, whole=True),
        metavar="N",
        help=f"envs that all runs may have together (default: {_ENVS_PER_CORE} for each core)",
    )
    add(
        "--warm",
        type=common_flags.number(0, hosts.MAX_CLIENTS, whole=True),
        default=0,
        metavar="N",
        help="unused envs to keep ready, besides those (default: 0)",
    )
    add(
        "--env-kwargs", type=common_flags.json_object, metavar="JSON", help="arguments for each env"
    )
    add(
        "--allow-kwarg",
        action="append",
        metavar="NAME",
        help="an argument of the env that trainers may choose; repeat it for more",
    )
    add("--tls-cert", metavar="FILE", help="for wss://, this host's certificate")
    add("--tls-key", metavar="FILE", help="the certificate's key, unless it is in that file")
    add(
        "--max-message-bytes",
        type=common_flags.number(1024, (1 << 32) - 1, whole=True),
        default=DEFAULTS["max_message_bytes"],
        metavar="N",
        help="the largest request that a client takes (default: %(default)d)",
    )
    parser.epilog = "The token, which trainers must have too, is read from STEPWIRE_TOKEN."


def run(args: argparse.Namespace) -> int:
    if not sys.platform.startswith("linux"):
        raise BridgeError("A host needs Linux. Here, run `stepwire client` for each trainer.")
    logging.getLogger("stepwire").setLevel(logging.INFO)
    common_flags.find_modules_here()
    try:
        env_kwargs = pack_kwargs(args.env_kwargs or {})
    except (TypeError, ValueError) as error:
        raise BridgeError(str(error)) from None
    cert, key = (path and os.path.abspath(path) for path in (args.tls_cert, args.tls_key))
    settings = HostSettings(
        m.as_unicode(args.env),
        Address.parse(args.listen),
        LinkSettings(
            m.SUBPROTOCOL,
            args.max_message_bytes,
            handshake_timeout=DEFAULTS["join_timeout"],
            tls_cert=cert,
            tls_key=key,
        ),
        auth.find_token(None),
        args.max_envs or _ENVS_PER_CORE * cores.usable_cores(),
        args.warm,
        env_kwargs,
        args.allow_kwarg or (),
    )
    signals: list[int] = []  # noted and not raised, so that none cuts the ending short
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda got, _: signals.append(got))
    host.serve(settings, lambda: bool(signals))
    return 128 + signals[0]
