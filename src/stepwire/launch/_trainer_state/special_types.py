"""The types of Python, numpy and torch that `pickle` cannot take apart, or would copy wrongly."""

import contextlib
import contextvars
import ctypes
import gc
import importlib
import io
import logging
import re
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import xxhash

from stepwire._processes.handles import is_handle, package_of
from stepwire.launch._trainer_state import caches

_C_DATA: Any = ctypes.Array.__base__
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


def bound_to_process(value: Any) -> tuple[str, ...] | None:
    """The label of an object of which each process has its own. It has what a result could show."""
    kind = type(value)
    if issubclass(kind, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
        is_read = not value.closed and getattr(value, "mode", "") in ("r", "rb")
        return "opaque", "file", f"{value.name} at {_position(value)}" if is_read else ""
    if kind is np.memmap and value.mode == "c":  # its changes are in no file
        return "opaque", "numpy.memmap", f"{value.filename} {value.offset} {value.shape}"
    if is_handle(kind) or issubclass(kind, logging.Handler) or package_of(kind) == "loguru":
        is_shared = kind.__module__ == "multiprocessing.sharedctypes" and hasattr(value, "get_obj")
        shown = _digest_of_memory(value.get_obj()) if is_shared else ""
        with contextlib.suppress(Exception):  # an open database's
            shown = str(object.__getattribute__(value, "total_changes"))
        return "opaque", f"{kind.__module__}.{kind.__name__}", shown
    return None


def _position(file: Any) -> int | None:
    try:
        return int(file.tell())
    except OSError:  # a pipe, or a text file that is being iterated
        return None


def without_addresses(value: Any) -> str:
    return re.sub(r"0x[0-9a-fA-F]+|\d{9,}", "", repr(value))


def visible_part(value: Any) -> tuple[str, dict[Any, Any]]:
    """Of an object that cannot be copied: what it shows of itself, and any members."""
    if type(value) is types.GeneratorType and (frame := value.gi_frame):
        return f"{value.__qualname__} at {frame.f_lasti}", dict(frame.f_locals)
    if type(value) is contextvars.ContextVar:
        return value.name, {"value": value.get(None)}
    if (torch := sys.modules.get("torch")) and type(value) is torch._C.ScriptModule:
        return "", dict(
            [*torch._C.ParameterDict(value).items(), *torch._C.BufferDict(value).items()]
        )
    with contextlib.suppress(Exception):
        if not isinstance(value, _C_DATA):  # which has come here because it holds an address
            return _digest_of_memory(
                value.get_buffer() if hasattr(value, "get_buffer") else value
            ), {}
    with contextlib.suppress(Exception):
        return without_addresses(value), {}
    return "", {}


def _digest_of_memory(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(memoryview(value).tobytes())


def reduction_of(value: Any) -> Any:
    """As `__reduce__` would give it, or None if the type has no need of ours."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return kind, (value.fget, value.fset, value.fdel)
    if kind is types.MethodType:  # its name may lead to another function by now
        return kind, (value.__func__, value.__self__)
    if kind is types.MappingProxyType:
        return kind, tuple(gc.get_referents(value))
    if kind is caches.CACHED:
        return caches.reduction_of(value)
    if kind in (_LOCK, _RLOCK):
        return _lock, (kind is _RLOCK,)
    if kind is threading.local:
        return kind, (), vars(value)
    if kind is weakref.ref:
        return kind, (value(),)
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), None, None, list(value.items())
    if kind is weakref.WeakSet:
        return kind, (set(value),)
    if issubclass(kind, np.dtype) and value.isbuiltin == 1:
        return np.dtype, (value.char,)
    if issubclass(kind, np.ndarray) and (root := _root_of(value)) is not value:
        offset = value.ctypes.data - root.ctypes.data
        layout = value.shape, value.dtype, offset, value.strides, value.flags.writeable
        return _view, (kind, root, *layout)
    if kind is np.memmap and value.filename:
        mode, order = value.mode.replace("w", "r"), "F" if value.flags.fnc else "C"
        return kind, (str(value.filename), value.dtype, mode, value.offset, value.shape, order)
    if torch and issubclass(kind, torch.Tensor) and value.is_leaf and value.grad is not None:
        make, arguments, *rest = value.__reduce_ex__(4)
        return _with_gradient, (make, arguments, value.grad), *rest
    # torch's own reduction holds an address, and does not show which tensors share their memory.
    if torch and kind is torch.TypedStorage:
        return _typed_storage, (value._untyped_storage, value.dtype)
    if torch and kind is torch.UntypedStorage:
        data = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
        return _storage, (data.cpu().numpy(), str(value.device))
    return None


def _root_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _view(kind: Any, root: Any, shape: Any, dtype: Any, offset: int, *rest: Any) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, np.asarray(root).ravel("K"), offset, rest[0])
    view.flags.writeable = rest[1]
    return view


def _lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _with_gradient(make: Any, arguments: Any, gradient: Any) -> Any:
    tensor = make(*arguments)
    tensor.grad = gradient
    return tensor


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _storage(data: Any, device: str) -> Any:
    return importlib.import_module("torch").from_numpy(data).to(device, copy=True).untyped_storage()
