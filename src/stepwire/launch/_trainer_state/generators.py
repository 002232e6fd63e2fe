"""The global generators of Python, numpy and torch, of which each client needs its own.

If the trainer has seeded numpy or torch, the first client goes on from the trainer's very state.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

from stepwire._client.saving.global_generators import FUNCTIONS, set_state, states, torch_is_seeded
from stepwire.launch._trainer_state.importing import ImportHooks

_runs = itertools.count(1)
_first_states: dict[str, Any] = {}  # in a client, as it was given them


@contextlib.contextmanager
def keeping_generators() -> Iterator[Callable[[], bool]]:
    """Takes back the block's seeds and draws. It gets a function that tells if there were any."""
    before = states()
    try:
        yield lambda: pickle.dumps(before) != pickle.dumps({n: states()[n] for n in before})
    finally:
        for name, state in (_first_states | before).items():  # it may have imported one
            set_state(name, state)


class Generators:
    """The trainer's states, from which each client's are derived. So a seeded run repeats."""

    def __init__(self) -> None:
        self._states = states()
        self._seeded = {
            # `np.random.seed` takes the sequence away.
            "numpy.random": np.random.get_bit_generator().seed_seq is None,  # type: ignore[attr-defined]
            "torch": torch_is_seeded(),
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
        getattr(module, FUNCTIONS[name][2])(seed)  # for torch, that of each GPU too
        if seeded and not first_slot:  # a lone client then draws what the trainer would have
            set_state(name, state)
        _first_states[name] = states()[name]
