"""Takes any object apart into a label and members, and puts one together again.

Recording, carrying and checking all see objects only through this. Two objects are alike if their
labels are equal and their members are alike. A label begins with one of these kinds:

    list, dict, set, cell, function, class, module, object, array    can be changed in place
    tuple, frozenset, reduced    are made from their members, the last as `pickle` would
    named      is a library's, and is found by its name
    opaque     shows too little to be copied, so it is only compared
"""

import contextlib
import copyreg
import functools
import re
import sys
import types
import warnings
from collections.abc import Container
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from stepwire.launch._trainer_state import special_types
from stepwire.launch._trainer_state.modules import SCRIPT_NAMES, is_at
from stepwire.launch._trainer_state.plain_data import ATOMS, PIECE, in_one_piece, items_of

Label = tuple[Any, ...]
Members = dict[Any, Any]

ABSENT = object()
_CONTAINERS = {kind: kind.__name__ for kind in (list, dict, set, tuple, frozenset)}
_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
# What Python and its typing tools keep in a module or class for themselves.
_BOOKKEEPING = re.compile(
    "__(builtins|spec|loader|cached|file|path|warningregistry|slotnames|.*annotat.*|orig_bases"
    "|parameters|dataclass_fields|protocol_attrs)__|_abc_impl"
)


def same_atom(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    return repr(first) == repr(second) if type(first) in (float, complex) else first == second


def is_identical(first: Members, second: Members) -> bool:
    return list(first) == list(second) and all(
        one is other or (type(one) in ATOMS and same_atom(one, other))
        for one, other in zip(first.values(), second.values(), strict=True)
    )


def has_identity(value: Any) -> bool:
    """False for such as a tuple or a dtype, of which an equal one will do."""
    for base in type(value).__mro__[:-1]:  # `getattr` would have a mock make another mock
        if "__hash__" in vars(base):
            return vars(base)["__hash__"] is None or vars(base)["__hash__"] is object.__hash__
    return True


def is_argument(key: Any) -> bool:
    """Whether such a member must be known before its owner can be made."""
    return type(key) is tuple and key[0] in ("argument", "cell")


class Anatomy:
    """Knows which modules are carried. Their classes get no say in how they are taken apart."""

    def __init__(self, carried: Container[str]) -> None:
        self._carried = carried
        self._slots_of: Any = functools.cache(self._find_slots)

    def is_users(self, module: Any) -> bool:
        return module in self._carried or module in SCRIPT_NAMES

    def dissect(self, value: Any) -> tuple[Label, Members]:
        kind = type(value)
        if kind is types.FunctionType:
            return _function(value)
        if kind in ATOMS or value is ABSENT:
            return ("atom",), {}
        if kind in _CONTAINERS:
            return (_CONTAINERS[kind],), _items(value)
        if kind is types.CellType:
            with contextlib.suppress(ValueError):  # an empty one
                return ("cell",), {("contents",): value.cell_contents}
            return ("cell",), {}
        if issubclass(kind, (type, types.ModuleType)):
            return _namespace(value)
        if label := special_types.bound_to_process(value):
            return label, {}
        label, members = (str(kind.__module__), kind.__qualname__), {}
        owns = hasattr(kind, "__del__") and kind is not types.GeneratorType
        slots = None if owns else self._slots_of(kind)
        is_array = issubclass(kind, np.ndarray) and kind is not np.memmap
        if slots is not None or is_array or self.is_users(kind.__module__):
            with contextlib.suppress(AttributeError):
                members["__dict__"] = object.__getattribute__(value, "__dict__")
        if owns:  # a copy would free it a second time
            return ("opaque", *label), members
        if slots is not None:
            for slot in slots:
                with contextlib.suppress(AttributeError):
                    members[slot.__name__] = slot.__get__(value)
            return ("object", *label), {("argument", 0): kind} | members
        try:
            return _by_reduction(value, label, members)
        except Exception:
            shown, visible = special_types.visible_part(value)
            return ("opaque", *label, shown), members | visible

    def _find_slots(self, kind: type) -> list[Any] | None:
        """None unless its instances are no more than their attributes."""
        try:
            object.__new__(kind)
        except TypeError:  # it has a part in compiled code
            return None
        bases = kind.__mro__[:-1]
        if any(vars(b).keys() & _PICKLING_HOOKS and not self.is_users(b.__module__) for b in bases):
            return None
        members = (each for base in bases for each in vars(base).values())
        return [each for each in members if type(each) is types.MemberDescriptorType]


def _items(container: Any) -> Members:
    is_dict = type(container) is dict
    items: Any = container.copy() if is_dict else list(container)
    if type(container) in (set, frozenset):
        items.sort(key=repr if ATOMS.issuperset(map(type, items)) else _order)
    if piece := in_one_piece(items):
        return piece
    if not is_dict:
        return dict(enumerate(items))
    return items if {str, int}.issuperset(map(type, items)) else _pairs(items.items())


def _pairs(pairs: Any) -> Members:
    return {
        (half, at): pair[side]
        for at, pair in enumerate(pairs)
        for side, half in enumerate(("key", "value"))
    }


def _order(element: Any) -> str:
    """For a set's elements. It must not depend on the process, as their own order does."""
    plain = {k: v for k, v in getattr(element, "__dict__", {}).items() if type(v) in ATOMS}
    return special_types.without_addresses(element) + repr(plain)


def _function(function: Any) -> tuple[Label, Members]:
    names, code = function.__globals__, function.__code__
    members = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    members = {("cell", name): cell for name, cell in cells} | members | function.__dict__
    home = names.get("__name__")
    if home in SCRIPT_NAMES or getattr(sys.modules.get(home), "__dict__", None) is not names:
        used = sorted(cloudpickle.cloudpickle._extract_code_globals(code))
        home, members = None, members | {("global", n): names[n] for n in used if n in names}
    label = str(function.__module__), function.__name__, function.__qualname__
    return ("function", home, code, *label), members


def _namespace(owner: Any) -> tuple[Label, Members]:
    is_class = issubclass(type(owner), type)
    names = (type if is_class else object).__getattribute__(owner, "__dict__").copy()
    members = {
        name: value
        for name, value in names.items()
        if not (name[:1] == "_" and _BOOKKEEPING.fullmatch(name))
        and type(value) not in (types.MemberDescriptorType, types.GetSetDescriptorType)
        and (is_class or sys.modules.get(f"{names.get('__name__')}.{name}", ABSENT) is not value)
    }
    if not is_class:
        return ("module", str(names.get("__name__"))), members
    label = "class", str(owner.__module__), owner.__name__
    return label, {"__bases__": owner.__bases__} | members


def _by_reduction(value: Any, label: Label, members: Members) -> tuple[Label, Members]:
    reduction = special_types.reduction_of(value)
    if reduction is None and issubclass(type(value), np.ndarray):
        plain = np.asarray(value)
        layout = repr(plain.dtype), plain.shape, plain.flags.fnc, plain.flags.writeable
        members |= {("argument", 0): type(value), ("argument", 1): plain.dtype}
        if plain.dtype.hasobject:
            return ("array", *layout), members | dict(enumerate(plain.ravel().tolist()))
        return ("array", *layout), members | {("digest",): xxhash.xxh3_128_digest(bytes_of(plain))}
    if reduction is None:
        reduce = copyreg.dispatch_table.get(type(value))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has not asked for this
            reduction = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduction, str):
        module = getattr(value, "__module__", None) or "builtins"
        if not is_at(module, reduction, value):
            raise LookupError(reduction)
        return ("named", module, reduction), {}
    parts: list[Any] = [*reduction, None, None, None]
    make, arguments, state, items, pairs = parts[:5]
    members |= {("argument", at): each for at, each in enumerate([make, *arguments])}
    members |= {} if state is None else {("state",): state}
    return ("reduced", *label), members | dict(enumerate(items or ())) | _pairs(pairs or ())


def bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def make(label: Label, arguments: list[Any], names: Any = None) -> Any:
    """An object that `fill` can complete. A function gets `names` as its globals."""
    kind = label[0]
    if kind == "reduced":
        return arguments[0](*arguments[1:])
    if kind == "object":
        return object.__new__(arguments[0])
    if kind == "array":
        order: Any = "F" if label[3] else "C"
        array = np.ndarray.__new__(arguments[0], label[2], arguments[1], order=order)
        array.flags.writeable = label[4]
        return array
    if kind == "function":
        function = types.FunctionType(label[2], names, label[4], None, tuple(arguments))
        function.__module__, function.__qualname__ = label[3], label[5]
        return function
    return {"list": list, "dict": dict, "set": set, "cell": types.CellType}[kind]()


def contents(members: Members) -> Any:
    """A container's items, or a mapping's pairs."""
    if PIECE in members:
        return items_of(members)
    return [value for key, value in members.items() if type(key) is int]


def fill(owner: Any, kind: str, members: Members, now: Members) -> None:
    """Give it these members, where it has those of `now`."""
    halves = [v for key, v in members.items() if type(key) is tuple and key[0] in ("key", "value")]
    pairs = list(zip(halves[::2], halves[1::2], strict=True))
    if kind in ("list", "set", "dict"):
        items = pairs or (members if kind == "dict" and PIECE not in members else None)
        owner.clear()
        (owner.extend if kind == "list" else owner.update)(items or contents(members))
        return
    if kind == "reduced":
        _fill_reduced(owner, members, pairs, bool(contents(now)) or ("key", 0) in now)
    for key in now.keys() - members.keys():
        _assign(owner, key, ABSENT)
    for key, value in members.items():
        if now.get(key, ABSENT) is not value and not is_argument(key):
            _assign(owner, key, value)


def _assign(owner: Any, key: Any, value: Any) -> None:
    """Past a frozen dataclass's refusal, or whatever else a class does on assignment."""
    base: Any = type if issubclass(type(owner), type) else object
    if type(key) is str or key == ("contents",):
        name = key if type(key) is str else "cell_contents"
        base.__delattr__(owner, name) if value is ABSENT else base.__setattr__(owner, name, value)
    elif type(key) is int and issubclass(type(owner), np.ndarray):
        owner[np.unravel_index(key, owner.shape)] = value
    elif type(key) is tuple and key[0] == "global" and value is not ABSENT:
        owner.__globals__[key[1]] = value


def _fill_reduced(owner: Any, members: Members, pairs: list[Any], had_items: bool) -> None:
    if had_items:
        owner.clear()
    for item in contents(members):
        owner.append(item)
    for key, value in pairs:
        owner[key] = value
    state = members.get(("state",))
    if state is not None and hasattr(type(owner), "__setstate__"):
        owner.__setstate__(state)
    elif state is not None:
        for attributes in state if type(state) is tuple else [state]:
            for name, value in dict(attributes or {}).items():
                _assign(owner, name, value)
