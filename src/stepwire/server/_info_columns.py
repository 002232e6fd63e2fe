"""A batch's infos in the form that they came in, from which dicts are made only on demand."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from stepwire._wire.arrays import Array, Buffer
from stepwire._wire.schemas import Schema

Infos = dict[int, dict[Any, Any]]


class InfoColumns(msgspec.Struct):
    """A batch's infos as they came: rows, grouped by their schema, and those that were values."""

    values: Infos
    rows: dict[Schema, tuple[list[int], list[Buffer]]]  # with slots

    def tables(self) -> Iterator[tuple[Sequence[int], Schema, Array]]:
        for schema, (slots, rows) in self.rows.items():
            yield slots, schema, schema.table(b"".join(rows), len(slots))

    def by_slot(self) -> Infos:
        infos = dict(self.values)
        for slots, schema, table in self.tables():
            if schema.root.parts:
                infos.update(zip(slots, schema.root.values(table), strict=True))
        return infos if len(self.rows) + bool(self.values) < 2 else dict(sorted(infos.items()))

    def by_row(self, row_of: Mapping[int, int]) -> "InfoColumns":
        return InfoColumns(
            {row_of[slot]: info for slot, info in self.values.items()},
            {
                schema: ([row_of[slot] for slot in slots], rows)
                for schema, (slots, rows) in self.rows.items()
            },
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.by_slot(),)
