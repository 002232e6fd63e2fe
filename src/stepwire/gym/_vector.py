"""The bridge as a Gymnasium `VectorEnv`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector.utils import create_empty_array

from stepwire import _compat
from stepwire._errors import BridgeError
from stepwire._opening import Factories, closed_on_failure, default_mode, has_factories, open_server
from stepwire._options import AdapterOptions
from stepwire._slot_arguments import check_mask
from stepwire._wire.resets import PER_ENV, as_in_gymnasium, with_signature_of
from stepwire._wording import name_slots
from stepwire.gym import _arguments
from stepwire.gym._async_calls import STEP_SENT, AsyncCalls
from stepwire.server import Batch, BridgeServer, interruptible_call, interruptible_step

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
else:
    _VectorEnv = gymnasium.vector.VectorEnv


class BridgeVectorEnv(AsyncCalls, _VectorEnv):
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    It has the arguments, methods and errors of `AsyncVectorEnv`, and its default autoreset mode.
    Positional arguments are in the order of Gymnasium 1's. Unlike there, a `reset_mask` may be a
    list or have no true value, and an env may start processes whatever `daemon` is.
    """

    _EPISODE_STATS = False
    _MODE: str | None = None

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Callable[..., None] | None = None,
        observation_mode: Any = "same",
        autoreset_mode: Any = None,
        max_concurrency: int | None = None,
        *,
        episode_stats: bool | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        _arguments.check_flags(shared_memory=shared_memory, copy=copy, daemon=daemon)
        _arguments.check_worker(worker)
        _arguments.check_observation_mode(observation_mode)
        _arguments.check_max_concurrency(max_concurrency)
        self.shared_memory, self.copy, self.daemon = shared_memory, copy, daemon
        self.context, self.worker, self.max_concurrency = context, worker, max_concurrency
        self._episode_stats = self._EPISODE_STATS if episode_stats is None else episode_stats
        mode = self._MODE if autoreset_mode is None else _compat.mode_name(autoreset_mode)

        chosen: dict[str, Any] = {**options} if context is None else {**options, "context": context}
        self.env_fns: Factories | None = None
        if has_factories(server, chosen):
            source = chosen.pop("env_fns", server)
            server = self.env_fns = source if isinstance(source, Sequence) else list(source)
        given, server = server, open_server(server, chosen, mode)
        self.server = server
        self._mode: Any = mode or default_mode(server)
        self._must_not_end = self._mode == "disabled"  # no step may follow an episode's end
        self._adds_to_steps = self._episode_stats or server.verifying
        self._observations: Any = None
        if max_concurrency:
            server.max_concurrency = int(max_concurrency)
        spaces = deepcopy((server.observation_space, server.action_space))
        _compat.init_vector_env(self, server.num_envs, *spaces)
        with closed_on_failure(server, given):
            self._use_observation_mode(observation_mode)
        self.autoreset_mode = _compat.mode_value(self._mode)
        self.metadata = {**server.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = server.render_mode

    def _use_observation_mode(self, mode: Any) -> None:
        self.observation_mode, varied = mode, self.server.varied_spaces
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

    @property
    def observations(self) -> Any:
        """Those of the last reset or step, and zeros before the first."""
        if self._observations is None:
            return create_empty_array(self.single_observation_space, self.num_envs, np.zeros)
        return self._observations

    @interruptible_step
    @with_signature_of(_VectorEnv.reset)
    def reset(self, **given: Any) -> tuple[Any, dict[str, Any]]:
        """`seed` and `options` are one, or a list with one for each slot."""
        self._start_reset(given.get("seed"), given.get("options"), given)
        return self.reset_wait()

    @interruptible_step
    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._start_reset(seed, options, PER_ENV)

    def _start_reset(self, seed: Any, options: Any, given: Collection[str]) -> None:
        self._check_idle("reset_async")
        _arguments.check_seed(seed, self.num_envs)
        options, mask = _arguments.split_reset_mask(options, self.num_envs)
        self._start("reset", self._send_reset, seed, as_in_gymnasium(options, given), mask)

    def _send_reset(self, seed: Any, options: Any, mask: Any) -> Callable[[], Batch]:
        self.server.send_reset(seed, options, mask)
        return self.server.recv

    @interruptible_step
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        batch = self._wait("reset", timeout)
        self._observations = batch.observations
        return batch.observations, batch.vector_infos()

    # A step and its halves leave it to the server to hold Ctrl-C back, which is costly for a small
    # step. If it comes outside the server's methods, they give the step up just as those would.

    def step(self, actions: Any, mask: Any = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """With a bool `mask`, only its true slots step."""
        try:
            self.step_async(actions, mask)
            return self.step_wait()
        except (KeyboardInterrupt, SystemExit):
            self.server.abandon()
            raise

    def step_async(self, actions: Any, mask: Any = None) -> None:
        if self._pending or self._must_not_end:
            self._check_step(mask)
        try:
            try:
                self.server.send(actions, mask, self._mode)
            except ValueError as error:  # nothing was sent, and Gymnasium's way of reading may do
                actions = _arguments.read_actions(actions, *self._action_spaces(), error)
                self.server.send(actions, mask, self._mode)
            self._pending = STEP_SENT
        except (KeyboardInterrupt, SystemExit):
            self.server.abandon()
            raise

    def _action_spaces(self) -> tuple[Any, Any]:
        return self.action_space, self.single_action_space

    def _check_step(self, mask: Any) -> None:
        self._check_idle("step_async")
        ended = self.server.ended if self._must_not_end and not self.server.abandoned else []
        if ended and mask is not None:
            chosen = check_mask("mask", mask, self.num_envs)
            ended = [slot for slot in ended if chosen[slot]]
        if ended:
            raise BridgeError(
                f"The episode in {name_slots(ended)} has ended, and autoreset is DISABLED. "
                "Reset with options={'reset_mask': ...}, or leave it out with step's mask."
            )

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        try:
            if timeout is None and self._pending is STEP_SENT:
                self._pending = None
                batch = self.server.recv()
            else:
                batch = self._wait("step", timeout)
            self._observations = seen = batch.observations
            infos = batch.vector_infos()
            if self._adds_to_steps:
                self._add_to(infos, batch)
            return seen, batch.rewards, batch.terminated, batch.truncated, infos
        except BaseException as error:
            was_taken = self._pending is None and not isinstance(error, BridgeError)
            if was_taken or not isinstance(error, Exception):
                self.server.abandon()
            raise

    def _add_to(self, infos: dict[str, Any], batch: Batch) -> None:
        if self._episode_stats:
            self._add_episode_stats(infos, batch)
        if self.server.verifying:
            finals = {}
            if (ended := infos.get(f"_{_compat.FINAL_OBS}")) is not None:
                finals = {at: infos[_compat.FINAL_OBS][at] for at in ended.nonzero()[0].tolist()}
            outcomes = batch.rewards, batch.terminated, batch.truncated
            self.server.verify(batch.observations, finals, outcomes)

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

    def load_state_dict(
        self, state: Mapping[str, Any], envs: Literal["replay", "reset"] = "replay"
    ) -> tuple[Any, dict[str, Any]]:
        """In place of the first `reset`. Returns the observations where the envs were saved.

        With `envs="reset"`, they are those of new episodes.
        """
        self._observations = self.server.load_state_dict(state, envs).observations
        return self._observations, {}

    @interruptible_call
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or get the attribute if it is not one."""
        self._check_idle("call_async")
        return tuple(self.server.call("get_or_call", name, args, kwargs))

    @interruptible_step  # so that, if it raises, nothing is left pending
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._check_idle("call_async")
        self._start("call", self.server.send_call, "get_or_call", name, args, kwargs)

    @interruptible_call
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._wait("call", timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has one value for each slot. Anything else is for all of them."""
        self._check_idle("set_attr")
        spread = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        self.server.call("set", name, spread)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(
        self, timeout: float | None = None, terminate: bool = False, **kwargs: Any
    ) -> None:
        """With `terminate`, or if a pending call outlasts `timeout`, clients are ended at once."""
        self._close(timeout, terminate)


class PlugRLVectorEnv(BridgeVectorEnv):
    """`BridgeVectorEnv` with `episode_stats` on, and SAME_STEP as its default mode."""

    _EPISODE_STATS = True
    _MODE = "same_step"
