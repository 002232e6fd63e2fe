"""The spaces of a run, on which all of its clients must agree."""

import math
from collections.abc import Sequence
from functools import lru_cache

from gymnasium.spaces import Box

from stepwire._errors import IncompatibleClient, OptionError
from stepwire._options import Options
from stepwire._wire import messages as m
from stepwire._wire.agents import Agents
from stepwire._wire.arrays import decode
from stepwire._wire.layout import Layout
from stepwire._wire.values import Codec
from stepwire._wording import printable
from stepwire.server._client_info import ClientInfo
from stepwire.server._dialects.plugrl_data import Selection

# A space that cannot fit is still built if it is this small, so that the refusal can show it.
_QUICK_TO_BUILD = 4 << 20


class RunSpaces:
    """It owns the run's spaces: the trainer's, else those that a client declares, else inferred."""

    def __init__(self, options: Options) -> None:
        observations, actions = options["observation_space"], options["action_space"]
        self.observations = None if observations is None else Layout(observations, "observation")
        self.actions = None if actions is None else Layout(actions, "action")
        self._was_declared = observations is not None
        default = options["default_action_space"]  # which yields to a client's
        self._default = None if default is None else Layout(default, "action")
        keys = options["state_keys"], options["image_key"]
        self.selection = Selection(*keys, observations, options["optional_state_keys"])
        self._options = options
        # Clients nearly always send the same description, and a large Box is slow to build.
        self.declared = lru_cache(maxsize=4)(self._declared)

    def _declared(self, description: bytes, root: str, envs: int, codec: Codec) -> Layout:
        """Raises TooLarge, before it is built, if a batch of `envs` would not fit a message."""
        limits = self._options["max_depth"], self._options["max_message_bytes"] // envs
        return Layout(codec.build_space(decode(m.ANYTHING, description), *limits), root)

    def so_far(self, seated: Sequence[ClientInfo]) -> tuple[Layout | None, Layout | None]:
        leader = max(seated, key=lambda client: client.dialect.declares_spaces, default=None)
        return (
            self.observations or (leader.observations if leader else None),
            self.actions or (leader.actions if leader else None) or self._default,
        )

    def action_dim(self, seated: Sequence[ClientInfo]) -> int | None:
        actions = self.so_far(seated)[1]
        leaf = actions.plain if actions else None
        sized = leaf and (self._options["flat_actions"] or isinstance(leaf.space, Box))
        return math.prod(leaf.shape) if leaf and sized else None

    def check_sizes(self, observation: int, action: int, seated: Sequence[ClientInfo]) -> None:
        """Of the values of a client that declares spaces, in bytes."""
        declaring = [client for client in seated if client.dialect.declares_spaces]
        ours = self.so_far(declaring)
        for what, its, run in zip(
            ("observation", "action"), (observation, action), ours, strict=True
        ):
            if run and run is not self._default and its > max(run.nbytes, _QUICK_TO_BUILD):
                raise _disagreement(what, f"of {its} bytes", run)

    def check(self, newcomer: ClientInfo, seated: Sequence[ClientInfo]) -> None:
        if seated:
            _check_agents(newcomer.agents, seated[0].agents)
        observations, actions = self.so_far([*seated, newcomer])
        assert observations is not None
        # Where nobody has asked for a dtype, a cast would mix images of different scales.
        inferred = self._is_inferred([*seated, newcomer])
        if inferred and not newcomer.observations.equals(observations):
            raise _disagreement("observation", newcomer.observations, observations)
        # The first client that declares spaces sets them, so those before it are checked again.
        leads = observations is newcomer.observations or actions is newcomer.actions
        earlier = [each for each in seated if leads and not each.dialect.declares_spaces]
        for client in [newcomer, *earlier]:
            if not client.dialect.can_give(client.observations, observations):
                raise _disagreement("observation", client.observations, observations)
            if actions and client.actions and not client.actions.fits(actions):
                raise _disagreement("action", client.actions, actions)
            if actions:
                client.dialect.check_actions(actions)

    def check_replacement(self, client: ClientInfo, lost: ClientInfo) -> None:
        """Slots may differ from each other in their bounds, but not from what they were."""
        if client.actions and lost.actions:
            if not client.observations.equals(lost.observations):
                raise _disagreement("observation", client.observations, lost.observations)
            if not client.actions.equals(lost.actions):
                raise _disagreement("action", client.actions, lost.actions)

    def _is_inferred(self, clients: Sequence[ClientInfo]) -> bool:
        """Whether neither the trainer nor a client has declared the observation space."""
        return not self._was_declared and not any(each.dialect.declares_spaces for each in clients)

    def settle(self, seated: Sequence[ClientInfo]) -> None:
        """Fix the spaces for good."""
        observations, actions = self.so_far(seated)
        if actions is None:
            raise OptionError(
                "PlugRL clients declare no action space. Give it as the option action_space, "
                "for example gymnasium.spaces.Box(-1, 1, (7,)).",
                "action_space",
            )
        self._was_declared = not self._is_inferred(seated)
        self.observations, self.actions = observations, actions

    def bind(self, client: ClientInfo) -> None:
        """Raises ProtocolError if what the client has already sent does not fit."""
        assert self.observations and self.actions
        client.dialect.bind(self.observations, self.actions)


def varied_spaces(clients: Sequence[ClientInfo]) -> set[str]:
    """Those of "observation" and "action" in whose bounds they differ, and "agents"."""
    declaring = [client for client in clients if client.join]
    varied = {name for client in declaring if client.join for name in client.join.varied}
    for client in declaring:
        if not client.observations.equals(declaring[0].observations):
            varied.add("observation")
        if client.actions and not client.actions.equals(declaring[0].actions or client.actions):
            varied.add("action")
    if clients[0].agents and not clients[0].agents.alike:
        varied.add("agents")
    return varied


def _check_agents(its: Agents | None, ours: Agents | None) -> None:
    if not (its.equals(ours) if its and ours else its is ours):
        raise IncompatibleClient(
            f"its envs' agents ({its or 'none'}) and the run's ({ours or 'none'}) disagree. All "
            "envs of a run must have the same possible_agents, with the same spaces"
        )


def _disagreement(what: str, its: Layout | str, ours: Layout) -> IncompatibleClient:
    shown = its if isinstance(its, str) else printable(its.space)
    return IncompatibleClient(
        f"a client's {what} space {shown} and the run's {printable(ours.space)} "
        "disagree. All clients of a run, and the trainer's options, must have the same keys, "
        "shapes and dtypes, and a replacement the lost client's bounds"
    )
