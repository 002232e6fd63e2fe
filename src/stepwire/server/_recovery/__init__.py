"""What follows when a client is lost. Nothing here does I/O."""

from collections.abc import Collection

from stepwire.server._recovery.policy import Policy, Raise
from stepwire.server._recovery.replay import Replay
from stepwire.server._recovery.truncate import Truncate


def choose_policy(name: str, max_replay_bytes: int, ended: Collection[int]) -> Policy:
    """`ended` is always the slots whose episode is over, and which await a reset."""
    if name == "replay":
        return Replay(max_replay_bytes)
    return Truncate(ended) if name == "truncate" else Raise()
