"""Gives a forked process its own copy of the arrays that it inherits in shared memory.

Otherwise the parent's next steps would change them under it, and its own changes would reach the
parent. The copy is made just before the fork, since afterwards the parent may already have gone on.
"""

import ctypes
import mmap
import os
import threading
import weakref
from typing import Any

_MAP_FIXED = 0x10

# For each mapping, the arrays in it that someone may hold. It outlives the server, as they do.
_lent: "weakref.WeakKeyDictionary[mmap.mmap, list[list[weakref.ref[Any]]]]"
_lent = weakref.WeakKeyDictionary()
_forking = threading.local()


def keep_private(memory: mmap.mmap, arrays: "list[list[weakref.ref[Any]]]") -> None:
    """The caller keeps `arrays` up to date."""
    _lent[memory] = arrays


def _copy() -> None:
    _forking.copies = {
        memory: [
            (array.ctypes.data, ctypes.string_at(array.ctypes.data, array.nbytes))
            for references in lent
            for reference in references
            if (array := reference()) is not None
        ]
        for memory, lent in list(_lent.items())
    }


def _forget() -> None:
    _forking.copies = {}


def _put_in_place() -> None:
    for memory, copies in _forking.copies.items():
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        ctypes.CDLL(None).mmap(
            ctypes.c_void_p(start),
            ctypes.c_size_t(len(memory)),
            access,
            flags | _MAP_FIXED,
            -1,
            ctypes.c_long(0),
        )
        for address, data in copies:
            ctypes.memmove(address, data, len(data))
    _lent.clear()  # it is all private now
    _forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_copy, after_in_parent=_forget, after_in_child=_put_in_place)
