"""Who holds which slots, and who has answered. No sockets, threads or clock.

A seat is a run of slots held by one client. Its state is a pair, one from each table below. An
event that its table does not list is refused: with ProtocolError if a client caused it, and with
KeyError if the caller did.
"""

from typing import Any, Generic, Protocol, TypeVar

from stepwire._errors import ProtocolError

# Where a seat is in the exchange of one request for one reply.
PHASES = {
    "idle": {"ask": "asked", "lose": "vacant"},
    "asked": {"answer": "answered", "lose": "vacant"},
    "answered": {"collect": "idle", "lose": "answered_then_lost"},
    # Its client is lost, but its last answer is real.
    "answered_then_lost": {"collect": "vacant", "lose": "answered_then_lost"},
    # Its envs are gone. It answers nothing until the server has rebuilt them.
    "vacant": {"ask": "vacant", "collect": "vacant", "lose": "vacant", "rebuild": "idle"},
}
# Whether its client can be reached.
PRESENCE = {
    "here": {"drop": "away", "resume": "here", "lose": "lost"},
    "away": {"resume": "here", "lose": "lost"},
    "lost": {"replace": "here"},
}

Client = TypeVar("Client")


class Numbered(Protocol):
    seq: int


class NoRoom(Exception):
    """A client cannot be seated. With `soon`, a seat that would fit it may come free."""

    def __init__(self, reason: str, soon: bool = False) -> None:
        super().__init__(reason)
        self.soon = soon


class Seat(Generic[Client]):
    def __init__(self, client: Client, size: int, pin: int | None) -> None:
        self.client = client
        self.size = size
        self.pin = pin
        self.move(0)
        self.phase = "idle"
        self.presence = "here"
        self.seq = 0
        self.request: Any = None  # while it is unanswered
        self.reply: Any = None  # while it is uncollected

    def move(self, start: int) -> None:
        self.start = start
        self.slots = range(start, start + self.size)
        self.rows = slice(start, start + self.size)


class Core(Generic[Client]):
    def __init__(self, num_envs: int, replaceable: bool) -> None:
        self.num_envs = num_envs
        self.replaceable = replaceable
        self.seats: list[Seat[Client]] = []  # in slot order
        self.started = False
        self.unanswered = 0
        self.filled = 0

    def join(self, client: Client, size: int, first_slot: int | None) -> Seat[Client]:
        if self.started:
            return self._replace(client, size, first_slot)
        if size > self.num_envs - self.filled:
            free = self.num_envs - self.filled
            raise NoRoom(f"it has {size} envs, and {free} of the {self.num_envs} slots are free")
        seat = Seat(client, size, first_slot)
        # Those who named no slot stay where they are if they can, and otherwise make way.
        starts = self._place([seat], {other: other.start for other in self.seats})
        starts = starts or self._place([*self.seats, seat], {})
        if starts is None:
            wanted = "" if first_slot is None else f" from slot {first_slot}"
            raise NoRoom(f"there are not {size} free slots in a row{wanted}")
        for placed, start in starts.items():
            placed.move(start)
        self.seats = sorted(starts, key=starts.__getitem__)
        self.filled += size
        return seat

    def _place(
        self, seats: list[Seat[Client]], starts: dict[Seat[Client], int]
    ) -> dict[Seat[Client], int] | None:
        taken = bytearray(self.num_envs)
        for seat, start in starts.items():
            taken[start : start + seat.size] = b"\1" * seat.size
        for seat in sorted(seats, key=lambda seat: seat.pin is None):
            start = taken.find(bytes(seat.size), max(seat.pin or 0, 0))
            if start < 0 or seat.pin not in (None, start):
                return None
            starts[seat] = start
            taken[start : start + seat.size] = b"\1" * seat.size
        return starts

    def _replace(self, client: Client, size: int, first_slot: int | None) -> Seat[Client]:
        fitting = [
            seat
            for seat in self.seats
            if self.replaceable and seat.size == size and first_slot in (None, seat.start)
        ]
        for seat in fitting:
            if seat.presence == "lost":
                seat.presence = PRESENCE[seat.presence]["replace"]
                seat.client, seat.seq = client, 0
                return seat
        if any(seat.presence == "away" for seat in fitting):
            raise NoRoom("the client that holds those slots may still come back", soon=True)
        raise NoRoom(f"the run has started, and none of its {self.num_envs} slots is free for it")

    def ask(self, seat: Seat[Client], request: Numbered) -> bool:
        """Number a request, which starts the run. Returns whether to send it now."""
        if not self.started:
            assert self.filled == self.num_envs
            self.started = True
        seat.phase = PHASES[seat.phase]["ask"]
        if seat.phase != "asked":
            return False
        request.seq = seat.seq = seat.seq + 1
        seat.request = request
        self.unanswered += 1
        return seat.presence == "here"

    def answer(self, seat: Seat[Client], reply: Numbered) -> None:
        phase = PHASES[seat.phase].get("answer")
        if phase is None:
            raise ProtocolError("it sent a result that nobody asked for")
        if reply.seq != seat.seq:
            raise ProtocolError(f"it answered request {reply.seq} when {seat.seq} was due")
        seat.phase, seat.request, seat.reply = phase, None, reply
        self.unanswered -= 1

    def collect(self, seat: Seat[Client]) -> Any:
        """The seat's answer, or None if it was lost without giving one."""
        seat.phase = PHASES[seat.phase]["collect"]
        reply, seat.reply = seat.reply, None
        return reply

    def drop(self, seat: Seat[Client]) -> None:
        """Its link is down, but its client may come back."""
        seat.presence = PRESENCE[seat.presence]["drop"]

    def resume(self, seat: Seat[Client]) -> Any:
        """Its client is back. Returns the request to send again, if one is unanswered."""
        seat.presence = PRESENCE[seat.presence]["resume"]
        return seat.request

    def lose(self, seat: Seat[Client]) -> None:
        """Its client is gone for good. Before the run starts, that only frees its slots."""
        seat.presence = PRESENCE[seat.presence]["lose"]
        if not self.started:
            self.seats = [other for other in self.seats if other is not seat]
            self.filled -= seat.size
            return
        self.unanswered -= seat.phase == "asked"
        seat.phase, seat.request = PHASES[seat.phase]["lose"], None

    def rebuild(self, seat: Seat[Client]) -> None:
        """The server is about to bring a replacement's envs up to date."""
        assert seat.presence != "lost"
        seat.phase = PHASES[seat.phase]["rebuild"]
