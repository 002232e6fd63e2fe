"""Evaluate a policy on seeded episodes."""

import argparse
import contextlib
import importlib
import json
import math
import os
import sys
import traceback
from typing import Any

from stepwire._cli import common_flags
from stepwire._errors import BridgeError
from stepwire._processes import cores
from stepwire._processes.sigterm import unwind_on_sigterm
from stepwire._wording import printable
from stepwire.evaluation import OpenPI, Result, evaluate
from stepwire.evaluation._episodes import MOST_EPISODES
from stepwire.evaluation._sb3 import load_model
from stepwire.launch import Local
from stepwire.server import BridgeServer

_USUAL_MOST_ENVS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, common_flags.number(1, whole=True)
    add("env", nargs="?", metavar="ENV", help="a Gymnasium id, module:EnvId or module:factory")
    add("--policy", required=True, help="an SB3 .zip file, module:function or ws://HOST:PORT")
    add(
        "--episodes",
        type=common_flags.number(1, MOST_EPISODES, whole=True),
        default=100,
        metavar="N",
        help="for each task (default: %(default)s)",
    )
    add(
        "--first-seed",
        type=common_flags.number(0, whole=True),
        default=0,
        metavar="SEED",
        help="the others follow it (default: %(default)s)",
    )
    add(
        "--options",
        type=common_flags.json_object,
        action="append",
        metavar="JSON",
        help="the reset options of a task; give it once for each task",
    )
    add("--results", metavar="FILE", help="a CSV file, from which a second call goes on")
    add("--videos", type=_videos, metavar="WHICH", help="failures, all, or a number of episodes")
    add("--video-folder", metavar="FOLDER", help="default: beside the results, or else videos")
    add("--max-steps", type=count, metavar="N", help="cut each episode there")
    add("--reuse-envs", action="store_true", help="do not make a new env for each episode")
    add(
        "--num-envs",
        type=count,
        metavar="N",
        help=f"default: one for each core up to {_USUAL_MOST_ENVS}, or 1 with --listen",
    )
    add(
        "--env-kwargs", type=common_flags.json_object, metavar="JSON", help="arguments for each env"
    )
    add(
        "--listen",
        type=common_flags.address,
        metavar="ADDRESS",
        help="start no envs, and wait for clients there",
    )
    add("--vec-normalize", metavar="FILE", help="for an SB3 file, its VecNormalize statistics")
    add(
        "--to-request",
        metavar="MODULE:FUNCTION",
        help="for a server, what makes a request of an observation (default: send it as it is)",
    )
    add("--actions-per-chunk", type=count, metavar="N", help="for a server (default: all)")
    add("--json", action="store_true", help="print the summary as JSON")
    parser.epilog = "A policy server's API key, if it needs one, is read from STEPWIRE_POLICY_KEY."


def _videos(text: str) -> Any:
    if text in ("failures", "all") or text.isdecimal():
        return int(text) if text.isdecimal() else text
    raise argparse.ArgumentTypeError("it must be failures, all, or a number of episodes")


def run(args: argparse.Namespace) -> int:
    common_flags.find_modules_here()
    unwind_on_sigterm()
    tasks = args.options or [None]
    if args.episodes * len(tasks) > MOST_EPISODES:
        raise BridgeError(f"An evaluation has at most {MOST_EPISODES:,} episodes.")
    seeds = range(args.first_seed, args.first_seed + args.episodes)
    server_options, policy = _server_options(args), _policy(args)
    try:
        # Only the summary goes to the standard output, whatever the policy prints.
        with contextlib.redirect_stdout(sys.stderr), BridgeServer(**server_options) as server:
            result = evaluate(
                server,
                policy,
                [*seeds] * len(tasks),
                options=[task for task in tasks for _ in seeds],
                results=args.results,
                videos=args.videos,
                video_folder=args.video_folder,
                max_steps=args.max_steps,
                reuse_envs=args.reuse_envs,
            )
    except BaseException as error:
        if so_far := getattr(error, "result_so_far", None):
            hint = "\nRun the same command again to go on." if args.results else ""
            print(f"Stopped after {so_far}{hint}", file=sys.stderr)
        if isinstance(error, BridgeError) or not isinstance(error, Exception):
            raise
        traceback.print_exc()  # it is the policy's own, and its author needs to see where
        raise BridgeError(f"{type(error).__name__}: {printable(error)}") from None
    print(json.dumps(_summary(result) | {"tasks": _by_task(result)}) if args.json else result)
    if None not in result.errors:
        again = " Delete the results file before you try again." if args.results else ""
        raise BridgeError(f"Every episode ended in an error, such as: {result.errors[0]}.{again}")
    return 0


