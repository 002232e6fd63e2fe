"""The global generators of Python, numpy and torch."""

import sys
from typing import Any

# By module: the functions that read a generator's state, set it, and seed it.
FUNCTIONS = {
    "random": ("getstate", "setstate", "seed"),
    "numpy.random": ("get_state", "set_state", "seed"),
    "torch": ("get_rng_state", "set_rng_state", "manual_seed"),
}


def states() -> dict[str, Any]:
    """Of those that are imported. torch's is an array, so that it can be had without torch."""
    found = {}
    for name, (read, _, _) in FUNCTIONS.items():
        if function := getattr(sys.modules.get(name), read, None):
            found[name] = function(legacy=False) if name == "numpy.random" else function()
    return {name: state.numpy() if name == "torch" else state for name, state in found.items()}


def torch_is_seeded() -> bool:
    """By the user. The seed that torch takes by itself has 64 bits, as have those that we give."""
    return "torch" in sys.modules and sys.modules["torch"].initial_seed() < 1 << 32


def set_state(name: str, state: Any) -> None:
    module = sys.modules[name]
    getattr(module, FUNCTIONS[name][1])(module.from_numpy(state) if name == "torch" else state)
