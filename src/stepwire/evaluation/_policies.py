"""What a policy is told, and how its answer becomes each episode's next actions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout, Leaf


@dataclass(frozen=True, eq=False)
class Rows:
    """Says which episode each row of a policy's observations belongs to."""

    episodes: Array  # their places among the seeds
    seeds: Array
    options: list[Mapping[str, Any] | None]
    slots: Array
    steps: Array  # how many each episode has had
    _layout: Layout = field(repr=False)

    @property
    def first(self) -> Array:
        """Whether each episode has just begun, so that what was kept for its slot must go."""
        return np.equal(self.steps, 0)

    def __len__(self) -> int:
        return len(self.slots)

    def split(self, observations: Any) -> list[Any]:
        """Each row's own observation."""
        return [self._layout.row(observations, row) for row in range(len(self))]


Policy: TypeAlias = Callable[[Any, Rows], Any]


def rows_of(layout: Layout, batch: Any, rows: list[int]) -> Any:
    """A smaller batch."""
    return layout.join(
        [
            column[rows] if leaf.fixed else tuple(column[row] for row in rows)
            for leaf, column in zip(layout.leaves, layout.split(batch), strict=True)
        ]
    )


def chunks_in(layout: Layout, answer: Any, count: int) -> list[list[Any]]:
    """For each row, the actions that a policy's answer has for it: one, or a chunk of them."""
    if isinstance(answer, list) and answer and not layout.bare and isinstance(answer[0], Mapping):
        answer = layout.batch(answer)
    columns = layout.split(answer)
    for leaf, column in zip(layout.leaves, columns, strict=True):
        length = _length(column)
        if length != count:
            given = f"a {type(column).__name__}" if length is None else length
            raise ValueError(
                f"The policy was given {count} row(s), and must return an {leaf.name} for each of "
                f"them, but it returned {given}."
            )
    chunks = []
    for row in zip(*columns, strict=True):
        parts = list(map(_steps_in, layout.leaves, row))
        if len({len(each) for each in parts}) > 1:
            raise ValueError("The parts of the policy's chunk of actions differ in their lengths.")
        chunks.append([layout.join(step) for step in zip(*parts, strict=True)])
    return chunks


def _length(column: Any) -> int | None:
    try:
        return None if isinstance(column, (str, Mapping)) else len(column)
    except TypeError:
        return None


def _steps_in(leaf: Leaf, value: Any) -> list[Any]:
    if not leaf.fixed:
        return [value]
    array = np.asarray(value).copy()  # the policy may use its array again
    if array.shape == leaf.shape:
        return [array]
    if array.shape[1:] != leaf.shape or not array.shape or not len(array):
        chunk = ", ".join(map(str, ("steps", *leaf.shape)))
        raise ValueError(
            f"The policy's {leaf.name} for one row has the shape {array.shape}. {leaf.space} needs "
            f"{leaf.shape}, or ({chunk}) for a chunk."
        )
    return list(array)
