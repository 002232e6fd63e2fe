"""Serves gym or Gymnasium envs to a stepwire trainer, from Python 3.7 or later.

Copy this one file beside the simulator. It does not need stepwire itself:

    pip install numpy msgpack websocket-client xxhash
    python stepwire_client.py my_sim:make --num-envs 4 --connect ws://127.0.0.1:8800

Or call `serve(make)` from a script. `serve` and `ClientError` are the only public names. The file
follows stepwire's docs/protocol.md, and its parts are values, spaces, envs, the link and the run.
"""

from __future__ import annotations

import argparse
import contextlib
import hmac
import importlib
import importlib.util
import inspect
import ipaddress
import json
import logging
import os
import platform
import random
import re
import signal
import socket
import ssl
import struct
import sys
import time
import traceback
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable, Iterator
from urllib.parse import urlsplit

import msgpack
import numpy as np
import websocket
from xxhash import xxh3_64_intdigest

__all__ = ["ClientError", "serve"]

log = logging.getLogger("stepwire")

DEFAULT_ADDRESS = "ws://127.0.0.1:8800"
FEATURES = [
    *("same_step", "next_step", "disabled", "no_autoreset", "seed", "mask", "reset_mask"),
    *("chunk", "call", "any_dtype", "resume", "digest", "replay", "contain_errors"),
    *("keywords", "layers"),
]
SKIP, STEP, RESET = 0, 1, 2  # what a request's `ops` tell each env to do
IF_TERMINATED, IF_TRUNCATED, ALWAYS = 1, 2, 4  # the bits of a chunk's `reset_if`
SILENCE = 10.0  # seconds before the server is pinged, and again before the link counts as down
MAX_RESYNCS = 3
HANDED_OVER = "a newer bridge has taken over the address"  # a resync that is not counted


class ClientError(Exception):
    """The envs cannot be served. Its text says why, and what to do."""


def class_names(value: Any) -> list[str]:
    """Of its class and their bases, as in 'gym.Box'."""
    return [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__]


def printable(text: Any) -> str:
    """A peer's text, without anything that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[:4000])


def sendable(text: str) -> str:
    return text[-20_000:].encode(errors="backslashreplace").decode()


# Values: infos, options, arguments, final observations and saved states.

COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class CannotTravel(TypeError):
    """A value has no form on the wire."""


class TooDeep(CannotTravel):
    """Costs an info its whole top-level key, since the cause may be a cycle."""


def pack(value: Any, depth: int) -> Any:
    """A snapshot of `value` that msgpack can encode. A subclass travels as its base."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcUSMm":
        array = np.asarray(value)
        packed = {"$": "scalar", "dtype": array.dtype.str, "data": array.tobytes()}
        if isinstance(value, np.ndarray):
            packed.update({"$": "array", "shape": list(array.shape)})
        return packed
    if value is None or isinstance(value, (bool, float, bytes)):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else {"$": "int", "data": hex(value)}
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            return {"$": "str", "data": value.encode(errors="surrogatepass")}
    if isinstance(value, bytearray):
        return {"$": "bytearray", "data": bytes(value)}
    if isinstance(value, complex):
        return {"$": "complex", "items": [value.real, value.imag]}
    if depth <= 0:
        raise TooDeep("it is nested deeper than max_depth")
    return pack_collection(value, depth - 1)


