"""Records what is asked of the envs that callbacks hold, and asks it again in a resumed run.

An env's pickle may hold no more than its constructor's arguments, as MuJoCo's and Atari's do. So
an evaluation env is never copied. The next script's env is brought to the same state by the same
calls, and each result is checked.
"""

import contextlib
import functools
import itertools
import operator
import pickle
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from xxhash import xxh3_64

from stepwire._errors import BridgeError, Diverged
from stepwire._wording import printable
from stepwire.sb3 import _pickles

ADVICE = (
    "Give the callback the methods state_dict() and load_state_dict(state), which then save and "
    "restore what it holds."
)
_MOVES = "reset", "step", "step_async", "step_wait", "render", "get_images"
_METHODS = *_MOVES, "env_method", "set_attr", "call"
_WRITES, _GENERATORS = "writes", "generators"  # entries that are no calls
_ENTRIES_IN_A_BLOCK = 4096


class _Entry(NamedTuple):
    env: int
    method: str
    arguments: bytes
    global_generators: dict[str, Any]  # as it found those that it drew on
    digest: int | None  # None if it raised


class _Recorded:
    """Shadows one method of one env."""

    def __init__(self, envs: "HeldEnvs", env: Any, name: str) -> None:
        self._envs, self._env, self._name, self._method = envs, env, name, getattr(env, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._envs.is_in_call:
            return self._method(*args, **kwargs)
        return self._envs.call(self._env, self._name, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the env is not recorded."""
        return functools.partial, (getattr(type(self._env), self._name), self._env)


class HeldEnvs:
    """One record for all, so that calls to a `DummyVecEnv` and to its envs keep their order."""

    def __init__(self) -> None:
        self.is_in_call = False
        self.repetition: Repetition | None = None
        self._paths: dict[int, str] = {}
        self._attributes: dict[int, tuple[Any, dict[str, Any]]] = {}  # as the last call left them
        self._blocks: list[bytes] = []
        self._entries: list[_Entry] = []
        self._globals: dict[str, Any] = {}
        self._start = range(0)  # the entries of the callbacks' last start

    def watch(self, env: Any, path: str) -> None:
        self._paths[id(env)] = path
        # An env that nobody has seeded must draw the same numbers again.
        if generators := _generators(env):
            self._add(_Entry(id(env), _GENERATORS, _pickles.dumps(generators), {}, 0))
        for name in _METHODS:
            if hasattr(type(env), name):
                setattr(env, name, _Recorded(self, env, name))
        if isinstance(env, gymnasium.Env):
            self._attributes[id(env)] = env, dict(vars(env))

    def __len__(self) -> int:
        return len(self._blocks) * _ENTRIES_IN_A_BLOCK + len(self._entries)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        self._note_writes()
        first = len(self)
        yield
        self._start = range(first, len(self))

    def call(self, env: Any, method: str, args: Any, kwargs: Any) -> Any:
        if self.repetition and (entry := self.repetition.in_place_of(env, method)):
            return self.repetition.repeat(entry)
        return self.record(env, method, args, kwargs)[0]

    def record(self, env: Any, method: str, args: Any, kwargs: Any) -> tuple[Any, int]:
        """Makes a call. Returns its result, and the digest of that."""
        self._note_writes()
        queued = (env._seeds, env._options) if isinstance(env, VecEnv) else None
        arguments = self._dumps(id(env), (args, kwargs, queued if method == "reset" else None))
        before, digest = _global_generators(), None
        self.is_in_call = True
        try:
            result = getattr(env, method)(*args, **kwargs)
            digest = _digest(_without_infos(env, method, result))
            return result, digest
        finally:
            self.is_in_call = False
            after = _global_generators()
            drawn = [name for name in before if before[name] != after[name]]
            moved = {
                name: before[name] for name in drawn if before[name] != self._globals.get(name)
            }
            self._globals.update({name: after[name] for name in drawn})
            self._add(_Entry(id(env), method, arguments, moved, digest))
            self.overlook_writes()

    def _note_writes(self) -> None:
        """A callback may set an attribute of an env without any call."""
        for key, (env, seen) in self._attributes.items():
            now = vars(env)
            if len(now) != len(seen) or any(map(operator.is_not, now.values(), seen.values())):
                new = {name: each for name, each in now.items() if seen.get(name, self) is not each}
                self._add(_Entry(key, _WRITES, self._dumps(key, new), {}, 0))
                self._attributes[key] = env, dict(now)

    def overlook_writes(self) -> None:
        for key, (env, _) in self._attributes.items():
            self._attributes[key] = env, dict(vars(env))

    def _dumps(self, env: int, value: object) -> bytes:
        try:
            return _pickles.dumps(value)
        except Exception as error:  # a class's own __reduce__ may raise anything
            raise _pickles.cannot_save(f"a value for {self._paths[env]}", error, ADVICE) from error

    def _add(self, entry: _Entry) -> None:
        self._entries.append(entry)
        if len(self._entries) == _ENTRIES_IN_A_BLOCK:
            self._blocks.append(self._last_block())
            self._entries = []

    def _last_block(self) -> bytes:
        return zlib.compress(pickle.dumps([tuple(entry) for entry in self._entries]), 1)

    def save(self) -> dict[str, Any]:
        self._note_writes()
        blocks = [*self._blocks, self._last_block()]
        return {"blocks": blocks, "start": self._start, "paths": self._paths}


class Repetition:
    """Goes through a saved record with this run's envs, which `pairs` has by their saved ids.

    While the callbacks start again, each call that they make is answered by making the one that
    they made in the saved run. An evaluation at the start then moves the env as it did there.
    """

    def __init__(
        self, envs: HeldEnvs, saved: Mapping[str, Any], pairs: Mapping[int, Any], exact: bool
    ) -> None:
        self._envs, self._pairs, self._exact, self._paths = envs, pairs, exact, saved["paths"]
        self._entries = (
            _Entry(*entry)
            for block in saved["blocks"]
            for entry in pickle.loads(zlib.decompress(block))
        )
        self._put_off: list[_Entry] = []  # of envs that the callbacks have yet to make
        self._differing: set[int] = set()
        self._globals: dict[str, Any] = {}
        for entry in itertools.islice(self._entries, saved["start"].start):
            self.repeat(entry)
        self._start = list(itertools.islice(self._entries, len(saved["start"])))[::-1]

    def in_place_of(self, env: Any, method: str) -> _Entry | None:
        while self._start:
            entry = self._start[-1]
            if entry.env in self._pairs and entry.method in _METHODS:
                fits = self._pairs[entry.env] is env and entry.method == method
                return self._start.pop() if fits and entry.env not in self._differing else None
            self.repeat(self._start.pop())
        return None

    def finish(self) -> None:
        put_off, self._put_off = self._put_off, []
        for entry in itertools.chain(put_off, reversed(self._start), self._entries):
            if entry.env in self._pairs:
                self.repeat(entry)
        for key in self._differing:
            self._pairs[key].reset()

    def repeat(self, entry: _Entry) -> Any:
        if (env := self._pairs.get(entry.env)) is None:
            return self._put_off.append(entry)
        arguments = pickle.loads(entry.arguments)
        if entry.method == _WRITES:
            return vars(env).update(arguments)
        if entry.method == _GENERATORS:
            _set_generators(env, arguments)
            return self._envs._add(entry._replace(env=id(env)))
        if entry.env in self._differing and entry.method in _MOVES:
            return None
        args, kwargs, queued = arguments
        if queued:
            env._seeds, env._options = queued
        self._globals.update(entry.global_generators)
        _set_global_generators(self._globals)
        result = digest = None
        with contextlib.suppress(*([Exception] if entry.digest is None else [])):
            result, digest = self._envs.record(env, entry.method, args, kwargs)
        self._globals = {name: _global_generators()[name] for name in self._globals}
        if digest != entry.digest:
            if self._exact:
                raise Diverged(
                    f"{printable(self._paths[entry.env])} does not give the results that it gave "
                    "in the saved run. Make and seed it as it was then. If it is not "
                    'deterministic, pass envs="reset" to resume(), which starts new episodes. '
                    "`stepwire audit` tests an env, and names the cause."
                )
            self._differing.add(entry.env)
        return result


def _generators(env: Any) -> list[Any]:
    found = []
    if isinstance(env, gymnasium.Env) and env is env.unwrapped:
        found = [env.np_random]
    elif isinstance(env, VecEnv) and not hasattr(env, "envs"):  # so they are in other processes
        with contextlib.suppress(BridgeError, AttributeError, NotImplementedError):
            found = env.get_attr("np_random")
    return found if all(isinstance(each, np.random.Generator) for each in found) else []


def _set_generators(env: Any, saved: list[np.random.Generator]) -> None:
    for index, (ours, theirs) in enumerate(zip(_generators(env), saved, strict=False)):
        if not isinstance(env, VecEnv):
            ours.bit_generator.__setstate__(theirs.bit_generator.__getstate__())
        elif str(ours.bit_generator.state) != str(theirs.bit_generator.state):
            type(env).set_attr(env, "np_random", theirs, index)


def _global_generators() -> dict[str, Any]:
    """In a form that is quick to compare."""
    numpys: Any = np.random.get_state()
    name, key, *rest = numpys
    return {
        "python": random.getstate(),
        "numpy": (name, key.tobytes(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


def _set_global_generators(states: Mapping[str, Any]) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        name, key, position, has_spare, spare = states["numpy"]
        np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_spare, spare))
    if "torch" in states:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))


def _without_infos(env: Any, method: str, result: Any) -> Any:
    """The part of a result that must be the same again. An info or a call may give a time."""
    if method == "reset" and isinstance(env, VecEnv):
        return result
    return result[:-1] if method in ("reset", "step", "step_wait") else None


def _digest(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (tuple, list)) or getattr(value, "dtype", None) == np.dtype(object):
        value = np.array([_digest(each) for each in value], np.uint64)
    array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    return xxh3_64(b"" if array.dtype == object else array.tobytes()).intdigest()
