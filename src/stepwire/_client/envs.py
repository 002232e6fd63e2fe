"""Steps a list of plain envs, in the order and with the calls that an in-process run makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stepwire._client import calls
from stepwire._client.digesting import DigestingEnv
from stepwire._client.making import close_envs
from stepwire._client.replies import ReplyBuilder
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.actions import unpack_actions
from stepwire._wire.features import MODES, Feature
from stepwire._wire.layout import Layout

_NEVER_RESET: Any = object()


def _wrong_result(error: Exception) -> BridgeError:
    return BridgeError(
        "the env's step must return (observation, reward, terminated, truncated, info), with one "
        f"number for the reward and for each flag ({error}). A reward that is a vector is not "
        "served: have a wrapper make one number of it, and put the vector in the info"
    )


class Envs(ABC):
    """A client's envs, however they are batched."""

    features: frozenset[str]
    varied: Sequence[str] = ()  # "observation" and "action", if the envs differ in those bounds

    def __init__(self, size: int, observation_space: Any, action_space: Any, sample: Any) -> None:
        self.size = size
        self.observations = Layout(observation_space, "observation")
        self.actions = Layout(action_space, "action")
        self.render_mode = getattr(sample, "render_mode", None)
        self.metadata = dict(getattr(sample, "metadata", None) or {})
        self.at: int | None = None  # the env being run, to blame if it raises
        self.prepare((), values.MAX_DEPTH)

    def prepare(self, features: Sequence[str], depth: int, trusted: bool = False) -> None:
        """Begin a run, with the features that its server chose."""
        self.digested = Feature.DIGEST in features
        self.reply = ReplyBuilder(self.observations, self.size, depth, trusted, features)
        self.codec = self.reply.codec

    def per_env(self, packed: list[Any] | None) -> list[Any]:
        return self.codec.unpack_each(packed or [None] * self.size)

    @abstractmethod
    def advance(self, request: m.Advance) -> None:
        """Run a reset, step or chunk, and put what comes of it in the reply."""

    @abstractmethod
    def attest(
        self,
        request: m.Advance,
    ) -> Any:
        """Put the digests of the request just run in the reply. Returns its `generators`."""

    @abstractmethod
    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each env that the request names."""

    @abstractmethod
    def close(self) -> None: ...


class EnvList(Envs):
    """Envs that are stepped one after another. It owns each one's last observation."""

    features = frozenset(
        {
            *MODES,
            Feature.NO_AUTORESET,
            Feature.MASK,
            Feature.RESET_MASK,
            Feature.CHUNK,
            Feature.REPLAY,
        }
    )

    def __init__(self, envs: list[Any]) -> None:
        self.envs = envs
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, envs[0])
        self.varied = [
            root
            for root, first in (("observation", self.observations), ("action", self.actions))
            if not all(first.equals(Layout(getattr(env, f"{root}_space"), root)) for env in envs)
        ]
        # The usual observation, one array that is already right, is copied without a call.
        plain = self.observations.plain
        self._usual = (plain.dtype, plain.shape) if plain else (None, None)
        self._step_all = bytes([m.STEP]) * self.size

    def prepare(self, features: Sequence[str], depth: int, trusted: bool = False) -> None:
        super().prepare(features, depth, trusted)
        layouts = self.observations, self.actions
        self._digesting = [
            DigestingEnv(env, *layouts, Feature.REPLAY in features)
            for env in self.envs
            if self.digested
        ]
        self._runners = self._digesting or self.envs
        self._last = [_NEVER_RESET] * self.size

    def advance(self, request: m.Advance) -> None:
        for digesting in self._digesting:
            digesting.begin()
        if type(request) is m.Step:
            self._step(request)
        elif type(request) is m.Chunk:
            self._chunk(request)
        elif type(request) is m.Reset:
            self._reset(request)

    def _step(self, request: m.Step) -> None:
        reply, last, size, ops = self.reply, self._last, self.size, request.ops
        columns = unpack_actions(self.actions, request.actions, (size,), self.codec)
        actions = self.actions.rows(columns, size)
        rewards, ndarray = reply.rewards, np.ndarray
        dtype, shape = self._usual
        column: Any = dtype is not None and reply.columns[0]
        index = 0
        try:
            for index, env in enumerate(self._runners):
                if ops is None or ops[index] == m.STEP:
                    result = env.step(actions[index])
                    try:
                        seen, rewards[index], terminated, truncated, info = result
                        if terminated or truncated:
                            reply.terminated[index] = bool(terminated)
                            reply.truncated[index] = bool(truncated)
                    except (TypeError, ValueError) as error:
                        raise _wrong_result(error) from None
                    if (terminated or truncated) and request.autoreset:
                        reply.put_final(index, seen, info)
                        seen, info = env.reset()
                elif ops[index] == m.RESET:
                    seen, info = env.reset()
                else:
                    self._repeat(index)
                    continue
                last[index] = seen
                if type(seen) is ndarray and seen.dtype is dtype and seen.shape == shape:
                    column[index] = seen
                else:
                    reply.put(index, seen)
                if info:
                    reply.put_info(index, info)
        finally:
            self.at = index

    def _chunk(self, request: m.Chunk) -> None:
        reply, length = self.reply, request.length
        columns = unpack_actions(self.actions, request.actions, (self.size, length), self.codec)
        seeds = self.per_env(request.seeds)
        for index in self._chosen(request):
            env, start = self._runners[index], index * length
            actions = self.actions.rows([column[index] for column in columns], length)
            for at, action in enumerate(actions, start):
                result = env.step(action)
                try:
                    seen, reply.rewards[at], terminated, truncated, info = result
                    reply.terminated[at], reply.truncated[at] = bool(terminated), bool(truncated)
                except (TypeError, ValueError) as error:
                    raise _wrong_result(error) from None
            span = slice(start, start + length)
            rule = request.reset_if[index]
            if m.must_reset(rule, 1 in reply.terminated[span], 1 in reply.truncated[span]):
                reply.put_final(index, seen, info)
                seen, info = env.reset() if seeds[index] is None else env.reset(seed=seeds[index])
            self._show(index, seen, info)

    def _reset(self, request: m.Reset) -> None:
        seeds, options = self.per_env(request.seeds), self.per_env(request.options)
        generators = self.per_env(request.generators)
        for index in self._chosen(request):
            if generators[index] is not None:
                _restore(self.envs[index].unwrapped, generators[index])
            given = {} if options[index] is None else {"options": options[index]}
            result = self._runners[index].reset(seed=seeds[index], **given)
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError("the env's reset must return (observation, info)")
            self._show(index, *result)

    def _chosen(self, request: m.Advance) -> Iterator[int]:
        for index, op in enumerate(request.ops or self._step_all):
            self.at = index
            if op == m.SKIP:
                self._repeat(index)
            else:
                yield index

    def _show(self, index: int, observation: Any, info: Any) -> None:
        self._last[index] = observation
        self.reply.put(index, observation)
        if info:
            self.reply.put_info(index, info)

    def _repeat(self, index: int) -> None:
        if self._last[index] is not _NEVER_RESET:
            self.reply.put(index, self._last[index])
            if self.digested:  # as in-process, a call may have changed an array that the env reuses
                self._digesting[index].saw(self._last[index])

    def attest(self, request: m.Advance) -> Any:
        length, envs = m.length_of(request), self._digesting
        self.reply.digests[:] = b"".join([env.record(length) for env in envs])
        return [(index, env.generator) for index, env in enumerate(envs) if env.generator] or None

    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        return calls.apply_each(map(self._blame, request.envs), request, args, kwargs)

    def _blame(self, index: int) -> Any:
        self.at = index
        return self.envs[index]

    def close(self) -> None:
        close_envs(self.envs)


def _restore(env: Any, generator: np.random.Generator) -> None:
    """In place where possible, since an env may have handed its generator to its parts."""
    if type(env.np_random.bit_generator) is type(generator.bit_generator):
        env.np_random.bit_generator.state = generator.bit_generator.state
    else:
        env.np_random = generator
