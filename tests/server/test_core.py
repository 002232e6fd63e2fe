"""The core, driven with no socket."""

from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepwire._errors import ProtocolError
from stepwire.server._state import Core, NoRoom


@dataclass(eq=False)
class Message:
    seq: int = 0


class Chaos(RuleBasedStateMachine):
    """Clients join, speak and vanish at random, beside a model of what each was asked and said."""

    steps_returned = 0

    @initialize(num_envs=st.integers(1, 4), replaceable=st.booleans())
    def start(self, num_envs, replaceable):
        self.core = Core(num_envs, replaceable)
        self.asked = {}  # by seat, the open request
        self.said = {}  # by seat, the first reply that answered it
        self.stepping = False

    def pick(self, index, *presence):
        seats = [seat for seat in self.core.seats if seat.presence in presence]
        return seats[index % len(seats)] if seats else None

    @rule(size=st.integers(1, 2), first_slot=st.none() | st.integers(-1, 4))
    def join(self, size, first_slot):
        before = {seat: (seat.start, seat.client, seat.presence) for seat in self.core.seats}
        try:
            seat = self.core.join(object(), size, first_slot)
        except NoRoom:
            assert {s: (s.start, s.client, s.presence) for s in self.core.seats} == before
            return
        assert seat.size == size
        assert first_slot in (None, seat.start)
        if self.core.started:
            assert self.core.replaceable
            assert before[seat][2] == "lost", "it took a live client's slots"

    @precondition(lambda self: self.core.filled == self.core.num_envs and not self.stepping)
    @rule()
    def step(self):
        self.stepping = True
        for seat in self.core.seats:
            if seat.phase == "answered_then_lost":
                self.core.collect(seat)
            if seat.phase == "vacant" and seat.presence != "lost":
                self.core.rebuild(seat)
            alive, request = seat.phase == "idle", Message()
            assert self.core.ask(seat, request) == (alive and seat.presence == "here")
            if alive:
                self.asked[seat] = request

    @rule(index=st.integers(0, 3), off_by=st.sampled_from([0, 0, 0, 0, 0, -1, 1]))
    def speak(self, index, off_by):
        if seat := self.pick(index, "here"):
            reply = Message(seat.seq + off_by)
            if seat in self.asked and reply.seq == self.asked[seat].seq:
                self.core.answer(seat, reply)
                del self.asked[seat]
                self.said[seat] = reply
            else:
                with pytest.raises(ProtocolError):
                    self.core.answer(seat, reply)

    @rule(index=st.integers(0, 3), event=st.sampled_from(["drop", "resume", "resume", "lose"]))
    def link_event(self, index, event):
        seat = self.pick(index, "here", *(["away"] if event != "drop" else []))
        if seat and event == "resume":
            assert self.core.resume(seat) is self.asked.get(seat)
        elif seat:
            getattr(self.core, event)(seat)
            if event == "lose":
                self.asked.pop(seat, None)

    @precondition(lambda self: self.stepping and not self.core.unanswered)
    @rule()
    def return_the_step(self):
        replies = {seat: self.core.collect(seat) for seat in self.core.seats}
        for seat, reply in replies.items():
            assert reply is self.said.get(seat), "a reply that its slots did not send for this step"
        Chaos.steps_returned += None not in replies.values()
        self.said, self.stepping = {}, False

    @invariant()
    def the_barrier_holds(self):
        assert self.core.unanswered == len(self.asked)

    @invariant()
    def no_slot_is_held_twice(self):
        slots = [slot for seat in self.core.seats for slot in seat.slots]
        assert slots == sorted(set(slots) & set(range(self.core.num_envs)))
        assert len(slots) == self.core.filled
        assert all(seat.pin in (None, seat.start) for seat in self.core.seats)


def test_no_step_is_returned_that_some_slot_did_not_send():
    Chaos.TestCase.settings = settings(max_examples=150, stateful_step_count=60)
    Chaos.TestCase().runTest()
    assert Chaos.steps_returned > 20


def test_a_client_that_named_no_slot_makes_way_for_one_that_did():
    core = Core(4, False)
    loose = core.join("loose", 2, None)
    pinned = core.join("pinned", 2, 0)
    assert (list(pinned.slots), list(loose.slots)) == ([0, 1], [2, 3])
