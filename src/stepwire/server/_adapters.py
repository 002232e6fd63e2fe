"""What adapters need of a server beyond its public API. They use no private member themselves."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepwire._launcher import Launcher
from stepwire._wire.arrays import Array
from stepwire.server._bridge import BridgeServer
from stepwire.server._stepping.arguments import check_mask

__all__ = [
    "check_handed",
    "check_mask",
    "closed_on_failure",
    "finish_episodes",
    "is_verifying",
    "open_server",
    "require_chunks",
]


def open_server(
    server: BridgeServer | int | None, options: dict[str, Any], mode: str
) -> BridgeServer:
    """An adapter's server, given or made, once its clients are there and can serve `mode`."""
    if isinstance(server, BridgeServer):
        if options:
            raise TypeError(f"Give a BridgeServer or its options, not both: {', '.join(options)}.")
        server._require_mode(mode)
        return server
    if isinstance(server, (str, list, tuple, Launcher)) or callable(server):
        raise TypeError("To have the bridge start envs, pass launcher=stepwire.launch.Local(...).")
    made = BridgeServer(**options) if server is None else BridgeServer(server, **options)
    made._guard(made._require_mode, mode)
    return made


@contextlib.contextmanager
def closed_on_failure(opened: BridgeServer, given: object) -> Iterator[None]:
    """For the rest of an adapter's constructor: nobody else can close a server that it made."""
    try:
        yield
    except BaseException:
        if opened is not given:
            opened.close()
        raise


def require_chunks(server: BridgeServer, why: str) -> None:
    """Raise Unsupported unless every client can run a chunk of several actions."""
    others = [seat for seat in server._seats() if "summed_chunk" not in seat.client.features]
    server._require("chunk", others, why)


def is_verifying(server: BridgeServer) -> bool:
    return server._verifying


def check_handed(
    server: BridgeServer,
    observations: Any,
    finals: Mapping[int, Any],
    outcomes: tuple[Array | None, Array | None, Array | None],
    folded: bool = False,
) -> None:
    """Under `verify`, compare what an adapter is about to hand over with what the envs gave.

    `outcomes` is the rewards and both flags, with None for any that the trainer does not see.
    With `folded`, termination hides truncation and rewards are float32, as in SB3.
    """
    server._check_handed(observations, finals, outcomes, folded=folded)


def finish_episodes(server: BridgeServer, slots: Sequence[int]) -> None:
    """These episodes have reached an adapter's own limit, so they count as finished."""
    server._finish_episodes(slots)
