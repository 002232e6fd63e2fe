"""The digest of a value, with all that it holds."""

import marshal
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stepwire._client.fingerprints.kinds import Unseen, opener_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
MOST_OBJECTS, MOST_BYTES = 50_000, 64 << 20  # for one env
_CODE = (types.FunctionType, types.ModuleType, type)
_WORTH_REMEMBERING = 32  # objects


class TooMuchState(Unseen):
    """It is past a limit, and would be at the next reset too."""


class Remembered(NamedTuple):
    """Of a large value that is only numbers and text in containers, as a table of moves is."""

    marshalled: int
    digest: int


def _hash(plain: Any) -> int:
    # Later versions of the format show which equal values are one object.
    return xxh3_64_intdigest(marshal.dumps(plain, 2))


class Walk:
    """One look at an env. It owns the count of what has been seen, which is limited."""

    def __init__(self, layers: Iterable[Any], meet_code: Callable[[Any], None]) -> None:
        """A walk stops at the `layers`. `meet_code` hears of each class, function and module."""
        self._layers = {id(layer): (-1 - place, layer) for place, layer in enumerate(layers)}
        self._meet_code = meet_code
        self.objects = self.bytes = 0

    def digest(self, value: Any, memory: dict[str, Remembered], name: str) -> int:
        """It raises `Unseen`. `memory` lets a later walk skip the value if it is as it was."""
        if type(value) in ATOMS:
            return _hash(value)
        if known := memory.pop(name, None):
            try:
                if known.marshalled == _hash(value):
                    memory[name] = known
                    return known.digest
            except ValueError:  # it now holds other things too
                pass
        before, self._met, self._is_plain = self.objects, self._layers.copy(), True
        try:
            digest = _hash(self._plain(value))
        except RecursionError:
            raise TooMuchState("objects that are nested too deeply") from None
        except Unseen:
            raise
        except Exception as error:  # a metaclass may raise anything, and a thread change a dict
            raise Unseen(f"something that cannot be read ({type(error).__name__})") from None
        if self._is_plain and self.objects - before > _WORTH_REMEMBERING:
            memory[name] = Remembered(_hash(value), digest)
        return digest

    def _plain(self, value: Any) -> Any:
        """Numbers and text in containers, which differ if the values do."""
        kind = type(value)
        if kind in ATOMS:
            return value
        self.objects += 1
        if self.objects > MOST_OBJECTS:
            raise TooMuchState(f"more than {MOST_OBJECTS:,} objects")
        if kind is tuple:
            return tuple(self._each(value))
        if issubclass(kind, (np.generic, np.dtype)):  # of which an equal one will do
            self._is_plain &= issubclass(kind, np.number)
            return kind.__name__, self._open(kind, value)
        if met := self._met.get(id(value)):
            self._is_plain = False
            return {met[0]}
        self._met[id(value)] = len(self._met), value  # which keeps its id from being used again
        if kind is dict:
            return {0: self._each(value), 1: self._each(value.values())}
        if kind is list:
            return self._each(value)
        if kind is set or kind is frozenset:
            # An env may draw from their order. That of text is the process's own in any case.
            is_text = all(type(item) is str for item in value)
            return {2: self._each(sorted(value) if is_text else value)}
        self._is_plain = False
        if kind is memoryview:
            self._count_bytes(value.nbytes)
            return xxh3_64_intdigest(value)
        if issubclass(kind, _CODE):
            return self._code(value)
        self._meet_code(kind)
        return kind.__name__, self._plain(self._open(kind, value))

    def _each(self, items: Any) -> list[Any]:
        if len(items) > _WORTH_REMEMBERING:
            self._count_bytes(64 * len(items))
        return [item if type(item) in ATOMS else self._plain(item) for item in items]

    def _count_bytes(self, count: int) -> None:
        self.bytes += count
        if self.bytes > MOST_BYTES:
            raise TooMuchState(f"more than {MOST_BYTES >> 20} MiB")

    def _open(self, kind: type, value: Any) -> Any:
        opener = opener_of(kind)
        try:
            if opener:
                return opener(value)
        except Unseen:
            raise
        except Exception:  # it has refused to be pickled, in whatever way
            pass
        raise Unseen(f"an object of the class {kind.__name__}")

    def _code(self, value: Any) -> Any:
        self._meet_code(value)
        if type(value) is not types.FunctionType:
            return value.__name__
        held = value.__defaults__, value.__kwdefaults__, value.__closure__, value.__dict__ or None
        code = value.__code__
        return code.co_name, code.co_code, self._plain(held) if any(held) else None
