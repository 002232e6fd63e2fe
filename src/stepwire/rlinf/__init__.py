"""The bridge as an RLinf env type. It needs torch, and imports without RLinf."""

from stepwire.rlinf._ending import close_at_exit
from stepwire.rlinf._env import RLinfEnv
from stepwire.rlinf._plugrl import PlugRLEnv
from stepwire.rlinf._register import register

__all__ = ["PlugRLEnv", "RLinfEnv", "close_at_exit", "register"]
