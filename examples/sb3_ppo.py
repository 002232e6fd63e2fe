"""Train Stable-Baselines3's PPO on envs that you start yourself.

    python examples/sb3_ppo.py                  # one terminal
    stepwire client Pendulum-v1 --num-envs 16   # another

That is the run of `stepwire demo`. PlugRL clients declare no action space, so give theirs:

    python examples/sb3_ppo.py --action-box -2 2 1
"""

import argparse
from contextlib import closing
from typing import Any

import torch
from gymnasium import Space, spaces
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space

from stepwire import BridgeError
from stepwire.sb3 import BridgeVecEnv

PRESETS: dict[str, dict[str, Any]] = {
    # Where RL Baselines3 Zoo's PPO for Pendulum differs from SB3's, with the rollout over 16 envs.
    "pendulum": {
        "n_steps": 256,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    "sb3": {},
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--listen", default="ws://127.0.0.1:8800", help="default: %(default)s")
    add("--num-envs", type=int, default=16, help="default: %(default)s")
    add("--steps", type=int, default=102_400, help="rounded up to rollouts (default: %(default)s)")
    add("--episode-log", metavar="CSV")
    add("--seed", type=int, default=0)
    add("--preset", choices=PRESETS, default="pendulum", help="PPO's settings (default: pendulum)")
    add("--save", metavar="ZIP", help="where to save the model")
    plugrl = parser.add_mutually_exclusive_group()
    plugrl.add_argument("--action-box", type=float, nargs=3, metavar=("LOW", "HIGH", "SIZE"))
    plugrl.add_argument("--action-discrete", type=int, metavar="N")
    return parser.parse_args()


def action_space(args: argparse.Namespace) -> Space[Any] | None:
    if args.action_box:
        low, high, size = args.action_box
        return spaces.Box(low, high, (int(size),))
    return spaces.Discrete(args.action_discrete) if args.action_discrete else None


def policy_for(observations: Space[Any]) -> str:
    if isinstance(observations, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observations) else "MlpPolicy"


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # a network this small is slower on more
    env = BridgeVecEnv(
        num_envs=args.num_envs,
        listen=args.listen,
        episode_log=args.episode_log,
        action_space=action_space(args),
    )
    with closing(env):
        settings = dict(PRESETS[args.preset])
        if not isinstance(env.action_space, spaces.Box):
            settings["use_sde"] = False  # gSDE is for continuous actions
        policy = policy_for(env.observation_space)
        model = PPO(policy, env, seed=args.seed, device="cpu", verbose=1, **settings)
        model.learn(args.steps)
        if args.save:
            model.save(args.save)


if __name__ == "__main__":
    try:
        main(parse_args())
    except BridgeError as error:
        raise SystemExit(str(error)) from None
