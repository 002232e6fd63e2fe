"""What a new bridge takes over from an older one in the same process.

When a notebook's cell is run again, the last run's bridge is still in its variable.
"""

import contextlib
import os

from stepwire._errors import AddressInUse, BridgeError
from stepwire._links.address import Address
from stepwire.server._run import Run, runs
from stepwire.server._state import RunState


def take_over(new: Run) -> None:
    """Free what that run is about to open."""
    options = new.options
    for older in list(runs):
        for address in options["addresses"]:
            if not _listens_at(older, address):
                continue
            if not options["take_over_address"]:
                raise AddressInUse(f"Cannot listen on {address}: it is in use by another bridge.")
            _give_up_address(older, address, with_clients=not options["launcher"])
        if options["episode_log"] and options["launcher"]:
            _give_up_log(older, options["episode_log"])
        if options["recording"] and options["launcher"] and options["records_steps"]:
            _give_up_recording(older, options["recording"])


def _listens_at(run: Run, wanted: Address) -> bool:
    is_open = run.core.state is not RunState.CLOSED
    return is_open and any(_collide(wanted, bound) for bound in run.loop.addresses)


def _give_up_address(run: Run, address: Address, with_clients: bool) -> None:
    if with_clients:
        run.clients.hand_over()
    run.close(
        f"a newer bridge in this process has taken over its address, {address}. To use both, give "
        "each its own address as listen"
    )


def _give_up_log(run: Run, path: str | os.PathLike[str]) -> None:
    if not run.episodes.log or not run.episodes.log.is_at(path):
        return
    with run.lock:
        run.episodes.close()
        run.core.fail(
            BridgeError(
                "A newer bridge in this process has taken over this one's episode log. To use "
                "both, give each its own episode_log. episode_log=False keeps none, even if "
                "STEPWIRE_EPISODE_LOG is set."
            )
        )


def _give_up_recording(run: Run, path: str | os.PathLike[str]) -> None:
    """To a run that may go on with it from a checkpoint."""
    if run.recorder and run.recorder.is_at(path):
        run.close(
            "a newer bridge in this process has taken over its recording. To use both, give each "
            "its own recording"
        )


def _collide(wanted: Address, bound: Address) -> bool:
    if "shm" in (wanted.scheme, bound.scheme):
        return wanted == bound
    if wanted.port == bound.port:
        with contextlib.suppress(OSError):  # listening will report a host that is not known
            hosts = {wanted.resolve(), bound.resolve()}
            one_family = len({":" in host for host in hosts}) == 1
            return len(hosts) == 1 or (one_family and (wanted.is_wildcard or bound.is_wildcard))
    return False
