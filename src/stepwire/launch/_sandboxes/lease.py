"""Looks after one sandbox in the background, where no slow request of its client's can delay it."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from stepwire._wording import printable
from stepwire.launch._sandboxes.reaper import labelled

log = logging.getLogger("stepwire")

ENDED = ("Stopping", "Terminated", "Failed")


def in_background(work: Callable[[], Any]) -> "Future[Any]":
    """In a daemon thread. An executor's would keep the trainer from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="stepwire sandbox", daemon=True).start()
    return future


def reason(status: Any) -> str:
    return str(status.message or status.reason or status.state)


class Lease:
    """It owns the threads that watch a sandbox until it is ready, and renew it until `close`.

    It finds the sandbox by `label`, since the SDK tells no id until the sandbox has an address.
    """

    def __init__(
        self, connection: Any, run_label: Mapping[str, str], lifetime: timedelta, pause: float
    ) -> None:
        self.name = secrets.token_hex(8)
        self.label = {**run_label, "stepwire-client": self.name}
        self.ready = threading.Event()  # set by the owner
        self.history = ""  # for the end of an error: what the server said while it was pending
        self._lifetime, self._pause = lifetime, pause
        # Early and often, so that a renewal can fail or hang several times before it is too late.
        self._period = lifetime / 10
        self._connection = connection.model_copy(update={"request_timeout": self._period})
        self._closed = threading.Event()
        # It ends with the reason if the sandbox ends before it is ready, and otherwise with "".
        self.failure = in_background(self._watch_start)

    def _manager(self) -> Any:
        from opensandbox import SandboxManagerSync

        return SandboxManagerSync.create(self._connection)

    def _watch_start(self) -> str:
        from opensandbox.exceptions import SandboxException

        with self._manager() as manager:
            while not self.ready.wait(self._pause):
                with contextlib.suppress(SandboxException):
                    for found in labelled(manager, self.label):
                        if found.status.state in ENDED:
                            with contextlib.suppress(SandboxException):  # the reaper tries again
                                manager.kill_sandbox(found.id)
                            why = f"({reason(found.status)}){self.history}"
                            return f"its sandbox {found.id} did not start {why}"
                        if found.status.state == "Pending" and reason(found.status) != "Pending":
                            self.history = f". It was pending: {reason(found.status)}"
        return ""

    def keep_renewed(self, sandbox_id: str) -> None:
        from opensandbox.exceptions import SandboxException

        def renew() -> None:
            with self._manager() as manager:
                while not self._closed.wait(self._period.total_seconds()):
                    try:
                        manager.renew_sandbox(sandbox_id, self._lifetime)
                    except SandboxException as error:
                        if not self._closed.is_set():
                            said = printable(error)
                            log.warning("Sandbox %s was not renewed: %s", sandbox_id, said)

        in_background(renew)

    def close(self) -> None:
        self.ready.set()
        self._closed.set()
