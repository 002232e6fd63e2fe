"""Tells the user's own modules from libraries, and finds those that an env may import."""

import contextlib
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

SCRIPT_NAMES = ("__main__", "__mp_main__")  # the second, in a trainer that was spawned
# A statement, or a call such as `import_module(...)`. A false match only sends more than is needed.
_IMPORT = re.compile(r"(?:from\s+\S+\s+)?import\w*\s*(?:\([^)]*\)|.*)")


def own_and_library_modules() -> tuple[dict[str, ModuleType], dict[str, ModuleType]]:
    """Of those that are imported. The training script is in neither."""
    installed: tuple[str, ...]
    installed = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[2]) + os.sep)
    # `pip install --target` makes a folder of libraries under any name.
    targets = [folder for folder in sys.path[1:] if any(Path(folder).glob("*.dist-info"))]
    installed += tuple(os.path.abspath(folder) + os.sep for folder in targets)
    own: dict[str, ModuleType] = {}
    libraries: dict[str, ModuleType] = {}
    for name, module in sys.modules.copy().items():
        if name in SCRIPT_NAMES or not issubclass(type(module), ModuleType):
            continue
        names = globals_of(module)
        file = str(names.get("__file__"))
        is_own = (
            file.endswith(".py")
            and names.get("__name__") == name
            and names.get("__spec__") is not None
            and not file.startswith(installed)
            and not {"site-packages", "dist-packages"} & set(file.split(os.sep))
        )
        (own if is_own else libraries)[name] = module
    return own, libraries


def globals_of(module: ModuleType) -> dict[str, object]:
    """`vars` would load a module that `LazyLoader` has put off."""
    names: dict[str, object] = object.__getattribute__(module, "__dict__")
    return names


def words_in_imports(module: ModuleType) -> set[str]:
    """The parts of every name that its source imports, inside functions too."""
    with contextlib.suppress(OSError):
        source = Path(str(globals_of(module)["__file__"])).read_text("utf-8", "replace")
        return set(re.findall(r"\w+", " ".join(_IMPORT.findall(source))))
    return set()
