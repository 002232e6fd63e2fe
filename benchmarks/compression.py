"""What compression="lz4" saves on real Atari frames, and below which bandwidth that pays."""

import time
from statistics import median

import numpy as np

from benchmarks.envs import atari
from benchmarks.timing import print_table
from stepwire._wire.layout import Layout
from stepwire._wire.observations import pack_observations, unpack_observations
from stepwire._wire.values import Codec

ENVS, BATCHES = 8, 60


def measure(game: str, preprocess: bool) -> list[str]:
    envs = [atari(game, preprocess) for _ in range(ENVS)]
    layout = Layout(envs[0].observation_space, "observation")
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        for _ in range(30 * seed):  # so that the envs are at different points of the game
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
    sent, extra = [], []
    for _ in range(BATCHES):
        results = [env.step(env.action_space.sample()) for env in envs]
        batch, seconds = np.array([result[0] for result in results]), {}
        for compress in (False, True):
            started = time.perf_counter()
            entries, buffers = pack_observations([batch], compress)
            unpack_observations(layout, entries, buffers, ENVS, False, Codec())
            seconds[compress] = time.perf_counter() - started
            assert bytes(entries[0]) == batch.tobytes()
        sent.append(len(buffers[0]))
        extra.append(seconds[True] - seconds[False])
        for env, result in zip(envs, results, strict=True):
            if any(result[2:4]):
                env.reset()
    size, cost = median(sent), median(extra)
    break_even = 8 * (batch.nbytes - size) / cost / 1e9
    frames = "x".join(map(str, batch.shape[1:]))
    return [game, frames, f"{batch.nbytes / size:.0f}x", f"{cost * 1e6:.0f}", f"{break_even:.0f}"]


if __name__ == "__main__":
    games = ("Breakout", "Pong", "MsPacman")
    rows = [measure(game, preprocess) for preprocess in (True, False) for game in games]
    print_table(["Game", "Frames", "Smaller by", f"µs for {ENVS} envs", "Pays below Gbit/s"], rows)
