"""A call to the envs, from when it is sent until the trainer has its results."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepwire._errors import RemoteError
from stepwire._wire import messages as m
from stepwire._wording import name_slots
from stepwire.server._event_loop import EventLoop
from stepwire.server._notices import Notices
from stepwire.server._recovery.playing import remote_error
from stepwire.server._state import Core, Seat
from stepwire.server._stepping.episodes import Episodes


class PendingCall:
    """It owns the turns that are left and the replies so far, so a wait for it can be resumed."""

    def __init__(
        self,
        core: Core,
        loop: EventLoop,
        episodes: Episodes,
        notices: Notices,
        calls: Mapping[Seat, m.Call],
        slots: Sequence[int],
    ) -> None:
        self._core, self._loop, self._episodes, self._notices = core, loop, episodes, notices
        self._calls, self._slots = calls, slots
        # Sets go in turn, so that one which an env refuses reaches no later env.
        sets = any(call.op in m.SETS for call in calls.values())
        self._turns = deque([{seat: calls[seat]} for seat in calls] if sets else [calls])
        self._replies: dict[Seat, m.Returned] = {}
        self.error: RemoteError | None = None

    def send(self) -> None:
        """Start the next turn."""
        if self._turns:
            self._loop.clients.ask(self._turns[0], self._episodes.step)

    def finish(self) -> None:
        """Wait until the envs have done all of it, or until one has set `error`."""
        while self._turns:
            self._wait_for(self._turns[0])
            self._collect(self._turns.popleft())
            self.send()

    def _wait_for(self, turn: Mapping[Seat, m.Call]) -> None:
        if self._core.in_flight:
            self._loop.wait_for_some(lambda: all(seat.task is None for seat in turn))
        else:
            self._loop.wait_for_answers()

    def _collect(self, turn: Mapping[Seat, m.Call]) -> None:
        replies = self._core.collect(turn)
        for place, (seat, reply) in enumerate(replies.items(), 1):
            if isinstance(reply, m.Failure):
                call, later = turn[seat], list(replies)[place:]
                ran_method = call.op in m.METHOD_CALLS and not reply.missing_attribute
                slots = sorted({each.start + env for each in later for env in turn[each].envs})
                also = f", which also went to {name_slots(slots)}," if ran_method and slots else ""
                self.error = remote_error(seat, reply, f"on '{call.name}'{also}")
                self._turns.clear()
                return
            self._notices.warn(f"Client {seat}", reply.notices or ())
        self._replies |= replies
        if any(call.name == "reset" and call.op in m.METHOD_CALLS for call in turn.values()):
            # That has cut the episodes short.
            self._episodes.restart([s for s in self._slots if s not in self._episodes.over])

    def results(self, method: Callable[[str, int], Any]) -> list[Any]:
        """One for each slot. `method` makes the stand-in for a method, from its name and slot."""
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # or its traceback would keep the bridge alive, in a cycle
        results: dict[int, list[Any]] = {}  # by slot, which may be named more than once
        for seat, reply in self._replies.items():
            call = self._calls[seat]
            for index, value in enumerate(reply.values):
                slot = seat.start + call.envs[index]
                result = method(call.name, slot) if index in reply.methods else value
                results.setdefault(slot, []).append(result)
        return [results[slot].pop(0) for slot in self._slots]
