"""The randomness of batched simulators that `reset(seed=...)` does not reach."""

import sys
from typing import Any

from xxhash import xxh3_64_intdigest

from stepwire._client.apis import envpool
from stepwire._client.apis.inspecting import class_names
from stepwire._client.saving.global_generators import torch_is_seeded


def seed_torch(seed: Any) -> None:
    """From a reset's seed, unless the user has seeded it. ManiSkill's later resets draw on it."""
    if "torch" in sys.modules and not torch_is_seeded():
        # The high bit keeps it from passing for the user's seed at the next reset.
        sys.modules["torch"].manual_seed(_digest(seed) | 1 << 63)


def fixed_seeds(simulator: Any) -> list[int]:
    """A number for each env, which only a copy of it shares. Empty if a reset seeds them."""
    if envpool.is_pool(simulator):
        return list(map(_digest, envpool.origins(simulator)))
    is_maniskill = "mani_skill.BaseEnv" in class_names(simulator)
    if is_maniskill and torch_is_seeded() and not getattr(simulator, "_enhanced_determinism", 0):
        state = xxh3_64_intdigest(sys.modules["torch"].get_rng_state().numpy())
        return [_digest((type(simulator).__name__, state, i)) for i in range(simulator.num_envs)]
    return []


def _digest(value: Any) -> int:
    return xxh3_64_intdigest(repr(value).encode())
