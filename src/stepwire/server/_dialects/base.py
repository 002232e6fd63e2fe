"""What the server needs of a dialect. Whatever differs between dialects is behind this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.layout import Layout
from stepwire.server._dialects.client_batch import ClientBatch, Reply

# "failed" is "done" for a run that ended in an error.
Dismissal: TypeAlias = m.StopCode | Literal["failed"]


class Dialect(ABC):
    """Translates for one client: requests into its messages, and its messages into replies."""

    name: ClassVar[str]
    declares_spaces: ClassVar[bool]  # or else they are inferred from what it sends
    resets_itself: ClassVar[bool]  # so a reset only shows where its envs are
    rejoins_at_once: ClassVar[bool] = False  # after a resync, however often it gets one

    size: int
    layout: Layout  # of the observations in its replies
    features: frozenset[str]
    casts_actions: bool  # whether actions must be put in their space's dtype for it
    sent_as_values = 0  # infos and final observations, so far
    has_compressed = False
    ends_with_columns = False  # whether its results usually end with the observations' bytes
    serves_a_vector_env = False  # and not a list of single envs

    @abstractmethod
    def encode(self, request: m.Request) -> bytes | Reply:
        """The message to send, or the reply itself if the client need not be asked."""

    @abstractmethod
    def decode(self, parts: Sequence[Buffer], request: m.Request | None) -> Reply | m.Leave | None:
        """The checked reply, or None if it needs a further message. Raises ProtocolError.

        Whether the client may speak now, and whether `seq` is right, is for the core to say.
        """

    def decode_landed(
        self, parts: Sequence[Buffer], request: m.Request | None
    ) -> Reply | m.Leave | None:
        """`decode`, for a message whose end was put in the batch on a guess."""
        return self.decode([b"".join(parts)], request)

    def unfinished(self) -> ClientBatch | None:
        """What a lost client had already said of the open request, without observations."""
        return None

    def reported_length(self, final_info: dict[Any, Any]) -> int | None:
        """An ended episode's length, from a client that may run only a part of each chunk."""
        return None

    @staticmethod
    @abstractmethod
    def stop_message(code: Dismissal, reason: str) -> tuple[bytes, str]:
        """The last message, which may be empty, and the reason with which to close the link."""

    @abstractmethod
    def can_give(self, offered: Layout, wanted: Layout) -> bool:
        """Whether what the client `offered` can serve as the run's observations."""

    def check_actions(self, actions: Layout) -> None:  # noqa: B027
        """Raise IncompatibleClient unless such actions can be sent to it."""

    def bind(self, observations: Layout, actions: Layout) -> None:  # noqa: B027
        """The run's spaces are fixed. Raises ProtocolError if what it has sent does not fit."""

    @abstractmethod
    def explain_lack(self, feature: str) -> str:
        """A sentence on why the client lacks a feature, or what to use instead."""
