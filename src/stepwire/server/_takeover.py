"""What a new bridge takes over from an older one in the same process.

When a notebook's cell is run again, the last run's bridge is still in its variable.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator

from stepwire._errors import AddressInUse, BridgeError
from stepwire._links.address import Address
from stepwire._options import Options
from stepwire.server._event_loop import EventLoop
from stepwire.server._state import Core, RunState
from stepwire.server._stepping.episodes import Episodes

_holdings: "weakref.WeakSet[Holdings]" = weakref.WeakSet()


class Holdings:
    """A bridge's addresses and episode log, and its ways to give them up."""

    def __init__(
        self, core: Core, loop: EventLoop, episodes: Episodes, close: Callable[[str], None]
    ) -> None:
        """`close` is the bridge's method, which takes the reason. It is not kept alive here."""
        self._core, self._loop, self._episodes = core, loop, episodes
        self._close = weakref.WeakMethod(close)
        _holdings.add(self)

    def listens_at(self, wanted: Address) -> bool:
        is_open = self._core.state is not RunState.CLOSED
        return is_open and any(_collide(wanted, bound) for bound in self._loop.addresses)

    def give_up_address(self, address: Address, with_clients: bool) -> None:
        if with_clients:
            self._loop.clients.hand_over()
        if close := self._close():
            close(
                f"a newer bridge in this process has taken over its address, {address}. To use "
                "both, give each its own address as listen"
            )

    def give_up_log(self, path: str | os.PathLike[str]) -> None:
        if not self._episodes.log or not self._episodes.log.is_at(path):
            return
        with self._loop.lock:
            self._episodes.close()
            self._core.fail(
                BridgeError(
                    "A newer bridge in this process has taken over this one's episode log. To use "
                    "both, give each its own episode_log. episode_log=False keeps none, even if "
                    "STEPWIRE_EPISODE_LOG is set."
                )
            )


def take_over(options: Options) -> None:
    """Free what a bridge with these options is about to open."""
    for older, address in _holders(options):
        if not options["take_over_address"]:
            raise AddressInUse(f"Cannot listen on {address}: it is in use by another bridge.")
        older.give_up_address(address, with_clients=not options["launcher"])
    if options["episode_log"] and options["launcher"]:
        for older in list(_holdings):
            older.give_up_log(options["episode_log"])


def _holders(options: Options) -> Iterator[tuple[Holdings, Address]]:
    """The bridges of this process that listen at any of these options' addresses, and where."""
    for older in list(_holdings):
        for address in options["addresses"]:
            if older.listens_at(address):
                yield older, address


def _collide(wanted: Address, bound: Address) -> bool:
    if "shm" in (wanted.scheme, bound.scheme):
        return wanted == bound
    if wanted.port == bound.port:
        with contextlib.suppress(OSError):  # listening will report a host that is not known
            hosts = {wanted.resolve(), bound.resolve()}
            one_family = len({":" in host for host in hosts}) == 1
            return len(hosts) == 1 or (one_family and (wanted.is_wildcard or bound.is_wildcard))
    return False
