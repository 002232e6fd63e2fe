"""What a training script has set in modules, which a client gets without running the script."""

import contextlib
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from stepwire.launch._trainer_state.anatomy import Anatomy, Members
from stepwire.launch._trainer_state.checking import Checker, Difference
from stepwire.launch._trainer_state.generators import keeping_generators
from stepwire.launch._trainer_state.importing import ImportHooks
from stepwire.launch._trainer_state.library_settings import (
    Setting,
    assignments,
    top_level_targets,
    usual_settings,
)
from stepwire.launch._trainer_state.matching import Change, Matcher
from stepwire.launch._trainer_state.modules import (
    LibraryGlobals,
    env_modules,
    imported,
    own_modules,
)
from stepwire.launch._trainer_state.packing import Packer, Unpacker
from stepwire.launch._trainer_state.plain_data import is_long
from stepwire.launch._trainer_state.script import Script
from stepwire.launch._trainer_state.set_up_runs import SetUps
from stepwire.launch._trainer_state.snapshot import Recorder, Reference, Snapshot

# A statement, or a call such as `import_module(...)`. A false match only sends more than is needed.
_IMPORT = re.compile(r"(?:from\s+\S+\s+)?import\w*\s*(?:\([^)]*\)|.*)")
_GUARDED = (list, dict, set, type)


@dataclass(frozen=True)
class ModuleState:
    """Where the trainer's values are in the parts. Loading this runs no code of the user's."""

    parts: list[int]  # of each table
    tables: dict[str, int]  # of each carried module
    settings: list[Setting]  # each with a table in the place of its value
    imported: set[str]  # apart from the standard library
    own_files: list[str]
    script: str  # its source, or a notebook's cells
    cells: dict[str, Any]  # for `linecache`
    assigned: set[str]  # the attributes that the script's top level assigns
    literals: dict[str, dict[str, Any]]  # the script's

    @classmethod
    def record(cls, packer: Packer) -> tuple["ModuleState", Recorder]:
        """Call it after the envs are packed, which tells what they name."""
        own, script = own_modules(), Script()
        of_envs = env_modules() - own
        modules, carried = imported(), own | of_envs
        recorder, anatomy = Recorder(packer, carried), Anatomy(carried)
        needed = _needed(own, packer.mentioned)
        needed |= {name for name in of_envs if name.partition(".")[0] in packer.mentioned}
        found = [*usual_settings(), *assignments(script.targets(), "__main__", carried)]
        for name in sorted(own - needed):  # a client that imports it makes these by itself
            found += assignments(top_level_targets(_source_of(name)), name, carried)
        settings = [
            each._replace(value=recorder.record({0: each.value}, fresh=each.value))
            for each in {(each.module, each.name): each for each in found}.values()
        ]
        tables = {
            name: recorder.record(anatomy.dissect(sys.modules[name])[1], whole=name in needed)
            for name in sorted(filter(carried.__contains__, modules), key=lambda n: n not in needed)
        }
        files = [modules[name]["__file__"] for name in own]
        others = {n for n in modules if n.partition(".")[0] not in sys.stdlib_module_names}
        of_script = script.text, script.cells, script.top_level_attributes(), script.literals()
        return cls(recorder.tables, tables, settings, others, files, *of_script), recorder


def _source_of(module: str) -> str:
    return "".join(linecache.getlines(str(sys.modules[module].__file__)))


def _needed(own: set[str], words: set[str]) -> set[str]:
    """The own modules that import statements lead to from these words, which it adds to."""
    needed: set[str] = set()
    while new := {name for name in own - needed if name.rpartition(".")[2] in words}:
        needed |= new
        for name in new:
            words.update(re.findall(r"\w+", " ".join([name, *_IMPORT.findall(_source_of(name))])))
    return needed


