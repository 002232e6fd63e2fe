"""Clients in the sandboxes of an OpenSandbox server, one in each."""

import inspect
import io
import json
import os
import re
import socket
import sys
import tarfile
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepwire._client.making import EnvSource
from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._links.address import Address
from stepwire.launch._environ import Environ
from stepwire.launch._remote import (
    RemoteLauncher,
    import_extra,
    own_requirements,
    own_sources,
)
from stepwire.launch._sandboxes.fleet import Sandboxes

# A run's bytes depend on these, so the default image gets the trainer's versions.
_PINNED = ("cloudpickle", "gymnasium", "numpy")
_MOST_BYTES = 256 << 20
_LIFETIME = timedelta(minutes=10)
_PATIENCE = timedelta(minutes=3)  # the first sandbox waits for its image to be pulled


class OpenSandbox(RemoteLauncher):
    """Creates `clients` sandboxes (default: 1), and runs a client in each.

    Each gets this copy of stepwire, `files` in its working folder, and `requirements` from pip.
    `connection` is the SDK's ConnectionConfigSync; `sandbox_options` go to SandboxSync.create.

    An `image` of your own needs pip, unless it has every requirement already. `requirements` may
    choose other versions of numpy, Gymnasium and cloudpickle than the trainer's, and none of its
    text passes through a shell.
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
            "start.py": sources["stepwire/launch/_sandboxes/sandbox_main.py"],
            "requirements.json": json.dumps(self._requirements).encode(),
            "files.tar": _archive(sources, self._files),
        }
        return Sandboxes(self._connection, self._options, uploads, jobs)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, (str, os.PathLike)) else list(given)


def _requirements(theirs: list[str], pin: bool) -> list[str]:
    import importlib.metadata  # which is slow, and every template of Local imports this module

    for each in theirs:
        if not isinstance(each, str) or not each.strip() or each.strip().startswith("-"):
            raise ValueError(
                f"{each!r} is not a requirement, such as 'mujoco==3.2.0'. Give pip its options "
                "as variables: sandbox_options={'env': {'PIP_INDEX_URL': ...}}"
            )
    named = {_project(each) for each in theirs}
    if "stepwire" in named:
        raise ValueError("Leave stepwire out of requirements: a sandbox gets the trainer's copy.")
    if not (needed := own_requirements()):
        raise BridgeError(
            "This copy of stepwire was never installed, so it does not say what a sandbox needs. "
            "Install it with pip."
        )
    ours = []
    for each in needed:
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
