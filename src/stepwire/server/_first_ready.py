"""Steps of some seats while others are in flight, and batches of whichever answer first."""

from stepwire._errors import BridgeError
from stepwire._numbers import check_number
from stepwire._records.order import OrderFiles
from stepwire._wire import messages as m
from stepwire._wording import name_slots
from stepwire.server._batch import Batch
from stepwire.server._event_loop import EventLoop
from stepwire.server._recovery.playing import remote_error
from stepwire.server._state import Core, PendingStep, Seat
from stepwire.server._stepper import Stepper
from stepwire.server._stepping.episodes import Episodes


class FirstReady:
    """Chooses the seats of each first-ready batch. The core owns what is in flight."""

    def __init__(
        self, core: Core, loop: EventLoop, stepper: Stepper, episodes: Episodes, order: OrderFiles
    ) -> None:
        self._core, self._loop, self._stepper = core, loop, stepper
        self._episodes, self._order = episodes, order
        self._numbers = {seat: number for number, seat in enumerate(core.seats)}
        order.begin([seat.size for seat in core.seats])

    def send(self, pending: PendingStep) -> None:
        if not pending.requests:
            return
        core = self._core
        if core.given_up:  # the run is over, and waiting for that seat raises its loss
            self._loop.wait_for_answers()
        if verifier := self._stepper.verifier:
            verifier.note_actions(pending)
        core.begin_flights(pending.requests)
        for seat, request in pending.requests.items():
            step = self._episodes.step_of(seat.start) + (pending.actions is not None)
            self._loop.clients.ask({seat: request}, step, pending.fits_table)

    def reset(self, pending: PendingStep) -> Batch:
        """Reset some seats and wait for those alone."""
        self.send(pending)
        return self._receive(list(pending.requests))

    def check_wanted(self, min_slots: int | None) -> None:
        if min_slots is None:
            return
        if type(min_slots) is not int or min_slots < 1:
            check_number("min_slots", min_slots, 1, whole=True)
        core = self._core
        sent, count = core.pending.requests if core.pending else core.in_flight, 0
        for seat in sent:
            count += seat.size
            if count >= min_slots:
                return
        raise BridgeError(
            f"Only {count} slots are in flight, so {min_slots} can never be ready. Send actions "
            "to more slots first, or ask for fewer."
        )

    def receive(self, min_slots: int | None) -> Batch:
        core = self._core
        if core.pending:
            core.divide_step()
        if min_slots is None:
            return self._receive([seat for seat in core.seats if seat in core.in_flight])
        if self._order.follows:
            seats = self._recorded(min_slots)
        else:
            self._loop.wait_for_some(lambda: bool(self._earliest(min_slots)))
            seats = self._earliest(min_slots)
            if len(seats) == len(core.in_flight):  # there was no race, so let none show
                seats.sort(key=self._numbers.__getitem__)
        self._order.add([self._numbers[seat] for seat in seats])
        return self._receive(seats)

    def receive_ready(self) -> None:
        """Count the steps that have been answered, and wait for no others."""
        if seats := [seat for seat in self._core.ready if type(seat.reply) is not m.Failure]:
            self._receive(seats)

    def _earliest(self, min_slots: int) -> list[Seat]:
        """The fewest ready seats that make up a batch, or none if they are too few."""
        seats = []
        for seat in self._core.ready:
            seats.append(seat)
            min_slots -= seat.size
            if min_slots <= 0:
                return seats
        return []

    def _recorded(self, min_slots: int) -> list[Seat]:
        seats = [self._core.seats[number] for number in self._order.read()]
        sizes = [seat.size for seat in seats]
        if not sum(sizes) - max(sizes) < min_slots <= sum(sizes):
            raise self._order.misfit(f"it has {sum(sizes)} slots, and {min_slots} are asked for")
        for seat in seats:
            if seat not in self._core.in_flight:
                raise self._order.misfit(f"it has {name_slots(seat.slots)}, with no step in flight")
        return seats

    def _receive(self, seats: list[Seat]) -> Batch:
        core = self._core
        self._loop.wait_for_some(lambda: all(map(core.ready.__contains__, seats)))
        requests = {seat: core.in_flight[seat] for seat in seats}
        for seat in seats:
            if type(failure := seat.reply) is m.Failure:
                self._loop.wait_for_answers()  # all slots must be reset, so none stays in flight
                core.end_flights(list(core.in_flight))
                when = "in a reset" if type(requests[seat]) is m.Reset else "in a step"
                raise remote_error(seat, failure, when)
        return self._stepper.finish_some(requests, core.end_flights(seats) if seats else {})
