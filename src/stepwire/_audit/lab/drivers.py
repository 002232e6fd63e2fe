"""One way to reset and step every kind of env that a client can serve."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stepwire._client.apis.advice import advice_on_step
from stepwire._client.apis.layers import has_agents, owner_of
from stepwire._client.apis.parallel import PaddedEnv, Row, agents_of
from stepwire._errors import BridgeError
from stepwire._wire.agents import ALIVE
from stepwire._wire.layout import Layout


class Role(NamedTuple):
    """The env, or one of its agents."""

    suffix: str  # for the names of its fields
    observations: Layout
    actions: Any


class Driver:
    """For a plain env. A reset or step gives a row for each of its roles, and it owns the last."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.roles = self._roles()
        self.rows: list[Row] = []
        self.is_over = False

    def _roles(self) -> list[Role]:
        return [Role("", Layout(self.env.observation_space, "observation"), self.env.action_space)]

    def reset(self, **arguments: Any) -> None:
        result = self.env.reset(**arguments)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise BridgeError("the env's reset must return (observation, info)")
        self.rows, self.is_over = [Row(result[0], 0.0, False, False, result[1])], False

    def step(self, actions: list[Any]) -> None:
        result = self.env.step(actions[0])
        try:
            self.rows = [Row(*result)]
            self.is_over = self._ends(self.rows[0])
        except (TypeError, ValueError):
            raise BridgeError(
                "the env's step must return (observation, reward, terminated, truncated, info), "
                f"with one number for the reward and for each flag. {advice_on_step(result)}"
            ) from None

    def _ends(self, row: Row) -> bool:
        np.reshape(row.reward, ())  # which raises unless it is one number
        return bool(row.terminated or row.truncated)

    def is_present(self, place: int) -> bool:
        """Whether that row's observation is the env's own."""
        return True

    def mask(self, place: int) -> Any:
        """The actions that are legal now, or None if the env does not say."""
        for holder in (self.rows[place].observation, self.rows[place].info):
            if isinstance(holder, Mapping) and holder.get("action_mask") is not None:
                return holder["action_mask"]
        owner = owner_of(self.env, "action_masks")
        return owner.action_masks() if owner is not None and callable(owner.action_masks) else None


class AgentsDriver(Driver):
    """For a PettingZoo `ParallelEnv`, with a role for each possible agent."""

    def _roles(self) -> list[Role]:
        agents = agents_of(self.env)
        self._padded = PaddedEnv(self.env, agents)
        return [
            Role(f" of {agent!r}", own.observations, own.actions.space)
            for agent, own in zip(agents.ids, agents.spaces, strict=True)
        ]

    def reset(self, **arguments: Any) -> None:
        self._padded.reset(**arguments)
        self.rows = [Row(seen, 0.0, False, False, info) for seen, info in self._padded.first]
        self.is_over = False

    def step(self, actions: list[Any]) -> None:
        self._padded.step(actions)
        self.rows = self._padded.stepped
        self.is_over = all(map(self._ends, self.rows))

    def is_present(self, place: int) -> bool:
        row = self.rows[place]
        return bool(row.info[ALIVE]) and row.observation is not None

    def mask(self, place: int) -> Any:
        return self._padded.action_mask(place)


class BatchDriver(Driver):
    """For a vector env, whose one row is the batch. Its episode lasts until each env's ends."""

    def reset(self, **arguments: Any) -> None:
        self._ended = np.zeros(self.env.num_envs, bool)
        super().reset(**arguments)

    def _ends(self, row: Row) -> bool:
        self._ended |= np.logical_or(row.terminated, row.truncated).reshape(-1)
        return bool(self._ended.any() if self.env.named_mode == "disabled" else self._ended.all())

    def mask(self, place: int) -> Any:
        return None


def driver_of(made: Any) -> Driver:
    """`made` is a list of one env, or a vector env."""
    if not isinstance(made, list):
        return BatchDriver(made)
    return (AgentsDriver if has_agents(made[0]) else Driver)(made[0])


class RandomPolicy:
    """It owns copies of the action spaces, since an env may draw on its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._generator = driver, np.random.default_rng(0)
        self._spaces = [copy.deepcopy(role.actions) for role in driver.roles]
        for place, space in enumerate(self._spaces):
            space.seed(place)
        self._last: list[Any] = []

    def actions(self, masks: list[Any], keeps: float = 0.0) -> list[Any]:
        """With the chance `keeps` they are the last ones again, which takes an env farther."""
        again = self._last and self._generator.random() < keeps
        if not again or any(mask is not None for mask in masks):
            self._last = list(map(_sample, self._spaces, masks))
        return self._last


def _sample(space: Any, mask: Any) -> Any:
    if mask is None or not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return space.sample()
    legal = np.hstack(mask).astype(bool).astype(np.int8)
    if isinstance(space, spaces.Discrete):
        return space.sample(legal)
    return space.sample(tuple(np.split(legal, np.cumsum(space.nvec)[:-1])))