def _server_options(args: argparse.Namespace) -> dict[str, Any]:
    """An episode whose client is lost is run again, which is exact for any env."""
    options = {"on_client_lost": "truncate"}
    if args.listen:
        if args.env_kwargs:
            raise BridgeError("With --listen, give --env-kwargs to each stepwire client instead.")
        return options | {"num_envs": args.num_envs or 1, "listen": args.listen}
    if not args.env:
        raise BridgeError("Name an ENV, or pass --listen to wait for clients.")
    count = args.num_envs or min(cores.usable_cores(), _USUAL_MOST_ENVS, args.episodes)
    launcher = Local(args.env, count, env_kwargs=_env_kwargs(args))
    # A vector env, which must be reused, cannot go on when one of its envs raises.
    errors = "raise" if args.reuse_envs else "truncate"
    return options | {"num_envs": count, "launcher": launcher, "on_env_error": errors}


def _env_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """A factory may take no render mode, but `gymnasium.make` does."""
    renders = args.videos and ":" not in args.env
    return ({"render_mode": "rgb_array"} if renders else {}) | (args.env_kwargs or {})


def _policy(args: argparse.Namespace) -> Any:
    name = args.policy
    is_server = "://" in name
    is_file = not is_server and (name.endswith(".zip") or os.path.isfile(name))
    for flag, value, fits, kind in (
        ("--vec-normalize", args.vec_normalize, is_file, "an SB3 file"),
        ("--to-request", args.to_request, is_server, "a server's address"),
        ("--actions-per-chunk", args.actions_per_chunk, is_server, "a server's address"),
    ):
        if value and not fits:
            raise BridgeError(f"{flag} is for a --policy that is {kind}.")
    if not is_server and not is_file:
        return _imported(name, "--policy", "an SB3 .zip file, module:function or ws://HOST:PORT")
    to_request = _as_it_is
    if args.to_request:
        to_request = _imported(args.to_request, "--to-request", "module:function")
    try:
        if is_file:
            return load_model(name, args.vec_normalize)
        key = os.environ.get("STEPWIRE_POLICY_KEY")
        return OpenPI(name, to_request, args.actions_per_chunk, api_key=key)
    except BridgeError:
        raise
    except Exception as error:  # unpickling may raise anything
        raise BridgeError(f"Cannot use the policy {printable(name)}: {printable(error)}") from None


def _as_it_is(observation: Any) -> Any:
    if not isinstance(observation, dict):
        raise BridgeError("The env's observation is no dict, so the server needs --to-request.")
    return observation


def _imported(name: str, flag: str, forms: str) -> Any:
    module, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(map(str.isidentifier, module.split("."))):
        raise BridgeError(f"{flag} must be {forms}, and '{printable(name)}' is not.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BridgeError(
            f"Cannot import '{name}': {error}. Install it, or run this in its folder."
        ) from None
    if not hasattr(found, attribute):
        raise BridgeError(f"The module {module} has nothing named '{attribute}'.")
    return getattr(found, attribute)


def _by_task(result: Result) -> dict[str, Any]:
    return {task: _summary(each) for task, each in result.tasks.items()}


def _summary(result: Result) -> dict[str, Any]:
    """JSON has no number for what is infinite or undefined."""
    has_interval = all(map(math.isfinite, result.return_interval))
    return {
        "episodes": len(result),
        "errors": len(result) - result.errors.count(None),
        "success_rate": result.success_rate,
        "success_interval": result.success_interval,
        "mean_return": result.mean_return if math.isfinite(result.mean_return) else None,
        "return_interval": result.return_interval if has_interval else None,
    }
