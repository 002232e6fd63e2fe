"""A step of a turn-based game, as Tianshou's `PettingZooEnv` gives it.

Its space does not describe its observation, and its reward is a list with an entry for each agent.
So both travel together, as one value of an opaque space.
"""

from typing import Any, NamedTuple

from stepwire._wire.spaces import OpaqueSpace

SPACE = OpaqueSpace("Turn")
OWN_SPACE = "game_observation_space"  # the attribute that has the one which the env declares
ONLY_FOR_TIANSHOU = (
    "Its env is Tianshou's PettingZooEnv, whose observations do not fit its space and whose "
    "rewards are lists. Only stepwire.tianshou.BridgeVectorEnv serves that."
)


class Turn(NamedTuple):
    """It travels as a plain tuple."""

    observation: Any
    rewards: Any  # None after a reset
