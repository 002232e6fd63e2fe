"""Keeps what callbacks do to the training envs as they start from being done twice.

A resumed run starts its callbacks again, since they may open files or connections. The checkpoint
has repeated their calls to the envs by then, so these get an answer and go no further. The answers
decide nothing, because the callbacks and the model get their saved state afterwards.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stepwire.sb3._vec_env import BridgeVecEnv

Answers = dict[str, list[Any]]  # the results of each of the envs' methods, in order


@contextlib.contextmanager
def _shadowed(bridge: BridgeVecEnv, **methods: Callable[..., Any]) -> Iterator[None]:
    def shadow(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        # A callback may keep this function, and call it when the start is over.
        return lambda *args, **kwargs: methods.get(name, real)(*args, **kwargs)

    earlier = {name: vars(bridge)[name] for name in methods if name in vars(bridge)}
    vars(bridge).update({name: shadow(name, getattr(bridge, name)) for name in methods})
    try:
        yield
    finally:
        for name in methods:
            delattr(bridge, name)
        vars(bridge).update(earlier)
        methods.clear()


def noting(bridge: BridgeVecEnv, answers: Answers) -> contextlib.AbstractContextManager[None]:
    real = bridge.env_method

    def env_method(method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = real(method_name, *args, **kwargs)
        answers.setdefault(method_name, []).append(copy.deepcopy(results))
        return results

    return _shadowed(bridge, env_method=env_method)


def answering(
    bridge: BridgeVecEnv, answers: Answers, observations: Any
) -> contextlib.AbstractContextManager[None]:
    left = {name: iter(copy.deepcopy(results)) for name, results in answers.items()}

    def env_method(method_name: str, *_: Any, indices: Any = None, **__: Any) -> list[Any]:
        return next(left.get(method_name, iter(())), [None] * len(bridge._slots(indices)))

    def step_wait() -> Any:
        """Every episode ends, so that an evaluation does too."""
        count = bridge.num_envs
        infos = [{"episode": {"r": 0.0, "l": 1, "t": 0.0}} for _ in range(count)]
        return copy.deepcopy(observations), np.zeros(count, np.float32), np.ones(count, bool), infos

    return _shadowed(
        bridge,
        env_method=env_method,
        set_attr=lambda *_, **__: None,
        reset=lambda: copy.deepcopy(observations),
        step_async=lambda actions: None,
        step_wait=step_wait,
    )
