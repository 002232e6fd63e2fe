"""For each type, the way to see all that its objects hold. Where none is known, they are unseen."""

import collections
import copyreg
import enum
import functools
import io
import logging
import pathlib
import random
import sys
import threading
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from stepwire._processes.handles import is_handle, package_of

# It gives what an object holds: other objects, and memoryviews that are to be hashed.
Opener: TypeAlias = Callable[[Any], Any]

# Their compiled types pickle all that they hold, and their functions keep nothing of an env's.
_TRANSPARENT = frozenset({*sys.stdlib_module_names, "numpy", "pandas", "scipy", "torch"})
# The same is true of these libraries' functions, which work on objects that the env holds.
STATELESS = _TRANSPARENT | {"ale_py", "cv2", "mujoco", "PIL", "pygame"}
_WITHOUT_STATE = (logging.Logger, logging.Handler, type(threading.Lock()), type(threading.RLock()))
_SMALL = 4096  # bytes, below which a copy is quicker than a view
_CACHE: Any = type(functools.cache(len))


class Unseen(Exception):
    """Something holds state that has no digest. The argument says what, as in 'a socket'."""


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its dict and its slots. No code of its class runs."""
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        found = {}
    for slot in _slots_of(type(value)):  # type: ignore[arg-type]
        try:
            found = found | {slot.__name__: slot.__get__(value)}
        except AttributeError:  # it has not been set
            continue
    return found


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for names in declared for each in names.values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def compiled_base(kind: type) -> type | None:
    """The class whose compiled code holds a part of its objects, if there is one."""
    for base in kind.__mro__[:-1]:
        # A class that is written in Python has a dict or slots, and leaves allocating to its base.
        has_attributes = base.__dictoffset__ or "__slots__" in vars(base)
        allocates = type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if (allocates or not has_attributes) and base is not typing.Generic:
            return base
    return None


def _array(array: Any) -> Any:
    if array.dtype.hasobject:
        return array.shape, array.ravel().tolist()
    small = array.nbytes < _SMALL
    return array.dtype.str, array.shape, array.tobytes() if small else array.ravel().view("u1").data


def _generator(generator: np.random.Generator) -> Any:
    bits: Any = generator.bit_generator
    return bits.state, getattr(bits.seed_seq, "state", None)


def _file(file: Any) -> Any:
    """A file that is only added to is no state: making the env again does not empty it."""
    if file.closed or "a" in getattr(file, "mode", "") or file in (sys.stdout, sys.stderr):
        return None
    return file.tell()


def _cache(function: Any) -> Any:
    if function.cache_info().currsize:
        raise Unseen("a function's cache")
    return function.__wrapped__


def _cell(cell: types.CellType) -> Any:
    try:
        return [cell.cell_contents]
    except ValueError:  # an empty one
        return []


def is_global_draw(method: Any) -> bool:
    """Whether it is a method of Python's or numpy's global generator."""
    draws: tuple[Any, ...] = random.random, np.random.random
    return any(getattr(method, "__self__", None) is each.__self__ for each in draws)


def _method(method: Any) -> Any:
    """The global generators have a check of their own."""
    if is_global_draw(method):
        return method.__name__
    return getattr(method, "__func__", method.__name__), method.__self__


def _compiled_function(function: Any) -> Any:
    if getattr(function, "__module__", None) is None:
        return _method(function)
    if package_of(function) not in STATELESS:
        raise Unseen(f"a function of the compiled library {package_of(function)}")
    return function.__name__


def _reduced(value: Any) -> Any:
    reduce = copyreg.dispatch_table.get(type(value))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has not asked for this
        reduction: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduction, str):
        return reduction
    return reduction[1:3], [list(items or ()) for items in reduction[3:5]]


def _mujoco_model(model: Any) -> Any:
    mujoco = sys.modules["mujoco"]
    saved = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, saved)
    return saved.data


def _mujoco_data(data: Any) -> Any:
    """What MuJoCo names as all the input of a step. The rest is worked out from that."""
    mujoco = sys.modules["mujoco"]
    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.zeros(mujoco.mj_stateSize(data.model, everything))
    mujoco.mj_getState(data.model, data, state, everything)
    return state


_BY_CLASS: list[tuple[Any, Opener]] = [
    (np.generic, lambda number: number.tobytes()),
    (np.dtype, str),
    (np.random.Generator, _generator),
    (np.random.RandomState, lambda generator: generator.get_state(legacy=False)),
    (random.SystemRandom, lambda _: None),
    (enum.Enum, lambda member: (member._name_, member._value_)),
    (collections.deque, list),
    (bytearray, bytes),
    (types.MappingProxyType, dict),
    (types.CellType, _cell),
    (types.MethodType, _method),
    (types.BuiltinFunctionType, _compiled_function),
    (pathlib.PurePath, str),
    ((staticmethod, classmethod), lambda method: method.__func__),
    (property, lambda each: (each.fget, each.fset)),
    (_CACHE, _cache),
    (weakref.ref, lambda reference: reference()),
    (_WITHOUT_STATE, lambda _: None),
    ((types.MemberDescriptorType, types.GetSetDescriptorType), lambda _: None),
    ((io.StringIO, io.BytesIO), lambda file: (file.getvalue(), file.tell())),
    (io.IOBase, _file),
]
_BY_NAME: dict[str, Opener] = {
    "mujoco.MjModel": _mujoco_model,
    "mujoco.MjData": _mujoco_data,
    "ale_py.ALEInterface": lambda ale: ale.cloneState(include_rng=True).serialize(),
    "torch.Tensor": lambda tensor: (tensor.detach().cpu().numpy(), tensor.grad),
    "torch.Generator": lambda generator: generator.get_state(),
    "loguru.Logger": lambda _: None,
}


@functools.lru_cache(maxsize=1024)
def opener_of(kind: type) -> Opener | None:
    """None if its objects cannot be seen into."""
    if kind is np.ndarray:
        return _array
    for base in kind.__mro__:
        if opener := _BY_NAME.get(f"{package_of(base)}.{base.__name__}"):
            return opener
    if issubclass(kind, np.ndarray):
        return lambda array: (np.asarray(array), attributes_of(array))
    for classes, opener in _BY_CLASS:
        if issubclass(kind, classes):
            return opener
    if kind.__name__ == "cython_function_or_method":
        return _compiled_function
    if any(map(is_handle, kind.__mro__)):
        return None
    if package_of(kind) == "pandas":  # whose attributes are full of caches
        return _reduced
    if (compiled := compiled_base(kind)) is None:
        return attributes_of
    if package_of(compiled) in _TRANSPARENT:
        return lambda value: (_reduced(value), attributes_of(value))
    return None
