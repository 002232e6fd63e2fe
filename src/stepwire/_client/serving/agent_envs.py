"""Serves envs that have several agents, with a slot for each agent."""

from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces

from stepwire._client.apis.parallel import PaddedEnv, Row, agents_of
from stepwire._client.making import Origin, close_envs
from stepwire._client.saving.saved_state import SavedState
from stepwire._client.serving import calls
from stepwire._client.serving.envs import EnvList
from stepwire._errors import Unsupported
from stepwire._wire import messages as m
from stepwire._wire.actions import unpack_actions
from stepwire._wire.agents import ALIVE, Agents
from stepwire._wire.features import Feature

# A call that names one of these is about the slot's agent. Any other is about its env.
_OF_AN_AGENT = ("observation_space", "action_space", "action_masks")
_SAVED_WITH_THE_FIRST = True


class _AgentSlot:
    """One agent, as an env of its own. The first one steps and resets the env for all of them."""

    def __init__(self, padded: PaddedEnv, agents: Agents, place: int, first: Any) -> None:
        self.padded, self.place, self._first = padded, place, first or self
        self.observation_space, self.action_space = (each.space for each in agents.of_a_slot)
        self._own_actions: Any = agents.spaces[place].actions.space
        self.render_mode = getattr(padded.env, "render_mode", None)
        self.metadata = getattr(padded.env, "metadata", None)
        self.actions: Any = None  # in the first: all agents' actions in the open step
        self.error: Exception | None = None  # in the first: what that step raised

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        if not self.place:
            self.padded.reset(**arguments)
        return self.padded.first[self.place]

    def step(self, action: Any) -> Row:
        if not self.place:
            try:
                self.error = None
                self.padded.step(self.actions)
            except Exception as error:
                self.error = error
        if self._first.error:
            raise self._first.error
        return self.padded.stepped[self.place]

    def action_masks(self) -> Any:
        """For MaskablePPO. An agent whose action will be dropped may choose any."""
        mask, space = self.padded.action_mask(self.place), self._own_actions
        if mask is not None:
            return mask.astype(bool)
        if isinstance(space, spaces.MultiBinary):
            return np.ones(2 * spaces.flatdim(space), bool)
        return np.ones(spaces.flatdim(space), bool)


class _LaterAgentState(SavedState):
    """A reset saves an env's state once, with its first agent."""

    def save(self) -> Any:
        return _SAVED_WITH_THE_FIRST

    def restore(self, saved: Any) -> None:
        if saved is not _SAVED_WITH_THE_FIRST:
            super().restore(saved)


class AgentEnvs(EnvList):
    """A list of PettingZoo `ParallelEnv`s. It owns each one's padding."""

    features = EnvList.features - {Feature.NO_AUTORESET, Feature.CHUNK} | {Feature.AGENTS}
    fault_info = ((ALIVE, False),)
    agents: Agents

    def __init__(self, envs: list[Any], origin: Origin | None = None) -> None:
        self.agents = agents_of(envs[0])
        self._padded = [PaddedEnv(env, self.agents) for env in envs]
        super().__init__([slot for each in self._padded for slot in self._slots_of(each)], origin)

    def _slots_of(self, padded: PaddedEnv) -> list[_AgentSlot]:
        first, later = _AgentSlot(padded, self.agents, 0, None), range(1, len(self.agents))
        return [first, *(_AgentSlot(padded, self.agents, place, first) for place in later)]

    def whole_env(self, index: int) -> Any:
        return None if self.envs[index].place else self.envs[index].padded.env

    def saved_state(self, index: int) -> SavedState:
        slot = self.envs[index]
        return _LaterAgentState(slot.padded.env) if slot.place else super().saved_state(index)

    def rebuild(self, request: m.Rebuild) -> None:
        count = len(self.agents)
        for first, env in self._made_again(request).items():
            padded = self._padded[first // count] = PaddedEnv(env, self.agents)
            self.envs[first : first + count] = self._slots_of(padded)
            self._equip(range(first, first + count))

    def reset(self, request: m.Reset) -> None:
        super().reset(request)
        self._report_others()

    def step(self, request: m.Step) -> None:
        # Unpacked apart from those that are digested, which an env must not change beforehand.
        columns = unpack_actions(self.actions, request.actions, (self.size,), self.codec)
        actions, count = self.actions.rows(columns, self.size), len(self.agents)
        for first in range(0, self.size, count):
            self.envs[first].actions = actions[first : first + count]
        try:
            super().step(request)
        finally:  # a failure tells of the episodes that earlier envs have finished
            self._report_ends()
        if not request.autoreset:
            self._report_others()

    def _report_ends(self) -> None:
        for number, padded in enumerate(self._padded):
            first = number * len(self.agents)
            for end in padded.ends:
                self.reply.agent_ends.append(msgspec.structs.replace(end, env=first + end.env))
            padded.ends = []

    def _report_others(self) -> None:
        for number, padded in enumerate(self._padded):
            if others := padded.others():
                self.reply.put_others(number * len(self.agents), others)

    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """A call reaches each env once, however many of its agents' slots are named."""
        if request.name in _OF_AN_AGENT and request.op not in m.SETS:
            return super().call(request, args, kwargs)
        if request.name in ("reset", "step") and request.op in m.METHOD_CALLS:
            raise Unsupported(f"an env with agents cannot be made to {request.name} by a call")
        numbers = [slot // len(self.agents) for slot in request.envs]
        positions: dict[int, int] = {}  # by env, where the call first names it
        for at, number in enumerate(numbers):
            positions.setdefault(number, at)
        slots = [request.envs[at] for at in positions.values()]
        once = msgspec.structs.replace(request, envs=slots)
        if request.op in m.SETS:
            packed = [m.to_msgpack(value) for value in request.args]
            if packed != [packed[positions[number]] for number in numbers]:
                raise Unsupported(f"the agents of one env share its '{request.name}'")
            args = [args[at] for at in positions.values()]
        try:
            envs = (slot.padded.env for slot in self.reached(once))
            with self.watching(once):
                results = calls.apply_each(envs, once, args, kwargs, self.notes)
        finally:
            if self.notes.carried_out is not None:
                self.notes.carried_out = [*positions.values(), len(numbers)][self.notes.carried_out]
        by_number = dict(zip(positions, results, strict=True))
        return [by_number[number] for number in numbers]

    def close(self) -> None:
        close_envs([padded.env for padded in self._padded])
