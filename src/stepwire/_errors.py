"""The errors that stepwire raises."""

from collections.abc import Sequence
from enum import Enum


class BridgeError(RuntimeError):
    """The base of stepwire's own errors. Its message is written for the user."""


class Unsupported(BridgeError):
    """A client cannot do what the trainer, or one of its options, asks for."""


class OptionError(BridgeError):
    """A server option does not fit the clients or the machine. `value` is the part at fault."""

    def __init__(self, message: str, option: str = "", value: object = None) -> None:
        super().__init__(message)
        self.option, self.value = option, value


class AddressInUse(BridgeError):
    """Something else listens at one of the server's addresses."""


class StepError(BridgeError):
    """A fault that has a place in the run: a client, its slots and a step."""

    def __init__(self, message: str, client: str = "", slots: Sequence[int] = (), step: int = 0):
        super().__init__(message)
        self.client = client
        self.slots = tuple(slots)
        self.step = step


class ClientLost(StepError):
    """A client died or broke the protocol in mid-run."""


class RemoteError(StepError):
    """An env raised. The message holds the remote traceback.

    It is also of the class that the env raised, wherever the trainer can have that class.
    """

    env_error = ""  # the env's own class and message, without the client, the step or the traceback


class Diverged(StepError):
    """Verification or a replay found data that differs from what an env took or gave."""

    field = ""  # the first that differs, such as "observation"


class BridgeTimeout(StepError, TimeoutError):
    """Clients did not join or answer in time."""


class IncompatibleClient(Exception):
    """A client works, but not in this run. The message tells it why."""


class Topic(Enum):
    """What a client got wrong. Each is also the name of a rule of `stepwire check`."""

    MESSAGES = "messages"
    SHAPES = "shapes"
    DTYPES = "dtypes"
    FINALS = "terminal observations"
    REUSE = "reuse-feedback-obs"


class ProtocolError(BridgeError):
    """The peer's fault: a message that is malformed, too large or out of order."""

    def __init__(self, message: str, topic: Topic = Topic.MESSAGES) -> None:
        super().__init__(message)
        self.topic = topic


class TooLarge(ProtocolError):
    """A message is past a size limit, so sending it again would not help."""
