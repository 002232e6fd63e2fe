"""Train with SB3, CleanRL or RLinf on 16 clients of one env each.

    python examples/rlinf/run.py sb3        # or cleanrl, or rlinf

With the clients on another machine, and the same STEPWIRE_TOKEN on both:

    python examples/rlinf/run.py sb3 --no-clients --address ws://0.0.0.0:8800
    python examples/rlinf/run.py clients --address ws://TRAINER:8800

Other arguments go to the trainer's own script.
"""

import argparse
import contextlib
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CLIENTS = 16
ROLLOUT = CLIENTS * 256
GRACE_SECONDS = 30
ENVS = {"pendulum": "Pendulum-v1", "halfcheetah": "HalfCheetah-v5"}
SCRIPTS = {"sb3": HERE.parent / "sb3_ppo.py", "cleanrl": HERE.parent / "cleanrl" / "run.py"}


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("role", choices=[*SCRIPTS, "rlinf", "clients"])
    add("--env", choices=ENVS, default="pendulum", help="default: %(default)s")
    add("--address", default="ws://127.0.0.1:8800", help="default: %(default)s")
    add("--steps", type=int, default=102_400, help="default: %(default)s")
    add("--episode-log", metavar="CSV", help="default: runs/TRAINER-ENV/episodes.csv")
    add("--no-clients", action="store_true", help="wait for clients that are started elsewhere")
    args, rest = parser.parse_known_args()
    if args.role == "clients" and (rest or args.no_clients):
        parser.error("clients take only --env and --address")
    return args, rest


def trainer_command(args: argparse.Namespace) -> list[str]:
    log = args.episode_log or f"runs/{args.role}-{args.env}/episodes.csv"
    if args.role in SCRIPTS:
        preset = "pendulum" if args.env == "pendulum" else args.role  # else the trainer's defaults
        flags = ["--listen", args.address, "--num-envs", str(CLIENTS), "--steps", str(args.steps)]
        return [str(SCRIPTS[args.role]), *flags, "--episode-log", log, "--preset", preset]
    return [
        str(HERE / "train.py"),
        str(HERE / f"{args.env}.yaml"),
        "env.train.launch=null",
        f"env.train.listen={args.address}",
        f"env.train.episode_log={log}",
        f"runner.max_epochs={math.ceil(args.steps / ROLLOUT)}",
        "runner.val_check_interval=-1",  # evaluation would need clients of its own
    ]


def client_command(args: argparse.Namespace, slot: int) -> list[str]:
    address = args.address.replace("//0.0.0.0:", "//127.0.0.1:")
    flags = ["--connect", address, "--first-slot", str(slot)]
    return ["-m", "stepwire", "client", ENVS[args.env], *flags]


def main() -> int:
    args, rest = parse_args()
    commands = [] if args.role == "clients" else [[*trainer_command(args), *rest]]
    commands += [] if args.no_clients else [client_command(args, n) for n in range(CLIENTS)]
    processes = []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        for command in commands:
            processes.append(subprocess.Popen([sys.executable, *command]))
        # The first failure ends the run, since the others would wait for that process.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
        return 1 if any(codes) else 0
    except KeyboardInterrupt:  # the terminal has told the others too
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[0].wait(GRACE_SECONDS)
        return 130
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


if __name__ == "__main__":
    sys.exit(main())
