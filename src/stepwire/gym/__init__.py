"""The bridge as Gymnasium envs."""

from stepwire.gym._normalize import NormalizeObservation
from stepwire.gym._pool import BridgePool
from stepwire.gym._single import BridgeEnv, OldGymEnv
from stepwire.gym._vector import BridgeVectorEnv, PlugRLVectorEnv

__all__ = [
    "BridgeEnv",
    "BridgePool",
    "BridgeVectorEnv",
    "NormalizeObservation",
    "OldGymEnv",
    "PlugRLVectorEnv",
]
