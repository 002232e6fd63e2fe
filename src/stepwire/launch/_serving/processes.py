"""A host's client processes: the template that forks them, their doors, and their ends."""

import contextlib
import math
import os
import socket
import struct
import time

from stepwire._errors import BridgeError
from stepwire._links.poller import Poller
from stepwire._processes import cores
from stepwire._processes.children import GRACE, Child, Places, end_all
from stepwire._processes.command_lines import command, interpreter_flags
from stepwire._processes.template import Template
from stepwire._wire.hosts import Keys, Ticket
from stepwire.launch._local_clients import last_words
from stepwire.launch._serving import door

# An env's fork may hold a dead client's door open, so all are looked up now and then.
_LOOK_UP_EVERY = 1.0
_NOT_INHERITED = "STEPWIRE_TOKEN", "STEPWIRE_CONNECT", "STEPWIRE_SLOT"


class Process:
    """One client. It owns the host's end of its door, and what the client has said through it."""

    def __init__(self, child: Child, brief: door.Brief, poller: Poller) -> None:
        self.child, self.brief, self._poller = child, brief, poller
        self.keys: Keys | None = None  # once it belongs to a run
        self.size = 0  # of a warm one, once it has made its env
        self.awaits = 0
        self.is_stale = self.is_gone = False
        self.kill_at = math.inf
        self.fate: str | None = None
        self.words = b""
        self._door: socket.socket | None = None
        self._unsent = [brief]
        self._newest_link = 0

    @property
    def pid(self) -> int | None:
        return self.child.report.pid

    def assign(self, brief: door.Brief) -> None:
        """For a warm one."""
        self.brief = brief
        self._unsent.append(brief)
        self._send_briefs()

    def open_door(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._door = sock
        self._poller.add(sock.fileno(), self._listen)
        self._send_briefs()

    def _send_briefs(self) -> None:
        try:
            while self._door and self._unsent:
                with door.file_of(self._unsent.pop(0)) as file:
                    door.send(self._door, file)
        except OSError as error:
            self.fail(f"its host cannot give it its work: {error}")

    def fail(self, reason: str) -> None:
        self.child.report.words = self.child.report.words or reason.encode()
        self.child.end(force=True)

    def _listen(self, events: int) -> None:
        while self._door:
            try:
                kind, number = door.NOTE.unpack(self._door.recv(door.NOTE.size))
            except BlockingIOError:
                return
            except (OSError, struct.error):  # it is ending
                self.close_door()
                return
            if kind == door.MADE:
                self.size = number
            elif kind == door.AWAITS:
                self.awaits = number
            else:
                self.is_stale = True

    def hand_over(self, ticket: Ticket, sock: socket.socket) -> None:
        """Whoever has seen a ticket on the network cannot use it again."""
        if self.keys and ticket.is_from(self.keys) and ticket.link > self._newest_link:
            self._newest_link = ticket.link
            with contextlib.suppress(OSError):  # it is not reading, and the trainer will try again
                if self._door:
                    door.send(self._door, sock.fileno(), ticket.link)

    def end(self, force: bool) -> None:
        if force or self.kill_at == math.inf:
            self.child.end(force)
            self.kill_at = time.monotonic() + GRACE

    def look(self, now: float, closely: bool) -> None:
        """Note its fate if that is known, and whether it and all that it started are gone."""
        child = self.child
        if now > self.kill_at:
            self.end(force=True)
        self.is_gone = (closely or not self._door) and child.has_ended()
        if self.is_gone:
            self._listen(0)  # for what it has said last
            self.close_door()
        if self.fate is None and (self.is_gone or child.report.words):
            self.words = child.report.words
            exit_status = f"its process {child.fate()}" if child.code else ""
            self.fate = last_words.text_of(self.words) or exit_status

    def close_door(self) -> None:
        if self._door:
            self._poller.remove(self._door.fileno())
            self._door.close()
            self._door = None


class Processes:
    """It owns the template, the board's places, and every client that has not gone yet."""

    def __init__(self, places: int, poller: Poller) -> None:
        self._poller = poller
        self.alive: dict[tuple[int, int], Process] = {}  # by place and turn
        self._free = list(range(places))[::-1]
        self._given_up: set[int] = set()  # places that are free once their clients have gone
        self._next_look_up = 0.0
        self._places = Places(places)
        self._places.write([])
        self._knocks, self._knocker = socket.socketpair(type=socket.SOCK_DGRAM)
        poller.add(self._knocks.fileno(), self._answer_knock)
        self._template = self._new_template()

    def _new_template(self) -> Template:
        variables = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        # The number of threads changes the last bits of a large sum, so it cannot follow the load.
        if variables.keys().isdisjoint(cores.THREAD_LIMITS):
            variables.update(dict.fromkeys(cores.THREAD_LIMITS, "1"))
        knocker = self._knocker.fileno()
        words = command("_serving.client_main", interpreter_flags(), collects=False)
        return Template.fresh(
            [*words, str(knocker)], [knocker], stdin=self._places.file, env=variables
        )

    @property
    def has_a_place(self) -> bool:
        return bool(self._free)

    def start(
        self, brief: door.Brief, replacing: Process | None = None, afresh: bool = False
    ) -> Process:
        """A replacement waits until the one before has gone. Unless it starts `afresh`, it must
        import the same code."""
        if self._template.process.poll() is not None:
            try:
                dead, self._template = self._template, self._new_template()
            except OSError as error:
                raise BridgeError(f"Cannot start a client process: {error}.") from None
            dead.close()
        if replacing:
            replacing.end(force=True)
            place = replacing.child.report.place
        else:
            place = self._free.pop()
        if afresh or not replacing:
            self._places.forget(place)
        process = Process(self._template.start(self._places, place), brief, self._poller)
        self.alive[place, process.child.report.turn] = process
        return process

    def dismiss(self, process: Process, force: bool) -> None:
        """Nothing will replace it."""
        process.end(force)
        self._given_up.add(process.child.report.place)

    def _answer_knock(self, events: int) -> None:
        data, descriptors, *_ = socket.recv_fds(self._knocks, door.KNOCK.size, 1)
        process = self.alive.get(door.KNOCK.unpack(data))
        if process and descriptors:
            process.open_door(socket.socket(fileno=descriptors[0]))
        elif process:
            process.fail("its host has run out of file descriptors. Raise `ulimit -n` there")
        elif descriptors:
            os.close(descriptors[0])

    def look(self, now: float) -> None:
        if closely := now >= self._next_look_up:
            self._next_look_up = now + _LOOK_UP_EVERY
        for key, process in list(self.alive.items()):
            process.look(now, closely)
            if process.is_gone:
                del self.alive[key]
        if emptied := self._given_up and self._given_up - {place for place, _ in self.alive}:
            self._given_up -= emptied
            self._free += emptied

    def close(self) -> None:
        try:
            end_all([process.child for process in self.alive.values()], GRACE)
        finally:
            for process in self.alive.values():
                process.close_door()
            self._template.close()
            self._poller.remove(self._knocks.fileno())
            self._knocks.close()
            self._knocker.close()
            self._places.close()
