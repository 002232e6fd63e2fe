"""The state of a run and of each seat, and every change to it. No sockets, threads or clock.

The run has one table, and a seat has two. An event that a table does not list is refused: with a
BridgeError if the trainer caused it, ProtocolError if a client did, and KeyError if our own code
did.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec
from gymnasium.error import ResetNeeded

from stepwire._errors import BridgeError, ProtocolError, StepError
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wording import name_slots
from stepwire.server._client_info import ClientInfo
from stepwire.server._dialects.client_batch import ClientBatch, Reply, cut

Error = TypeVar("Error", bound=StepError)


class RunState(IntEnum):
    JOINING = auto()  # no request has been made, so clients may come and go
    NEEDS_RESET = auto()  # at the start, after an env's error, and after an abandoned step
    IDLE = auto()
    WAITING = auto()  # a reset, step or chunk has been sent and not yet received
    FIRST_READY = auto()  # some seats are in flight, and are received as they answer
    CLOSED = auto()


class Phase(IntEnum):
    """Where a seat is in the exchange of the trainer's request for a reply."""

    IDLE = auto()
    ASKED = auto()
    ANSWERED = auto()
    ANSWERED_THEN_LOST = auto()  # its client is gone, but that answer is real
    VACANT = auto()  # its envs are gone, and nothing is asked of it
    AWAITING_REPLACEMENT = auto()  # the same, with a request open
    RECOVERING = auto()  # a replacement's envs are being brought up to date
    GIVEN_UP = auto()  # it will never answer, so the run must end


class Presence(IntEnum):
    """Whether a seat's client can be reached."""

    HERE = auto()
    AWAY = auto()  # its link is down, but it may come back
    LOST = auto()


RUN_STATES = {
    RunState.JOINING: {"start": RunState.NEEDS_RESET},
    RunState.NEEDS_RESET: {"reset": RunState.WAITING, "call": RunState.NEEDS_RESET},
    RunState.IDLE: {
        "reset": RunState.WAITING,
        "step": RunState.WAITING,
        "send_some": RunState.FIRST_READY,
        "call": RunState.IDLE,
        "abandon": RunState.NEEDS_RESET,
    },
    RunState.WAITING: {
        "receive": RunState.IDLE,
        "receive_some": RunState.FIRST_READY,
        "env_error": RunState.NEEDS_RESET,
    },
    RunState.FIRST_READY: {
        "send_some": RunState.FIRST_READY,
        "call": RunState.FIRST_READY,
        "receive_some": RunState.FIRST_READY,
        "receive": RunState.IDLE,
        "env_error": RunState.NEEDS_RESET,
    },
    RunState.CLOSED: {},  # every state leads here
}
PHASES = {
    Phase.IDLE: {"ask": Phase.ASKED, "lose": Phase.VACANT},
    Phase.ASKED: {
        "answer": Phase.ANSWERED,
        "lose": Phase.AWAITING_REPLACEMENT,
        "give_up": Phase.GIVEN_UP,
    },
    Phase.ANSWERED: {"collect": Phase.IDLE, "lose": Phase.ANSWERED_THEN_LOST},
    Phase.ANSWERED_THEN_LOST: {"collect": Phase.VACANT, "lose": Phase.ANSWERED_THEN_LOST},
    Phase.VACANT: {"ask": Phase.AWAITING_REPLACEMENT, "lose": Phase.VACANT},
    Phase.AWAITING_REPLACEMENT: {
        "recover": Phase.RECOVERING,
        "lose": Phase.AWAITING_REPLACEMENT,
        "give_up": Phase.GIVEN_UP,
    },
    Phase.RECOVERING: {
        "answer": Phase.ANSWERED,
        "lose": Phase.AWAITING_REPLACEMENT,
        "give_up": Phase.GIVEN_UP,
    },
    Phase.GIVEN_UP: {"lose": Phase.GIVEN_UP},
}
PRESENCES = {
    Presence.HERE: {"drop": Presence.AWAY, "resume": Presence.HERE, "lose": Presence.LOST},
    Presence.AWAY: {"resume": Presence.HERE, "lose": Presence.LOST},
    Presence.LOST: {"replace": Presence.HERE, "lose": Presence.LOST},
}
# An enum's members are slow to look up, and every step needs these.
_ASKED, _HERE = Phase.ASKED, Presence.HERE

