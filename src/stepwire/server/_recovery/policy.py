"""The three values of `on_client_lost`, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

import msgspec

from stepwire._errors import ClientLost, RemoteAttributeError, RemoteError, printable
from stepwire._wire import messages as m
from stepwire._wire.columns import Reply
from stepwire._wire.features import Feature
from stepwire.server._state import Recovery, Seat


class Policy(ABC):
    """The core's `LossPolicy`, with the answers of a policy that keeps nothing."""

    replaces = True
    # Whether it reads a seat's last observations, which clients then may not write into the batch.
    needs_observations = False

    def record(self, seat: Seat, reply: Reply) -> None:  # noqa: B027
        pass

    def obstacle(self, seat: Seat) -> str:
        return ""

    @abstractmethod
    def recover(self, seat: Seat) -> Recovery: ...

    def divert(self, seat: Seat) -> Recovery | None:
        return None


class Raise(Policy):
    """on_client_lost="raise": a loss ends the run."""

    replaces = False

    def obstacle(self, seat: Seat) -> str:
        replay = "'replay' or " if Feature.REPLAY in seat.client.features else ""
        return f"To go on after a loss, set on_client_lost to {replay}'truncate'."

    def recover(self, seat: Seat) -> Recovery:
        raise AssertionError("every loss has an obstacle")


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


def for_replacement(request: m.Request) -> m.Request:
    """A replacement may not share the lost client's memory."""
    return (
        msgspec.structs.replace(request, into=None) if isinstance(request, m.Advance) else request
    )


def insist(seat: Seat, request: m.Request) -> Generator[m.Request, Reply, Any]:
    """The answer to a request that must not fail."""
    reply = yield request
    if isinstance(reply, m.Failure):
        error = remote_error(seat, reply, "to take a lost client's place")
        raise ClientLost(str(error), error.client, seat.slots, seat.step)
    return reply


def remote_error(seat: Seat, failure: m.Failure, when: str) -> RemoteError:
    text = f"failed {when} at step {seat.step}: {printable(failure.message, 2000)}"
    if failure.traceback:
        text += f"\n\nOn the client:\n{printable(failure.traceback, 20_000, lines=True)}"
    kind = RemoteAttributeError if failure.missing_attribute else RemoteError
    slot = None if failure.env is None else seat.start + failure.env
    return seat.error(kind, text, seat.step, slot)
