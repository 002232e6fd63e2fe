"""`PlugRLEnv`: `RLinfEnv` with the conventions of the plugrl-bridges package's class."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import torch

from stepwire._links.address import Address
from stepwire.rlinf._actions import action_bounds, as_array
from stepwire.rlinf._config import Config
from stepwire.rlinf._env import ChunkResult, Infos, RLinfEnv
from stepwire.server import BridgeServer, interruptible_step


class _PlugRLConfig(Config):
    clips = False
    states_beside_image = ("obs",)


class PlugRLEnv(RLinfEnv, gymnasium.Env[Any, Any]):
    """`env_type: plugrl`. It listens and returns, and its first `reset` waits for the clients.

    It never clips an action. docs/envs/plugrl-bridges.md lists what else differs from `RLinfEnv`.
    """

    _config_type = _PlugRLConfig
    device = torch.device("cpu")

    def __init__(
        self,
        cfg: Any = None,
        num_envs: int = 1,
        seed_offset: int = 0,
        total_num_processes: int = 1,
        worker_info: Any = None,
        *,
        server: BridgeServer | None = None,
    ) -> None:
        super().__init__(
            cfg, num_envs, seed_offset, total_num_processes, worker_info, server=server
        )
        self.seed_offset, self.total_num_processes = seed_offset, total_num_processes
        self.worker_info = worker_info
        self.info_logging_keys: list[str] = []
        self.port = Address.parse(self.server.addresses[0]).port
        self.state_keys = list(self._config.keys.get("state_keys", ["obs"]))
        self.image_key = next(iter(self._config.keys.get("image_key", ())), None)
        self.action_horizon = self._config.horizon

    def _waits_when_made(self) -> bool:
        # The program may be about to start its clients. Launched ones come by themselves.
        return self._config.launches

    @cached_property
    def action_dim(self) -> int:
        """If neither the config nor the model gives it, this waits for the clients."""
        if self._config.action_dim:
            return self._config.action_dim
        self._wait_for_clients()
        return self._actions.size

    @cached_property
    def action_space(self) -> gymnasium.spaces.Box:  # type: ignore[override]
        """Of one env: from `action_low` to `action_high`, which default to -1 and 1."""
        low, high = action_bounds(self._config, self.action_dim, default=1.0)
        return gymnasium.spaces.Box(low.astype(np.float32), high.astype(np.float32))

    @property
    def elapsed_steps(self) -> torch.Tensor:
        """The length of each env's episode so far."""
        return torch.tensor(self.server.episode_lengths, dtype=torch.int32)

    def sample_action_space(self) -> torch.Tensor:
        """A uniform action for each env, from the generator that `numpy.random.seed` seeds."""
        space, shape = self.action_space, (self.num_envs, self.action_dim)
        return torch.tensor(np.random.uniform(space.low, space.high, shape), dtype=torch.float32)

    @interruptible_step
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], Infos]:
        result = super().reset(seed=seed, options=options)
        self.is_start = True
        return result

    @interruptible_step
    def chunk_step(self, chunk_actions: Any) -> ChunkResult:
        self._wait_for_clients()
        if not self.server.supports("any_dtype"):  # PlugRL clients, which expect float32
            chunk_actions = as_array(chunk_actions).astype(np.float32, copy=False)
        result = super().chunk_step(chunk_actions)
        self.is_start = False
        infos = result[-1][-1]
        if "final_info" in infos:
            before_reset = infos["final_info"]["episode"]
            infos["episode"] = {key: figures.clone() for key, figures in before_reset.items()}
            infos["_elapsed_steps"] = infos["_final_info"].clone()
        return result
