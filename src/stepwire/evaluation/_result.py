"""What an evaluation returns, and the comparison of two."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stepwire._wording import printable
from stepwire.evaluation import _intervals
from stepwire.evaluation._episodes import Outcome, Planned
from stepwire.evaluation._intervals import Interval


class Result:
    """Each list has an item for each episode, in the order of the seeds.

    An episode whose env raised has its message in `errors`, and is in no rate or mean.
    """

    seeds: list[int]
    returns: list[float]
    lengths: list[int]
    successes: list[bool | None]
    errors: list[str | None]

    def __init__(self, episodes: Iterable[tuple[Planned, Outcome]]) -> None:
        self._episodes = list(episodes)
        outcomes = [outcome for _, outcome in self._episodes]
        self.seeds = [planned.seed for planned, _ in self._episodes]
        self.returns = [each.reward for each in outcomes]
        self.lengths = [each.length for each in outcomes]
        self.successes = [each.success for each in outcomes]
        self.errors = [each.error or None for each in outcomes]
        self._scored = [each for each in outcomes if not each.error]
        self._succeeded = self.successes.count(True)
        self._tells = any(each is not None for each in self.successes)

    def __len__(self) -> int:
        return len(self._episodes)

    @property
    def success_rate(self) -> float | None:
        """The share of episodes in which an info reported success. None if no info spoke of it."""
        return self._succeeded / len(self._scored) if self._tells else None

    @property
    def success_interval(self) -> Interval | None:
        return _intervals.of_a_rate(self._succeeded, len(self._scored)) if self._tells else None

    @property
    def mean_return(self) -> float:
        return _mean([each.reward for each in self._scored])

    @property
    def return_interval(self) -> Interval:
        return _intervals.of_a_mean([each.reward for each in self._scored])

    @property
    def tasks(self) -> dict[str, "Result"]:
        """The episodes of each task, as a result of their own."""
        grouped: dict[str, list[tuple[Planned, Outcome]]] = {}
        for planned, outcome in self._episodes:
            grouped.setdefault(planned.task, []).append((planned, outcome))
        tasks = {task: Result(episodes) for task, episodes in grouped.items()}
        for each in tasks.values():  # an env may speak of success only when there is one
            each._tells = self._tells and bool(each._scored)
        return tasks

    def __repr__(self) -> str:
        return f"<Result of {self._summary()}>"

    def __str__(self) -> str:
        tasks = self.tasks
        lines = [f"  {printable(name, 200)}: {each._summary()}" for name, each in tasks.items()]
        return "\n".join([self._summary(), *(lines if len(tasks) > 1 else ())])

    def _summary(self) -> str:
        parts = [_counted(len(self), "episode")]
        if interval := self.success_interval:
            parts.append(f"success {self.success_rate:.1%} {_span(interval, '.1%')}")
        if self._scored:
            parts.append(f"return {self.mean_return:.5g} {_span(self.return_interval, '.5g')}")
        if errors := len(self) - len(self._scored):
            parts.append(f"{_counted(errors, 'error')} left out")
        return ", ".join(parts)


class Comparison(NamedTuple):
    """The first result less the second, over the `pairs` episodes that had an error in neither."""

    pairs: int
    success_difference: float | None
    success_interval: Interval | None
    return_difference: float
    return_interval: Interval

    def __str__(self) -> str:
        parts = [_counted(self.pairs, "pair")]
        if interval := self.success_interval:
            parts.append(f"success {self.success_difference:+.1%} {_span(interval, '+.1%')}")
        parts.append(f"return {self.return_difference:+.5g} {_span(self.return_interval, '+.5g')}")
        return ", ".join(parts)


def compare(a: Result, b: Result) -> Comparison:
    """How much better `a` has done than `b` on the same episodes, which may be in any order."""
    if not isinstance(a, Result) or not isinstance(b, Result):
        raise TypeError(
            "compare takes two results of evaluate. For the result in a finished results file, "
            "call evaluate with that file again, which runs nothing."
        )
    first, second = _by_episode(a), _by_episode(b)
    if unpaired := sorted(first.keys() ^ second.keys()):
        raise ValueError(
            f"The results are not of the same episodes: {_counted(len(unpaired), 'episode')}, such "
            f"as one with the seed {unpaired[0][0]}, cannot be paired. Evaluate both policies with "
            "the same seeds and options."
        )
    pairs = [(first[k], second[k]) for k in first if not (first[k].error or second[k].error)]
    if not pairs:
        raise ValueError("No episode has run without an error in both results.")
    gains = [ours.reward - theirs.reward for ours, theirs in pairs]
    rate, interval = None, None
    if a._tells or b._tells:
        wins = Counter(bool(ours.success) - bool(theirs.success) for ours, theirs in pairs)
        rate = (wins[1] - wins[-1]) / len(pairs)
        interval = _intervals.of_paired_rates(wins[1], wins[-1], len(pairs))
    return Comparison(len(pairs), rate, interval, _mean(gains), _intervals.of_a_mean(gains))


def _by_episode(result: Result) -> dict[tuple[int, str, int], Outcome]:
    """An episode that is run several times is paired by its turn."""
    turns, found = Counter[tuple[int, str]](), {}
    for planned, outcome in result._episodes:
        key = planned.seed, planned.options_digest
        found[(*key, turns[key])] = outcome
        turns[key] += 1
    return found


def _mean(values: Sequence[float]) -> float:
    with np.errstate(invalid="ignore"):  # a return may be infinite
        return float(np.mean(values)) if values else math.nan


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def _span(interval: Interval, style: str) -> str:
    return f"({interval[0]:{style}} to {interval[1]:{style}})"
