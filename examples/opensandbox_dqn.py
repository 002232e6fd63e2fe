"""Train SB3's DQN on a CartPole that runs in an OpenSandbox sandbox.

    pip install ".[sb3,opensandbox]" tensorboard
    export OPEN_SANDBOX_DOMAIN=localhost:8080 OPEN_SANDBOX_API_KEY=...
    python examples/opensandbox_dqn.py
    tensorboard --logdir runs/opensandbox-dqn/tensorboard

It writes TensorBoard logs, a checkpoint, and a JSON summary with the checkpoint's evaluation.
"""

import argparse
import json
import statistics
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

from stepwire.launch import OpenSandbox
from stepwire.sb3 import BridgeVecEnv

ENV = "CartPole-v1"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=positive, default=50_000, help="to train for")
    parser.add_argument("--episodes", type=positive, default=20, help="to evaluate on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/opensandbox-dqn"))
    parser.add_argument("--image", help="default: python:X.Y-slim, for this Python")
    parser.add_argument("--trainer-host", help="this machine, as a sandbox names it")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    checkpoint = args.output / "dqn.zip"

    launcher = OpenSandbox(ENV, image=args.image, trainer_host=args.trainer_host)
    env = BridgeVecEnv(num_envs=1, launcher=launcher)
    try:
        model = DQN(
            "MlpPolicy",
            env,
            learning_rate=2.3e-3,
            batch_size=64,
            learning_starts=1000,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            exploration_fraction=0.16,
            exploration_final_eps=0.04,
            policy_kwargs={"net_arch": [256, 256]},
            tensorboard_log=str(args.output / "tensorboard"),
            seed=args.seed,
            device="cpu",
        )
        model.learn(args.steps)
        model.save(checkpoint)

        env.seed(args.seed + 1)
        saved = DQN.load(checkpoint, device="cpu")
        # SB3 warns of wrappers that might change the rewards, and this env has none.
        returns, _ = evaluate_policy(
            saved, env, args.episodes, return_episode_rewards=True, warn=False
        )
    finally:
        env.close()  # kills the sandbox

    summary = {
        "env": ENV,
        "seed": args.seed,
        "steps": model.num_timesteps,
        "checkpoint": str(checkpoint),
        "mean_return": statistics.fmean(returns),
        "returns": [float(each) for each in returns],
    }
    text = json.dumps(summary, indent=2)
    (args.output / "summary.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
