"""Say where two recordings first differ."""

import argparse
import json
import sys
from pathlib import Path

from stepwire._errors import BridgeError
from stepwire._recordings.comparing import Difference, compare
from stepwire._recordings.file import RecordingFile

_SAME, _DIFFERENT, _TROUBLE = range(3)
_KEYS = "step", "slot", "what"
_NAMES = {
    "terminated": "terminated flag",
    "truncated": "truncated flag",
    "options": "reset options",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="a recording")
    parser.add_argument("b", type=Path, metavar="B", help="another")
    parser.add_argument("--json", action="store_true", help="print same, step, slot and what")
    parser.epilog = "The exit status is 0 if they are the same, 1 if not, and 2 after an error."


def run(args: argparse.Namespace) -> int:
    try:
        a, b = RecordingFile(args.a), RecordingFile(args.b)
        found, doubt = compare(a, b)
    except BridgeError as error:
        print(f"stepwire: error: {error}", file=sys.stderr)
        return _TROUBLE
    if args.json:
        print(json.dumps({"same": not found} | {key: getattr(found, key, None) for key in _KEYS}))
    elif found:
        print(_in_words(found, a.name, b.name))
    else:
        but = ", as far as that can be compared" if doubt else ""
        print(f"The two runs are the same, in all that the trainer did and the envs gave{but}.")
    if doubt:
        print(
            f"Pickled values were not compared, since that would run their code. The first that "
            f"may differ is in the trainer's {_NAMES.get(doubt.what, doubt.what)} at step "
            f"{doubt.step}, in slot {doubt.slot}.",
            file=sys.stderr if args.json else sys.stdout,
        )
    return _DIFFERENT if found else _SAME


def _in_words(found: Difference, *names: str) -> str:
    what = _NAMES.get(found.what, found.what)
    where = f"The runs first differ at step {found.step}, in slot {found.slot}"
    if found.what == "length":
        lines = [f"{where}, which only one of them has. All that both have is the same."]
    elif found.is_the_trainers:
        lines = [f"{where}: in the trainer's {what}.", "Until then, the envs gave the same."]
    else:
        lines = [
            f"{where}: in the env's {what}.",
            "Until then, the trainer did the same. `stepwire audit` can look for the cause.",
        ]
        if not found.step:
            lines[1] = "That is the first reset. Did it have a seed, and does the env use it?"
    width = max(map(len, names)) + 1
    pairs = zip(names, found.values or (), strict=False)
    values = [f"  {name + ':':{width}} {value}" for name, value in pairs]
    values = values or ["  A recording holds only a digest of each observation."]
    return "\n".join([lines[0], *values, *lines[1:]])
