"""Test a client against the protocol."""

import argparse
import contextlib
import math
import textwrap
from collections import Counter
from typing import Any, get_args

from gymnasium import spaces

from stepwire._check.context import CheckContext
from stepwire._check.harness import Harness
from stepwire._check.peer import RunSettings
from stepwire._check.rules import run_rules
from stepwire._check.verdicts import Status, Verdict
from stepwire._cli import common_flags
from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._options import parse_options
from stepwire._wire import auth
from stepwire._wording import printable
from stepwire.server._joining.run_spaces import RunSpaces

_MOST_ACTIONS = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--client",
        required=True,
        metavar="COMMAND",
        help="a shell command that runs one client, which connects to STEPWIRE_CONNECT",
    )
    add(
        "--listen",
        type=_local_address,
        default="ws://127.0.0.1:0",
        metavar="ADDRESS",
        help="ws://, tcp:// or shm://, on this machine (default: ws:// on a free port)",
    )
    add(
        "--timeout",
        type=common_flags.number(0.1, 86400),
        default=30,
        metavar="S",
        help="how long the client may take to start, answer or exit (default: %(default)g)",
    )
    add(
        "--steps",
        type=common_flags.number(1, 1_000_000, whole=True),
        default=2000,
        metavar="N",
        help="the most steps to wait for episodes to end (default: %(default)s)",
    )
    add = parser.add_argument_group("for a PlugRL client, which declares no spaces").add_argument
    add(
        "--action-space",
        type=_action_space,
        metavar="SPACE",
        help="discrete:N, box:SHAPE (from -1 to 1) or box:SHAPE:LOW:HIGH; SHAPE is like 7 or 2x3",
    )
    add("--state-keys", nargs="+", metavar="KEY", help="the states to read (default: obs)")
    add("--image-key", nargs="+", metavar="KEY", help="the images to read")
    add("--flat-actions", action="store_true", help="send each action as a float32 vector")


def _local_address(text: str) -> Address:
    address = Address.parse(common_flags.address(text))
    with contextlib.suppress(OSError):
        if address.scheme != "wss" and address.is_local:
            return address
    raise argparse.ArgumentTypeError("it must be shm://, or ws:// or tcp:// on a loopback address")


def _action_space(text: str) -> Any:
    kind, *parts = text.lower().split(":")
    with contextlib.suppress(ValueError):
        if kind == "discrete" and len(parts) == 1 and 0 < int(parts[0]) < 1 << 63:
            return spaces.Discrete(int(parts[0]))
        if kind == "box" and len(parts) in (1, 3):
            shape = tuple(map(int, parts[0].split("x")))
            low, high = map(float, parts[1:] or ("-1", "1"))
            if min(shape) > 0 and math.prod(shape) <= _MOST_ACTIONS and low < high:
                return spaces.Box(low, high, shape)
    raise argparse.ArgumentTypeError("write it like discrete:2, box:7, box:2x3 or box:1:-2:2")


def run(args: argparse.Namespace) -> int:
    try:
        keys = {"state_keys": args.state_keys, "image_key": args.image_key}
        actions = {"action_space": args.action_space, "flat_actions": args.flat_actions}
        options = parse_options(num_envs=1, **keys, **actions)
        settings = RunSettings(options, RunSpaces(options), auth.nonce())
    except ValueError:
        raise BridgeError("--state-keys and --image-key must not share a name.") from None
    counts: Counter[str] = Counter()
    with contextlib.closing(Harness(args.client, args.listen, args.timeout, settings)) as harness:
        for verdict in run_rules(CheckContext(harness, args.steps)):
            counts[verdict.status] += 1
            print(_show(verdict), flush=True)
    print(
        "\nRules:", ", ".join(f"{counts[each]} {each}" for each in get_args(Status) if counts[each])
    )
    return 1 if counts["failed"] else 0


def _show(verdict: Verdict) -> str:
    detail = printable(verdict.detail, 1000)
    if verdict.status != "failed":
        return f"{verdict.status:15}{verdict.rule}" + (f" ({detail})" if detail else "")
    lines = [*textwrap.wrap(f"Found: {detail}.", 84), *textwrap.wrap(f"Fix: {verdict.fix}", 84)]
    if verdict.output:
        lines += [
            "The client's last output:",
            *(f"| {line}" for line in verdict.output.split("\n")),
        ]
    return f"{'FAILED':15}{verdict.rule}\n" + textwrap.indent("\n".join(lines), " " * 15)
