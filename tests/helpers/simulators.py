"""Stand-ins for batched torch simulators, which need a GPU. They have those simulators' shapes."""

from typing import ClassVar

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space


class OffCpu(torch.Tensor):
    """Like a CUDA tensor, it becomes an array only by way of `cpu()`."""

    def numpy(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    __array__ = numpy

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class Batch:
    """Env `i` ends after `3 + i` steps. It shows its step count, and pays 1 plus its action."""

    device = "cpu"

    def __init__(self, num_envs=2, finals=True, tensor=torch.Tensor):
        self.num_envs, self.finals, self.tensor = num_envs, finals, tensor
        self.single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)))
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.closings = 0

    def observe(self):
        return {"policy": self.t[:, None].float().requires_grad_().as_subclass(self.tensor)}

    def reset(self, seed=None, options=None):
        self.t = torch.zeros(self.num_envs, dtype=torch.long)
        return self.observe(), {}

    def step(self, actions):
        rewards = self.pay(actions)
        self.t += 1
        ended = self.t == 3 + torch.arange(self.num_envs)
        infos = {"success": ended.as_subclass(self.tensor)}
        if ended.any() and self.finals:
            infos = self.report_end(infos, ended.as_subclass(self.tensor))
        self.t[ended] = 0
        rest = rewards, torch.zeros_like(ended), ended
        return self.observe(), *(each.as_subclass(self.tensor) for each in rest), infos

    def pay(self, actions):
        return 1 + actions.to(self.device)[:, 0]

    def close(self):
        self.closings += 1


class Isaac(Batch, gymnasium.Env):
    """Isaac Lab's ManagerBasedRLEnv, which draws one picture of the whole scene."""

    is_vector_env = True
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    render_mode = "rgb_array"

    def report_end(self, infos, ended):
        log = {"Episode_Reward/alive": torch.tensor(0.5, dtype=torch.bfloat16)}
        return {**infos, "final_obs": self.observe(), "log": log}

    def render(self):
        return torch.full((8, 6, 3), 7, dtype=torch.uint8).numpy()


class OlderIsaac(Isaac):
    metadata: ClassVar = {}


class ManiSkill(Batch, gymnasium.vector.VectorEnv):
    """ManiSkillVectorEnv, which resets in the same step and names no mode."""

    metadata: ClassVar = {}
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=()):
        assert "env_idx" not in options  # some of its versions do not take None
        return super().reset(seed)

    def report_end(self, infos, ended):
        finals = {"final_observation": self.observe(), "final_info": infos}
        return {**finals, "_final_observation": ended, "_final_info": ended}

    def render(self):
        frames = torch.arange(self.num_envs, dtype=torch.uint8).reshape(-1, 1, 1, 1)
        return frames.expand(-1, 8, 6, 3).as_subclass(self.tensor)
