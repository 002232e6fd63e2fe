"""Test whether an env gives the same run every time."""

import argparse
import json
import sys

from stepwire._audit.auditing import FEWEST_EPISODES, MAX_STEPS, run_audit
from stepwire._audit.lab.running import Subject
from stepwire._cli import common_flags
from stepwire._errors import BridgeError
from stepwire._processes.sigterm import unwind_on_sigterm
from stepwire._wording import printable

_WRONG_CALL = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, module:EnvId or module:factory")
    add("--env-kwargs", type=common_flags.json_object, metavar="JSON", help="arguments for the env")
    add(
        "--episodes",
        type=common_flags.number(FEWEST_EPISODES, whole=True),
        metavar="N",
        help="how many to try (default: at least 10, and enough for 10,000 steps)",
    )
    add(
        "--max-steps",
        type=common_flags.number(1, whole=True),
        default=MAX_STEPS,
        metavar="N",
        help="where an episode is cut (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    parser.epilog = "The exit status is 0 if the env passes, 1 if not, and 2 for a wrong call."


def run(args: argparse.Namespace) -> int:
    common_flags.find_modules_here()
    unwind_on_sigterm()
    subject = Subject(args.env, args.env_kwargs or {})
    try:
        report = run_audit(subject, args.episodes, args.max_steps, has_script=False)
    except BridgeError as error:
        print(f"stepwire: error: {printable(error, 4000, lines=True)}", file=sys.stderr)
        return _WRONG_CALL
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)
    return 0 if report.passed else 1
