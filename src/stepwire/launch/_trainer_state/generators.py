"""The global generators of Python, numpy and torch, of which each client needs its own."""

import contextlib
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

from stepwire.launch._trainer_state.importing import ImportHooks

# By module: the functions that read a generator's state, set it, and seed it.
_GENERATORS = {
    "random": ("getstate", "setstate", "seed"),
    "numpy.random": ("get_state", "set_state", "seed"),
    "torch": ("get_rng_state", "set_rng_state", "manual_seed"),
}
_runs = itertools.count(1)
_first_states: dict[str, Any] = {}  # in a client, as it was given them


def _states() -> dict[str, Any]:
    """Of those that are imported. torch's is an array, so that it can be had without torch."""
    states = {}
    for name, (read, _, _) in _GENERATORS.items():
        if function := getattr(sys.modules.get(name), read, None):
            states[name] = function(legacy=False) if name == "numpy.random" else function()
    return {name: state.numpy() if name == "torch" else state for name, state in states.items()}


def _set_state(name: str, state: Any) -> None:
    module = sys.modules[name]
    getattr(module, _GENERATORS[name][1])(module.from_numpy(state) if name == "torch" else state)


@contextlib.contextmanager
def keeping_generators() -> Iterator[Callable[[], bool]]:
    """Takes back the block's seeds and draws. It gets a function that tells if there were any."""
    before = _states()
    try:
        yield lambda: pickle.dumps(before) != pickle.dumps({n: _states()[n] for n in before})
    finally:
        for name, state in (_first_states | before).items():  # it may have imported one
            _set_state(name, state)


class Generators:
    """The trainer's states, from which each client's are derived. So a seeded run repeats."""

    def __init__(self) -> None:
        self._states, torch = _states(), sys.modules.get("torch")
        self._seeded = {
            # `np.random.seed` takes the sequence away, and torch's own seed has 64 bits.
            "numpy.random": np.random.get_bit_generator().seed_seq is None,  # type: ignore[attr-defined]
            "torch": bool(torch and torch.initial_seed() < 1 << 32),
        }
        self._run = next(_runs)  # two runs that nobody has seeded must differ

    def install(self, first_slot: int) -> None:
        ImportHooks({name: partial(self._seed, first_slot) for name in self._states}).install()

    def _seed(self, first_slot: int, module: ModuleType, execute: Callable[[], None]) -> None:
        execute()
        name = module.__name__
        state, seeded = self._states[name], self._seeded.get(name)
        origin = pickle.dumps((state, first_slot, 0 if seeded else self._run))
        digest = xxhash.xxh3_64_intdigest(origin)
        seed = divmod(digest, 1 << 32) if name == "numpy.random" else digest
        getattr(module, _GENERATORS[name][2])(seed)  # for torch, that of each GPU too
        if seeded and not first_slot:  # a lone client then draws what the trainer would have
            _set_state(name, state)
        _first_states[name] = _states()[name]
