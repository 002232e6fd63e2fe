"""One run of the user's command, with the end of its output."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from stepwire._errors import BridgeError
from stepwire._links.poller import Poller
from stepwire._wording import last_lines

_TAIL_BYTES = 16 << 10
_TAIL_LINES = 15
_GRACE = 2.0
# A watcher in the command's process group kills the group once our end of its input closes. So
# nothing is left even if the check itself is killed.
_WATCHED = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -s KILL 0) &
exec sh -c "$1" 3<&-
"""


class ClientProcess:
    """It owns the command's process group, and the last bytes that it has printed."""

    def __init__(self, line: str, environment: Mapping[str, str], poller: Poller) -> None:
        if os.name != "posix":
            raise BridgeError("stepwire check needs Linux or macOS. On Windows, run it in WSL.")
        try:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHED, "sh", line],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise BridgeError(f"Cannot run the command, which needs sh: {error}.") from None
        assert self._process.stdout
        self._pipe, self._poller = self._process.stdout.fileno(), poller
        self._tail = b""
        os.set_blocking(self._pipe, False)
        poller.add(self._pipe, self._read)

    def _read(self, events: int = 0) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe, 1 << 20)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            if not data:
                self._poller.remove(self._pipe)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def fate(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"it was killed by signal {-status}"
        return f"it exited with status {status}"

    def output(self) -> str:
        """Its last lines, made safe for a terminal."""
        self._read()
        return last_lines(self._tail.decode(errors="replace"), _TAIL_LINES)

    def end(self) -> None:
        """End it, and whatever it has started. It may tidy up first, as `docker run` does."""
        self._poller.remove(self._pipe)
        with self._process:
            try:
                self._signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GRACE)
            finally:
                self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)
