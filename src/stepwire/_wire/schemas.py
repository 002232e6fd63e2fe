"""Schemas: the keys, types and nesting of a value, apart from its numbers.

A client announces each schema of info or final observation once. After that, such a value travels
as the schema's number and a *row*: its numbers, end to end. docs/protocol.md is the specification.
"""

import math
import struct
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from stepwire._errors import ProtocolError, Topic
from stepwire._wire.arrays import (
    MAX_DIMENSIONS,
    Array,
    Buffer,
    parse_dtype,
    parse_shape,
    typestr_of,
)
from stepwire._wire.messages import is_unicode
from stepwire._wording import printable

MAX_SCHEMAS = 255  # for each client, so that a schema's number is one byte
MAX_NODES = 256  # in one schema
MAX_KEY_LENGTH = 256
_NUMERIC = "biufc"


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    """A schema, or a part of one, as it is announced."""

    type: Literal[
        "nil", "bool", "int", "float", "scalar", "array", "dict", "ordered", "tuple", "list"
    ]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    items: "tuple[Node, ...]" = ()


_CONTAINERS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "tuple": tuple, "list": list}
_CONTAINER_NAMES: dict[type, Any] = {kind: name for name, kind in _CONTAINERS.items()}
_PYTHON_DTYPES = {"bool": "|b1", "int": "<i8", "float": "<f8"}
# The struct module's code for each type of number that it can write.
_CODES: dict[type, str] = {bool: "?", int: "q", float: "d"} | {
    np.dtype(code).type: code for code in "?bBhHiIqQfd"
}
_CODES |= {np.int64: "q", np.uint64: "Q"}
_PYTHON: dict[type, tuple[Node, Callable[[Any], bytes]]] = {
    type(None): (Node("nil"), lambda _: b""),
    bool: (Node("bool"), struct.Struct("?").pack),
    int: (Node("int"), struct.Struct("<q").pack),
    float: (Node("float"), struct.Struct("<d").pack),
}
_NUMPY = {
    dtype.type: Node("scalar", dtype.str)
    for dtype in map(np.dtype, np.typecodes["All"])
    if dtype.kind in _NUMERIC
}


class _NoSchema(Exception):
    """The value holds something that has no place in a row, such as text."""


class FlatSchema(NamedTuple):
    """A dict of plain numbers, as most infos are, which one call turns into a row."""

    number: int
    pack: Callable[..., bytes]
    float32_keys: list[str]  # struct takes them through a float64, which changes some NaNs


class SchemaWriter:
    """A client's table of schemas. It owns their numbers, and which the server has yet to hear."""

    def __init__(self, depth: int) -> None:
        self.unannounced: list[Node] = []
        # By a dict's keys, followed by its values' types.
        self.flat: dict[tuple[Any, ...], FlatSchema] = {}
        self._numbers: dict[Node, int] = {}
        self._depth = depth

    def write(self, value: Any) -> tuple[int, bytes] | None:
        """The number of the value's schema and its row, or None if it must travel as a value."""
        row: list[bytes] = []
        try:
            node = _describe(value, row, self._depth)
        except (_NoSchema, struct.error):
            return None
        number = self._numbers.get(node) or self._add(node, value)
        return (number, b"".join(row)) if number else None

    def _add(self, node: Node, value: Any) -> int:
        if len(self._numbers) == MAX_SCHEMAS:
            return 0
        try:
            schema_of(node, self._depth)
        except ProtocolError:
            return 0
        number = self._numbers[node] = len(self._numbers) + 1
        self.unannounced.append(node)
        kinds = list(map(type, value.values())) if type(value) is dict else [None]
        if all(kind in _CODES for kind in kinds):
            pack = struct.Struct("<" + "".join([_CODES[kind] for kind in kinds if kind])).pack
            narrow = [key for key in value if type(value[key]) is np.float32]
            self.flat[(*value, *kinds)] = FlatSchema(number, pack, narrow)
        return number