def pack_collection(value: Any, depth: int) -> Any:
    if isinstance(value, Mapping):
        items = [[pack(key, depth), pack(item, depth)] for key, item in value.items()]
        return pack_items(value, items)
    if isinstance(value, list):
        return [pack(item, depth) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        items = [pack(item, depth) for item in value.flat]
        return {"$": "objects", "shape": list(value.shape), "items": items}
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return {"$": name, "items": [pack(item, depth) for item in value]}
    if space_kind(value):
        return {"$": "space", "space": describe(value)}
    if "gymnasium.EnvSpec" in class_names(value):
        return {"$": "spec", "fields": pack(spec_fields(value), depth)}
    raise CannotTravel(f"a {type(value).__name__} cannot travel")


def spec_fields(spec: Any) -> dict[str, Any]:
    names = ["id", "reward_threshold", "nondeterministic", "max_episode_steps", "kwargs"]
    fields = {name: getattr(spec, name) for name in names}
    wrappers = getattr(spec, "additional_wrappers", None)  # older specs do not list them
    unnamed = any(getattr(spec, name, False) for name in ("autoreset", "apply_api_compatibility"))
    if isinstance(spec.entry_point, str) and wrappers is not None and not unnamed:
        for name in ("entry_point", "order_enforce", "disable_env_checker"):
            fields[name] = getattr(spec, name)
        fields["wrappers"] = [[each.name, each.entry_point, each.kwargs] for each in wrappers]
    return fields


def describe_error(error: Exception, room: int) -> dict[str, Any]:
    """What the trainer needs to raise an error of the same class. Its values get `room` bytes."""
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    described: dict[str, Any] = {
        "classes": [sendable(f"{kind.__module__}:{kind.__qualname__}") for kind in kinds[:32]],
        "attributes": {},
    }
    members = [name for name, _ in inspect.getmembers(type(error), inspect.ismemberdescriptor)]
    for name in ["args", *members, *vars(error)]:
        if name.startswith("_") or (name == "obj" and isinstance(error, AttributeError)):
            continue
        with contextlib.suppress(CannotTravel, ClientError, AttributeError):
            packed = pack(list(error.args) if name == "args" else getattr(error, name), 16)
            size = len(name) + len(msgpack.packb(packed))
            if size <= room:
                room -= size
                (described if name == "args" else described["attributes"])[sendable(name)] = packed
    return described


def pack_items(mapping: Any, items: list[list[Any]]) -> Any:
    if isinstance(mapping, OrderedDict):
        return {"$": "ordered", "items": items}
    if all(isinstance(key, str) and key != "$" for key, _ in items):
        return dict(items)
    return {"$": "dict", "items": items}


def pack_info(info: Any, depth: int, dropped: list[str], path: str = "") -> Any:
    """Like `pack`, but it leaves out each value that cannot travel, and names it in `dropped`."""
    if not isinstance(info, dict):
        raise TypeError(f"the env's info is a {type(info).__name__}, and must be a dict")
    items = []
    for key, value in info.items():
        try:
            if isinstance(value, dict) and depth > 1:
                packed = pack_info(value, depth - 1, dropped, f"{path}{key}.")
            else:
                packed = pack(value, depth - 1)
            items.append([pack(key, depth - 1), packed])
        except CannotTravel as error:
            if path and isinstance(error, TooDeep):
                raise
            dropped.append(sendable(f"'{path}{key}' ({error})"))
    return pack_items(info, items)


def unpack(data: Any) -> Any:
    if isinstance(data, list):
        return [unpack(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: unpack(item) for key, item in data.items()}
    tag, items = data["$"], unpack(data.get("items"))
    if tag in ("array", "scalar"):
        array = np.frombuffer(bytearray(data["data"]), data["dtype"])
        return array.reshape(data["shape"]) if tag == "array" else array[0]
    if tag == "objects":
        array = np.empty(len(items), object)
        for index, item in enumerate(items):
            array[index] = item
        return array.reshape(data["shape"])
    if tag == "int":
        return int(data["data"], 16)
    if tag == "str":
        return data["data"].decode(errors="surrogatepass")
    if tag == "bytearray":
        return bytearray(data["data"])
    if tag == "complex":
        return complex(*items)
    kinds: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, **COLLECTIONS}
    if tag not in kinds:
        raise ClientError(f"this client cannot read a value of the kind '{printable(tag)}'")
    return kinds[tag](items)


# Spaces, of gym or Gymnasium. They are told by their classes' names, so neither is imported.

FIXED = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
SPACES = (*FIXED, "Text", "Dict", "Tuple")


def space_kind(space: Any) -> str | None:
    names = class_names(space)
    return next((k for k in SPACES if f"gym.{k}" in names or f"gymnasium.{k}" in names), None)


def describe(space: Any) -> dict[str, Any]:
    kind = space_kind(space)
    if kind == "Dict":
        pairs = [[key, describe(part)] for key, part in space.spaces.items()]
        return {"type": "dict", "spaces": pairs, "sort_keys": getattr(space, "sort_keys", True)}
    if kind == "Tuple":
        return {"type": "tuple", "spaces": [describe(part) for part in space.spaces]}
    if kind == "Text":
        charset = "".join(getattr(space, "character_list", None) or sorted(space.charset))
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "text", "charset": charset, **lengths}
    if kind == "MultiBinary":
        return {"type": "multi_binary", "n": np.asarray(space.n).tolist()}
    if kind is None:
        raise ClientError(
            f"This client cannot serve a {type(space).__name__} as a space. It takes gym's and "
            f"Gymnasium's {', '.join(SPACES)}."
        )

    def numbers(values: Any) -> Any:
        array = np.asarray(values, space.dtype)
        same = array.size and (array == array.flat[0]).all()
        return array.item(0) if same else array.tobytes()

    form = {"dtype": np.dtype(space.dtype).str, "shape": [int(size) for size in space.shape]}
    if kind == "Box":
        return {"type": "box", "low": numbers(space.low), "high": numbers(space.high), **form}
    name, n = ("discrete", space.n) if kind == "Discrete" else ("multi_discrete", space.nvec)
    return {"type": name, "n": numbers(n), "start": numbers(getattr(space, "start", 0)), **form}


