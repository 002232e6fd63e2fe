"""Remote text envs as the `rollout_func` of TRL's `GRPOTrainer`.

See docs/trainers/trl.md.
"""

from stepwire.trl._rollout import BridgeRollout, env_reward

__all__ = ["BridgeRollout", "env_reward"]
