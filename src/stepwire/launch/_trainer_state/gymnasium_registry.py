"""Gives a client the trainer's Gymnasium registry.

An id can be built at run time, so every entry is sent. A client loads one only when it is used, so
an entry that the env does not need imports nothing there, and cannot fail.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from stepwire._errors import BridgeError
from stepwire.launch._trainer_state.modules import SCRIPT_NAMES
from stepwire.launch._trainer_state.packing import Packer, Unpacker
from stepwire.launch._trainer_state.pettingzoo_registry import PackedPettingZoo


@dataclass(frozen=True)
class _Unsent:
    """An entry that could not be pickled."""

    reason: str
    module: str  # its entry point's, whose import may register it again


@dataclass(frozen=True)
class PackedRegistry:
    """The trainer's registry, as numbers of parts."""

    entries: dict[str, int | _Unsent]
    imported: frozenset[str]  # the trainer's modules, whose registrations are in `entries`
    pettingzoo: PackedPettingZoo

    @classmethod
    def pack(cls, packer: Packer) -> "PackedRegistry":
        entries = {key: _pack(spec, packer) for key, spec in list(gymnasium.registry.items())}
        imported = frozenset(sys.modules.copy()) - set(SCRIPT_NAMES)
        return cls(entries, imported, PackedPettingZoo.pack(packer))

    def install(self, unpacker: Unpacker) -> None:
        """Make it this process's registry."""
        self.pettingzoo.install(unpacker)
        specs = {key: _LazySpec(key, entry, unpacker) for key, entry in self.entries.items()}
        gymnasium.registry.clear()
        gymnasium.registry.update(specs)
        sent = {key: specs[key] for key, entry in self.entries.items() if isinstance(entry, int)}
        register = _keeping(sent, self.imported, registration.register)
        for module in (gymnasium, gymnasium.envs, registration):
            vars(module)["register"] = register


def _pack(spec: EnvSpec, packer: Packer) -> int | _Unsent:
    try:
        wrappers = [wrapper.entry_point for wrapper in spec.additional_wrappers]
        return packer.add(spec, [spec.entry_point, spec.vector_entry_point, *wrappers])
    except Exception as error:
        point = getattr(spec, "entry_point", None)
        module = point.split(":")[0] if isinstance(point, str) else getattr(point, "__module__", "")
        return _Unsent(str(error), module)


def _keeping(
    sent: dict[str, Any], imported: frozenset[str], register: Callable[..., None]
) -> Callable[..., None]:
    """A `register` with which an import that the trainer has done too changes no entry.

    The trainer may have changed the entry since. A factory's own call counts, as in-process.
    """

    @functools.wraps(register)
    def keeping(*args: Any, **kwargs: Any) -> None:
        importing = (
            frame.f_globals.get("__name__")
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_code.co_name == "<module>"
        )
        if next(importing, None) not in imported:
            return register(*args, **kwargs)
        before = sent | {key: spec for key, spec in gymnasium.registry.items() if key in sent}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment ")
            register(*args, **kwargs)
        return gymnasium.registry.update(before)

    return keeping


class _LazySpec(EnvSpec):
    """Has only what a search of the registry reads. Any other use turns it into the real entry."""

    def __init__(self, key: str, entry: int | _Unsent, unpacker: Unpacker) -> None:
        self.id, self._source = key, (entry, unpacker)
        self.__post_init__()

    def load(self) -> EnvSpec:
        try:
            spec = self._find(*self._source)
        except Exception as error:
            # Not raised yet: some packages read every entry, to find their own.
            spec = EnvSpec(self.id, functools.partial(_refuse, self.id, str(error)))
        del self._source
        self.__dict__ = vars(spec) | vars(self)  # a factory may have set a field already
        self.__class__ = type(spec)
        return self

    def _find(self, entry: int | _Unsent, unpacker: Unpacker) -> Any:
        if isinstance(entry, int):
            return unpacker.load(entry)
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(entry.module)
        if gymnasium.registry.get(self.id, self) is self:
            raise BridgeError(entry.reason)
        return gymnasium.registry[self.id]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.load().__reduce_ex__(protocol)


class _LoadOnRead:
    """Stands for one field of a `_LazySpec`, and loads the real entry when it is read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, spec: _LazySpec | None, owner: type) -> Any:
        return self if spec is None else getattr(spec.load(), self._name)


for _field in dataclasses.fields(EnvSpec):
    setattr(_LazySpec, _field.name, _LoadOnRead(_field.name))


def _refuse(key: str, reason: str, /, **kwargs: Any) -> NoReturn:
    raise BridgeError(
        f"What the trainer registered as '{key}' cannot be sent to a client: {reason.rstrip('.')}. "
        "Register it in the factory, or in the module of its entry point."
    )
