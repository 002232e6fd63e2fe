"""A look at each thing that an env holds, to tell in which of them two runs differ."""

import random
import reprlib
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from stepwire._audit.lab import watching
from stepwire._client.apis.inspecting import class_names
from stepwire._client.fingerprints.kinds import Unseen
from stepwire._client.fingerprints.taking import Fingerprinter

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


@dataclass(frozen=True)
class Attribute:
    """Or a class's value, or a module's."""

    digest: int | None  # None if it cannot be seen into
    text: str  # its value, if that is short, or the class of one that cannot be seen into
    is_generator: bool
    is_set: bool
    is_as_made: bool  # it is the same object as when the env was made


def attributes_of(fingerprinter: Fingerprinter, as_made: dict[str, Any]) -> dict[str, Attribute]:
    found: dict[str, Attribute] = {}
    # A look at a value can lead to more code, and so to more of a module's values.
    while values := {k: v for k, v in fingerprinter.values().items() if k not in found}:
        for name, value in values.items():
            if watching.is_a_clock(value):  # which another may be standing in for
                value = None
            is_set, digest, text = isinstance(value, (set, frozenset)), None, ""
            try:
                digest = fingerprinter.walk().digest(list(value) if is_set else value, {}, name)
            except Unseen:
                text = type(value).__name__
            if isinstance(value, (int, float, str, np.number)):
                text = str(value) if isinstance(value, np.number) else reprlib.repr(value)
            is_as_made = name in as_made and as_made[name] is value
            found[name] = Attribute(digest, text, _is_generator(value), is_set, is_as_made)
    return found


def _is_generator(value: Any) -> bool:
    """A space counts as one once it has been sampled."""
    if isinstance(value, gymnasium.Space):
        bits: Any = getattr(vars(value).get("_np_random"), "bit_generator", None)
        return bits is not None and str(bits.state) != str(type(bits)(bits.seed_seq).state)
    return isinstance(value, _GENERATORS) or "torch.Generator" in class_names(value)
