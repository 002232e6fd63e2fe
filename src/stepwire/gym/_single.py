"""One remote env, for trainers that take no vector env."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from stepwire._errors import RemoteError, Unsupported
from stepwire._opening import closed_on_failure, open_server
from stepwire._options import AdapterOptions
from stepwire._wire import turns
from stepwire._wire.layout import Layout
from stepwire._wire.resets import as_given, with_signature_of
from stepwire.server import BridgeServer, interruptible_step

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BridgeEnv(gymnasium.Env[Any, Any]):
    """A plain env with no autoreset. Takes a `BridgeServer` of one slot, or its options."""

    def __init__(
        self, server: BridgeServer | None = None, **options: "Unpack[AdapterOptions]"
    ) -> None:
        if server is None:
            options.setdefault("num_envs", 1)
        count = options["num_envs"] if server is None else getattr(server, "num_envs", server)
        if isinstance(count, int) and count != 1:
            raise ValueError("BridgeEnv is one env; for several, use BridgeVectorEnv")
        given, server = server, open_server(server, options, "disabled")
        self.server, self._closed = server, False
        with closed_on_failure(server, given):
            if server.observation_space == turns.SPACE:
                raise Unsupported(f"BridgeEnv cannot use this client. {turns.ONLY_FOR_TIANSHOU}")
        self.observation_space = copy.deepcopy(server.observation_space)
        self.action_space = copy.deepcopy(server.action_space)
        self.metadata = {"render_modes": [], **server.metadata}
        self.render_mode = server.render_mode
        self._observations = Layout(server.observation_space, "observation")
        self._actions = Layout(server.action_space, "action")

    @cached_property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The remote env's, or None if `gymnasium.make` could not rebuild the env from it here."""
        if self._closed or not self.server.supports("call"):
            return None
        try:
            (spec,) = self.server.call("get", "spec")
        except RemoteError:  # it has none, or none that can travel
            return None
        return spec if isinstance(spec, EnvSpec) and spec.entry_point else None

    def __str__(self) -> str:
        """Gymnasium's reads the spec, and printing must not wait for a client."""
        spec, name = vars(self).get("spec"), type(self).__name__
        return f"<{name}<{spec.id}>>" if spec else f"<{name} instance>"

    @interruptible_step
    @with_signature_of(gymnasium.Env.reset)
    def reset(self, **given: Any) -> tuple[Any, dict[str, Any]]:
        """The remote env gets just the keywords that are given here."""
        super().reset(seed=given.get("seed"))  # wrappers draw on this side's np_random
        batch = self.server.reset(given.get("seed"), as_given(given))
        return self._observations.row(batch.observations, 0), batch.infos.get(0, {})

    @interruptible_step
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._actions.check(action, cast=False)  # so that an error speaks of one env's shapes
        batch = self.server.step(self._actions.batch([action]), autoreset="disabled")
        observation = self._observations.row(batch.observations, 0)
        outcome = batch.rewards.item(), batch.terminated.item(), batch.truncated.item()
        if self.server.verifying:
            columns: Any = tuple(np.array([value]) for value in outcome)
            self.server.verify(self._observations.batch([observation]), {}, columns)
        return observation, *outcome, batch.infos.get(0, {})

    def render(self) -> Any:
        return self.server.call("call", "render")[0] if self.render_mode else None

    # The remote env is, to these three, one more layer beneath this one.

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or self.server.call("has", name)[0]

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.server.call("get", name)[0]

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if hasattr(self, name):
            setattr(self, name, value)
        elif force or self.has_wrapper_attr(name):
            self.server.call("set", name, [value])
        else:
            return False
        return True

    def close(self) -> None:
        self._closed = True
        self.server.close()


class OldGymEnv:
    """A Gymnasium env with the API of gym before 0.26."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = env.metadata
        self._seed: int | None = None

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Applies to the next reset."""
        self._seed = seed
        return [seed]

    def reset(self, **options: Any) -> Any:
        """The observation alone. Keywords become the reset's options, except for `seed`."""
        seed, self._seed = options.pop("seed", self._seed), None
        return self.env.reset(seed=seed, **({"options": options} if options else {}))[0]

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info["TimeLimit.truncated"] = truncated and not terminated
        return observation, float(reward), terminated or truncated, info

    def render(self, mode: str | None = None) -> Any:
        """In the mode that the env was made with."""
        return self.env.render()

    def close(self) -> None:
        self.env.close()
