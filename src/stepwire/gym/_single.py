"""One remote env, for trainers that take no vector env."""

import copy
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from stepwire._wire.layout import Layout
from stepwire.server import BridgeServer
from stepwire.server._adapters import (
    AdapterOptions,
    check_handed,
    is_verifying,
    open_server,
)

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
        self.server = server = open_server(server, options, "disabled")
        self.observation_space = copy.deepcopy(server.observation_space)
        self.action_space = copy.deepcopy(server.action_space)
        self.metadata = {"render_modes": [], **server.metadata}
        self.render_mode = server.render_mode
        self._observations = Layout(server.observation_space, "observation")
        self._actions = Layout(server.action_space, "action")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # wrappers draw on this side's np_random
        batch = self.server.reset(seed, options)
        return self._observations.row(batch.observations, 0), batch.infos.get(0, {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._actions.check(action, cast=False)  # so that an error speaks of one env's shapes
        batch = self.server.step(self._actions.batch([action]), autoreset="disabled")
        observation = self._observations.row(batch.observations, 0)
        outcome = batch.rewards.item(), batch.terminated.item(), batch.truncated.item()
        if is_verifying(self.server):
            columns: Any = tuple(np.array([value]) for value in outcome)
            check_handed(self.server, self._observations.batch([observation]), {}, columns)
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
        return self.env.reset(seed=seed, options=options or None)[0]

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
