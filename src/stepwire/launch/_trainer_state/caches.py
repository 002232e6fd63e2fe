"""Carries what a function under `functools.cache` or `lru_cache` has stored in the trainer.

That may be the script's settings, as after `get_config().scale = 5`. But the function may also be a
one-time set-up. So a client calls it again, and then gives the trainer's result if it has that.
"""

import contextlib
import enum
import functools
import gc
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

CACHED: Any = type(functools.cache(int))
MOST_SET_UPS = 64  # a container with more entries is only a cache, and no list of what is set up
_KEYWORDS, _NOT_COPIED = "\0keywords", "\0not copied"
_PLAIN = (type(None), int, float, str, bytes, enum.Enum, type)


class Recall:
    """Stands beneath a client's cache. It owns the trainer's results until each is asked for."""

    around: Callable[[], Any] = contextlib.nullcontext  # takes back what a second call changes

    def __init__(self, function: Any, typed: bool, results: dict[Any, Any]) -> None:
        self._function, self._typed, self.results = function, typed, results
        self._may_set_up = len(results) <= MOST_SET_UPS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = functools._make_key(args, kwargs, self._typed, (_KEYWORDS,))
        key = tuple(key) if isinstance(key, list) else key
        if key not in self.results:
            return self._function(*args, **kwargs)
        result = self.results.pop(key)
        is_missing = type(result) is str and result == _NOT_COPIED
        if is_missing or self._may_set_up:
            with self.around():
                own = self._function(*args, **kwargs)
        return own if is_missing else result


def recall_of(value: Any) -> Recall | None:
    return vars(value).get("_stepwire_recall") if type(value) is CACHED else None


def reduction_of(cached: Any) -> Any:
    recall = recall_of(cached)
    results = recall.results if recall else _stored(cached)
    return _rebuilt, (cached.__wrapped__, *cached.cache_parameters().values(), results)


def _stored(cached: Any) -> dict[Any, Any]:
    """Only the garbage collector is shown a cache's entries. A key is followed by its result."""
    shown = gc.get_referents(cached)
    entries = [each for each in shown if type(each) is dict and each is not vars(cached)][-1]
    if cached.cache_parameters()["maxsize"] is not None:
        entries = dict(zip(*[iter(_links(shown, entries))] * 2, strict=True))
    return {
        _marked(key): result if _can_be_copied(result) else _NOT_COPIED
        for key, result in entries.items()
        if _is_plain(key)  # any other, such as one of the trainer's envs, is never asked for
    }


def _links(shown: list[Any], entries: dict[Any, Any]) -> list[Any]:
    link = type(next(iter(entries.values()), None))
    return [each for each in shown if each is not link and each is not CACHED][: 2 * len(entries)]


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return isinstance(key, _PLAIN) or type(key) is object  # which marks the keywords


def _marked(key: Any) -> Any:
    return tuple(_KEYWORDS if type(k) is object else k for k in key) if type(key) is tuple else key


def _can_be_copied(value: Any) -> bool:
    try:
        cloudpickle.dump(value, types.SimpleNamespace(write=len))
    except Exception:
        return False
    return not hasattr(type(value), "__del__")


def _rebuilt(function: Any, maxsize: int | None, typed: bool, results: dict[Any, Any]) -> Any:
    recall = Recall(function, typed, results)
    cached: Any = functools.lru_cache(maxsize, typed)(recall)
    functools.update_wrapper(cached, function, updated=())

    def clear() -> None:
        results.clear()
        CACHED.cache_clear(cached)

    cached._stepwire_recall, cached.cache_clear = recall, clear
    return cached
