"""The server's side of the native dialect, for clients with the feature `columns`.

Every size comes from the spaces or from a shape that has been checked, and is then held against
the length of the message.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from stepwire._errors import ProtocolError, Topic
from stepwire._wire import frames
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.columns import Columns, InfoRows, Reply
from stepwire._wire.layout import Layout
from stepwire._wire.native import NativeDialect
from stepwire._wire.shapes import MAX_SHAPES, Node, Shape, shape_of

_CUT_SHORT = "its frame is shorter than its columns and rows"


@lru_cache(maxsize=64)
def _fixed_part(size: int, length: int, digested: bool) -> struct.Struct:
    columns = frames.reply_columns(size, length, digested)
    return struct.Struct(frames.REPLY_HEAD.format + "".join(f"{each}s" for each in columns))


class ColumnarDialect(NativeDialect):
    """It owns the shapes that its client has announced."""

    def __init__(
        self, size: int, layout: Layout, actions: Layout, *rest: Any, **named: Any
    ) -> None:
        super().__init__(size, layout, *rest, **named)
        self._requests = frames.RequestFrames(size, layout, actions) if actions.fixed else None
        self._shapes: dict[int, Shape] = {}
        self._step_part = _fixed_part(size, 1, self._digested)
        self._column_sizes = [size * leaf.nbytes for leaf in layout.leaves]
        self._zeros, self._no_finals = bytes(size), bytes(2 * size)
        self._envs = range(size)

    def encode(self, request: m.Request) -> bytes:
        if self._requests and isinstance(request, (m.Step, m.Chunk)):
            return self._requests.write(request)
        return m.frame(request)

    def decode(self, parts: Sequence[Buffer], request: m.Request | None) -> Reply | m.Leave:
        data = parts[0]
        if data[:4] != frames.MARK:
            return super().decode(parts, request)
        if not isinstance(request, m.Advance):
            what = "does not answer its request" if request else "nobody asked for"
            raise ProtocolError(f"it sent a result that {what}")
        fixed = self._step_part
        if type(request) is m.Chunk:
            fixed = _fixed_part(self.size, request.length, self._digested)
        try:
            (
                _,
                extra,
                seq,
                seconds,
                placed,
                rewards,
                terminated,
                truncated,
                infos,
                finals,
                digests,
            ) = fixed.unpack_from(data)
        except struct.error:
            raise ProtocolError(_CUT_SHORT, Topic.SHAPES) from None
        columns = Columns(seq, rewards, terminated, truncated, [], digests, seconds)
        at, extras = fixed.size + extra, None
        if extra:
            extras = decode(frames.EXTRAS, data[fixed.size : at])
            self._learn(extras.shapes)
        if infos != self._zeros:
            at = self._read_infos(columns, infos, data, at)
        if finals != self._no_finals:
            at = self._read_finals(columns, finals, data, at)
        if at > len(data):
            raise ProtocolError(_CUT_SHORT, Topic.SHAPES)
        if extras:
            self._read_values(extras, columns)
            if any(infos[env] for env in columns.infos or ()):
                raise ProtocolError("it sent an env's info both as a row and as a value")
        if request.quiet:
            pass
        elif extras and extras.observations is not None:
            rest = [memoryview(data)[at:], *parts[1:]] if at < len(data) else parts[1:]
            columns.observations = self._read_observations(extras.observations, rest, request)
        else:
            columns.observations = self._read_columns(parts, at, placed, request)
        if columns.finals or not terminated == truncated == self._zeros or type(request) is m.Chunk:
            m.check_flags(terminated + truncated)
            self._check_finals(columns, request)
        return columns

    def _learn(self, announced: list[Node]) -> None:
        if len(self._shapes) + len(announced) > MAX_SHAPES:
            raise ProtocolError(f"it announced more than {MAX_SHAPES} shapes")
        if announced:
            shapes = [shape_of(node, self.codec.depth) for node in announced]
            self._shapes = self._shapes | dict(enumerate(shapes, len(self._shapes) + 1))

    def _shape(self, number: int, of_info: bool) -> Shape:
        shape = self._shapes.get(number)
        if shape is None:
            raise ProtocolError(f"it named shape {number}, and has announced {len(self._shapes)}")
        if of_info and not shape.root.is_dict:
            raise ProtocolError("an info must be a map")
        return shape

    def _read_infos(self, columns: Columns, numbers: bytes, data: Buffer, at: int) -> int:
        """Group the rows that begin at `at` by their shape. Returns where they end."""
        if numbers.count(numbers[0]) == self.size:
            shape = self._shape(numbers[0], True)
            end = at + shape.size * self.size
            columns.info_rows = [InfoRows(shape, self._envs, data[at:end])]
            return end
        groups: dict[int, tuple[Shape, list[int], list[Buffer]]] = {}
        for env, number in enumerate(numbers):
            if number:
                if number not in groups:
                    groups[number] = self._shape(number, True), [], []
                shape, envs, rows = groups[number]
                envs.append(env)
                rows.append(data[at : at + shape.size])
                at += shape.size
        columns.info_rows = [
            InfoRows(shape, envs, b"".join(rows)) for shape, envs, rows in groups.values()
        ]
        return at

    def _read_finals(self, columns: Columns, numbers: bytes, data: Buffer, at: int) -> int:
        """Read the final observations and infos that begin at `at`. Returns where they end."""
        finals = columns.finals = []
        for env, number in enumerate(numbers[: self.size]):
            if number:
                final = m.Final(env, None)
                final.observation, at = self._read_row(self._shape(number, False), data, at)
                if number := numbers[self.size + env]:
                    final.info, at = self._read_row(self._shape(number, True), data, at)
                self._check_final(final)
                finals.append(final)
        return at

    def _read_row(self, shape: Shape, data: Buffer, at: int) -> tuple[Any, int]:
        end = at + shape.size
        if end > len(data):
            raise ProtocolError(_CUT_SHORT, Topic.SHAPES)
        return shape.value(data[at:end]), end

    def _read_columns(
        self, parts: Sequence[Buffer], at: int, placed: bool, request: m.Advance
    ) -> list[Any]:
        """Each leaf's bytes. They begin at `at`, and a column may begin a new part."""
        if not self.layout.fixed or (placed and request.into is None):
            raise ProtocolError("its frame lacks its observations", Topic.SHAPES)
        data, last = parts[0], 0
        columns: list[Any] = []
        for size in self._column_sizes:
            if placed:
                columns.append(None)
                continue
            if size and at == len(data) and last + 1 < len(parts):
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
