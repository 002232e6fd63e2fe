"""Factories of real ManiSkill and EnvPool envs, which `make test-simulators` installs."""

import os

import gymnasium


def maniskill(torch_seed=None):
    """One PickCube on the CPU, with episodes of three steps."""
    import mani_skill.envs  # noqa: F401
    import sapien
    import torch
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
    from sapien.wrapper.actor_builder import ActorBuilder

    # Even with no renderer, its materials and shapes would need Vulkan.
    sapien.render.RenderMaterial = lambda *_, **__: None
    ActorBuilder.add_box_visual = ActorBuilder.add_sphere_visual = lambda self, *_, **__: self
    if torch_seed is not None:
        torch.manual_seed(torch_seed)
    options = {"sim_backend": "cpu", "render_backend": "none", "max_episode_steps": 3}
    return ManiSkillVectorEnv(gymnasium.make("PickCube-v1", **options))


def pool(task="CartPole-v1", num_envs=2, **options):
    import envpool

    return envpool.make_gymnasium(task, num_envs=num_envs, render_mode="rgb_array", **options)


def pool_seeded_by_slot(task, **options):
    return pool(task, seed=int(os.environ["STEPWIRE_SLOT"]), **options)
