"""Notices when envs that share a process seed a global generator, and so draw from one stream."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from stepwire._client.making import EnvSource, Factory, find_factory
from stepwire._client.serving.own_generators import OwnGenerators

_SEEDERS = (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed"))


class SeedingWatch:
    """Owns the wrappers around the seeding functions, which it removes at the first call.

    A generator's state would not do instead: it cannot tell a seed from a draw.
    """

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._wrapped: dict[tuple[str, str], tuple[Any, Any]] = {}  # the original, and ours
        self._seeder = ""
        self._made = 0
        self._over = False

    def watching(self, source: EnvSource) -> EnvSource:
        """The same envs, made under watch."""
        self._wrap_imported()
        source = find_factory(source) if isinstance(source, str) else source
        if callable(source):
            return functools.partial(self._make, source)
        return [functools.partial(self._make, factory) for factory in source]

    def _make(self, factory: Factory, /, **kwargs: Any) -> Any:
        self._wrap_imported()
        env = factory(**kwargs)
        self._wrap_imported()
        self._made += 1
        if isinstance(env, gymnasium.vector.VectorEnv):  # its envs share a process anywhere
            self._unwrap()
        self._tell_if_shared()
        return env

    def _wrap_imported(self) -> None:
        for module, name in _SEEDERS:
            original = getattr(sys.modules.get(module), name, None)
            if original and not self._over and (module, name) not in self._wrapped:
                wrapper = self._wrapper(module, name, original)
                self._wrapped[module, name] = original, wrapper
                setattr(sys.modules[module], name, wrapper)

    def _wrapper(self, module: str, name: str, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            is_shared = not (self._over or OwnGenerators.in_use)
            if is_shared and any(each is not None for each in (*args, *kwargs.values())):
                self._seeder = f"{module}.{name}"
                self._unwrap()
                self._tell_if_shared()
            return original(*args, **kwargs)

        seed.__module__, seed.__qualname__ = module, name  # by which pickle looks it up
        return seed

    def _unwrap(self) -> None:
        self._over = True
        for (module, name), (original, wrapper) in self._wrapped.items():
            if getattr(sys.modules[module], name) is wrapper:
                setattr(sys.modules[module], name, original)

    def _tell_if_shared(self) -> None:
        if self._seeder and self._made > 1:
            self._tell(self._seeder)
