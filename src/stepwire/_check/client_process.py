"""One run of the user's command, with the end of its output."""

import os
from collections.abc import Mapping

from stepwire._errors import BridgeError
from stepwire._processes.children import GRACE, Places, Program, Spawned, end_all
from stepwire._wording import last_lines

_TAIL_LINES = 15


class ClientProcess:
    """It owns the command's supervisor, which leaves nothing even if the check itself is killed."""

    def __init__(self, line: str, environment: Mapping[str, str]) -> None:
        if os.name != "posix":
            raise BridgeError("stepwire check needs Linux or macOS. On Windows, run it in WSL.")
        self._places = Places(1)
        self._places.write([Program("sh", ["sh", "-c", line], dict(environment)).pack()])
        self._child = Spawned(self._places, 0, start_new_session=True)

    @property
    def status(self) -> int | None:
        return self._child.code if self._child.has_ended() else None

    @property
    def fate(self) -> str:
        return f"it {self._child.fate()}"

    def output(self) -> str:
        """Its last lines, made safe for a terminal."""
        return last_lines(self._child.words(), _TAIL_LINES)

    def end(self) -> None:
        """End it, and whatever it has started. It may tidy up first, as `docker run` does."""
        try:
            end_all([self._child], GRACE)
        finally:
            self._places.close()
