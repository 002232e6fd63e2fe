"""One PettingZoo `ParallelEnv`, with a row for each of its possible agents in every step."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from stepwire._errors import BridgeError
from stepwire._wire.agents import ALIVE, ORDER, Agents, Spaces, blank
from stepwire._wire.layout import Layout
from stepwire._wire.messages import AgentEnd
from stepwire._wording import printable

_STEP_RESULTS = "observations", "rewards", "terminations", "truncations", "infos"
_RESET_RESULTS = "observations", "infos"


def agents_of(env: Any) -> Agents:
    """Raises BridgeError for a multi-agent env that cannot be served."""
    name = type(env).__name__
    if hasattr(env, "agent_iter"):
        raise BridgeError(
            f"The factory returned a {name}, which is a turn-based AECEnv, and only a ParallelEnv "
            "is served. Use the env's parallel_env(), or convert it with "
            "pettingzoo.utils.aec_to_parallel, or turn_based_aec_to_parallel if agents take turns."
        )
    possible = getattr(env, "possible_agents", None)
    ids = [] if possible is None else list(possible)
    if not ids or len(set(ids)) < len(ids):
        raise BridgeError(
            f"The factory returned a {name} without possible_agents. Each agent needs a slot from "
            "the start, so set possible_agents to a list that names every agent once."
        )
    observations = [Layout(env.observation_space(agent), "observation") for agent in ids]
    actions = [Layout(env.action_space(agent), "action") for agent in ids]
    return Agents(ids, list(map(Spaces, observations, actions)))


class Row(NamedTuple):
    """One slot's part of a step."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[Any, Any]


