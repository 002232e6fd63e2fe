"""Render episodes of a recording."""

import argparse
import heapq
import math
import os
from collections.abc import Iterator
from pathlib import Path

from stepwire._cli import common_flags, replay_flags
from stepwire._errors import BridgeError
from stepwire._recordings.episodes import RecordedEpisode, episodes_of
from stepwire._recordings.file import RecordingFile
from stepwire._recordings.videos import write_videos
from stepwire._wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replay_flags.add_arguments(parser)
    add, count = parser.add_argument, common_flags.number(1, whole=True)
    choose = parser.add_mutually_exclusive_group(required=True).add_argument
    choose("--best", type=count, metavar="N", help="the N episodes with the highest returns")
    choose("--worst", type=count, metavar="N", help="the N with the lowest")
    choose("--episode", type=count, metavar="E", help="with --slot, one row of the episode log")
    add("--slot", type=common_flags.number(0, whole=True), metavar="S", help="only this slot's")
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: the recording's folder")
    add(
        "--quick",
        action="store_true",
        help="skip the earlier episodes, if the env's picture does not depend on them",
    )


def run(args: argparse.Namespace) -> int:
    file = RecordingFile(args.recording)
    episodes, folder = _choose(file, args), args.output or args.recording.parent
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame then needs no screen
        os.environ.setdefault(driver, "dummy")
    with replay_flags.making_envs():
        given = file, args.env, args.env_kwargs or {}, episodes, folder
        for path, each in write_videos(*given, quick=args.quick, trust=args.trust):
            print(f"Wrote {printable(path)}: return {each.reward:g}, length {each.length}")
    return 0


def _choose(file: RecordingFile, args: argparse.Namespace) -> list[RecordedEpisode]:
    count = file.header.num_envs
    slot = 0 if args.slot is None and count == 1 else args.slot
    if slot is None and args.episode:
        raise BridgeError("Each slot numbers its own episodes, so --episode needs --slot.")
    if slot is not None and slot >= count:
        raise BridgeError(f"The recording's slots are 0 to {count - 1}, so it has no slot {slot}.")
    episodes = (each for each in episodes_of(file) if slot in (None, each.slot))
    if args.episode:
        return [_numbered(episodes, slot, args.episode)]
    # An env's agents share a video. Of equal returns the latest is best, and a nan is the worst.
    agents, wanted = file.header.slots_per_env, args.best or args.worst
    ranked = (heapq.nlargest if args.best else heapq.nsmallest)(
        wanted * agents,
        episodes,
        key=lambda each: (-math.inf if math.isnan(each.reward) else each.reward, each.step),
    )
    if not ranked:
        where = "" if args.slot is None else f" in slot {slot}"
        raise BridgeError(f"The recording {file.name} has no finished episode{where}.")
    by_env: dict[tuple[int, int], RecordedEpisode] = {}
    for each in ranked:
        by_env.setdefault((each.slot // agents, each.start), each)
    return list(by_env.values())[:wanted]


def _numbered(episodes: Iterator[RecordedEpisode], slot: object, number: int) -> RecordedEpisode:
    first = last = 0
    for each in episodes:
        if each.number == number:
            return each
        first, last = first or each.number, each.number
    held = f"Its episodes there are {first} to {last}." if first else "None has finished there."
    raise BridgeError(f"The recording does not hold all of episode {number} of slot {slot}. {held}")
