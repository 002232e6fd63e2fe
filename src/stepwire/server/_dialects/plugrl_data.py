"""PlugRL's arrays, observations and infos, and what a trainer sees of them."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from gymnasium import Space, spaces

from stepwire._errors import OptionError, ProtocolError, Topic
from stepwire._wire.arrays import Array, parse_array, parse_dtype
from stepwire._wire.layout import Layout, Leaf, WrongShape
from stepwire._wire.values import deeper
from stepwire._wording import printable

TEXT = "text"
_USUAL = {typestr: np.dtype(typestr) for typestr in ("<i8", "<f4", "<f8", "|b1")}


class Observation(msgspec.Struct):
    images: dict[str, Any] = {}
    states: dict[str, Any] = {}
    text: Any = None


def pack_array(array: Array) -> dict[bytes, Any]:
    shape, dtype = array.shape, array.dtype.str
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": dtype, b"shape": shape}


def unpack_array(data: Any, name: str, kinds: str = "biufUS") -> Array:
    if type(data) is not dict or b"__ndarray__" not in data:
        raise ProtocolError(f"`{printable(name, 80)}` must be an array")
    array = parse_array(data.get(b"dtype"), data.get(b"shape"), data.get(b"data"))
    if array.dtype.kind not in kinds:
        raise ProtocolError(
            f"`{printable(name, 80)}` cannot have the dtype {array.dtype}", Topic.DTYPES
        )
    return array


def unpack_vector(data: Any, name: str, kinds: str, size: int) -> Array:
    # A step holds six of these, so one that is plainly right skips the general checks.
    if type(data) is dict and data.get(b"shape") == [size] and b"__ndarray__" in data:
        typestr, raw = data.get(b"dtype"), data.get(b"data")
        if type(typestr) is str and type(raw) is bytes and typestr in _USUAL:
            dtype = _USUAL[typestr]
            if dtype.kind in kinds and len(raw) == size * dtype.itemsize:
                return np.frombuffer(raw, dtype)
    array = unpack_array(data, name, kinds)
    if array.shape != (size,):
        raise ProtocolError(
            f"`{name}` has shape {array.shape}, but the client has {size} envs", Topic.SHAPES
        )
    return array


class Selection:
    """Which of a client's states and images make up the trainer's observation."""

    def __init__(
        self,
        state_keys: str | Sequence[str] | None,
        image_key: str | Sequence[str] | None,
        space: Space[Any] | None,
        optional_state_keys: str | Sequence[str] | None = None,
    ) -> None:
        required, self.images = _names(state_keys), _names(image_key)
        self._optional = [key for key in _names(optional_state_keys) if key not in required]
        self.states = self._optional + required
        self.by_name = (
            isinstance(space, spaces.Dict)
            or TEXT in self.states
            or bool(self.images and (self.states or not isinstance(image_key, str)))
        )
        # A Dict space alone names its parts, which are then looked for among both.
        self.either = [] if self.states or self.images else list(getattr(space, "spaces", ()))
        if not self.by_name and not self.images and not self.states:
            self.states = ["obs"]
        if set(self.states) & set(self.images):
            raise ValueError("state_keys and image_key must not share a name")

    def pick(self, observation: Observation, count: int) -> dict[tuple[str, ...], Any]:
        """The chosen columns, by their paths in the trainer's observation."""
        if not self.by_name and len(self.states) == 1:
            return {(): _state(observation, self.states[0], count)}
        sent = observation.states
        states = [key for key in self.states if key in sent or key not in self._optional]
        states += [key for key in self.either if key not in observation.images]
        images = self.images + [key for key in self.either if key in observation.images]
        parts = {key: _image(observation, key, count) for key in images}
        parts.update({key: _state(observation, key, count) for key in states})
        if self.by_name:
            return {(key,): part for key, part in parts.items()}
        if len(parts) == 1:
            return {(): parts.popitem()[1]}
        return {(): np.concatenate(list(parts.values()), axis=1)}

    def infer_space(self, observation: Observation, count: int) -> Space[Any]:
        parts: dict[Any, Space[Any]] = {}
        for path, column in self.pick(observation, count).items():
            if isinstance(column, list):
                parts[path] = spaces.Text(sys.maxsize, min_length=0)
            elif column.ndim > 2:
                parts[path] = _image_space(column)
            else:
                parts[path] = spaces.Box(-np.inf, np.inf, column.shape[1:], np.float32)
        if not self.by_name:
            return parts[()]
        return spaces.Dict([(path[0], part) for path, part in parts.items()])

    def columns(self, observation: Observation, count: int, layout: Layout) -> list[Any]:
        try:
            picked = self.pick(observation, count)
            return [_fit(leaf, picked[leaf.path], count) for leaf in layout.leaves]
        except KeyError as missing:
            raise ProtocolError(f"the state {missing.args[0][0]!r} is no longer sent") from None
        except OptionError as error:
            raise ProtocolError(str(error)) from None
        except ValueError as error:
            topic = Topic.SHAPES if isinstance(error, WrongShape) else Topic.DTYPES
            raise ProtocolError(str(error), topic) from None


def _image_space(images: Array) -> spaces.Box:
    """All that the images' own dtype can hold."""
    dtype: Any = images.dtype.newbyteorder("=")
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return spaces.Box(low, high, images.shape[1:], dtype)


def can_fill(inferred: Layout, declared: Layout) -> bool:
    """Whether what a PlugRL client sends can be read as a declared space."""
    sent = {leaf.path: leaf for leaf in inferred.leaves}
    return len(sent) == len(declared.leaves) and all(
        leaf.path in sent and _fits(leaf, sent[leaf.path].shape, sent[leaf.path].fixed)
        for leaf in declared.leaves
    )


