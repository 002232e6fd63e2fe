"""An env's exception as plain data, and the `RemoteError` of the same class that is made from it.

The trainer never calls the class, since it cannot know what its `__init__` takes or does. It makes
a bare instance, and gives that the arguments and attributes which have arrived.
"""

import contextlib
import inspect
from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from stepwire._errors import BridgeError, ProtocolError, RemoteError
from stepwire._wire import messages as m
from stepwire._wire.imported import find_class, path_of
from stepwire._wire.values import Codec

_MOST_CLASSES = 32
_DEPTH = 16
# These would end a loop in the trainer, or be taken for a fault of the bridge itself.
_MISLEADING = (StopIteration, StopAsyncIteration, BridgeError)
# Code that would run although nobody has called it.
_HOOKS = ("__init_subclass__", "__del__", "__getattr__", "__getattribute__", "__setattr__")


def describe_error(error: BaseException, trusted: bool, room: int = 1 << 20) -> dict[str, Any]:
    """The `error` of the protocol's `failure`. Values that cannot travel are left out.

    So is whatever would take more than `room` bytes in all.
    """
    codec = Codec(_DEPTH, trusted)

    def pack(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        nonlocal room
        for name, value in values.items():
            with contextlib.suppress(Exception):  # an object's own methods may raise anything
                packed = codec.pack(value)
                if (size := len(name) + len(m.to_msgpack(packed))) <= room:
                    room -= size
                    yield m.as_unicode(name), packed

    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    own = {name: value for name, value in _attributes(error) if trusted or name[:1] != "_"}
    return {
        "classes": [m.as_unicode(path_of(kind)) for kind in kinds[:_MOST_CLASSES]],
        **dict(pack({"class": type(error)} if trusted else {})),
        **dict(pack({"args": list(error.args)})),
        "attributes": dict(pack(own)),
    }


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Built-in errors keep theirs, such as `errno`, outside their `__dict__`."""
    for name, _ in inspect.getmembers(type(error), inspect.ismemberdescriptor):
        is_the_env = isinstance(error, AttributeError) and name == "obj"
        if not name.startswith("__") and not is_the_env and hasattr(error, name):
            yield name, getattr(error, name)
    yield from ((name, value) for name, value in vars(error).items() if name != "__notes__")


def make_error(
    description: Mapping[str, Any],
    trusted: bool,
    message: str,
    client: str = "",
    slots: Sequence[int] = (),
    step: int = 0,
) -> RemoteError:
    """A RemoteError that is also of each of the described classes that this process can have.

    Whatever the description holds, this does not raise. Unless it is `trusted`, nothing is
    imported or run on its word.
    """
    codec = Codec(_DEPTH, trusted)
    parts = _unpack({name: description.get(name) for name in ("class", "classes", "args")}, codec)
    args, paths = parts.get("args"), parts.get("classes")
    args = tuple(args) if isinstance(args, list) else (message,)
    paths = paths[:_MOST_CLASSES] if isinstance(paths, list) else []
    found = [parts.get("class"), *(find_class(str(path), Exception) for path in paths)]
    error, bases = _instance((), args), list[type]()
    for kind in found:
        if isinstance(kind, type) and _can_be(kind, trusted) and not isinstance(error, kind):
            with contextlib.suppress(Exception):  # it is final, or does not go with the others
                error = _instance((*bases, kind), args)
                bases.append(kind)
    for name, value in _unpack(description.get("attributes"), codec).items():
        if trusted or _is_harmless(error, name):
            _set(error, name, value)
    if isinstance(error, SyntaxError):
        _set(error, "msg", message)  # which a traceback shows in place of str(error)
    made_from = description, trusted, message, client, tuple(slots), step
    vars(error).update(client=client, slots=tuple(slots), step=step, _made_from=made_from)
    return error


def _unpack(packed: Any, codec: Codec) -> dict[str, Any]:
    """Those values of a map that can be read here."""
    values = {}
    for name, value in packed.items() if isinstance(packed, dict) else ():
        with contextlib.suppress(ProtocolError):
            values[str(name)] = codec.unpack(value)
    return values


def _can_be(kind: type, trusted: bool) -> bool:
    if not issubclass(kind, Exception) or issubclass(kind, _MISLEADING):
        return False
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        ends_the_program = issubclass(base, BaseException) and not issubclass(base, Exception)
        if package == "stepwire" or (ends_the_program and base is not BaseException):
            return False
        if not trusted and package != "builtins" and any(hook in vars(base) for hook in _HOOKS):
            return False
    return trusted or type(kind) in (type, ABCMeta)


def _is_harmless(error: RemoteError, attribute: str) -> bool:
    """Python acts on some attributes when it prints a traceback.

    It shows a SyntaxError's with any control characters, and imports the module that an
    ImportError names if that has a `name_from`.
    """
    return not (attribute[:1] == "_" or attribute == "name_from" or isinstance(error, SyntaxError))


class _EnvError(RemoteError):
    """Its `args` are the env's error's, so it keeps its own message, and how it was made."""

    _made_from: tuple[Any, ...]
    # Declared here so that a property of the env's class does not hide them.
    client, slots, step = "", (), 0

    def __str__(self) -> str:
        return str(self._made_from[2])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class has no name by which another process could find it."""
        notes = {name: value for name, value in vars(self).items() if name == "__notes__"}
        return make_error, self._made_from, notes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


@lru_cache(maxsize=256)
def _class_with(bases: tuple[type, ...]) -> type:
    name = f"RemoteError({', '.join(base.__name__ for base in bases)})" if bases else "RemoteError"
    return type(name, (_EnvError, *bases), {"__module__": "stepwire"})


def _instance(bases: tuple[type, ...], args: tuple[Any, ...]) -> RemoteError:
    kind = _class_with(bases)
    built_in: Any = kind
    while built_in.__module__ != "builtins":
        built_in = built_in.__base__
    error: RemoteError = built_in.__new__(kind, *args)
    BaseException.__init__(error, *args)
    return error


def _set(error: RemoteError, name: str, value: Any) -> None:
    declared = inspect.getattr_static(type(error), name, None)
    if inspect.ismemberdescriptor(declared):
        with contextlib.suppress(AttributeError, TypeError, OverflowError):
            declared.__set__(error, value)
    elif not hasattr(RemoteError, name) and not inspect.isroutine(declared):
        vars(error)[name] = value
