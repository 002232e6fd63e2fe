"""Make a Minari data set of a recording's episodes."""

import argparse

from stepwire._cli import replay_flags
from stepwire._recordings.recording import Recording
from stepwire._recordings.to_minari import write_dataset
from stepwire._wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replay_flags.add_arguments(parser)
    parser.add_argument(
        "--minari", required=True, metavar="NAME", help="the data set's id, as in cartpole/ppo-v0"
    )
    parser.epilog = "Minari keeps its data sets in MINARI_DATASETS_PATH, or else in ~/.minari."


def run(args: argparse.Namespace) -> int:
    recording = Recording(args.recording)
    with replay_flags.making_envs():
        lived = recording.replay(args.env, env_kwargs=args.env_kwargs, trust=args.trust)
        folder, dataset = write_dataset(args.minari, lived)
    counts = f"{dataset.total_episodes} episodes, {dataset.total_steps} steps"
    print(f"Wrote {printable(folder)}: {counts}")
    return 0
