"""Records an env's episodes once, has them lived again in other ways, and traces a difference."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stepwire._audit.lab.attributes import Attribute
from stepwire._audit.lab.running import (
    Description,
    Difference,
    Ending,
    NotPossible,
    Outcome,
    Setting,
    Turn,
)
from stepwire._audit.labs import Crashed, Labs
from stepwire._audit.report import Place
from stepwire._progress import progress_bar

# By default, episodes go on until there are enough of both them and their steps.
_FEWEST_EPISODES, _FEWEST_STEPS, _MOST_EPISODES = 10, 10_000, 1000
_BRIEF_STEPS = 1000
# Trials take turns in how often an action is the last one again.
_KEEPS = 0.0, 0.9, 0.0
_CUT_EVERY, _CUT_AT = 3, 5  # every third trial is left a few steps into its second episode


class Run(NamedTuple):
    setting: Setting
    turns: Sequence[Turn]


@dataclass
class Result:
    """Of a run, which ends with its first difference."""

    run: Run
    outcomes: list[Outcome] = field(default_factory=list)
    ending: Ending | None = None
    render_mode: str | None = None  # that its env had

    @property
    def difference(self) -> Difference | None:
        return self.outcomes[-1].difference or self.outcomes[-1].error

    @property
    def of_info(self) -> Difference | None:
        return next((each.of_info for each in self.outcomes if each.of_info), None)

    @property
    def draw(self) -> tuple[Place, str] | None:
        return next((each.draw for each in self.outcomes if each.draw), None)


class Clues(NamedTuple):
    """What two runs held on their way to a difference."""

    looks: list[dict[str, tuple[Attribute, Attribute]]]  # at each, the attributes that differed
    held: dict[str, Attribute]  # all that the recorded run held at the first
    draws: dict[str, str]  # by module, a line that used its global generator


NO_CLUES = Clues([], {}, {})


class Runs:
    """It owns the recorded run, which is made of *trials*.

    A trial is a seeded episode and one that begins with no seed, as most of a trainer's do.
    """

    description: Description
    recorded: Result

    def __init__(self, labs: Labs) -> None:
        self._labs = labs
        self._advance: Callable[[int], None] = lambda _: None
        self.noise: set[str] = set()  # attributes that differ between runs that are the same

    def record(self, episodes: int | None, most_steps: int) -> None:
        turns: list[Turn] = []
        self.recorded = Result(Run(Setting(), turns))
        expected = episodes * most_steps if episodes else _FEWEST_STEPS
        with self.progress("Recording", expected), self._labs.open(Setting()) as lab:
            self.description = lab.begin()
            while not self._is_enough(episodes):
                trial, is_second = divmod(len(turns), 2)
                is_cut = is_second and trial % _CUT_EVERY == 1
                turns.append(Turn(len(turns) + 1))
                limit = min(most_steps, _CUT_AT) if is_cut else most_steps
                seed, keeps = None if is_second else trial, _KEEPS[trial % len(_KEEPS)]
                self.recorded.outcomes.append(outcome := lab.record(len(turns), seed, limit, keeps))
                self._advance(outcome.steps)
                if outcome.error:
                    break
            self.recorded.ending = lab.end()

    def _is_enough(self, episodes: int | None) -> bool:
        count = len(self.recorded.outcomes)
        if episodes:
            return count == episodes
        is_enough = count >= _FEWEST_EPISODES and self.steps_of(self.all) >= _FEWEST_STEPS
        return not count % 2 and (is_enough or count == _MOST_EPISODES)

    @property
    def all(self) -> list[Turn]:
        return list(self.recorded.run.turns)

    @property
    def brief(self) -> list[Turn]:
        """The first few trials, for a probe that is slow, or is one of many."""
        count = 2
        while count < len(self.all) and self.steps_of(self.all[:count]) < _BRIEF_STEPS:
            count += 2
        return self.all[:count]

    def steps_of(self, turns: Sequence[Turn]) -> int:
        return sum(self.recorded.outcomes[turn.episode - 1].steps for turn in turns)

    @contextlib.contextmanager
    def progress(self, title: str, expected: int) -> Iterator[None]:
        """A finding takes more steps than were expected, and the bar then waits at its end."""
        done = 0
        with progress_bar(title, expected) as reached:

            def advance(steps: int) -> None:
                nonlocal done
                reached(done := min(done + steps, expected))

            self._advance = advance
            yield

    def compare(self, setting: Setting, turns: Sequence[Turn], with_ending: bool = False) -> Result:
        """It raises `NotPossible` or `Crashed`."""
        result = Result(Run(setting, turns))
        with self._labs.open(setting) as lab:
            result.render_mode = lab.begin().render_mode
            for turn in turns:
                result.outcomes.append(outcome := lab.repeat(turn))
                self._advance(outcome.steps)
                if result.difference:
                    break
            if with_ending:
                result.ending = lab.end()
        return result

    def repeats(self, result: Result) -> bool:
        """Whether its difference comes again, as it must if the run's setting has caused it."""
        return self.compare(*result.run).difference == result.difference

    def clues(self, run: Run, place: Place) -> Clues:
        """From living both that run and the recorded one again, up to the place."""
        try:
            theirs, _ = self._inspect(self.recorded.run, place)
            ours, draws = self._inspect(run, place)
        except (NotPossible, Crashed):  # the difference stands without its cause
            return NO_CLUES
        looks = [self._differing(*pair) for pair in zip(ours, theirs, strict=False)]
        return Clues(looks, theirs[0] if theirs else {}, draws)

    def draws(self, place: Place) -> dict[str, str]:
        """By module, the line that used its global generator at that place of the recorded run."""
        return self._inspect(self.recorded.run, place)[1]

    def _inspect(self, run: Run, place: Place) -> tuple[list[dict[str, Attribute]], dict[str, str]]:
        """The looks of the place's trial, and the lines that have used global generators."""
        looks = []
        with self._labs.open(replace(run.setting, watches_calls=False, finds_draws=True)) as lab:
            lab.begin()
            for turn in run.turns:
                if turn.episode == place.episode:
                    looks += lab.inspect(turn, place.step).looks
                    break
                if turn.episode == place.episode - 1 and place.seed is None:
                    looks += lab.inspect(turn, None).looks
                else:
                    lab.repeat(turn)
            return looks, lab.end().draws

    def _differing(
        self, ours: dict[str, Attribute], theirs: dict[str, Attribute]
    ) -> dict[str, tuple[Attribute, Attribute]]:
        absent = Attribute(None, "absent", False, False, False)
        pairs = {name: (ours.get(name, absent), theirs.get(name, absent)) for name in ours | theirs}
        return {
            name: (one, other)
            for name, (one, other) in pairs.items()
            if one.digest != other.digest and name not in self.noise
        }
