"""What a chunk tells of its sub-steps before the last, with the feature `sub_steps`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepwire._errors import ProtocolError, Topic
from stepwire._wire import messages as m
from stepwire._wire.layout import Layout
from stepwire._wire.observations import unpack_observations
from stepwire._wire.values import Codec

# What an info says of success.
UNTOLD, FAILURE, SUCCESS = 0, 1, 2
# One field of a digest's record covers both.
FINAL_OR_EARLIER = "final observation or earlier sub-step"
_NUMBERS = (int, float, np.number, np.bool_)


def success_in(info: Mapping[Any, Any], keys: Iterable[str]) -> int:
    """Only a key that holds one number or bool says anything."""
    told = UNTOLD
    for key in keys:
        if key in info and _is_one_number(value := info[key]):
            told = max(told, SUCCESS if value else FAILURE)
    return told


def _is_one_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, np.ndarray) and value.size == 1)


def are_asked_for(request: m.Request) -> bool:
    return type(request) is m.Chunk and bool(request.success_keys or request.every_step)


def read(sent: m.Earlier, request: m.Chunk, size: int, layout: Layout, codec: Codec) -> m.Earlier:
    """Check what a client sent, and unpack its observations."""
    count = size * (request.length - 1)
    if len(sent.successes) not in (0, count) or sent.successes.strip(b"\0\1\2"):
        raise ProtocolError(f"`successes` must be {count} bytes, each 0, 1 or 2", Topic.SHAPES)
    if not request.every_step:
        return m.Earlier(sent.successes)
    if len(sent.infos) not in (0, count):
        raise ProtocolError(f"`earlier` has {len(sent.infos)} infos, not {count}", Topic.SHAPES)
    columns = unpack_observations(layout, sent.observations, sent.buffers, count, False, codec)
    return m.Earlier(sent.successes, columns, infos=sent.infos)
