"""Steps a Gymnasium VectorEnv as one batch."""

from typing import Any

import gymnasium
import numpy as np

from stepwire import _compat
from stepwire._client.apis.seeding import fixed_seeds, seed_torch
from stepwire._client.apis.simulators import FINAL_OBS, BatchedSimulator, final_observations
from stepwire._client.serving import calls
from stepwire._client.serving.envs import Envs
from stepwire._errors import BridgeError, Unsupported
from stepwire._wire import digests, resets
from stepwire._wire import messages as m
from stepwire._wire.actions import unpack_actions
from stepwire._wire.features import Feature

_FINAL_KEYS = {*FINAL_OBS, "final_info"}
# What each autoreset mode can give the trainer. With none of its own, we can add same-step resets.
_OFFERS: dict[str | None, set[Feature]] = {
    None: {Feature.SAME_STEP},  # which its final observations will prove
    "same_step": {Feature.SAME_STEP},
    "next_step": {Feature.NEXT_STEP},
    "disabled": {Feature.SAME_STEP, Feature.DISABLED, Feature.RESET_MASK},
}


class BatchedEnvs(Envs):
    """A vector env, whose results it divides into the rows that single envs would give."""

    def __init__(self, env: BatchedSimulator) -> None:
        self.env, self.mode = env, env.named_mode
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, env)
        self.metadata.pop("autoreset_mode", None)
        self.metadata["vector_autoreset_mode"] = self.mode or "unnamed"  # for a refusal to name
        # Other vector envs may take a reset_mask and silently reset everything.
        standard = (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv)
        masks = isinstance(env.unwrapped, standard) and _compat.AutoresetMode
        self.features = frozenset(_OFFERS[self.mode] | ({Feature.RESET_MASK} if masks else set()))
        self.features |= {Feature.KEYWORDS}
        if seeds := fixed_seeds(env.unwrapped):
            self.metadata["vector_fixed_seeds"] = seeds

    def reset(self, request: m.Reset) -> None:
        self._begin()
        self._seen, batched = self._reset(request)
        self._show(self._unbatch(batched))

    def step(self, request: m.Step) -> None:
        self._begin()
        self._seen, infos = self._step(request)
        self._show(infos)

    def _begin(self) -> None:
        self._action_digests = [0] * self.size
        self._finals: dict[int, Any] = {}
        self._outcome = np.zeros(self.size), np.zeros(self.size, bool), np.zeros(self.size, bool)

    def _show(self, infos: dict[int, Any]) -> None:
        self.reply.put_all(self._seen)
        for index in sorted(infos):
            self.reply.put_info(index, infos[index])

    def _reset(self, request: m.Reset) -> Any:
        seeds: Any = self.per_env(request.seeds)
        if not request.seeds or (seeds[0] is not None and _count_up(seeds)):
            seeds = seeds[0]  # many vector envs take only one seed
        if request.options and any(each != request.options[0] for each in request.options):
            raise Unsupported("a VectorEnv takes one set of reset options for all its envs")
        options = self.per_env(request.options)[0]
        if request.ops is not None:
            if not any(request.ops):
                return self._seen, {}
            options = {**(options or {}), "reset_mask": np.frombuffer(request.ops, np.uint8) > 0}
        elif request.seeds:
            seed_torch(seeds)
        return self.env.reset(**resets.arguments_of(self.keywords_of(request), seeds, options))

    def _step(self, request: m.Step) -> tuple[Any, dict[int, Any]]:
        columns = unpack_actions(self.actions, request.actions, (self.size,), self.codec)
        if self.digested:
            taken = digests.digest_rows(self.actions, columns, [0] * self.size)
            self._action_digests = digests.of_those_that_step(taken, request.ops)
        actions = self.actions.join([tuple(c) if type(c) is list else c for c in columns])
        seen, rewards, terminated, truncated, batched = self.env.step(actions)
        reply = self.reply
        targets: Any = reply.rewards, reply.terminated, reply.truncated
        for own, given, target in zip(
            self._outcome, (rewards, terminated, truncated), targets, strict=True
        ):
            own[:] = np.reshape(given, self.size)
            memoryview(target).cast("B")[:] = own.tobytes()
        infos = self._unbatch(batched)
        ended = self._outcome[1] | self._outcome[2]
        if not request.autoreset or not ended.any():
            return seen, infos
        if self.mode != "disabled":
            rows = self._final_rows(batched)
            for index in np.flatnonzero(ended).tolist():
                self._finish(index, rows[index], self._row(batched.get("final_info", {}), index))
            return seen, infos
        rows = self._rows(seen)
        for index in np.flatnonzero(ended).tolist():
            self._finish(index, rows[index], infos.pop(index, {}))
        seen, batched = self.env.reset(options={"reset_mask": ended})
        return seen, infos | {i: info for i, info in self._unbatch(batched).items() if ended[i]}

    def _rows(self, observations: Any) -> Any:
        return self.observations.rows(self.observations.split(observations), self.size)

    def _final_rows(self, batched: dict[str, Any]) -> Any:
        finals = final_observations(batched)
        if finals is None:
            raise BridgeError(
                "its VectorEnv ended an episode in autoreset mode SAME_STEP, but gave no "
                "infos['final_obs']. Add that: in Isaac Lab, set compute_final_obs, and wrap "
                "ManiSkill's env in ManiSkillVectorEnv. If it does reset in that step and you can "
                "do without them, have the factory return stepwire.adapt(env, "
                "autoreset_mode='SameStep', final_observations=False). If it does not, name its "
                "mode with stepwire.adapt(env, autoreset_mode=...)"
            )
        # Gymnasium gives an object for each env, and batched simulators a second batch.
        loose = isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)
        return finals if loose else self._rows(finals)

    def _finish(self, index: int, observation: Any, info: Any) -> None:
        self.reply.put_final(index, observation, info)
        if self.digested:
            self._finals[index] = digests.digest(self.observations, observation)

    def _unbatch(self, batched: dict[str, Any]) -> dict[int, Any]:
        keys = [key for key in batched if str(key).removeprefix("_") not in _FINAL_KEYS]
        if not keys:
            return {}
        kept = {key: batched[key] for key in keys}
        return {index: info for index in range(self.size) if (info := self._row(kept, index))}

    def _row(self, batched: Any, index: int) -> Any:
        """One env's part of Gymnasium's batched infos, in which `_key` masks `key`."""
        if isinstance(batched, dict):
            masks = {f"_{key}" for key in batched}
            return {
                key: self._row(column, index)
                for key, column in batched.items()
                if key not in masks and (f"_{key}" not in batched or batched[f"_{key}"][index])
            }
        listed = isinstance(batched, (list, tuple)) or getattr(batched, "ndim", 0) > 0
        if not listed or len(batched) != self.size:
            return batched  # about the whole batch, so every env gets it
        # Only Python's bools are batched into a bool array again.
        is_flags = isinstance(batched, np.ndarray) and batched.ndim == 1 and batched.dtype == bool
        return batched.item(index) if is_flags else batched[index]

    def put_digests(self, request: m.Advance) -> None:
        layout = self.observations
        columns = [
            leaf.conform(column, (self.size,)) if leaf.fixed else column
            for leaf, column in zip(layout.leaves, layout.split(self._seen), strict=True)
        ]
        self.reply.digests[:] = digests.records(
            layout, self._action_digests, layout.join(columns), self._finals, self._outcome
        ).tobytes()

    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        return calls.apply_to_vector(self.env, request, args, kwargs, self.notes)

    def close(self) -> None:
        self.env.close()


def _count_up(seeds: list[Any]) -> bool:
    return seeds == list(range(seeds[0], seeds[0] + len(seeds)))
