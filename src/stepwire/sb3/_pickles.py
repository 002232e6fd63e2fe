"""Pickles that name the objects which the next run has too, and that never copy an env."""

import contextlib
import csv
import gc
import io
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from types import BuiltinMethodType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium
from stable_baselines3.common.vec_env import VecEnv
from xxhash import xxh3_64

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import _files

ENVS = gymnasium.Env, gymnasium.vector.VectorEnv, VecEnv
CSV_WRITER = type(csv.writer(io.StringIO()))
LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_CSV_OPTIONS = "delimiter doublequote escapechar lineterminator quotechar quoting".split()  # noqa: SIM905

Namer = Callable[[Any], Hashable | None]
Numbers = dict[int, tuple[int, Any]]  # each object of a pickle with its number there, by its id


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes `name_of(value)` in place of each value for which that is not None."""

    def __init__(self, file: Any, name_of: Namer | None = None) -> None:
        super().__init__(file, protocol=5)
        self._name_of = name_of

    def persistent_id(self, value: Any) -> Hashable | None:
        return self._name_of(value) if self._name_of else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ENVS):  # whose pickle may be only its constructor's arguments
            raise TypeError(f"the env {type(value).__name__} was not there when training started")
        if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":  # noqa: SIM102
            # A copy would be another class to isinstance, and would have globals of its own.
            if find("__main__", value.__qualname__) is value:
                copy = None
                with contextlib.suppress(Exception):
                    copy = cloudpickle.dumps(value)
                return _from_script, (value.__qualname__, copy)
        return super().reducer_override(value)


class ReopeningPickler(Pickler):
    """Also takes what a callback may open or start in the middle of a run."""

    def reducer_override(self, value: Any) -> Any:
        if value is sys.stdout or value is sys.stderr:
            return find, ("sys", "stdout" if value is sys.stdout else "stderr")
        if _files.is_file(value):
            return _files.reopen_file, (_files.save_file(value),)
        if _files.is_writer(value):
            return _files.reopen_writer, (_files.save_writer(value),)
        if isinstance(value, CSV_WRITER):  # which has no attribute for its file
            options = {name: getattr(value.dialect, name) for name in _CSV_OPTIONS}
            for each in gc.get_referents(value):
                if isinstance(each, BuiltinMethodType):
                    return _csv_writer, (each.__self__, options)
        if type(value) in LOCKS:
            return _lock, (list(LOCKS).index(type(value)),)
        if isinstance(value, threading.Thread):
            return _finished_thread, ()
        return super().reducer_override(value)


def find(module: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError):
        return None


def _from_script(name: str, copy: bytes | None) -> Any:
    if (found := find("__main__", name)) is None and copy is None:
        raise AttributeError(f"the script does not define {name}")
    return pickle.loads(copy) if found is None and copy else found


def _csv_writer(file: Any, options: dict[str, Any]) -> Any:
    return csv.writer(file, **options)


def _lock(kind: int) -> object:
    return list(LOCKS.values())[kind]()


def _finished_thread() -> threading.Thread:
    thread = threading.Thread()
    thread.start()
    thread.join()
    return thread


def dumps(value: object, name_of: Namer | None = None) -> bytes:
    Pickler(file := io.BytesIO(), name_of).dump(value)
    return file.getvalue()


def digest(value: object, name_of: Namer | None = None) -> int:
    """Tells whether a value has changed within one process. It copies no large array."""
    hasher = xxh3_64()
    Pickler(SimpleNamespace(write=hasher.update), name_of).dump(value)
    return hasher.intdigest()


def dump_parts(
    whole: object, parts: Mapping[str, Any], name_of: Namer, advice: str, kind: type[Pickler]
) -> tuple[bytes, Numbers]:
    """Pickles `whole`. If that fails, the error names the one of `parts` that is at fault."""
    pickler = kind(file := io.BytesIO(), name_of)
    try:
        pickler.dump(whole)
    except Exception as error:  # a class's own __reduce__ may raise anything
        for path, part in parts.items():
            try:
                kind(io.BytesIO(), name_of).dump(part)
            except Exception as reason:
                raise cannot_save(path, reason, advice) from reason
        raise cannot_save("its state", error, advice) from error
    return file.getvalue(), pickler.memo.copy()


def cannot_save(path: str, reason: object, advice: str) -> BridgeError:
    return BridgeError(
        f"The run cannot be saved because of {printable(path)}: {printable(reason)}. {advice}"
    )


def load(data: bytes, named: Callable[[Any], Any]) -> tuple[Any, dict[int, Any]]:
    """The value, and its objects by the numbers that `dump_parts` gave them."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return named(name)

    unpickler = Unpickler(io.BytesIO(data))
    try:
        return unpickler.load(), unpickler.memo.copy()
    except (ImportError, AttributeError) as error:
        raise BridgeError(
            f"The checkpoint needs code that is missing here: {printable(error)}. Use the script "
            "and the packages that the saved run had."
        ) from error
