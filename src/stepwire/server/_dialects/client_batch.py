"""`ClientBatch`: the answer for a run of slots, in whichever dialect and form it came."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array, raw_bytes
from stepwire._wire.layout import Layout
from stepwire._wire.observations import ValueColumn
from stepwire._wire.values import PLAIN, Codec
from stepwire.server._info_columns import InfoColumns


class ClientBatch(msgspec.Struct):
    """The checked answer to a reset, step or chunk. Nothing in it is shared with a client."""

    seq: int
    # A row for each env, and a column for each sub-step.
    rewards: bytes
    terminated: bytes
    truncated: bytes
    # For each leaf: its bytes, a ValueColumn, or None if the client wrote it into the batch.
    observations: list[Any]
    digests: bytes = b""
    info_rows: InfoColumns | None = None
    seconds: float = 0.0
    has_ends: bool = False  # false in an answer from the table if it is a step that ends nothing
    infos: dict[int, dict[Any, Any]] | None = None  # by env, those that came as values
    finals: Sequence[m.Final] = ()
    saved_states: list[tuple[int, Any]] | None = None
    fingerprints: list[m.Fingerprint] | None = None
    notices: Sequence[str] = ()  # about values that did not arrive as they were
    stand_ins: Sequence[int] = ()  # envs whose rows the server wrote itself
    cut: Sequence[int] = ()  # envs whose episode a fault has ended
    errors: Sequence[tuple[int, str]] = ()  # envs that were cut for raising, with the traceback
    agent_ends: Sequence[m.AgentEnd] = ()
    others: Sequence[tuple[int, Any]] = ()  # what an env's dicts held for no agent that was there
    earlier: Any = None  # a checked m.Earlier, whose observations and infos are unpacked

    def outcomes(self, size: int) -> list[Array]:
        """Copies of the rewards and both flags, as [env, sub-step]."""
        fields = (self.rewards, "<f8"), (self.terminated, "?"), (self.truncated, "?")
        return [np.frombuffer(data, dtype).reshape(size, -1).copy() for data, dtype in fields]

    def infos_by_env(self) -> dict[int, dict[Any, Any]]:
        return {**(self.infos or {}), **(self.info_rows.by_slot() if self.info_rows else {})}

    def lasting_part(self, first: int, count: int, size: int) -> "ClientBatch":
        """What outlasts the step, for `count` of its `size` envs: observations and digests."""
        *observations, records = (
            cut(column, first, count, size) for column in (*self.observations, self.digests)
        )
        return ClientBatch(0, b"", b"", b"", observations, records)

    def _copies(self, layout: Layout, size: int) -> list[Any]:
        return [
            np.ndarray((size, *leaf.shape), leaf.dtype, bytearray(column))
            if leaf.fixed
            else column.read()
            for leaf, column in zip(layout.leaves, self.observations, strict=True)
        ]

    def rows(self, layout: Layout, size: int) -> list[Any]:
        """A copy of each env's observation."""
        return list(layout.rows(self._copies(layout, size), size))

    def replace_rows(
        self, layout: Layout, size: int, observations: Mapping[int, Any], codec: Codec
    ) -> None:
        """Give some envs other observations."""
        columns = self._copies(layout, size)
        for env, observation in observations.items():
            for column, part in zip(columns, layout.split(observation), strict=True):
                column[env] = part
        self.observations = observation_columns(columns, codec)


def cut(column: Any, first: int, count: int, size: int) -> Any:
    """`count` of the `size` rows in a column's bytes, if it has any."""
    return column and column[first * len(column) // size : (first + count) * len(column) // size]


def observation_columns(columns: Sequence[Any], codec: Codec = PLAIN) -> list[Any]:
    """From an array or a list of values for each leaf."""
    return [
        ValueColumn(codec.pack_each(column), codec) if type(column) is list else raw_bytes(column)
        for column in columns
    ]


Reply: TypeAlias = ClientBatch | m.Failure | m.Returned


def idle_batch(seq: int, count: int, observations: list[Any]) -> ClientBatch:
    """With the rewards and flags of `count` steps in which nothing happened."""
    return ClientBatch(seq, bytes(8 * count), bytes(count), bytes(count), observations)


def repeated(last: ClientBatch | None, size: int) -> ClientBatch:
    """The part of a seat that was not asked: its last observations, and nothing else."""
    assert last
    batch = idle_batch(0, size, last.observations)
    batch.stand_ins = last.stand_ins
    if last.digests:
        batch.digests = digests.of_idle_envs(last.digests, size)
    return batch
