"""The bridge as a Stable-Baselines3 `VecEnv`, and checkpoints of a whole training run."""

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. stepwire.sb3 needs stepwire's extra 'sb3'. Run: pip install stable-baselines3"
    ) from None

from stepwire.sb3._checkpoint import Checkpoint
from stepwire.sb3._resume import resume
from stepwire.sb3._vec_env import BridgeVecEnv, PlugRLVecEnv

__all__ = ["BridgeVecEnv", "Checkpoint", "PlugRLVecEnv", "resume"]

# Configs name these classes by their public module.
BridgeVecEnv.__module__ = PlugRLVecEnv.__module__ = __name__
