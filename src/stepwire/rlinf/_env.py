"""`RLinfEnv`: one rank's and stage's envs, with the conventions of RLinf's own."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stepwire._errors import BridgeError, Unsupported
from stepwire._wire.arrays import Array
from stepwire.rlinf._actions import Actions, as_array
from stepwire.rlinf._config import VIDEO, Config
from stepwire.rlinf._ending import close_with_script
from stepwire.rlinf._observations import Observations, unround
from stepwire.rlinf._rewards import Rewards
from stepwire.rlinf._seeds import Seeds
from stepwire.rlinf._successes import Successes
from stepwire.server import Batch, BridgeServer, interruptible_step

Infos = dict[str, Any]
ChunkResult = tuple[list[Any], torch.Tensor, torch.Tensor, torch.Tensor, list[Infos]]


class RLinfEnv:
    """Takes RLinf's `env.train` or `env.eval`, and blocks until all slots are filled.

    docs/reference.md lists the keys. With `server`, those that are server options are not
    used.
    """

    _config_type = Config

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
        self.cfg = cfg
        self.num_envs = server.num_envs if server else num_envs
        self.is_start = True
        self._config = config = self._config_type(
            cfg, self.num_envs, seed_offset, total_num_processes
        )
        self.seed = config.seed + seed_offset  # RLinf names its video folders by it
        self._successes = Successes(config)
        self._rewards = Rewards(config.reward_coef, config.relative_rewards, self.num_envs)
        self._owns_server, self._fitted = server is None, False
        self._closed = threading.Event()
        with config.explaining():
            self.server = server or BridgeServer(**config.server_options())
        with self._closing_on_failure():
            close_with_script(self.close, self._closed)
        if self._waits_when_made():
            self._wait_for_clients()

    def _waits_when_made(self) -> bool:
        """So a misfit shows now, and not at the first step, which for eval may be hours away."""
        return True

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._owns_server:
                self.close()
            raise

    def _wait_for_clients(self) -> None:
        if not self._fitted:
            with self._closing_on_failure():
                self._fit_clients()
            self._fitted = True

    def _fit_clients(self) -> None:
        """Learn the clients' spaces, and refuse a config that they cannot serve."""
        server, config = self.server, self._config
        with config.explaining():
            server.wait()
        self.metadata = server.metadata
        self._actions = Actions(server.action_space, config, self.num_envs)
        self._observations = Observations(
            server.observation_space, config.keys, config.task, config.obs_dim
        )
        takes_seeds = server.supports("seed")
        self._seeds = Seeds(config, takes_seeds and server.supports("chunk"))
        if config.group_size > 1:
            server.require("seed", f"group_size is {config.group_size}")
        for needed, why in (
            (not config.auto_reset, "auto_reset is false"),
            (config.ignore_terminations, "ignore_terminations is true"),
            (config.group_size > 1, f"group_size is {config.group_size}"),
            (config.fixed_seeds and takes_seeds, "use_fixed_reset_state_ids is true"),
            (config.ordered_seeds and takes_seeds, "use_ordered_reset_state_ids is true"),
        ):
            if needed:
                server.require("chunk", why)
        if config.horizon > 1:
            _require_chunks(
                server, f"action_horizon is {config.horizon}", bool(config.success_keys)
            )
            if config.recorder and not server.supports("chunk"):
                raise _cannot_record(config)
            if (config.max_episode_steps or 0) % config.horizon and not server.supports("chunk"):
                raise BridgeError(
                    f"max_episode_steps ({config.max_episode_steps}) falls inside a chunk of "
                    f"{config.horizon}, for which a PlugRL client sends one reward. Make it a "
                    "multiple of that, or leave it out: such a client ends its own episodes."
                )
            if config.relative_rewards and not server.supports("chunk"):
                raise BridgeError(
                    "use_rel_reward needs each sub-step's reward, but a PlugRL client sends one "
                    f"sum for a chunk of {config.horizon}. Turn it off, or use chunks of one."
                )

    @interruptible_step
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], Infos]:
        """Start every env from its reset state id. A `seed` replaces the config's."""
        self._wait_for_clients()
        if seed is not None:
            self._seeds.restart(seed)
        batch = self.server.reset(self._seeds.for_reset(), options)
        begun = self.server.episode_lengths == 0  # a PlugRL client's episodes go on
        self._rewards.restart(begun)
        self._successes.restart(begun)
        observations = self._observations.convert(batch.observations)
        self._verify(batch, observations, None, None)
        self.is_start = False
        return observations, {"client_infos": self._listed(batch.infos)}

    @interruptible_step
    def chunk_step(self, chunk_actions: Any) -> ChunkResult:
        """Run `[envs, chunk, action_dim]` actions in one round trip.

        Unless the config records them, the sub-steps before the last have None and {} in the lists.
        An env whose episode ends runs the rest of the chunk, as in RLinf's ManiSkill env, and the
        flags are laid out as in its LIBERO env. `episode["return"]` sums what RLinf got. A client
        whose recorded observations would fill more than half of `max_message_bytes` is sent one
        sub-step at a time.
        """
        self._wait_for_clients()
        server, config = self.server, self._config
        returns_before, lengths_before = server.episode_returns, server.episode_lengths
        converted_before, over = self._rewards.returns(returns_before), self._mask(server.ended)
        batch = server.step_chunk(
            self._actions.convert(chunk_actions),
            autoreset=config.auto_reset,
            max_episode_steps=config.max_episode_steps,
            ignore_terminations=config.ignore_terminations,
            seeds=self._seeds.for_autoreset() if config.auto_reset else None,
            success_keys=config.success_keys,
            every_step=bool(config.recorder),
        )
        self._seeds.used(batch.finals)

        observations = self._observations.convert(batch.observations)
        last = {**batch.infos, **{slot: final[1] for slot, final in batch.finals.items()}}
        returns, lengths = self._totals(batch, returns_before, lengths_before)
        lost = [slot for slot, info in last.items() if info.get("client_lost") is True]
        converted = self._rewards.convert(batch.rewards, lengths - lengths_before, lost)
        rewards = torch.from_numpy(converted.astype(np.float32))
        terminated = batch.terminated & (not config.ignore_terminations)
        ends = terminated | batch.truncated
        in_episode = (ends.cumsum(axis=1) == ends) & ~over[:, None]
        self._successes.count(batch, in_episode)

        earlier = rewards.shape[1] - 1
        all_observations: list[Any] = [None] * earlier
        all_infos: list[Infos] = [{} for _ in range(earlier)]
        if batch.sub_steps and config.recorder:
            all_observations = list(map(self._observations.convert, batch.sub_steps.observations))
            paid = converted_before + np.where(in_episode, converted, 0).cumsum(axis=1).T
            taken = lengths_before + in_episode.cumsum(axis=1).T
            all_infos = list(map(self._report, batch.sub_steps.infos, paid, taken, range(earlier)))
        infos = self._infos(batch, self._report(last, self._rewards.returns(returns), lengths))
        self._verify(batch, observations, infos.get("final_observation"), rewards)
        flags = self._flags(terminated), self._flags(batch.truncated)
        return [*all_observations, observations], rewards, *flags, [*all_infos, infos]

    @interruptible_step
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Infos]:
        """Run `[envs, action_dim]` actions, as a chunk of one."""
        actions = as_array(actions)
        # A flat list is divided among the envs. A wrong batch size is for chunk_step to refuse.
        rows = len(actions) if actions.ndim > 1 else self.num_envs
        (observations,), rewards, terminations, truncations, (infos,) = self.chunk_step(
            actions.reshape(rows, 1, -1)
        )
        return observations, rewards[:, 0], terminations[:, 0], truncations[:, 0], infos

    def _flags(self, flags: Array) -> torch.Tensor:
        """Each sub-step's own where RLinf cuts episodes by them, else all in the last column."""
        config = self._config
        gathered = config.auto_reset or config.ignore_terminations
        shown = np.zeros_like(flags) if gathered else flags.copy()
        # RLinf 0.3.0's evaluation reads only that column, and would not count an earlier end.
        if gathered or config.is_eval:
            shown[:, -1] = flags.any(axis=1)
        return torch.from_numpy(shown)

    def _totals(
        self, batch: Batch, returns_before: Array, lengths_before: Array
    ) -> tuple[Array, Array]:
        """Each slot's return and length at the chunk's end, before any reset."""
        returns, lengths = self.server.episode_returns, self.server.episode_lengths.copy()
        for slot in batch.finals:
            # An episode that was lost with its client has no record, and stands where it stood.
            stood = returns_before[slot], lengths_before[slot]
            episode = batch.episodes.get(slot)
            returns[slot], lengths[slot] = (episode.reward, episode.length) if episode else stood
        return returns, lengths

    def _infos(self, batch: Batch, report: Infos) -> Infos:
        """Those of the last sub-step, whose `report` is from before any reset."""
        if not batch.finals:
            return report
        ended = self._mask(batch.finals)
        self._rewards.restart(ended)
        self._successes.restart(ended)
        returns = self._rewards.returns(self.server.episode_returns)
        finals = {slot: final[0] for slot, final in batch.finals.items()}
        return {
            **self._report(batch.infos, returns, self.server.episode_lengths),
            "final_observation": self._observations.convert(batch.observations, finals),
            "final_info": report,
            "_final_observation": torch.tensor(ended),
            "_final_info": torch.tensor(ended),
        }

    def _mask(self, slots: Iterable[int]) -> Array:
        mask = np.zeros(self.num_envs, bool)
        mask[list(slots)] = True
        return mask

    def _report(
        self, infos: Mapping[int, Any], returns: Array, lengths: Array, at: int = -1
    ) -> Infos:
        episode = {
            "return": torch.tensor(returns, dtype=torch.float32),
            "episode_len": torch.tensor(lengths),
            "reward": torch.tensor(returns / np.maximum(lengths, 1), dtype=torch.float32),
        }
        # The clients' own keys stay apart, since RLinf acts on some that it finds in the infos.
        report: Infos = {"episode": episode, "client_infos": self._listed(infos)}
        if self._successes.reported:
            report["success"] = torch.tensor(self._successes.at_end[:, at])
            episode["success_once"] = torch.tensor(self._successes.once[:, at])
            episode["success_at_end"] = torch.tensor(self._successes.at_end[:, at])
        return report

    def _listed(self, infos: Mapping[int, Any]) -> list[Any]:
        return [infos.get(slot, {}) for slot in range(self.num_envs)]

    def _verify(self, batch: Batch, observations: Any, final: Any, rewards: Any) -> None:
        """Check the states, images, finals and unscaled rewards again, to float32 precision.

        The flags are not shown again: the server has checked them, before they were folded.
        """
        if self.server.verifying:
            restore = self._observations.restore
            finals = {slot: restore(final, sent, slot) for slot, (sent, _) in batch.finals.items()}
            paid = batch.rewards
            if rewards is not None and self._rewards.unchanged:
                paid = unround(rewards.numpy(), paid)
            shown = restore(observations, batch.observations, slice(None))
            self.server.verify(shown, finals, (paid, None, None))

    def update_reset_state_ids(self) -> None:
        """Give each group a new seed, for its next reset."""
        self._wait_for_clients()
        self._seeds.update()

    def get_wrapper_attr(self, name: str) -> Any:
        """Where a Gymnasium wrapper's search for an attribute ends, as with RLinf's video's."""
        return getattr(self, name)

    def offload(self) -> None:
        """For `enable_offload`. The envs hold nothing in this process."""

    def close(self) -> None:
        """Tell the clients to stop. RLinf never calls this; see `close_at_exit`."""
        self.server.close()
        self._closed.set()


def _require_chunks(server: BridgeServer, why: str, tells_success: bool) -> None:
    """Raise Unsupported unless every client can run a chunk of several actions."""
    clients = server.status()["clients"]
    others = [each["first_slot"] for each in clients if "summed_chunk" not in each["features"]]
    server.require("chunk", why, others)
    if tells_success and not server.supports("chunk"):  # so no chunk can be run in parts
        server.require("sub_steps", f"{why}, and PlugRL clients take part", others)


def _cannot_record(config: Config) -> Unsupported:
    for_video = " For one frame a chunk, set skip_intermediate_obs_in_chunk: true."
    return Unsupported(
        f"{config.recorder} needs every sub-step's observation, but a PlugRL client sends one for "
        f"a chunk of {config.horizon}. Turn it off, use chunks of one, or serve the envs with "
        f"`stepwire client`.{for_video * (config.recorder == VIDEO)}"
    )
