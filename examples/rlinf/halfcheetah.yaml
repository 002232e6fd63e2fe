# PPO with an MLP on HalfCheetah-v5. The clients need `pip install "gymnasium[mujoco]"`.
# It is not tuned, and has been run for only one short epoch.
base: pendulum.yaml
launch: HalfCheetah-v5

env:
  train:
    max_episode_steps: 1000
    # The env charges for the size of an action, even for the part that its motors cannot apply.
    action_low: -1.0
    action_high: 1.0
  eval:
    action_low: ${env.train.action_low}
    action_high: ${env.train.action_high}

runner:
  max_epochs: 250
  val_check_interval: 25
  logger:
    log_path: runs/rlinf-halfcheetah
    experiment_name: halfcheetah

algorithm:
  gamma: 0.99

actor:
  global_batch_size: 256
  model: {obs_dim: 17, action_dim: 6}
  optim: {lr: 1.0e-4, value_lr: 3.0e-4}
