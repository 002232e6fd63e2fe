"""`OpenSandbox`'s fleet: creates each sandbox, runs a client in it, and destroys it."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from stepwire._wording import printable
from stepwire.launch._remote import (
    Shipment,
    SupervisedFleet,
)
from stepwire.launch._sandboxes.lease import ENDED, Lease, in_background, reason
from stepwire.launch._sandboxes.reaper import Reaper, is_gone

log = logging.getLogger("stepwire")

_FOLDER = "/tmp/stepwire"
_COMMAND_PORT = 44772
_SHARED_ADDRESS = (
    "Several sandboxes take their commands at %s, as on an OpenSandbox server that uses Docker's "
    "host network. So their clients run in one container, and all end with it. To keep them "
    'apart, set network_mode = "bridge" in the server\'s [docker] table.'
)
_LONGEST_PAUSE = 30.0


class Sandboxes(SupervisedFleet):
    """It owns a run's sandboxes, each from its creation until it is destroyed."""

    def __init__(
        self,
        connection: Any,
        options: Mapping[str, Any],
        uploads: Mapping[str, bytes],
        jobs: Mapping[range, Shipment],
    ) -> None:
        self._connection, self._options = connection, options
        self._uploads, self._jobs = uploads, jobs
        self._pause = max(0.5, len(jobs) / 20)  # the trainer's threads make all these requests
        self._reaper, self._any_made = Reaper(connection), False
        self._routes: dict[tuple[str, str], str] = {}  # to each sandbox that has a client
        self._warned = False
        super().__init__(self._supervise_one, list(jobs))

    def _supervise_one(self, slots: range, dismissed: threading.Event) -> str:
        from opensandbox.exceptions import SandboxException

        lease = Lease(self._connection, self._reaper.label, self._options["timeout"], self._pause)
        # The SDK waits for an address even if the sandbox has failed, and cannot be cut short.
        making = in_background(partial(self._create, lease))
        try:
            wait([making, lease.failure], return_when=FIRST_COMPLETED)
            if lease.failure.done():
                return str(lease.failure.result())
            try:
                sandbox = making.result()
            except SandboxException as error:
                server = self._connection.get_domain()
                return f"the OpenSandbox server at {server} made no sandbox: {error}{lease.history}"
            self._any_made = True
            lease.keep_renewed(sandbox.id)
            try:
                trouble = self._wait_until_ready(sandbox, lease, dismissed)
                if trouble or dismissed.is_set():
                    return trouble
                return self._run_client(sandbox, f"{_FOLDER}/{lease.name}", slots, dismissed)
            except SandboxException as error:
                return f"its sandbox {sandbox.id} could not be set up: {error}"
        finally:
            lease.close()
            making.add_done_callback(_destroy)

    def _create(self, lease: Lease) -> Any:
        from opensandbox import SandboxSync

        metadata = {**(self._options.get("metadata") or {}), **lease.label}
        return SandboxSync.create(
            **{**self._options, "metadata": metadata},
            connection_config=self._connection,
            skip_health_check=True,
        )

    def _wait_until_ready(self, sandbox: Any, lease: Lease, dismissed: threading.Event) -> str:
        """Returns why it never will be, or ""."""
        patience = self._options["ready_timeout"].total_seconds()
        deadline = time.monotonic() + patience
        while not sandbox.is_healthy() and not dismissed.wait(self._pause):
            if lease.failure.done():
                return str(lease.failure.result())
            if time.monotonic() > deadline:
                return f"its sandbox {sandbox.id} was not ready in {patience:g} s{lease.history}"
        lease.ready.set()
        return ""

    def _run_client(
        self, sandbox: Any, folder: str, slots: range, dismissed: threading.Event
    ) -> str:
        endpoint = sandbox.get_endpoint(_COMMAND_PORT)
        route = endpoint.endpoint, str(endpoint.headers)
        if self._routes.setdefault(route, sandbox.id) != sandbox.id and not self._warned:
            self._warned = True
            log.warning(_SHARED_ADDRESS, printable(endpoint.endpoint))
        packed, environ = self._jobs[slots]
        own = {"job": packed, "environ.json": json.dumps(environ).encode()}
        try:
            for name, content in {**self._uploads, **own}.items():
                sandbox.files.write_file(f"{folder}/{name}", content, mode=600)
            return self._watch(sandbox, _start(sandbox, folder), dismissed)
        finally:
            self._routes.pop(route, None)

    def _watch(self, sandbox: Any, command: str, dismissed: threading.Event) -> str:
        from opensandbox.exceptions import SandboxException

        pause = self._pause
        while True:
            last_look = dismissed.wait(pause)
            try:
                status = sandbox.commands.get_command_status(command)
            except SandboxException as error:
                # Steps do not pass through the server, so its outage is no reason to stop.
                if fate := _fate(sandbox, error):
                    return f"its sandbox {sandbox.id} {fate}"
                pause = min(pause * 2, _LONGEST_PAUSE)
            else:
                if status.running is False:
                    return _account(sandbox, command, status)
                pause = self._pause
            if last_look:
                return ""

    def _stopped(self, all_done: bool) -> None:
        super()._stopped(all_done)
        self._reaper.finish(all_done, self._any_made)


def _destroy(making: "Future[Any]") -> None:
    from opensandbox.exceptions import SandboxException

    if not making.exception():
        with contextlib.suppress(SandboxException):  # the reaper tries again, and reports
            making.result().destroy()


def _start(sandbox: Any, folder: str) -> str:
    from opensandbox.exceptions import SandboxException
    from opensandbox.models.execd import RunCommandOpts

    # No word of it is the user's. Their text travels in files, and meets no shell.
    command = f"python3 {folder}/start.py"
    started = sandbox.commands.run(command, opts=RunCommandOpts(background=True))
    if started.error or not started.id:
        raise SandboxException(f"the command did not start ({started.error})")
    return str(started.id)


def _fate(sandbox: Any, trouble: Exception) -> str:
    """What has become of a sandbox that does not answer, or "" if it may yet."""
    from opensandbox.exceptions import SandboxException

    try:
        status = sandbox.get_info().status
    except SandboxException as error:
        return "is gone" if is_gone(error) else ""
    if status.state in ENDED:
        return f"has ended ({reason(status)})"
    return "has been restarted, without its client" if is_gone(trouble) else ""


def _account(sandbox: Any, command: str, status: Any) -> str:
    from opensandbox.exceptions import SandboxException

    if status.exit_code == 0:
        return ""
    try:
        output = sandbox.commands.get_background_command_logs(command).content.strip()
    except SandboxException as error:
        output = f"(cannot be read: {error})"
    cause = f" ({status.error})" if status.error else ""
    return f"it exited with status {status.exit_code}{cause} in sandbox {sandbox.id}" + (
        f". Its log:\n{output[-10_000:]}" if output else ""
    )
