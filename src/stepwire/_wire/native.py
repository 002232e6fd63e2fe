"""The server's side of the native dialect: requests out, checked replies in."""

from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError

from stepwire._errors import ProtocolError
from stepwire._wire import columns, digests, uneventful, values
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.layout import Layout


def length_of(request: m.Request) -> int:
    """How many sub-steps a request's answer has."""
    return request.length if type(request) is m.Chunk else 1


def check_flags(flags: bytes) -> None:
    if flags.strip(b"\0\1"):
        raise ProtocolError("`terminated` and `truncated` must hold only 0 and 1")


class NativeDialect:
    name = "native"
    encode = staticmethod(m.frame)

    def __init__(
        self, size: int, layout: Layout, depth: int, digested: bool, verified: bool = False
    ) -> None:
        self.size = size
        self.layout = layout
        self.depth = depth
        self.digested, self.verified = digested, verified
        self.quiet_flags = bytes(size)
        self._usual = uneventful.decoders(size, layout) if layout.fixed and not digested else None
        self._calm = False  # whether the last result was uneventful, as the next will likely be

    def unfinished(self) -> m.Result | None:
        """A native answer arrives whole or not at all."""
        return None

    def decode(
        self, parts: Sequence[Buffer], request: m.Request | None
    ) -> m.Reply | m.Leave | None:
        """The client's message, with its values unpacked, if it fits the request."""
        header, rest = m.split(parts)
        if self._calm and self._usual and type(request) is m.Step:
            inline, placed, raw = self._usual
            usual = raw if rest else inline if request.into is None else placed
            try:
                result = usual(header)
            except (DecodeError, ValueError):
                pass
            else:
                if result.terminated == result.truncated == self.quiet_flags:
                    if rest:
                        result.observations = list(result.observations)
                        self._unpack_observations(result, rest, request)
                    return result
        return self._open(decode(m.FROM_CLIENT, header), rest, request)

    def _open(
        self, reply: Any, rest: Sequence[Buffer], request: m.Request | None
    ) -> m.Reply | m.Leave:
        kind = type(reply)
        if kind is m.Leave or request is None or reply.seq != request.seq:
            pass  # whether it may speak now is for the lockstep core to say
        elif kind is m.Result and isinstance(request, m.Advance):
            self._calm = not reply.infos
            self._open_result(reply, rest, request)
        elif kind is m.Returned and type(request) is m.Call:
            if len(reply.values) != len(request.envs):
                raise ProtocolError(f"it returned {len(reply.values)} values for {request.envs}")
            reply.values = [values.unpack(value, self.depth) for value in reply.values]
        elif kind is m.Failure:
            if reply.env is not None:
                self._check_env(reply.env)
            if reply.rewards:
                self._check_outcome(reply, request)
        else:
            raise ProtocolError(f"a {kind.__name__.lower()} does not answer its request")
        message: m.Reply | m.Leave = reply
        return message

    def _open_result(self, result: m.Result, rest: Sequence[Buffer], request: m.Advance) -> None:
        size = self.size
        if type(request) is m.Reset:
            result.rewards = bytes(8 * size)
            result.terminated = result.truncated = self.quiet_flags
        ended = self._check_outcome(result, request)
        if not request.quiet:
            self._unpack_observations(result, rest, request)
        if result.infos is not None:
            if len(result.infos) != size:
                raise ProtocolError(f"it sent {len(result.infos)} infos for {size} envs")
            result.infos = [self._info(info) for info in result.infos]
        for final in result.finals or ():
            self._open_final(final)
        if self.digested:
            if len(result.digests) != size * digests.record_type(length_of(request)).itemsize:
                raise ProtocolError("`digests` must hold one record for each env")
            for env, _ in result.generators or ():
                self._check_env(env)
        # Verification names the slot and field instead.
        if (ended or result.finals or type(request) is m.Chunk) and not self.verified:
            self._check_finals(result, request)

    def _unpack_observations(
        self, result: m.Result, rest: Sequence[Buffer], request: m.Advance
    ) -> None:
        entries, placed = result.observations, request.into is not None
        columns.unpack_observations(self.layout, entries, rest, self.size, placed, self.depth)

    def _check_outcome(self, outcome: m.Outcome, request: m.Request) -> bool:
        """Whether any flag is set."""
        count = self.size * length_of(request)
        terminated, truncated = outcome.terminated, outcome.truncated
        if len(outcome.rewards) != 8 * count or not len(terminated) == len(truncated) == count:
            raise ProtocolError(
                f"it must send {count} float64 `rewards` and {count} bytes each of "
                "`terminated` and `truncated`"
            )
        if terminated == truncated == self.quiet_flags:
            return False
        check_flags(terminated + truncated)
        return True

    def _open_final(self, final: m.Final) -> None:
        self._check_env(final.env)
        final.observation = values.unpack(final.observation, self.depth)
        final.info = self._info(final.info)
        try:
            self.layout.check(final.observation)
        except ValueError as error:
            raise ProtocolError(f"env {final.env}'s final {error}") from None

    def _check_finals(self, result: m.Result, request: m.Advance) -> None:
        due = due_for_reset(request, result, self.size)
        sent = sorted(final.env for final in result.finals or ())
        if sent != due:
            raise ProtocolError(
                f"it sent final observations for envs {sent}, but they are due for envs {due}"
            )

    def _check_env(self, env: int) -> None:
        if not 0 <= env < self.size:
            raise ProtocolError(f"it named env {env}, but has only {self.size}")

    def _info(self, data: Any) -> Any:
        info = {} if data is None else values.unpack(data, self.depth)
        if not isinstance(info, dict):
            raise ProtocolError("an info must be a map")
        return info


def due_for_reset(request: m.Advance, outcome: m.Outcome, size: int) -> list[int]:
    """The envs that a client resets by itself before it answers."""
    if type(request) is m.Chunk:
        rules = request.reset_if
    elif type(request) is m.Step and request.autoreset:
        rules = bytes([m.IF_TERMINATED | m.IF_TRUNCATED]) * size
    else:
        return []
    length = length_of(request)
    return [
        env
        for env, rule in enumerate(rules)
        if (request.ops is None or request.ops[env] != m.SKIP)
        and must_reset(
            rule,
            1 in outcome.terminated[env * length : (env + 1) * length],
            1 in outcome.truncated[env * length : (env + 1) * length],
        )
    ]


def must_reset(rule: int, terminated: bool, truncated: bool) -> bool:
    return bool(rule & (m.ALWAYS | m.IF_TERMINATED * terminated | m.IF_TRUNCATED * truncated))
