"""Python values as plain msgpack data: infos, options, arguments and final observations.

What msgpack lacks becomes a map whose "$" key names one of a fixed set of types. Nothing a peer
sends is unpickled or imported.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import Error as GymnasiumError
from gymnasium.spaces import GraphInstance

from stepwire._errors import ProtocolError, printable
from stepwire._wire import spaces
from stepwire._wire.arrays import parse_array, parse_shape

MAX_DEPTH = 64
ANY_DEPTH = 256  # for values on which max_depth is enforced elsewhere

_PLAIN = frozenset({type(None), bool, float, bytes})
_SCALARS = _PLAIN | {int, str}
# Numpy's scalars fill many envs' infos, so the usual ones take a short cut both ways.
_NUMBERS = {np.dtype(code).type: np.dtype(code).str for code in "?bBhHiIlLqQfd"}
_READERS = {
    dtype.str: (dtype.type, struct.Struct(dtype.char).unpack)
    for dtype in map(np.dtype, _NUMBERS.values())
    if dtype != np.float32  # a signalling NaN would change on its way through a float
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, AttributeError, GymnasiumError)
_SPEC_FIELDS = ("id", "reward_threshold", "nondeterministic", "max_episode_steps", "kwargs")


class CannotTravel(TypeError):
    """A value has no form on the wire."""


class _TooDeep(CannotTravel):
    """Costs an info its whole top-level key, since the cause may be a cycle."""


def pack(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A snapshot of `value` that msgpack can encode."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _NUMBERS:
        return {"$": "scalar", "dtype": _NUMBERS[kind], "data": value.data.tobytes()}
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 64 else {"$": "int", "data": hex(value)}
    if kind is str:
        return _pack_text(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind != "O":
        return _pack_numpy(value)
    if depth <= 0:
        raise _TooDeep("it is nested deeper than max_depth")
    depth -= 1
    if isinstance(value, Mapping):
        return _pack_mapping(value, {key: pack(item, depth) for key, item in value.items()}, depth)
    if isinstance(value, list):
        return pack_each(value, depth)
    if isinstance(value, GraphInstance):
        return {"$": "graph", "items": pack_each(value, depth)}
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"$": tag, "items": pack_each(value, depth)}
    if isinstance(value, np.ndarray):
        items = pack_each(value.flat, depth)
        return {"$": "objects", "shape": list(value.shape), "items": items}
    return _pack_rare(value, depth)


def pack_each(items: Iterable[Any], depth: int) -> list[Any]:
    return [pack(item, depth) for item in items]


def _pack_text(text: str) -> Any:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return {"$": "str", "data": text.encode(errors="surrogatepass")}
    return text


def _pack_numpy(value: Any) -> Any:
    dtype = value.dtype
    if dtype.kind not in "biufcUSMm":
        raise CannotTravel(f"arrays of dtype {dtype} cannot travel")
    if isinstance(value, np.generic):
        array = np.array(value)  # gives an empty string a size
        return {"$": "scalar", "dtype": array.dtype.str, "data": array.tobytes()}
    data = np.asarray(value).tobytes()  # a masked array's own would invent values
    return {"$": "array", "dtype": dtype.str, "shape": list(value.shape), "data": data}


def _pack_mapping(original: Any, packed: dict[Any, Any], depth: int) -> Any:
    ordered = isinstance(original, OrderedDict)
    if not ordered and "$" not in packed:
        for key in packed:
            if type(key) is not str or _pack_text(key) is not key:
                break
        else:
            return packed
    items = [[pack(key, depth), item] for key, item in packed.items()]
    return {"$": "ordered" if ordered else "dict", "items": items}


def _pack_rare(value: Any, depth: int) -> Any:
    if isinstance(value, complex):
        return {"$": "complex", "items": [value.real, value.imag]}
    if isinstance(value, bytearray):
        return {"$": "bytearray", "data": bytes(value)}
    if isinstance(value, str):
        return _pack_text(str.__str__(value))
    base: Any
    for base in (int, float, bytes):
        if isinstance(value, base):
            return pack(base(value))
    if isinstance(value, np.random.Generator):
        return {"$": "generator", "state": pack(value.bit_generator.state)}
    if isinstance(value, Space):
        try:
            return {"$": "space", "space": spaces.describe(value, depth)}
        except TypeError as error:
            raise CannotTravel(str(error)) from None
    if isinstance(value, EnvSpec):
        fields = {name: getattr(value, name) for name in _SPEC_FIELDS}
        return {"$": "spec", "fields": pack_info(fields, lambda key: None, depth)}
    raise CannotTravel(f"a {type(value).__name__} cannot travel")


def pack_info(info: Any, drop: Callable[[str], None], depth: int, path: str = "") -> Any:
    """Like `pack`, but leaves out each value that cannot travel and reports its key."""
    if depth <= 0:
        raise _TooDeep("it is nested deeper than max_depth")
    packed = {}
    for key, value in info.items():
        try:
            if type(key) is not str:
                pack(key, depth - 1)
            if type(value) in _PLAIN:
                packed[key] = value
            elif isinstance(value, dict):
                packed[key] = pack_info(value, drop, depth - 1, f"{path}{key}.")
            else:
                packed[key] = pack(value, depth - 1)
        except CannotTravel as error:
            if path and isinstance(error, _TooDeep):
                raise
            drop(f"'{path}{key}' ({error})")
    return _pack_mapping(info, packed, depth - 1)


def unpack(data: Any, depth: int = MAX_DEPTH) -> Any:
    """The value that `pack` was given. Arrays are fresh and writable."""
    kind = type(data)
    if kind in _SCALARS:
        return data
    if kind is dict and "$" in data:
        try:
            return _unpack_tagged(data, depth)
        except (*_MALFORMED, struct.error) as e:
            raise ProtocolError(f"a malformed '{printable(data['$'], 20)}' value") from e
    if kind is not dict and kind is not list:
        raise ProtocolError("msgpack extension types are not allowed")
    depth = deeper(depth)
    if kind is list:
        return unpack_each(data, depth)
    return {
        key: item if type(item) in _SCALARS else unpack(item, depth) for key, item in data.items()
    }


def unpack_each(items: Iterable[Any], depth: int) -> list[Any]:
    return [unpack(item, depth) for item in items]


def deeper(depth: int) -> int:
    if depth <= 0:
        raise ProtocolError("a value is nested too deeply; raise max_depth if that is meant")
    return depth - 1


def _unpack_tagged(data: dict[str, Any], depth: int) -> Any:
    tag = data["$"]
    if tag == "array":
        return parse_array(data["dtype"], data["shape"], data["data"]).copy()
    if tag == "scalar":
        if reader := _READERS.get(data["dtype"]):
            return reader[0](*reader[1](data["data"]))
        return parse_array(data["dtype"], [], data["data"])[()]
    if tag == "int":
        return int(data["data"], 16)
    if tag == "str":
        return data["data"].decode(errors="surrogatepass")
    if tag == "bytearray":
        return bytearray(memoryview(data["data"]))
    depth = deeper(depth)
    if tag == "space":
        return spaces.build(data["space"], depth)
    if tag == "spec":
        fields = unpack(data["fields"], depth)
        return EnvSpec(**{name: fields[name] for name in _SPEC_FIELDS})
    if tag == "generator":
        return _generator(unpack(data["state"]))
    if tag in ("dict", "ordered"):
        pairs = ((unpack(key, depth), unpack(item, depth)) for key, item in data["items"])
        return dict(pairs) if tag == "dict" else OrderedDict(pairs)
    items = unpack_each(data["items"], depth)
    if tag == "graph":
        return GraphInstance(*items)
    if tag == "complex":
        return complex(*items)
    if tag == "objects":
        return np.fromiter(items, object, len(items)).reshape(parse_shape(data["shape"]))
    return _COLLECTIONS[tag](items)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    name = state["bit_generator"]
    # numpy uses these positions as array indexes without checking them.
    positions = (state["state"].get("pos", 0), state.get("buffer_pos", 0))
    if name not in _GENERATORS or not all(0 <= position <= 624 for position in positions):
        raise ValueError("not the state of a numpy generator")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return np.random.Generator(bits)
