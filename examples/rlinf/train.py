"""Train PPO with RLinf's own actor, rollout and env workers. RLinf's wheel has no such script.

    python examples/rlinf/train.py examples/rlinf/pendulum.yaml [KEY=VALUE ...]

It works with the patched RLinf and, by registering the env type, with the stock one.
"""

import argparse
import importlib.util
from pathlib import Path

import cpu_shim
import torch
from omegaconf import DictConfig, OmegaConf
from rlinf.envs import SupportedEnvType

import stepwire.rlinf


def load(path: Path) -> DictConfig:
    """A config, laid over the one that it names as its `base`."""
    cfg = OmegaConf.load(path)
    base = cfg.pop("base", None)
    return OmegaConf.merge(load(path.parent / base), cfg) if base else cfg


def actor_class() -> type:
    """RLinf's main branch has moved it out of the module that holds it in 0.3.0."""
    moved = "rlinf.workers.actor.embodied_fsdp_actor_worker"
    module = moved if importlib.util.find_spec(moved) else "rlinf.workers.actor.fsdp_actor_worker"
    return importlib.import_module(module).EmbodiedFSDPActor


def train(cfg: DictConfig) -> None:
    from rlinf.config import validate_cfg
    from rlinf.runners.embodied_runner import EmbodiedRunner
    from rlinf.scheduler import Cluster
    from rlinf.utils.placement import HybridComponentPlacement
    from rlinf.workers.env.env_worker import EnvWorker
    from rlinf.workers.rollout.hf.huggingface_worker import MultiStepRolloutWorker

    cluster = Cluster(cluster_cfg=cfg.cluster)
    cfg = validate_cfg(cfg)
    placement = HybridComponentPlacement(cfg, cluster)
    workers = {"actor": actor_class(), "rollout": MultiStepRolloutWorker, "env": EnvWorker}
    groups = {
        role: worker.create_group(cfg).launch(
            cluster, name=cfg[role].group_name, placement_strategy=placement.get_strategy(role)
        )
        for role, worker in workers.items()
    }
    runner = EmbodiedRunner(cfg=cfg, **groups)
    runner.init_workers()
    runner.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    cfg = OmegaConf.merge(load(args.config), OmegaConf.from_dotlist(args.overrides))

    torch.multiprocessing.set_start_method("spawn", force=True)
    if not hasattr(SupportedEnvType, "STEPWIRE"):  # as it has after the patch
        stepwire.rlinf.register()
    if not torch.accelerator.is_available():
        cpu_shim.install()
    train(cfg)


if __name__ == "__main__":
    main()
