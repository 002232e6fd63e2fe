# PPO with an MLP on Pendulum-v1, with rl-zoo's settings where RLinf has them (it has no gSDE).
# The bridge launches the envs. With `launch=null` it waits for clients instead.
launch: Pendulum-v1

env:
  group_name: EnvGroup
  train:
    env_type: stepwire
    launch: ${launch}
    seed: 0
    total_num_envs: 16
    max_steps_per_rollout_epoch: 256
    max_episode_steps: 200
    rollout_epoch: 1
    group_size: 1
    auto_reset: true
    ignore_terminations: false
    episode_log: ${runner.logger.log_path}/episodes.csv
    video_cfg: {save_video: false}
  eval:
    env_type: ${env.train.env_type}
    launch: ${launch}
    success_keys: []  # Pendulum has no notion of success
    seed: 777
    use_fixed_reset_state_ids: true
    total_num_envs: 16
    max_steps_per_rollout_epoch: ${env.eval.max_episode_steps}
    max_episode_steps: ${env.train.max_episode_steps}
    rollout_epoch: 1
    group_size: 1
    auto_reset: true
    ignore_terminations: false
    episode_log: ${env.train.episode_log}
    video_cfg: {save_video: false}

runner:
  task_type: embodied
  max_epochs: 20  # of 16 x 256 steps
  max_steps: -1
  val_check_interval: 5
  save_interval: -1
  only_eval: false
  resume_dir: null
  ckpt_path: null
  logger:
    log_path: runs/rlinf-pendulum
    project_name: stepwire
    experiment_name: pendulum
    logger_backends: [tensorboard]

algorithm:
  gamma: 0.9
  gae_lambda: 0.95
  update_epoch: 10
  clip_ratio_low: 0.2
  clip_ratio_high: 0.2
  entropy_bonus: 0
  normalize_advantages: true
  # Out of reach, because rl-zoo's PPO has no value clipping, Huber loss or dual clip.
  value_clip: 1.0e+6
  huber_delta: 1.0e+6
  clip_ratio_c: 1.0e+6
  adv_type: gae
  loss_type: actor_critic
  loss_agg_func: token-mean
  bootstrap_type: standard
  reward_type: action_level
  logprob_type: action_level
  entropy_type: action_level
  group_size: ${env.train.group_size}
  kl_penalty: kl
  kl_beta: 0.0

actor:
  group_name: ActorGroup
  training_backend: fsdp
  seed: 1234
  global_batch_size: 64
  micro_batch_size: ${actor.global_batch_size}
  enable_offload: false
  model:
    model_type: mlp_policy
    obs_dim: 3
    action_dim: 1
    num_action_chunks: 1
    hidden_dim: 256
    add_value_head: true
    precision: "32"
    model_path: ""
    policy_setup: panda-qpos
    is_lora: false
    lora_rank: 32
  optim:
    lr: 1.0e-3
    value_lr: ${actor.optim.lr}
    # rl-zoo keeps the rate constant. RLinf's MLP is far larger, and then collapses after learning.
    lr_scheduler: cosine
    total_training_steps: ${runner.max_epochs}
    adam_beta1: 0.9
    adam_beta2: 0.999
    adam_eps: 1.0e-5
    weight_decay: 0.0
    clip_grad: 0.5
  fsdp_config:
    strategy: fsdp2
    sharding_strategy: no_shard
    gradient_checkpointing: false
    cpu_offload: false
    offload_pin_memory: false
    reshard_after_forward: true
    enable_gradient_accumulation: true
    forward_prefetch: false
    limit_all_gathers: false
    backward_prefetch: null
    use_orig_params: false
    use_liger_kernel: false
    mixed_precision:
      param_dtype: ${actor.model.precision}
      reduce_dtype: ${actor.model.precision}
      buffer_dtype: ${actor.model.precision}
    amp_autocast: {enabled: false, precision: bf16}
    grad_scaler: {enabled: false}
    wrap_policy: {transformer_layer_cls_to_wrap: [ValueHead]}

rollout:
  group_name: RolloutGroup
  backend: huggingface
  pipeline_stage_num: 1
  enable_offload: false
  enable_torch_compile: false
  enable_cuda_graph: false
  model:
    model_path: ""
    precision: ${actor.model.precision}

cluster:
  num_nodes: 1
  component_placement: {actor: 0, rollout: 0, env: 0}

weight_syncer:
  type: bucket
  bucket: {bucket_size: 536870912, bucket_dtype: null, is_agent: false, load_instant: false}

reward: {use_reward_model: false}
critic: {use_critic_model: false}
