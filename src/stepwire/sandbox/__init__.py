"""Shell commands that run in a client, for grpo-in-sandbox.

See docs/trainers/grpo-in-sandbox.md.
"""

from stepwire.sandbox._env import CommandEnv
from stepwire.sandbox._runtime import BridgeRuntime

__all__ = ["BridgeRuntime", "CommandEnv"]
