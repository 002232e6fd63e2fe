"""Envs that the client cannot call: their simulator is asked, and answers when it is ready.

A request is served in two passes. The first asks the simulator for everything, in rounds that each
cover all envs, so that one tick of an engine can serve a round. The second is `EnvList`'s own code,
run on stand-ins that give those results back. So replies and digests are made in one way only.
"""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import msgspec
import numpy as np

from stepwire._client.serving.envs import EnvList
from stepwire._wire import messages as m
from stepwire._wire.actions import unpack_actions
from stepwire._wire.features import Feature


@dataclass(frozen=True)
class Request:
    """What a simulator must do next. An env, numbered from 0, is in at most one of the two."""

    resets: dict[int, dict[str, Any]] = field(default_factory=dict)  # `seed` and `options`
    actions: dict[int, Any] = field(default_factory=dict)


Results: TypeAlias = dict[int, Any]  # for each env: what `reset` or `step` returns, or an exception
# It yields None before it works out a further round, so that this can wait for the next poll.
Rounds: TypeAlias = Generator[Request | None, Any, None]


def snapshot(value: Any) -> Any:
    """A copy, since a simulator may run on and write over its arrays."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if type(value) is dict:
        return {key: snapshot(each) for key, each in value.items()}
    try:
        return copy.deepcopy(value)
    except Exception:  # such as a handle in an info, which will not travel either
        return value


class _StandIn:
    """Gives back one env's results in order. `target` is what the trainer's calls reach."""

    def __init__(self, target: Any, observation_space: Any, action_space: Any) -> None:
        self.target = target
        self.observation_space, self.action_space = observation_space, action_space
        self.render_mode = getattr(target, "render_mode", None)
        self.metadata = getattr(target, "metadata", None)
        self.results: deque[Any] = deque()
        self.state: Any = None  # from just before its last reset, packed

    def step(self, action: Any = None, **arguments: Any) -> Any:
        if isinstance(result := self.results.popleft(), Exception):
            raise result
        return result

    reset = step


@dataclass
class _UsersState:
    """A `SavedState` that is the user's two functions."""

    env: int
    save_state: Callable[[int], Any]
    restore_state: Callable[[int, Any], object]

    def save(self) -> Any:
        return [snapshot(self.save_state(self.env))]  # in a list, since None means nothing saved

    generator = save

    def restore(self, saved: Any) -> None:
        self.restore_state(self.env, saved[0])


