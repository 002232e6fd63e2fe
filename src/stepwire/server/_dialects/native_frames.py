"""The server's side of the native dialect, for clients with the feature `columns`.

Every size comes from the spaces or from a schema that has been checked, and is then held against
the length of the message.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, compress, pairwise
from typing import Any

from stepwire._errors import ProtocolError, Topic
from stepwire._wire import frames, space_sizes
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.layout import Layout
from stepwire._wire.schemas import MAX_SCHEMAS, Node, Schema, schema_of
from stepwire.server._dialects.client_batch import ClientBatch, Reply
from stepwire.server._dialects.native import NativeDialect
from stepwire.server._info_columns import InfoColumns, InfoLayout, KnownLayouts, Run, runs_of

_CUT_SHORT = "its frame is shorter than its columns and rows"


@lru_cache(maxsize=64)
def _fixed_part(size: int, length: int, digested: bool) -> struct.Struct:
    widths = frames.reply_widths(length, digested).values()
    return struct.Struct(frames.REPLY_HEAD.format + "".join(f"{size * each}s" for each in widths))


def _known(schemas: Mapping[int, Schema], number: int, of_info: bool) -> Schema:
    schema = schemas.get(number)
    if schema is None:
        raise ProtocolError(f"it named schema {number}, and has announced {len(schemas)}")
    if of_info and not schema.root.is_dict:
        raise ProtocolError("an info must be a map")
    return schema


def _packed_layout(schemas: Mapping[int, Schema], numbers: bytes) -> InfoLayout:
    """Of rows that follow each other with no gap, as a frame's do."""
    runs, size = [], 0
    for number, first, stop in runs_of(numbers):
        schema = _known(schemas, number, True)
        runs.append(Run(schema, first, stop, size, schema.size))
        size += (stop - first) * schema.size
    return InfoLayout(runs, len(numbers), size)


