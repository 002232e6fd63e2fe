"""Saves what callbacks hold, and puts it back into the objects of the next script, in place.

The next script makes its callbacks again, and may keep references to what it gives them. So the
objects are listed before any callback runs, and once more after the callbacks have started. The
next run lists its own at the same two moments, and the two lists are paired by following the same
attributes from each callback. Whatever a callback makes later is simply pickled.
"""

import collections
import contextlib
import copy
import dataclasses
import logging
import random
import types
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import _anatomy, _outputs, _pickles
from stepwire.sb3._anatomy import Kind, Members
from stepwire.sb3._held_envs import ADVICE, HeldEnvs

_WITH_MEMBERS = Kind.OPEN, Kind.ENV
_DRAWN = np.ndarray, torch.Tensor, np.random.Generator, np.random.RandomState, random.Random
_Links = dict[Hashable, int]
_log = logging.getLogger("stepwire")


class _Found(NamedTuple):
    value: Any
    kind: Kind
    path: str
    members: Members
    through_code: bool  # it is no attribute, but only a variable that some function uses


def _walk(roots: Iterable[Any], stops: Container[int]) -> Iterator[_Found]:
    queue = collections.deque((root, type(root).__name__, False) for root in roots)
    seen: dict[int, Any] = {}
    while queue:
        value, path, through_code = queue.popleft()
        if id(value) in seen or id(value) in stops:
            continue
        seen[id(value)], kind = value, _anatomy.kind_of(value)
        members = _anatomy.members(value) if kind in _WITH_MEMBERS else {}
        yield _Found(value, kind, path, members, through_code)
        is_code = through_code or isinstance(value, _anatomy.CODE)
        for keys, inner in _anatomy.held(members):
            # Attributes go first, so that an object which is one counts as one.
            (queue.append if is_code else queue.appendleft)((inner, _path(path, keys), is_code))


def _path(start: str, keys: Iterable[_anatomy.Key]) -> str:
    for how, name in keys:
        if how == "item":
            start += f"[{name!r}]"
        elif name not in ("", "cell_contents", "__class__"):
            start += f".{name}"
    return start


def _links(members: Members) -> dict[Hashable, int]:
    """The id of each object that is held, by a way to it that means the same in another process."""
    return {repr(keys): id(value) for keys, value in _anatomy.held(members)}


def _label(value: Any) -> tuple[Any, ...]:
    """Its module, and then what two objects must have in common to be paired."""
    if isinstance(value, types.ModuleType):
        return value.__name__, "", "code"
    if isinstance(value, (type, types.FunctionType)):
        return value.__module__, value.__qualname__, "code"
    cls = type(value)
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return cls.__module__, cls.__qualname__, tuple(value.shape), str(value.dtype)
    sizes = [value.maxlen] if isinstance(value, collections.deque) else []
    return cls.__module__, cls.__qualname__, *sizes


@dataclasses.dataclass
class _Listed:
    value: Any
    kind: Kind
    path: str
    given: Members | None  # its members as the script gave it; None if a callback has made it
    given_links: _Links
    started_links: _Links = dataclasses.field(default_factory=dict)
    given_digest: int | None = None
    fault: object = None  # why it cannot be saved


class _Saved(NamedTuple):
    label: tuple[Any, ...]
    kind: str
    path: str
    given_links: _Links
    started_links: _Links
    whole: bytes | None
    number_in_model: int | None


class _Missing(NamedTuple):
    """Stands for an object of the saved run that this run does not have, and cannot make."""

    path: str


