"""Tianshou's `PettingZooEnv` as an env whose observations fit its space."""

from typing import Any

from stepwire._client.apis.layers import Adapter
from stepwire._wire import turns


class TurnBasedEnv(Adapter):
    """Each observation is a `Turn`. The reward, for the episode log, is the first agent's."""

    observation_space = turns.SPACE

    def __init__(self, env: Any) -> None:
        self.env = env
        setattr(self, turns.OWN_SPACE, env.observation_space)

    @property
    def unwrapped(self) -> Any:
        """The game, whose generator a replay restores."""
        return self.env.env.unwrapped

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return tuple(turns.Turn(observation, None)), info

    def step(self, action: Any) -> Any:
        observation, rewards, *rest = self.env.step(action)
        return tuple(turns.Turn(observation, list(rewards))), rewards[0], *rest
