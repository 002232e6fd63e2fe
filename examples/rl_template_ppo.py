"""Train rl-template's PPO on one remote CartPole.

pip install rl-template==0.1.27
python examples/rl_template_ppo.py   # one terminal
stepwire client CartPole-v1          # another
"""

import argparse
from typing import Any

import gymnasium
import torch
from rl_template.agent import BaseAgent
from rl_template.algorithms.ppo.ppo import PPOTrainer
from rl_template.common import Buffer
from rl_template.config import PPOConfig, TrainConfig
from rl_template.train import BaseTrain
from torch import Tensor, nn
from torch.distributions import Categorical

from stepwire import BridgeError
from stepwire.gym import BridgeEnv

ROLLOUT = 512


class Agent(BaseAgent):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (actions, 1)
        )

    def forward(self, state: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.actor(state), self.critic(state)

    def get_distribution(self, state: Tensor, **kwargs: Any) -> tuple[Categorical, Tensor]:
        logits, value = self(state)
        return Categorical(logits=logits), value


def train(env: gymnasium.Env[Any, Any], steps: int, seed: int) -> Agent:
    """Nothing here knows whether the env is remote."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    shape = env.observation_space.shape
    agent = Agent(shape[0], int(env.action_space.n))
    config = TrainConfig("cartpole", "runs", "cpu", timestamp=steps, rollout_steps=ROLLOUT)
    ppo = PPOTrainer(agent, PPOConfig(lr=1e-3, gamma=0.99, clip_eps=0.2))
    recorded = gymnasium.wrappers.RecordEpisodeStatistics(env, 10)
    trainer = BaseTrain(agent, recorded, Buffer(ROLLOUT, shape), config, ppo)
    for done in range(0, steps, ROLLOUT):
        # A rollout does not say where it stopped, so each starts from a reset.
        trainer.rollout_phase(recorded.reset(seed=None if done else seed)[0])
        trainer.update_weights(done)
        if returns := recorded.return_queue:
            print(f"step {done + ROLLOUT}: mean return {sum(returns) / len(returns):.1f}")
    return agent


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--listen", default="ws://127.0.0.1:8800", help="default: %(default)s")
    add("--steps", type=int, default=20_480, help="rounded up to rollouts (default: %(default)s)")
    add("--episode-log", metavar="CSV")
    add("--seed", type=int, default=0)
    add("--save", metavar="FILE", help="where to save the weights")
    args = parser.parse_args()
    with BridgeEnv(listen=args.listen, episode_log=args.episode_log) as env:
        agent = train(env, args.steps, args.seed)
    if args.save:
        torch.save(agent.state_dict(), args.save)


if __name__ == "__main__":
    try:
        main()
    except BridgeError as error:
        raise SystemExit(str(error)) from None
