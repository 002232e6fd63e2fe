"""Carries each client's work to it, whatever starts it."""

import logging
import pickle
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stepwire._client.join_policy import ServerGone
from stepwire._client.making import EnvSource
from stepwire._client.run import launcher_secret, run_client
from stepwire._errors import BridgeError
from stepwire._processes.children import GRACE
from stepwire._progress import waiting_log
from stepwire.launch._trainer_state.gymnasium_registry import PackedRegistry
from stepwire.launch._trainer_state.packing import PYTHON, Packer, Unpacker

log = logging.getLogger("stepwire")

# How long an idle client gets to close its envs, which may be writing videos one after another.
CLOSING = 60.0
# Address space that is given back to write the traceback of a client that has run out of it.
_RESERVE = 4 << 20


@dataclass(frozen=True)
class Job:
    """One client's work."""

    env: EnvSource
    slots: range
    options: dict[str, Any] = field(repr=False)  # run_client's, the token among them
    # For another machine: the contents of the files that options would name here.
    files: Mapping[str, bytes] = field(default_factory=dict)
    advice: str = ""  # for when the trainer cannot be reached
    secret: str | None = field(default=None, repr=False)  # that makes it a trusted child
    # The variables that its process must start with.
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)

    def run(self) -> None:
        if not self.files:
            return self._serve(self.options)
        with tempfile.TemporaryDirectory(prefix="stepwire-") as folder:
            paths = {option: str(Path(folder, option)) for option in self.files}
            for option, content in self.files.items():
                Path(paths[option]).write_bytes(content)
            return self._serve({**self.options, **paths})

    def _serve(self, options: dict[str, Any]) -> None:
        launcher_secret.set(self.secret)
        try:
            run_client(self.env, len(self.slots), first_slot=self.slots.start, **options)
        except ServerGone as error:
            raise BridgeError(f"{error} {self.advice}".strip()) from None

    def pack(self) -> bytes:
        """For `run_packed`, in a process that the launcher starts. It never crosses a link."""
        packer = Packer()
        (job,) = pack_jobs([self], packer)
        return pickle.dumps((PYTHON, (job, packer.parts)))


@dataclass(frozen=True)
class PackedJob:
    """A job whose bulk is in parts, which the jobs of a run may share."""

    bare: Job  # without its env and env_kwargs, so its other options stay each client's own
    env_part: int
    registry_part: int

    def unpack(self, unpacker: Unpacker) -> Job:
        """Also gives this process the trainer's registry."""
        unpacker.load(self.registry_part).install(unpacker)
        try:
            env, env_kwargs = unpacker.load(self.env_part)
        except ModuleNotFoundError as error:
            raise BridgeError(
                f"The env's factory cannot be loaded: {error}. Install that where the client runs."
            ) from None
        return replace(self.bare, env=env, options={**self.bare.options, "env_kwargs": env_kwargs})


def pack_jobs(jobs: Sequence[Job], packer: Packer) -> list[PackedJob]:
    """Jobs that have the same factories share one pickle of them."""
    registry_part = packer.add(PackedRegistry.pack(packer))
    env_parts: dict[tuple[int, ...], int] = {}
    packed = []
    for job in jobs:
        env_kwargs = job.options["env_kwargs"]
        sources = job.env if isinstance(job.env, (list, tuple)) else [job.env]
        key = tuple(map(id, [env_kwargs, *sources]))
        if key not in env_parts:
            env_parts[key] = _pack_env(job.env, env_kwargs, packer)
        bare = replace(job, env="", options={**job.options, "env_kwargs": None})
        packed.append(PackedJob(bare, env_parts[key], registry_part))
    return packed


def _pack_env(env: EnvSource, env_kwargs: Mapping[str, Any], packer: Packer) -> int:
    try:
        return packer.add((env, env_kwargs), names=[env, *env_kwargs.values()])
    except Exception as error:
        raise BridgeError(
            f"The env's factory or env_kwargs cannot be sent to a client: {error}. Make the "
            "factory create what it needs, or name it as 'module:factory'."
        ) from error


def run_packed(packed: bytes) -> str:
    """Do a job to its end. Returns what went wrong, if anything did."""

    def work() -> None:
        python, (job, parts) = pickle.loads(packed)
        job.unpack(Unpacker(parts, python)).run()

    return trouble_of(work)


def trouble_of(work: Callable[[], None], note: Callable[[Exception], object] = id) -> str:
    """Do the work. Returns what went wrong, if anything did. `note` gets an error of the env's."""
    reserve = bytes(_RESERVE)
    try:
        work()
    except BridgeError as error:
        return str(error)
    except Exception as error:
        del reserve
        note(error)
        return traceback.format_exc().strip()
    return ""


def wait_for_closing(ended_within: Callable[[float], bool]) -> None:
    """Give idle clients that were told to stop the time to close their envs."""
    if not ended_within(GRACE):
        waiting_log.warning("Waiting up to %g s for clients to close their envs.", CLOSING)
        if not ended_within(CLOSING):
            log.warning("Ending clients that have not finished, which may lose their envs' files.")
