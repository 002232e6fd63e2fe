"""Divides a run's slots among clients, and carries each one's work to it, whatever starts it."""

import importlib
import logging
import pickle
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from stepwire._client.making import EnvSource, check_source
from stepwire._client.run import run_client
from stepwire._client.session import ServerGone
from stepwire._errors import BridgeError, check_number
from stepwire._launcher import Launcher, LaunchSpec
from stepwire._links.address import Address

log = logging.getLogger("stepwire")

# How long a client that has been told to stop gets if it was busy, and so may be stuck.
GRACE = 2.0
# And if it was idle. Closing envs may be writing videos, one after another.
CLOSING = 60.0

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Job:
    """One client's work."""

    env: EnvSource
    slots: range
    options: dict[str, Any] = field(repr=False)  # run_client's, the token among them
    # For another machine: the contents of the files that options would name here.
    files: Mapping[str, bytes] = field(default_factory=dict)
    advice: str = ""  # for when the trainer cannot be reached

    def run(self) -> None:
        if not self.files:
            return self._serve(self.options)
        with tempfile.TemporaryDirectory(prefix="stepwire-") as folder:
            paths = {option: str(Path(folder, option)) for option in self.files}
            for option, content in self.files.items():
                Path(paths[option]).write_bytes(content)
            return self._serve({**self.options, **paths})

    def _serve(self, options: dict[str, Any]) -> None:
        try:
            run_client(self.env, len(self.slots), first_slot=self.slots.start, **options)
        except ServerGone as error:
            raise BridgeError(f"{error} {self.advice}".strip()) from None

    def pack(self) -> bytes:
        """For `run_packed`, in a process that the launcher starts. It never crosses a link."""
        job = replace(self, env=_by_value(self.env))
        try:
            work = cloudpickle.dumps((job, _specs_named_by(job)))
        except Exception as error:
            raise BridgeError(
                f"The env's factory or env_kwargs cannot be sent to a client: {error}. Make the "
                "factory create what it needs, or name it as 'module:factory'."
            ) from error
        return pickle.dumps((_PYTHON, work))


def run_packed(packed: bytes) -> str:
    """Do a job to its end. Returns what went wrong, if anything did."""
    try:
        job, specs = _unpack(packed)
        gymnasium.registry.update(specs)
        for env_id in specs:  # its package may be imported yet, and register it again
            warnings.filterwarnings("ignore", f".*Overriding environment {re.escape(env_id)} ")
        job.run()
    except BridgeError as error:
        return str(error)
    except Exception:
        return traceback.format_exc().strip()
    return ""


def _unpack(packed: bytes) -> Any:
    python, work = pickle.loads(packed)
    # Only what is sent by value needs cloudpickle to load, and another Python's bytecode crashes.
    if python != _PYTHON and b"cloudpickle.cloudpickle" in work:
        raise BridgeError(
            f"The env's factory is code for the trainer's Python {python}, and the client has "
            f"{_PYTHON}. Give it the same version, or name the env as 'module:factory'."
        )
    try:
        return pickle.loads(work)
    except ModuleNotFoundError as error:
        raise BridgeError(
            f"The env's factory cannot be loaded: {error}. Install that where the client runs."
        ) from None


def _specs_named_by(job: Job) -> dict[str, Any]:
    """The trainer's own code may have registered an id, or registered a usual one anew."""
    text = cloudpickle.dumps((job.env, job.options["env_kwargs"]))
    return {
        env_id: replace(
            spec,
            entry_point=_by_value(spec.entry_point),
            vector_entry_point=_by_value(spec.vector_entry_point),
        )
        for env_id, spec in gymnasium.registry.items()
        if env_id.encode() in text or env_id.rpartition("-v")[0] == job.env
    }


def _by_value(name: Any) -> Any:
    """A client has another `__main__`, so what is named in ours has to be sent itself."""
    if isinstance(name, str) and name.startswith("__main__:"):
        return getattr(importlib.import_module("__main__"), name.partition(":")[2], name)
    return name


def wait_for_closing(ended_within: Callable[[float], bool]) -> None:
    """Give idle clients that were told to stop the time to close their envs."""
    if not ended_within(GRACE):
        log.warning("Waiting up to %g s for clients to close their envs.", CLOSING)
        if not ended_within(CLOSING):
            log.warning("Ending clients that have not finished, which may lose their envs' files.")


class EnvLauncher(Launcher):
    def __init__(self, env: EnvSource, clients: int | None, env_kwargs: Mapping[str, Any] | None):
        check_number("clients", clients, 1, whole=True, optional=True)
        check_source(env)
        if not isinstance(env, str) and not callable(env):
            self.num_envs = len(env)
        self._env, self._clients, self._env_kwargs = env, clients, dict(env_kwargs or {})

    def _jobs(self, spec: LaunchSpec, address: Address, default_clients: int) -> list[Job]:
        """Jobs in slot order, as even in size as they can be, that dial `address`."""
        total = spec.num_envs
        clients = self._clients or min(default_clients, total)
        if clients > total:
            raise ValueError(f"{clients} clients cannot share {total} envs; lower clients")
        if self.num_envs not in (None, total):
            raise ValueError(f"the launcher has {self.num_envs} factories, but num_envs is {total}")
        options = {
            "connect": str(address),
            "env_kwargs": self._env_kwargs,
            "token": spec.token,
            "keepalive": spec.keepalive,
            "connect_timeout": max(spec.reconnect_timeout, 10.0),
            "reconnect_timeout": spec.reconnect_timeout,
            "tls_ca": spec.tls_cert if address.scheme == "wss" else None,
            "curve_key": spec.curve_key if address.scheme == "tcp" else None,
        }
        env: Any = self._env
        edges = [-(-total * index // clients) for index in range(clients + 1)]
        return [
            Job(env[start:stop] if self.num_envs else env, range(start, stop), options)
            for start, stop in pairwise(edges)
        ]
