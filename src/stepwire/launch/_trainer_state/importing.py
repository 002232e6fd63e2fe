"""Lets a client act on a module at the moment that something imports it."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Is given a new module, and the function that runs the module's code, which it must call.
AroundImport = Callable[[ModuleType, Callable[[], None]], None]


def find_spec_after(finder: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """What the finders that follow this one on `sys.meta_path` find."""
    for later in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(later, "find_spec") and (spec := later.find_spec(name, path, target)):
            return spec
    return None


class ImportHooks:
    """Owns a hook for the first import of each of some modules."""

    def __init__(self, hooks: dict[str, AroundImport]) -> None:
        self._hooks = hooks

    def install(self) -> None:
        """The hooks of modules that are already imported run now."""
        sys.meta_path.insert(0, self)
        for name in [name for name in self._hooks if name in sys.modules]:
            self._hooks.pop(name)(sys.modules[name], lambda: None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        spec = find_spec_after(self, name, path, target)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, partial(self._run, name))  # type: ignore[assignment]
        return spec

    def _run(self, name: str, module: ModuleType, execute: Callable[[], None]) -> None:
        self._hooks.get(name, lambda *_: execute())(module, execute)
        self._hooks.pop(name, None)  # not before: an import that fails may be tried again


class _Loader:
    """Stands in for a module's loader until the module's code runs."""

    def __init__(self, loader: Any, around: AroundImport) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(module, partial(self._loader.exec_module, module))
