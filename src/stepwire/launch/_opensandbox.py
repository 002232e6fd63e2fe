"""Clients in the sandboxes of an OpenSandbox server, one in each."""

import contextlib
import importlib.metadata
import inspect
import io
import json
import logging
import os
import re
import socket
import sys
import tarfile
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepwire._client.making import EnvSource
from stepwire._errors import BridgeError, printable
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._links.address import Address
from stepwire.launch._environ import Environ
from stepwire.launch._remote import (
    DEPENDENCIES,
    RemoteLauncher,
    Shipment,
    SupervisedFleet,
    import_extra,
    own_sources,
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
# A run's bytes depend on these, so the default image gets the trainer's versions.
_PINNED = ("cloudpickle", "gymnasium", "numpy")
_MOST_BYTES = 256 << 20
_LIFETIME = timedelta(minutes=10)
_PATIENCE = timedelta(minutes=3)  # the first sandbox waits for its image to be pulled
_LONGEST_PAUSE = 30.0


class OpenSandbox(RemoteLauncher):
    """Creates `clients` sandboxes (default: 1), and runs a client in each.

    Each gets this copy of stepwire, `files` in its working folder, and `requirements` from pip.
    `connection` is the SDK's ConnectionConfigSync; `sandbox_options` go to SandboxSync.create.
    """

    def __init__(
        self,
        env: EnvSource,
        clients: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        environ: Environ = None,
        image: Any = None,
        requirements: Iterable[str] = (),
        files: Iterable[str | os.PathLike[str]] = (),
        connection: Any = None,
        sandbox_options: Mapping[str, Any] | None = None,
        trainer_host: str | None = None,
    ) -> None:
        super().__init__(env, clients, env_kwargs, trainer_host, environ)
        options = dict(sandbox_options or {})
        usual_image = image is None and not options.get("snapshot_id")
        self._requirements = _requirements(_listed(requirements), pin=usual_image)
        self._files = _named(_listed(files))
        sdk = import_extra("opensandbox")
        _check_options(sdk, options)
        if usual_image:  # the trainer's Python, which can load what cloudpickle sends
            image = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
        self._options = {"image": image, "timeout": _LIFETIME, "ready_timeout": _PATIENCE} | options
        self._connection = _connection(connection)

    def _own_host(self) -> str:
        url = urlsplit(self._connection.get_base_url())
        server = Address("tcp", url.hostname or "", url.port or 80)
        try:
            ip = server.resolve()
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((ip, server.port))  # this picks a route, and sends nothing
                host: str = probe.getsockname()[0]
        except OSError as error:
            raise BridgeError(
                f"Cannot reach the OpenSandbox server at {url.netloc}: {error.strerror}. Check "
                "OPEN_SANDBOX_DOMAIN, or the domain of connection."
            ) from None
        if server.is_local:  # a container has its own loopback. The SDK has found our interface
            return str(self._connection.headers.get("OPEN-SANDBOX-CLIENT-IP") or host)
        return host

    def start(self, plan: LaunchSpec) -> Fleet:
        jobs = self._packed_jobs(plan, 1)
        sources = own_sources()
        uploads = {
            "start.py": sources["stepwire/launch/_sandboxes/client_main.py"],
            "requirements.json": json.dumps(self._requirements).encode(),
            "files.tar": _archive(sources, self._files),
        }
        return _Sandboxes(self._connection, self._options, uploads, jobs)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, (str, os.PathLike)) else list(given)


def _requirements(theirs: list[str], pin: bool) -> list[str]:
    for each in theirs:
        if not isinstance(each, str) or not each.strip() or each.strip().startswith("-"):
            raise ValueError(
                f"{each!r} is not a requirement, such as 'mujoco==3.2.0'. Give pip its options "
                "as variables: sandbox_options={'env': {'PIP_INDEX_URL': ...}}"
            )
    named = {_project(each) for each in theirs}
    if "stepwire" in named:
        raise ValueError("Leave stepwire out of requirements: a sandbox gets the trainer's copy.")
    ours = []
    for each in DEPENDENCIES:
        name = _project(each)
        # `gymnasium[mujoco]` leaves the version to us, and `numpy<2` does not.
        chosen = any(_project(text) == name and re.search("[<>=@]", text) for text in theirs)
        if pin and name in _PINNED and not chosen:
            each = f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
        ours.append(each)
    return ours + theirs


def _project(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement.strip())[0].lower()


def _named(files: list[Any]) -> dict[str, Path]:
    """By the name that each will have in the sandbox."""
    named: dict[str, Path] = {}
    for path in (Path(os.path.abspath(each)) for each in files):
        if not path.exists():
            raise FileNotFoundError(f"files names {path}, which does not exist")
        if named.setdefault(path.name, path) != path:
            raise ValueError(f"files names both {named[path.name]} and {path}; rename one")
    return named


def _archive(sources: Mapping[str, bytes], files: Mapping[str, Path]) -> bytes:
    buffer = io.BytesIO()

    def admit(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(entry.name).name in ("__pycache__", ".git"):
            return None
        if buffer.tell() + entry.size > _MOST_BYTES:
            raise ValueError(
                f"files hold more than {_MOST_BYTES >> 20} MiB. Put the large ones in the image."
            )
        return entry

    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name, content in sources.items():
            entry = tarfile.TarInfo(f"lib/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, path in files.items():
            archive.add(path, f"work/{name}", filter=admit)
    return buffer.getvalue()


def _check_options(sdk: Any, options: Mapping[str, Any]) -> None:
    known = inspect.signature(sdk.SandboxSync.create).parameters.keys()
    allowed = known - {"image", "connection_config", "skip_health_check"}
    if unknown := options.keys() - allowed:
        names = ", ".join(sorted(allowed))
        raise TypeError(f"sandbox_options cannot hold '{min(unknown)}'. There are: {names}.")
    for name in ("timeout", "ready_timeout"):
        if not isinstance(options.get(name, _LIFETIME), timedelta):
            raise TypeError(f"sandbox_options['{name}'] must be a datetime.timedelta")


def _connection(given: Any) -> Any:
    from opensandbox.config import ConnectionConfigSync

    if given is None:
        return ConnectionConfigSync(disable_metrics=True, request_timeout=_PATIENCE)
    if not isinstance(given, ConnectionConfigSync):
        raise TypeError(
            "connection must be an opensandbox.config.ConnectionConfigSync, "
            f"not a {type(given).__name__}"
        )
    return given


class _Sandboxes(SupervisedFleet):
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
