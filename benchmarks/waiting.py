"""What waiting costs: beside a busy process, and behind a policy that takes its time."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import psutil

from benchmarks import contenders as c
from benchmarks.envs import ENVS
from benchmarks.timing import Contender, print_table, race, speedup

NAMES = "17 floats", "five infos", "CartPole", "Pendulum", "HalfCheetah"
POLICY_SECONDS, ROUNDS = 0.002, 11


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def both(name: str) -> dict[str, Contender]:
    return {"pipes": c.pipes(ENVS[name], 2), "stepwire": c.bridge(ENVS[name], "shm", 2)}


def beside_a_busy_process(name: str) -> float:
    contenders = both(name)
    with busy_process():
        return speedup(race(contenders, ROUNDS, 0.2), "stepwire", "pipes")


def cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def cpu_behind_a_policy(name: str) -> float:
    """The policy sleeps, as one does that waits for a GPU."""
    contenders, spent = both(name), dict[str, list[float]]()
    for _ in range(5):
        for who, contender in contenders.items():
            before = cpu_seconds()
            for _ in range(400):
                contender.step()
                time.sleep(POLICY_SECONDS)
            spent.setdefault(who, []).append(cpu_seconds() - before)
    for contender in contenders.values():
        contender.close()
    return median(spent["stepwire"]) / median(spent["pipes"])


if __name__ == "__main__":
    print_table(
        ["Against two workers on blocking pipes", *NAMES],
        [
            ["Speed beside a busy process", *(f"{beside_a_busy_process(n):.2f}" for n in NAMES)],
            ["CPU time behind a 2 ms policy", *(f"{cpu_behind_a_policy(n):.2f}" for n in NAMES)],
        ],
    )
