"""From SB3's actions, one for each env, to the server's batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwire._wire.actions import batch_rows
from stepwire._wire.layout import Layout

_OBJECTS = np.dtype(object)


def batch_actions(layout: Layout, actions: Any, count: int) -> Any:
    """Env `i` takes `actions[i]`, as on DummyVecEnv.

    What cannot be read in that way may be a batch already, as Gymnasium's vector envs take.
    """
    if layout.bare:
        is_numbers = getattr(actions, "dtype", _OBJECTS) is not _OBJECTS
        if is_numbers or not layout.plain:
            return actions
    try:
        return batch_rows(layout, _each_env_s(layout, actions, count))
    except ValueError:
        if _is_batch(layout, actions, count):
            return actions
        raise


def _each_env_s(layout: Layout, actions: Any, count: int) -> list[Any]:
    try:
        if len(actions) != count:
            raise ValueError(f"there are {len(actions)} actions for {count} envs")
        rows = [actions[env] for env in range(count)]
    except (TypeError, KeyError):
        raise ValueError(f"the actions must be a list with one for each of {count} envs") from None
    for row in rows:
        layout.check(row, cast=False)  # so that an error speaks of one env's shapes
        _check_nothing_extra(layout.space, row)
    return rows


def _check_nothing_extra(space: Any, action: Any) -> None:
    """Only what the space has would reach the env."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        if len(action) != len(space):
            raise ValueError(f"an action has {len(action)} parts, but {space} has {len(space)}")
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            _check_nothing_extra(part, action[key])


def _is_batch(layout: Layout, actions: Any, count: int) -> bool:
    if layout.bare or not isinstance(actions, (Mapping, tuple, list, np.ndarray)):
        return False
    try:
        _check_nothing_extra(layout.space, actions)
        for leaf, column in zip(layout.leaves, layout.split(actions), strict=True):
            if leaf.fixed:
                leaf.numbers(column, (count,))
    except (ValueError, TypeError, LookupError):
        return False
    return True
