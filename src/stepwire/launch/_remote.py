"""What launchers share whose clients run on other machines.

The token that is made for a run appears on no command line and in no log. Of the trainer's
addresses, the clients dial the first that other machines can reach, or else the first that is not
shm://. With a `curve_key`, the default address is tcp://, and clients get only the public key.
"""

import importlib
import importlib.resources
import logging
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stepwire._client.making import EnvSource
from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._links.address import Address
from stepwire._processes.children import GRACE
from stepwire._wording import name_slots, printable
from stepwire.launch._env_launcher import EnvLauncher
from stepwire.launch._environ import Environ
from stepwire.launch._jobs import Job, wait_for_closing

log = logging.getLogger("stepwire")

_CLEAN_UP_WITHIN = 60.0
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise BridgeError(
            f"This launcher needs {name} ({error}). Run: pip install {name}"
        ) from None


def own_requirements() -> list[str]:
    """What stepwire needs, without its extras. Empty for a copy that was never installed."""
    import importlib.metadata  # which is slow, and every template of Local imports this module

    try:
        listed = importlib.metadata.requires("stepwire") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    return [each for each in listed if "extra ==" not in each]


def own_sources() -> dict[str, bytes]:
    """This copy of stepwire by path, be it installed, a checkout or in a zip file."""
    sources = {}
    pending = [("stepwire", importlib.resources.files("stepwire"))]
    for path, entry in pending:
        if entry.is_dir():
            pending += [(f"{path}/{inner.name}", inner) for inner in entry.iterdir()]
        elif path.endswith(".py"):
            sources[path] = entry.read_bytes()
    return sources


class Shipment(NamedTuple):
    """What is sent to one client's machine."""

    packed: bytes  # for `run_packed`
    environ: dict[str, str]  # to be set before anything is imported


class RemoteLauncher(EnvLauncher):
    """A launcher that must work out an address which other machines can reach."""

    makes_token = True

    def __init__(
        self,
        env: EnvSource,
        clients: int | None,
        env_kwargs: Mapping[str, Any] | None,
        trainer_host: str | None,
        environ: Environ = None,
    ) -> None:
        super().__init__(env, clients, env_kwargs, environ)
        if trainer_host is not None and not _is_host(trainer_host):
            raise ValueError(
                "trainer_host must be a host's name or IP address, with no scheme or port, "
                f"not {trainer_host!r}"
            )
        self._trainer_host = trainer_host

    @abstractmethod
    def _own_host(self) -> str:
        """This machine's IP address on the network that it shares with the clients."""

    def default_listen(self) -> str:
        # A name that the clients use may lead to any interface.
        named = self._trainer_host
        host = self._own_host() if named is None else "::" if ":" in named else "0.0.0.0"
        return str(Address("ws", host))

    def _address(self, plan: LaunchSpec) -> Address:
        """What the clients dial."""
        networked = [address for address in plan.addresses if address.scheme != "shm"]
        if not networked:
            raise ValueError(
                f"{type(self).__name__}'s clients cannot reach shm://. Leave listen out, or add a "
                "ws:// or tcp:// address."
            )
        address = min(networked, key=lambda address: address.is_local)
        if self._trainer_host:
            return replace(address, host=self._trainer_host)
        return address.reachable(self._own_host()) if address.is_wildcard else address

    def _packed_jobs(self, plan: LaunchSpec, default_clients: int) -> dict[range, Shipment]:
        jobs = self._jobs(plan, self._address(plan), default_clients)
        return {job.slots: Shipment(_for_elsewhere(job).pack(), dict(job.environ)) for job in jobs}


def _is_host(text: str) -> bool:
    try:
        return Address.parse(str(Address("tcp", text))).host == text.lower()
    except (ValueError, TypeError):
        return False


def _for_elsewhere(job: Job) -> Job:
    """Paths mean nothing there. Either file may hold a secret key, and that stays here."""
    files = {}
    if path := job.options["tls_ca"]:
        files["tls_ca"] = b"\n".join(_CERTIFICATE.findall(Path(path).read_bytes()))
    if path := job.options["curve_key"]:
        import zmq.auth

        files["curve_key"] = b'curve\n    public-key = "%s"\n' % zmq.auth.load_certificate(path)[0]
    return replace(
        job,
        options={**job.options, **dict.fromkeys(files)},
        files=files,
        advice="If the trainer has another address from there, give the launcher trainer_host.",
    )


# Runs one client until it ends or the event is set, and removes all that it made for it.
# Returns why the client failed, or "".
Supervise = Callable[[range, threading.Event], str]


class _Supervisor(threading.Thread):
    """The thread of one client. It owns the event that dismisses it, and why it failed."""

    def __init__(self, supervise: Supervise, slots: range) -> None:
        super().__init__(name=f"stepwire launcher, {name_slots(slots)}", daemon=True)
        self.slots, self.dismissed, self.trouble = slots, threading.Event(), ""
        self._supervise = supervise

    def run(self) -> None:
        try:
            trouble = self._supervise(self.slots, self.dismissed)
        except Exception as error:
            trouble = f"{type(error).__name__}: {error}"
        self.trouble = printable(trouble, 20_000, lines=True)


class SupervisedFleet(Fleet):
    """A thread for each client makes the slow calls, so that no step waits for one."""

    def __init__(self, supervise: Supervise, shares: Sequence[range]) -> None:
        self._supervise = supervise
        self._shares = {slots.start: slots for slots in shares}
        self._current: dict[int, _Supervisor] = {}
        self._former: list[_Supervisor] = []
        self._reported = False
        try:
            for first_slot in self._shares:
                self.restart(first_slot)
        except BaseException:
            self.stop()
            raise

    def restart(self, first_slot: int) -> None:
        if old := self._current.pop(first_slot, None):
            old.dismissed.set()
            self._former.append(old)
        self._current[first_slot] = _Supervisor(self._supervise, self._shares[first_slot])
        self._current[first_slot].start()

    def exits(self) -> dict[int, str]:
        for supervisor in [each for each in self._former if not each.is_alive()]:
            self._former.remove(supervisor)
            self._mention(supervisor)
        ended = [slot for slot, each in self._current.items() if not each.is_alive()]
        self._reported |= bool(ended)
        return {slot: self._current.pop(slot).trouble for slot in ended}

    def _mention(self, supervisor: _Supervisor) -> None:
        """The server may miss a client before its supervisor has learned why it went."""
        if supervisor.trouble:
            self._reported = True
            log.warning("The client of %s: %s", name_slots(supervisor.slots), supervisor.trouble)

    def stop(self, closing: Collection[int] = ()) -> None:
        idle = [each for slot, each in self._current.items() if slot in closing]
        supervisors = [*self._current.values(), *self._former]
        self._current, self._former = {}, []
        try:
            wait_for_closing(partial(_join, idle))
            _join(supervisors, GRACE)
        finally:
            for supervisor in supervisors:
                supervisor.dismissed.set()
            self._stopped(_join(supervisors, _CLEAN_UP_WITHIN))
        for supervisor in supervisors:
            if not self._reported:  # one account will do: clients tend to fail alike
                self._mention(supervisor)

    def _stopped(self, all_done: bool) -> None:
        if not all_done:
            log.warning("Some clients were not removed within %g s.", _CLEAN_UP_WITHIN)


def _join(threads: Sequence[threading.Thread], patience: float) -> bool:
    deadline = time.monotonic() + patience
    for thread in threads:
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)
