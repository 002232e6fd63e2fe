"""Whether two packed values are equal, although their bytes are not.

A set's order depends on the hash seed of the process that packed it. So do a pickle's bytes, which
also hold a random id for each class of the script. Only loading two pickles could compare them.
"""

from typing import Any

from stepwire._wire import messages as m


def are_equal(a: bytes, b: bytes) -> bool | None:
    """None if they are equal but for pickles, so that it is not known."""
    values = m.ANYTHING.decode(a), m.ANYTHING.decode(b)
    for keeps_pickles, answer in (True, True), (False, None):
        if len({m.to_msgpack(_canonical(value, keeps_pickles)) for value in values}) == 1:
            return answer
    return False


def _canonical(packed: Any, keeps_pickles: bool) -> Any:
    if type(packed) is list:
        return [_canonical(item, keeps_pickles) for item in packed]
    if type(packed) is not dict:
        return packed
    if packed.get("$") == "pickle" and not keeps_pickles:
        return {"$": "pickle"}
    parts = {key: _canonical(item, keeps_pickles) for key, item in packed.items()}
    if packed.get("$") in ("set", "frozenset") and type(parts.get("items")) is list:
        parts["items"].sort(key=m.to_msgpack)
    return parts
