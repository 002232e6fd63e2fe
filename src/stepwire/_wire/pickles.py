"""Pickles between a trainer and the children that its own `Local` has started.

This is the only code that unpickles anything from a link. `Codec` calls it only for a peer that has
proved to be such a child, or its parent.

The proof is of a secret that the trainer makes for each run. It reaches the children in a file that
has no name, and appears in no variable, command line or message.
"""

import io
import pickle
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    data: bytes = cloudpickle.dumps(value)
    return data


def loads(data: bytes) -> Any:
    return _Unpickler(data).load()


class _Unpickler(pickle.Unpickler):
    """Leaves this process's own classes as they are.

    A class from the training script travels with its methods and attributes. cloudpickle finds the
    original again, so that `isinstance` holds, but would then write the copies over it.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._own_classes = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate" or not module.startswith("cloudpickle"):
            return found
        return lambda kind, state: kind if kind in self._own_classes else found(kind, state)