def _describe(value: Any, row: list[bytes], depth: int) -> Node:
    """The value's schema. `row` gets an entry for each node, which also counts them."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in _NUMERIC:
        row.append(value.tobytes())
        return Node("array", typestr_of(value.dtype), value.shape)
    if kind in _PYTHON:
        node, pack = _PYTHON[kind]
        row.append(pack(value))
        return node
    if kind in _NUMPY:
        row.append(value.tobytes())
        return _NUMPY[kind]
    if kind not in _CONTAINER_NAMES or depth <= 0 or len(row) + len(value) >= MAX_NODES:
        raise _NoSchema
    row.append(b"")
    keys: tuple[str, ...] = ()
    if isinstance(value, dict):
        keys, value = tuple(value), value.values()
        for key in keys:
            if type(key) is not str:
                raise _NoSchema
    items = tuple([_describe(item, row, depth - 1) for item in value])
    return Node(_CONTAINER_NAMES[kind], "", (), keys, items)


class Part:
    """A place in a schema, and how to read what a table of rows holds there."""

    def __init__(self, node: Node, field: str, parts: list["Part"]) -> None:
        self.node = node
        self.field = field  # in the table; empty unless it holds numbers
        self.parts = parts
        self.by_key = dict(zip(node.keys, parts, strict=False))
        self.is_dict = node.type in ("dict", "ordered")

    def values(self, table: Array) -> list[Any]:
        """A fresh value for each row, with the types that were sent."""
        kind = self.node.type
        if self.field:
            column = table[self.field]
            if kind == "array":
                return [column[row, ...].copy() for row in range(len(column))]
            values: list[Any] = list(column.flat) if kind == "scalar" else column.tolist()
            return values
        if kind == "nil":
            return [None] * len(table)
        container, keys = _CONTAINERS[kind], self.node.keys
        if not self.parts:
            return [container() for _ in range(len(table))]
        rows = zip(*[part.values(table) for part in self.parts], strict=True)
        if self.is_dict:
            return list(map(container, map(zip, repeat(keys), rows)))
        return list(map(container, rows))


class Schema:
    """An announced schema that has been checked. It owns the dtype through which rows are read."""

    def __init__(self, node: Node, depth: int) -> None:
        self._fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self._nodes_left = MAX_NODES
        self.root = self._part(node, depth)
        try:
            self.dtype = np.dtype(self._fields)
        except (ValueError, OverflowError):
            raise ProtocolError("a schema's rows are too large") from None
        self.size = self.dtype.itemsize

    def _part(self, node: Node, depth: int) -> Part:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise ProtocolError(f"a schema has more than {MAX_NODES} parts")
        if node.type in _CONTAINERS:
            if depth <= 0:
                raise ProtocolError(
                    "a schema is nested too deeply; raise max_depth if that is meant"
                )
            part = Part(node, "", [self._part(item, depth - 1) for item in node.items])
            if not len(node.keys) == len(part.by_key) == len(node.items) * part.is_dict:
                raise ProtocolError(
                    "a dict's schema, and no other, needs a distinct key for each item"
                )
            if not all(len(key) <= MAX_KEY_LENGTH and is_unicode(key) for key in node.keys):
                raise ProtocolError(f"a schema has a key of more than {MAX_KEY_LENGTH} characters")
            return part
        if node.keys or node.items or (node.shape and node.type != "array"):
            raise ProtocolError(f"a schema of the type {node.type} has parts")
        return Part(node, "" if node.type == "nil" else self._field(node), [])

    def _field(self, node: Node) -> str:
        dtype = parse_dtype(_PYTHON_DTYPES.get(node.type, node.dtype))
        shape = parse_shape(list(node.shape))
        # A batch has one more dimension than its rows.
        too_large = len(shape) == MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 31
        if dtype.kind not in _NUMERIC or too_large:
            raise ProtocolError(f"a row cannot hold {dtype} of shape {printable(shape, 80)}")
        self._fields.append((f"f{len(self._fields)}", dtype, shape))
        return self._fields[-1][0]

    def read(self, data: Buffer) -> Any:
        """The value of the one row with which `data` begins."""
        row = bytearray(data[: self.size])
        if len(row) < self.size:
            raise ProtocolError("its reply is shorter than its columns and rows", Topic.SHAPES)
        if self.root.node.type == "array":
            return np.ndarray(self.root.node.shape, self._fields[0][1], row)
        return self.root.values(np.ndarray(1, self.dtype, row))[0]


# Clients of one env announce equal schemas. As one object, their rows make one table.
schema_of = lru_cache(maxsize=4 * MAX_SCHEMAS)(Schema)
