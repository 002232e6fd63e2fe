"""The usual result of a step: observations and rewards, and no flag, info or final.

Its sizes are known once a client has joined, so msgspec can make every check of it in one call.
It holds no list or map of the sender's choosing, so no length in it can be a lie that costs memory.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.layout import Layout

Decode: TypeAlias = Callable[[Buffer], m.Result]


class _Uneventful(m.Result, tag=False, kw_only=True, forbid_unknown_fields=True):
    type: Literal["result"]  # as a tag, it could be left out
    infos: None = None
    finals: None = None
    generators: None = None
    dropped: None = None


# Of a reply that a dialect has passed on: it has then looked at the flags too.
is_uneventful = partial(type.__instancecheck__, _Uneventful)


def decoders(size: int, layout: Layout) -> tuple[Decode, Decode, Decode]:
    """For observations in the header, in shared memory and in raw buffers. They refuse all else.

    The last leaves the buffers' sizes unchecked.
    """
    inline = tuple(_bin(leaf.nbytes * size) for leaf in layout.leaves)
    placed, raw = (None,) * len(inline), (bytes | int,) * len(inline)
    return _decoder(size, inline), _decoder(size, placed), _decoder(size, raw)


@lru_cache(maxsize=24)
def _decoder(size: int, columns: Any) -> Decode:
    fields = [("rewards", _bin(8 * size)), ("observations", tuple[columns])]
    kind: Any = msgspec.defstruct("Result", fields, bases=(_Uneventful,), kw_only=True)
    decode: Decode = msgspec.msgpack.Decoder(kind).decode
    return decode


def _bin(size: int) -> Any:
    return Annotated[bytes, msgspec.Meta(min_length=size, max_length=size)]
