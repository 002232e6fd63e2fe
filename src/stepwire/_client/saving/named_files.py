"""Notices when making an env again has emptied a file that its earlier episodes had added to."""

import contextlib
import os
from typing import Any

from stepwire._client.apis.layers import wrappers_of


class NamedFiles:
    """The files whose paths the env or a wrapper holds in an attribute."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._paths: dict[str, str] | None = None  # by attribute
        self.shrunk = ""  # an attribute whose file is shorter than when the env was saved

    def sizes(self) -> dict[str, int]:
        if self._paths is None:
            self._paths = {
                f"{type(layer).__name__}.{name}": os.path.abspath(value)
                for layer in wrappers_of(self._env)
                for name, value in getattr(layer, "__dict__", {}).items()
                if isinstance(value, (str, os.PathLike)) and os.path.isfile(value)
            }
        sizes = {}
        for name, path in self._paths.items():
            with contextlib.suppress(OSError):
                sizes[name] = os.path.getsize(path)
        return sizes

    def compare(self, saved: dict[str, int]) -> None:
        now = self.sizes()
        self.shrunk = next((name for name in now if now[name] < saved.get(name, 0)), "")
