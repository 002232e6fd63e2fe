"""What the server knows of a client from its join."""

from dataclasses import dataclass, field
from typing import Any

from stepwire._wire import messages as m
from stepwire._wire.agents import Agents
from stepwire._wire.layout import Layout
from stepwire._wire.values import PLAIN, Codec
from stepwire.server._dialects.base import Dialect


@dataclass(eq=False)
class ClientInfo:
    """What a client said of itself, and the dialect that translates for it."""

    name: str  # for messages
    host: str
    dialect: Dialect
    observations: Layout  # as it offered them
    actions: Layout | None = None  # if it declares them
    join: m.Join | None = None  # if it sent one
    metadata: dict[str, Any] = field(default_factory=dict)
    codec: Codec = PLAIN  # for the values that it is sent
    agents: Agents | None = None  # of each of its envs, if they have several
    fixed_seeds: list[int] = field(default_factory=list)  # of envs that a reset cannot seed
    is_stale: bool = False  # its envs have served an earlier run, and are to be made again
    has_had_other_envs: bool = False  # in its process

    @property
    def features(self) -> frozenset[str]:
        return self.dialect.features
