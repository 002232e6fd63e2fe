"""Pickles what a launcher sends to its clients, in parts that are loaded only when needed.

One part that cannot be loaded spoils no other. A large value is stored once, however many parts
hold it, and the training script's functions keep sharing their globals across parts.
"""

import contextlib
import io
import marshal
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from stepwire._errors import BridgeError
from stepwire.launch._trainer_state.modules import SCRIPT_NAMES

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LARGE = 1 << 16

# Gives an object's reduction, as `__reduce__` would, or NotImplemented.
Reducer = Callable[[Any], Any]


class Packer:
    """Owns the parts of one run, in the trainer."""

    def __init__(self, reducer: Reducer = lambda _: NotImplemented) -> None:
        self.parts: list[bytes] = []
        self.mentioned: set[str] = set()  # the words in the names of modules that the parts need
        self.seen: set[int] = set()  # the ids of what has been pickled
        self.refer: Callable[[Any], Any] = lambda _: None  # to what `Unpacker.fetch` can give
        self._reducer = reducer
        self._large: dict[int, tuple[int, Any]] = {}  # by id; the value is kept so that ids last

    def add(self, value: Any, names: Sequence[Any] = ()) -> int:
        """Returns the part's number. What `names` such as "__main__:Env" refer to goes along."""
        file = io.BytesIO()
        self.mention(*(name for name in names if isinstance(name, str) and ":" in name))
        with _script_by_value():
            _Pickler(file, self, self._reducer).dump((value, _named_in_script(names)))
        return self.add_bytes(file.getvalue())

    def add_bytes(self, data: bytes) -> int:
        self.parts.append(data)
        return len(self.parts) - 1

    def mention(self, *names: Any) -> None:
        self.mentioned.update(re.findall(r"\w+", " ".join(map(str, names))))

    def add_if_large(self, value: Any) -> int | None:
        kind = type(value)
        if kind is np.ndarray:
            if value.nbytes < LARGE or value.dtype.hasobject:
                return None
        elif kind not in (bytes, bytearray, str) or len(value) < LARGE:
            return None
        if id(value) not in self._large:
            self._large[id(value)] = self.add_bytes(pickle.dumps(value, -1)), value
        return self._large[id(value)][0]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one part, and tells the packer of the large values and the modules in it."""

    def __init__(self, file: io.BytesIO, packer: Packer, reducer: Reducer) -> None:
        super().__init__(file)
        self._packer, self._reducer = packer, reducer

    def persistent_id(self, value: Any) -> Any:
        self._packer.seen.add(id(value))
        return self._packer.refer(value) or self._packer.add_if_large(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            self._share_globals(value.__globals__)
        if isinstance(value, (type, FunctionType)):
            self._packer.mention(value.__module__)
        elif isinstance(value, ModuleType):
            self._packer.mention(value.__name__)
        elif isinstance(value, CodeType):
            self._packer.mention(*value.co_names)  # what it imports is among them
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop its file's name
        reduced = self._reducer(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced

    def _share_globals(self, names: dict[str, Any]) -> None:
        """cloudpickle would give the functions of each part globals of their own."""
        if names.get("__name__") in SCRIPT_NAMES and id(names) not in self.globals_ref:
            self.globals_ref[id(names)] = _SharedGlobals(names)


class _SharedGlobals:
    """Loads as the same dict in every part."""

    def __init__(self, names: dict[str, Any]) -> None:
        kept = names.keys() & {"__name__", "__package__", "__file__"}
        self._arguments = id(names), {name: names[name] for name in kept}

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_globals, self._arguments


def _shared_globals(key: int, names: dict[str, Any]) -> dict[str, Any]:
    """Named in a pickle, where `Unpacker` puts its own table's `setdefault` in its place."""
    return names


def _named_in_script(names: Iterable[Any]) -> dict[str, Any]:
    """A client has another `__main__`, so what is named in ours has to be sent itself."""
    script = sys.modules["__main__"]
    pairs = [name.split(":", 1) for name in names if isinstance(name, str) and ":" in name]
    return {
        name: getattr(script, name)
        for module, name in pairs
        if module in SCRIPT_NAMES and hasattr(script, name)
    }


@contextlib.contextmanager
def _script_by_value() -> Iterator[None]:
    """cloudpickle does this unasked only if the script's name is `__main__`."""
    script = sys.modules["__main__"]
    with contextlib.ExitStack() as stack:
        if script.__name__ == "__mp_main__":
            cloudpickle.register_pickle_by_value(script)
            stack.callback(cloudpickle.unregister_pickle_by_value, script)
        yield


class Unpacker:
    """Owns what a client has loaded from the parts, so that a later part does not undo it."""

    def __init__(self, parts: Sequence[bytes | memoryview], python: str = PYTHON) -> None:
        self.parts, self._python = parts, python
        self._large: dict[int, Any] = {}
        self.globals: dict[int, dict[str, Any]] = {}  # of the script, by their id in the trainer
        self.classes: list[type] = []  # those that have come by value, and so the functions
        self.functions: list[FunctionType] = []
        self.fetch: Callable[[Any], Any]  # set by whoever has set the packer's `refer`

    def load(self, part: int) -> Any:
        value, named = _Unpickler(io.BytesIO(self.parts[part]), self).load()
        vars(sys.modules["__main__"]).update(named)
        return value

    def load_large(self, part: int) -> Any:
        if part not in self._large:
            self._large[part] = pickle.loads(self.parts[part])
        return self._large[part]

    def find(self, module: str, name: str, find: Callable[[str, str], Any]) -> Any:
        if (module, name) == (__name__, _shared_globals.__name__):
            return self.globals.setdefault
        if not module.startswith(("cloudpickle.", "marshal")):
            return find(module, name)
        # Only what is sent by value needs cloudpickle, and another Python's bytecode crashes.
        if self._python != PYTHON:
            raise BridgeError(
                f"The env's factory is code for the trainer's Python {self._python}, and the "
                f"client has {PYTHON}. Give it the same version, or name the env as "
                "'module:factory'."
            )
        if name == "_class_setstate":
            return partial(self._fill_class_once, find(module, name))
        if name == "_function_setstate":
            return partial(self._fill_function_keeping_globals, find(module, name))
        return find(module, name)

    def _fill_class_once(self, fill: Callable[..., Any], cls: type, state: Any) -> None:
        if cls not in self.classes:
            self.classes.append(cls)
            fill(cls, state)

    def _fill_function_keeping_globals(self, fill: Any, function: Any, state: Any) -> None:
        before = dict(function.__globals__)
        fill(function, state)
        function.__globals__.update(before)
        self.functions.append(function)


class _Unpickler(pickle.Unpickler):
    """Reads one part, and asks the unpacker for what the parts share."""

    def __init__(self, file: io.BytesIO, unpacker: Unpacker) -> None:
        super().__init__(file)
        self._unpacker = unpacker

    def persistent_load(self, key: Any) -> Any:
        return (self._unpacker.load_large if type(key) is int else self._unpacker.fetch)(key)

    def find_class(self, module: str, name: str) -> Any:
        return self._unpacker.find(module, name, super().find_class)
