"""Stand-ins for batched simulators. `make test-simulators` compares two with the real ones."""

import warnings
from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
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


class BaseEnv:
    __module__ = "mani_skill"


class ManiSkill(Batch, BaseEnv, gymnasium.vector.VectorEnv):
    """ManiSkillVectorEnv. A reset without a seed draws its goals from torch's global generator."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return super().reset()[0], {"goal": torch.rand(self.num_envs, generator=generator)}

    def pay(self, actions):
        return super().pay(torch.as_tensor(actions))

    def report_end(self, infos, ended):
        finals = {"final_observation": self.observe(), "final_info": infos}
        masks = dict.fromkeys(["_final_info", "_final_observation", "_elapsed_steps"], ended)
        return {"goal": torch.rand(self.num_envs), **finals, **masks}

    def render(self):
        frames = torch.arange(self.num_envs, dtype=torch.uint8).reshape(-1, 1, 1, 1)
        return frames.expand(-1, 8, 6, 3).as_subclass(self.tensor)


class Unnamed(ManiSkill):
    """A VectorEnv that resets in the same step, and names no mode."""

    metadata: ClassVar = {}


class EnvPoolMixin:
    __module__ = "envpool"


class EnvPool(EnvPoolMixin, gymnasium.vector.VectorEnv):
    """Its CartPoles are seeded when they are made, and its spaces are those of one env."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    is_vector_env, render_mode = True, "rgb_array"

    def __init__(self, num_envs=2, seed=42):
        self.num_envs, self.config = num_envs, {"num_envs": num_envs, "seed": seed, "env_seed": []}
        self._envs = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * num_envs)
        self._envs.reset(seed=seed)
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space
        self.single_observation_space = self.observation_space
        self.single_action_space = self.action_space
        self.step = self._envs.step

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            warnings.warn("EnvPool seeds are fixed when the environment is created.", stacklevel=2)
        return self._envs.reset()

    def render(self, env_ids=(0,)):
        return np.stack([np.full((8, 6, 3), each, np.uint8) for each in env_ids])
