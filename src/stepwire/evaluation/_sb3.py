"""SB3's models as policies, and what its vector wrappers do to observations.

SB3 is imported only once an object of its own has been met, or a file of its own named.
"""

import copy
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.evaluation._episodes import digest
from stepwire.evaluation._policies import Rows
from stepwire.server import BridgeServer

_NEEDS_STATISTICS = "The model was trained behind VecNormalize, and needs its statistics."


def is_from_sb3(value: Any) -> bool:
    return any(kind.__module__.startswith("stable_baselines3.") for kind in type(value).__mro__)


class Wrappers:
    """It owns the steps by which SB3's wrappers turn the envs' observations into a model's."""

    def __init__(self) -> None:
        self._steps: list[Callable[[Any], Any]] = []  # the innermost first
        self.normalizers: list[Any] = []

    def take_off(self, envs: Any) -> Any:
        """Returns what is beneath them."""
        while is_from_sb3(envs) and "venv" in vars(envs):
            from stable_baselines3.common import vec_env

            if type(envs) is vec_env.VecNormalize:
                self.add_normalizer(envs)
            elif type(envs) is vec_env.VecTransposeImage:
                if not envs.skip:
                    self._steps.insert(0, envs.transpose_observations)
            elif type(envs) not in (vec_env.VecMonitor, vec_env.VecCheckNan):
                raise TypeError(
                    f"evaluate resets each env by itself, so it cannot go through a "
                    f"{type(envs).__name__}. Wrap each env in its factory instead, and pass the "
                    "BridgeVecEnv itself or a VecNormalize of it."
                )
            envs = envs.venv
        return envs

    def add_normalizer(self, normalizer: Any) -> None:
        """Its statistics are used as they are, and never updated."""
        self.normalizers.append(normalizer)
        self._steps.insert(0, normalizer.normalize_obs)

    def apply(self, observations: Any) -> Any:
        for step in self._steps:
            observations = step(observations)
        return observations


class ModelPolicy:
    """A model's deterministic actions. It owns each slot's recurrent state.

    The model sees one row at a time, since the last bits of a matrix product depend on the batch.
    """

    def __init__(self, model: Any, server: BridgeServer, wrappers: Wrappers) -> None:
        if model.action_space != server.action_space:
            raise ValueError(
                f"The model's action space is {model.action_space}, and the envs' is "
                f"{server.action_space}. Make the envs as they were made for its training."
            )
        if not wrappers.normalizers:
            if own := getattr(model, "_vec_normalize_env", None):
                wrappers.add_normalizer(own)
            elif getattr(model, "_last_original_obs", None) is not None:
                raise BridgeError(
                    f"{_NEEDS_STATISTICS} Pass VecNormalize.load(path, envs) in place of the envs."
                )
        self._model, self._server, self._normalizers = model, server, wrappers.normalizers
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._states: dict[int, Any] = {}
        self._by_rows = _predicting_by_rows(model)

    def __call__(self, observations: Any, rows: Rows) -> Any:
        if self._by_rows is not None:
            return self._by_rows.predict(observations, deterministic=True)[0]
        slots, first, actions = rows.slots.tolist(), rows.first, []
        masks = self._takes_masks and self._server.call("call", "action_masks", slots=slots)
        for row, (slot, observation) in enumerate(
            zip(slots, rows.split(observations), strict=True)
        ):
            action, self._states[slot] = self._model.predict(
                observation,
                state=None if first[row] else self._states[slot],
                episode_start=first[row : row + 1],
                deterministic=True,
                **({"action_masks": np.asarray(masks[row])} if masks else {}),
            )
            actions.append(action)
        return actions

    def digest(self) -> str:
        """Of its weights and statistics, so that a results file never mixes two models."""
        weights = getattr(self._model, "policy", self._model).state_dict()
        numbers: list[Any] = [each.cpu().numpy() for each in weights.values()]
        for normalizer in self._normalizers:
            kept = normalizer.obs_rms if normalizer.norm_obs else {}
            for each in kept.values() if isinstance(kept, dict) else [kept]:
                numbers += each.mean, each.var
        return digest(numbers)


def _predicting_by_rows(model: Any) -> Any:
    """A twin of the model's policy, whose `predict` takes a batch and runs the network row by row.

    For a small network, the rest of `predict` takes as long as that. There is a twin only if that
    rest is SB3's own, and the observations are vectors, whose rows lie in memory as single ones do.
    """
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    policy, stock = getattr(model, "policy", model), (BaseAlgorithm, DQN, BasePolicy)
    methods = [getattr(each.predict, "__func__", None) for each in (model, policy)]
    space = policy.observation_space
    is_vector = isinstance(space, Box) and len(space.shape) == 1
    if not is_vector or not set(methods) <= {kind.predict for kind in stock}:
        return None

    def by_rows(observations: Any, deterministic: bool) -> Any:
        return torch.cat([one(row.clone(), deterministic) for row in observations.split(1)])

    twin = copy.copy(policy)
    one, twin._predict = twin._predict, by_rows
    return twin


def load_model(path: str | os.PathLike[str], statistics: str | os.PathLike[str] | None) -> Any:
    """The policy in a file of any of SB3's algorithms, with the VecNormalize in another."""
    try:
        from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file
    except ImportError:
        raise BridgeError(
            "An SB3 file needs the extra 'sb3': pip install stable-baselines3"
        ) from None
    data, weights, _ = load_from_zip_file(os.fspath(path), device="cpu")
    if not data or "policy_class" not in data or "policy" not in weights:
        raise BridgeError(f"{printable(path)} is not a file that an SB3 model's save() wrote.")
    if data.get("_last_original_obs") is not None and not statistics:
        raise BridgeError(f"{_NEEDS_STATISTICS} Name their file with --vec-normalize.")
    # The algorithms differ in which of these they hand to their policy.
    offered = {"lr_schedule": lambda _: 0.0, "use_sde": data.get("use_sde", False)}
    taken = inspect.signature(data["policy_class"]).parameters
    arguments = {name: offered[name] for name in offered.keys() & taken} | data["policy_kwargs"]
    policy = data["policy_class"](data["observation_space"], data["action_space"], **arguments)
    policy.load_state_dict(weights["policy"])
    if statistics:
        policy._vec_normalize_env = normalizer = load_from_pkl(os.fspath(statistics))
        if not hasattr(type(normalizer), "normalize_obs"):
            raise BridgeError(f"{printable(statistics)} is not what VecNormalize.save() writes.")
    return policy
