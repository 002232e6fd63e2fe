"""Knows the objects that stand for something which the system has given to one process."""

import ctypes
import threading
import weakref

_PACKAGES = frozenset(
    [
        "asyncio",
        "concurrent",
        "mmap",
        "multiprocessing",
        "selectors",
        "socket",
        "sqlite3",
        "ssl",
        "subprocess",
        "zmq",
    ]
)
_CLASSES = (ctypes.CDLL, threading.Thread, weakref.finalize)


def package_of(kind: object) -> str:
    """Of a class or a function."""
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_handle(kind: type) -> bool:
    return issubclass(kind, _CLASSES) or package_of(kind) in _PACKAGES
