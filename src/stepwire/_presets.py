"""The demo's training settings."""

from typing import Any

# RL Baselines3 Zoo's PPO for Pendulum, with the rollout spread over 16 envs.
PENDULUM_PPO: dict[str, Any] = {
    "n_steps": 256,
    "batch_size": 64,
    "gamma": 0.9,
    "gae_lambda": 0.95,
    "learning_rate": 1e-3,
    "n_epochs": 10,
    "clip_range": 0.2,
    "ent_coef": 0.0,
    "use_sde": True,
    "sde_sample_freq": 4,
}
