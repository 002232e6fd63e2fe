"""Arrays from a peer's dtype, shape and bytes, and msgpack decoding that is safe on any input."""

import math
import re
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from stepwire._errors import ProtocolError, Topic
from stepwire._wording import printable

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Buffer: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")

MAX_DIMENSIONS = 32
_TYPESTR = re.compile(r"[<>|=]?(?:[biufcUS]\d{1,9}|[Mm]8(?:\[(?:[1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)")
_skim = msgspec.msgpack.Decoder(msgspec.Raw).decode


@lru_cache(maxsize=256)
def parse_dtype(typestr: str) -> np.dtype[Any]:
    """A dtype that holds plain data: never objects or records."""
    if _TYPESTR.fullmatch(typestr):
        try:
            return np.dtype(typestr)
        except (TypeError, ValueError):
            pass
    raise ProtocolError(
        f"the dtype '{printable(typestr, 40)}' is not allowed; use one like '<f4'", Topic.DTYPES
    )


@lru_cache(maxsize=64)
def typestr_of(dtype: np.dtype[Any]) -> str:
    """numpy builds this string anew each time."""
    return dtype.str


def parse_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is list and len(shape) <= MAX_DIMENSIONS:
        for size in shape:
            if type(size) is not int or not 0 <= size < 1 << 31:
                break
        else:
            return tuple(shape)
    raise ProtocolError(f"{printable(shape, 80)} is not a shape", Topic.SHAPES)


def parse_array(typestr: Any, shape: Any, data: Any) -> Array:
    """A view of `data`, which must be exactly as long as the dtype and shape say."""
    if type(typestr) is not str or not isinstance(data, (bytes, bytearray)):
        raise ProtocolError("an array needs a str `dtype`, a list `shape` and bin `data`")
    dtype, shape = parse_dtype(typestr), parse_shape(shape)
    if not dtype.itemsize or math.prod(shape) * dtype.itemsize != len(data):
        raise ProtocolError(
            f"{len(data)} bytes are not a {typestr} array of shape {shape}", Topic.SHAPES
        )
    try:
        array: Array = np.ndarray(shape, dtype, data)
    except ValueError as error:
        raise ProtocolError(f"an array of shape {shape} cannot exist") from error
    if dtype.kind == "U" and data:
        points = np.frombuffer(data, dtype.str[0] + "u4")
        if points.max() > 0x10FFFF:
            raise ProtocolError("a text array holds values that are not Unicode")
    return array


def size_topic(sent: int, count: int, width: int) -> Topic:
    """The likelier mistake behind `sent` bytes, where `count` numbers of `width` were due."""
    # Half floats are rare, and half the rows is the likelier mistake.
    return Topic.DTYPES if count and sent / count in {1, 4, 8} - {width} else Topic.SHAPES


def raw_bytes(array: Array) -> memoryview:
    """In C order. Only an array that is laid out otherwise is copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode(decoder: msgspec.msgpack.Decoder[T], data: Buffer | msgspec.Raw) -> T:
    try:
        # The first pass allocates nothing, so a length that lies is caught before it is believed.
        _skim(data)
        return decoder.decode(data)
    except RecursionError:
        raise ProtocolError("a message is nested too deeply (max_depth)") from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"malformed message: {printable(error, 200)}") from None
