"""Keeps a replacement from running other code than the client whose place it takes."""

import os
import struct
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from itertools import takewhile
from typing import Any

import xxhash

from stepwire.launch._trainer_state.importing import find_spec_after

_RECORD = struct.Struct("QQ")  # the hashes of a file's path and of its content


class ImportRecord:
    """Owns the record of the files that the clients in one place have imported.

    As the first finder on `sys.meta_path` it sees every import, also one in the middle of a run.
    """

    def __init__(self, memory: memoryview, on_change: Callable[[str], None]) -> None:
        self._memory, self._on_change, self._pid = memory, on_change, os.getpid()
        self._earlier = dict(takewhile(any, _RECORD.iter_unpack(memory)))
        self._recorded = set(self._earlier)
        self._imported: dict[str, int] = {}  # by this process

    def install(self, forked: bool) -> None:
        """What a client has from a template, its replacement has from there too."""
        for module in [] if forked else list(sys.modules.values()):
            self._check(getattr(module, "__spec__", None))
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if os.getpid() != self._pid:  # an env's fork
            return None
        spec = find_spec_after(self, name, path, target)
        self._check(spec)
        return spec

    def is_stale(self) -> bool:
        """Whether a process that started now would import other code than this one has."""
        try:
            return any(_hash_of(path) != content for path, content in self._imported.copy().items())
        except OSError:
            return True

    def _check(self, spec: ModuleSpec | None) -> None:
        if not (spec and spec.has_location and spec.origin):
            return
        # For a module in a zip file, the archive would be read again at each import.
        if not os.path.isfile(spec.origin):
            return
        key = xxhash.xxh3_64_intdigest(os.fsencode(spec.origin))
        content = self._imported[spec.origin] = _hash_of(spec.origin)
        if self._earlier.get(key, content) != content:
            self._on_change(spec.origin)
        offset = len(self._recorded) * _RECORD.size
        if key not in self._recorded and offset < len(self._memory):
            self._recorded.add(key)
            _RECORD.pack_into(self._memory, offset, key, content)


def _hash_of(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return xxhash.xxh3_64_intdigest(file.read())
