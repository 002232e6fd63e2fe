"""Which rule a message broke, given that the server's dialect has refused it."""

import math
import re
from collections.abc import Sequence

from stepwire._errors import ProtocolError
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wire.layout import Layout

# The first match in the dialect's own words decides.
_CLUES = {
    "messages": r"^malformed message",
    "terminal observations": r"\bfinal\b",
    "reuse-feedback-obs": r"\breused?\b",
    "shapes": r"\bshape\b|\brows\b|\bleaves\b|\binfos for\b|`rewards` and|list of \d+ values",
    "dtypes": r"dtype|\buint8\b|only 0 and 1",
}


def blame(error: ProtocolError, native: tuple[Sequence[Buffer], Layout, int] | None = None) -> str:
    """`native` is a native client's message, with its observations' layout and its size."""
    rule = next((rule for rule, clue in _CLUES.items() if re.search(clue, str(error))), "messages")
    return "dtypes" if rule == "shapes" and native and _other_width(*native) else rule


def _other_width(parts: Sequence[Buffer], layout: Layout, size: int) -> bool:
    """Whether some bytes would be the right count of numbers, in a dtype of another width."""
    result = m.unframe(m.FROM_CLIENT, parts)
    if type(result) is not m.Result:
        return False
    fields = [(len(result.rewards), size, 8)]
    fields += [(len(flags), size, 1) for flags in (result.terminated, result.truncated)]
    for leaf, column in zip(layout.leaves, result.observations, strict=False):
        if leaf.nbytes and isinstance(column, (bytes, int)):
            sent = len(column) if isinstance(column, bytes) else column
            fields.append((sent, size * math.prod(leaf.shape), leaf.dtype.itemsize))
    # Half floats are rare, and half the rows is the likelier mistake.
    return any(sent / count in {1, 4, 8} - {width} for sent, count, width in fields)
