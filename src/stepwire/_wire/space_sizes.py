"""What described spaces would cost, worked out before any of them is built.

A few bytes can describe a space of gigabytes, so a peer's message says little about that cost.

The limit on a message's spaces counts agents' spaces too, and spaces inside metadata and infos.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces.text import alphanumeric

from stepwire._errors import ProtocolError, TooLarge
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode, parse_dtype, parse_shape
from stepwire._wording import printable

MAX_PARTS = 4096
MAX_BYTES = 256 << 20
_BYTES_PER_CHARACTER = 64
# Each leaf is named by all the keys that lead to it, so that much of a name counts as a part.
_CHARACTERS_PER_PART = 1024
_COPIES_PER_PART = 4  # as in a stacked Sequence of Graphs
_DEEPEST = 128  # that max_depth can be
# The text "space" in any of msgpack's forms. Without it, a message holds no space as a value.
_find_tag = re.compile(rb"space(?<=[\xa5\x05]space)").search


@dataclass
class Size:
    """The cost of one space. Graph and a stacked Sequence keep a second copy of what they hold."""

    described: int = 0  # parts that the peer has spelled out
    parts: int = 0  # with the copies
    nbytes: int = 0  # of one value, with the copies. The space's own bounds take a few times that.
    in_arrays: int = 0  # the bytes that one value has in a batch's arrays, at the least


@contextlib.contextmanager
def blaming_the_space() -> Iterator[None]:
    try:
        yield
    except ProtocolError:
        raise
    except Exception as error:  # Gymnasium's constructors raise all kinds
        detail = printable(f"{type(error).__name__}: {error}", 200)
        raise ProtocolError(f"a malformed space ({detail})") from None


def measure(data: Any, depth: int, max_bytes: int) -> Size:
    """Raises ProtocolError past a limit, which for `max_bytes` is TooLarge."""
    size = Size()
    with blaming_the_space():
        _add(size, data, depth, 1, 0, True)
    if size.nbytes > max_bytes:
        raise TooLarge("one value of the space is larger than max_message_bytes")
    return size


def _add(size: Size, data: Any, depth: int, copies: int, name_length: int, batched: bool) -> None:
    size.described += 1
    size.parts += copies + name_length // _CHARACTERS_PER_PART
    if size.parts > MAX_PARTS:
        raise ProtocolError(f"a space has more than {MAX_PARTS} parts, or very long keys")
    if depth <= 0:
        raise ProtocolError("a space is nested too deeply; raise max_depth if that is meant")
    kind = data["type"]
    for key, part, copied in _inner(kind, data):
        named, structure = name_length + len(repr(key)), kind in ("dict", "tuple")
        _add(size, part, depth - 1, copies * (1 + copied), named, batched and structure)
    if kind == "text":
        size.nbytes += len(data.get("charset", alphanumeric)) * _BYTES_PER_CHARACTER * copies
    nbytes = _array_bytes(kind, data)
    size.nbytes += nbytes * copies
    size.in_arrays += nbytes * batched


def _inner(kind: str, data: Any) -> Iterable[tuple[Any, Any, bool]]:
    """Each space that it holds, with its key and whether a second copy is kept."""
    if kind == "dict":
        return ((key, part, False) for key, part in data["spaces"])
    if kind in ("tuple", "one_of"):
        return ((index, part, False) for index, part in enumerate(data["spaces"]))
    if kind == "sequence":
        return [("", data["space"], bool(data.get("stack")))]
    if kind == "graph":
        return [("", part, True) for part in (data["nodes"], data.get("edges")) if part]
    return ()


def _array_bytes(kind: str, data: Any) -> int:
    if kind == "multi_binary":
        n = data["n"]
        return math.prod(parse_shape(n if isinstance(n, list) else [n]))
    if kind in ("box", "multi_discrete"):
        return (
            math.prod(parse_shape(data["shape"])) * parse_dtype(data.get("dtype", "<i8")).itemsize
        )
    return 0


def measure_values(message: Buffer) -> Iterator[Size]:
    """Of the spaces that travel as values anywhere in a msgpack message."""
    pending = [decode(m.ANYTHING, message)] if _find_tag(message) else []
    while pending:
        value = pending.pop()
        if type(value) is list:
            pending += value
        elif type(value) is dict and value.get("$") == "space":
            yield measure(value.get("space"), _DEEPEST, MAX_BYTES)
        elif type(value) is dict:
            pending += value.values()


def check_values(message: Buffer, max_message_bytes: int) -> None:
    """`check_together`, for a message that may have spaces among its values, as few have."""
    if _find_tag(message):
        check_together(measure_values(message), max_message_bytes)


def check_together(sizes: Iterable[Size], max_message_bytes: int) -> None:
    """Raises TooLarge if the spaces of one message cost too much in all."""
    bytes_left, parts_left = max(MAX_BYTES, max_message_bytes), MAX_PARTS
    for size in sizes:
        bytes_left -= size.nbytes
        parts_left += size.described * _COPIES_PER_PART - size.parts
        if bytes_left < 0:
            raise TooLarge("the spaces in its message are together larger than max_message_bytes")
        if parts_left < 0:
            raise ProtocolError("the spaces in its message have too many parts together")