class PaddedEnv:
    """It owns what is known of each agent in the present episode, and the latest rows.

    An agent that is absent shows zeros. One that ends early keeps its flags, and its last
    observation, for the env's last step. `action_masks()` allows an absent agent every action.
    """

    def __init__(self, env: Any, agents: Agents) -> None:
        self.env, self._ids = env, agents.ids
        self._places = {agent: place for place, agent in enumerate(agents.ids)}
        self._blank = blank(agents.of_a_slot.observations)
        self.first: list[tuple[Any, dict[Any, Any]]] = []  # the observations and infos of a reset
        self.stepped: list[Row] = []
        self._shown: Any = []  # the later of those two
        # Since they were last taken: the ends that the rows do not show, by the agent's place.
        self.ends: list[AgentEnd] = []
        self._dicts: dict[str, Mapping[Any, Any]] = {}  # of the env's latest result, by name
        self._present: Collection[Any] = ()  # the agents that those dicts are about
        self._begin()

    def _begin(self) -> None:
        self._length = 0
        self._steps: Counter[Any] = Counter()
        self._last_rows: dict[Any, Row] = {}  # of the agents that have ended

    def reset(self, **arguments: Any) -> None:
        result = self.env.reset(**arguments)
        present = self._listed()
        observations, infos = self._split(result, "reset", _RESET_RESULTS, present)
        if not present:
            raise BridgeError("the env's `agents` is empty after a reset")
        self._begin()
        self.first = [
            (_observation_of(agent, observations), _info(infos.get(agent)))
            if agent in present
            else (self._blank, {ALIVE: False})
            for agent in self._ids
        ]
        self._shown = self.first

    def step(self, actions: Any) -> None:
        """`actions` has one for each possible agent."""
        acting, self._dicts = self._listed(), {}  # a step that raises has none
        result = self.env.step({agent: actions[self._places[agent]] for agent in acting})
        listed = self._listed()
        present = acting | listed
        observations, *outcomes, infos = self._split(result, "step", _STEP_RESULTS, present)
        self._length += 1
        self._steps.update(acting.keys())

        rows, ending = {}, []
        for agent in present:
            reward, terminated, truncated = (each.get(agent, False) for each in outcomes)
            if agent in self._last_rows:
                raise _broken(agent, "has ended, yet it is in the env's `agents`")
            if terminated or truncated:
                ending.append(agent)
                seen = observations.get(agent, self._blank)
            elif agent in listed:
                seen = _observation_of(agent, observations)
            else:
                raise _broken(agent, "has left the env's `agents`, but its flags are both false")
            rows[agent] = Row(seen, reward, terminated, truncated, _info(infos.get(agent)))
        over = len(ending) == len(present)
        for agent in ending:
            if agent in listed and not over:
                raise _broken(agent, "has ended, yet it is still in the env's `agents`")
            # A copy, since the env goes on, or is reset before all rows have been read.
            seen, *outcome, info = rows[agent]
            kept = Row._make([copy.deepcopy(seen), *outcome, {k: _copy(info[k]) for k in info}])
            rows[agent] = self._last_rows[agent] = kept
            if not over or self._steps[agent] < self._length:
                self._note_end(agent, rows[agent])
            if not over:
                rows[agent] = rows[agent]._replace(terminated=False, truncated=False)
        self.stepped = [rows.get(agent) or self._absent(agent, over) for agent in self._ids]
        self._shown = self.stepped

    def _absent(self, agent: Any, over: bool) -> Row:
        row = Row(self._blank, 0.0, False, False, {ALIVE: False})
        if not over:
            return row
        if last := self._last_rows.get(agent):
            return last._replace(reward=0.0, info=row.info)
        row = row._replace(terminated=True)  # it never came, so there is no value to look ahead to
        self._note_end(agent, row)
        return row

    def _note_end(self, agent: Any, row: Row) -> None:
        flags = bool(row.terminated), bool(row.truncated)
        self.ends.append(AgentEnd(self._places[agent], *flags, self._steps[agent]))

    def _listed(self) -> dict[Any, None]:
        """The env's `agents`, in its own order."""
        listed = dict.fromkeys(self.env.agents)
        for agent in listed.keys() - self._places.keys():
            raise _broken(agent, "is in the env's `agents`, but not in its possible_agents")
        return listed

    def _split(
        self, result: Any, method: str, names: tuple[str, ...], present: Collection[Any]
    ) -> Any:
        """Check the dicts of a result, and keep them for `others`."""
        fits = isinstance(result, (tuple, list)) and len(result) == len(names)
        if not fits or not all(isinstance(each, Mapping) for each in result):
            raise BridgeError(f"the env's {method} must return dicts of ({', '.join(names)})")
        self._dicts, self._present = dict(zip(names, result, strict=True)), present
        return result

    def others(self) -> dict[str, dict[Any, Any]]:
        """What the latest dicts have that no row holds: others' entries, and the agents' order."""
        dicts, present = self._dicts, self._present
        if not dicts:
            return {}
        others = {
            name: entries
            for name, each in dicts.items()
            if (entries := {key: each[key] for key in each if key not in present})
        }
        for name, agents in {"agents": self.env.agents, **dicts}.items():
            places = [self._places[agent] for agent in agents if agent in present]
            if places != sorted(places):
                others.setdefault(ORDER, {})[name] = places
        return others

    def action_mask(self, place: int) -> Any:
        """The legal actions of that agent now, or None if it has no say or no mask."""
        observation, *_, info = self._shown[place]
        if self._ids[place] not in self._last_rows and info[ALIVE]:
            for holder in (observation, info):
                if isinstance(holder, Mapping) and holder.get("action_mask") is not None:
                    mask = holder["action_mask"]
                    return np.hstack(mask) if isinstance(mask, (tuple, list)) else np.asarray(mask)
        return None


def _observation_of(agent: Any, observations: Mapping[Any, Any]) -> Any:
    if agent not in observations:
        raise _broken(agent, "is in the env's `agents`, but has no observation")
    return observations[agent]


def _copy(value: Any) -> Any:
    """Of an info's value. What cannot be copied cannot travel either, and is left out later."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _info(own: Any) -> dict[Any, Any]:
    if not own:
        return {ALIVE: True}
    if not isinstance(own, Mapping):
        raise TypeError(f"an agent's info is a {type(own).__name__}, and must be a dict")
    return {f"client_{ALIVE}" if key == ALIVE else key: own[key] for key in own} | {ALIVE: True}


def _broken(agent: Any, what: str) -> BridgeError:
    return BridgeError(
        f"the agent {printable(repr(agent), 100)} {what}. The env must pass PettingZoo's "
        "parallel_api_test"
    )
