"""The bytecodes that the trainer runs in a step, which no load on the machine can change."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from benchmarks.envs import ENVS
from benchmarks.timing import print_table
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local

CLIENTS = 1, 2, 16, 64
_STEPS = 21


def _count(action: Callable[[], object], counts: Counter[tuple[str, str]]) -> None:
    def trace(frame: FrameType, event: str, _: object) -> Any:
        frame.f_trace_opcodes = True
        if event == "opcode":
            counts[frame.f_code.co_filename, frame.f_code.co_name] += 1
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports none
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)


def of_a_step(env: Any, pause: Callable[[], object]) -> Counter[tuple[str, str]]:
    """By file and function, in the median step. `pause` lets the clients answer and fall asleep.

    So it counts waking them, and no waiting, which would depend on their speed.
    """
    env.reset(seed=0)
    actions, steps = env.action_space.sample(), []
    for _ in range(_STEPS):
        steps.append(counts := Counter[tuple[str, str]]())
        for half in partial(env.step_async, actions), env.step_wait:
            _count(half, counts)
            pause()
    return sorted(steps, key=Counter.total)[_STEPS // 2]


def main() -> None:
    make, pause = ENVS["five infos"], partial(time.sleep, 0.015)
    ours, theirs = [], []
    for clients in CLIENTS:
        env: Any = BridgeVectorEnv(max(16, clients), launcher=Local(make, clients))
        ours.append(of_a_step(env, pause))
        env.close()
        env = AsyncVectorEnv([make] * clients)
        theirs.append(of_a_step(env, pause))
        env.close()
    rows = [
        [name, *(f"{each.total():,}" for each in counts)]
        for name, counts in (("BridgeVectorEnv", ours), ("AsyncVectorEnv", theirs))
    ]
    print_table(["Bytecodes in a step with five infos; processes", *map(str, CLIENTS)], rows)
    print_table(
        ["With 2 clients: file", "Function", "Bytecodes"],
        ([Path(file).name, function, count] for (file, function), count in ours[1].items()),
    )


if __name__ == "__main__":
    main()
