"""Generators that have a client repeat a script or a history, and compare what it gives."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias

import msgspec

from stepwire._errors import ClientLost, RemoteError
from stepwire._records.block_file import Block
from stepwire._records.entries import (
    Entry,
    ScriptedRequest,
    expected_records,
    with_states,
)
from stepwire._records.stretches import Stretch
from stepwire._wire import digests, sub_steps
from stepwire._wire import messages as m
from stepwire._wire.env_errors import make_error
from stepwire._wire.features import Feature
from stepwire._wording import printable
from stepwire.server._dialects.client_batch import ClientBatch, Reply
from stepwire.server._recovery.journal import entries_of
from stepwire.server._recovery.regrouping import Placed, joined, narrowed, rows
from stepwire.server._state import Seat

# It yields requests, is sent the answers, and returns how many resets and steps it has compared.
Playing: TypeAlias = Generator[m.Request, Reply, int]
Listener: TypeAlias = Callable[[Entry], None]  # it hears what the client has been asked, and gave

_replace = msgspec.structs.replace
_MISSING_ATTRIBUTE = {"classes": ["builtins:AttributeError"]}


class Mismatch(Exception):
    """A client has not given what the envs gave the first time."""

    def __init__(
        self, step: int, what: str, env: int | None = None, failure: m.Failure | None = None
    ) -> None:
        """With a `failure`, `what` names the request."""
        self.step, self.what, self.env, self.failure = step, what, env, failure


def rebuild(seat: Seat, request: m.Rebuild) -> Generator[m.Request, Reply, Reply]:
    """A failure ends the run, since the old envs have been closed by then."""
    if Feature.REBUILD not in seat.client.features:
        text = "lacks the feature 'rebuild', with which the envs to be repeated were made again."
        raise seat.error(ClientLost, text, seat.step)
    reply = yield _replace(request)
    if isinstance(reply, m.Failure):
        error = remote_error(seat, reply, "to make its envs again")
        raise ClientLost(str(error), error.client, seat.slots, seat.step)
    return reply


def _repeat(
    seat: Seat, request: Any, entry: Entry, listener: Listener | None
) -> Generator[m.Request, Reply, Reply]:
    if type(request) is m.Rebuild:
        made = yield from rebuild(seat, request)
        if listener:
            listener(entry)
        return made
    request = _replace(request, quiet=True, **({} if type(request) is m.Call else {"into": None}))
    if Feature.FINGERPRINT not in seat.client.features and type(request) is m.Reset:
        request.logbooks = None
        if entry.fingerprints:  # a client of another kind has saved the states
            request.saved_states = None
    if sub_steps.are_asked_for(request) and Feature.SUB_STEPS not in seat.client.features:
        text = "lacks the feature 'sub_steps', with which the chunks to be repeated were run."
        raise seat.error(ClientLost, text, seat.step)
    reply = yield request
    if isinstance(reply, m.Failure) and not (entry.fails or entry.read):
        raise Mismatch(entry.step, _name(request), failure=reply)
    if entry.fails and not isinstance(reply, m.Failure):
        raise Mismatch(entry.step, f"{_name(request)} that had failed succeeded")
    if listener:
        for each in [entry] if entry.read else entries_of(request, reply, entry.step, seat.size):
            listener(_replace(each, request=request) if entry.read else each)
    return reply


def play(
    seat: Seat,
    script: Iterable[ScriptedRequest],
    logbooks: Sequence[bytes | None] = (),
    checks_state: bool = False,
    listener: Listener | None = None,
) -> Playing:
    """A journal's script. Each env's logbook goes with the reset that begins its episode."""
    compared = 0
    for request, entry, envs in script:
        if type(request) is m.Reset and envs and any(logbooks):
            books = [book if env in envs else None for env, book in enumerate(logbooks)]
            request = _replace(request, logbooks=books)
        reply = yield from _repeat(seat, request, entry, listener)
        if envs and isinstance(reply, ClientBatch):
            _compare_results(request, entry, reply, envs)
            if checks_state and type(request) is m.Reset:
                _compare_fingerprints(entry, reply, envs)
            compared += 1
    return compared


def _compare_results(request: m.Request, entry: Entry, reply: ClientBatch, envs: list[int]) -> None:
    expected = expected_records(entry)[envs]
    found = digests.read_records(reply.digests, m.length_of(request))[envs]
    if type(request) is m.Reset:  # the entry may also hold the step before the reset
        first = expected["observation"]
        expected = found.copy()
        expected["observation"] = first
    if difference := digests.first_difference(expected, found):
        row, field = difference
        if field == "final observation" and sub_steps.are_asked_for(request):
            field = sub_steps.FINAL_OR_EARLIER
        raise Mismatch(entry.step, f"the {field} differs", envs[row])


def _compare_fingerprints(entry: Entry, reply: ClientBatch, envs: list[int]) -> None:
    given = {each.env: each for each in reply.fingerprints or ()}
    for expected in entry.fingerprints:
        if expected.env in envs and not expected.unseen:
            found = given.get(expected.env) or m.Fingerprint(0, unseen="none was sent")
            if found.unseen:
                what = f"its state has no fingerprint ({printable(found.unseen, 300)})"
                raise Mismatch(entry.step, what, expected.env)
            if what := differing(expected.own | expected.shared, found.own | found.shared):
                raise Mismatch(entry.step, what, expected.env)


def differing(expected: dict[str, int], found: dict[str, int]) -> str:
    """Words for the parts in which two fingerprints differ, or "" if there are none."""
    names = sorted({name for name, _ in expected.items() ^ found.items()})
    shown = ", ".join(printable(name, 100) for name in names[:5])
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return shown and f"{shown}{more} {'differs' if len(names) == 1 else 'differ'}"


def play_history(seat: Seat, blocks: Iterable[Block], listener: Listener) -> Playing:
    compared = 0
    for block in blocks:
        old, wanted = block.slots, set(block.wanted)
        is_as_it_was = old == seat.slots and len(wanted) == seat.size
        stretch = Stretch(block.data, len(old))
        for entry, has_results in stretch.entries():
            ours: Entry | None = entry
            if not is_as_it_was:
                placed = narrowed(Placed(entry, old), wanted)
                ours = placed and joined([placed], seat.slots)
            found = None
            if ours:
                reply = yield from _repeat(seat, with_states(ours, seat.size), ours, listener)
                if has_results and isinstance(reply, ClientBatch):
                    found, compared = rows([(reply.digests, seat.slots)], old), compared + 1
            if has_results:
                stretch.note_repeated(entry, found)
        if difference := stretch.first_difference([s - old.start for s in block.wanted]):
            step, env, field = difference
            raise Mismatch(step, f"the {field} differs", old[env] - seat.start)
    return compared


def _name(request: Any) -> str:
    kind = type(request).__name__.lower()
    return f"the call of '{printable(request.name)}'" if kind == "call" else f"a {kind}"


def remote_error(seat: Seat, failure: m.Failure, when: str) -> RemoteError:
    text = f"failed {when} at step {seat.step}: {printable(failure.message, 2000)}"
    if failure.traceback:
        text += f"\n\nOn the client:\n{printable(failure.traceback, 20_000, lines=True)}"
    description = failure.error or (_MISSING_ATTRIBUTE if failure.missing_attribute else {})
    slot = None if failure.env is None else seat.start + failure.env
    plain, trusted = seat.error(RemoteError, text, seat.step, slot), seat.client.codec.trusted
    error = make_error(description, trusted, str(plain), plain.client, plain.slots, plain.step)
    vars(error)["env_error"] = failure.message
    return error
