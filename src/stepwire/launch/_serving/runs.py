"""The runs that a host serves: what each trainer wants, and what it is told."""

import hmac
import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from stepwire._errors import IncompatibleClient, ProtocolError
from stepwire._links.base import SILENT_PERIODS, Link, host_of
from stepwire._processes import lookup
from stepwire._wire import auth, hosts
from stepwire._wire import messages as m
from stepwire._wire.arrays import Buffer
from stepwire._wording import name_slots, printable
from stepwire.launch._serving.door import Assignment
from stepwire.launch._serving.pool import Pool
from stepwire.launch._serving.processes import Process
from stepwire.launch._serving.settings import HostSettings

log = logging.getLogger("stepwire")

_MOST_RUNS = 1024
# Clients tend to fail alike, and an offer with all of their tracebacks would be huge.
_MOST_TOLD_IN_FULL = 16


class Run:
    """One trainer's run. It owns the link to that trainer, and the clients that it has ordered."""

    def __init__(self, lease: hosts.Lease, peer: str, settings: HostSettings, pool: Pool) -> None:
        self._lease, self._settings, self._pool = lease, settings, pool
        self.id, self.began = auth.nonce(), time.monotonic()
        self.name = f"{printable(lease.name, 80) or host_of(peer)} (trainer {lease.pid})"
        self._env_kwargs = {**settings.env_kwargs, **lease.env_kwargs}
        self.clients: dict[hosts.Order, Process | None] = {}  # None if there was no room
        self.is_released = self.is_over = False
        self._link: Link | None = None
        self._heard_at = self.began
        self._told: hosts.Offer | None = None
        self._leaving: list[Process] = []
        self._logged: dict[hosts.Order, int] = {}  # the level of the last line on each

    @property
    def num_envs(self) -> int:
        return sum(order.num_envs for order, process in self.clients.items() if process)

    @property
    def is_away(self) -> bool:
        silence = self._lease.keepalive * SILENT_PERIODS
        return not self._link or time.monotonic() > self._heard_at + silence

    def attach(self, link: Link) -> None:
        if self._link:
            self._link.close()
        link.receiver, link.alive = self, True
        link.tolerate_silence(self._lease.keepalive * SILENT_PERIODS)
        self._link, self._told, self._heard_at = link, None, time.monotonic()

    def on_message(self, parts: Sequence[Buffer]) -> None:
        try:
            message = m.unpack_message(hosts.FROM_TRAINER, parts)
            if isinstance(message, hosts.Release):
                self.release("its trainer has closed it")
            elif not self.is_released:
                self._provide(message.clients)
        except ProtocolError as error:
            self.on_protocol_error(error)

    def _provide(self, orders: list[hosts.Order]) -> None:
        pool, wanted = self._pool, set(orders)
        if len({order.number for order in orders}) < len(orders):
            raise ProtocolError("it has given two clients one number")
        dropped = {order: self.clients.pop(order) for order in self.clients.keys() - wanted}
        self._logged = {order: said for order, said in self._logged.items() if order in wanted}
        replaced = {(o.first_slot, o.num_envs): o for o, process in dropped.items() if process}
        for order in orders:
            if order in self.clients:
                continue
            keys = hosts.Keys(self._settings.token, self.id, order.number)
            assignment = Assignment(order, keys.token, self._lease.keepalive, self._lease.patience)
            before = replaced.pop((order.first_slot, order.num_envs), None)
            old = dropped.pop(before) if before else None
            new = pool.replace(old, assignment) if old else pool.take(self._env_kwargs, assignment)
            self.clients[order] = new
            if new:
                new.keys = keys
        for old in filter(None, dropped.values()):
            pool.give_back(old, force=True)

    def release(self, reason: str) -> None:
        """End its clients. It is over once they have gone."""
        if self.num_envs:
            log.info("The run of %s is over: %s.", self.name, reason)
        for process in filter(None, self.clients.values()):
            self._pool.give_back(process, force=False)
            self._leaving.append(process)
        self.clients, self.is_released = {}, True

    def on_protocol_error(self, error: ProtocolError) -> None:
        reason = printable(error)
        self.hang_up("refused", reason)
        self.release(reason)

    def on_closed(self, reason: str) -> None:
        self._link = None

    def on_upgrade(self, native: bool, authorization: str) -> bool:
        return False

    def hang_up(self, code: m.StopCode, reason: str) -> None:
        if self._link:
            self._link.send(m.pack_message(m.Stop(code, reason)))
            self._link.close()
            self._link = None

    def look(self, now: float) -> None:
        lease, link = self._lease, self._link
        if link and link.alive:  # the trainer pings
            link.alive, self._heard_at = False, now
        if self.is_released:
            self.is_over = all(process.is_gone for process in self._leaving)
            if self.is_over:
                self.hang_up("done", "the run is over")
        elif self.is_away:
            if lookup.has_ended(lease.machine, lease.pid):
                self.release("its trainer has died")
            elif (
                now
                > self._heard_at + lease.keepalive * SILENT_PERIODS * bool(link) + lease.patience
            ):
                self.hang_up("wait", "it has been silent for too long")
                self.release(f"its trainer was not back within {lease.patience:g} s")
        for order, process in self.clients.items():
            if process and process.is_stale and process.is_gone:
                new = self.clients[order] = self._pool.renew(process)
                new.keys = process.keys
            elif process:
                self._log(order, process)

    def _log(self, order: hosts.Order, process: Process) -> None:
        """Once when a client is ready, and once if it fails."""
        level = logging.WARNING if process.fate else logging.INFO * bool(process.awaits)
        if level > self._logged.get(order, 0):
            self._logged[order] = level
            slots = name_slots(range(order.first_slot, order.first_slot + order.num_envs))
            news = f"has ended: {process.fate}" if process.fate else f"is process {process.pid}."
            log.log(level, "For %s, the client of %s %s", self.name, slots, news)

    def tell(self, room: int, coming_free: int, proof: bytes = b"") -> None:
        """Send an offer, if it differs from the last."""
        if not self._link or self.is_released:
            return
        pool = self._pool
        warm = len(pool.warm) * pool.suits_warm(self._env_kwargs)
        figures = room, coming_free, pool.free_cores, warm, pool.warm_size * bool(warm)
        offer = hosts.Offer(
            self.id, self._settings.env, self._env_kwargs, *figures, self._standings()
        )
        if offer != self._told:
            self._told = offer
            self._link.send(m.pack_message(msgspec.structs.replace(offer, proof=proof)))

    def _standings(self) -> dict[int, hosts.Standing]:
        standings, fates = {}, 0
        for order, process in self.clients.items():
            if not process:
                standing = hosts.Standing(no_room=True)
            elif process.fate is None or process.is_stale:
                standing = hosts.Standing(process.awaits)
            elif (fates := fates + bool(process.fate)) <= _MOST_TOLD_IN_FULL:
                standing = hosts.Standing(fate=process.fate, words=process.words)
            else:
                standing = hosts.Standing(fate=process.fate[-500:])
            standings[order.number] = standing
        return standings


