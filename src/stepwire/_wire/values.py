"""Python values as plain msgpack data: infos, options, arguments and final observations.

What msgpack lacks becomes a map whose "$" key names one of a fixed set of types. With a trusted
peer, any other value is pickled. From all others, nothing is unpickled or imported.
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

from stepwire._errors import ProtocolError
from stepwire._wire import pickles, spaces, specs
from stepwire._wire.arrays import parse_array, parse_shape
from stepwire._wording import printable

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
# The types that have a form of their own, each before its own base classes.
_FORMS: tuple[Any, ...] = (OrderedDict, dict, list, GraphInstance, *_COLLECTIONS.values())
_FORMS += (np.ndarray, complex, bytearray, np.random.Generator, str, int, float, bytes)
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, AttributeError, GymnasiumError)


class CannotTravel(TypeError):
    """A value has no form on the wire."""


class _TooDeep(CannotTravel):
    """Costs an info its whole top-level key, since the cause may be a cycle."""


class Codec:
    """Packs and unpacks the values that pass between two peers.

    `notify` hears of each value or space that will not arrive as it was, in a sentence.
    """

    def __init__(
        self,
        depth: int = MAX_DEPTH,
        trusted: bool = False,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.depth, self.trusted, self.notify = depth, trusted, notify

    def pack(self, value: Any) -> Any:
        """A snapshot of `value` that msgpack can encode."""
        try:
            return self._pack(value, self.depth)
        except _TooDeep:
            if pickled := self._pickle(value):
                return pickled
            raise

    def pack_each(self, items: Iterable[Any]) -> list[Any]:
        return [self.pack(item) for item in items]

    def _pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _NUMBERS:
            return {"$": "scalar", "dtype": _NUMBERS[kind], "data": value.data.tobytes()}
        if kind is int:
            return value if -(1 << 63) <= value < 1 << 64 else {"$": "int", "data": hex(value)}
        if kind is str:
            return _pack_text(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind != "O":
            return _pack_numpy(value) or self._pack_other(value, depth)
        if kind not in _FORMS:
            return self._pack_other(value, depth)
        if kind is complex:
            return {"$": "complex", "items": [value.real, value.imag]}
        if kind is bytearray:
            return {"$": "bytearray", "data": bytes(value)}
        depth = _nested(depth)
        if kind is np.random.Generator:
            return {"$": "generator", "state": self._pack(value.bit_generator.state, depth)}
        if isinstance(value, dict):
            items = {key: self._pack(item, depth) for key, item in value.items()}
            return self._pack_mapping(kind, items, depth)
        parts = [self._pack(item, depth) for item in getattr(value, "flat", value)]
        if kind is np.ndarray:
            return {"$": "objects", "shape": list(value.shape), "items": parts}
        tag = "graph" if kind is GraphInstance else kind.__name__
        return parts if kind is list else {"$": tag, "items": parts}

    def _pack_mapping(self, kind: type, packed: dict[Any, Any], depth: int) -> Any:
        ordered = issubclass(kind, OrderedDict)
        if not ordered and "$" not in packed:
            for key in packed:
                if type(key) is not str or _pack_text(key) is not key:
                    break
            else:
                return packed
        items = [[self._pack(key, depth), item] for key, item in packed.items()]
        return {"$": "ordered" if ordered else "dict", "items": items}

    def _pack_other(self, value: Any, depth: int) -> Any:
        """A value whose own type has no form: pickled, or else as the nearest type that has."""
        if pickled := self._pickle(value):
            return pickled
        if isinstance(value, Space):
            try:
                return {"$": "space", "space": self.describe_space(value, _nested(depth))}
            except TypeError as error:
                raise CannotTravel(str(error)) from None
        if isinstance(value, EnvSpec):
            return {"$": "spec", "fields": self._pack_spec(value, _nested(depth))}
        plainer = _as_base_type(value)
        if plainer is None:
            return self.pack_unknown(value, depth)
        self.notify_changed(value, plainer)
        return self._pack(plainer, depth)

    def _pack_spec(self, spec: EnvSpec, depth: int) -> Any:
        """If an argument would not arrive as it is, the spec must not claim to rebuild the env."""
        facts, losses = specs.facts_of(spec), list[str]()
        watching = Codec(depth, self.trusted, losses.append)
        whole = watching.pack_info(facts | specs.recipe_of(spec), losses.append)
        return self._pack_info(facts, lambda _: None, depth, "") if losses else whole

    def pack_unknown(self, value: Any, depth: int) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            raise CannotTravel(f"arrays of dtype {value.dtype} cannot travel")
        how = "be pickled" if self.trusted else "travel"
        raise CannotTravel(f"a {type(value).__name__} cannot {how}")

    def notify_changed(self, value: Any, plainer: Any) -> None:
        self._notify(f"a {type(value).__name__}, which arrives as a plain {type(plainer).__name__}")

    def _notify(self, what: str) -> None:
        way = "make it picklable" if self.trusted else "start the client with Local, which pickles"
        self.notify(f"sends {what}. To keep it as it is, {way}")

    def _pickle(self, value: Any) -> dict[str, Any] | None:
        try:
            return {"$": "pickle", "data": pickles.dumps(value)} if self.trusted else None
        except Exception:  # an object's own methods may raise anything
            return None

    def _unpickle(self, data: bytes) -> Any:
        if not self.trusted:
            raise ProtocolError("pickles pass only between Local and the clients that it started")
        try:
            return pickles.loads(data)
        except Exception as error:
            cause = printable(f"{type(error).__name__}: {error}")
            raise ProtocolError(f"a pickled value cannot be loaded ({cause})") from error

    def describe_space(self, space: Space[Any], depth: int) -> dict[str, Any]:
        return spaces.Describer(self._pickle, self._notify).describe(space, depth)

    def build_space(self, data: Any, depth: int, max_bytes: int = spaces.MAX_BYTES) -> Space[Any]:
        return spaces.build(data, depth, max_bytes, self._unpickle)

    def pack_info(self, info: Any, drop: Callable[[str], None]) -> Any:
        """Like `pack`, but leaves out each value that cannot travel and reports its key."""
        return self._pack_info(info, drop, self.depth, "")

    def _pack_info(self, info: Any, drop: Callable[[str], None], depth: int, path: str) -> Any:
        depth, packed = _nested(depth), {}
        if type(info) not in _FORMS:
            if pickled := self._pickle(info):
                return pickled
            self.notify_changed(info, _as_base_type(info))
        for key, value in info.items():
            try:
                if type(key) is not str:
                    self._pack(key, depth)
                if type(value) in _PLAIN:
                    packed[key] = value
                elif isinstance(value, dict):
                    packed[key] = self._pack_info(value, drop, depth, f"{path}{key}.")
                else:
                    packed[key] = self._pack(value, depth)
            except CannotTravel as error:
                if path and isinstance(error, _TooDeep):
                    raise
                if pickled := self._pickle(value) if isinstance(error, _TooDeep) else None:
                    packed[key] = pickled
                else:
                    drop(f"'{path}{key}' ({error})")
        return self._pack_mapping(type(info), packed, depth)

    def unpack(self, data: Any) -> Any:
        """The value that `pack` was given. Arrays are fresh and writable."""
        return self._unpack(data, self.depth)

    def unpack_each(self, items: Iterable[Any]) -> list[Any]:
        return [self._unpack(item, self.depth) for item in items]

    def _unpack(self, data: Any, depth: int) -> Any:
        kind = type(data)
        if kind in _SCALARS:
            return data
        if kind is dict and "$" in data:
            try:
                return self._unpack_tagged(data, depth)
            except (*_MALFORMED, struct.error) as e:
                raise ProtocolError(f"a malformed '{printable(data['$'], 20)}' value") from e
        if kind is not dict and kind is not list:
            raise ProtocolError("msgpack extension types are not allowed")
        depth = deeper(depth)
        if kind is list:
            return [self._unpack(item, depth) for item in data]
        return {
            key: item if type(item) in _SCALARS else self._unpack(item, depth)
            for key, item in data.items()
        }

    def _unpack_tagged(self, data: dict[str, Any], depth: int) -> Any:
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
        if tag == "pickle":
            return self._unpickle(data["data"])
        if tag == "complex":
            return complex(*data["items"])
        depth = deeper(depth)
        if tag == "space":
            return self.build_space(data["space"], depth)
        if tag == "generator":
            return _generator(self._unpack(data["state"], depth))
        if tag == "spec":
            return specs.build(self._unpack(data["fields"], depth))
        if tag in ("dict", "ordered"):
            pairs = ((self._unpack(k, depth), self._unpack(v, depth)) for k, v in data["items"])
            return dict(pairs) if tag == "dict" else OrderedDict(pairs)
        items = [self._unpack(item, depth) for item in data["items"]]
        if tag == "graph":
            return GraphInstance(*items)
        if tag == "objects":
            return np.fromiter(items, object, len(items)).reshape(parse_shape(data["shape"]))
        return _COLLECTIONS[tag](items)


# For values that cross no boundary of trust, or whose depth has been checked already.
PLAIN = Codec(ANY_DEPTH)


def deeper(depth: int) -> int:
    if depth <= 0:
        raise ProtocolError("a value is nested too deeply; raise max_depth if that is meant")
    return depth - 1


def _nested(depth: int) -> int:
    if depth <= 0:
        raise _TooDeep("it is nested deeper than max_depth")
    return depth - 1


def _as_base_type(value: Any) -> Any:
    """The nearest value that has a form, or None."""
    if any(
        kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__
    ):
        try:
            return value.detach().cpu().numpy()
        except (TypeError, RuntimeError) as error:  # it is sparse, or numpy lacks its dtype
            raise CannotTravel(f"a Tensor cannot travel: {error}") from None
    base = next((kind for kind in _FORMS if isinstance(value, kind)), None)
    if base is np.ndarray:  # a masked array's own bytes would invent values
        return None if type(value) is base else np.asarray(value)
    if base is str:
        return str.__str__(value)
    if base is GraphInstance:
        return GraphInstance(*value)
    if base is np.random.Generator:
        return np.random.Generator(value.bit_generator)
    return base(value) if base else dict(value) if isinstance(value, Mapping) else None


def _pack_text(text: str) -> Any:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return {"$": "str", "data": text.encode(errors="surrogatepass")}
    return text


def _pack_numpy(value: Any) -> dict[str, Any] | None:
    if value.dtype.kind not in "biufcUSMm":
        return None
    if isinstance(value, np.generic):
        array = np.array(value)  # gives an empty string a size
        return {"$": "scalar", "dtype": array.dtype.str, "data": array.tobytes()}
    shape, data = list(value.shape), value.tobytes()
    return {"$": "array", "dtype": value.dtype.str, "shape": shape, "data": data}


def _generator(state: dict[str, Any]) -> np.random.Generator:
    name = state["bit_generator"]
    # numpy uses these positions as array indexes without checking them.
    positions = (state["state"].get("pos", 0), state.get("buffer_pos", 0))
    if name not in _GENERATORS or not all(0 <= position <= 624 for position in positions):
        raise ValueError("not the state of a numpy generator")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return np.random.Generator(bits)