# It yields requests for one seat, is sent each answer, and returns the answer for the trainer.
Recovery: TypeAlias = Generator[m.Request, Reply, Reply]
Plan: TypeAlias = Callable[["Seat"], Recovery]


class Span:
    """A run of adjacent slots."""

    def __init__(self, start: int, size: int) -> None:
        self.size = size
        self.move(start)

    def move(self, start: int) -> None:
        self.start = start
        self.slots = range(start, start + self.size)
        self.rows = slice(start, start + self.size)


class Seat(Span):
    """A run of slots that one client holds, and after its loss a replacement.

    Anyone may read its fields. Only the core changes them. While it is asked together with others,
    they stay as they were before that, so it looks idle.
    """

    def __init__(self, client: ClientInfo, size: int, pin: int | None) -> None:
        super().__init__(0, size)
        self.client = client
        self.pin = pin  # the first slot, if the client named one
        self.is_together = False  # with others, in `Core.together`
        self.phase, self.presence = Phase.IDLE, Presence.HERE
        self.trouble = ""  # why its client is away or lost

        self.task: Any = None  # the trainer's request, until it is answered
        self.step = 0  # of the run, for that request
        self.recovery: Recovery | None = None  # which is working towards that answer
        self.plan: Plan | None = None  # which makes that for each client, in place of the policy
        self.request: Any = None  # what its client must answer now: the task, or the recovery's
        self.seq = 0
        self.reply: Any = None  # to the task, until it is collected
        self.unfinished: ClientBatch | None = None  # what a lost client had said of the task

        self.last: ClientBatch | None = None  # the answer to its last reset, step or chunk
        self.called = False  # whether a call has been made since, which may have changed an env
        self.tries = 0  # losses since the last step that it ran undisturbed
        self.restarts = 0
        self.diverts = client.is_stale  # whether the policy may have more to ask than the task
        self.rebuilding: m.Reset | None = None  # a task whose envs are first to be made again
        self.renewing = False  # its client is not lost, but is being exchanged for a new one

    def __str__(self) -> str:
        return f"{self.client.name} ({name_slots(self.slots)})"

    def error(self, kind: type[Error], text: str, step: int, slot: int | None = None) -> Error:
        """An error about one of its slots, or all of them."""
        name, slots = self.client.name, self.slots if slot is None else [slot]
        return kind(f"Client {name} ({name_slots(slots)}) {text}", name, slots, step)


class Group(Span):
    """Adjacent seats that are asked and answered as one."""

    def __init__(self, seats: list[Seat]) -> None:
        super().__init__(seats[0].start, seats[-1].slots.stop - seats[0].start)
        self.seats = seats


def groups_of(seats: Iterable[Seat]) -> list[Group]:
    """As few as can be. The seats are in slot order."""
    runs: list[list[Seat]] = []
    for seat in seats:
        if not runs or runs[-1][-1].slots.stop != seat.start:
            runs.append([])
        runs[-1].append(seat)
    return list(map(Group, runs))


class PendingStep(msgspec.Struct):
    """A reset, step or chunk, from when it is sent until it is received."""

    shape: tuple[int, ...]  # of its rewards
    requests: dict[Seat, m.Advance]  # for the seats that it waits for one by one
    actions: list[Any] | None = None  # a column for each leaf; None for a reset
    autoreset: bool = False
    step: int = 0  # of the run
    together: Sequence[Group] = ()  # those that it waits for as one, with no request for each
    ops: Array | None = None  # None if every slot does the same
    is_plain: bool = True  # nothing is to be done with an answer that ends nothing, but to count it
    fits_table: bool = False  # whether its `requests` can go through the table
    into: list[int] | None = None  # where the batch's observations lie in shared memory
    slots: list[int] | None = None  # those of its actions' rows, if it is not for all
    # The rest is for a chunk.
    reset_if: bytes = b""
    seeds: list[Any] | None = None
    limit: int | None = None  # max_episode_steps
    ignore_terminations: bool = False
    success_keys: tuple[str, ...] = ()  # these two say what it tells of its sub-steps
    every_step: bool = False


def event_of(replies: Mapping[Seat, Reply]) -> str:
    """What it means for the run to receive these."""
    return "env_error" if m.Failure in map(type, replies.values()) else "receive"


