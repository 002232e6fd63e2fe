"""Collects what the envs give during one request, and makes the reply."""

import struct
from collections.abc import Collection, Sequence
from itertools import chain
from math import isnan
from typing import Any, TypeAlias

import numpy as np

from stepwire._client.serving.earlier import EarlierSteps
from stepwire._client.serving.sheets import Sheet, TableSheet
from stepwire._wire import frames, values
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wire.observations import INLINE_BYTES, pack_observations
from stepwire._wire.schemas import SchemaWriter

_MOST_ANNOUNCEMENTS = 100
_pack_head = frames.REPLY_HEAD.pack

Encoded: TypeAlias = tuple[bytes, Sequence[Buffer]]  # a message, and the raw buffers after it
IN_THE_TABLE: Encoded = b"", ()


def _check_info(info: Any) -> None:
    if not isinstance(info, dict):
        raise TypeError(f"the env's info is a {type(info).__name__}, and must be a dict")


class _Announcements:
    """Things that the server is told once."""

    def __init__(self) -> None:
        self.unsent: list[str] = []
        self._known: set[str] = set()

    def add(self, text: str) -> None:
        if text not in self._known and len(self._known) < _MOST_ANNOUNCEMENTS:
            self._known.add(text)
            self.unsent.append(m.as_unicode(text))


