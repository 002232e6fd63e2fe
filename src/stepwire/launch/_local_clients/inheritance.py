"""What `multiprocessing` hands its children, taken in the trainer and put in place in a client.

The one thing left out is the training script, which a client never runs: it needs no guard.
"""

import contextlib
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from multiprocessing import context, process, reduction, resource_tracker, spawn, util
from typing import Any

import numpy as np

from stepwire._processes.command_lines import interpreter_flags

# Any number would do. A fixed one also lets a run be repeated, or resumed, by another trainer.
_HASH_SEED = "1"
# Others register there too. torch's reducer would make every tensor shared, where it is copied.
_SHARING_MODULES = {f"multiprocessing.{name}" for name in ("connection", "heap", "sharedctypes")}


def flags_and_variables() -> tuple[list[str], dict[str, str]]:
    """To start Python as the trainer was started, and with the same hash seed every time."""
    flags, variables = interpreter_flags(), dict(os.environ)
    seed = variables.get("PYTHONHASHSEED", "")
    if sys.flags.ignore_environment:
        # With -E or -I it would ignore the seed as well, so their effect is had without them.
        isolating = ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
        flags = [new for old in flags for new in {"-E": [], "-I": isolating}.get(old, [old])]
        variables = {name: text for name, text in variables.items() if not _is_pythons(name)}
    return flags, variables | {"PYTHONHASHSEED": seed if seed.isdigit() else _HASH_SEED}


def _is_pythons(variable: str) -> bool:
    return variable.startswith("PYTHON")


class Descriptors:
    """Owns the copies of descriptors that a run's clients inherit, replacements included.

    To `multiprocessing` it is the Popen that is spawning, which lets a Queue or Lock be pickled.
    """

    def __init__(self) -> None:
        self.inherited: list[int] = []
        self._copies: dict[int, int] = {}
        self._kept: list[Any] = []  # a Lock or Value is freed with the trainer's last reference
        self._closing = contextlib.ExitStack()

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            yield
        finally:
            context.set_spawning_popen(None)

    def duplicate_for_child(self, descriptor: int) -> int:
        if sys.platform == "win32":
            raise TypeError("on Windows a client inherits no handles, so use a Manager's objects")
        if descriptor not in self._copies:  # what holds it may be pickled a second time
            self._copies[descriptor] = copy = os.dup(descriptor)
            self.inherited.append(copy)
            self._closing.callback(os.close, copy)
        return self._copies[descriptor]

    class DupFd:
        def __init__(self, descriptor: int) -> None:
            self._descriptor = descriptor

        def detach(self) -> int:
            return os.dup(self._descriptor)

    def reduce(self, value: Any) -> Any:
        """Share what `multiprocessing` would share. cloudpickle alone would copy it, or fail."""
        kind = type(value)
        if str(kind.__module__).startswith("multiprocessing."):
            self._kept.append(value)
            lock = vars(value).get("_semlock") if hasattr(kind, "_make_methods") else None
            if lock is not None and lock.name is None and sys.platform != "win32":
                raise TypeError(
                    "it holds a Queue, Value, Lock or the like that only a fork can inherit. Take "
                    "that from multiprocessing.get_context('spawn'), or pass start_method='fork'"
                )
        reducer = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
        module = getattr(reducer, "__module__", None)
        if module == "multiprocessing.sharedctypes" and not hasattr(value, "_wrapper"):
            return NotImplemented  # an ordinary ctypes value, of a type that is also shared
        if module in _SHARING_MODULES or (reducer and kind.__module__ == "socket"):
            return reducer(value)
        return NotImplemented

    def sentinel(self) -> int | None:
        """A descriptor that becomes readable in a client when the trainer has gone."""
        if sys.platform == "win32":
            return None
        reading, self._writing = os.pipe()
        self.inherited.append(reading)
        for end in (reading, self._writing):
            self._closing.callback(os.close, end)
        return reading

    def close_trainers_end(self) -> None:
        """In a fork of the trainer, which would keep the sentinel from becoming readable."""
        os.close(self._writing)

    def close(self) -> None:
        self._closing.close()
        self._kept.clear()


class ProcessSettings:
    """The trainer's process-wide settings, as they were when the run began."""

    def __init__(self, descriptors: Descriptors) -> None:
        # Not spawn.get_preparation_data, which fixes the start method in the trainer.
        self._preparation = {
            "sys_argv": list(sys.argv),
            "orig_dir": process.ORIGINAL_DIR,  # type: ignore[attr-defined]
            "start_method": multiprocessing.get_start_method(allow_none=True),
            "log_to_stderr": util._log_to_stderr,  # type: ignore[attr-defined]
        }
        if logger := util._logger:  # type: ignore[attr-defined]
            self._preparation["log_level"] = logger.getEffectiveLevel()
        self._variables = {name: text for name, text in os.environ.items() if _is_pythons(name)}
        loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        self._levels = {
            each.name: each.level
            for each in loggers
            if isinstance(each, logging.Logger) and each.level
        }
        self._disabled = logging.root.manager.disable
        # Categories go by name: a class would import its package, such as torch, in every client.
        self._filters: list[Any] = [
            (action, message, (category.__module__, category.__name__), *rest)
            for action, message, given, *rest in warnings.filters
            for category in (given if isinstance(given, tuple) else [given])
        ]
        self._float_errors: Any = {k: v for k, v in np.geterr().items() if v not in ("call", "log")}
        self._recursion_limit = sys.getrecursionlimit()
        # With a tracker of its own, a client would unlink the trainer's SharedMemory as it ends.
        tracker = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        self._tracker = tracker and descriptors.duplicate_for_child(tracker)
        self._inherited = list(descriptors.inherited)

    def install(self) -> None:
        spawn.prepare(self._preparation)
        if "" in sys.path and (first := self._preparation["orig_dir"]) not in (None, os.getcwd()):
            sys.path.insert(sys.path.index(""), first)  # the trainer has changed folder since
        del os.environ["PYTHONHASHSEED"]  # it has done its work, and is not for an env's children
        os.environ.update(self._variables)
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self._disabled)
        self._filter_warnings()
        np.seterr(**self._float_errors)
        sys.setrecursionlimit(self._recursion_limit)
        resource_tracker._resource_tracker._fd = self._tracker  # type: ignore[attr-defined]
        for descriptor in self._inherited:
            os.set_inheritable(descriptor, False)

    def _filter_warnings(self) -> None:
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self._filters:
            if category := getattr(sys.modules.get(module), name, None):
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
