"""A lab: one run of the env under audit, which is recorded or compared with the recorded one."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

import stepwire
from stepwire._audit.lab.attributes import Attribute, attributes_of
from stepwire._audit.lab.drivers import BatchDriver, Driver, RandomPolicy, driver_of
from stepwire._audit.lab.fields import contrast, differing_field, digests_of, fields_of, shown
from stepwire._audit.lab.habits import Habits
from stepwire._audit.lab.tape import Episode, Tape
from stepwire._audit.lab.watching import (
    Calls,
    Draws,
    RacingClocks,
    changed_generator,
    written_draws,
)
from stepwire._audit.report import Finding, Place
from stepwire._client.apis.inspecting import attribute
from stepwire._client.fingerprints.shared import generator_states
from stepwire._client.fingerprints.taking import Fingerprinter
from stepwire._client.making import Factory, Origin, close_envs
from stepwire._client.saving.saved_state import SavedState
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire.values import Codec

_CODEC = Codec(trusted=True)  # as between `Local` and its clients
_EVERY_FRAME, _THEN_EVERY = 200, 20  # since rendering is slow
_OTHER_SEEDS = 1_000_003


@dataclass(frozen=True)
class Subject:
    """The env under audit."""

    source: str | Factory
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Setting:
    """How a run differs from the recorded one, which has all the defaults."""

    hash_seed: int = 1
    generators_seed: int = 1  # of the global ones
    module_values: bool = True  # its process is given the script's, if there is a script
    is_callers: bool = False  # it is in the process that has asked for the audit
    watches_calls: bool = False
    finds_draws: bool = False
    races_clocks: bool = False
    other_seeds: bool = False
    has_neighbour: bool = False  # a second env, which is stepped in turn with it
    renders: bool = False
    render_mode: str | None = None  # for the factory


@dataclass(frozen=True)
class Turn:
    """One episode of a run."""

    episode: int  # from 1
    on_new_env: bool = False
    restored: bool = False  # the env first gets the saved state, as a replacement's does


@dataclass(frozen=True)
class Difference:
    place: Place
    field: str
    words: str  # that follow the field's name
    size: float | None = None

    def __str__(self) -> str:
        return f"at {self.place}, the {self.field} {self.words}"


@dataclass
class Outcome:
    """Of one episode."""

    steps: int = 0
    difference: Difference | None = None
    of_info: Difference | None = None
    error: Difference | None = None  # the env has raised, and the words hold the traceback
    draw: tuple[Place, str] | None = None  # its first on a global generator, and whose that is
    fingerprint: m.Fingerprint | None = None
    looks: list[dict[str, Attribute]] = field(default_factory=list)


@dataclass(frozen=True)
class Description:
    name: str
    is_batch: bool
    render_mode: str | None
    render_modes: list[str]


@dataclass(frozen=True)
class Ending:
    """What a whole run has shown."""

    attributes: dict[str, Attribute]
    habits: list[Finding]
    calls: dict[str, list[str]]
    draws: dict[str, str]
    written_draws: list[str]  # in its code, whether or not they were reached


class NotPossible(BridgeError):
    """The env cannot be run with this setting."""


@contextlib.contextmanager
def _needed(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotPossible(_trouble(error, what)) from None


def _trouble(error: Exception, what: str) -> str:
    """With the lines of the traceback that are the env's."""
    if isinstance(error, BridgeError):
        return f"{what} failed: {error}"
    ours = Path(stepwire.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([f for f in frames if ours not in Path(f.filename).parents][-3:])
    raised = f"{type(error).__name__}: {error}".removesuffix(": ")
    return f"{what} failed with {raised}\n{''.join(lines)}".strip()


class Lab:
    """It owns the env, and all that watches it."""

    def __init__(self, subject: Subject, setting: Setting, folder: str) -> None:
        self._setting, self._tape = setting, Tape(folder)
        mode = {"render_mode": setting.render_mode} if setting.render_mode else {}
        self._origin = Origin(subject.source, {**subject.kwargs, **mode}, 0)
        self._calls, self._draws = Calls(), Draws()
        self._watching: Callable[[], Any] = contextlib.nullcontext
        if setting.watches_calls or setting.races_clocks:
            self._watching = (RacingClocks() if setting.races_clocks else self._calls).watching
        self._envs: list[Any] = []  # that are open
        self._habits: Habits | None = None
        self._neighbour: Driver | None = None
        self._frames = 0
        self._place = Place(0, 0, None)

    def begin(self) -> Description:
        with _needed("Making it"), self._finding_draws():
            self._make()
        env = self._driver.env
        if self._setting.has_neighbour:
            with _needed("Making a second one"):
                self._neighbour = driver_of([self._origin.make_again(env, 0, 1)])
                self._envs.append(self._neighbour.env)
                self._neighbours_policy = RandomPolicy(self._neighbour)
        return Description(
            getattr(attribute(env, "spec"), "id", type(getattr(env, "unwrapped", env)).__name__),
            isinstance(self._driver, BatchDriver),
            attribute(env, "render_mode"),
            list((attribute(env, "metadata") or {}).get("render_modes", ())),
        )

    def _make(self) -> None:
        self.close()
        with self._watching():
            self._driver = driver_of(self._origin.make(None))
        env = self._driver.env
        self._envs.append(env)
        self._saved = SavedState(env, leads=True)
        self._fingerprinter = Fingerprinter(0, env, self._saved, self._origin.shared, alone=True)
        self._as_made = self._fingerprinter.values() if self._setting.finds_draws else {}

    def _finding_draws(self) -> contextlib.AbstractContextManager[None]:
        return self._draws.watching() if self._setting.finds_draws else contextlib.nullcontext()

    def record(self, number: int, seed: int | None, most_steps: int, keeps: float) -> Outcome:
        """Live a new episode with random actions, as a client does that may be lost."""
        if not self._habits:
            self._habits = Habits(self._driver, self._fingerprinter.values)
            with _needed("Sampling its action space"):
                self._policy = RandomPolicy(self._driver)
                self._policy.actions([None] * len(self._driver.roles))
        episode, outcome, driver = Episode(seed), Outcome(), self._driver
        with self._noting_errors(outcome):
            for step in range(most_steps + 1):
                self._place = Place(number, step, seed)
                if step:
                    actions = self._policy.actions(self._masks, keeps)
                    episode.actions.append(cloudpickle.dumps(actions))
                with self._noting_draws(outcome):
                    if step:
                        self._step(episode.actions[-1])
                    else:
                        self._reset(seed, episode)
                fields = fields_of(driver)
                episode.digests.append(digests_of(fields))
                episode.places.append(self._tape.keep(fields))
                self._habits.look(self._place)
                outcome.steps = step
                if driver.is_over:
                    break
            self._tape.write(number, episode)
        outcome.fingerprint = episode.fingerprint
        return outcome

    def repeat(self, turn: Turn) -> Outcome:
        """Live a recorded episode again, up to the first result that differs."""
        episode, outcome = self._tape.read(turn.episode), Outcome()
        with self._noting_errors(outcome):
            for step in self._live(turn, episode, outcome):
                fields = fields_of(self._driver)
                if (digests := digests_of(fields)) == episode.digests[step]:
                    continue
                if name := differing_field(digests, episode.digests[step], of_info=False):
                    outcome.difference = self._difference(episode, name, fields)
                    break
                if not outcome.of_info:
                    name = differing_field(digests, episode.digests[step], of_info=True)
                    outcome.of_info = self._difference(episode, name, fields)
        return outcome

    def inspect(self, turn: Turn, last: int | None) -> Outcome:
        """Live it again and compare nothing, but look at the env after its reset.

        With `last` it ends at that step, and also looks before and after that.
        """
        episode, outcome = self._tape.read(turn.episode), Outcome()

        def look() -> None:
            outcome.looks.append(attributes_of(self._fingerprinter, self._as_made))

        with self._noting_errors(outcome):
            if last == 0:
                look()
            steps = self._live(turn, episode, outcome)
            for step in range(len(episode.digests) if last is None else last + 1):
                if step and step == last:
                    look()
                with self._finding_draws() if step == last else contextlib.nullcontext():
                    if next(steps, None) is None:
                        break
                if step in (0, last):
                    look()
        return outcome

    def _live(self, turn: Turn, episode: Episode, outcome: Outcome) -> Iterator[int]:
        """Gives 0 after the reset, and then the number of each step that has been taken."""
        seed = episode.seed
        self._place = Place(turn.episode, 0, seed)
        if turn.on_new_env:
            with _needed("Making it again"):
                self._make()
        if seed is not None and self._setting.other_seeds:
            seed += _OTHER_SEEDS
        for step in range(len(episode.digests)):
            self._place = self._place._replace(step=step)
            if step:
                self._step(episode.actions[step - 1])
            elif turn.restored:
                outcome.fingerprint = self._restore(turn.episode, episode)
            else:
                self._reset(seed)
            outcome.steps = step
            yield step
            self._disturb(outcome)
            if self._driver.is_over:
                return

    def _reset(self, seed: int | None, saving_to: Episode | None = None) -> None:
        """An automatic reset has no seed."""
        arguments = {} if seed is None else {"seed": seed}
        if saving_to and not isinstance(self._driver, BatchDriver):
            saving_to.saved_state = m.to_msgpack(_CODEC.pack(self._saved.save()))
            reset = self._driver.reset
            _, saving_to.fingerprint = self._fingerprinter.across(reset, arguments)
            saving_to.logbook, self._saved.logbook.unsent = self._saved.logbook.unsent, b""
        else:
            with self._watching():
                self._driver.reset(**arguments)
        self._masks = _masks_of(self._driver)

    def _restore(self, number: int, episode: Episode) -> m.Fingerprint | None:
        if logbook := b"".join(self._tape.read(each).logbook for each in range(1, number + 1)):
            self._saved.logbook.restore(logbook)
        self._saved.restore(_CODEC.unpack(m.ANYTHING.decode(episode.saved_state)))
        self._reset(episode.seed, again := Episode(episode.seed))
        return again.fingerprint

    def _step(self, actions: bytes) -> None:
        given = pickle.loads(actions)
        with self._watching():
            self._driver.step(given)
        if not self._driver.is_over:
            self._masks = _masks_of(self._driver)

    def _disturb(self, outcome: Outcome) -> None:
        """What the setting does between two steps."""
        if self._setting.renders:
            self._frames += 1
            is_an_end = not self._place.step or self._driver.is_over
            if self._frames <= _EVERY_FRAME or not self._frames % _THEN_EVERY or is_an_end:
                with _needed("render()"), self._noting_draws(outcome):
                    self._driver.env.render()
        if neighbour := self._neighbour:
            if not self._place.step or neighbour.is_over:
                neighbour.reset(seed=_OTHER_SEEDS + self._place.episode + self._place.step)
            neighbour.step(self._neighbours_policy.actions(_masks_of(neighbour)))

    @contextlib.contextmanager
    def _noting_draws(self, outcome: Outcome) -> Iterator[None]:
        before = {} if outcome.draw else generator_states()
        yield
        if before and (name := changed_generator(before, generator_states())):
            outcome.draw = self._place, name

    @contextlib.contextmanager
    def _noting_errors(self, outcome: Outcome) -> Iterator[None]:
        try:
            yield
        except NotPossible:
            raise
        except Exception as error:
            outcome.error = Difference(self._place, "env", _trouble(error, "has"))

    def _difference(self, episode: Episode, name: str, fields: dict[str, Any]) -> Difference:
        if not (kept := episode.places[self._place.step]):
            return Difference(self._place, name, "differs")
        found = shown(fields[name]) if name in fields else None
        return Difference(self._place, name, *contrast(found, self._tape.values_at(kept).get(name)))

    def end(self) -> Ending:
        habits = self._habits.findings if self._habits else {}
        if "final" in habits:
            habits.pop("reuse", None)
        attributes = attributes_of(self._fingerprinter, self._as_made)
        written = written_draws(self._fingerprinter.values().values())
        found = self._calls.found, self._draws.found, written
        return Ending(attributes, list(habits.values()), *found)

    def close(self) -> None:
        envs, self._envs = self._envs, []
        with _needed("close()"):
            close_envs(envs)


def _masks_of(driver: Driver) -> list[Any]:
    """Every run asks for them, in case that changes the env."""
    return list(map(driver.mask, range(len(driver.roles))))
