"""The trainer's side of the bridge."""

from stepwire.server._batch import Batch, Episode
from stepwire.server._bridge import BridgeServer

__all__ = ["Batch", "BridgeServer", "Episode"]
