"""Runs one command under a supervisor, within limits on time and output."""

import os
import selectors
import signal
import subprocess
import tempfile
import time

from stepwire._processes import command_lines

_GRACE = 5.0  # for the supervisor to end everything


class _Output:
    """Keeps a stream's start and its end, where errors usually are."""

    def __init__(self, limit: int) -> None:
        self._limit, self._kept, self._dropped = limit, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if len(self._kept) > 2 * self._limit:  # seldom, since it moves half of the limit
            self._trim()

    def _trim(self) -> None:
        excess, middle = max(0, len(self._kept) - self._limit), self._limit // 2
        del self._kept[middle : middle + excess]
        self._dropped += excess

    def text(self) -> str:
        self._trim()
        kept, middle = self._kept, self._limit // 2
        note = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (kept[:middle] + note + kept[middle:]).decode(errors="replace")


def run_shell(
    script: bytes, folder: str, seconds: float, limit: int
) -> tuple[int | None, str, str]:
    """The exit code, which is None if time ran out, standard output and standard error."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("STEPWIRE_")}
    stdout, stderr = _Output(limit), _Output(limit)
    # Linux takes no argument of over 128 KiB, so the script comes in a file.
    with tempfile.TemporaryFile() as file:
        file.write(script)
        file.seek(0)
        supervisor = subprocess.Popen(
            command_lines.supervisor("run_script", 0, ["-I"]),
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=variables,
            start_new_session=True,  # it must outlive a signal to our group, to clean up
        )
    assert supervisor.stdout and supervisor.stderr
    with supervisor, selectors.DefaultSelector() as streams:
        streams.register(supervisor.stdout, selectors.EVENT_READ, stdout)
        streams.register(supervisor.stderr, selectors.EVENT_READ, stderr)
        try:
            in_time = _drain(streams, seconds)
        finally:
            supervisor.send_signal(signal.SIGALRM)
            if not _drain(streams, _GRACE):
                supervisor.kill()
    code = supervisor.returncode if supervisor.returncode >= 0 else 128 - supervisor.returncode
    return code if in_time else None, stdout.text(), stderr.text()


def _drain(streams: selectors.BaseSelector, seconds: float) -> bool:
    """Whether the streams ended in time. The supervisor holds them open until it exits."""
    deadline = time.monotonic() + seconds
    while streams.get_map() and (left := deadline - time.monotonic()) > 0:
        for stream, _ in streams.select(left):
            if data := os.read(stream.fd, 1 << 16):
                stream.data.add(data)
            else:
                streams.unregister(stream.fileobj)
    return not streams.get_map()
