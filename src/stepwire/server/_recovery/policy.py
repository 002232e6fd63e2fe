"""What replay and truncation share: bringing a replacement into a lost client's seat."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from stepwire._errors import ClientLost, RemoteAttributeError, RemoteError, printable
from stepwire._wire import messages as m
from stepwire.server._client_info import ClientInfo
from stepwire.server._event_loop import EventLoop
from stepwire.server._state import Seat


class LostAgain(Exception):
    """The replacement is gone too."""


class SetAttributes:
    """The last value that the trainer gave each attribute of one client's envs, in order."""

    def __init__(self) -> None:
        self._values: dict[tuple[int, m.CallOp, str], Any] = {}

    def add(self, call: m.Call) -> None:
        for env, value in zip(call.envs, call.args, strict=True):
            self._values.pop((env, call.op, call.name), None)
            self._values[env, call.op, call.name] = value

    def calls(self) -> list[m.Call]:
        calls: list[m.Call] = []
        for (env, op, name), value in self._values.items():
            if not calls or (calls[-1].op, calls[-1].name) != (op, name):
                calls.append(m.Call(op, name, [], []))
            calls[-1].envs.append(env)
            calls[-1].args.append(value)
        return calls


class Recovery(ABC):
    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self.failed: set[Seat[ClientInfo]] = set()  # an env raised, and no reset has followed

    @abstractmethod
    def record(self, seat: Seat[ClientInfo], request: m.Request, reply: m.Reply, step: int) -> None:
        """Take note of a request that a client has carried out."""

    @abstractmethod
    def rebuild(self, seat: Seat[ClientInfo], step: int) -> None:
        """Make the seat's new envs fit to go on."""

    def check_possible(self, seat: Seat[ClientInfo], step: int) -> None:  # noqa: B027
        """Raise ClientLost if waiting for a replacement would be in vain."""

    def redo(self, seat: Seat[ClientInfo], request: Any, step: int) -> m.Reply:
        """The answer to the request that the lost client left open."""
        reply: m.Reply = self.exchange(seat, request, step)
        return reply

    def recover(self, seat: Seat[ClientInfo], request: m.Request, step: int) -> m.Reply:
        while True:
            self.check_possible(seat, step)
            self.loop.wait_for_replacement(seat, step)
            if isinstance(request, m.Advance):
                request.into = None  # the replacement may not share the lost client's memory
            try:
                self.rebuild(seat, step)
                return self.redo(seat, request, step)
            except LostAgain:
                continue

    def exchange(self, seat: Seat[ClientInfo], request: m.Request, step: int) -> Any:
        self.loop.clients.ask_all([seat], [request])
        self.loop.wait_for_answers(step)
        reply = self.loop.core.collect(seat)
        if reply is None:
            raise LostAgain
        return reply

    def insist(self, seat: Seat[ClientInfo], requests: Sequence[m.Request], step: int) -> Any:
        """Run requests that must not fail. Returns the last answer."""
        reply = None
        for request in requests:
            reply = self.exchange(seat, request, step)
            if isinstance(reply, m.Failure):
                error = remote_error(seat, reply, "to take a lost client's place", step)
                raise ClientLost(str(error), error.client, seat.slots, step)
        return reply


def remote_error(seat: Seat[ClientInfo], failure: m.Failure, when: str, step: int) -> RemoteError:
    text = f"failed {when} at step {step}: {printable(failure.message, 2000)}"
    if failure.traceback:
        text += f"\n\nOn the client:\n{printable(failure.traceback, 20_000, lines=True)}"
    kind = RemoteAttributeError if failure.missing_attribute else RemoteError
    slot = None if failure.env is None else seat.start + failure.env
    error: RemoteError = seat.client.error(kind, text, step, slot)
    return error
