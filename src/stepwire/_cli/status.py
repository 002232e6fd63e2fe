"""Show a run's clients and progress, or a host's runs and room."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from stepwire._cli import common_flags
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wording import name_slots, printable

_CLEAR = "\x1b[H\x1b[2J"
_HEADINGS = ("client", "slots", "link", "state", "reconnects", "restarts", "env ms", "link ms", "")
_LEFT = 4  # columns that hold text
_STRAGGLES = 1.5  # times the others' median


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = common_flags.default_address()
    add("address", nargs="?", type=common_flags.address, default=default, metavar="ADDRESS")
    add("--json", action="store_true", help="print the figures once, as JSON")
    add("--once", action="store_true", help="print the table once, as when output is piped")
    add("--interval", type=common_flags.number(0.1), default=1.0, metavar="S", help="default: 1")
    common_flags.add_trust(parser)


def run(args: argparse.Namespace) -> int:
    # It only reads figures, so root may watch any user's run.
    insecure = args.insecure or (hasattr(os, "geteuid") and os.geteuid() == 0)
    try:
        connection = TrainerConnection(
            args.address, None, tls_ca=args.tls_ca, curve_key=args.curve_key, insecure=insecure
        )
    except ValueError as error:
        raise BridgeError(str(error)) from None
    try:
        figures = _fetch(connection)
        if figures is None:
            raise BridgeError(
                f"No stepwire server answers at {connection.address} ({connection.why_down})."
            )
        if args.json or args.once or not sys.stdout.isatty():
            print(json.dumps(figures, indent=2) if args.json else table(figures))
            return 0
        while figures is not None:
            print(_CLEAR + table(figures), flush=True)
            time.sleep(args.interval)
            figures = _fetch(connection)
        print("The run has ended, or its server cannot be reached.")
        return 0
    except (KeyError, TypeError, ValueError) as error:
        raise connection.blame(f"its figures are malformed ({error!r})") from None
    finally:
        connection.close()


def _fetch(connection: TrainerConnection) -> dict[str, Any] | None:
    answer = connection.open(m.Watch)
    connection.hang_up()
    connection.poller.poll(0)
    if isinstance(answer, m.Stop) and answer.code != "done":
        raise BridgeError(
            f"The server at {connection.address} refused: {printable(answer.reason)}."
        )
    return answer.figures if isinstance(answer, m.Status) else None


def table(figures: dict[str, Any]) -> str:
    return _table_of_host(figures) if "runs" in figures else _table_of_run(figures)


def _table_of_host(figures: dict[str, Any]) -> str:
    lines = [
        f"A host of {printable(figures['env'], 200)}: room for {figures['room']:,} of "
        f"{figures['max_envs']:,} envs, {figures['free_cores']:,} of {figures['cores']:,} "
        "cores free",
        f"{figures['warm_ready']:,} of {figures['warm']:,} warm envs ready, "
        f"{figures['runs_begun']:,} runs begun",
        "",
    ]
    keys = "trainer", "state", "num_envs", "clients"
    rows = [("trainer", "state", "envs", "clients", "seconds", "")]
    for run in figures["runs"]:
        cells: Any = *(printable(run[key], 80) for key in keys), f"{run['seconds']:,.0f}", ""
        rows.append(cells)
    return "\n".join(lines + _aligned(rows, 2))


def _table_of_run(figures: dict[str, Any]) -> str:
    rate, clients = figures["steps_per_second"], figures["clients"]
    returns = [value for value in figures["recent_returns"] if value is not None]
    lines = [
        f"{figures['filled']:,} of {figures['num_envs']:,} slots filled, step {figures['step']:,}, "
        f"{rate:,.1f} steps/s ({rate * figures['num_envs']:,.0f} env steps/s)",
        f"{figures['episodes']:,} episodes",
        "",
    ]
    if returns:
        lines[1] += (
            f"; the last {len(returns)} returned {statistics.fmean(returns):.6g} on average "
            f"({min(returns):.6g} to {max(returns):.6g})"
        )
    times = [(client["env_ms"] or 0) + (client["link_ms"] or 0) for client in clients]
    *others, slowest = sorted(times) or [0]
    straggles = bool(others) and slowest > _STRAGGLES * statistics.median(others)
    rows = [_HEADINGS]
    rows += [_row(c, straggles and t == slowest) for c, t in zip(clients, times, strict=True)]
    return "\n".join(lines + _aligned(rows, _LEFT))


def _aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns hold text, and so does the last."""
    lines = []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(width) if left <= index < len(row) - 1 else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return lines


def _row(client: dict[str, Any], slowest: bool) -> Any:
    first, awaited = client["first_slot"], client["awaited_seconds"]
    cells = (
        client["name"],
        name_slots(range(first, first + client["num_envs"])).split()[1],
        f"{client['link']} {client['dialect']}",
        client["state"],
        client["reconnects"],
        client["restarts"],
        *("-" if client[key] is None else f"{client[key]:.3f}" for key in ("env_ms", "link_ms")),
        f"<- awaited for {awaited:.0f} s" if awaited >= 1 else "<- slowest" if slowest else "",
    )
    return tuple(printable(cell, 80) for cell in cells)
