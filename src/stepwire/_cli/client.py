"""Serve envs to a trainer."""

import argparse
import logging
import os
import traceback

from stepwire._cli import common_flags
from stepwire._client.run import run_client
from stepwire._errors import BridgeError
from stepwire._links import address
from stepwire._links.base import KEEPALIVE, KEEPALIVE_RANGE, RECONNECT_TIMEOUT
from stepwire._processes.sigterm import unwind_on_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, seconds = parser.add_argument, common_flags.number(0)
    add("env", metavar="ENV", help="a Gymnasium id, module:EnvId or module:factory")
    add(
        "--num-envs",
        type=common_flags.number(1, whole=True),
        default=os.environ.get("STEPWIRE_NUM_ENVS") or None,
        metavar="N",
        help="envs to serve (default: STEPWIRE_NUM_ENVS, else 1, or all of a VectorEnv)",
    )
    add(
        "--connect",
        type=common_flags.address,
        default=common_flags.default_address(),
        metavar="ADDRESS",
        help=f"where the trainer listens (default: STEPWIRE_CONNECT, else {address.DEFAULT})",
    )
    add(
        "--first-slot",
        type=common_flags.number(0, whole=True),
        default=os.environ.get("STEPWIRE_FIRST_SLOT") or None,
        metavar="SLOT",
        help="its first env's place in the batch (default: STEPWIRE_FIRST_SLOT, else by joining)",
    )
    add(
        "--env-kwargs", type=common_flags.json_object, metavar="JSON", help="arguments for each env"
    )
    add("--stay", action="store_true", help="keep the envs after a run, and join the next")
    add("--connect-timeout", type=seconds, metavar="S", help="default: wait for ever")
    add(
        "--reconnect-timeout",
        type=seconds,
        default=RECONNECT_TIMEOUT,
        metavar="S",
        help="how long to try to resume (default: %(default)g)",
    )
    add(
        "--keepalive",
        type=common_flags.number(*KEEPALIVE_RANGE),
        default=KEEPALIVE,
        metavar="S",
        help="the time between signs of life (default: %(default)g)",
    )
    add("--traceback", action="store_true", help="show where an env failed to start")
    common_flags.add_trust(parser)


def run(args: argparse.Namespace) -> int:
    logging.getLogger("stepwire").setLevel(logging.INFO)
    common_flags.find_modules_here()
    unwind_on_sigterm()  # with which schedulers end a job
    options = {
        name: value for name, value in vars(args).items() if name not in ("run", "traceback")
    }
    try:
        run_client(**options)
    except Exception as error:
        if args.traceback:
            traceback.print_exc()
        if isinstance(error, BridgeError):
            raise
        raise BridgeError(f"{type(error).__name__}: {error} (--traceback shows where)") from None
    return 0
