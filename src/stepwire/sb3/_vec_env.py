"""The bridge as a Stable-Baselines3 `VecEnv`."""

import contextlib
import copy
import time
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from stepwire._errors import BridgeError
from stepwire._opening import Factories, closed_on_failure, open_server
from stepwire._options import AdapterOptions
from stepwire._wire.layout import Layout
from stepwire._wire.messages import class_name
from stepwire.sb3._actions import batch_actions
from stepwire.server import Batch, BridgeServer, ResetCall, interruptible_step

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TIME_LIMIT = "TimeLimit.truncated"
_TERMINAL = "terminal_observation"


class BridgeVecEnv(VecEnv):
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    As on `DummyVecEnv`, an env's `reset` gets `seed`, and `options` only if there are any.
    `env_is_wrapped` compares classes by their name and top-level package.
    """

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        start_method: str | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        self.waiting = self.closed = False
        chosen = options if start_method is None else {**options, "start_method": start_method}
        self.server = opened = open_server(server, chosen, "same_step")
        with closed_on_failure(opened, server):
            # VecNormalize changes a Dict space in place.
            spaces = copy.deepcopy((opened.observation_space, opened.action_space))
            super().__init__(opened.num_envs, *spaces)
            self._monitored = self.env_is_wrapped(Monitor)
        self.metadata = {**self.metadata, **opened.metadata}
        self._actions = Layout(opened.action_space, "action")
        self._began, self._verifying = time.time(), opened.verifying

    @interruptible_step
    def reset(self) -> VecEnvObs:
        if self.waiting:  # Ctrl-C has come between the two halves of a wrapper's step
            self.server.abandon()
        call = ResetCall([options or None for options in self._options], {"seed": None})
        batch = self.server.reset(self._seeds, call)
        self.waiting = False
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [batch.infos.get(slot, {}) for slot in range(self.num_envs)]
        return _ordered(batch.observations)

    @interruptible_step
    def step(self, actions: Any) -> VecEnvStepReturn:
        return super().step(actions)

    @interruptible_step
    def step_async(self, actions: Any) -> None:
        self.server.send(batch_actions(self._actions, actions, self.num_envs))
        self.waiting = True

    @interruptible_step
    def step_wait(self) -> VecEnvStepReturn:
        self.waiting = False
        batch = self.server.recv()
        told, finals = batch.infos, batch.finals
        infos: list[Any] = [*map(told.get, range(self.num_envs))]
        for slot in finals:
            self.reset_infos[slot], infos[slot] = infos[slot] or {}, None
        for slot, info in enumerate(infos):
            if info is None:
                infos[slot] = {_TIME_LIMIT: False}
            else:
                (_usable(info) if "episode" in info else info)[_TIME_LIMIT] = False
        for slot in finals:
            infos[slot] = self._last_info(batch, slot)
        rewards, dones = batch.rewards.astype(np.float32), batch.terminated | batch.truncated
        result = _ordered(batch.observations), rewards, dones, infos
        if self._verifying:
            self._verify(*result)
        return result

    def _last_info(self, batch: Batch, slot: int) -> dict[str, Any]:
        observation, info = batch.finals[slot]
        _usable(info)[_TIME_LIMIT] = bool(batch.truncated[slot] and not batch.terminated[slot])
        info[_TERMINAL] = observation
        # A Monitor knows better: beneath an Atari wrapper, it reports games and not lives.
        if slot in batch.episodes and not self._monitored[slot]:
            reward, length, _ = batch.episodes[slot]
            elapsed = round(time.time() - self._began, 6)
            info.setdefault("episode", {"r": round(reward, 6), "l": length, "t": elapsed})
        return info

    def _verify(self, observations: Any, rewards: Any, dones: Any, infos: list[Any]) -> None:
        finals = {slot: info[_TERMINAL] for slot, info in enumerate(infos) if _TERMINAL in info}
        truncated = np.array([info[_TIME_LIMIT] for info in infos])
        outcomes = rewards, dones ^ truncated, truncated
        self.server.verify(observations, finals, outcomes, folded=True)

    def state_dict(self) -> dict[str, Any]:
        """Every env where it is, as plain data. It needs `checkpoints=True`."""
        return self.server.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, envs: Literal["replay", "reset"] = "replay"
    ) -> VecEnvObs:
        """In place of the first `reset`. Returns the observations where the envs were saved.

        With `envs="reset"` they begin new episodes, and it returns the first observations of those.
        """
        batch = self.server.load_state_dict(state, envs=envs)
        self._reset_seeds()
        self._reset_options()
        return _ordered(batch.observations)

    def close(self) -> None:
        """As on SubprocVecEnv, the envs first finish a step that `step_async` has begun."""
        try:
            if self.waiting:
                with contextlib.suppress(BridgeError):
                    self.server.recv()
        finally:
            self.waiting, self.closed = False, True
            self.server.close()

    def get_images(self) -> Sequence[Any]:
        self.server.require("call")
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, not rgb_array.", stacklevel=2)
            return [None] * self.num_envs
        return self.server.call("call", "render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self.server.call("has", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        slots = self._slots(indices)
        if attr_name == "render_mode" and not self.server.supports("call"):
            return [None] * len(slots)  # the base class always asks
        return self.server.call("get", attr_name, slots=slots)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        slots = self._slots(indices)
        self.server.call("set_outer", attr_name, [value] * len(slots), slots=slots)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        slots = self._slots(indices)
        return self.server.call("call", method_name, method_args, method_kwargs, slots)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        slots = self._slots(indices)
        if not self.server.supports("call"):  # SB3 asks before every evaluation
            return [False] * len(slots)
        return self.server.call("wrapped", class_name(wrapper_class), slots=slots)

    def _slots(self, indices: VecEnvIndices) -> list[int]:
        if isinstance(indices, np.integer):
            return [int(indices)]
        return list(self._get_indices(indices))


class PlugRLVecEnv(BridgeVecEnv):
    """`BridgeVecEnv` with the conventions of the plugrl-bridges package's class.

    docs/envs/plugrl-bridges.md lists them. Native clients are served as `BridgeVecEnv` serves them.
    It also has `state_keys` and `image_key`. A `BridgeServer` that is passed in keeps its own
    choice of observations.
    """

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        start_method: str | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        states = options.get("state_keys") or "obs"
        self.state_keys = [states] if isinstance(states, str) else list(states)
        self.image_key = options.get("image_key")
        wants_dict = isinstance(options.get("observation_space"), gymnasium.spaces.Dict)
        if isinstance(self.image_key, str) and not wants_dict:
            options.pop("state_keys", None)
        super().__init__(server, start_method, **options)
        self._plugrl_slots = {
            slot
            for client in self.server.status()["clients"]
            if client["dialect"] == "PlugRL"
            for slot in range(client["first_slot"], client["first_slot"] + client["num_envs"])
        }
        only_plugrl = len(self._plugrl_slots) == self.num_envs
        self._sends_float32 = only_plugrl and self.action_space.dtype == np.float32

    def step_async(self, actions: Any) -> None:
        super().step_async(np.asarray(actions, np.float32) if self._sends_float32 else actions)

    def _last_info(self, batch: Batch, slot: int) -> dict[str, Any]:
        if slot not in self._plugrl_slots or slot not in batch.episodes:
            return super()._last_info(batch, slot)
        info = batch.finals[slot][1]
        if "episode" in info:
            info["client_episode"] = info.pop("episode")
        super()._last_info(batch, slot)
        info["episode"]["r"] = batch.episodes[slot].reward  # a Monitor would have rounded it
        return info


def _ordered(observations: Any) -> VecEnvObs:
    return OrderedDict(observations) if type(observations) is dict else observations


def _usable(info: dict[str, Any]) -> dict[str, Any]:
    """SB3 reads any `episode` as a Monitor's, so one of another form is renamed."""
    if "episode" in info:
        episode = info["episode"]
        stats = [episode.get(key) for key in "rl"] if isinstance(episode, dict) else [None]
        if not all(isinstance(value, Real) for value in stats):
            info["client_episode"] = info.pop("episode")
    return info
