"""One remote env with several agents, as a PettingZoo `ParallelEnv`.

See docs/envs/many-agents.md.
"""

import copy
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from stepwire._errors import BridgeError, RemoteError
from stepwire._opening import closed_on_failure, open_any
from stepwire._options import ServerOptions
from stepwire._wire.actions import batch_rows
from stepwire._wire.agents import ALIVE, ORDER
from stepwire._wire.layout import Layout
from stepwire._wire.resets import PER_ENV, as_given, with_signature_of
from stepwire.server import Batch, BridgeServer, interruptible_step

try:
    from pettingzoo import ParallelEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. stepwire.pettingzoo needs stepwire's extra 'pettingzoo'. "
        "Run: pip install pettingzoo"
    ) from None

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BridgeParallelEnv"]

ByAgent = dict[Any, Any]
Others = Mapping[str, ByAgent]  # as in the protocol: what the env gave that no slot shows


class BridgeParallelEnv(ParallelEnv):  # type: ignore[misc]
    """Takes a `BridgeServer` with the slots of one env, or its options, and waits for the client.

    It owns the list of the agents that are there now. That list and the dicts are in the remote
    env's own order, and that env gets its actions in the order of its `agents`. Where all agents
    have the same spaces, observations have their space's dtype and order of keys.
    """

    def __init__(self, server: BridgeServer | None = None, **options: "Unpack[ServerOptions]"):
        is_sized = isinstance(server, BridgeServer) or "num_envs" in options
        one_env = {} if is_sized else {"num_envs": 1, "count_whole_envs": True}
        self.server = opened = open_any(server, {**one_env, **options}, "disabled")
        own = opened.agent_spaces
        with closed_on_failure(opened, server):
            if not own:
                raise BridgeError("The client's env has no agents. For that, use gym.BridgeEnv.")
            if len(own) != opened.num_envs:
                raise ValueError("BridgeParallelEnv is one env; for several, use BridgeVectorEnv")
        self.possible_agents = list(own)
        self.agents: list[Any] = []
        self._slots = {agent: slot for slot, agent in enumerate(own)}
        self.observation_spaces = {agent: copy.deepcopy(own[agent][0]) for agent in own}
        self.action_spaces = {agent: copy.deepcopy(own[agent][1]) for agent in own}
        self._alike = "agents" not in opened.varied_spaces
        self._observation = Layout(opened.observation_space, "observation")  # of a slot
        self._action = Layout(opened.action_space, "action")
        self.metadata, self.render_mode = self.server.metadata, self.server.render_mode

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    @interruptible_step
    @with_signature_of(ParallelEnv.reset)
    def reset(self, *in_order: Any, **by_name: Any) -> tuple[ByAgent, ByAgent]:
        """The remote env gets just the arguments that are given here."""
        if len(in_order) > len(PER_ENV):
            raise TypeError("reset() takes at most two positional arguments, seed and options")
        given = dict(**dict(zip(PER_ENV, in_order, strict=False)), **by_name)
        self.agents = []
        return self._first_of_episode(self.server.reset(given.get("seed"), as_given(given)))

    def _first_of_episode(self, batch: Batch) -> tuple[ByAgent, ByAgent]:
        present, others = self._present(batch), batch.others.get(0, {})
        self.agents = self._in_order("agents", present, others)
        return self._observations(batch, present, others), self._infos(batch, present, others)

    @interruptible_step
    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ...]:
        batch = self.server.step(self._padded(actions), autoreset="disabled")
        present, others = self._present(batch), batch.others.get(0, {})
        rewards, terminations, truncations = {}, {}, {}
        for agent in present:
            slot = self._slots[agent]
            shown = batch.terminated.item(slot), batch.truncated.item(slot)
            rewards[agent] = batch.rewards.item(slot)
            terminations[agent], truncations[agent] = batch.agent_ends.get(slot, shown)
        staying = [a for a in present if not (terminations[a] or truncations[a])]
        self.agents = self._in_order("agents", staying, others)
        return (
            self._observations(batch, present, others),
            self._whole("rewards", rewards, others),
            self._whole("terminations", terminations, others),
            self._whole("truncations", truncations, others),
            self._infos(batch, present, others),
        )

    def _padded(self, actions: Mapping[Any, Any]) -> Any:
        """An action for each slot. That of an agent which is absent is dropped by the client."""
        if not self.agents:
            raise BridgeError("The env has no agents now. Reset it first.")
        if missing := [agent for agent in self.agents if agent not in actions]:
            raise ValueError(f"every agent in `agents` needs an action, and {missing} have none")
        given = {agent: actions[agent] for agent in self.agents}
        if not self._alike:
            return [given.get(agent) for agent in self.possible_agents]
        layout, filler = self._action, given[self.agents[0]]
        for action in given.values():
            layout.check(action, cast=False)  # so that an error speaks of one agent's shapes
        return batch_rows(layout, [given.get(agent, filler) for agent in self.possible_agents])

    def _present(self, batch: Batch) -> list[Any]:
        """The agents that were there or have just come, in the order of their slots."""
        there, infos = set(self.agents), batch.infos
        return [a for a, at in self._slots.items() if a in there or infos.get(at, {}).get(ALIVE)]

    def _in_order(self, name: str, agents: Collection[Any], others: Others) -> list[Any]:
        """Those agents in the order that the env has them in, which a caller's draws may follow."""
        told = [self.possible_agents[at] for at in others.get(ORDER, {}).get(name, ())]
        among = set(agents)
        return [agent for agent in dict.fromkeys([*told, *agents]) if agent in among]

    def _whole(self, name: str, own: ByAgent, others: Others) -> ByAgent:
        """One of the env's dicts, from its entries for the agents that are present."""
        ordered = {agent: own[agent] for agent in self._in_order(name, own, others)}
        return ordered | others.get(name, {})

    def _observations(self, batch: Batch, present: list[Any], others: Others) -> ByAgent:
        layout = self._observation
        own = {agent: layout.row(batch.observations, self._slots[agent]) for agent in present}
        return self._whole("observations", own, others)

    def _infos(self, batch: Batch, present: list[Any], others: Others) -> ByAgent:
        own = {
            agent: {
                ALIVE if key == f"client_{ALIVE}" else key: value
                for key, value in batch.infos.get(self._slots[agent], {}).items()
                if key != ALIVE
            }
            for agent in present
        }
        return self._whole("infos", own, others)

    def _ask(self, op: Any, name: str) -> Any:
        return self.server.call(op, name, slots=[0])[0]

    @cached_property
    def state_space(self) -> Any:
        """The remote env's. As there, it raises AttributeError if there is none."""
        if not self.server.supports("call"):
            raise AttributeError("the client answers no calls, so it has no state_space")
        return self._ask("get", "state_space")

    def state(self) -> Any:
        try:
            return self._ask("call", "state")
        except RemoteError as error:
            if hasattr(self, "state_space"):
                raise
            raise NotImplementedError("The remote env has no state.") from error

    def render(self) -> Any:
        return self._ask("call", "render") if self.render_mode else None

    def state_dict(self) -> dict[str, Any]:
        """The env where it is, as plain data. It needs `checkpoints=True`."""
        return self.server.state_dict() | {"agents": [self._slots[a] for a in self.agents]}

    def load_state_dict(
        self, state: Mapping[str, Any], envs: Literal["replay", "reset"] = "replay"
    ) -> tuple[ByAgent, ByAgent]:
        """In place of the first `reset`. Returns the observations where the env was saved.

        With `envs="reset"`, they are those of a new episode.
        """
        if not isinstance(state, Mapping) or "agents" not in state:
            raise BridgeError("This is not a checkpoint that a BridgeParallelEnv has made.")
        batch = self.server.load_state_dict(state, envs)
        if envs == "reset":
            return self._first_of_episode(batch)
        self.agents = [self.possible_agents[slot] for slot in state["agents"]]
        agents = [self.possible_agents[slot] for slot in sorted(state["agents"])]
        others = batch.others.get(0, {})
        return self._observations(batch, agents, others), self._infos(batch, agents, others)

    def close(self) -> None:
        self.server.close()