class FramesDialect(NativeDialect):
    """It owns the schemas that its client has announced."""

    def __init__(
        self, size: int, layout: Layout, actions: Layout, *rest: Any, **named: Any
    ) -> None:
        super().__init__(size, layout, *rest, **named)
        if actions.fixed:
            self.encode = frames.RequestFrames(size, layout, actions).write  # type: ignore[method-assign]
        self.ends_with_columns = layout.fixed
        self._schemas: dict[int, Schema] = {}
        self._layouts = KnownLayouts(partial(_packed_layout, self._schemas))
        # Of the rows that it has sent, for which a table must have room.
        self.info_sizes: set[int] = set()
        self.final_sizes: set[int] = set()
        self._fitting: set[Schema] = set()  # any final observation of these fits the space
        self._step_part = _fixed_part(size, 1, self.digested)
        self._zeros = bytes(size)
        self._envs = range(size)
        # Where each leaf's column lies, counted back from the end of a frame that has them all.
        sizes = self._column_sizes = [size * leaf.nbytes for leaf in layout.leaves]
        total = self._all_columns = sum(sizes)
        edges = pairwise(accumulate(sizes, initial=-total))
        self._places = [
            slice(start, stop or None) if start < stop else slice(0) for start, stop in edges
        ]

    def decode(self, parts: Sequence[Buffer], request: Any) -> Reply | m.Leave:
        data, kind, fixed = parts[0], type(request), self._step_part
        if data[:4] != frames.MARK:
            return super().decode(parts, request)
        if kind is not m.Step:
            fixed = self._fixed_part(request)
        try:
            fields = fixed.unpack_from(data)
        except struct.error:
            raise ProtocolError(_CUT_SHORT, Topic.SHAPES) from None
        extra, seq, seconds, placed, rewards, terminated, truncated, infos, finals, *rest = fields
        batch = ClientBatch(seq, rewards, terminated, truncated, [], rest[1], None, seconds)
        at, extras, zeros = fixed.size + extra, None, self._zeros
        if extra:
            extras = decode(frames.EXTRAS, data[fixed.size : at])
            space_sizes.check_values(data[fixed.size : at], self._max_message_bytes)
            self._learn(extras.schemas)
        if layout := self._layouts[infos]:
            batch.info_rows = InfoColumns(layout, data[at : (at := at + layout.size)])
            self.info_sizes |= layout.row_sizes
        if finals != zeros:
            at = self._read_finals(batch, finals, rest[0], data, at)
        if extras:
            self._read_values(extras, batch)
            if any(infos[env] for env in batch.infos or ()):
                raise ProtocolError("it sent an env's info both as a row and as a value")
        if (
            at + self._all_columns == len(data)
            and self.layout.fixed
            and not (placed or extras or parts[1:])
        ):
            for place in self._places:
                batch.observations.append(data[place])
        else:
            batch.observations = self._find_columns(parts, at, placed, extras, request)
        if batch.finals or terminated != zeros or truncated != zeros or kind is m.Chunk:
            m.check_flags(terminated + truncated)
            self.check_finals(batch, request)
            if kind is m.Chunk:
                self._read_earlier(extras.earlier if extras else None, batch, request)
        return batch

    def decode_landed(self, parts: Sequence[Buffer], request: Any) -> Reply | m.Leave | None:
        if not self._has_only_observations_after(parts[0], request):
            return super().decode_landed(parts, request)
        batch: Any = self.decode(parts, request)
        batch.observations = [None] * len(batch.observations)
        return batch  # type: ignore[no-any-return]

    def _has_only_observations_after(self, head: Buffer, request: Any) -> bool:
        if head[:4] != frames.MARK or not isinstance(request, m.Advance) or request.quiet:
            return False
        if not (size := int.from_bytes(head[4:8], "little")):
            return True
        start = self._fixed_part(request).size
        extras = head[start : start + size]
        return len(extras) == size and decode(frames.EXTRAS, extras).observations is None

    def _fixed_part(self, request: m.Request | None) -> struct.Struct:
        if not isinstance(request, m.Advance):
            what = "does not answer its request" if request else "nobody asked for"
            raise ProtocolError(f"it sent a result that {what}")
        return _fixed_part(self.size, m.length_of(request), self.digested)

    def _learn(self, announced: list[Node]) -> None:
        if len(self._schemas) + len(announced) > MAX_SCHEMAS:
            raise ProtocolError(f"it announced more than {MAX_SCHEMAS} schemas")
        if announced:
            schemas = [schema_of(node, self.codec.depth) for node in announced]
            self._schemas = self._schemas | dict(enumerate(schemas, len(self._schemas) + 1))
            self._layouts = KnownLayouts(partial(_packed_layout, self._schemas))

    def schema(self, number: int, of_info: bool) -> Schema:
        return _known(self._schemas, number, of_info)

    def _read_finals(
        self, batch: ClientBatch, numbers: bytes, info_numbers: bytes, data: Buffer, at: int
    ) -> int:
        """Read the final observations and infos that begin at `at`. Returns where they end."""
        finals = batch.finals = []
        for env in compress(self._envs, numbers):
            number, info_number = numbers[env], info_numbers[env]
            size = self.schema(number, False).size
            info_size = self.schema(info_number, True).size if info_number else 0
            row, info_row = data[at : at + size], data[at + size : (at := at + size + info_size)]
            finals.append(self.read_final(env, number, row, info_number, info_row))
            self.final_sizes.add(size)
            self.info_sizes.add(info_size)
        return at

    def read_final(
        self, env: int, number: int, row: Buffer, info_number: int, info_row: Buffer
    ) -> m.Final:
        schema = _known(self._schemas, number, False)
        info = _known(self._schemas, info_number, True).read(info_row) if info_number else {}
        final = m.Final(env, schema.read(row), info)
        if schema not in self._fitting and self._check_final(final):
            self._fitting.add(schema)
        return final

    def _find_columns(
        self, parts: Sequence[Buffer], at: int, placed: bool, extras: Any, request: m.Advance
    ) -> list[Any]:
        """The observations, wherever they are. The rows end at `at`."""
        if at > len(parts[0]):
            raise ProtocolError(_CUT_SHORT, Topic.SHAPES)
        if request.quiet:
            return []
        if extras and extras.observations is not None:
            rest = [memoryview(parts[0])[at:], *parts[1:]] if at < len(parts[0]) else parts[1:]
            return self._read_observations(extras.observations, rest, request)
        if not self.layout.fixed or (placed and request.into is None):
            raise ProtocolError("its frame lacks its observations", Topic.SHAPES)
        data, last = parts[0], 0
        columns: list[Any] = []
        for size in self._column_sizes:
            if placed:
                columns.append(None)
                continue
            if size and at == len(data) and last + 1 < len(parts):  # it begins a new part
                last += 1
                data, at = parts[last], 0
            columns.append(data[at : at + size])
            at += size
        if at != len(data) or last + 1 != len(parts):
            raise ProtocolError(
                f"its frame must end with {0 if placed else sum(self._column_sizes)} bytes of "
                "observations, right after its rows",
                Topic.SHAPES,
            )
        return columns