class LossPolicy(Protocol):
    """What `on_client_lost` chooses. It does no I/O, and changes nothing of a seat's."""

    replaces: bool  # whether a new client may take a lost one's seat
    needs_observations: bool  # whether it reads a seat's last, which then stay out of the batch
    records: bool  # whether it wants to hear of every answer

    def record(self, seat: Seat, task: m.Request, reply: Reply, step: int) -> None:
        """Take note that the seat's task has been answered."""

    def watches(self, seat: Seat, call: m.Call) -> bool:
        """Whether it needs to know if the call changes an env."""

    def obstacle(self, seat: Seat) -> str:
        """Why it would be in vain to wait for a replacement, or "" if it would not."""

    def recover(self, seat: Seat) -> Recovery:
        """Bring a replacement's envs up to date, and have it answer the seat's task."""

    def diverts(self, seat: Seat) -> bool:
        """Whether `divert` may have something for one of the seat's next tasks."""

    def divert(self, seat: Seat) -> Recovery | None:
        """What to do in place of the seat's task, while a loss still has its effects."""


class Listener(Protocol):
    """What keeps a recording. It hears of whole batches from whoever joins them."""

    def note_other(self, seat: Seat, task: m.Request, reply: Reply) -> None:
        """The seat's task has been answered with something else than observations."""

    def note_each(self, requests: Mapping[Seat, m.Advance], replies: Mapping[Any, Any]) -> None:
        """These seats are in flight no more."""


class NeedsReset(BridgeError, ResetNeeded):
    """The trainer has no observations to step from. Gymnasium's envs raise the second class."""


class NewClientNeeded(Exception):
    """A recovery has no use for its client's envs as they are. It will begin again with another."""


class NoRoom(Exception):
    """A client cannot be seated. With `soon`, a seat that would fit it may come free."""

    def __init__(self, reason: str, soon: bool = False, code: m.StopCode = "full") -> None:
        super().__init__(reason)
        self.soon, self.code = soon, code


