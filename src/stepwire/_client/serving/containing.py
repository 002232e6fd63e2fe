"""For on_env_error="truncate": an env's error ends its own episode, and no other's."""

import copy
import traceback
from collections.abc import Sequence
from typing import Any


class ContainingEnv:
    """Stands in for an env's `step` and `reset`. It owns the last observation that was real."""

    def __init__(self, env: Any, fault_info: Sequence[tuple[str, Any]]) -> None:
        self._env, self._fault_info = env, fault_info
        self._last: Any = None
        self._ended = False
        self._info: dict[str, Any] | None = None  # once it has raised, until it is reset
        self.unreported = ""  # the traceback of an error that cut an episode short

    def reset(self, **arguments: Any) -> Any:
        result = observation, _ = self._env.reset(**arguments)
        self._last, self._ended, self._info = copy.deepcopy(observation), False, None
        return result

    def step(self, action: Any) -> Any:
        if self._info is None:
            try:
                result = self._env.step(action)
            except Exception as error:
                self._info = {"client_lost": True, "env_error": f"{type(error).__name__}: {error}"}
                self.unreported = "" if self._ended else traceback.format_exc()
            else:
                # A copy, since an env that fails may have half written over its array.
                self._last = copy.deepcopy(result[0])
                self._ended = self._ended or any(result[2:4])
                return result
        return self._last, 0.0, False, True, self._info | dict(self._fault_info)
