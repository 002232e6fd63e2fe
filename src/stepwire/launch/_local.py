"""Clients as processes on this machine."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from typing import Any

from stepwire import _process
from stepwire._client.making import EnvSource
from stepwire._errors import BridgeError, printable
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._links.region import can_share_memory
from stepwire.launch._jobs import GRACE, EnvLauncher, Job, wait_for_closing
from stepwire.launch._subprocess import command

log = logging.getLogger("stepwire")

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Local(EnvLauncher):
    """Starts `clients` processes (default: one per core) that share the slots in order."""

    def __init__(
        self,
        env: EnvSource,
        clients: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(env, clients, env_kwargs)

    def default_listen(self) -> str:
        return f"shm://{secrets.token_hex(8)}" if can_share_memory() else "tcp://127.0.0.1:0"

    def start(self, spec: LaunchSpec) -> Fleet:
        cores = _process.usable_cores()
        jobs = self._jobs(spec, spec.addresses[0].reachable(), cores)
        environment = dict(os.environ)
        if not environment.keys() & set(_THREAD_LIMITS):
            # Otherwise every client starts a thread for every core.
            environment.update(dict.fromkeys(_THREAD_LIMITS, str(max(1, cores // len(jobs)))))
        fleet = _Processes(environment)
        try:
            for job in jobs:
                fleet.add(job)
        except BaseException:
            fleet.stop(grace=0)
            raise
        return fleet


class _Child:
    """Its standard input is a nameless file, which brings its job and takes back its error."""

    def __init__(self, payload: bytes, surroundings: dict[str, Any]) -> None:
        self._size = len(payload)
        try:
            with contextlib.ExitStack() as on_error:
                self._file = on_error.enter_context(tempfile.TemporaryFile())
                self._file.write(payload)
                self._file.seek(0)
                # In a session of its own, Ctrl-C reaches only the trainer, which tells it to stop.
                self.process = subprocess.Popen(
                    stdin=self._file, start_new_session=True, **surroundings
                )
                on_error.pop_all()
        except OSError as error:
            raise BridgeError(f"Cannot start a client process: {error}.") from None

    def account(self) -> str:
        self._file.seek(self._size)
        said = printable(self._file.read().decode(errors="replace"), 20_000, lines=True)
        code = self.process.returncode
        if code < 0 and not said:
            return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
        return said or (f"its process exited with status {code}" if code else "")

    def end(self, force: bool) -> None:
        """Signal it, and whatever it has started."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def discard(self) -> None:
        self.end(force=True)
        self._file.close()


class _Processes:
    def __init__(self, environment: dict[str, str]) -> None:
        # As they are now, so that a replacement starts as the first did.
        self._surroundings = {"args": command("_child"), "env": environment, "cwd": os.getcwd()}
        self._payloads: dict[int, bytes] = {}
        self._running: dict[int, _Child] = {}
        self._dying: list[_Child] = []

    def add(self, job: Job) -> None:
        self._payloads[job.slots.start] = job.pack()
        self.restart(job.slots.start)

    def restart(self, first_slot: int) -> None:
        if old := self._running.pop(first_slot, None):
            old.discard()
            self._dying.append(old)
        self._running[first_slot] = _Child(self._payloads[first_slot], self._surroundings)

    def exits(self) -> dict[int, str]:
        self._dying = [child for child in self._dying if child.process.poll() is None]
        found = {}
        for first_slot, child in list(self._running.items()):
            if child.process.poll() is not None:
                found[first_slot] = child.account()
                self._running.pop(first_slot).discard()
        return found

    def stop(self, closing: Collection[int] = (), grace: float = GRACE) -> None:
        running, self._running = self._running, {}
        children = list(running.values())
        idle = {slot: child for slot, child in running.items() if slot in closing}
        try:
            wait_for_closing(lambda seconds: not _survivors(list(idle.values()), seconds))
            for slot, child in idle.items():
                if child.process.returncode:
                    log.warning("The client from slot %d did not close: %s", slot, child.account())
            for child in _survivors(children, grace):
                child.end(force=False)
            _survivors(children, grace)
        finally:
            for child in children:
                child.discard()
            _survivors(children + self._dying, GRACE)


def _survivors(children: list[_Child], patience: float) -> list[_Child]:
    """Wait until none has ended for `patience` seconds: hundreds take a while to exit."""
    deadline = time.monotonic() + patience
    while children and time.monotonic() < deadline:
        time.sleep(0.005)
        alive = [child for child in children if child.process.poll() is None]
        if len(alive) < len(children):
            children, deadline = alive, time.monotonic() + patience
    return children
