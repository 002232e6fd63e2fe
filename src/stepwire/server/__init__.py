"""The trainer's side of the bridge. Adapters use only the names that are listed here."""

from stepwire._errors import ClientLost
from stepwire._wire.resets import ResetCall
from stepwire.server._batch import Batch, Episode
from stepwire.server._bridge import BridgeServer
from stepwire.server._checkpoint import Unsettled
from stepwire.server._deadlines import WaitTimeout
from stepwire.server._interrupts import interruptible_call, interruptible_step

__all__ = [
    "Batch",
    "BridgeServer",
    "ClientLost",
    "Episode",
    "ResetCall",
    "Unsettled",
    "WaitTimeout",
    "interruptible_call",
    "interruptible_step",
]
