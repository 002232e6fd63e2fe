"""Infos in the form that they came in, as rows of numbers. Dicts are made only on demand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from stepwire import _compat
from stepwire._wire.arrays import Array, Buffer
from stepwire._wire.schemas import Part, Schema

Infos = dict[int, dict[Any, Any]]
Key = TypeVar("Key")

_MOST_KNOWN_ROWS = 1 << 15
_array: Any = np.ndarray


class Run(NamedTuple):
    """Adjacent rows of a batch whose infos have one schema, and where their numbers lie."""

    schema: Schema
    first: int
    stop: int
    offset: int
    stride: int


def runs_of(numbers: bytes) -> Iterator[tuple[int, int, int]]:
    """Each run of one schema's number, other than 0, with where it begins and stops."""
    stop = 0
    for number, alike in groupby(numbers):
        first, stop = stop, stop + len(bytes(alike))
        if number:
            yield number, first, stop


def is_stacked(part: Part) -> bool:
    """Whether Gymnasium makes one array of such values."""
    node = part.node
    if node.type == "array":
        return _compat.NESTED_INFOS
    return bool(part.field) and (node.type, node.dtype) != ("scalar", "|b1")


class Stack:
    """How to read infos that are all of one flat schema as the columns of a vector env's."""

    def __init__(self, run: Run) -> None:
        own, parts = run.schema.dtype, run.schema.root.by_key
        dtype = np.dtype(
            {
                "names": own.names or (),
                "formats": [own[part.field] for part in parts.values()],
                "itemsize": run.stride,
            }
        )
        self.view: Any = partial(_array, run.stop, dtype)
        # With a field to spare, so that it gives a tuple even for one key.
        self.fields: Any = itemgetter(*(part.field for part in parts.values()), "f0")
        self.keys = [*chain.from_iterable((key, f"_{key}") for key in parts)]
        self.masks = repeat(np.ones(run.stop, bool))


class InfoLayout:
    """Where the infos of a batch of `count` rows lie in `size` bytes."""

    def __init__(self, runs: Iterable[Run], count: int, size: int) -> None:
        self.count, self.size = count, size
        self.runs: list[Run] = []
        for run in runs:
            if self.runs and _continues(self.runs[-1], run):
                run = self.runs.pop()._replace(stop=run.stop)
            self.runs.append(run)
        self.by_schema: dict[Schema, tuple[list[int], list[Run]]] = {}
        for run in self.runs:
            rows, alike = self.by_schema.setdefault(run.schema, ([], []))
            rows += range(run.first, run.stop)
            alike.append(run)
        self.row_sizes = {schema.size for schema in self.by_schema}
        self.stack = Stack(self.runs[0]) if self._is_one_flat_run() else None

    def _is_one_flat_run(self) -> bool:
        if not self.runs or self.runs[0][1:4] != (0, self.count, 0):
            return False
        root = self.runs[0].schema.root
        flat = all(map(is_stacked, root.parts)) and _compat.FINAL_OBS not in root.by_key
        return bool(root.parts) and flat


def _continues(run: Run, later: Run) -> bool:
    end = run.offset + (run.stop - run.first) * run.stride
    return later == (run.schema, run.stop, later.stop, end, run.stride)


class KnownLayouts(dict[Key, InfoLayout | None]):
    """Most steps have the layout of an earlier one, so each is worked out once, within a limit."""

    def __init__(self, work_out: Callable[[Key], InfoLayout]) -> None:
        self._work_out = work_out

    def __missing__(self, key: Key) -> InfoLayout | None:
        layout = self._work_out(key)
        if len(self) * max(layout.count, 16) > _MOST_KNOWN_ROWS:
            self.clear()
        self[key] = found = layout if layout.runs else None
        return found


def join_layouts(parts: Iterable[InfoLayout | int]) -> InfoLayout:
    """Of batches that are put end to end, as their bytes are. An int is so many rows with none."""
    runs, count, size = [], 0, 0
    for part in parts:
        if isinstance(part, int):
            count += part
            continue
        for schema, first, stop, offset, stride in part.runs:
            runs.append(Run(schema, count + first, count + stop, size + offset, stride))
        count, size = count + part.count, size + part.size
    return InfoLayout(runs, count, size)


NO_ROWS = InfoLayout((), 0, 0)


class InfoColumns(msgspec.Struct):
    """A batch's infos: those that came as rows of numbers, and those that came as values."""

    layout: InfoLayout
    data: Buffer
    values: Infos | None = None  # by row
    slots: Sequence[int] | None = None  # of the rows, unless each one's is its own number

    def tables(self) -> Iterator[tuple[Sequence[int], Schema, Array]]:
        """For each schema, the rows that have it and a table of their numbers."""
        for schema, (rows, runs) in self.layout.by_schema.items():
            if not schema.size:
                table = np.empty(len(rows), schema.dtype)
            elif len(runs) == 1:
                table = np.ndarray(len(rows), schema.dtype, self.data, *runs[0][3:])
            else:
                table = np.ndarray(len(rows), schema.dtype, b"".join(map(self._packed, runs)))
            yield rows, schema, table

    def _packed(self, run: Run) -> Buffer:
        schema, first, stop, offset, stride = run
        if stride == schema.size or stop == first + 1:
            return self.data[offset : offset + (stop - first) * schema.size]
        shape = stop - first, schema.size
        return np.ndarray(shape, np.uint8, self.data, offset, (stride, 1)).tobytes()

    def by_slot(self) -> Infos:
        infos = dict(self.values or ())
        for rows, schema, table in self.tables():
            if schema.root.parts:
                infos.update(zip(rows, schema.root.values(table), strict=False))
        if len(self.layout.by_schema) + bool(self.values) > 1:
            infos = dict(sorted(infos.items()))
        if self.slots is None:
            return infos
        return dict(zip(map(self.slots.__getitem__, infos), infos.values(), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.by_slot(),)
