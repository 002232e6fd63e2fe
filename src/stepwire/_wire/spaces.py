"""Gymnasium spaces as plain msgpack data."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwire import _compat
from stepwire._errors import ProtocolError
from stepwire._wire import space_sizes
from stepwire._wire.arrays import Array, parse_array, parse_dtype, parse_shape
from stepwire._wording import printable

MAX_BYTES = space_sizes.MAX_BYTES

KINDS = (
    spaces.Box,
    spaces.Discrete,
    spaces.MultiDiscrete,
    spaces.MultiBinary,
    spaces.Text,
    spaces.Dict,
    spaces.Sequence,
    spaces.Graph,
    spaces.Tuple,
    _compat.OneOf,
)


class OpaqueSpace(Space[Any]):
    """Stands for a space of a class that only the client has. Its values travel as values."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def sample(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            f"Only the client has the class {self.name}, so the trainer cannot sample it. Start "
            "the client with Local, or give the server the space as an option."
        )

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueSpace) and other.name == self.name

    def __repr__(self) -> str:
        return f"OpaqueSpace({self.name})"


class Describer:
    """Describes spaces for one peer. `pickle` gives None where it cannot or may not be used."""

    def __init__(self, pickle: Callable[[Any], Any], notify: Callable[[str], None]) -> None:
        self._pickle, self._notify = pickle, notify

    def describe(self, space: Any, depth: int) -> dict[str, Any]:
        """Raises TypeError for what is no space, or is nested too deeply."""
        if not isinstance(space, Space):
            raise TypeError(f"{type(space).__name__} is not one of Gymnasium's spaces")
        if depth <= 0:
            raise TypeError("the space is nested deeper than max_depth")
        if type(space) is OpaqueSpace:
            return {"type": "opaque", "name": space.name}
        name = type(space).__name__
        base: Any = next((kind for kind in KINDS if isinstance(space, kind)), None)
        overrides = _overrides(space, base) if base else []
        odd_keys = base is spaces.Dict and not all(
            type(key) in (str, int) for key in vars(space)["spaces"]
        )
        if (type(space) is not base or overrides or odd_keys) and (pickled := self._pickle(space)):
            return {"type": "pickle", "data": pickled["data"]}
        if base is None:
            self._notify(f"the space {name} without its methods, such as sample()")
            return {"type": "opaque", "name": name}
        if overrides:
            lost = ", ".join(overrides)
            self._notify(f"the space {name} as a plain {base.__name__}, without its own {lost}")
        described = _describe(
            space, lambda part: None if part is None else self.describe(part, depth - 1)
        )
        bits = getattr(space._np_random, "bit_generator", None)
        if type(bits) is np.random.PCG64:  # a factory may seed a space that the trainer samples
            described["generator"] = json.dumps(bits.state)
        return described


def _overrides(space: Any, base: type) -> list[str]:
    """The methods of Gymnasium's class that the space or its own classes replace."""
    owners = [space, *(kind for kind in type(space).__mro__ if kind not in base.__mro__)]
    names = {name for owner in owners for name in vars(owner)}
    names = {name for name in names if name == "__contains__" or not name.startswith("_")}
    return sorted(name for name in names if callable(getattr(base, name, None)))