class Objects:
    """All that the callbacks of one bridge's runs held when they started, by its id."""

    def __init__(self) -> None:
        self.listed: dict[int, _Listed] = {}
        self.envs = HeldEnvs()
        self.name_of: _pickles.Namer = lambda _: None  # of the model and its parts
        self.stops: Collection[int] = ()  # their ids

    def list_given(self, callbacks: Sequence[BaseCallback]) -> None:
        """Before they start. A callback from an earlier `learn` keeps its first listing."""
        for callback in callbacks:
            has_run = bool(callback.locals)  # in a `learn` without a Checkpoint
            for found in _walk([callback], {*self.stops, *self.listed}):
                listed = self._add(found, found.members)
                if has_run and not found.through_code:  # so nothing says what the script gave
                    listed.given, listed.given_digest = {}, None

    @contextlib.contextmanager
    def listing_what_starts(self, callbacks: Sequence[BaseCallback]) -> Iterator[None]:
        earlier = {id(found.value): found for found in _walk(callbacks, self.stops)}
        yield
        for found in _walk(callbacks, self.stops):
            if id(found.value) not in earlier and id(found.value) not in self.listed:
                self._add(found, None)
            if listed := self.listed.get(id(found.value)):
                listed.started_links = _links(found.members)

    def _add(self, found: _Found, given: Members | None) -> _Listed:
        value = found.value
        listed = _Listed(value, found.kind, found.path, given, _links(given or {}))
        self.listed[id(value)] = listed
        if found.kind is Kind.ENV:
            self.envs.watch(value, found.path)
        elif found.kind in (Kind.VALUE, Kind.SEALED):
            try:
                digest = _pickles.digest(_anatomy.whole(value), self.name_of)
                # The next script may draw others, say for a network that is never trained.
                is_drawn = isinstance(value, _DRAWN) and not found.through_code
                listed.given_digest = None if given is None or is_drawn else digest
            except Exception as error:  # a class's own __reduce__ may raise anything
                if found.through_code and not isinstance(value, Iterator):
                    listed.kind = Kind.TOOL  # such as the script's connection to a tracker
                else:
                    listed.fault = error
        return listed

    def _is_as_given(self, listed: _Listed) -> bool:
        is_data = _anatomy.whole(listed.value) is listed.value  # and no file
        return is_data and listed.given_digest == _pickles.digest(listed.value, self.name_of)

    def save(self, callbacks: Sequence[BaseCallback], in_model: _pickles.Numbers) -> Any:
        """`in_model` has the numbers of the objects that are in the model's pickle."""
        keys = _reachable(map(id, callbacks), self.listed)
        saved, copied = {}, set()
        for key in keys:
            listed, whole = self.listed[key], None
            try:
                if listed.fault:
                    raise TypeError(listed.fault)
                if listed.kind is Kind.SEALED and not self._is_as_given(listed):
                    copied.add(key)
                elif listed.kind is Kind.VALUE and not self._is_as_given(listed):
                    whole = _pickles.dumps(_anatomy.whole(listed.value), self.name_of)
            except Exception as error:
                raise _pickles.cannot_save(listed.path, error, ADVICE) from error
            links = listed.given_links, listed.started_links
            label, number = _label(listed.value), in_model.get(key, [None])[0]
            saved[key] = _Saved(label, listed.kind.name, listed.path, *links, whole, number)

        def name_of(value: Any) -> Hashable | None:
            if isinstance(value, _anatomy.CONSTANTS):
                return None
            if (key := id(value)) in saved and key not in copied:
                return "listed", key
            if (name := self.name_of(value)) is None and key in in_model:
                return "in model", in_model[key][0]
            return name

        states, parts = {}, {}
        for key in keys:
            if (listed := self.listed[key]).kind in _WITH_MEMBERS:
                state = states[key] = _state(listed, copied)
                parts[f"{listed.path}.state_dict()"] = state["own"]
                parts.update({_path(listed.path, [k]): v for k, v in state["members"].items()})
        data, _ = _pickles.dump_parts(states, parts, name_of, ADVICE, _pickles.ReopeningPickler)
        functions = _sharing_variables(in_model, [self.listed[key].value for key in keys])
        return {"objects": saved, "states": data, "functions": functions, "envs": self.envs.save()}


def _sharing_variables(in_model: _pickles.Numbers, held: Sequence[Any]) -> dict[int, Any]:
    """The model's functions, such as a schedule, that use a variable which a callback uses too.

    Each has the ids of such cells by their places, and whether there is such a global.
    """
    keys, found = set(map(id, held)), {}
    variables = {name for value in held for name in _anatomy.global_variables(value)}
    for number, value in in_model.values():
        if isinstance(value, types.FunctionType):
            cells = {at: id(c) for at, c in enumerate(value.__closure__ or ()) if id(c) in keys}
            shares_globals = not variables.isdisjoint(_anatomy.global_variables(value))
            if cells or shares_globals:
                found[number] = cells, shares_globals
    return found


