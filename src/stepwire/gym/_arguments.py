"""Reads a vector env's arguments as `AsyncVectorEnv` does, and raises its classes of error."""

from collections.abc import Sized
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import iterate

from stepwire._slot_arguments import check_mask, pack_seeds
from stepwire._wire.layout import Layout


class WrongType(TypeError, ValueError):
    """Gymnasium raises the first for such an argument, and a `BridgeServer` the second."""


class WrongSeed(gymnasium.error.Error, ValueError):
    """Likewise."""


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, (Integral, np.bool_)) and value is not None:
            raise TypeError(
                f"{name} must be True or False, not {value!r}. The arguments are in the order of "
                "Gymnasium 1's AsyncVectorEnv, so give those of any other class by name."
            )


def check_worker(worker: object) -> None:
    if worker not in (None, getattr(gymnasium.vector.async_vector_env, "_async_worker", None)):
        raise ValueError(
            "A custom `worker` cannot be run, since it would speak AsyncVectorEnv's messages and "
            "not the bridge's. Put what it adds into a gymnasium.Wrapper, in the env's factory."
        )


def check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"both parts of observation_mode must be spaces, not {mode!r}")
    elif mode not in ("same", "different"):
        raise ValueError(
            "observation_mode must be 'same', 'different', or a tuple of the batched and the "
            f"single space, not {mode!r}"
        )


def check_max_concurrency(count: object) -> None:
    if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
        raise ValueError(f"max_concurrency must be None or an int of at least 1, not {count!r}")


def check_seed(seed: Any, num_envs: int) -> None:
    try:
        pack_seeds(seed, num_envs)
    except ValueError as error:
        if not isinstance(seed, (Integral, Sized)):
            raise WrongType(*error.args) from None
        if isinstance(seed, Integral) or len(seed) == num_envs:
            raise WrongSeed(*error.args) from None
        raise


def split_reset_mask(options: Any, num_envs: int) -> tuple[Any, Any]:
    """The options for the envs, and the mask or None. The trainer's dict is left as it is."""
    if not isinstance(options, dict) or "reset_mask" not in options:
        return options, None
    options = dict(options)
    mask = options.pop("reset_mask")
    try:
        return options, None if mask is None else check_mask("the reset mask", mask, num_envs)
    except ValueError as error:
        if isinstance(mask, np.ndarray) and mask.shape != (num_envs,):
            raise
        raise WrongType(*error.args) from None


def read_actions(actions: Any, batched: Space[Any], single: Space[Any], refusal: ValueError) -> Any:
    """Actions that the server has refused, such as an iterator, in the form that it takes."""
    try:
        return Layout(single, "action").batch(list(iterate(batched, actions)))
    except TypeError:
        raise WrongType(*refusal.args) from None
    except Exception:
        raise refusal from None
