"""What the server asks of a launcher."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._wording import last_lines

if TYPE_CHECKING:
    from stepwire._links.base import Link, LinkSettings
    from stepwire._links.poller import Poller

_OUTPUT_LINES = 30


@dataclass(frozen=True)
class Share:
    """One client's part of a run: its number among the clients, and the slots that it serves."""

    index: int
    first_slot: int
    num_envs: int

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.num_envs)

    @property
    def environ(self) -> dict[str, str]:
        """The variables that tell a client which one it is."""
        return {
            "STEPWIRE_CLIENT_INDEX": str(self.index),
            "STEPWIRE_FIRST_SLOT": str(self.first_slot),
            "STEPWIRE_NUM_ENVS": str(self.num_envs),
        }


@dataclass(eq=False)
class LaunchSpec:
    """What clients need to know in order to join one server.

    It owns the list of the shares and tokens that it has given out, which the server only reads.
    """

    addresses: tuple[Address, ...]  # as bound, so a host may be a wildcard
    num_envs: int
    token: str | None = field(repr=False)
    keepalive: float
    reconnect_timeout: float
    tls_cert: str | None
    curve_key: str | None  # the path of the server's secret certificate
    # Whoever proves to have this may send pickles. Only for a launcher that `trusts_clients`.
    secret: str | None = field(default=None, repr=False)
    makes_tokens: bool = False  # one for each program, since the user has chosen none for the run
    slots_per_env: int = 1  # one for each agent, once a client has told how many there are

    # By which the server knows a program that does not name its slots.
    own_tokens: dict[str, Share] = field(default_factory=dict, init=False, repr=False)
    # Where the shares begin, so that the server can tell if one cuts an env in two.
    first_slots: set[int] = field(default_factory=set, init=False, repr=False)

    @property
    def address(self) -> str:
        """What a client on this machine dials."""
        return str(self.addresses[0].reachable())

    def shares(self, clients: int) -> list[Share]:
        """Divide the envs in order, and as evenly as they can be, among that many clients."""
        envs = self.num_envs // self.slots_per_env
        if clients > envs:
            each = f" of {self.slots_per_env} agents" * (self.slots_per_env > 1)
            raise ValueError(f"{clients} clients cannot share {envs} envs{each}; lower clients")
        return self.shares_of([size * self.slots_per_env for size in evenly(envs, clients)])

    def shares_of(self, sizes: Sequence[int]) -> list[Share]:
        """In order, with those numbers of slots."""
        edges = list(accumulate(sizes, initial=0))
        self.first_slots.update(edges[:-1])
        return [Share(index, a, b - a) for index, (a, b) in enumerate(pairwise(edges))]

    def environ(self, share: Share) -> dict[str, str]:
        """The variables with which a program on this machine joins as that client."""
        token = self.token or ""
        if self.makes_tokens:
            token += f"-{share.first_slot}"
            self.own_tokens[token] = share
        return share.environ | {"STEPWIRE_CONNECT": self.address, "STEPWIRE_TOKEN": token}


def evenly(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total`, and differ by one at most."""
    return [b - a for a, b in pairwise(-(-total * index // parts) for index in range(parts + 1))]


class Fleet(ABC):
    """The clients of one run. No method but `stop` may block: steps wait while they run."""

    @abstractmethod
    def exits(self) -> dict[int, str]:
        """By first slot, why each client has ended since the last call; "" if without a fault."""

    @abstractmethod
    def restart(self, first_slot: int) -> None:
        """End that client if it lives, without reporting its exit, and start another."""

    @abstractmethod
    def stop(self, closing: Collection[int] = ()) -> None:
        """End every client. They have been told to stop, so give them a moment first.

        Those whose first slots are in `closing` were idle, so they are closing their envs, and get
        much longer.
        """

    def terminate(self) -> None:
        """End every client without waiting for it to finish its step or to close its envs."""
        self.stop()

    def new_links(self, poller: "Poller", settings: "LinkSettings") -> Iterable[tuple[str, "Link"]]:
        """If it dials its clients: each link that it has opened since the last call, by scheme."""
        return ()

    def is_being_debugged(self) -> bool:
        """Whether a client stands at a debugger's prompt, so that no deadline may pass."""
        return False

    def start_error(self, first_slot: int, message: str) -> BridgeError:
        """What the trainer raises if the client from that slot has ended before the run began."""
        return BridgeError(message)

    def hindrance(self, first_slot: int) -> str:
        """Why the client from that slot has not joined yet, as a sentence for errors to show."""
        return ""

    def output(self, first_slot: int) -> str:
        """The end of what the latest client from that slot has printed, for errors to show."""
        return ""


def show_output(output: str) -> str:
    """What to add to a message about the client that printed this."""
    lines = last_lines(output, _OUTPUT_LINES)
    return lines and "\nThe end of its output:\n" + textwrap.indent(lines, "  | ", lambda _: True)


class Launcher(ABC):
    """Describes clients. It holds no state of a run, so several servers may use one."""

    num_envs: int | None = None  # if the launcher implies it
    makes_token = True  # a run that was given no token gets a random one
    trusts_clients = False  # they run this user's code on this machine

    def default_listen(self) -> str:
        """The best address for its clients."""
        return "ws://127.0.0.1:0"

    @abstractmethod
    def start(self, plan: LaunchSpec) -> Fleet:
        """Start clients for all the slots. If it raises, it leaves nothing behind."""
