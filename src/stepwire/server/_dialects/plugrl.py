"""The PlugRL v1 dialect, translated to and from requests and columns.

A PlugRL client drives: it sends `infer`, gets an `action`, and sends `feedback`. Holding back the
action until the trainer steps makes that lockstep. A step is answered once both the feedback and
the next infer are in, since only that infer has the observation after a reset.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from stepwire._errors import IncompatibleClient, OptionError, ProtocolError, Topic
from stepwire._version import __version__
from stepwire._wire import messages as m
from stepwire._wire.actions import unpack_actions
from stepwire._wire.arrays import Array, Buffer, decode
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wire.values import PLAIN
from stepwire._wording import printable
from stepwire.server._dialects.base import Dialect, Dismissal
from stepwire.server._dialects.client_batch import ClientBatch, idle_batch, observation_columns
from stepwire.server._dialects.plugrl_data import (
    Observation,
    Selection,
    can_fill,
    episode_length,
    pack_array,
    split_info,
    unpack_array,
    unpack_vector,
)

STOP = "plugrl-server-stop"
RESYNC = "plugrl-server-resync"
_CLOSING_REASONS = {"resync": RESYNC, "wait": RESYNC, "failed": m.SERVER_ERROR}


class StaleStart(ProtocolError):
    """A first message goes on from an earlier connection. A resync cures a sound client of that."""


class UnfitObservation(ProtocolError):
    """A first observation cannot be read. The client's envs would give the same after a resync."""


class _Message(msgspec.Struct, tag_field="message_type", tag=str.lower):
    env_indices: Any
    step_ids: Any


class Infer(_Message):
    data: Observation
    reuse: Any = None


class _FeedbackData(msgspec.Struct):
    obs: Observation
    rewards: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any] | None = None


class Feedback(_Message):
    data: _FeedbackData


_DECODER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Infer | Feedback)


def metadata(num_envs: int | None, action_horizon: int, action_dim: int | None) -> bytes:
    data = {
        "protocol_version": 1,
        "server": "stepwire",
        "server_version": __version__,
        "action_horizon": action_horizon,
        "features": ["reuse-feedback-obs"],
        "num_envs": num_envs,
        "lockstep": True,
        "action_dim": action_dim,
    }
    data = {key: value for key, value in data.items() if value is not None}
    return m.to_msgpack({"message_type": "metadata", "data": data})