def _describe(space: Any, inner: Callable[[Any], Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        box = _numeric("box", space, low=_numbers(space.low), high=_numbers(space.high))
        if space.dtype.kind == "i" and not space.is_bounded():  # an int cannot hold infinity
            box["bounded"] = [space.bounded_below.tobytes(), space.bounded_above.tobytes()]
        return box
    if isinstance(space, spaces.Discrete):
        return _numeric("discrete", space, n=int(space.n), start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _numeric(
            "multi_discrete", space, n=_numbers(space.nvec), start=_numbers(space.start)
        )
    if isinstance(space, spaces.MultiBinary):
        return {"type": "multi_binary", "n": space.n if isinstance(space.n, int) else list(space.n)}
    if isinstance(space, spaces.Text):
        charset = "".join(space.character_list).encode(errors="surrogatepass")
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "text", "charset": charset, **lengths}
    if isinstance(space, spaces.Dict):
        if not all(isinstance(key, (str, int)) for key in space.spaces):
            raise TypeError("the keys of a Dict space must be str or int")
        pairs = [[key, inner(part)] for key, part in space.spaces.items()]
        return {"type": "dict", "spaces": pairs, "sort_keys": getattr(space, "sort_keys", True)}
    if isinstance(space, spaces.Sequence):
        return {"type": "sequence", "space": inner(space.feature_space), "stack": bool(space.stack)}
    if isinstance(space, spaces.Graph):
        return {"type": "graph", "nodes": inner(space.node_space), "edges": inner(space.edge_space)}
    kind = "tuple" if isinstance(space, spaces.Tuple) else "one_of"
    return {"type": kind, "spaces": [inner(part) for part in space.spaces]}


def _numeric(kind: str, space: Any, **fields: Any) -> dict[str, Any]:
    return {"type": kind, "dtype": space.dtype.str, "shape": list(map(int, space.shape)), **fields}


def _numbers(array: Array) -> Any:
    """One number where that says it all, so that an image's bounds stay small."""
    if array.size and array.itemsize <= 8 and (array == array.flat[0]).all():
        return array.item(0)
    return array.tobytes()


def build(data: Any, depth: int, max_bytes: int, unpickle: Callable[[bytes], Any]) -> Space[Any]:
    """The space that a peer described, if it is well formed and of a sane size."""
    space_sizes.measure(data, depth, max_bytes)
    with space_sizes.blaming_the_space(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _build(data, unpickle)


def _build(data: Any, unpickle: Callable[[bytes], Any]) -> Space[Any]:
    if data["type"] == "pickle":
        space: Space[Any] = unpickle(data["data"])
    else:
        space = _construct(data, lambda part: _build(part, unpickle))
    if "generator" in data:
        space._np_random = np.random.default_rng(0)  # `np_random` would seed its parts anew
        space._np_random.bit_generator.state = json.loads(data["generator"])
    return space


def _construct(data: Any, inner: Callable[[Any], Any]) -> Space[Any]:
    """Whatever this allocates must be counted in `space_sizes`."""
    kind = data["type"]
    if kind == "opaque":
        return OpaqueSpace(printable(data["name"], 100))
    if kind == "dict":
        mapping = spaces.Dict([(key, inner(part)) for key, part in data["spaces"]])
        # It orders the batched space, and so what a seeded one samples.
        mapping.sort_keys = bool(data.get("sort_keys", True))
        return mapping
    if kind == "tuple":
        return spaces.Tuple([inner(part) for part in data["spaces"]])
    if kind == "one_of":
        if not _compat.OneOf:
            raise ProtocolError("a OneOf space needs Gymnasium 1.0 or later on both sides")
        one_of: Space[Any] = _compat.OneOf([inner(part) for part in data["spaces"]])
        return one_of
    if kind == "sequence":
        return spaces.Sequence(inner(data["space"]), stack=bool(data.get("stack")))
    if kind == "graph":
        edges = data.get("edges")
        return spaces.Graph(inner(data["nodes"]), edges and inner(edges))
    if kind == "text":
        charset = data.get("charset", spaces.text.alphanumeric)
        if isinstance(charset, bytes):
            charset = charset.decode(errors="surrogatepass")
        shortest = data.get("min_length", 0)
        return spaces.Text(data["max_length"], min_length=shortest, charset=charset)
    if kind == "multi_binary":
        return spaces.MultiBinary(data["n"])
    if kind in ("box", "discrete", "multi_discrete"):
        return _construct_numeric(kind, data)
    raise ProtocolError(f"unknown space type '{printable(kind, 40)}'")


def _construct_numeric(kind: str, data: Any) -> Space[Any]:
    dtype: Any = parse_dtype(data["dtype"] if kind == "box" else data.get("dtype", "<i8"))
    if dtype.kind not in "biuf":
        raise ProtocolError(f"a space cannot have the dtype {dtype}")
    if kind == "discrete":
        return _compat.discrete(data["n"], data.get("start", 0), dtype)
    shape = parse_shape(data["shape"])

    def numbers(value: Any) -> Array:
        if isinstance(value, bytes):
            return parse_array(dtype.str, list(shape), value).copy()
        if isinstance(value, list):
            return np.fromiter(value, dtype).reshape(shape)
        return np.full(shape, dtype.type(value), dtype)

    if kind == "box":
        box = spaces.Box(numbers(data["low"]), numbers(data["high"]), shape, dtype)
        if "bounded" in data:
            box.bounded_below, box.bounded_above = (
                parse_array("|b1", list(shape), raw).copy() for raw in data["bounded"]
            )
        return box
    return spaces.MultiDiscrete(numbers(data["n"]), dtype, start=numbers(data.get("start", 0)))
