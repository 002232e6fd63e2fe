"""The bridge as a Gymnasium `VectorEnv`."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from stepwire import _compat
from stepwire._errors import BridgeError
from stepwire._wording import name_slots
from stepwire.gym._infos import batch_infos
from stepwire.server import Batch, BridgeServer
from stepwire.server._adapters import (
    AdapterOptions,
    Factories,
    check_handed,
    check_mask,
    closed_on_failure,
    has_factories,
    is_verifying,
    open_server,
    raw_infos,
    varied_spaces,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
else:
    _VectorEnv = gymnasium.vector.VectorEnv


class BridgeVectorEnv(_VectorEnv):
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    The default `autoreset_mode` is SAME_STEP, but with a list of factories `AsyncVectorEnv`'s.
    """

    _EPISODE_STATS = False

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        *,
        autoreset_mode: Any = None,
        observation_mode: Any = "same",
        episode_stats: bool | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        if autoreset_mode is None:
            autoreset_mode = _compat.STOCK_MODE if has_factories(server, options) else "SameStep"
        if not isinstance(observation_mode, tuple) and observation_mode not in (
            "same",
            "different",
        ):
            raise ValueError(
                "observation_mode must be 'same', 'different', or a tuple of the batched and the "
                f"single space, not {observation_mode!r}"
            )
        self._mode: Any = _compat.mode_name(autoreset_mode)
        self._episode_stats = self._EPISODE_STATS if episode_stats is None else episode_stats
        given, server = server, open_server(server, options, self._mode)
        self.server = server
        self._verifying = is_verifying(server)
        spaces = copy.deepcopy((server.observation_space, server.action_space))
        _compat.init_vector_env(self, server.num_envs, *spaces)
        with closed_on_failure(server, given):
            self._use_observation_mode(observation_mode)
        self.autoreset_mode = _compat.mode_value(self._mode)
        self.metadata = {**server.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = server.render_mode

    def _use_observation_mode(self, mode: Any) -> None:
        self.observation_mode, varied = mode, varied_spaces(self.server)
        if "action" in varied:
            raise BridgeError(
                "The envs' action spaces have different bounds, and a Gymnasium vector env has "
                "one for all. Give them the same, for instance with the wrapper RescaleAction."
            )
        if isinstance(mode, tuple):
            self.observation_space, self.single_observation_space = mode
        elif "observation" in varied:
            if mode == "same":
                raise BridgeError(
                    "The envs' observation spaces have different bounds. If that is meant, pass "
                    "observation_mode='different'."
                )
            self.observation_space = _compat.batch_differing(self.get_attr("observation_space"))

    def __del__(self) -> None:
        """Some Gymnasiums would close it here. Its server closes itself, once nobody holds it."""

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """`seed` and `options` are one, or a list with one for each slot."""
        mask = None
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            mask = options.pop("reset_mask")
        batch = self.server.reset(seed, options, mask)
        return batch.observations, batch_infos(raw_infos(batch), self.num_envs)

    def step(self, actions: Any, mask: Any = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """With a bool `mask`, only its true slots step."""
        self.step_async(actions, mask)
        return self.step_wait()

    def step_async(self, actions: Any, mask: Any = None) -> None:
        if self._mode == "disabled" and (ended := self.server.ended):
            if mask is not None:
                chosen = check_mask("mask", mask, self.num_envs)
                ended = [slot for slot in ended if chosen[slot]]
            if ended:
                raise BridgeError(
                    f"The episode in {name_slots(ended)} has ended, and autoreset is DISABLED. "
                    "Reset with options={'reset_mask': ...}, or leave it out with step's mask."
                )
        self.server.send(actions, mask, self._mode)

    def step_wait(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        batch = self.server.recv()
        infos, sent = {}, raw_infos(batch)
        if sent or batch.finals:
            infos = batch_infos(sent, self.num_envs, batch.finals)
        if self._episode_stats:
            self._add_episode_stats(infos, batch)
        if self._verifying:
            ended = np.flatnonzero(infos.get(f"_{_compat.FINAL_OBS}", ())).tolist()
            finals = {slot: infos[_compat.FINAL_OBS][slot] for slot in ended}
            outcomes = batch.rewards, batch.terminated, batch.truncated
            check_handed(self.server, batch.observations, finals, outcomes)
        return batch.observations, batch.rewards, batch.terminated, batch.truncated, infos

    def _add_episode_stats(self, infos: dict[str, Any], batch: Batch) -> None:
        if "episode" in infos:  # a trainer would read the envs' own as these statistics
            infos["client_episode"] = infos.pop("episode")
            infos["_client_episode"] = infos.pop("_episode")
        if batch.episodes:
            ended = list(batch.episodes)
            stats = {key: np.zeros(self.num_envs, int if key == "l" else float) for key in "rlt"}
            for key, column in zip("rlt", zip(*batch.episodes.values(), strict=True), strict=True):
                stats[key][ended] = column
            infos["episode"], infos["_episode"] = stats, stats["l"] > 0

    def state_dict(self) -> dict[str, Any]:
        """Every env where it is, as plain data. It needs `checkpoints=True`."""
        return self.server.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """In place of the first `reset`. Returns the observations where the envs were saved."""
        return self.server.load_state_dict(state).observations, {}

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or get the attribute if it is not one."""
        return tuple(self.server.call("get_or_call", name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has one value for each slot. Anything else is for all of them."""
        spread = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        self.server.call("set", name, spread)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.server.close()


class PlugRLVectorEnv(BridgeVectorEnv):
    """`BridgeVectorEnv` with `episode_stats` on."""

    _EPISODE_STATS = True
