"""What the server asks of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from stepwire._links.address import Address


@dataclass(frozen=True)
class LaunchSpec:
    """What clients need to know in order to join one server."""

    addresses: tuple[Address, ...]  # as bound, so a host may be a wildcard
    num_envs: int
    token: str | None = field(repr=False)
    keepalive: float
    reconnect_timeout: float
    tls_cert: str | None
    curve_key: str | None  # the path of the server's secret certificate
    # Whoever proves to have this may send pickles. Only for a launcher that `trusts_clients`.
    secret: str | None = field(default=None, repr=False)


class Fleet(Protocol):
    """The clients of one run. No method but `stop` may block: steps wait while they run."""

    def exits(self) -> dict[int, str]:
        """By first slot, why each client has ended since the last call; "" if without a fault."""

    def restart(self, first_slot: int) -> None:
        """End that client if it lives, without reporting its exit, and start another."""

    def stop(self, closing: Collection[int] = ()) -> None:
        """End every client. They have been told to stop, so give them a moment first.

        Those whose first slots are in `closing` were idle, so they are closing their envs, and get
        much longer.
        """


class Launcher(ABC):
    """Describes clients. It holds no state of a run, so several servers may use one."""

    num_envs: int | None = None  # if the launcher implies it
    makes_token = False
    trusts_clients = False  # they run this user's code on this machine

    @abstractmethod
    def default_listen(self) -> str:
        """The best address for its clients."""

    @abstractmethod
    def start(self, spec: LaunchSpec) -> Fleet:
        """Start clients for all the slots. If it raises, it leaves nothing behind."""
