"""Train one PPO policy for all three agents of PettingZoo's simple_spread.

pip install mpe2
python examples/many_agents_ppo.py
"""

import argparse
from contextlib import closing

import torch
from mpe2.simple_spread_v4 import parallel_env
from stable_baselines3 import PPO

from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv

ENVS, AGENTS = 8, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--steps", type=int, default=300_000, help="of all agents together (default: %(default)s)")
    add("--episode-log", default="simple_spread.csv", help="default: %(default)s")
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)  # a network this small is slower on more
    launcher = Local(parallel_env, clients=2)
    env = BridgeVecEnv(ENVS * AGENTS, launcher=launcher, episode_log=args.episode_log)
    with closing(env):
        settings = {"n_steps": 100, "batch_size": 600, "gamma": 0.9, "learning_rate": 2e-3}
        PPO("MlpPolicy", env, seed=args.seed, device="cpu", verbose=1, **settings).learn(args.steps)


if __name__ == "__main__":
    main()