def _fits(leaf: Leaf, shape: tuple[int, ...], fixed: bool) -> bool:
    flat = len(shape) == 1 and shape[0] == math.prod(leaf.shape)
    grey = len(shape) == 2 and (*shape, 1) == leaf.shape
    return leaf.fixed == fixed and (flat or grey or shape == leaf.shape)


def _fit(leaf: Leaf, column: Any, count: int) -> Any:
    if not leaf.fixed or (column.dtype is leaf.dtype and column.shape[1:] == leaf.shape):
        return column
    if _fits(leaf, column.shape[1:], True):
        column = column.reshape(count, *leaf.shape)
    return leaf.conform(column, (count,))


def _names(keys: str | Sequence[str] | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())


def _image(observation: Observation, key: str, count: int) -> Any:
    if key not in observation.images:
        raise _wrong_keys("image_key", key, observation)
    image = unpack_array(observation.images[key], key, "biuf")
    if image.ndim not in (3, 4) or len(image) != count:
        raise ProtocolError(
            f"the image '{key}' must be [{count}, h, w, c] or [{count}, h, w], not {image.shape}",
            Topic.SHAPES,
        )
    return image


def _state(observation: Observation, key: str, count: int) -> Any:
    if key not in observation.states:
        if key == TEXT:
            return _text(observation.text, count)
        raise _wrong_keys("state_keys", key, observation)
    state = unpack_array(observation.states[key], key, "biuf")
    if not state.ndim or len(state) != count:
        raise ProtocolError(
            f"the state '{key}' has shape {state.shape}, not {count} rows", Topic.SHAPES
        )
    return state if state.ndim == 2 else state.reshape(count, math.prod(state.shape[1:]))


def _text(text: Any, count: int) -> list[str]:
    if text is None or isinstance(text, str):
        return [text or ""] * count
    if type(text) is dict:
        text = unpack_vector(text, TEXT, "U", count).tolist()
    if type(text) is not list or len(text) != count or not all(type(t) is str for t in text):
        raise ProtocolError(f"`text` must hold {count} strings")
    return text


def _wrong_keys(option: str, key: str, observation: Observation) -> OptionError:
    def listing(arrays: dict[str, Any]) -> str:
        named = [f"{k!r} {unpack_array(a, k).shape[1:]}" for k, a in arrays.items()]
        return printable(", ".join(named) or "none")

    return OptionError(
        f"{option} names '{key}', which the PlugRL client does not send. Its states are: "
        f"{listing(observation.states)}. Its images are: {listing(observation.images)}. "
        "Choose among them with state_keys and image_key",
        option,
        key,
    )


def split_info(data: dict[str, Any], count: int, depth: int) -> list[dict[str, Any]]:
    """Each env's info. A value with one row per env is divided, and any other is repeated."""
    info = _unpack(data, depth)
    nested = [v for value in info.values() if type(value) is dict for v in value.values()]
    if count > 1 and not any(_per_env(value, count) for value in [*info.values(), *nested]):
        raise ProtocolError(
            f"`info` is not empty, yet none of its values has {count} rows", Topic.SHAPES
        )
    infos = [_row(info, env, count) for env in range(count)]
    for each in infos:
        if _has_masked_episode(each):
            del each["episode"]
    return infos


def _has_masked_episode(info: dict[str, Any]) -> bool:
    """By PlugRL's mask inside the entry, or by a Gymnasium vector env's beside it."""
    episode = info.get("episode")
    if type(episode) is not dict:
        return False
    mask = episode.get("mask", info.get("_episode"))
    return isinstance(mask, (int, float, np.number, np.bool_)) and not mask


def episode_length(info: dict[str, Any]) -> int | None:
    """The length in one env's `episode` entry, if it has a usable one."""
    episode = info.get("episode")
    steps = episode.get("l") if type(episode) is dict else None
    usable = isinstance(steps, (int, float, np.integer, np.floating)) and 1 <= steps < math.inf
    return int(steps) if usable else None  # type: ignore[arg-type]


def _per_env(value: Any, count: int) -> bool:
    if type(value) is np.ndarray:
        return bool(value.shape[:1] == (count,))
    return type(value) is list and len(value) == count


def _row(value: Any, env: int, count: int) -> Any:
    if type(value) is dict:
        return {key: _row(item, env, count) for key, item in value.items()}
    if _per_env(value, count):
        value = value[env]
    return value.copy() if type(value) in (np.ndarray, list) else value


def _unpack(data: Any, depth: int) -> Any:
    if type(data) is list:
        depth = deeper(depth)
        return [_unpack(item, depth) for item in data]
    if type(data) is not dict:
        if data is None or isinstance(data, (int, float, str, bytes)):
            return data
        raise ProtocolError("msgpack extension types are not allowed")
    if b"__ndarray__" in data:
        return unpack_array(data, "info")
    if b"__npgeneric__" in data:
        return _scalar(data.get(b"dtype"), data.get(b"data"))
    depth = deeper(depth)
    return {key: _unpack(item, depth) for key, item in data.items()}


def _scalar(typestr: Any, value: Any) -> Any:
    try:
        dtype = parse_dtype(typestr)
        if dtype.kind in "biuf" and isinstance(value, (int, float)):
            with np.errstate(all="ignore"):
                return dtype.type(value)
        if dtype.kind in "US" and isinstance(value, (str, bytes)):
            return dtype.type(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ProtocolError("a malformed numpy scalar in `info`")
