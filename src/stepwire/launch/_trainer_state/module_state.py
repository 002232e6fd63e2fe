"""What a training script has set in modules, which a client gets without running the script."""

from collections.abc import Callable
from functools import partial

from stepwire.launch._trainer_state.importing import AroundImport, ImportHooks
from stepwire.launch._trainer_state.library_settings import apply_settings, pack_settings
from stepwire.launch._trainer_state.packing import Packer, Unpacker
from stepwire.launch._trainer_state.restoring import Restorer
from stepwire.launch._trainer_state.script import assigned_in, top_level_syntax
from stepwire.launch._trainer_state.snapshot import pack_own_modules


class ModuleState:
    """Owns the numbers of the parts that hold it. A client loads one when it imports the module."""

    def __init__(self, packer: Packer) -> None:
        syntax = top_level_syntax()
        self._libraries = pack_settings(packer, syntax)
        self._assigned = {getattr(target, "attr", "") for target in assigned_in(syntax)}
        self._own = pack_own_modules(packer)

    def install(self, unpacker: Unpacker, tell: Callable[[str], None]) -> None:
        """`tell` is given each value that differs from the trainer's and cannot be had."""
        restorer = Restorer(unpacker, self._assigned, tell)
        hooks: dict[str, AroundImport] = {
            name: partial(apply_settings, settings, unpacker, tell)
            for name, settings in self._libraries.items()
        }
        hooks |= {name: partial(restorer.run_import, part) for name, part in self._own.items()}
        ImportHooks(hooks).install()
