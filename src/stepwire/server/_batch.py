"""What a reset, step or chunk returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stepwire._wire.arrays import Array, Buffer
from stepwire._wire.schemas import Schema

Infos = dict[int, dict[Any, Any]]


class Episode(NamedTuple):
    reward: float
    length: int
    seconds: float


class SubSteps(NamedTuple):
    """What a chunk was asked to tell of each sub-step."""

    successes: Array  # uint8 [slots, sub-steps]: 0 if the info does not say, 1 for no, 2 for yes
    observations: list[Any]  # with `every_step`, a batch for each sub-step before the last
    infos: list[Infos]  # those that go with them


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


@dataclass(init=False)
class Batch:
    """One reset, step or chunk. Everything in it is the trainer's to keep or change.

    The dicts are keyed by slot, and leave out the slots that have nothing to say.
    """

    observations: Any  # batched as by a Gymnasium vector env
    rewards: Array  # float64 [slots], or [slots, sub-steps] after a chunk; so are the flags
    terminated: Array
    truncated: Array
    infos: Infos  # those that go with `observations`
    finals: dict[int, tuple[Any, dict[Any, Any]]]  # the observation and info before an autoreset
    episodes: dict[int, Episode]  # those that ended

    def __init__(
        self,
        observations: Any,
        rewards: Array,
        terminated: Array,
        truncated: Array,
        infos: Infos | InfoColumns,
        finals: dict[int, tuple[Any, dict[Any, Any]]],
        episodes: dict[int, Episode],
    ) -> None:
        self.observations, self.rewards = observations, rewards
        self.terminated, self.truncated = terminated, truncated
        self._infos, self.finals, self.episodes = infos, finals, episodes

    @cached_property
    def slots(self) -> Array:
        """The slot of each row. It is all of them in order, unless the batch is first-ready."""
        return np.arange(len(self.rewards))

    @cached_property
    def sub_steps(self) -> SubSteps | None:
        """Only after a chunk with `success_keys` or `every_step`."""
        return None


def _get_infos(batch: Batch) -> Infos:
    if isinstance(batch._infos, InfoColumns):
        batch._infos = batch._infos.by_slot()
    return batch._infos


def _set_infos(batch: Batch, infos: Infos) -> None:
    batch._infos = infos


# The dicts are made on first use. In the class's body, this would be taken for the field's default.
Batch.infos = property(_get_infos, _set_infos)  # type: ignore[assignment]


def raw_infos(batch: Batch) -> Infos | InfoColumns:
    """For an adapter that can take the columns as they are."""
    return batch._infos
