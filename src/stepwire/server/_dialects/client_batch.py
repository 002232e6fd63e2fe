"""`ClientBatch`: one client's part of a batch, in whichever dialect and form it came."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from stepwire._wire import messages as m
from stepwire._wire.arrays import Array, Buffer, raw_bytes
from stepwire._wire.layout import Layout
from stepwire._wire.observations import ValueColumn
from stepwire._wire.schemas import Schema
from stepwire._wire.values import PLAIN, Codec


class InfoRows(NamedTuple):
    """The infos of those of a client's envs that have one schema."""

    schema: Schema
    envs: Sequence[int]
    rows: Buffer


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
    seconds: float = 0.0
    info_rows: Sequence[InfoRows] = ()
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
        infos = dict(self.infos or {})
        for schema, envs, rows in self.info_rows:
            infos.update(zip(envs, schema.root.values(schema.table(rows, len(envs))), strict=True))
        return infos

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
