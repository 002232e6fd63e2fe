"""The trainer's sources of randomness: the global generators, and those that a model holds."""

import random
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

_GSDE_MATRICES = "exploration_mat", "exploration_matrices"


def global_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def restore_global(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def save(model: BaseAlgorithm) -> dict[str, Any]:
    return {
        "global": global_state(),
        "action_space": model.action_space.np_random.bit_generator.state,
        "gsde": [
            {name: getattr(noise, name).detach() for name in _GSDE_MATRICES}
            for noise in _gsde(model)
        ],
    }


def restore(model: BaseAlgorithm, state: dict[str, Any]) -> None:
    restore_global(state["global"])
    model.action_space.np_random.bit_generator.state = state["action_space"]
    for noise, matrices in zip(_gsde(model), state["gsde"], strict=True):
        vars(noise).update(matrices)


def _gsde(model: BaseAlgorithm) -> list[StateDependentNoiseDistribution]:
    """PPO's is on its policy, and SAC's on its actor."""
    owners = model.policy, getattr(model.policy, "actor", None)
    found = [getattr(owner, "action_dist", None) for owner in owners]
    return [each for each in found if isinstance(each, StateDependentNoiseDistribution)]
