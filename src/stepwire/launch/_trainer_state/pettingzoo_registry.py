"""Gives a client the trainer's PettingZoo registries, which packages fill as they are imported."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from stepwire.launch._trainer_state.importing import ImportHooks
from stepwire.launch._trainer_state.packing import Packer, Unpacker

_MODULE = "pettingzoo.env_registry.registration"
_REGISTRIES = "aec_registry", "parallel_registry"


@dataclass(frozen=True)
class PackedPettingZoo:
    """Each entry as the number of a part, which a client loads when that id is asked for."""

    entries: dict[tuple[str, str], int]  # by registry and id

    @classmethod
    def pack(cls, packer: Packer) -> "PackedPettingZoo":
        entries = {}
        for name in _REGISTRIES:
            for key, spec in list(getattr(sys.modules.get(_MODULE), name, {}).items()):
                with contextlib.suppress(Exception):  # then the client's own imports must do it
                    entries[name, key] = packer.add(spec, [spec.entry_point])
        return cls(entries)

    def install(self, unpacker: Unpacker) -> None:
        def after_import(module: ModuleType, execute: Callable[[], None]) -> None:
            execute()
            find_spec = module.find_spec

            def find_with_the_trainers(registry: dict[str, Any], wanted: str) -> Any:
                for (name, key), part in self.entries.items():
                    if getattr(module, name) is registry and _is_version_of(key, wanted):
                        registry[key] = unpacker.load(part)
                return find_spec(registry, wanted)

            vars(module)["find_spec"] = find_with_the_trainers

        if self.entries:
            ImportHooks({_MODULE: after_import}).install()


def _is_version_of(key: str, wanted: str) -> bool:
    """An id is `name-v1`, and may be asked for as `name` or `name_v1` too."""
    return wanted.startswith(key.rpartition("-v")[0] or key)