class Core:
    """It owns the run's state, the seats, and what has been sent to them and not yet received.

    A method that returns a bool says whether the seat's `request` must now be sent.
    """

    def __init__(self, num_envs: int, policy: LossPolicy, max_restarts: int) -> None:
        self.num_envs, self.policy, self.max_restarts = num_envs, policy, max_restarts
        self.state = RunState.JOINING
        self.started = False
        self.listener: Listener | None = None
        self.seats: list[Seat] = []  # in slot order
        self.filled = 0
        self.required: set[str] = set()  # features that the run has come to depend on
        self.pending: PendingStep | None = None
        self.together: Sequence[Group] = ()  # whose seats take the steps as one, for now
        self._steps_together = 0  # since then
        self._last_together: Sequence[ClientBatch] = ()  # each group's answer to the last of them
        self.in_flight: dict[Seat, m.Advance] = {}  # in place of that, for first-ready batches
        self.ready: dict[Seat, None] = {}  # those of them that have answered, the earliest first
        self.unanswered = 0  # seats whose own task is open
        self.any_lost = False  # whether the run has lost a client so far
        self.given_up: dict[Seat, str] = {}  # lost for good, each with what the user can do
        self.to_renew: list[Seat] = []  # whose recovery has asked for a new client
        self.fault: BridgeError | None = None  # for the trainer's thread to raise
        self.ending = ""  # why the run is over
        # Whether nothing but the state can stand against a step: no fault, call or abandoned step.
        self.is_clear = False
        self.failed = False  # whether an error ended it

    # The run.

    def check_health(self) -> None:
        if self.ending:
            raise BridgeError(f"The bridge is closed: {self.ending}.")
        if self.fault:
            raise self.fault

    def check_allowed(self, event: str, state: RunState | None = None) -> None:
        """Raise unless the trainer may "reset" all slots, or bring about another event.

        `state` is the one that the run is about to be in, if that is not the present one.
        """
        state = state or (RunState.NEEDS_RESET if self.state is RunState.JOINING else self.state)
        if event in RUN_STATES[state]:
            return
        self.check_health()
        if event == "receive":
            raise BridgeError("There is no step to receive. Send one first.")
        if state is RunState.WAITING:
            raise BridgeError("A step has been sent and not yet received. Receive it first.")
        if state is RunState.FIRST_READY:
            self.check_not_in_flight(self.seats)
        raise NeedsReset(
            "Reset all slots first, as at the start and after an env's error. That also goes for "
            "a step or reset that Ctrl-C or a timeout has cut short, since you never got its "
            "observations."
        )

    def check_not_in_flight(self, seats: Iterable[Seat]) -> None:
        if busy := [slot for seat in seats if seat in self.in_flight for slot in seat.slots]:
            raise BridgeError(
                f"A step of {name_slots(sorted(busy))} is in flight. Receive it first."
            )

    def start(self, request_for: Callable[[PendingStep, Seat], m.Advance]) -> None:
        """`request_for` makes one seat's part of a step that it has been asked with others."""
        self._request_for = request_for
        assert self.filled == self.num_envs
        self.state, self.started = RUN_STATES[self.state]["start"], True

    def require(self, feature: str) -> None:
        """From now on, no client that lacks it may join."""
        self.required.add(feature)

    def begin_step(self, pending: PendingStep) -> None:
        self.state = RUN_STATES[self.state]["reset" if pending.actions is None else "step"]
        if pending.together is not self.together:
            self._unite(pending.together)
        self.pending = pending

    def end_step(self, shared: Sequence[ClientBatch], event: str = "receive") -> None:
        """Once the seats that were asked alone are collected. `shared` is each group's answer."""
        if shared:
            self._steps_together += 1
            self._last_together = shared
            if self.policy.records:
                self._record_together()
        self.state, self.pending = RUN_STATES[self.state][event], None

    def _unite(self, groups: Sequence[Group]) -> None:
        self.divide()
        self.together = groups
        for group in groups:
            for seat in group.seats:
                assert (seat.phase, seat.presence) == (Phase.IDLE, _HERE)
                seat.is_together = True

    def _record_together(self) -> None:
        pending: Any = self.pending
        for group, rows in zip(self.together, self._last_together, strict=True):
            for seat in group.seats:
                digests = cut(rows.digests, seat.start - group.start, seat.size, group.size)
                reply = ClientBatch(0, b"", b"", b"", [], digests)
                self.policy.record(seat, self._request_for(pending, seat), reply, pending.step)

    def divide(self) -> list[Seat]:
        """Bring each seat that was together with others up to date, so that it stands for itself.

        Returns those that have thereby got a request, which their clients already have.
        """
        if not self.together:
            return []
        for group, rows in zip(self.together, self._last_together, strict=False):
            for seat in group.seats:
                seat.last = rows.lasting_part(seat.start - group.start, seat.size, group.size)
                seat.seq, seat.called, seat.tries = seat.seq + self._steps_together, False, 0
        seats = [seat for group in self.together for seat in group.seats]
        for seat in seats:
            seat.is_together = False
        self.together, self._last_together, self._steps_together = (), (), 0
        if not (pending := self.pending):
            return []
        for seat in seats:
            pending.requests[seat] = request = self._request_for(pending, seat)
            self.ask(seat, request, pending.step)
        pending.together = ()
        pending.requests = dict(sorted(pending.requests.items(), key=lambda each: each[0].start))
        return seats

    def abandon(self) -> None:
        """The last batch has not reached the trainer, so no step may follow from it."""
        if self.state is RunState.IDLE:
            self.state = RUN_STATES[self.state]["abandon"]

    def begin_flights(self, requests: dict[Seat, m.Advance]) -> None:
        self.state = RUN_STATES[self.state]["send_some"]
        self.in_flight.update(requests)

    def divide_step(self) -> None:
        """The pending step will be received seat by seat."""
        assert self.pending
        self.state = RUN_STATES[self.state]["receive_some"]
        self.in_flight, self.pending = dict(self.pending.requests), None
        self.ready = {seat: None for seat in self.in_flight if seat.reply}

    def end_flights(self, seats: list[Seat]) -> dict[Seat, Any]:
        """The replies of these ready seats. If any is a failure, they must be all in flight."""
        replies = self.collect(seats)
        if self.listener:
            self.listener.note_each({seat: self.in_flight[seat] for seat in seats}, replies)
        for seat in seats:
            del self.in_flight[seat], self.ready[seat]
        event = "receive_some" if self.in_flight else event_of(replies)
        self.state = RUN_STATES[self.state][event]
        return replies

    def fail(self, error: BridgeError) -> None:
        """The first such error is what the trainer hears."""
        self.fault, self.is_clear = self.fault or error, False

    def end(self, reason: str, failed: bool = False) -> None:
        """The run is over. Any thread may say so, to end a wait in the thread that has the lock."""
        if not self.ending:
            self.failed, self.ending, self.is_clear = failed, reason, False

    def close(self) -> PendingStep | None:
        """Returns the step that will now never be received, if there is one."""
        pending, self.pending, self.state = self.pending, None, RunState.CLOSED
        self.in_flight, self.ready, self.together = {}, {}, ()
        return pending

    # Who holds which slots.

    def free_slots(self) -> list[int]:
        taken = {slot for seat in self.seats for slot in seat.slots}
        return [slot for slot in range(self.num_envs) if slot not in taken]

    def resize(self, num_envs: int) -> None:
        """Before anyone is seated: the envs have turned out to take more slots."""
        assert not self.seats
        self.num_envs = num_envs

    def join(self, client: ClientInfo, size: int, first_slot: int | None) -> Seat:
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

    def _place(self, seats: list[Seat], starts: dict[Seat, int]) -> dict[Seat, int] | None:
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

    def replaceable_by(self, size: int, first_slot: int | None) -> list[Seat]:
        """The seats that such a client could take, if their own clients were lost."""
        return [
            seat
            for seat in self.seats
            if (self.policy.replaces or seat.renewing)
            and seat.size == size
            and first_slot in (None, seat.start)
        ]

    def _replace(self, client: ClientInfo, size: int, first_slot: int | None) -> Seat:
        fitting = self.replaceable_by(size, first_slot)
        # A process that joins anew gets its own seat back, since its envs may be of their own kind.
        for seat in sorted(fitting, key=lambda seat: seat.client.name != client.name):
            if seat.presence is Presence.LOST and seat.phase is not Phase.GIVEN_UP:
                seat.presence = PRESENCES[seat.presence]["replace"]
                seat.client, seat.seq = client, 0
                return seat
        if any(seat.presence is Presence.AWAY for seat in fitting):
            raise NoRoom("the client that holds those slots may still come back", soon=True)
        raise NoRoom(f"the run has started, and none of its {self.num_envs} slots is free for it")

    # One seat's requests and replies.

    def ask(self, seat: Seat, task: m.Request, step: int) -> bool:
        if seat.is_together:
            self.divide()
        phase = seat.phase = PHASES[seat.phase]["ask"]
        seat.task, seat.step = task, step
        self.unanswered += 1
        if phase is not _ASKED:
            return self.recover(seat)
        if seat.diverts and (diverted := self.policy.divert(seat)):
            seat.recovery = diverted
            return self._advance(seat, None)
        task.seq = seat.seq = seat.seq + 1
        seat.request = task
        return seat.presence is _HERE

    def rebuild_before(self, seat: Seat, reset: m.Reset) -> None:
        """Once that is the seat's task, the policy has its envs made again first."""
        seat.rebuilding, seat.diverts = reset, True

    def ask_after(self, seat: Seat, task: m.Request, step: int, plan: Plan) -> bool:
        """`ask`, by way of a generator that ends with the answer to the task."""
        seat.plan = plan
        if seat.phase is not Phase.IDLE:
            return self.ask(seat, task, step)
        seat.phase, seat.recovery = PHASES[seat.phase]["ask"], plan(seat)
        seat.task, seat.step = task, step
        self.unanswered += 1
        return self._advance(seat, None)

    def answer(self, seat: Seat, reply: Reply) -> bool:
        if seat.request is None:
            raise ProtocolError("it sent a result that nobody asked for")
        if reply.seq != seat.seq:
            raise ProtocolError(f"it answered request {reply.seq} when {seat.seq} was due")
        seat.request = None
        return self._advance(seat, reply) if seat.recovery else self._finish(seat, reply)

    def _advance(self, seat: Seat, reply: Any) -> bool:
        """Give the seat's recovery an answer, and take its next request."""
        assert seat.recovery
        try:
            request = seat.recovery.send(reply)
        except StopIteration as done:
            seat.recovery = seat.plan = None
            return self._finish(seat, done.value)
        except NewClientNeeded:
            seat.recovery = None
            self.to_renew.append(seat)
            return False
        except BridgeError as error:
            seat.phase, seat.recovery = PHASES[seat.phase]["give_up"], None
            self.fail(error)
            return False
        request.seq = seat.seq = seat.seq + 1
        seat.request = request
        return seat.presence is _HERE

    def _finish(self, seat: Seat, reply: Reply) -> bool:
        if self.policy.records:
            self.policy.record(seat, seat.task, reply, seat.step)
            if seat.tries and seat.phase is _ASKED and isinstance(seat.task, (m.Step, m.Chunk)):
                seat.tries = 0
        if type(reply) is ClientBatch:
            seat.last, seat.called = reply, False
        else:
            seat.called = True
            if self.listener:
                self.listener.note_other(seat, seat.task, reply)
        seat.phase, seat.task, seat.reply = PHASES[seat.phase]["answer"], None, reply
        self.unanswered -= 1
        if seat in self.in_flight:
            self.ready[seat] = None
        return False

    def collect(self, seats: Iterable[Seat]) -> dict[Seat, Any]:
        """Take the replies of seats that have answered."""
        replies = {}
        for seat in seats:
            replies[seat], seat.phase = seat.reply, PHASES[seat.phase]["collect"]
            seat.reply = seat.unfinished = None
        return replies

    # A seat's client goes, and comes back or is replaced.

    def drop(self, seat: Seat, reason: str) -> None:
        """Its link is down, but its client may come back."""
        seat.presence, seat.trouble = PRESENCES[seat.presence]["drop"], reason

    def resume(self, seat: Seat) -> bool:
        """Its client is back, and gets the open request again."""
        seat.presence = PRESENCES[seat.presence]["resume"]
        return seat.request is not None

    def lose(self, seat: Seat, reason: str, unfinished: ClientBatch | None = None) -> None:
        """Its client is gone for good, or the one that was to replace it has failed to start.

        Before the run starts, that only frees its slots.
        """
        seat.presence, seat.trouble = PRESENCES[seat.presence]["lose"], reason
        if not self.started:
            self.seats = [other for other in self.seats if other is not seat]
            self.filled -= seat.size
            return
        seat.phase = PHASES[seat.phase]["lose"]
        seat.request = seat.recovery = None
        seat.unfinished = seat.unfinished or unfinished
        seat.tries += 1
        self.any_lost, seat.renewing = True, False
        self.to_renew = [other for other in self.to_renew if other is not seat]
        self.recover(seat)

    def renew(self, seat: Seat, reason: str) -> None:
        """Its client has been sent away, as its recovery asked. That counts as no loss."""
        self.to_renew.remove(seat)
        seat.presence, seat.trouble = PRESENCES[seat.presence]["lose"], reason
        seat.phase, seat.renewing = PHASES[seat.phase]["lose"], True

    def explain_loss(self, seat: Seat, reason: str) -> None:
        """A better account of a loss than the one that `lose` was given."""
        seat.trouble = reason

    def has_tries_left(self, seat: Seat) -> bool:
        return seat.tries <= self.max_restarts

    def recover(self, seat: Seat) -> bool:
        """Begin its recovery once it has a task and a replacement, unless it must be given up."""
        if seat.phase is not Phase.AWAITING_REPLACEMENT:
            return False
        is_planned = seat.renewing or (seat.plan and self.policy.replaces)
        obstacle = "" if is_planned else self.policy.obstacle(seat)
        if not obstacle and not self.has_tries_left(seat):
            obstacle = f"It was replaced {self.max_restarts} times (max_restarts) in vain."
        if obstacle:
            self.give_up(seat, obstacle)
        elif seat.presence is not Presence.LOST:
            plan = seat.plan or self.policy.recover
            seat.phase, seat.recovery = PHASES[seat.phase]["recover"], plan(seat)
            seat.restarts += not seat.renewing
            seat.diverts, seat.renewing = True, False
            return self._advance(seat, None)
        return False

    def give_up(self, seat: Seat, advice: str) -> None:
        seat.phase = PHASES[seat.phase]["give_up"]
        self.given_up[seat] = advice
