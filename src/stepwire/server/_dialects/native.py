"""The server's side of the native dialect, for clients that send their results as msgpack."""

from collections.abc import Sequence
from operator import or_
from typing import Any

from stepwire._errors import ProtocolError, Topic
from stepwire._wire import digests, space_sizes, sub_steps, turns
from stepwire._wire import messages as m
from stepwire._wire.agents import ORDER
from stepwire._wire.arrays import Buffer, decode, size_topic
from stepwire._wire.features import MODES, Feature
from stepwire._wire.layout import Layout
from stepwire._wire.observations import unpack_observations
from stepwire._wire.values import Codec
from stepwire.server._dialects.base import Dialect, Dismissal
from stepwire.server._dialects.client_batch import ClientBatch, Reply, idle_batch


class NativeDialect(Dialect):
    """It owns the checks of a native client's replies, which hold for frames too."""

    name = "native"
    declares_spaces = True
    resets_itself = False

    def __init__(
        self,
        size: int,
        layout: Layout,
        codec: Codec,
        features: frozenset[str] = frozenset(),
        *,
        digested: bool = False,
        verified: bool = False,
        vector_mode: object = None,
        slots_per_env: int = 1,
        max_message_bytes: int = space_sizes.MAX_BYTES,
    ) -> None:
        """`vector_mode` is the autoreset mode of the VectorEnv that the client serves, if any."""
        self.size, self.layout, self.codec, self.features = size, layout, codec, features
        self.casts_actions = Feature.ANY_DTYPE not in features
        self.digested, self._verified, self._vector_mode = digested, verified, vector_mode
        self._slots_per_env, self._max_message_bytes = slots_per_env, max_message_bytes
        self.serves_a_vector_env = bool(vector_mode)

    @staticmethod
    def stop_message(code: Dismissal, reason: str) -> tuple[bytes, str]:
        return m.pack_message(m.Stop("done" if code == "failed" else code, reason)), ""

    def can_give(self, offered: Layout, wanted: Layout) -> bool:
        return offered.fits(wanted)

    def explain_lack(self, feature: str) -> str:
        if self._slots_per_env > 1:
            return "Its envs have several agents."
        if self.layout.space == turns.SPACE and feature in MODES:
            return turns.ONLY_FOR_TIANSHOU
        if not self._vector_mode:
            return f"It does not list the feature '{feature}'."
        advice = "Have its factory make single envs, or a VectorEnv with another mode."
        if self._vector_mode == "unnamed":
            advice += " stepwire.adapt(env, autoreset_mode=...) names the mode that it has."
        elif self._vector_mode == "next_step" and feature == Feature.SAME_STEP:
            advice += (
                " To keep one that resets on the next step, as EnvPool does, train on "
                "stepwire.gym.BridgeVectorEnv(autoreset_mode='NextStep'); SB3 has no such mode."
            )
        mode = str(self._vector_mode)[:20].upper()
        return f"It serves a VectorEnv whose autoreset mode is {mode!r}. {advice}"

    def encode(self, request: m.Request) -> bytes:
        return m.pack_message(request)

    def decode(self, parts: Sequence[Buffer], request: m.Request | None) -> Reply | m.Leave:
        header, rest = m.split(parts)
        reply = decode(m.FROM_CLIENT, header)
        space_sizes.check_values(header, self._max_message_bytes)
        kind = type(reply)
        if kind is m.Leave:
            pass
        elif request is None or reply.seq != request.seq:
            return idle_batch(reply.seq, 0, [])
        elif kind is m.Result and isinstance(request, m.Advance):
            return self._read_result(reply, rest, request)
        elif kind is m.Returned and type(request) is m.Call:
            if len(reply.values) != len(request.envs):
                raise ProtocolError(f"it returned {len(reply.values)} values for {request.envs}")
            reply.values = self.codec.unpack_each(reply.values)
        elif kind is m.Returned and type(request) is m.Rebuild:
            pass
        elif kind is m.Failure:
            if reply.env is not None:
                self._check_env(reply.env)
            if reply.carried_out is not None and reply.carried_out < 0:
                raise ProtocolError("`carried_out` must be a count")
            if reply.rewards:
                self._check_outcome(reply, request)
            reply.agent_ends = self._checked_ends(reply.agent_ends)
        else:
            raise ProtocolError(f"a {kind.__name__.lower()} does not answer its request")
        for env, _ in getattr(reply, "saved_states", None) or ():
            self._check_env(env)
        message: Reply | m.Leave = reply
        return message

    def _read_result(
        self, result: m.Result, rest: Sequence[Buffer], request: m.Advance
    ) -> ClientBatch:
        if type(request) is m.Reset:
            batch = idle_batch(result.seq, self.size, [])
        else:
            self._check_outcome(result, request)
            batch = ClientBatch(result.seq, result.rewards, result.terminated, result.truncated, [])
        if not request.quiet:
            batch.observations = self._read_observations(result.observations, rest, request)
        if self.digested:
            if (
                len(result.digests)
                != self.size * digests.record_type(m.length_of(request)).itemsize
            ):
                raise ProtocolError("`digests` must hold one record for each env")
            batch.digests = result.digests
        batch.seconds = result.seconds
        self._read_values(result, batch)
        if type(request) is m.Chunk:
            self._read_earlier(result.earlier, batch, request)
        self.check_finals(batch, request)
        return batch

    def _read_observations(
        self, entries: list[Any], rest: Sequence[Buffer], request: m.Advance
    ) -> list[Any]:
        placed = request.into is not None
        self.has_compressed = self.has_compressed or m.Compressed in map(type, entries)
        return unpack_observations(self.layout, entries, rest, self.size, placed, self.codec)

    def _read_values(self, sent: Any, batch: ClientBatch) -> None:
        """Add the infos, finals and the rest that a result or a frame's extras hold as values."""
        if sent.infos is not None:
            if len(sent.infos) != self.size:
                message = f"it sent {len(sent.infos)} infos for {self.size} envs"
                raise ProtocolError(message, Topic.SHAPES)
            infos = enumerate(map(self._info, sent.infos))
            batch.infos = {env: info for env, info in infos if info}
            self.sent_as_values += len(batch.infos)
        if sent.finals:
            for final in sent.finals:
                self._check_env(final.env)
                final.observation = self.codec.unpack(final.observation)
                final.info = self._info(final.info)
                self._check_final(final)
            batch.finals = sorted([*batch.finals, *sent.finals], key=lambda final: final.env)
            self.sent_as_values += len(sent.finals)
        if self.digested:
            for env, _ in sent.saved_states or ():
                self._check_env(env)
            for fingerprint in sent.fingerprints or ():
                self._check_env(fingerprint.env)
            batch.saved_states, batch.fingerprints = sent.saved_states, sent.fingerprints
        dropped = [f"leaves {key} out of its infos" for key in sent.dropped or ()]
        batch.notices = dropped + (sent.notices or [])
        for env, _ in sent.errors or ():
            self._check_env(env)
        batch.cut, batch.errors = [env for env, _ in sent.errors or ()], sent.errors or ()
        if Feature.AGENTS in self.features:
            self._read_agents(sent, batch)

    def _read_earlier(self, sent: m.Earlier | None, batch: ClientBatch, request: m.Chunk) -> None:
        if request.quiet or not (request.every_step or (sent and request.success_keys)):
            return
        if sent is None:
            raise ProtocolError("its chunk has `every_step`, and its reply lacks `earlier`")
        batch.earlier = sub_steps.read(sent, request, self.size, self.layout, self.codec)
        batch.earlier.infos = list(map(self._info, batch.earlier.infos))

    def _checked_ends(self, ends: list[m.AgentEnd] | None) -> list[m.AgentEnd]:
        if not ends or Feature.AGENTS not in self.features:
            return []
        for end in ends:
            self._check_env(end.env)
            if not 0 <= end.steps < 1 << 62:
                raise ProtocolError("an agent's `steps` must be a count")
        return ends

    def _read_agents(self, sent: Any, batch: ClientBatch) -> None:
        batch.agent_ends = self._checked_ends(sent.agent_ends)
        batch.others = [(env, self._info(others)) for env, others in sent.others or ()]
        for env, others in batch.others:
            self._check_env(env)
            if not all(isinstance(each, dict) for each in others.values()):
                raise ProtocolError("an env's `others` must be a map of maps")
            places = range(self._slots_per_env)
            for order in others.get(ORDER, {}).values():
                whole = type(order) is list and all(type(place) is int for place in order)
                if not whole or not all(place in places for place in order):
                    raise ProtocolError("an `order` must be a list of places among the agents")

    def _check_outcome(self, outcome: m.Outcome, request: m.Request) -> None:
        count = self.size * m.length_of(request)
        fields = (outcome.rewards, 8), (outcome.terminated, 1), (outcome.truncated, 1)
        for data, width in fields:
            if len(data) != count * width:
                raise ProtocolError(
                    f"it must send {count} float64 `rewards` and {count} bytes each of "
                    "`terminated` and `truncated`",
                    size_topic(len(data), count, width),
                )
        m.check_flags(outcome.terminated + outcome.truncated)

    def _check_final(self, final: m.Final) -> bool:
        try:
            return self.layout.check(final.observation)
        except ValueError as error:
            raise ProtocolError(f"env {final.env}'s final {error}", Topic.FINALS) from None

    def check_finals(self, batch: ClientBatch, request: m.Advance) -> None:
        if (count := self._slots_per_env) > 1:
            ends = bytes(map(or_, batch.terminated, batch.truncated))
            if any(ends[agent::count] != ends[::count] for agent in range(1, count)):
                raise ProtocolError("all the slots of an env's agents must end in the same step")
        if self._verified:  # verification names the slot and field instead
            return
        due = m.due_for_reset(request, batch.terminated, batch.truncated)
        sent = [final.env for final in batch.finals]
        if sent != due:
            raise ProtocolError(
                f"it sent final observations for envs {sent}, but they are due for envs {due}",
                Topic.FINALS,
            )

    def _check_env(self, env: int) -> None:
        if not 0 <= env < self.size:
            raise ProtocolError(f"it named env {env}, but has only {self.size}")

    def _info(self, data: Any) -> Any:
        info = {} if data is None else self.codec.unpack(data)
        if not isinstance(info, dict):
            raise ProtocolError("an info must be a map")
        return info
