"""The journals of a run, and the generator that plays one to a client."""

import logging
from collections.abc import Callable, Collection, Generator, Iterable
from typing import Any

from stepwire._errors import ClientLost, Diverged, RemoteError
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.columns import Columns, Reply
from stepwire._wire.env_errors import make_error
from stepwire._wording import printable
from stepwire.server._recovery.entries import entries_of, expected_records
from stepwire.server._recovery.journal import Journal, ScriptedRequest
from stepwire.server._state import Seat

log = logging.getLogger("stepwire")

# Gymnasium's own, those that HER calls for every batch, and MaskablePPO's for every step.
READ_ONLY_CALLS = frozenset(
    {"render", "get_wrapper_attr", "has_wrapper_attr", "state_dict", "action_masks"}
    | {"compute_reward", "compute_terminated", "compute_truncated"}
)
_MISSING_ATTRIBUTE = {"classes": ["builtins:AttributeError"]}
_WAYS_OUT = (
    "If the env keeps state across resets, give it state_dict and load_state_dict, or use "
    "replay_from='start'. If it is not deterministic, use on_client_lost='truncate'."
)


class Record:
    """It owns a journal for each seat, and decides what goes into them."""

    def __init__(self, new_journal: Callable[[Seat], Journal], read_only: Collection[str]) -> None:
        self.new_journal, self._read_only = new_journal, READ_ONLY_CALLS.union(read_only)
        self.journals: dict[Seat, Journal] = {}
        self._warned = False

    def of(self, seat: Seat) -> Journal:
        if seat not in self.journals:
            self.journals[seat] = self.new_journal(seat)
        return self.journals[seat]

    def add(self, seat: Seat, request: m.Request, reply: Reply) -> None:
        if type(request) is m.Call and self._changes_nothing(seat, request, reply):
            return
        journal = self.of(seat)
        for entry in entries_of(request, reply, seat.step, seat.size):
            journal.add(entry)
        if journal.overflowed and not self._warned:
            self._warned = True
            log.warning(
                "The record of client %s has outgrown max_replay_bytes, or its disk. The run goes "
                "on, but losing that client now would stop it. %s",
                seat,
                journal.gap(),
            )

    def _changes_nothing(self, seat: Seat, call: m.Call, reply: Reply) -> bool:
        if seat.client.agents and (call.op, call.name) == ("call", "state"):  # PettingZoo's
            return True
        if call.op in m.METHOD_CALLS:
            return call.name in self._read_only or getattr(reply, "only_read", False)
        return call.op not in m.SETS


def play(
    seat: Seat, script: Iterable[ScriptedRequest], why: str
) -> Generator[m.Request, Reply, int]:
    """Have the seat's client repeat a script. Returns how many resets and steps were compared.

    `why` says what the client is doing, as in "took a lost client's place".
    """
    compared = 0
    for request, entry, envs in script:
        reply = yield request
        if isinstance(reply, m.Failure) and not entry.fails:
            error = remote_error(seat, reply, f"to repeat {_name(request)} when it {why},")
            raise ClientLost(f"{error}\n\n{_WAYS_OUT}", error.client, seat.slots, seat.step)
        if entry.fails and not isinstance(reply, m.Failure):
            raise _diverged(
                seat, why, entry.step, f"{_name(request)} that had failed succeeded", None
            )
        if envs and isinstance(reply, Columns):
            expected = expected_records(entry)[envs]
            found = digests.read_records(reply.digests, m.length_of(request))[envs]
            if type(request) is m.Reset:  # the entry may also hold the step before the reset
                first = expected["observation"]
                expected = found.copy()
                expected["observation"] = first
            if difference := digests.first_difference(expected, found):
                slot = seat.start + envs[difference[0]]
                raise _diverged(seat, why, entry.step, f"the {difference[1]} differs", slot)
            compared += 1
    return compared


def _name(request: Any) -> str:
    kind = type(request).__name__.lower()
    return f"the call of '{printable(request.name)}'" if kind == "call" else f"a {kind}"


def _diverged(seat: Seat, why: str, step: int, what: str, slot: int | None) -> Diverged:
    text = f"{why}, but its replay diverged at step {step}: {what}. {_WAYS_OUT}"
    return seat.error(Diverged, text, step, slot)


def remote_error(seat: Seat, failure: m.Failure, when: str) -> RemoteError:
    text = f"failed {when} at step {seat.step}: {printable(failure.message, 2000)}"
    if failure.traceback:
        text += f"\n\nOn the client:\n{printable(failure.traceback, 20_000, lines=True)}"
    description = failure.error or (_MISSING_ATTRIBUTE if failure.missing_attribute else {})
    slot = None if failure.env is None else seat.start + failure.env
    plain, trusted = seat.error(RemoteError, text, seat.step, slot), seat.client.codec.trusted
    return make_error(description, trusted, str(plain), plain.client, plain.slots, plain.step)
