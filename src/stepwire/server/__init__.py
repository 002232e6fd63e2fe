"""The trainer's side of the bridge."""

from stepwire._errors import ClientLost
from stepwire.server._batch import Batch, Episode
from stepwire.server._bridge import BridgeServer

__all__ = ["Batch", "BridgeServer", "ClientLost", "Episode"]