def _reachable(roots: Iterable[int], objects: Mapping[int, _Listed | _Saved]) -> list[int]:
    keys = list(dict.fromkeys(roots))
    seen = set(keys)
    for key in keys:  # which grows
        for inner in *objects[key].given_links.values(), *objects[key].started_links.values():
            if inner in objects and inner not in seen:
                seen.add(inner)
                keys.append(inner)
    return keys


def _state(listed: _Listed, copied: Container[int]) -> dict[str, Any]:
    def is_same(now: Any, given: Any) -> bool:
        if isinstance(now, tuple) and type(now) is type(given):
            return len(now) == len(given) and all(map(is_same, now, given))
        if type(now) is type(given) and isinstance(now, _anatomy.CONSTANTS):
            return now is given or bool(now == given)
        return now is given and id(now) not in copied

    value, given = listed.value, listed.given or {}
    members = {key: each for key, each in _anatomy.members(value).items() if key[0] != "link"}
    as_given = {key for key in members.keys() & given if is_same(members[key], given[key])}
    return {
        "members": members,
        # A Monitor's times count from the start that its file's header gives.
        "as given": as_given - {("attribute", "t_start")},
        "removed": given.keys() - members.keys(),
        "own": value.state_dict() if _anatomy.has_own_methods(value) else None,
        "outputs": _outputs.save(value),
    }


class Restoration:
    """Pairs a checkpoint's objects with this run's, and then gives these their saved state."""

    def __init__(
        self,
        objects: Objects,
        saved: Any,
        callbacks: Mapping[int, BaseCallback],
        in_model: Mapping[int, Any],
    ) -> None:
        """`in_model` has the objects that the model was loaded with, by their numbers."""
        self._listed, self._states = objects.listed, saved["states"]
        self._in_model, self._functions = in_model, saved["functions"]
        self._saved: dict[int, _Saved] = saved["objects"]
        self._wanted = set(_reachable(callbacks, self._saved))
        self.pairs: dict[int, Any] = dict(callbacks)
        self._pair(started=False)

    def pair_what_started(self) -> None:
        self._pair(started=True)

    def _pair(self, started: bool) -> None:
        keys, taken = list(self.pairs), set(map(id, self.pairs.values()))
        numbers = {id(value): number for number, value in self._in_model.items()}
        for key in keys:  # which grows
            saved, listed = self._saved[key], self._listed[id(self.pairs[key])]
            theirs = saved.started_links if started else saved.given_links
            ours = listed.started_links if started else listed.given_links
            for way, inner in theirs.items():
                found = self._listed.get(ours.get(way, 0))
                if found is None or inner in self.pairs or inner not in self._saved:
                    continue
                number = self._saved[inner].number_in_model
                if numbers.get(id(found.value), number) != number:
                    continue  # a later object of the model's, which has taken this one's place
                is_free = id(found.value) not in taken and (found.given is None) == started
                if is_free and _label(found.value)[1:] == self._saved[inner].label[1:]:
                    self.pairs[inner] = found.value
                    taken.add(id(found.value))
                    keys.append(inner)

    def replacements(self) -> dict[int, Any]:
        """The script's objects, by the ids of the copies that the model was loaded with."""
        found = {}
        for number, (cells, shares_globals) in self._functions.items():
            ours = {at: self.pairs[key] for at, key in cells.items() if key in self.pairs}
            function = self._in_model[number]
            found[id(function)] = _anatomy.sharing_variables(function, ours, shares_globals)
        for key, value in self.pairs.items():
            saved = self._saved[key]
            if saved.number_in_model is not None and saved.kind != Kind.SEALED.name:
                found[id(self._in_model[saved.number_in_model])] = value
        return found

    def restore(self, part: Callable[[Any], Any]) -> None:
        """`part` finds the model and its parts by their names."""
        found, made, in_model = dict(self.pairs), set(), self._in_model
        for key, saved in self._saved.items():
            whole = (
                _pickles.load(saved.whole, part)[0] if saved.whole and key in self._wanted else None
            )
            if key in found:
                if whole is not None:
                    _anatomy.set_whole(found[key], whole)
            elif saved.number_in_model is not None:
                found[key] = in_model[saved.number_in_model]
            elif whole is not None:
                found[key] = _anatomy.from_whole(whole)
            else:
                found[key] = self._make(key)
                if not isinstance(found[key], _Missing) and saved.label[2:] != ("code",):
                    made.add(key)

        def named(name: Any) -> Any:
            sources: dict[str, Mapping[int, Any]] = {"listed": found, "in model": in_model}
            return sources[name[0]][name[1]] if name[0] in sources else part(name)

        states = _pickles.load(self._states, named)[0]
        restored = [key for key in (*self.pairs, *made) if key in states]
        for key in restored:
            listed = self._listed.get(id(found[key]))
            members = _merged(states[key], (listed and listed.given) or {}, self._saved[key].path)
            _anatomy.set_members(found[key], members)
        for value, state in ((found[key], states[key]) for key in restored):
            if _anatomy.has_own_methods(value) and state["own"] is not None:
                value.load_state_dict(state["own"])
            _outputs.restore(value, state["outputs"])

    def _make(self, key: int) -> Any:
        """An empty object, for one that only the saved run's script or start has made."""
        saved = self._saved[key]
        module, name, *more = saved.label
        cls = _pickles.find(module, name) if saved.kind == Kind.OPEN.name else None
        if cls is not None and more == ["code"]:
            return cls
        if cls is None or key not in self._wanted or issubclass(cls, BaseCallback):
            return _Missing(saved.path)
        return cls(maxlen=more[0]) if more else cls.__new__(cls)