class PlugRLDialect(Dialect):
    """It owns the observations that the next action is for, and a feedback until its infer."""

    name = "PlugRL"
    declares_spaces = False
    resets_itself = True
    rejoins_at_once = True
    casts_actions = False
    actions: Layout

    def __init__(
        self, first_message: Buffer, selection: Selection, depth: int, most: int, flat: bool = False
    ) -> None:
        """`most` is how many envs it may have. With `flat`, each action is a float32 vector."""
        infer = decode(_DECODER, first_message)
        if type(infer) is not Infer:
            raise StaleStart("its first message must be an infer")
        indices = unpack_array(infer.env_indices, "env_indices", "iu")
        if indices.ndim != 1 or not 1 <= len(indices) <= most:
            raise ProtocolError(f"`env_indices` must list 1 to {most} envs (max_envs_per_client)")
        self.size = len(indices)
        self._rows = {index: row for row, index in enumerate(indices.tolist())}
        self._usual_indices = infer.env_indices
        if len(self._rows) != self.size:
            raise ProtocolError("`env_indices` names an env twice")
        if infer.reuse is not None and self._vector(infer.reuse, "reuse", "b").any():
            raise StaleStart("it reused an observation before any feedback", Topic.REUSE)
        self._vector(infer.step_ids, "step_ids", "iu")
        with _first_observation():
            self.space = selection.infer_space(infer.data, self.size)
        self._selection, self._depth, self._flat = selection, depth, flat
        self._infer, self._order = infer, self._order_of(infer)
        self._current: list[Any] = []  # what the next action is for
        self._terminal: dict[int, list[Any]] = {}  # shown instead, until the trainer resets
        # Its observations, and the rest.
        self._feedback: tuple[list[Any], ClientBatch] | None = None
        # What a client with one env has been sent in this episode: chunks, and the actions in them.
        self._chunks_sent = self._actions_sent = 0
        chunks = {Feature.SUMMED_CHUNK} if self.size == 1 else set()
        self.features = frozenset(
            {Feature.SAME_STEP, Feature.DISABLED, Feature.RESET_MASK, *chunks}
        )

    @staticmethod
    def stop_message(code: Dismissal, reason: str) -> tuple[bytes, str]:
        return b"", _CLOSING_REASONS.get(code, STOP)

    def can_give(self, offered: Layout, wanted: Layout) -> bool:
        return can_fill(offered, wanted)

    def check_horizon(self, horizon: int) -> None:
        if horizon > 1 and self.size > 1:
            raise OptionError(
                f"with an action_horizon of {horizon}, a PlugRL client must hold one env, and this "
                f"one has {self.size}: an episode that ended early would split them. Start one "
                "client for each env, or use chunks of one action",
                "action_horizon",
            )

    def check_actions(self, actions: Layout) -> None:
        if not actions.plain:
            raise IncompatibleClient(
                f"a PlugRL client takes one array, not {printable(actions.space)}"
            )

    def explain_lack(self, feature: str) -> str:
        return (
            "A PlugRL client drives and resets its own envs. Do without this, or serve the envs "
            "with `stepwire client`, which can do it."
        )

    def reported_length(self, final_info: dict[Any, Any]) -> int | None:
        return episode_length(final_info)

    def bind(self, observations: Layout, actions: Layout) -> None:
        """Fix the spaces, which other clients may have had a say in."""
        self.layout, self.actions = observations, actions
        with _first_observation():
            self._current = self._selection.columns(self._infer.data, self.size, observations)

    def encode(self, request: m.Request) -> bytes | ClientBatch:
        """The action message, or for a reset the answer itself."""
        size = self.size
        if not isinstance(request, (m.Step, m.Chunk)):
            assert isinstance(request, m.Reset)
            ops = request.ops
            self._terminal = {e: row for e, row in self._terminal.items() if ops and not ops[e]}
            return self._with_observations(idle_batch(request.seq, size, []))
        batch = size, m.length_of(request)
        (action,) = unpack_actions(self.actions, request.actions, batch, PLAIN)
        if self._flat:
            action = action.astype(np.float32).reshape(*action.shape[:2], -1)
        elif action.dtype == np.float16:
            action = action.astype(np.float32)
        if self._order is not None:
            action = action[np.argsort(self._order)]
        data = {"env_ids": self._infer.env_indices, "action": pack_array(action.swapaxes(0, 1))}
        return m.to_msgpack({"message_type": "action", "data": data})

    def unfinished(self) -> ClientBatch | None:
        """A feedback that no infer has followed, with a final for each episode that it ended."""
        if self._feedback is None:
            return None
        last, result = self._feedback
        result.finals = [self._final(env, last, result) for env in self._ended(result)]
        return result

    def decode(self, parts: Sequence[Buffer], request: m.Request | None) -> ClientBatch | None:
        message = decode(_DECODER, parts[0])
        due: Any = None if request is None else Infer if self._feedback else Feedback
        if request is None or type(message) is not due:
            waiting = f"its {due.__name__.lower()} was due" if due else "it was waiting for actions"
            raise ProtocolError(
                f"it broke lockstep: it sent {type(message).__name__.lower()} while {waiting}. "
                "Each action must get one feedback and then one infer"
            )
        order = self._order_of(message)
        self._vector(message.step_ids, "step_ids", "iu")
        if self._feedback is None:
            self._feedback = self._read_feedback(message, order, request)
            return None
        self._infer, self._order = message, order
        result = self._read_infer(message, *self._feedback, request)
        self._feedback = None
        return result

    def _read_feedback(
        self, feedback: Feedback, order: list[int] | None, request: m.Request
    ) -> tuple[list[Any], ClientBatch]:
        data = feedback.data
        outcome = [
            self._vector(data.rewards, "rewards", "fiu").astype("<f8", copy=False),
            self._vector(data.terminated, "terminated", "b"),
            self._vector(data.truncated, "truncated", "b"),
        ]
        infos = split_info(data.info, self.size, self._depth) if data.info else None
        if order is not None:
            outcome = [column[order] for column in outcome]
            infos = infos and [infos[row] for row in order]
        length = m.length_of(request)
        if self.size == 1:
            ended = outcome[1][0] or outcome[2][0]
            if length > 1:
                steps = episode_length(infos[0]) if ended and infos else None
                outcome = _spread(outcome, length, self._last_sub_step(steps, length))
            self._chunks_sent = 0 if ended else self._chunks_sent + 1
            self._actions_sent = 0 if ended else self._actions_sent + length
        rewards, terminated, truncated = (column.tobytes() for column in outcome)
        m.check_flags(terminated + truncated)
        result = ClientBatch(request.seq, rewards, terminated, truncated, [])
        if infos:
            result.infos = dict(enumerate(infos))
            self.sent_as_values += self.size
        return self._columns(data.obs, order), result

    def _last_sub_step(self, steps: int | None, length: int) -> int:
        """Where a chunk ended. Only the `steps` that the client reports for an episode can tell.

        If it ran fewer than it was sent, it runs a prefix of each chunk, which is taken to be the
        longest that fits.
        """
        if steps is None:
            return length - 1
        if steps > self._actions_sent:
            return (steps - 1 - self._actions_sent) % length
        return min((steps - 1) % self._chunks_sent, length - 1)

    def _ended(self, result: ClientBatch) -> list[int]:
        if 1 not in result.terminated and 1 not in result.truncated:
            return []
        flags = np.frombuffer(result.terminated + result.truncated, bool)
        ended: list[int] = np.flatnonzero(flags.reshape(2, self.size, -1).any(axis=(0, 2))).tolist()
        return ended

    def _final(self, env: int, last: list[Any], result: ClientBatch) -> m.Final:
        """The feedback's info moves here, since it is not about the next episode."""
        parts = [c[env].copy() if isinstance(c, np.ndarray) else c[env] for c in last]
        info = result.infos.pop(env, {}) if result.infos else {}
        return m.Final(env, self.layout.join(parts), info)

    def _read_infer(
        self, infer: Infer, last: list[Any], result: ClientBatch, request: m.Request
    ) -> ClientBatch:
        ended = self._ended(result)
        self._current = self._next_observations(infer, last, ended)
        if result.infos:
            for env in result.infos.keys() - ended:
                result.infos[env].pop("episode", None)  # its rows mean nothing for envs that go on
            result.infos = {env: info for env, info in result.infos.items() if info}
        if type(request) is m.Step and not request.autoreset:
            self._terminal = {env: [column[env] for column in last] for env in ended}
        elif ended:
            result.finals = [self._final(env, last, result) for env in ended]
        return self._with_observations(result)

    def _next_observations(self, infer: Infer, last: list[Any], ended: list[int]) -> list[Any]:
        if infer.reuse is None:
            return self._columns(infer.data, self._order)
        reuse = self._vector(infer.reuse, "reuse", "b")
        if 0 not in reuse.tobytes() and not ended:
            return last
        envs = np.arange(self.size) if self._order is None else np.argsort(self._order)
        fresh = envs[~reuse].tolist()
        if not set(ended) <= set(fresh):
            raise ProtocolError("it reused an observation after its episode had ended", Topic.REUSE)
        sent = self._selection.columns(infer.data, len(fresh), self.layout)
        return _replace_rows(last, {env: [c[row] for c in sent] for row, env in enumerate(fresh)})

    def _with_observations(self, result: ClientBatch) -> ClientBatch:
        shown = _replace_rows(self._current, self._terminal) if self._terminal else self._current
        result.observations = observation_columns(shown)
        return result

    def _columns(self, observation: Observation, order: list[int] | None) -> list[Any]:
        columns = self._selection.columns(observation, self.size, self.layout)
        if order is None:
            return columns
        return [[c[row] for row in order] if type(c) is list else c[order] for c in columns]

    def _order_of(self, message: _Message) -> list[int] | None:
        """For each env, its row in this message; None if that is the order it joined with."""
        if message.env_indices == self._usual_indices:
            return None
        indices = unpack_array(message.env_indices, "env_indices", "iu")
        if indices.shape != (self.size,) or set(indices.tolist()) != self._rows.keys():
            raise ProtocolError(
                f"it broke lockstep: every message must name all its {self.size} envs, and its "
                f"{type(message).__name__.lower()} named {printable(indices, 80)}. Have it step "
                "its envs together, or start one client for each env"
            )
        return sorted(range(self.size), key=lambda row: self._rows[int(indices[row])])

    def _vector(self, data: Any, name: str, kinds: str) -> Array:
        return unpack_vector(data, name, kinds, self.size)


@contextmanager
def _first_observation() -> Iterator[None]:
    try:
        yield
    except ProtocolError as error:
        raise UnfitObservation(str(error), error.topic) from None


def _replace_rows(columns: list[Any], rows: dict[int, list[Any]]) -> list[Any]:
    columns = [column.copy() for column in columns]
    for env, parts in rows.items():
        for column, part in zip(columns, parts, strict=True):
            column[env] = part
    return columns


def _spread(outcome: list[Array], length: int, last: int) -> list[Array]:
    """One env's summed reward and flags, put at the last sub-step that it ran."""
    spread = [np.zeros(length, column.dtype) for column in outcome]
    for row, column in zip(spread, outcome, strict=True):
        row[last] = column[0]
    return spread
