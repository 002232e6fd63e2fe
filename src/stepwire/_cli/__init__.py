"""The `stepwire` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from stepwire._errors import BridgeError
from stepwire._version import __version__

_COMMANDS = {
    "client": "serve envs to a trainer",
    "serve": "serve this machine to trainers that dial in",
    "demo": "train PPO on Pendulum through real client processes",
    "eval": "evaluate a policy on seeded episodes",
    "status": "show a run's clients and progress, or a host's runs",
    "plot": "draw the learning curves of episode logs",
    "audit": "test whether an env gives the same run every time",
    "check": "test a client against the protocol",
    "diff": "say where two recordings first differ",
    "video": "render episodes of a recording",
    "export": "make a Minari data set of a recording's episodes",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="stepwire", description="A bridge to remote RL envs.")
    parser.add_argument("--version", action="version", version=f"stepwire {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # Abbreviated flags would break whenever a later flag began the same way.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # only the chosen one is imported, so that a client starts quickly
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("stepwire: %(message)s"))
    logger = logging.getLogger("stepwire")
    logger.addHandler(handler)
    try:
        return int(args.run(args))
    except BridgeError as error:
        print(f"stepwire: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        logger.removeHandler(handler)