class ReplyBuilder:
    """It owns the reply in the making, and the schemas that its infos have.

    Everything is copied as it is given, since envs reuse their arrays and dicts. For a server
    without the feature `columns`, no info has a schema, and the reply is a msgpack `result`.
    """

    def __init__(
        self, layout: Layout, size: int, depth: int, trusted: bool, features: Collection[str]
    ) -> None:
        self.layout, self.size = layout, size
        self.notices, self._dropped = _Announcements(), _Announcements()
        self.codec = values.Codec(depth, trusted, self.notices.add)
        self._compress, self._digested = Feature.LZ4 in features, Feature.DIGEST in features
        self._schemas = SchemaWriter(depth) if Feature.COLUMNS in features else None
        self._flat_schemas = self._schemas.flat if self._schemas else {}
        self._fitting: set[int] = set()  # any final observation of these schemas fits the space
        self._array_schemas: dict[tuple[Any, ...], int] = {}  # by dtype and shape
        self._is_small = layout.nbytes * size < INLINE_BYTES
        self._described = self._compress or not layout.fixed  # in the extras
        self._memory: Any = None
        self._shared: dict[tuple[int, ...], list[Any]] = {}
        self.announces = False  # whether a finished reply may hold what is said only once
        self.agent_ends: list[m.AgentEnd] = []
        self._others: list[tuple[int, Any]] = []
        self.fingerprints: list[m.Fingerprint] | None = None  # beside the `generators`
        self._earlier: EarlierSteps | None = None
        self._own = Sheet.private(layout, size, 1, self._digested)
        self._no_rows = [b""] * size
        self._use(self._own)
        self.begin(1, None, None, None)

    def begin(self, length: int, into: list[int] | None, memory: Any, sheet: Sheet | None) -> None:
        """`sheet` is the table's, if the request has come through that."""
        if sheet is None:
            if length != self._own.length:
                self._own = Sheet.private(self.layout, self.size, length, self._digested)
            sheet = self._own
        if sheet is not self._sheet:
            self._use(sheet)
        any(map(*sheet.clearing))
        self._earlier = None
        self._info_rows = self._no_rows.copy()
        self._info_values: list[Any] | None = None
        self.errors: list[tuple[int, str]] | None = None
        self._final_rows: dict[int, tuple[bytes, bytes]] = {}  # an observation's and an info's
        self._final_values: list[m.Final] = []
        self.columns = sheet.observations if into is None else self._columns_in(memory, (*into,))

    def _use(self, sheet: Sheet) -> None:
        self._sheet, self._info_schemas = sheet, sheet.info_schemas
        self.rewards, self.terminated, self.truncated = sheet.outcomes
        self.digests = sheet.digests

    def _columns_in(self, memory: Any, offsets: tuple[int, ...]) -> list[Any]:
        if memory is not self._memory:
            self._memory, self._shared = memory, {}
        if offsets not in self._shared:
            self._shared[offsets] = [
                np.ndarray(own.shape, own.dtype, memory, offset) if type(own) is not list else own
                for own, offset in zip(self._own.observations, offsets, strict=True)
            ]
        return self._shared[offsets]

    def put(self, env: int, observation: Any) -> None:
        parts, columns = self.layout.split(observation), self.columns
        for index, leaf in enumerate(self.layout.leaves):
            part = parts[index]
            columns[index][env] = leaf.conform(part) if leaf.fixed else self.codec.pack(part)

    def put_all(self, observations: Any) -> None:
        parts = self.layout.split(observations)
        for leaf, column, part in zip(self.layout.leaves, self.columns, parts, strict=True):
            if leaf.fixed:
                column[:] = leaf.conform(part, (self.size,))
            else:
                column[:] = self.codec.pack_each(part)

    def put_info(self, env: int, info: Any) -> None:
        if type(info) is dict:
            numbers = info.values()
            if flat := self._flat_schemas.get((*info, *map(type, numbers))):
                number, pack, float32_keys = flat
                try:
                    for key in float32_keys:
                        if isnan(info[key]):
                            break
                    else:
                        self._info_rows[env] = pack(*numbers)
                        self._info_schemas[env] = number
                        return
                except struct.error:  # an int past 64 bits
                    pass
        if written := self._write_info(info):
            self._info_schemas[env], self._info_rows[env] = written
        else:
            self._info_values = self._info_values or [None] * self.size
            self._info_values[env] = self.codec.pack_info(info, self._dropped.add)

    def _write_info(self, info: Any) -> tuple[int, bytes] | None:
        _check_info(info)
        return self._schemas.write(info) if self._schemas else None

    def _write_final(self, observation: Any) -> tuple[int, bytes] | None:
        if type(observation) is not np.ndarray:
            return self._schemas.write(observation) if self._schemas else None
        form = observation.dtype, observation.shape
        if number := self._array_schemas.get(form):
            return number, observation.tobytes()
        if self._schemas and (written := self._schemas.write(observation)):
            self._array_schemas[form] = written[0]
            return written
        return None

    def put_final(self, env: int, observation: Any, info: Any) -> None:
        """Call it in the order of the envs."""
        seen = self._write_final(observation)
        if not (seen and seen[0] in self._fitting) and self.layout.check(observation) and seen:
            self._fitting.add(seen[0])
        if seen and (last_info := self._write_info(info) if info else (0, b"")):
            sheet, self._final_rows[env] = self._sheet, (seen[1], last_info[1])
            sheet.final_schemas[env], sheet.final_info_schemas[env] = seen[0], last_info[0]
            return
        if info:
            _check_info(info)
        try:
            packed = self.codec.pack(observation)
        except values.CannotTravel:  # it is only like an array, as LazyFrames is
            pairs = zip(self.layout.leaves, self.layout.split(observation), strict=True)
            parts = [np.asarray(part) if leaf.fixed else part for leaf, part in pairs]
            plainer = self.layout.join(parts)
            self.codec.notify_changed(observation, plainer)
            packed = self.codec.pack(plainer)
        self._final_values.append(
            m.Final(env, packed, self.codec.pack_info(info or {}, self._dropped.add))
        )

    def begin_earlier(self, request: m.Chunk) -> EarlierSteps:
        """What is put in it goes with this reply."""
        parts = self.size, self.layout, self.codec, self._pack_info, self._digested
        self._earlier = EarlierSteps(request, *parts)
        return self._earlier

    def _pack_info(self, info: Any) -> Any:
        _check_info(info)
        return self.codec.pack_info(info, self._dropped.add)

    def put_others(self, env: int, others: dict[str, Any]) -> None:
        self._others.append((env, self.codec.pack_info(others, self._dropped.add)))

    def take_agent_ends(self) -> list[m.AgentEnd]:
        ends, self.agent_ends = self.agent_ends, []
        return ends

    def outcome(self) -> dict[str, Any]:
        """The rewards and flags, as fields of a message."""
        rewards = self.rewards.cast("B")
        return {"rewards": rewards, "terminated": self.terminated, "truncated": self.truncated}

    def finish(self, request: m.Advance, seconds: float, saved_states: Any) -> Encoded:
        if self._schemas is None:
            return self._as_result(request, seconds, saved_states)
        sheet, schemas = self._sheet, self._schemas.unannounced
        loose = self._info_values or self._final_values or saved_states or self.errors
        loose = loose or schemas or self.agent_ends or self._others
        if (
            not loose
            and type(sheet) is TableSheet
            and sheet.put(seconds, self._info_rows, self._final_rows, self._earlier)
        ):
            return IN_THE_TABLE
        entries, extras, placed = None, b"", request.into is not None
        buffers: Sequence[Buffer]
        inline, buffers = (sheet.raw, ()) if self._is_small else ((), sheet.raw)
        if self._described or placed or request.quiet:
            inline, buffers = (), ()
            if self._described and not request.quiet:
                entries, buffers = self._observation_entries(request)
        if loose or entries or self._earlier:
            extras = m.to_msgpack(frames.Extras(schemas, entries, **self._values(saved_states)))
        head = _pack_head(len(extras), request.seq, seconds, placed)
        finals = chain.from_iterable(self._final_rows.values()) if self._final_rows else ()
        return b"".join([head, *sheet.fixed, extras, *self._info_rows, *finals, *inline]), buffers

    def _as_result(self, request: m.Advance, seconds: float, saved_states: Any) -> Encoded:
        entries, buffers = self._observation_entries(request)
        result = m.Result(
            seq=request.seq,
            seconds=seconds,
            observations=entries,
            digests=bytes(self.digests),
            **self.outcome(),
            **self._values(saved_states),
        )
        return m.pack_message(result), buffers

    def _observation_entries(self, request: m.Advance) -> tuple[Any, Sequence[Buffer]]:
        if request.quiet:
            return [], ()
        if request.into is not None:
            return [own if type(own) is list else None for own in self.columns], ()
        return pack_observations(self.columns, self._compress)

    def _values(self, saved_states: Any) -> dict[str, Any]:
        self.announces = True
        agent_ends, others, self._others = self.take_agent_ends(), self._others, []
        return {
            "infos": self._info_values,
            "finals": self._final_values or None,
            "earlier": self._earlier and self._earlier.finish(self._compress),
            "saved_states": saved_states,
            "fingerprints": self.fingerprints,
            "errors": self.errors,
            "agent_ends": agent_ends or None,
            "others": others or None,
            "dropped": self._dropped.unsent or None,
            "notices": self.notices.unsent or None,
        }

    def delivered(self) -> None:
        """The finished reply goes to the server, so what it announces need not be said again."""
        self.announces, self.notices.unsent, self._dropped.unsent = False, [], []
        if self._schemas:
            self._schemas.unannounced = []
