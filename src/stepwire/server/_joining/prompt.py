"""What the trainer shows while it waits for clients."""

import shlex
import socket
import time
from collections.abc import Callable, Sequence

from stepwire._links.address import Address
from stepwire._options import Options
from stepwire._progress import waiting_log

_LAUNCHER_PATIENCE = 10.0
_PAUSE = 2.0


def join_command(
    options: Options, addresses: Sequence[Address], num_envs: int, first_slot: int | None = None
) -> str:
    """What a user runs to fill slots. `first_slot` is that of a lost client."""
    address = addresses[0].reachable(socket.gethostname())
    words = ["STEPWIRE_TOKEN=..."] if options["run_token"].is_required else []
    words += ["stepwire client ENV --num-envs", str(num_envs)]
    words += ["--connect", shlex.quote(str(address))]
    if first_slot is not None:
        words += ["--first-slot", str(first_slot)]
    if address.scheme == "tcp" and options["curve_key"]:
        words.append("--curve-key SERVER.key")
    return " ".join(words) + _for_plugrl(options, addresses, num_envs, first_slot is not None)


def _for_plugrl(
    options: Options, addresses: Sequence[Address], num_envs: int, replacing: bool
) -> str:
    """Further lines for the users of PlugRL clients, if those can serve this run."""
    # ws:// comes first, since some of them dial nothing else.
    usable = [each for scheme in ("ws", "wss") for each in addresses if each.scheme == scheme]
    if not usable or options["verify"] or options["records_steps"] or options["recording"]:
        return ""
    envs = f"{num_envs} env{'s' * (num_envs > 1)}"
    if replacing:
        clients = f"if it was a PlugRL client, start another with {envs}"
    elif options["action_horizon"] > 1:
        clients = f"start PlugRL clients with one env each, {envs} in all"
    else:
        clients = f"start PlugRL clients with {envs} in all"
    text = f"\nOr {clients}, for the server {usable[0].reachable(socket.gethostname())}"
    if options["run_token"].is_required:
        text += (
            "\nA PlugRL client must send the token as its API key. If it cannot, give the trainer "
            "no token, and use an SSH tunnel or insecure=True."
        )
    return text


class JoinPrompt:
    """Tells the user how many slots are filled, whenever that has changed."""

    def __init__(self, options: Options, addresses: Sequence[Address]) -> None:
        self._options, self._addresses = options, addresses
        self._shown: int | None = None
        self._quiet_until = time.monotonic() + (_LAUNCHER_PATIENCE if options["launcher"] else 0)

    def show(self, filled: int, total: int, output: Callable[[], str]) -> None:
        """`output` gives what a launched client that has not joined has printed."""
        if filled == self._shown:
            return
        if filled < total:
            if time.monotonic() < self._quiet_until:
                return
            self._quiet_until = time.monotonic() + _PAUSE
            where = ", ".join(map(str, self._addresses))
            text = f"Waiting for clients at {where}: {filled} of {total} slots are filled."
            if self._options["launcher"]:
                text += output()
            else:
                text += (
                    f" To join:\n  {join_command(self._options, self._addresses, total - filled)}"
                )
        elif self._shown is not None:
            text = f"All {total} slots are filled."
        else:
            return
        self._shown = filled
        # The lowest level that a program sees without setting up logging.
        waiting_log.warning("%s", text)