class Leaf:
    """A part of a space that is no Dict or Tuple. All but Text are fixed in dtype and shape."""

    def __init__(self, space: Any, path: tuple[Any, ...], root: str) -> None:
        self.path, self.name = path, root + "".join(f"[{key!r}]" for key in path)
        self.fixed = space_kind(space) in FIXED
        self.dtype = np.dtype(space.dtype if self.fixed else object)
        self.shape = tuple(space.shape) if self.fixed else ()

    def take(self, whole: Any) -> Any:
        try:
            for key in self.path:
                whole = whole[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{self.name} is missing") from None
        return whole

    def conform(self, value: Any) -> Any:
        """A copy in this leaf's dtype. Nothing is broadcast, and only floats are rounded."""
        if not self.fixed:
            if not isinstance(value, str):
                raise ValueError(f"{self.name} is a {type(value).__name__}, and must be text")
            return str(value)
        array = np.asarray(value)
        if array.shape != self.shape or array.dtype.kind not in "biuf":
            raise ValueError(
                f"{self.name} has shape {array.shape} and dtype {array.dtype}, but its space "
                f"needs numbers of shape {self.shape}"
            )
        cast = array.astype(self.dtype)
        if self.dtype.kind != "f" and array.dtype != self.dtype and not np.array_equal(cast, array):
            raise ValueError(
                f"{self.name} holds {array.dtype} values that would change in its space's "
                f"{self.dtype}; if that is meant, cast them yourself"
            )
        return cast

    def digest(self, part: Any, seed: int) -> int:
        data = part.tobytes() if self.fixed else msgpack.packb(pack(part, 1))
        return xxh3_64_intdigest(data, seed)


class Layout:
    """A space's leaves, and the way from a part for each leaf to one value of the space."""

    def __init__(self, space: Any, root: str) -> None:
        self.space, self.description = space, describe(space)
        self.leaves = [Leaf(part, path, root) for path, part in self._walk(space, ())]
        self.form = [(leaf.path, leaf.dtype, leaf.shape) for leaf in self.leaves]

    def _walk(self, space: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
        kind = space_kind(space)
        if kind in ("Dict", "Tuple"):
            for key, part in space.spaces.items() if kind == "Dict" else enumerate(space.spaces):
                yield from self._walk(part, (*path, key))
        else:
            yield path, space

    def join(self, parts: list[Any]) -> Any:
        remaining = iter(parts)

        def assemble(described: dict[str, Any]) -> Any:
            if described["type"] == "dict":
                return {key: assemble(part) for key, part in described["spaces"]}
            if described["type"] == "tuple":
                return tuple(assemble(part) for part in described["spaces"])
            return next(remaining)

        return assemble(self.description)

    def digest(self, parts: list[Any], seed: int = 0) -> int:
        for leaf, part in zip(self.leaves, parts):
            seed = leaf.digest(part, seed)
        return seed


# Envs.

# What the normalizing wrappers of gym and Gymnasium keep across a reset.
STATISTICS, RUNNING_RETURNS = ("obs_rms", "return_rms"), ("returns", "discounted_reward")


class Env:
    """One env of any version of gym or Gymnasium, behind one API. It owns the env's layers."""

    def __init__(self, env: Any, alone: bool) -> None:
        """`alone` means that no other env draws from this process's global generators."""
        needed = ("reset", "step", "observation_space", "action_space")
        missing = [name for name in needed if not hasattr(env, name)]
        if missing:
            raise ClientError(
                f"The factory returned a {type(env).__name__}, which has no "
                f"{' and no '.join(missing)}. Wrap it in a class that has."
            )
        if callable(env.observation_space):
            raise ClientError(
                f"The factory returned a {type(env).__name__}, which has several agents. This file "
                "cannot serve those. Install stepwire beside the env, and run `stepwire client`."
            )
        self.layers = [env]
        while {"gym.Wrapper", "gymnasium.Wrapper"}.intersection(class_names(self.layers[-1])):
            self.layers.append(self.layers[-1].env)
        self.outer, self.core, self._alone = env, self.layers[-1], alone
        if hasattr(type(env), "env_method") or hasattr(env, "single_action_space"):
            raise ClientError(
                f"The factory returned a {type(env).__name__}, which is a batch of envs. Have it "
                "return one env, and set --num-envs."
            )
        self.metadata = dict(getattr(env, "metadata", None) or {})
        modes = self.metadata.get("render_modes") or self.metadata.get("render.modes") or []
        self.metadata["render_modes"] = list(modes)
        self.render_mode = getattr(env, "render_mode", None)
        self._render_takes_mode = takes([self.core], "render", "mode")
        if self._render_takes_mode and "rgb_array" in modes:
            self.render_mode = self.render_mode or "rgb_array"
        seeded = takes(self.layers, "reset", "seed")
        self._seed_method = getattr(self.owner_of("seed"), "seed", None)
        if seeded is None:
            seeded = "gymnasium.Env" in class_names(self.core) or not callable(self._seed_method)
        self._reset_takes_seed = seeded
        self._reset_takes_options = takes(self.layers, "reset", "options") is not False
        # An old gym's reset that takes any keyword may pass it on to one that does not.
        modern = "gymnasium.Env" in class_names(self.core)
        named = {key: takes(self.layers, "reset", key) for key in ("seed", "options")}
        self._takes_none = [key for key in named if named[key] or (modern and named[key] is None)]
        self.takes_seed = seeded or callable(self._seed_method)

    def reset(self, seed: int | None, options: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
        given = dict(keywords)
        for key in {"seed", "options"}.difference(self._takes_none):
            given.pop(key, None)
        if options is not None and self._reset_takes_options:
            given["options"] = options
        elif options:
            raise TypeError(
                f"The trainer has sent reset options, but {type(self.core).__name__} takes "
                "none. Give its reset an argument options, or send none."
            )
        if seed is not None and self._reset_takes_seed:
            given["seed"] = seed
        elif seed is not None and self.takes_seed:
            self._seed_method(seed)
        result = self.outer.reset(**given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return result, {}
        # An observation of a Tuple space can look like that pair, which is nested once more.
        space, first = self.outer.observation_space, result
        while space_kind(space) == "Tuple" and space.spaces:
            space, first = space.spaces[0], first[0]
        return result if isinstance(first, (tuple, list)) else (result, {})

    @staticmethod
    def read_step(result: Any) -> tuple[Any, float, bool, bool, Any]:
        try:
            if len(result) == 4:
                seen, reward, done, info = result
                info = dict(info or {})
                cut_short = info.pop("TimeLimit.truncated", False)
                result = seen, reward, done and not cut_short, done and cut_short, info
            seen, reward, terminated, truncated, info = result
            return seen, float(reward), bool(terminated), bool(truncated), info
        except (TypeError, ValueError) as error:
            raise ClientError(
                "the env's step must return (observation, reward, done, info) or (observation, "
                "reward, terminated, truncated, info), with one number for the reward and for "
                f"each flag ({error})"
            ) from None

    def owner_of(self, name: str) -> Any:
        """The outermost layer that has the attribute itself, else None."""
        own = next((layer for layer in self.layers[:-1] if name in dir(layer)), None)
        return self.core if own is None and hasattr(self.core, name) else own

    def get(self, name: str) -> Any:
        if name == "render_mode":
            return self.render_mode
        owner = self.owner_of(name)
        value = getattr(self.core if owner is None else owner, name)
        if name == "render" and self._render_takes_mode and self.render_mode:
            return partial(value, mode=self.render_mode)
        return value

    def save_generators(self) -> dict[str, Any]:
        own, state = getattr(self.core, "np_random", None), {}
        if isinstance(own, np.random.Generator):
            state["generator"] = own.bit_generator.state
        elif isinstance(own, np.random.RandomState):
            state["random_state"] = own.get_state()
        if self._alone:
            version, words, gauss = random.getstate()
            state["global"] = np.random.get_state(), (version, np.array(words, "<u4"), gauss)
        return state

    def save(self) -> dict[str, Any]:
        """What outlives a reset."""
        return {**self.save_generators(), "layers": [save_layer(each) for each in self.layers]}

    def restore(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or len(state.get("layers", self.layers)) != len(self.layers):
            raise ClientError("this state was saved by another client, or with other wrappers")
        for layer, saved in zip(self.layers, state.get("layers", ())):
            restore_layer(layer, saved)
        # In place where possible, since an env may have handed its generator to its parts.
        own = getattr(self.core, "np_random", None)
        if "generator" in state:
            kind = getattr(np.random, state["generator"]["bit_generator"])
            if not isinstance(getattr(own, "bit_generator", None), kind):
                own = self.core.np_random = np.random.Generator(kind())
            own.bit_generator.state = state["generator"]
        if "random_state" in state:
            if not isinstance(own, np.random.RandomState):
                own = self.core.np_random = np.random.RandomState()
            own.set_state(state["random_state"])
        if "global" in state and self._alone:
            numpy_state, (version, words, gauss) = state["global"]
            np.random.set_state(numpy_state)
            random.setstate((version, tuple(words.tolist()), gauss))


def takes(layers: list[Any], method: str, argument: str) -> bool | None:
    """Whether the method names the argument, through wrappers that pass their keywords on.

    None if it takes any keyword, and so may or may not heed this one.
    """
    for layer in layers:
        try:
            parameters = inspect.signature(getattr(layer, method)).parameters
        except (AttributeError, TypeError, ValueError):  # as for a method written in C
            return None
        if argument in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return None


def save_layer(layer: Any) -> dict[str, Any]:
    state = {}
    if type(layer).__name__ in ("NormalizeObservation", "NormalizeReward"):
        own = vars(layer)
        state.update({name: vars(own[name]) for name in STATISTICS if name in own})
        state.update({name: own[name] for name in RUNNING_RETURNS if name in own})
    if hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict"):
        state["state_dict"] = layer.state_dict()
    return state


def restore_layer(layer: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name == "state_dict":
            layer.load_state_dict(value)
        elif name in STATISTICS:
            vars(getattr(layer, name)).update(value)
        elif name in RUNNING_RETURNS:
            setattr(layer, name, value)


class Result:
    """The reply to one reset, step or chunk, while the envs fill it in."""

    def __init__(self, size: int, length: int) -> None:
        self.rewards = np.zeros((size, length), "<f8")
        self.terminated, self.truncated = np.zeros((2, size, length), bool)
        self.infos: list[Any] = [None] * size
        self.action_digests, self.final_digests = [0] * size, [0] * size
        self.finals: list[Any] = []
        self.generators: list[Any] = []
        self.errors: list[Any] = []
        self.dropped: list[str] = []

    def outcome(self) -> dict[str, bytes]:
        names = "rewards", "terminated", "truncated"
        return {name: getattr(self, name).tobytes() for name in names}

    def record(self, index: int, observation_digest: int) -> bytes:
        """One env's part of `digests`."""
        hashes = self.action_digests[index], observation_digest, self.final_digests[index]
        steps = zip(self.rewards[index], self.terminated[index], self.truncated[index])
        return struct.pack("<3Q", *hashes) + b"".join(struct.pack("<d??", *each) for each in steps)


class Slot:
    """Resets and steps one env into a Result. It owns a copy of the env's last observation."""

    def __init__(self, index: int, env: Env, envs: Envs) -> None:
        self.index, self.env, self._envs = index, env, envs
        self.parts: list[Any] | None = None  # None until it is first reset
        self._observation: Any = None  # as the env gave it
        self._ended = False
        self._error: str | None = None  # once its step has raised, until it is reset

    def reset(self, result: Result, seed: int | None, options: Any, keywords: Any) -> None:
        if "replay" in self._envs.features:
            result.generators.append([self.index, self._saved_state()])
        observation, info = self.env.reset(seed, options, unpack(keywords))
        self._ended, self._error = False, None
        self._show(result, observation, info)

    def _saved_state(self) -> Any:
        try:
            return pack(self.env.save(), self._envs.depth)
        except CannotTravel as error:
            raise ClientError(
                f"what its env's state_dict() returns cannot be saved: {error}. Have it return "
                "numbers, text, arrays, and lists or dicts of them"
            ) from None

    def step(self, result: Result, action: list[Any], sub_step: int) -> None:
        index, actions = self.index, self._envs.actions
        if "digest" in self._envs.features:
            result.action_digests[index] = actions.digest(action, result.action_digests[index])
        observation, reward, terminated, truncated, info = self._step(result, actions.join(action))
        at = index, sub_step
        result.rewards[at] = reward
        result.terminated[at], result.truncated[at] = terminated, truncated
        self._ended = self._ended or terminated or truncated
        self._show(result, observation, info)

    def _step(self, result: Result, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if self._error is None:
            try:
                returned = self.env.outer.step(action)
            except Exception as error:
                if "contain_errors" not in self._envs.features:
                    raise
                self._error = f"{type(error).__name__}: {error}"
                if not self._ended:
                    result.errors.append([self.index, sendable(traceback.format_exc())])
            else:
                return self.env.read_step(returned)
        info = {"client_lost": True, "env_error": self._error}
        return self._envs.observations.join(self.parts), 0.0, False, True, info

    def _show(self, result: Result, observation: Any, info: Any) -> None:
        envs = self._envs
        self.parts = [leaf.conform(leaf.take(observation)) for leaf in envs.observations.leaves]
        self._observation = observation
        result.infos[self.index] = pack_info(info, envs.depth, result.dropped) if info else None

    def end_episode(self, result: Result, seed: int | None) -> None:
        """Report the last observation and info as final, and reset."""
        try:
            observation = pack(self._observation, self._envs.depth)
        except CannotTravel:  # it is only like an array, as LazyFrames is
            observation = pack(self._envs.observations.join(self.parts), self._envs.depth)
        info = result.infos[self.index] or {}
        result.finals.append({"env": self.index, "observation": observation, "info": info})
        if "digest" in self._envs.features:
            result.final_digests[self.index] = self.digest()
        self.reset(result, seed, None, {})

    def digest(self) -> int:
        return 0 if self.parts is None else self._envs.observations.digest(self.parts)


class Envs:
    """Turns each request into its reply. It owns the slots, and what the run's welcome chose."""

    def __init__(self, envs: list[Env]) -> None:
        if len({id(env.core) for env in envs}) < len(envs):
            raise ClientError("The factory returned the same env twice. It must make a new one.")
        self._slots = [Slot(index, env, self) for index, env in enumerate(envs)]
        self._varied: list[str] = []
        self._running: int | None = None  # the env to blame for an error
        self.observations, self.actions = self._layout("observation"), self._layout("action")
        self.prepare({})

    def _layout(self, root: str) -> Layout:
        first, *others = [Layout(getattr(s.env.outer, f"{root}_space"), root) for s in self._slots]
        for index, other in enumerate(others, 1):
            if other.form != first.form:
                raise ClientError(
                    f"Env {index} has the {root}_space {other.space}, but env 0 has {first.space}. "
                    "All envs must agree in keys, shapes and dtypes."
                )
        if any(other.description != first.description for other in others):
            self._varied.append(root)
        return first

    def introduction(self) -> dict[str, Any]:
        """Their part of a `join`."""
        env = self._slots[0].env
        return {
            "num_envs": len(self._slots),
            "observation_space": self.observations.description,
            "action_space": self.actions.description,
            "varied": self._varied,
            "features": FEATURES,
            "render_mode": env.render_mode and str(env.render_mode),
            "metadata": pack_info(env.metadata, 8, []),
            "notices": [] if env.takes_seed else ["has envs that take no seed, so it drops seeds"],
        }

    def prepare(self, welcome: dict[str, Any]) -> None:
        self.features = welcome.get("features", [])
        self.depth = welcome.get("max_depth", 64)
        self._limit = welcome.get("max_message_bytes", 256 << 20)
        self._reported: set[str] = set()  # info keys that were dropped

    def answer(self, request: dict[str, Any]) -> bytes:
        """The reply, whatever the envs do."""
        started, is_call = time.perf_counter(), request["type"] == "call"
        self._running = None
        notes: dict[str, Any] = {}  # what a call's reply has, even if it fails
        result = Result(len(self._slots), request.get("length", 1))
        try:
            reply = self._call(request, notes) if is_call else self._advance(request, result)
            self._running = None
            seconds = time.perf_counter() - started
            data = encode({**reply, **notes, "seq": request["seq"], "seconds": seconds})
            if len(data) > self._limit:
                raise ClientError(
                    f"its reply has {len(data)} bytes, past the limit of {self._limit}. Raise the "
                    "server's max_message_bytes, or give each client fewer envs"
                )
            return data
        except Exception as error:
            ours = isinstance(error, ClientError)
            failure = {
                "type": "failure",
                "seq": request["seq"],
                "env": self._running,
                "message": sendable(str(error) if ours else f"{type(error).__name__}: {error}"),
                "traceback": "" if ours else sendable(traceback.format_exc()),
                "missing_attribute": is_call and isinstance(error, AttributeError),
                "error": {} if ours else describe_error(error, min(self._limit // 16, 1 << 20)),
            }
            stepped = request["type"] in ("step", "chunk")
            return encode({**failure, **(result.outcome() if stepped else notes)})

    def _per_env(self, request: dict[str, Any], key: str) -> list[Any]:
        return unpack(request.get(key)) or [None] * len(self._slots)

    def _advance(self, request: dict[str, Any], result: Result) -> dict[str, Any]:
        size, length = result.rewards.shape
        is_reset = request["type"] == "reset"
        ops = request.get("ops") or bytes([STEP]) * size
        seeds, options, states = (
            self._per_env(request, key) for key in ("seeds", "options", "generators")
        )
        columns = [] if is_reset else self._action_columns(request["actions"], size, length)
        rules = request.get("reset_if") or (
            [IF_TERMINATED | IF_TRUNCATED if request.get("autoreset") else 0] * size
        )
        for index, slot in enumerate(self._slots):
            self._running = index
            if ops[index] == SKIP:
                continue
            if is_reset or ops[index] == RESET:
                if states[index] is not None:
                    slot.env.restore(states[index])
                slot.reset(result, seeds[index], options[index], request.get("keywords") or {})
                continue
            for sub_step in range(length):
                slot.step(result, [each[index * length + sub_step] for each in columns], sub_step)
            terminated, truncated = result.terminated[index].any(), result.truncated[index].any()
            if rules[index] & (ALWAYS | IF_TERMINATED * terminated | IF_TRUNCATED * truncated):
                slot.end_episode(result, seeds[index])
        return self._finish(result, request.get("quiet", False))

    def _action_columns(self, packed: list[Any], size: int, length: int) -> list[Any]:
        """Writable, since an env may change its action."""
        return [
            np.ndarray((size * length, *leaf.shape), column["dtype"], bytearray(column["data"]))
            if leaf.fixed
            else unpack(column)
            for leaf, column in zip(self.actions.leaves, packed)
        ]

    def _finish(self, result: Result, quiet: bool) -> dict[str, Any]:
        leaves = [] if quiet else enumerate(self.observations.leaves)
        observations = [self._column(at, leaf) for at, leaf in leaves]
        reply = {"type": "result", "observations": observations, **result.outcome()}
        if "digest" in self.features:
            reply["digests"] = b"".join(result.record(s.index, s.digest()) for s in self._slots)
        dropped = sorted(set(result.dropped) - self._reported)[: 100 - len(self._reported)]
        self._reported.update(dropped)
        optional = {
            "infos": result.infos if any(result.infos) else None,
            "finals": result.finals,
            "generators": result.generators,
            "errors": result.errors,
            "dropped": dropped,
        }
        return {**reply, **{key: value for key, value in optional.items() if value}}

    def _column(self, at: int, leaf: Leaf) -> Any:
        # In a replay, an env's first reset may be yet to come.
        parts = [slot.parts and slot.parts[at] for slot in self._slots]
        if not leaf.fixed:
            return [pack(part, 1) for part in parts]
        rows = [np.zeros(leaf.shape, leaf.dtype) if part is None else part for part in parts]
        return b"".join(row.tobytes() for row in rows)

    def _call(self, request: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
        op, name, chosen = request["op"], request["name"], request["envs"]
        args, states = unpack(request.get("args", [])), self._per_env(request, "generators")
        kwargs = {key: unpack(value) for key, value in request.get("kwargs", {}).items()}
        refuse_private_names(op, name, args, kwargs)
        layer = {"outermost": 0, "innermost": -1}.get(request.get("layer"))
        values, methods, ran_code = [], [], False
        for position, index in enumerate(chosen):
            self._running, notes["carried_out"] = index, position
            env, value = self._slots[index].env, None
            if states[index] is not None and index not in chosen[:position]:
                env.restore(states[index])
            if op in ("set", "set_outer"):
                where = 0 if op == "set_outer" else layer
                ran_code |= set_attribute(env, name, args[position], where)
            elif op == "wrapped":
                value = any(name in class_names(layer) for layer in env.layers[:-1])
            elif layer is not None:
                value = (hasattr if op == "has" else getattr)(env.layers[layer], name)
            elif op == "has":
                value = env.owner_of(name) is not None
            else:
                value = env.get(name)
            if op == "call" or (op == "get_or_call" and callable(value)):
                if "replay" in self.features:  # a method may draw on the generators
                    saved = [index, pack(env.save_generators(), self.depth)]
                    notes.setdefault("generators", []).append(saved)
                value, ran_code = value(*args, **kwargs), True
            elif op == "get" and callable(value):
                methods.append(position)
                value = None
            values.append(value)
        notes["carried_out"] = len(chosen)
        return {
            "type": "returned",
            "values": [None if request.get("quiet") else pack(v, self.depth) for v in values],
            "methods": methods,
            "only_read": op == "get_or_call" and not ran_code,
            "ran_setter": op in ("set", "set_outer") and ran_code,
        }


# Methods that reach an attribute by its name, such as get_wrapper_attr.
ACCESSOR = re.compile(r"(^|[._])(get|set|has|del)?attr(ibute)?s?($|_)|(^|\.)(call|env_method)($|_)")


def refuse_private_names(op: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Also those that the call would reach through any number of accessors."""
    names, positional = [] if op == "wrapped" else [name], iter(args)
    # Accessors differ in what they call their first argument, so any keyword may be it.
    keywords = [value for key, value in kwargs.items() if key not in ("value", "values")]
    while names:
        for each in names:
            if each.startswith("_") or "._" in each:
                raise ClientError(f"'{each}' begins with an underscore, so it is private")
        if op not in ("call", "get_or_call") or not any(map(ACCESSOR.search, names)):
            return
        given, names, keywords = [next(positional, None), *keywords], [], []
        for value in given:
            several = value if isinstance(value, (list, tuple)) else [value]
            names += [each for each in several if isinstance(each, str)]


def set_attribute(env: Env, name: str, value: Any, layer: int | None) -> bool:
    """Returns whether that ran any of the env's code."""
    owner = env.owner_of(name) if layer is None else env.layers[layer]
    target = env.outer if owner is None else owner
    setattr(target, name, value)
    hooked = any("__setattr__" in vars(kind) for kind in type(target).__mro__[:-1])
    return hooked or inspect.isdatadescriptor(getattr(type(target), name, None))


# The link.


def encode(message: dict[str, Any]) -> bytes:
    header = msgpack.packb(message)
    return struct.pack("<I", len(header)) + header


class LinkDown(Exception):
    """The server cannot be reached, which may pass."""


def read_table(path: str) -> list[list[str]]:
    with contextlib.suppress(OSError), open(path) as lines:
        return [line.split() for line in lines]
    return []


def stands_for_many(uid: str) -> bool:
    """A user namespace shows all users for whom it has no id as one, which may also be ours."""
    if [[uid]] != read_table("/proc/sys/kernel/overflowuid"):
        return False
    mapped = sum(int(row[2]) for row in read_table("/proc/self/uid_map"))
    return os.path.exists("/proc/self/uid_map") and mapped < (1 << 32) - 1


def stranger(sock: socket.socket) -> str:
    """Who a peer that has spoken is, if it is on this Linux machine and neither this user nor root.

    Raises OSError if it has gone.
    """
    if sys.platform != "linux":
        return ""
    ours, theirs = sock.getsockname(), sock.getpeername()
    # Every socket with these two ports must pass, so its addresses need not be compared.
    ports = [f":{end[1]:04X}" for end in (theirs, ours)]
    rows = read_table("/proc/net/tcp") + read_table("/proc/net/tcp6")
    owners = [(row[7], row[9]) for row in rows if [end[-5:] for end in row[1:3]] == ports]
    for uid, inode in owners:
        if inode == "0":  # a socket that no process holds may show as root's
            raise ConnectionResetError("the connection closed")
        if stands_for_many(uid):
            return "a user outside this user namespace"
        if int(uid) not in (0, os.geteuid()):
            return f"another user (uid {uid})"
    host = sock.getpeername()[0]  # which raises if the connection has ended
    here = host == ours[0] or ipaddress.ip_address(host.partition("%")[0]).is_loopback
    return "a user who cannot be looked up" if here and not owners else ""


class Link:
    """Owns the WebSocket to the server, while there is one."""

    def __init__(self, address: str, tls_ca: str | None, checks_owner: bool) -> None:
        self._checks_owner = checks_owner
        self.address, self._websocket, self._pid = address, None, os.getpid()
        try:
            parts = urlsplit(address)
            self._host, self._port = parts.hostname, parts.port
            usable = parts.scheme in ("ws", "wss") and self._host and self._port is not None
        except ValueError:
            usable = False
        if not usable:
            raise ClientError(
                f"This client cannot connect to '{address}'. It takes ws://HOST:PORT or "
                "wss://HOST:PORT, so have the trainer listen on one of those."
            )
        if tls_ca and parts.scheme != "wss":
            raise ClientError(f"--tls-ca is for wss://, and would not protect {address}.")
        try:
            self._tls = ssl.create_default_context(cafile=tls_ca) if parts.scheme == "wss" else None
        except OSError as error:
            raise ClientError(f"Cannot load --tls-ca {tls_ca}: {error}.") from None

    @property
    def in_a_fork(self) -> bool:
        """An env's fork inherits the socket and the envs, and must leave both to its parent."""
        return os.getpid() != self._pid

    def open(self) -> None:
        self.close()
        self._websocket = websocket.WebSocket()
        try:
            # The library would dial through any proxy that the environment names.
            sock = self._websocket.sock = socket.create_connection(
                (self._host, self._port), SILENCE
            )
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_hostname=self._host)
            self._websocket.connect(
                self.address,
                socket=sock,
                subprotocols=["stepwire.v1"],
                suppress_origin=True,
                redirect_limit=0,
                timeout=SILENCE,
            )
            who = self._checks_owner and stranger(sock)
            if who:
                raise ClientError(
                    f"The server at {self.address} belongs to {who}, so it may not be yours. Give "
                    "both the same STEPWIRE_TOKEN, or pass --insecure if you trust every user of "
                    "this machine."
                )
        except ssl.SSLCertVerificationError as error:
            raise ClientError(
                f"The certificate of {self.address} is not trusted ({error.verify_message}). "
                "Give --tls-ca the certificate that signed it."
            ) from None
        except (OSError, ValueError, websocket.WebSocketException) as error:
            raise LinkDown(printable(error)) from None

    def send(self, data: bytes) -> None:
        """A failure shows in `receive`, which may first have a `stop` to read."""
        if self.in_a_fork:
            raise ClientError(
                "This process is a fork of a client, so it cannot serve the client's envs. End a "
                "fork with sys.exit() or os._exit(), also when it raises."
            )
        try:
            self._websocket.send_binary(data)
        except (OSError, websocket.WebSocketException):
            with contextlib.suppress(OSError, AttributeError):
                self._websocket.sock.shutdown(socket.SHUT_WR)

    def receive(self, patient: bool = True) -> dict[str, Any]:
        """With `patient`, it waits for as long as the server answers pings."""
        try:
            data = self._receive_bytes(patient)
        except (OSError, websocket.WebSocketException) as error:
            raise LinkDown(printable(error)) from None
        with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
            message = msgpack.unpackb(data[4:])
            if isinstance(message, dict) and "type" in message:
                return message
        raise self.blame("it sent a malformed message")

    def _receive_bytes(self, patient: bool) -> bytes:
        pinged = False
        while True:
            try:
                opcode, data = self._websocket.recv_data(control_frame=True)
            except websocket.WebSocketTimeoutException:
                if pinged or not patient:
                    raise LinkDown("the server has gone silent") from None
                self._websocket.ping()
                pinged = True
                continue
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                raise LinkDown("the server hung up")
            if opcode not in (websocket.ABNF.OPCODE_PING, websocket.ABNF.OPCODE_PONG):
                return data
            pinged = False

    def blame(self, what: str) -> ClientError:
        return ClientError(f"{self.address} is not a working stepwire server: {what}.")

    def close(self) -> None:
        if self._websocket:
            self._websocket.shutdown()
            self._websocket = None


# The run.


def machine() -> str:
    """With this, a server on the same machine sees at once that this process has died."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        if os.readlink("/proc/self") == str(os.getpid()):  # /proc may be another namespace's
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    return ""


class Session:
    """One client's part in one run. It owns the last request's number and reply, to resume."""

    def __init__(self, envs: Envs, link: Link, token: str | None, first_slot: int | None) -> None:
        self._envs, self._link, self._token = envs, link, token
        self._join = {
            "type": "join",
            "id": os.urandom(16),
            "first_slot": first_slot,
            "name": socket.gethostname(),
            "pid": os.getpid(),
            "machine": machine(),
            "runs_on": {"platform": f"{platform.system()} {platform.machine()}"},
            **envs.introduction(),
        }
        self.served, self._reply = 0, b""
        self._run_id: bytes | None = None

    def serve(self, connect_timeout: float | None, reconnect_timeout: float) -> dict[str, Any]:
        """Returns the server's `stop`."""
        patience = connect_timeout
        while True:
            stop = self._connect(patience)
            if stop:
                return stop
            patience = reconnect_timeout
            try:
                return self._answer_requests()
            except LinkDown as error:
                log.info("The link to %s is down (%s). Reconnecting.", self._link.address, error)
            except BaseException as error:
                if not self._link.in_a_fork:
                    self._link.send(encode({"type": "leave", "reason": type(error).__name__}))
                raise

    def _answer_requests(self) -> dict[str, Any]:
        while True:
            request = self._link.receive()
            if request["type"] == "stop":
                if request.get("code") == "wait":
                    raise LinkDown(printable(request.get("reason", "")))
                return request
            seq = request.get("seq")
            if request["type"] not in ("reset", "step", "chunk", "call"):
                raise self._link.blame(f"it sent '{printable(request['type'])}'")
            if seq == self.served + 1:
                self.served, self._reply = seq, self._envs.answer(request)
            elif seq != self.served or not seq:  # the same again means that the reply was lost
                raise self._link.blame("its requests are out of order")
            self._link.send(self._reply)

    def _connect(self, patience: float | None) -> dict[str, Any] | None:
        """Returns None once it is welcomed, or a `stop` that ends its part."""
        started, pause, said = time.monotonic(), 0.01, None
        while True:
            try:
                answer = self._shake_hands()
                if answer["type"] == "welcome":
                    return None
                if answer.get("code") != "wait":
                    return answer
                why = printable(answer.get("reason", ""))
            except LinkDown as error:
                why = str(error)
            if patience is not None and time.monotonic() - started > patience:
                raise ClientError(
                    f"No stepwire server took this client at {self._link.address} for "
                    f"{patience:g} s ({why}). To wait longer, raise "
                    f"--{'reconnect' if self._run_id else 'connect'}-timeout."
                )
            if why != said:
                log.info("Waiting for a stepwire server at %s (%s).", self._link.address, why)
            time.sleep(pause)
            pause, said = min(pause * 2, 0.5), why

    def _shake_hands(self) -> dict[str, Any]:
        self._link.open()
        nonces = os.urandom(16)
        answer = self._ask({"type": "hello", "versions": [1], "nonce": nonces}, "challenge")
        if answer["type"] == "stop":
            return answer
        nonces += answer["nonce"]
        # Only a client whose envs have been used belongs to one run.
        run = self._run_id if self.served else None
        join = {**self._join, "proof": self._proof(b"client" + nonces), "run": run}
        answer = self._ask(join, "welcome")
        if answer["type"] == "stop":
            return answer
        right = self._proof(b"server" + nonces)
        if self._token and not hmac.compare_digest(right, answer.get("proof", b"")):
            raise ClientError(
                f"The server at {self._link.address} does not hold this client's token, so it may "
                "not be yours. Give both the same STEPWIRE_TOKEN, or unset it for both."
            )
        if run is None:
            self._envs.prepare(answer)
        self._run_id = answer["run"]
        log.info("%s the run at %s.", "Resumed" if run else "Joined", self._link.address)
        return answer

    def _ask(self, message: dict[str, Any], expected: str) -> dict[str, Any]:
        self._link.send(encode(message))
        answer = self._link.receive(patient=False)
        if answer["type"] not in (expected, "stop"):
            raise self._link.blame(f"it sent no {expected}")
        return answer

    def _proof(self, text: bytes) -> bytes:
        if not self._token:
            return b""
        return hmac.digest(self._token.encode(errors="surrogateescape"), text, "sha256")


def find_factory(name: str) -> Callable[..., Any]:
    """`module:factory`, `module:EnvId`, or an id of whichever library is installed."""
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise ClientError(
                f"Cannot make '{name}': {error}. Install it, or start the client in its folder."
            ) from None
        if hasattr(module, attribute):
            return getattr(module, attribute)
    both = ("gym", "gymnasium")
    libraries = [each for each in both if each in sys.modules]
    libraries = libraries or [each for each in both if importlib.util.find_spec(each)]
    if len(libraries) != 1:
        raise ClientError(
            f"Cannot tell how to make '{name}'. Write gym:{attribute} or gymnasium:{attribute} "
            "for an id, or module:factory for a function that makes the env."
        )
    return partial(importlib.import_module(libraries[0]).make, attribute)


def make_envs(
    factory: Callable[[], Any], count: int, first_slot: int | None, closing: contextlib.ExitStack
) -> Envs:
    envs = []
    for index in range(count):
        if first_slot is not None:
            os.environ["STEPWIRE_SLOT"] = str(first_slot + index)
        try:
            made = factory()
        finally:
            os.environ.pop("STEPWIRE_SLOT", None)
        closing.callback(getattr(made, "close", lambda: None))
        envs.append(Env(made, alone=count == 1))
    return Envs(envs)


def whole_number(given: Any, name: str, least: int, variables: Mapping[str, str]) -> int | None:
    """The argument, or else the variable that stands for it."""
    if given is None:
        name = f"STEPWIRE_{name.upper()}"
        given = variables.get(name) or None
    if given is not None and not (str(given).isdecimal() and int(given) >= least):
        raise ClientError(f"{name} must be a whole number of at least {least}, not {given!r}.")
    return None if given is None else int(given)


def serve(
    env: str | Callable[..., Any],
    num_envs: int | None = None,
    connect: str | None = None,
    *,
    first_slot: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    token: str | None = None,
    insecure: bool = False,
    connect_timeout: float | None = None,
    reconnect_timeout: float = 120.0,
    tls_ca: str | None = None,
) -> None:
    """Serve envs to the trainer at `connect`, and return when it says stop.

    `env` is a function that makes one env, "module:factory", or an id. The defaults of `num_envs`,
    `connect`, `first_slot` and `token` are STEPWIRE_NUM_ENVS and so on, from the environment.
    If the first slot is known, STEPWIRE_SLOT holds each env's slot while the factory runs.
    """
    told = os.environ.get("STEPWIRE_CONNECT")
    # A launcher's variables describe a place in its own run, and in no other.
    variables = {} if told and connect and connect != told else os.environ
    count = whole_number(num_envs, "num_envs", 1, variables) or 1
    first_slot = whole_number(first_slot, "first_slot", 0, variables)
    token = token or os.environ.get("STEPWIRE_TOKEN")
    insecure = insecure or os.environ.get("STEPWIRE_INSECURE") == "1"
    link = Link(connect or told or DEFAULT_ADDRESS, tls_ca, not token and not insecure)
    factory = partial(find_factory(env) if isinstance(env, str) else env, **(env_kwargs or {}))
    resyncs = 0
    while True:
        # After a resync the trainer repeats its calls, so the envs are made anew.
        with contextlib.ExitStack() as closing:
            try:
                envs = make_envs(factory, count, first_slot, closing)
                closing.callback(link.close)
                session = Session(envs, link, token, first_slot)
                stop = session.serve(connect_timeout, reconnect_timeout)
            finally:
                if link.in_a_fork:
                    closing.pop_all()
        code, reason = stop.get("code"), printable(stop.get("reason", ""))
        if code in ("done", "full"):
            log.log(
                logging.INFO if code == "done" else logging.WARNING, "Told to stop: %s.", reason
            )
            return
        resyncs = resyncs + 1 if session.served <= 1 and reason != HANDED_OVER else 0
        if code != "resync" or resyncs > MAX_RESYNCS:
            raise ClientError(f"The server at {link.address} refused this client: {reason}.")
        log.warning("Told to rejoin: %s.", reason)
        connect_timeout = reconnect_timeout


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"g": 9.8}'""")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Serve gym or Gymnasium envs to a stepwire trainer. The token, if the trainer "
        "has one, is read from STEPWIRE_TOKEN.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("env", metavar="ENV", help="module:factory, an id, gym:ID or gymnasium:ID")
    add("--num-envs", type=int, metavar="N", help="default: STEPWIRE_NUM_ENVS, else 1")
    add("--connect", metavar="ADDRESS", help=f"default: STEPWIRE_CONNECT, else {DEFAULT_ADDRESS}")
    add("--first-slot", type=int, metavar="SLOT", help="default: STEPWIRE_FIRST_SLOT, else any")
    add("--env-kwargs", type=json_object, metavar="JSON", help="arguments for each env")
    add("--connect-timeout", type=float, metavar="S", help="default: wait for ever")
    add("--reconnect-timeout", type=float, metavar="S", help="default: 120")
    add("--tls-ca", metavar="FILE", help="the certificate that signed a wss:// server's")
    add("--insecure", action="store_true", help="with no token, trust another user's server")
    options = vars(parser.parse_args())
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    sys.path.append(os.getcwd())  # so that module:factory finds a file here
    unwind_on_sigterm()
    try:
        serve(**options)
    except ClientError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def unwind_on_sigterm() -> None:
    """So that the envs are closed. A process that an env has forked just ends, as usual."""
    ours = os.getpid()

    def unwind(number: int, frame: Any) -> None:
        if os.getpid() != ours:
            os._exit(128 + number)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)


if __name__ == "__main__":
    main()
