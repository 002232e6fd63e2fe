"""Drives RLinf's env and rollout workers on `Blocks` and `FlyBy`, and saves what they give.

A script stands in for the model: RLinf 0.3.0's models that read text are large pretrained ones, and
its CNN gives one action at a time. `examples/rlinf` must be on PYTHONPATH.
"""

from pathlib import Path

import cpu_shim
import numpy as np
import torch
from omegaconf import OmegaConf
from rlinf.config import validate_cfg
from rlinf.scheduler import Channel, Cluster
from rlinf.utils.placement import HybridComponentPlacement
from rlinf.workers.env.env_worker import EnvWorker
from rlinf.workers.rollout.hf.huggingface_worker import MultiStepRolloutWorker

import stepwire.rlinf
from tests.helpers.blocks import scripted_chunk
from tests.helpers.support import ROOT

# As RLinf's LIBERO configs have it. Evaluation is the other env type, and stops short of the limit.
CONFIG = """
launch: {env: "tests.helpers.blocks:Blocks", clients: 2}
env:
  train:
    total_num_envs: 8
    group_size: 4
    rollout_epoch: 2
    auto_reset: false
    max_episode_steps: 32
    max_steps_per_rollout_epoch: 32
    reward_coef: 5.0
    use_rel_reward: true
    image_key: front
    wrist_image_key: wrist
    verify: true
    enable_offload: true
    video_cfg: {save_video: true, info_on_video: false, video_base_dir: video/train}
  eval:
    env_type: plugrl
    success_keys: null  # the default, which the Pendulum example has turned off
    total_num_envs: 4
    auto_reset: false
    max_steps_per_rollout_epoch: 24
    image_key: front
    wrist_image_key: wrist
    enable_offload: true
    video_cfg: {save_video: true, info_on_video: true, video_base_dir: video/eval}
runner: {logger: {log_path: .}}
algorithm: {adv_type: grpo, loss_type: actor}
actor: {model: {model_type: cnn_policy, num_action_chunks: 8, add_value_head: false}}
"""
# As its LIBERO evaluations have it: few envs, automatic resets, and many trials for each.
TRIALS = """
launch: {env: "tests.helpers.trials:FlyBy", clients: 2}
env:
  eval:
    total_num_envs: 4
    is_eval: false
    auto_reset: true
    ignore_terminations: true
    use_fixed_reset_state_ids: true
    max_episode_steps: 16
    max_steps_per_rollout_epoch: 80
    episode_log: null
    success_keys: null
runner: {only_eval: true}
rollout: {model: "${actor.model}"}
"""


class RolloutWithoutModel(MultiStepRolloutWorker):
    def init_worker(self):
        """There is no model to load."""


class ScriptedRollout(RolloutWithoutModel):
    def predict(self, env_obs, mode="train"):
        seen = {key: env_obs[key] for key in ("main_images", "wrist_images", "states")}
        tasks = env_obs["task_descriptions"]
        views = zip(seen["main_images"].numpy(), seen["wrist_images"].numpy(), tasks, strict=True)
        chunks = [scripted_chunk(*view, slot) for slot, view in enumerate(views)]
        actions = torch.from_numpy(np.stack(chunks))
        # RLinf keeps a model's inputs for the actor. They are tensors, as a task's tokens would be.
        seen["task"] = torch.tensor([list(task.ljust(30).encode()) for task in tasks])
        inputs = {**seen, "action": actions.flatten(1)}
        blank = torch.zeros(len(tasks), 1)
        return actions, {"forward_inputs": inputs, "prev_logprobs": blank, "prev_values": blank}


class ForwardRollout(RolloutWithoutModel):
    """Always moves on, and keeps the states that it has been shown."""

    shown = ()

    def predict(self, env_obs, mode="train"):
        self.shown += tuple(env_obs["states"].tolist())
        return torch.ones(len(env_obs["states"]), self.cfg.actor.model.num_action_chunks, 1), {}

    def take_shown(self):
        shown, self.shown = self.shown, ()
        return shown


def launch(cfg, cluster, rollout_worker):
    placement = HybridComponentPlacement(cfg, cluster)
    rollout, env = (
        worker.create_group(cfg).launch(
            cluster, name=cfg[role].group_name, placement_strategy=placement.get_strategy(role)
        )
        for role, worker in (("rollout", rollout_worker), ("env", EnvWorker))
    )
    # `launch` returns before a worker has registered, and nothing can be sent to it until then.
    for starting in (rollout.init_worker(), env.init_worker()):
        starting.wait()
    return rollout, env


def evaluate(rollout, env, to_rollout, to_env):
    evaluating = env.evaluate(to_env, to_rollout)
    rollout.evaluate(to_rollout, to_env).wait()
    return evaluating.wait()[0]


def run_trials(base, cluster, length, *channels):
    """For each of two evaluations, what the policy was shown and the worker's figures."""
    cfg = OmegaConf.merge(base, OmegaConf.create(TRIALS))
    cfg.actor.model.num_action_chunks = length
    cfg.env.group_name, cfg.rollout.group_name = f"Env{length}", f"Rollout{length}"
    rollout, env = launch(cfg, cluster, ForwardRollout)
    found = []
    for _ in range(2):
        figures = evaluate(rollout, env, *channels)
        found.append((rollout.take_shown().wait()[0], figures))
    return found


def main():
    """Writes `rollout.pt`, the episode logs and the videos to the current folder."""
    base = OmegaConf.load(ROOT / "examples" / "rlinf" / "pendulum.yaml")
    cfg = OmegaConf.merge(base, OmegaConf.create(CONFIG))
    cfg.runner.logger.log_path = str(Path.cwd())
    for env in (cfg.env.train, cfg.env.eval):
        env.video_cfg.video_base_dir = str(Path(env.video_cfg.video_base_dir).resolve())
    stepwire.rlinf.register()
    cpu_shim.install()

    cluster = Cluster(cluster_cfg=cfg.cluster)
    cfg = validate_cfg(cfg)
    rollout, env = launch(cfg, cluster, ScriptedRollout)
    to_env, to_rollout, to_actor = map(Channel.create, ("Env", "Rollout", "Actor"))

    interacting = env.interact(to_env, to_rollout, None, to_actor)
    rollout.generate(to_rollout, to_env).wait()
    saved = {"trajectory": to_actor.get(), "train": interacting.wait()[0]}
    saved["eval"] = evaluate(rollout, env, to_rollout, to_env)
    saved["trials"] = {n: run_trials(base, cluster, n, to_rollout, to_env) for n in (1, 8)}
    torch.save(saved, "rollout.pt")
