"""What a reset, step or chunk returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from stepwire._wire.arrays import Array
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._info_columns import InfoColumns, Infos
from stepwire.server._vector_infos import batch_infos

_DTYPES = np.dtype("<f8"), np.dtype(bool), np.dtype(bool)
_outcomes = attrgetter("rewards", "terminated", "truncated")
_array: Any = ndarray
_new, _copy, _flatten = object.__new__, ndarray.copy, chain.from_iterable


class Episode(NamedTuple):
    reward: float
    length: int
    seconds: float


class SubSteps(NamedTuple):
    """What a chunk was asked to tell of each sub-step."""

    successes: Array  # uint8 [slots, sub-steps]: 0 if the info does not say, 1 for no, 2 for yes
    observations: list[Any]  # with `every_step`, a batch for each sub-step before the last
    infos: list[Infos]  # those that go with them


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

    @cached_property
    def agent_ends(self) -> dict[int, tuple[bool, bool]]:
        """By slot, both flags of an agent that ends now, and has missed some of its env's steps."""
        return {}

    @cached_property
    def others(self) -> dict[int, dict[str, Any]]:
        """By an env's first slot, what its dicts held for no agent that was there."""
        return {}

    def vector_infos(self, slots: Sequence[int] | None = None) -> dict[Any, Any]:
        """`infos` and `finals` as a Gymnasium vector env batches them, and without their dicts.

        Each column has an entry for each row, or for each of `slots`.
        """
        infos: Any = self._infos
        stack = infos.__class__ is InfoColumns and infos.layout.stack
        if stack and slots is None and not self.finals:
            columns = _flatten(zip(stack.fields(stack.view(infos.data)), stack.masks))  # noqa: B905
            return dict(zip(stack.keys, map(_copy, columns)))  # noqa: B905
        finals = self.finals
        if not infos and not finals:
            return {}
        if slots is None and "slots" not in vars(self):  # so each row's number is its slot
            return batch_infos(infos, len(self.rewards), finals)
        row_of = {int(slot): row for row, slot in enumerate(self.slots if slots is None else slots)}
        if slots is not None or not isinstance(infos, InfoColumns):
            infos = {row: self.infos[slot] for slot, row in row_of.items() if slot in self.infos}
        finals = {row_of[slot]: final for slot, final in finals.items() if slot in row_of}
        return batch_infos(infos, len(row_of), finals)


def batch_of(rows: ClientBatch, shape: tuple[int, ...], observations: Any) -> Batch:
    """It has no episodes yet."""
    rewards, terminated, truncated = map(
        _array, repeat(shape), _DTYPES, map(bytearray, _outcomes(rows))
    )
    batch = _new(Batch)
    batch.__dict__ = {
        "observations": observations,
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "_infos": rows.info_rows or {},
        "finals": {f.env: (f.observation, f.info) for f in rows.finals} if rows.finals else {},
        "episodes": {},
    }
    return batch


def _get_infos(batch: Batch) -> Infos:
    if isinstance(batch._infos, InfoColumns):
        batch._infos = batch._infos.by_slot()
    return batch._infos


def _set_infos(batch: Batch, infos: Infos) -> None:
    batch._infos = infos


# The dicts are made on first use. In the class's body, this would be taken for the field's default.
Batch.infos = property(_get_infos, _set_infos)  # type: ignore[assignment]
