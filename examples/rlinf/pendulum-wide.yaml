# Pendulum for a small CPU. RLinf's workers spend about as long on a step of 128 envs as on one of
# 16, and on a batch of 800 as on one of 64, so this learns in fewer and larger of both.
base: pendulum.yaml

env:
  train: {total_num_envs: 128, max_steps_per_rollout_epoch: 50}

runner:
  max_epochs: 24
  val_check_interval: 24
  logger: {log_path: runs/rlinf-pendulum-wide}

algorithm: {gamma: 0.95, update_epoch: 8}

actor:
  global_batch_size: 800
  optim: {lr_scheduler: constant}
