"""Whether a lost client's replacement would take the quick way, found by trying that way."""

import contextlib
from itertools import takewhile
from typing import NamedTuple

from stepwire._audit.lab.running import NotPossible, Outcome, Setting, Turn
from stepwire._audit.labs import Crashed
from stepwire._audit.report import Recovery
from stepwire._audit.runs import Runs
from stepwire._wire.messages import Fingerprint
from stepwire.server._recovery.playing import differing

_TRIES = 4
_SLOW = "The run stays exact, but a replacement takes as long as the lost client's steps took."
_MAKE_IT_QUICK = (
    "To make it quick, give the env state_dict() and load_state_dict(state), with all that "
    "outlives a reset."
)


class Outlook(NamedTuple):
    recovery: Recovery
    reason: str
    names: tuple[str, ...] = ()  # of what a replacement would lack


def episodes_to_lose(runs: Runs, suspect: int | None = None) -> list[int]:
    """The latest first, since they have the most behind them."""
    count = len(runs.all)
    spread = {max(1, 2 * (count * number // _TRIES // 2)) for number in range(1, _TRIES + 1)}
    return sorted(spread | {count, min(2, count), min(3, count), suspect or count}, reverse=True)


def outlook(runs: Runs, suspect: int | None) -> Outlook:
    """`suspect` is an episode whose results are known to depend on earlier ones."""
    if runs.description.is_batch:
        return Outlook(
            "unsupported",
            "A client that serves a vector env cannot be replayed. Use on_client_lost='truncate'.",
        )
    recorded = [_fingerprint(each) for each in runs.recorded.outcomes]
    if unseen := next((each.unseen for each in recorded if each.unseen), ""):
        return _whole(f"A fingerprint cannot show the env's state: {unseen}.")
    numbers = episodes_to_lose(runs, suspect)
    # New envs are as good as new processes, unless an env changes what belongs to its process.
    passed = 0
    if not any(each.shared for each in recorded):
        with contextlib.suppress(NotPossible, Crashed):  # some simulators start only once in one
            passed = len(list(takewhile(lambda found: not found, _replace(runs, numbers))))
    for number in numbers[passed:]:
        if found := _replace(runs, [number])[0]:
            return found
    return Outlook(
        "quick",
        "A replacement repeats only the present episode. That gave the same results and "
        f"fingerprints in all {len(numbers)} episodes that were tried.",
    )


def _replace(runs: Runs, numbers: list[int]) -> list[Outlook | None]:
    """Restore each episode to a new env, all in one new process. None is for one that passes."""
    turns = [Turn(number, on_new_env=number != numbers[0], restored=True) for number in numbers]
    outcomes = zip(numbers, runs.compare(Setting(), turns).outcomes, strict=False)
    return [_against(_fingerprint(runs.recorded.outcomes[n - 1]), each) for n, each in outcomes]


def _against(expected: Fingerprint, outcome: Outcome) -> Outlook | None:
    """What a server would hold against a replacement that had given this."""
    when = "When only the present episode is repeated"
    if found := outcome.fingerprint:
        if found.unseen:
            return _whole(f"{when}, its state has no fingerprint: {found.unseen}.")
        ours, theirs = expected.own | expected.shared, found.own | found.shared
        if words := differing(ours, theirs):
            names = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
            return _whole(f"{when}, {words}.")._replace(names=tuple(names))
    if difference := outcome.difference or outcome.error:
        return _whole(f"{when}, {str(difference).splitlines()[0]}.")
    return None


def _fingerprint(outcome: Outcome) -> Fingerprint:
    assert outcome.fingerprint
    return outcome.fingerprint


def _whole(reason: str) -> Outlook:
    advice = "" if "the global generator" in reason else f" {_MAKE_IT_QUICK}"  # which has a finding
    return Outlook("whole history", f"{reason} {_SLOW}{advice}")
