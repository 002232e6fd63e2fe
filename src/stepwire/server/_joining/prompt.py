"""What the trainer shows while it waits for clients."""

import shlex
import socket
import sys
import time
from collections.abc import Sequence

from stepwire._links.address import Address
from stepwire.server._options import Options

_LAUNCHER_PATIENCE = 10.0
_PAUSE = 2.0


def join_command(
    options: Options, addresses: Sequence[Address], num_envs: int, first_slot: int | None = None
) -> str:
    """What a user runs to fill slots."""
    address = addresses[0].reachable(socket.gethostname())
    words = ["STEPWIRE_TOKEN=..."] if options.token else []
    words += ["stepwire client ENV --num-envs", str(num_envs)]
    words += ["--connect", shlex.quote(str(address))]
    if first_slot is not None:
        words += ["--first-slot", str(first_slot)]
    if address.scheme == "tcp" and options.curve_key:
        words.append("--curve-key SERVER.key")
    return " ".join(words)


class JoinPrompt:
    """Tells the user how many slots are filled, whenever that has changed."""

    def __init__(self, options: Options, addresses: Sequence[Address]) -> None:
        self._options, self._addresses = options, addresses
        self._shown: int | None = None
        self._quiet_until = time.monotonic() + (_LAUNCHER_PATIENCE if options.launcher else 0)

    def show(self, filled: int) -> None:
        total = self._options.num_envs
        if filled == self._shown:
            return
        if filled < total:
            if time.monotonic() < self._quiet_until:
                return
            self._quiet_until = time.monotonic() + _PAUSE
            where = ", ".join(map(str, self._addresses))
            text = f"Waiting for clients at {where}: {filled} of {total} slots are filled."
            if not self._options.launcher:
                text += (
                    f" To join:\n  {join_command(self._options, self._addresses, total - filled)}"
                )
        elif self._shown is not None:
            text = f"All {total} slots are filled."
        else:
            return
        self._shown = filled
        print(text, file=sys.stderr, flush=True)
