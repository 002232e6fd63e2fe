"""Checks the trainer's arguments, and puts them in their form on the wire."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.arrays import Array
from stepwire._wire.private_names import private_name


def check_mask(name: str, mask: Any, num_envs: int) -> Array:
    array: Array = np.asarray(mask)
    if array.dtype != bool or array.shape != (num_envs,):
        raise ValueError(
            f"{name} must be a bool array of shape ({num_envs},), not {array.dtype} {array.shape}"
        )
    return array


def check_slots(slots: Any, num_envs: int) -> list[int]:
    array = np.asarray(slots)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"slots must be a list of ints, not {array.dtype} {array.shape}")
    listed: list[int] = array.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < num_envs:
        raise ValueError(f"the slots are 0 to {num_envs - 1}, and {listed} names another")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{listed} names a slot twice")
    return listed


def pack_seeds(seeds: Any, num_envs: int) -> list[Any] | None:
    """One number stands for itself and those after it, as in Gymnasium."""
    if isinstance(seeds, Integral):
        seeds = range(int(seeds), int(seeds) + num_envs)
    if seeds is None:
        return None
    if not hasattr(seeds, "__len__") or len(seeds) != num_envs:
        raise ValueError(
            f"the seed must be an int, or a list with one for each of {num_envs} slots"
        )
    for seed in seeds:
        if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
            raise ValueError(f"a seed must be None or an int of at least 0, not {seed!r}")
    return [None if seed is None else values.PLAIN.pack(int(seed)) for seed in seeds]


def pack_value(name: str, value: Any, codec: values.Codec) -> Any:
    try:
        return codec.pack(value)
    except values.CannotTravel as error:
        advice = (
            "Send something that can."
            if codec.trusted
            else "Only Local's own clients take pickles, so use numbers, text, arrays, and lists "
            "or dicts of them."
        )
        raise TypeError(f"{name} cannot be sent: {error}. {advice}") from None


def check_options(options: Any, num_envs: int) -> Sequence[Any]:
    """One for each slot."""
    if options is None or isinstance(options, Mapping):
        return [options] * num_envs
    if not isinstance(options, Sequence) or len(options) != num_envs:
        raise ValueError(f"options must be a dict, or a list with one for each of {num_envs} slots")
    return options


def check_call(op: str, name: str, keywords: Iterable[Any]) -> None:
    if op not in m.CALL_OPS:
        raise ValueError(f"op must be one of {', '.join(m.CALL_OPS)}, not {op!r}")
    for what, text in [("an attribute's name", name), *(("a keyword", key) for key in keywords)]:
        if not isinstance(text, str):
            raise TypeError(f"{what} must be a str, not a {type(text).__name__}")
        if not m.is_unicode(text):
            raise ValueError(f"{what} must be valid Unicode, and {text!a} is not")


def check_reachable(op: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a client that is not trusted, and would refuse the call itself."""
    if private := private_name(op, name, args, kwargs):
        raise BridgeError(
            f"'{private}' begins with an underscore, so it is private, and only Local's own "
            "clients let it be reached. Give the env a public method or property for it."
        )