def _merged(state: Mapping[str, Any], given: Members, path: str) -> Members:
    """What the saved run changed, and for the rest whatever this script gives."""
    members = {}
    for key, value in state["members"].items():
        if key in state["as given"] and key in given:
            members[key] = given[key]
            if _as_text(value) != _as_text(given[key]):
                shown = _path(path, [key]), _as_text(given[key]), _as_text(value)
                _log.warning("%s is now %s, where the saved run had %s.", *map(printable, shown))
        elif not isinstance(value, _Missing):
            members[key] = value
        elif key not in state["as given"]:
            raise BridgeError(
                f"The saved run had {printable(value.path)}, which this one lacks. Make it in the "
                "callback's constructor or _on_training_start, in a resumed run too."
            )
    added = [key for key in given if key not in members and key not in state["removed"]]
    return members | {key: given[key] for key in added}


def _as_text(value: Any) -> str:
    if type(value) is tuple:
        return f"[{', '.join(map(_as_text, value))}]"
    return repr(value) if isinstance(value, _anatomy.CONSTANTS) else "an object"


class Undo:
    """Remembers some objects with all that they hold, to take back what is done to them next."""

    def __init__(self, roots: Iterable[Any], stops: Container[int]) -> None:
        self._members, self._wholes, self._own = [], [], []
        for found in _walk(roots, stops):
            if _anatomy.has_own_methods(found.value) and not isinstance(found.value, BaseCallback):
                self._own.append((found.value, copy.deepcopy(found.value.state_dict())))
            if found.kind is Kind.OPEN:
                self._members.append((found.value, found.members))
            elif found.kind is Kind.VALUE:
                with contextlib.suppress(Exception):  # then the checkpoint has not got it either
                    self._wholes.append((found.value, _pickles.dumps(_anatomy.whole(found.value))))

    def apply(self, replacements: Mapping[int, Any]) -> None:
        """Each object whose id is in `replacements` gives way to the one there."""
        for value, data in self._wholes:
            if _pickles.dumps(_anatomy.whole(value)) != data:
                _anatomy.set_whole(value, _pickles.load(data, repr)[0])
        for wrapper, state in self._own:
            wrapper.load_state_dict(state)
        for value, members in self._members:
            wanted = {key: replacements.get(id(each), each) for key, each in members.items()}
            if items := wanted.get(("items", "")):
                wanted["items", ""] = [replacements.get(id(each), each) for each in items]
            _anatomy.set_members(value, wanted)