class ModuleCarrier:
    """Gives each module that a client imports the trainer's values, and then checks them.

    It owns the batch: the modules of the import that is under way, which are checked at its end.
    """

    def __init__(self, state: ModuleState, unpacker: Unpacker) -> None:
        self._state, self._tables = state, dict(state.tables)
        self._snapshot = snapshot = Snapshot(unpacker, state.parts)
        self._anatomy = Anatomy(state.tables)
        unpacker.fetch = self._fetch
        linecache.cache.update(state.cells)
        self._libraries = LibraryGlobals(state.tables)
        self._checker = Checker(snapshot, self._anatomy)
        self._matcher = Matcher(snapshot, self._anatomy, self._checker, self._libraries)
        self._set_ups = SetUps(self._anatomy, self._matcher, state.assigned, self._sources)
        self._batch: dict[str, tuple[Members, Any]] = {}
        self._guarded: list[Any] = []  # checked objects that a later import might change again
        self._unarranged: list[Difference] = []  # found in the template
        self._depth = 0
        self._fatal: Exception | None = None

    def prepare_template(self) -> None:
        """Spare every client those of the template's modules that need no code of the user's."""
        self._libraries.update()
        for name in [name for name in imported() if name in self._tables]:
            batch = {name: (self._snapshot[self._tables[name], 0].members, sys.modules[name])}
            differences, pairs = self._checker.check(batch)
            if differences:
                self._matcher.may_import = False
                self._matcher.restore(sys.modules[name], batch[name][0])
                self._matcher.may_import = True
                self._matcher.forget_pairs()
                differences, pairs = self._checker.check(batch)
            if not differences:
                self._checker.settle(pairs)
                del self._tables[name]
        self._unarranged = self._set_ups.arrange(self._checker.settled.values(), [])

    def install(self, stop: Callable[[str], NoReturn]) -> None:
        """`stop` is given what differs from the trainer's and cannot be had."""
        self._stop = self._set_ups.stop = stop
        waiting = self._tables.keys() | {setting.module for setting in self._state.settings}
        present = [name for name in imported() if name in waiting]
        absent = (self._state.imported | waiting) - sys.modules.keys()
        ImportHooks({name: partial(self._run_import, name) for name in absent}).install()
        with self._in_batch():
            for name in present:
                self._restore(sys.modules[name], name)

    def _run_import(self, name: str, module: ModuleType, execute: Callable[[], None]) -> None:
        with self._in_batch():
            self._execute(execute) if name in self._tables else execute()
            self._restore(module, name)

    @contextlib.contextmanager
    def _in_batch(self) -> Iterator[None]:
        """The trainer's values already hold what these imports do to other modules."""
        self._depth += 1
        try:
            if self._depth > 1:
                yield
                return
            with keeping_generators():
                try:
                    with self._matcher.undoing(self._guarded):
                        yield
                finally:
                    self._finish_batch()
        finally:
            self._depth -= 1

    def _execute(self, execute: Callable[[], None]) -> None:
        try:
            execute()
        except Exception as error:
            if not self._matcher.changes or error is self._fatal:
                raise
            # It may have refused to register a name that the trainer's table has already.
            with self._matcher.undoing(()):
                for change in self._matcher.changes.values():
                    self._matcher.set_members(change.owner, change.fresh)
                try:
                    execute()
                except Exception as again:
                    self._fatal = again
                    raise again from None

    def _restore(self, module: ModuleType, name: str) -> None:
        if name in self._tables:
            self._add_to_batch(name, self._snapshot[self._tables[name], 0].members, module)
        for setting in [each for each in self._state.settings if each.module == name]:
            holder: dict[int, Any] = {}
            with contextlib.suppress(Exception):  # there is nothing yet
                holder = {0: setting.read()} if setting.read else {}
            self._add_to_batch(setting.name, self._snapshot[setting.value, 0].members, holder)
            try:
                setting.apply(holder[0])
            except Exception as error:
                self._stop(f"{setting.name} ({error if holder else 'it cannot be copied'})")

    def _add_to_batch(self, name: str, members: Members, owner: Any) -> None:
        self._batch[name] = members, owner
        self._matcher.restore(owner, members)

    def _fetch(self, reference: Reference) -> Any:
        """An object that both a factory and a module hold."""
        if reference not in self._checker.settled:
            holder: dict[str, Any] = {}
            with self._in_batch():
                self._add_to_batch("the factory's", {"value": reference}, holder)
            return holder["value"]
        return self._checker.settled[reference]

    def _finish_batch(self) -> None:
        self._matcher.finish()
        differences, pairs = self._checker.check(self._batch)
        if differences:  # a value may have needed a module that was only half imported
            mendable = [each for each in differences if not each.is_hopeless]
            self._matcher.forget_pairs(owner for each in mendable for owner in each.owners)
            for members, owner in list(self._batch.values()):
                self._matcher.restore(owner, members)
            differences, pairs = self._checker.check(self._batch)
            # A library may not reduce an object to just the state that it has made it from.
            unpickled = self._matcher.unpickled
            differences = [
                each for each in differences if unpickled.isdisjoint(map(id, each.owners))
            ]
        self._checker.settle(pairs)
        self._matcher.forget_pairs()
        self._guarded += [owner for _, owner in self._batch.values()]
        self._guarded += [e for e in pairs.values() if type(e) in _GUARDED and not is_long(e)]
        self._batch = {}
        self._arrange_set_ups(pairs.values(), [*self._unarranged, *differences])

    def adopt_script(self) -> None:
        """Once the factories are loaded: the script's own code may have a one-time set-up too."""
        unpacker, literals = self._snapshot.unpacker, self._state.literals
        scopes = [(names, "") for names in unpacker.globals.values()]
        for owner, scope in [*scopes, *((each, each.__name__) for each in unpacker.classes)]:
            now = self._anatomy.dissect(owner)[1]
            first = {name: value for name, value in literals.get(scope, {}).items() if name in now}
            if first:
                self._matcher.changes.setdefault(id(owner), Change(owner, None, now | first))
        self._arrange_set_ups([*unpacker.functions, *unpacker.classes], [])

    def _arrange_set_ups(self, objects: Iterable[Any], differences: list[Difference]) -> None:
        if differences := self._set_ups.arrange(objects, differences):
            self._stop(", ".join(list(dict.fromkeys(map(str, differences)))[:5]))

    def _sources(self, but: str) -> Iterator[str]:
        yield self._state.script
        yield from ("".join(linecache.getlines(f)) for f in self._state.own_files if f != but)
