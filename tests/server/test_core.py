"""The core, driven with no socket."""

from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepwire._errors import BridgeError, ProtocolError
from stepwire._wire import messages as m
from stepwire.server._client_info import ClientInfo
from stepwire.server._dialects.client_batch import idle_batch
from stepwire.server._recovery.policy import Policy, Raise
from stepwire.server._state import (
    Core,
    NoRoom,
    PendingStep,
    Presence,
)

HERE, AWAY, LOST = Presence


def client(name):
    return ClientInfo(name, name, SimpleNamespace(features=()), observations=None)


class AskAgain(Policy):
    """A replacement is simply asked what the lost client was."""

    def recover(self, seat):
        return (yield seat.task)


class Chaos(RuleBasedStateMachine):
    """Clients join, speak and vanish at random, beside a model of what each was asked and said."""

    steps_returned = 0

    @initialize(num_envs=st.integers(1, 4), replaceable=st.booleans())
    def start(self, num_envs, replaceable):
        self.core = Core(num_envs, AskAgain() if replaceable else Raise(), max_restarts=99)
        self.asked = {}  # by seat, the open request
        self.said = {}  # by seat, the first reply that answered it

    def pick(self, index, *presence):
        seats = [seat for seat in self.core.seats if seat.presence in presence]
        return seats[index % len(seats)] if seats else None

    @rule(size=st.integers(1, 2), first_slot=st.none() | st.integers(-1, 4))
    def join(self, size, first_slot):
        before = {seat: (seat.start, seat.client, seat.presence) for seat in self.core.seats}
        try:
            seat = self.core.join(client("any"), size, first_slot)
        except NoRoom:
            assert {s: (s.start, s.client, s.presence) for s in self.core.seats} == before
            return
        assert seat.size == size
        assert first_slot in (None, seat.start)
        if self.core.started:
            assert self.core.policy.replaces
            assert before[seat][2] is LOST, "it took a live client's slots"
        assert self.core.recover(seat) == (seat in self.asked)

    @precondition(lambda self: self.core.filled == self.core.num_envs and not self.core.pending)
    @rule(left_out=st.sets(st.integers(0, 3), max_size=1))
    def step(self, left_out):
        if not self.core.started:
            self.core.start(None)
        self.asked = {seat: m.Reset() for seat in self.core.seats if seat.start not in left_out}
        self.core.begin_step(PendingStep((self.core.num_envs,), dict(self.asked)))
        for seat, request in self.asked.items():
            assert self.core.ask(seat, request, 0) == (seat.presence is HERE)

    @rule(index=st.integers(0, 3), off_by=st.sampled_from([0, 0, 0, 0, 0, -1, 1]))
    def speak(self, index, off_by):
        if seat := self.pick(index, HERE):
            reply = idle_batch(seat.seq + off_by, 0, [])
            if seat in self.asked and reply.seq == self.asked[seat].seq:
                assert not self.core.answer(seat, reply)
                del self.asked[seat]
                self.said[seat] = reply
            else:
                with pytest.raises(ProtocolError):
                    self.core.answer(seat, reply)

    @rule(index=st.integers(0, 3), event=st.sampled_from(["drop", "resume", "resume", "lose"]))
    def link_event(self, index, event):
        seat = self.pick(index, HERE, *([AWAY] if event != "drop" else []))
        if seat and event == "resume":
            assert self.core.resume(seat) == (seat in self.asked)
            assert seat.request is self.asked.get(seat)
        elif seat:
            getattr(self.core, event)(seat, "by chance")

    @precondition(lambda self: self.core.pending and not self.core.unanswered)
    @rule()
    def return_the_step(self):
        named = list(self.core.pending.requests)
        replies = self.core.collect(named)
        self.core.end_step(())
        assert list(replies) == named
        for seat, reply in replies.items():
            assert reply is self.said[seat], "a reply that its slots did not send for this step"
        Chaos.steps_returned += bool(replies)
        self.said = {}

    @invariant()
    def the_barrier_holds(self):
        assert self.core.unanswered == len(self.asked)

    @invariant()
    def a_seat_is_given_up_exactly_when_nobody_can_answer_for_it(self):
        lost = {seat for seat in self.asked if seat.presence is LOST}
        assert self.core.given_up.keys() == (set() if self.core.policy.replaces else lost)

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
    core = Core(4, Raise(), 0)
    loose = core.join(client("loose"), 2, None)
    pinned = core.join(client("pinned"), 2, 0)
    assert (list(pinned.slots), list(loose.slots)) == ([0, 1], [2, 3])


@pytest.mark.parametrize("event", ["reset", "step", "call", "receive"])
def test_a_closed_run_refuses_everything_with_its_reason(event):
    core = Core(1, Raise(), 0)
    core.end("the first reason"), core.end("a later one"), core.close()
    with pytest.raises(BridgeError, match="closed: the first reason"):
        core.check_allowed(event)
