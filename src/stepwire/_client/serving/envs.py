"""Steps a list of plain envs, in the order and with the calls that an in-process run makes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepwire._client.apis.advice import advice_on_reset, advice_on_step
from stepwire._client.fingerprints.taking import Fingerprinter
from stepwire._client.making import Origin, close_envs
from stepwire._client.saving.monitors import would_empty_monitor_file
from stepwire._client.saving.saved_state import SavedState
from stepwire._client.serving import calls
from stepwire._client.serving.containing import ContainingEnv
from stepwire._client.serving.digesting import DigestingEnv
from stepwire._client.serving.own_generators import InTurn, OwnGenerators
from stepwire._client.serving.replies import ReplyBuilder
from stepwire._errors import BridgeError, Unsupported
from stepwire._wire import messages as m
from stepwire._wire import resets, sub_steps, turns, values
from stepwire._wire.actions import unpack_actions
from stepwire._wire.agents import Agents
from stepwire._wire.features import MODES, Feature
from stepwire._wire.layout import Layout

_NEVER_RESET: Any = object()


def _wrong_result(error: Exception, result: Any) -> BridgeError:
    return BridgeError(
        "the env's step must return (observation, reward, terminated, truncated, info), with one "
        f"number for the reward and for each flag ({error}). A reward that is a vector is not "
        "served: have a wrapper make one number of it, and put the vector in the info. "
        + advice_on_step(result)
    )


class Envs(ABC):
    """A client's envs, however they are batched."""

    features: frozenset[str]
    notices_of_loss: Sequence[str] = ()  # what replacing this client would cost
    varied: Sequence[str] = ()  # "observation" and "action", if the envs differ in those bounds
    agents: Agents | None = None  # if each env has several, and takes a slot for each
    used = False  # whether they have served a run
    remade = False  # whether others have, in this process

    def __init__(self, size: int, observation_space: Any, action_space: Any, sample: Any) -> None:
        self.size = size
        self.observations = Layout(observation_space, "observation")
        self.actions = Layout(action_space, "action")
        self.render_mode = getattr(sample, "render_mode", None)
        self.metadata = dict(getattr(sample, "metadata", None) or {})
        self.at: int | None = None  # the env being run, to blame if it raises
        self.advice = ""  # on what it raised
        self.notes = calls.Notes()  # on the last call
        self.prepare((), values.MAX_DEPTH)

    def prepare(self, features: Sequence[str], depth: int, trusted: bool = False) -> None:
        """Begin a run, with the features that its server chose."""
        self.digested = Feature.DIGEST in features
        self.reply = ReplyBuilder(self.observations, self.size, depth, trusted, features)
        self.codec = self.reply.codec

    def note_use(self) -> None:
        """They have served a run."""
        self.used = True

    def per_env(self, packed: list[Any] | None) -> list[Any]:
        return self.codec.unpack_each(packed or [None] * self.size)

    def keywords_of(self, request: m.Reset) -> dict[str, Any]:
        """Those that every env's reset gets."""
        packed = {"seed": None} if request.keywords is None else request.keywords
        return {key: self.codec.unpack(value) for key, value in packed.items()}

    # These three put what comes of a request in the reply.

    @abstractmethod
    def reset(self, request: m.Reset) -> None: ...

    @abstractmethod
    def step(self, request: m.Step) -> None: ...

    def chunk(self, request: m.Chunk) -> None:
        raise Unsupported("these envs take no chunks")

    @abstractmethod
    def put_digests(self, request: m.Advance) -> Any:
        """Put the digests of the request just run in the reply. Returns its `generators`."""

    @abstractmethod
    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each env that the request names."""

    def rebuild(self, request: m.Rebuild) -> None:
        raise Unsupported("these envs cannot be made again")

    @abstractmethod
    def close(self) -> None: ...


class _NotStepping(NamedTuple):
    """Its step gives the observation and info of `instead`, with no reward and no flags."""

    instead: Callable[[], tuple[Any, Any]]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        observation, info = self.instead()
        return observation, 0.0, False, False, info


class EnvList(Envs):
    """Envs that are stepped one after another. It owns each one's last observation."""

    features = frozenset(
        {
            *MODES,
            Feature.KEYWORDS,
            Feature.LAYERS,
            Feature.NO_AUTORESET,
            Feature.MASK,
            Feature.RESET_MASK,
            Feature.CHUNK,
            Feature.SUB_STEPS,
            Feature.REPLAY,
            Feature.CONTAIN_ERRORS,
        }
    )

    fault_info: Sequence[tuple[str, Any]] = ()  # added to the info of an env that has raised

    def __init__(self, envs: list[Any], origin: Origin | None = None) -> None:
        """Without an `origin`, they stand in for envs that cannot be seen or made again."""
        self.envs, self._origin = envs, origin
        if origin:
            self.features |= {Feature.FINGERPRINT, Feature.REBUILD}
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, envs[0])
        if self.observations.space == turns.SPACE:  # Tianshou resets its envs itself
            self.features -= {Feature.SAME_STEP, Feature.NEXT_STEP, Feature.CHUNK}
        if Feature.CHUNK not in self.features:
            self.features -= {Feature.SUB_STEPS}
        self.varied = [
            root
            for root, first in (("observation", self.observations), ("action", self.actions))
            if not all(first.equals(Layout(getattr(env, f"{root}_space"), root)) for env in envs)
        ]
        if any(map(would_empty_monitor_file, envs)):
            self.notices_of_loss = [
                "has a Monitor that writes a file, which a replacement would empty. Use the "
                "episode log, or on_client_lost='replay'"
            ]
        # The usual observation, one array that is already right, is copied without a call.
        plain = self.observations.plain
        self._usual = (plain.dtype, plain.shape) if plain else (None, None)
        self._step_all = bytes([m.STEP]) * self.size

    def prepare(self, features: Sequence[str], depth: int, trusted: bool = False) -> None:
        super().prepare(features, depth, trusted)
        self._replayable = Feature.REPLAY in features
        self._fingerprinted = Feature.FINGERPRINT in features
        unmade: list[Any] = [None] * self.size
        self._saved = unmade.copy()
        self._fingerprinters: dict[int, Fingerprinter] = {}
        self._containing = unmade * (Feature.CONTAIN_ERRORS in features)
        self._digesting = unmade * self.digested
        self._runners: Any = self._digesting or self._containing or self.envs
        self._generators = OwnGenerators(len(self.agents or (None,)))
        self._last = [_NEVER_RESET] * self.size
        self._equip(range(self.size))

    def _equip(self, indices: Iterable[int]) -> None:
        """Give these envs, which have yet to be asked anything, what the run's features need."""
        for index in indices:
            env, self._last[index] = self.envs[index], _NEVER_RESET
            whole = self.whole_env(index)
            state = self._saved[index] = self.saved_state(index)
            if self._fingerprinted and self._origin and whole is not None:
                shared, alone = self._origin.shared, self.size == len(self.agents or (None,))
                self._fingerprinters[index] = Fingerprinter(index, whole, state, shared, alone)
            if self._containing:
                env = self._containing[index] = ContainingEnv(env, self.fault_info)
            if self._digesting:
                save, fingerprinter = partial(self._save, index), self._fingerprinters.get(index)
                layouts = self.observations, self.actions
                self._digesting[index] = DigestingEnv(env, *layouts, save, fingerprinter)

    def whole_env(self, index: int) -> Any:
        """What the factory made, if this is the first of its slots, and otherwise None."""
        return self.envs[index]

    def saved_state(self, index: int) -> SavedState:
        return SavedState(self.whole_env(index), leads=not index)

    def rebuild(self, request: m.Rebuild) -> None:
        for index, env in self._made_again(request).items():
            self.envs[index] = env
        self._equip(request.envs)

    def _made_again(self, request: m.Rebuild) -> dict[int, Any]:
        """New envs, by their first slots. The old ones are all closed before, as at the end."""
        if not self._origin or not set(request.envs) <= set(range(self.size)):
            raise BridgeError(f"it has no envs {request.envs} that it could make again")
        slots = len(self.agents or (None,))
        firsts = sorted({at - at % slots for at in request.envs})
        seeds = dict(zip(request.envs, request.global_seeds, strict=False))
        self.remade, made = True, {}
        with self._origin.shared.making():
            if firsts:  # or closing might draw on the generators of an env that stays
                self._generators.give_turn(firsts[0])
            close_envs([self.whole_env(first) for first in firsts])
            for first in firsts:
                self.at = first
                self._generators.begin(first, seeds.get(first))
                made[first] = self._origin.make_again(self.whole_env(first), first // slots, first)
        self.at = None
        if self._generators and self.size > slots and type(self._runners) is list:
            self._runners = InTurn(self._runners, self._generators)
        return made

    def step(self, request: m.Step) -> None:
        reply, last = self.reply, self._last
        if self._digesting:
            self._begin_digests()
        runners = self._masked(request.ops) if request.ops else enumerate(self._runners)
        columns = unpack_actions(self.actions, request.actions, (self.size,), self.codec)
        actions = columns[0] if self.actions.bare else self.actions.rows(columns, self.size)
        rewards, ndarray = reply.rewards, np.ndarray
        dtype, shape = self._usual
        column: Any = dtype is not None and reply.columns[0]
        index = 0
        try:
            for index, env in runners:
                result = env.step(actions[index])
                try:
                    seen, rewards[index], terminated, truncated, info = result
                    ended = (terminated or truncated) and bool(terminated) | bool(truncated)
                except (TypeError, ValueError) as error:
                    raise _wrong_result(error, result) from None
                if ended:
                    reply.terminated[index] = bool(terminated)
                    reply.truncated[index] = bool(truncated)
                    if request.autoreset:
                        reply.put_final(index, seen, info)
                        seen, info = env.reset()
                last[index] = seen
                if type(seen) is ndarray and seen.dtype is dtype and seen.shape == shape:
                    column[index] = seen
                else:
                    reply.put(index, seen)
                if info:
                    reply.put_info(index, info)
        except BaseException:
            self.at = index
            raise
        if self._containing:
            self._report_errors()

    def _save(self, index: int) -> Any:
        try:
            return self.codec.pack(self._saved[index].save()) if self._replayable else None
        except values.CannotTravel as error:
            raise BridgeError(
                f"what its env's state_dict() returns cannot be saved: {error}. Have it return "
                "numbers, text, arrays, and lists or dicts of them"
            ) from None

    def _report_errors(self) -> None:
        for index, env in enumerate(self._containing):
            if env.unreported:
                text, env.unreported = m.as_unicode(env.unreported[-20_000:]), ""
                self.reply.errors = [*(self.reply.errors or ()), (index, text)]

    def _masked(self, ops: bytes) -> Iterator[tuple[int, Any]]:
        """Each env, or what stands in for it in a step that it does not take."""
        for index, (op, env) in enumerate(zip(ops, self._runners, strict=True)):
            if op == m.STEP:
                yield index, env
            elif op == m.RESET:
                yield index, _NotStepping(env.reset)
            elif self._last[index] is not _NEVER_RESET:  # in a replay, its turn may be yet to come
                yield index, _NotStepping(partial(self._untouched, index))

    def _untouched(self, index: int) -> tuple[Any, None]:
        return self._again(index), None

    def _begin_digests(self) -> None:
        for env in self._digesting:
            env.begin()

    def chunk(self, request: m.Chunk) -> None:
        self._begin_digests()
        reply, length = self.reply, request.length
        columns = unpack_actions(self.actions, request.actions, (self.size, length), self.codec)
        seeds = self.per_env(request.seeds)
        earlier = reply.begin_earlier(request) if sub_steps.are_asked_for(request) else None
        for index in self._chosen(request):
            env, start = self._runners[index], index * length
            actions = self.actions.rows([column[index] for column in columns], length)
            for at, action in enumerate(actions, start):
                result = env.step(action)
                try:
                    seen, reply.rewards[at], terminated, truncated, info = result
                    reply.terminated[at], reply.truncated[at] = bool(terminated), bool(truncated)
                except (TypeError, ValueError) as error:
                    raise _wrong_result(error, result) from None
                if earlier:
                    earlier.put(index, at - start, seen, info)
            if earlier and self._digesting:
                self._digesting[index].earlier = earlier.digest(index)
            span = slice(start, start + length)
            rule = request.reset_if[index]
            if m.must_reset(rule, 1 in reply.terminated[span], 1 in reply.truncated[span]):
                reply.put_final(index, seen, info)
                seen, info = env.reset() if seeds[index] is None else env.reset(seed=seeds[index])
            self._show(index, seen, info)
        self._report_errors()

    def reset(self, request: m.Reset) -> None:
        self._begin_digests()
        seeds, options = self.per_env(request.seeds), self.per_env(request.options)
        saved_states, logbooks = self.per_env(request.saved_states), self.per_env(request.logbooks)
        for index in self._chosen(request):
            self._generators.give_turn(index)
            if logbooks[index]:
                self._saved[index].logbook.restore(logbooks[index])
            if saved_states[index] is not None:
                self._saved[index].restore(saved_states[index])
            given = resets.arguments_of(self.keywords_of(request), seeds[index], options[index])
            try:
                result = self._runners[index].reset(**given)
                if not isinstance(result, (tuple, list)) or len(result) != 2:
                    raise TypeError("the env's reset must return (observation, info)")
                self._show(index, *result)
            except (TypeError, ValueError, RuntimeError) as error:
                self.advice = advice_on_reset(error, self.envs[index]) or ""
                raise

    def _chosen(self, request: m.Advance) -> Iterator[int]:
        for index, op in enumerate(request.ops or self._step_all):
            self.at = index
            if op != m.SKIP:
                yield index
            elif self._last[index] is not _NEVER_RESET:
                self.reply.put(index, self._again(index))

    def _show(self, index: int, observation: Any, info: Any) -> None:
        self._last[index] = observation
        self.reply.put(index, observation)
        if info:
            self.reply.put_info(index, info)

    def _again(self, index: int) -> Any:
        """The observation that an untouched env shows."""
        if self.digested:  # as in-process, a call may have changed an array that the env reuses
            self._digesting[index].saw(self._last[index])
        return self._last[index]

    def put_digests(self, request: m.Advance) -> Any:
        length, envs = m.length_of(request), self._digesting
        self.reply.digests[:] = b"".join([env.record(length) for env in envs])
        saved = [(index, env.generator) for index, env in enumerate(envs) if env.generator]
        self.reply.fingerprints = None
        if saved and self._fingerprinted:
            self.reply.fingerprints = [self._fingerprint(index) for index, _ in saved]
        return saved or None

    def _fingerprint(self, index: int) -> m.Fingerprint:
        # An env's later agents have nothing of their own.
        fingerprint = self._digesting[index].fingerprint or m.Fingerprint(index)
        logbook = self._saved[index].logbook
        fingerprint.logbook, logbook.unsent = logbook.unsent, b""
        return fingerprint

    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        with self.watching(request):
            return calls.apply_each(self.reached(request), request, args, kwargs, self.notes)

    @contextlib.contextmanager
    def watching(self, request: m.Call) -> Iterator[None]:
        """Note whether the block's call changes any env, if the server asks or that is plain."""
        if not self._fingerprinted or request.op in m.SETS:
            yield
            return
        slots = len(self.agents or (None,))
        at_risk = [
            self._fingerprinters[first]
            for first in {index - index % slots for index in request.envs}
            if not calls.runs_no_code(self.whole_env(first), request)
        ]
        if at_risk and not request.watched:
            yield
            return
        before = [each.take() for each in at_risk]
        try:
            yield
        finally:
            if not any(each.unseen for each in before):
                self.notes.changed = before != [each.take() for each in at_risk]

    def reached(self, request: m.Call) -> Iterator[Any]:
        """Each env of a call in turn. A method may draw on the generator, so that is saved too."""
        saved_states, notes = self.per_env(request.saved_states), self.notes
        for notes.carried_out, index in enumerate(request.envs):
            self.at = index
            self._generators.give_turn(index)
            if saved_states[index] is not None and index not in request.envs[: notes.carried_out]:
                self._saved[index].restore(saved_states[index])
            if self._replayable and request.op in m.METHOD_CALLS:
                notes.saved_states.append((index, self.codec.pack(self._saved[index].generator())))
            yield self.envs[index]
        notes.carried_out = len(request.envs)

    def close(self) -> None:
        close_envs(self.envs)