class Runs:
    """It owns the list of the runs, and knows which client a ticket is for."""

    def __init__(self, settings: HostSettings, pool: Pool) -> None:
        self._settings, self._pool = settings, pool
        self._runs: list[Run] = []
        self._begun = 0

    def admit(self, lease: hosts.Lease, link: Link, proof: bytes) -> None:
        """For a trainer that has shown the token. Raises IncompatibleClient to refuse it."""
        settings = self._settings
        if unknown := sorted(lease.env_kwargs.keys() - set(settings.allowed_kwargs)):
            allowed = ", ".join(settings.allowed_kwargs) or "none"
            raise IncompatibleClient(
                f"its env_kwargs hold {printable(', '.join(unknown), 200)}, and this host allows "
                f"{allowed}. The host's owner can allow a name with --allow-kwarg"
            )
        earlier = (r for r in self._runs if hmac.compare_digest(r.id, lease.run))
        run = next((each for each in earlier if not each.is_released), None)
        if not run:
            if len(self._runs) >= _MOST_RUNS:
                raise IncompatibleClient(f"this host has {_MOST_RUNS} runs, and takes no more")
            self._runs.append(run := Run(lease, link.peer, settings, self._pool))
            self._begun += 1
        run.attach(link)
        run.tell(*self._room(), proof)

    def _room(self) -> tuple[int, int]:
        away = sum(run.num_envs for run in self._runs if run.is_away)
        return self._pool.room, self._pool.coming_free + away

    def client_named(self, name: str) -> Process | None:
        clients = (each for run in self._runs for each in run.clients.values())
        return next(
            (each for each in clients if each and each.keys and each.keys.name == name), None
        )

    def look(self, now: float) -> None:
        self._pool.look(now)
        for run in self._runs:
            run.look(now)
        self._runs = [run for run in self._runs if not run.is_over]
        room = self._room()
        for run in self._runs:
            run.tell(*room)

    def figures(self) -> dict[str, Any]:
        """For `stepwire status`."""
        settings, pool, now = self._settings, self._pool, time.monotonic()
        return {
            "env": m.as_unicode(settings.env),
            "max_envs": settings.max_envs,
            "room": pool.room,
            "cores": pool.cores,
            "free_cores": pool.free_cores,
            "warm": settings.warm,
            "warm_ready": pool.warm_ready,
            "runs_begun": self._begun,
            "runs": [
                {
                    "trainer": run.name,
                    "state": "ending" if run.is_released else "away" if run.is_away else "here",
                    "num_envs": run.num_envs,
                    "clients": sum(each is not None for each in run.clients.values()),
                    "seconds": now - run.began,
                }
                for run in self._runs
            ],
        }

    def close(self) -> None:
        for run in self._runs:
            run.hang_up("wait", "it is shutting down")
