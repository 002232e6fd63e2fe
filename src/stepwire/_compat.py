"""Everything that differs between the versions of Gymnasium, and of numpy."""

import platform
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

OLD = gymnasium.__version__.startswith("0.")

FINAL_OBS = "final_observation" if OLD else "final_obs"
STOCK_MODE = "same_step" if OLD else "next_step"  # of a vector env that is given none
NESTED_INFOS = not OLD  # whether a vector env batches the dicts and arrays inside an info
OneOf: Any = getattr(spaces, "OneOf", ())  # isinstance(x, ()) is false
VectorWrapper: Any = getattr(gymnasium.vector, "VectorEnvWrapper" if OLD else "VectorWrapper")
# Since 1.1, which also taught its vector envs `reset_mask`.
AutoresetMode: Any = getattr(gymnasium.vector, "AutoresetMode", None)

_MODES = {"samestep": "same_step", "nextstep": "next_step", "disabled": "disabled"}


def runs_on() -> dict[str, str]:
    """What an env's bytes can depend on in this process, besides the env's own code."""
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "numpy": np.__version__,
        "gymnasium": gymnasium.__version__,
    }


def mode_name(mode: object) -> str:
    """An AutoresetMode, its value or its name, as 'same_step', 'next_step' or 'disabled'."""
    name = _MODES.get(str(getattr(mode, "value", mode)).lower().replace("_", ""))
    if name is None:
        raise ValueError(f"autoreset_mode must be SAME_STEP, NEXT_STEP or DISABLED, not {mode!r}")
    return name


def mode_value(name: str) -> Any:
    """What `metadata["autoreset_mode"]` holds for a mode."""
    return AutoresetMode[name.upper()] if AutoresetMode else name


def mode_of(env: Any) -> str | None:
    """A vector env's autoreset mode, if it names one or Gymnasium's version leaves no choice."""
    inner, metadata = getattr(env, "unwrapped", env), getattr(env, "metadata", None) or {}
    # Before 1.4, vector envs wrote their mode into metadata that instances share.
    if mode := getattr(inner, "autoreset_mode", metadata.get("autoreset_mode")):
        return mode_name(mode)
    vector = gymnasium.vector
    stock = vector.VectorEnv if OLD else (vector.SyncVectorEnv, vector.AsyncVectorEnv)
    return STOCK_MODE if isinstance(inner, stock) else None


def init_vector_env(env: Any, num_envs: int, observation_space: Any, action_space: Any) -> None:
    """Give a VectorEnv its size and spaces."""
    if OLD:
        base: Any = gymnasium.vector.VectorEnv
        base.__init__(env, num_envs, observation_space, action_space)
        # A VectorEnvWrapper passes these two to both halves of a reset.
        wait = env.reset_wait
        env.reset_wait = lambda timeout=None, seed=None, options=None: wait(timeout)
        return
    env.num_envs = num_envs
    env.single_observation_space, env.single_action_space = observation_space, action_space
    env.observation_space = gymnasium.vector.utils.batch_space(observation_space, num_envs)
    env.action_space = gymnasium.vector.utils.batch_space(action_space, num_envs)


def batch_differing(each: Sequence[Any]) -> Any:
    """The batched space of slots whose bounds differ. 0.29 has only the first slot's."""
    utils: Any = gymnasium.vector.utils
    return (
        utils.batch_space(each[0], len(each)) if OLD else utils.batch_differing_spaces(list(each))
    )


def discrete(n: int, start: int, dtype: np.dtype[Any]) -> spaces.Space[Any]:
    """Discrete took no dtype before 1.2."""
    extra: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype.type}
    return spaces.Discrete(n, start=start, **extra)


def workers_have(env: Any, name: str) -> list[bool] | None:
    """Whether each env of an AsyncVectorEnv has the attribute. 0.29 has no safe way to ask."""
    return None if OLD else list(env.call("has_wrapper_attr", name))


def set_seed_sequence(bits: Any, sequence: np.random.SeedSequence) -> None:
    """In place, and without changing its state. Before numpy 2, only the constructor can."""
    state = bits.state
    if np.__version__.startswith("1."):
        bits.__init__(sequence)
        bits.state = state
    else:
        bits.__setstate__((state, sequence))


def running_mean_std(shape: tuple[int, ...]) -> Any:
    module = import_module(f"gymnasium.wrappers.{'normalize' if OLD else 'utils'}")
    return module.RunningMeanStd(shape=shape)
