"""Tells the modules whose values are carried from libraries, and names what libraries hold."""

import functools
import importlib
import os
import sys
import sysconfig
from collections.abc import Container
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

SCRIPT_NAMES = ("__main__", "__mp_main__")  # the second, in a trainer that was spawned
# These hold registries, whose entries are sent one by one, so that a client loads only its own.
_REGISTRIES = {"gymnasium.envs.registration", "pettingzoo.env_registry.registration"}


def imported() -> dict[str, dict[str, Any]]:
    """Each module's globals, in the order that their imports ended. The script is left out."""
    return {
        name: object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
        for name, module in sys.modules.copy().items()
        if name not in SCRIPT_NAMES and issubclass(type(module), ModuleType)
    }


def _from_source() -> dict[str, str]:
    """The file of each module that was made by running one."""
    files = {
        name: str(names.get("__file__"))
        for name, names in imported().items()
        if names.get("__name__") == name and names.get("__spec__")
    }
    return {name: file for name, file in files.items() if file.endswith(".py")}


def own_modules() -> set[str]:
    """Those outside the standard library and `site-packages`."""
    installed: tuple[str, ...]
    installed = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[2]) + os.sep)
    # `pip install --target` makes a folder of libraries under any name.
    targets = [folder for folder in sys.path[1:] if any(Path(folder).glob("*.dist-info"))]
    installed += tuple(os.path.abspath(folder) + os.sep for folder in targets)
    return {
        name
        for name, file in _from_source().items()
        if not file.startswith(installed)
        and {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    }


def env_modules() -> set[str]:
    """Those of the packages that define an env or a wrapper."""
    packages = _env_packages() - {"stepwire", *sys.stdlib_module_names}
    return {name for name in _from_source() if name.partition(".")[0] in packages} - _REGISTRIES


def _env_packages() -> set[str]:
    """An env is known by its methods, since many have no base class of Gymnasium's."""
    homes = [str(getattr(spec, "entry_point", "")) for spec in list(gymnasium.registry.values())]
    classes: list[type] = [object]
    for kind in classes:
        below: list[type] = type.__subclasses__(kind)
        classes += [each for each in below if each.__base__ is kind]
    steppers = [kind for kind in classes if "step" in vars(kind)]
    for kind in steppers:
        steppers += type.__subclasses__(kind)
        names = {name for base in kind.__mro__ for name in vars(base)}
        if "reset" in names and names & {"render", "close", "action_space", "action_spec"}:
            homes.append(str(kind.__module__))
    return {home.replace(":", ".").partition(".")[0] for home in homes}


def look_up(module: str, name: str, imports: bool = True) -> Any:
    found = importlib.import_module(module) if imports else sys.modules[module]
    return functools.reduce(getattr, filter(None, name.split(".")), found)


def is_at(module: Any, name: Any, value: Any) -> bool:
    try:
        return look_up(module, name, imports=False) is value
    except Exception:  # a `__getattr__` may raise anything
        return False


class LibraryGlobals:
    """Owns, for each object that is some module's global, the first module that had it.

    A library's object is never copied or changed. A copy of `random.random`, say, would have a
    generator that `random.seed` does not reach.
    """

    def __init__(self, carried: Container[str]) -> None:
        self._carried = carried
        self._holders: dict[int, str] = {}
        self._count = 0  # of all modules, at the last update
        self._modules: dict[str, dict[str, Any]] = {}

    def update(self) -> None:
        if len(sys.modules) == self._count:
            return
        self._count = len(sys.modules)
        for module, names in imported().items():
            if module not in self._modules:
                self._modules[module] = names = names.copy()  # which keeps the ids alive
                names.pop("_", None)  # whatever an interactive session has shown last
                new = set(map(id, names.values())).difference(self._holders)
                self._holders.update(dict.fromkeys(new, module))

    def name_of(self, value: Any) -> tuple[str, str] | None:
        module = self._holders.get(id(value))
        if module is None or module in self._carried:
            return None
        return module, next(name for name, each in self._modules[module].items() if each is value)
