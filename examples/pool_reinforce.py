"""Train a linear policy on CartPole with REINFORCE, on whichever envs are ready first.

    python examples/pool_reinforce.py --record-order order.txt
    python examples/pool_reinforce.py --follow-order order.txt --delay 0.002

Both print the same weights, however the second run's envs are delayed, and even if you kill one
of its clients.
"""

import argparse
import random
import time
from functools import partial

import gymnasium
import numpy as np

from stepwire.gym import BridgePool
from stepwire.launch import Local

NUM_ENVS, BATCH_SIZE, LEARNING_RATE, DISCOUNT = 6, 3, 0.01, 0.99


class Uneven(gymnasium.Wrapper):
    """CartPole with steps of varying length, as a real simulator has."""

    def __init__(self, delay: float) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.delay = delay

    def step(self, action):
        time.sleep(random.SystemRandom().uniform(0, self.delay))
        return super().step(action)


def train(pool: BridgePool, batches: int) -> np.ndarray:
    generator, weights = np.random.default_rng(0), np.zeros(4)
    gradients: list[list[np.ndarray]] = [[] for _ in range(NUM_ENVS)]  # of each env's episode
    lengths = []
    pool.async_reset(seed=0)
    for _ in range(batches):
        observations, _, terminated, truncated, info = pool.recv()
        chances = 1 / (1 + np.exp(-observations @ weights))
        actions = (generator.random(BATCH_SIZE) < chances).astype(int)
        pool.send(actions, info["env_id"])
        for row, env in enumerate(info["env_id"]):
            if not (terminated[row] or truncated[row]):
                gradients[env].append((actions[row] - chances[row]) * observations[row])
                continue
            # The action just sent is ignored: this env's next row is its reset.
            episode, gradients[env] = np.array(gradients[env]), []
            returns = np.cumsum(DISCOUNT ** np.arange(len(episode)))[::-1]  # every reward is 1
            weights = weights + LEARNING_RATE * returns @ episode
            lengths.append(len(episode))
            if len(lengths) % 20 == 0:
                print(
                    f"episode {len(lengths)}: mean length {np.mean(lengths[-20:]):.0f}", flush=True
                )
    return weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batches", type=int, default=6000)
    parser.add_argument("--delay", type=float, default=0.001, help="a step's most, in seconds")
    parser.add_argument("--record-order", metavar="PATH")
    parser.add_argument("--follow-order", metavar="PATH")
    args = parser.parse_args()
    with BridgePool(
        num_envs=NUM_ENVS,
        batch_size=BATCH_SIZE,
        launcher=Local(partial(Uneven, args.delay), clients=NUM_ENVS),
        on_client_lost="replay",
        record_order=args.record_order,
        follow_order=args.follow_order,
    ) as pool:
        print("weights", train(pool, args.batches).tolist())