class AskedEnvs(EnvList):
    """It owns the results of the request that is being served, and knows which envs have failed."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        targets: Sequence[Any],
        save_state: Callable[[int], Any] | None,
        restore_state: Callable[[int, Any], object] | None,
    ) -> None:
        """A target may be None."""
        # A `Request` has only a seed and options, and a target is not the env.
        self.features = self.features - {Feature.KEYWORDS, Feature.LAYERS}
        self._users_states: list[Any] = []
        if save_state and restore_state:
            self._users_states = [
                _UsersState(env, save_state, restore_state) for env in range(len(targets))
            ]
        else:
            self.features = self.features - {Feature.REPLAY}
        spaces = {"observation_space": observation_space, "action_space": action_space}
        known: dict[str, Any] = {**spaces, "render_mode": None, "metadata": {}, "spec": None}
        targets = [SimpleNamespace(**known) if each is None else each for each in targets]
        super().__init__([_StandIn(target, **spaces) for target in targets])

    def prepare(self, features: Sequence[str], depth: int, trusted: bool = False) -> None:
        super().prepare(features, depth, trusted)
        self._saved = self._users_states
        self._contained = Feature.CONTAIN_ERRORS in features
        self._failed: set[int] = set()  # and not reset since
        self._error: tuple[int | None, Exception] | None = None  # that cut the first pass short
        self.changed_by_calls = self._has_had_sets = False

    def note_use(self) -> None:
        """The user's two functions answer for all else that a run leaves behind."""
        self.used |= self.changed_by_calls or self._has_had_sets

    # The first pass.

    def rounds(self, request: m.Advance) -> Rounds:
        """Each request that it yields must be sent its `Results`."""
        self._error = self.at = None
        for env in self.envs:
            env.results.clear()
        ops = request.ops or self._step_all
        chosen = [env for env, op in enumerate(ops) if op != m.SKIP]
        try:
            if type(request) is m.Reset:
                yield from self._ask_to_reset(request, chosen)
            elif type(request) is m.Step:
                yield from self._ask_to_step(request, ops)
            elif type(request) is m.Chunk:
                yield from self._ask_for_chunk(request, chosen)
        except Exception as error:
            self._error = self.at, error

    def _ask_to_reset(self, request: m.Reset, chosen: list[int]) -> Rounds:
        seeds, options = self.per_env(request.seeds), self.per_env(request.options)
        states = self.per_env(request.saved_states)
        for self.at in chosen:
            if states[self.at] is not None:
                self._saved[self.at].restore(states[self.at])
        yield from self._ask({env: _arguments(seeds[env], options[env]) for env in chosen}, {})

    def _ask_to_step(self, request: m.Step, ops: bytes) -> Rounds:
        columns = unpack_actions(self.actions, request.actions, (self.size,), self.codec)
        rows = self.actions.rows(columns, self.size)
        actions = {env: rows[env] for env, op in enumerate(ops) if op == m.STEP}
        resets = {env: _arguments() for env, op in enumerate(ops) if op == m.RESET}
        yield from self._ask(resets, actions)
        if request.autoreset:
            yield from self._then_reset({env: None for env in actions if any(self._flags(env))})

    def _ask_for_chunk(self, request: m.Chunk, chosen: list[int]) -> Rounds:
        length, seeds = request.length, self.per_env(request.seeds)
        columns = unpack_actions(self.actions, request.actions, (self.size, length), self.codec)
        rows = {env: self.actions.rows([each[env] for each in columns], length) for env in chosen}
        for at in range(length):
            yield from self._ask({}, {env: rows[env][at] for env in chosen})
        due = [env for env in chosen if m.must_reset(request.reset_if[env], *self._flags(env))]
        yield from self._then_reset({env: seeds[env] for env in due})

    def _then_reset(self, seeds: dict[int, Any]) -> Rounds:
        if seeds:
            yield None
            yield from self._ask({env: _arguments(seed) for env, seed in seeds.items()}, {})

    def _ask(self, resets: dict[int, dict[str, Any]], actions: dict[int, Any]) -> Rounds:
        for self.at in resets:
            self.envs[self.at].state = super()._save(self.at)
        self.at = None
        self._failed -= resets.keys()
        actions = {env: action for env, action in actions.items() if env not in self._failed}
        if resets or actions:
            results: Results = yield Request(resets, actions)
            for env, result in results.items():
                self.envs[env].results.append(result)
                if isinstance(result, Exception):
                    self._failed.add(env)

    def _flags(self, env: int) -> tuple[bool, bool]:
        """Whether any of its steps in this request terminated, and whether any was truncated."""
        steps = [each for each in self.envs[env].results if not isinstance(each, Exception)]
        cut_short = self._contained and env in self._failed
        return any(each[2] for each in steps), cut_short or any(each[3] for each in steps)

    # The second pass.

    def reset(self, request: m.Reset) -> None:
        self._raise_error()
        super().reset(msgspec.structs.replace(request, saved_states=None))  # they are restored

    def step(self, request: m.Step) -> None:
        self._raise_error()
        super().step(request)

    def chunk(self, request: m.Chunk) -> None:
        self._raise_error()
        super().chunk(request)

    def _raise_error(self) -> None:
        if self._error:
            self.at, error = self._error
            raise error

    def _save(self, index: int) -> Any:
        return self.envs[index].state

    def reached(self, request: m.Call) -> Iterator[Any]:
        return (env.target for env in super().reached(request))

    def call(self, request: m.Call, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        try:
            return super().call(request, args, kwargs)
        finally:
            self.changed_by_calls |= self.notes.ran_code and request.name != "render"
            self._has_had_sets |= request.op in m.SETS


def _arguments(seed: Any = None, options: Any = None) -> dict[str, Any]:
    return {"seed": seed, "options": options}
