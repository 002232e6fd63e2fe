"""The probes. Each changes one thing that should not matter, so a difference shows its cause."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from stepwire._audit import findings, recovery
from stepwire._audit.lab.attributes import Attribute
from stepwire._audit.lab.running import Difference, NotPossible, Setting, Turn
from stepwire._audit.lab.watching import CLOCK
from stepwire._audit.labs import Crashed
from stepwire._audit.report import Finding, Report
from stepwire._audit.runs import NO_CLUES, Clues, Result, Runs
from stepwire._errors import BridgeError

# A set of two items has the same order under every other hash seed or so.
_HASH_SEEDS = range(2, 8)
_IN_FULL = 2  # of those, how many get all episodes
_MOST_NEW_ENVS = 30  # since some take long to make
_UNSEEN_MODES = "rgb_array", "ansi"  # of rendering, which open no window

_AGAIN = "a second process"
_HASHES = f"{len(_HASH_SEEDS)} other values of PYTHONHASHSEED, which change the order of sets"
_GENERATORS = "other states of the global generators, on which it never drew"
_USED = "new envs against used ones, with the episodes in another order"
_NEIGHBOUR = "a second env that is stepped in turn in the same process"
_RENDER = "render() between steps"
_CALLER = "this process against a client"


class _Unrepeatable(Exception):
    """The env differs from run to run by itself, so no probe could tell anything more."""


class Probes:
    """It owns the report, and what the earlier probes have told the later ones."""

    def __init__(self, runs: Runs, report: Report, has_script: bool) -> None:
        self._runs, self._report, self._has_script = runs, report, has_script
        self._calls: dict[str, list[str]] = {}
        self._uses_generators = False  # the global ones
        self._held: dict[str, Attribute] = {}  # by the env, at the end of a second run
        self._infos_repeat = True

    def expected_steps(self) -> int:
        runs = self._runs
        lost = [Turn(number) for number in recovery.episodes_to_lose(runs)]
        briefly = len(_HASH_SEEDS) - _IN_FULL + 3 + 2 * self._has_script
        return runs.steps_of(runs.all * (2 + _IN_FULL) + runs.brief * briefly + lost)

    def run(self) -> None:
        report = self._report
        try:
            self._second_process()
            self._global_generators()
            self._hash_seeds()
            self._other_seeds()
            self._state_across_resets()
            self._neighbour()
            self._render()
            self._unreached_draws()
            self._callers_process()
        except _Unrepeatable:
            report.not_tried.append("the other probes, which need an env that repeats itself")
            report.reusable, report.recovery = False, "diverges"
            report.recovery_reason = (
                "A replacement would not give the same results, so the run would stop. Until the "
                "env repeats itself, use on_client_lost='truncate'."
            )

    def _differs(self, setting: Setting, turns: Sequence[Turn]) -> Result | None:
        """The result, if the setting makes a difference."""
        return self._confirmed(self._runs.compare(setting, turns))

    def _confirmed(self, result: Result) -> Result | None:
        if result.difference and not self._runs.repeats(result):
            raise self._stop(findings.unrepeatable(*self._traced(result), self._calls))
        return result if result.difference else None

    def _traced(self, result: Result) -> tuple[Difference, Clues]:
        assert result.difference
        return result.difference, self._runs.clues(result.run, result.difference.place)

    def _stop(self, finding: Finding) -> _Unrepeatable:
        self._report.findings.append(finding)
        return _Unrepeatable()

    def _conclude(
        self, probe: str, result: Result | None, word: Callable[[Difference, Clues], Finding]
    ) -> None:
        if result:
            self._report.findings.append(word(*self._traced(result)))
        else:
            self._report.tried.append(probe)

    @contextlib.contextmanager
    def _if_possible(self, probe: str) -> Iterator[None]:
        try:
            yield
        except (NotPossible, Crashed) as error:
            self._report.not_tried.append(f"{probe}. {str(error).splitlines()[0]}")

    def _second_process(self) -> None:
        runs, report = self._runs, self._report
        twin = runs.compare(Setting(watches_calls=True), runs.all, with_ending=True)
        assert twin.ending and runs.recorded.ending
        self._calls, self._held = twin.ending.calls, twin.ending.attributes
        if twin.difference:
            raise self._stop(findings.unrepeatable(*self._traced(twin), self._calls))
        ours, theirs = self._held, runs.recorded.ending.attributes
        runs.noise = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
        report.tried.append(_AGAIN)
        if CLOCK in self._calls:
            self._clocks()
        both = sorted(runs.noise & ours.keys() & theirs.keys())
        if names := [n for n in both if ours[n].is_generator and theirs[n].is_generator]:
            report.findings.append(findings.unseeded_generators(names))
        if twin.of_info:
            self._infos_repeat = False
            report.findings.append(findings.info(twin.of_info, on_a_used_env=False))

    def _clocks(self) -> None:
        """Two quick runs can meet the same second, or both stay within a time limit."""
        calls = self._calls[CLOCK]
        probe = f"clocks that run ahead, since it calls {calls[0]}"
        with self._if_possible(probe):
            result = self._runs.compare(Setting(races_clocks=True), self._runs.all)
            if error := result.outcomes[-1].error:  # as it does if it waits with a time limit
                raise NotPossible(f"The env {error.words}")
            if result.difference:
                raise self._stop(findings.clock(*self._traced(result), calls))
            self._report.tried.append(probe)

    def _global_generators(self) -> None:
        runs, draw = self._runs, self._runs.recorded.draw
        when = "With the global generators in another state"
        result = self._differs(Setting(generators_seed=2), runs.all if draw else runs.brief)
        if draw and not result and not runs.description.is_batch:  # it may seed them itself
            when = "With a second env stepped in turn"
            with contextlib.suppress(NotPossible, Crashed):
                result = self._differs(Setting(has_neighbour=True), runs.all)
        if not (draw or result):
            self._report.tried.append(_GENERATORS)
            return
        self._uses_generators = True
        difference, clues = self._traced(result) if result else (None, NO_CLUES)
        if draw:  # the line is found where it first draws, which may be before any difference
            clues = clues._replace(draws=runs.draws(draw[0]))
        self._report.findings.append(findings.global_generator(draw, when, difference, clues))

    def _hash_seeds(self) -> None:
        """`Local` gives clients the script's values, among them any that an import has ordered."""
        runs, alone = self._runs, Setting(module_values=False)
        try:
            own = runs.compare(alone, runs.brief) if self._has_script else None
        except (BridgeError, Crashed):  # it cannot be loaded or made without them
            result = self._with_other_hashes(Setting())
        else:
            if not own or not own.difference:
                result = self._with_other_hashes(alone)
            elif not runs.repeats(own):
                self._report.findings.append(findings.import_time(*self._traced(own)))
                return
            else:
                result = self._with_other_hashes(Setting()) or self._unlike(own)
        self._conclude(_HASHES, result, partial(findings.hash_order, calls=self._calls))

    def _with_other_hashes(self, setting: Setting) -> Result | None:
        for seed in _HASH_SEEDS:
            turns = self._runs.all if seed in _HASH_SEEDS[:_IN_FULL] else self._runs.brief
            if result := self._differs(replace(setting, hash_seed=seed), turns):
                return result
        return None

    def _unlike(self, own: Result) -> Result | None:
        """`own` differs from the recorded run. Returns it if other hashes change how it does."""
        for seed in _HASH_SEEDS:
            other = self._runs.compare(replace(own.run.setting, hash_seed=seed), own.run.turns)
            if other.difference != own.difference:
                return own
        return None

    def _other_seeds(self) -> None:
        result = self._runs.compare(Setting(other_seeds=True), self._runs.all, with_ending=True)
        if result.ending and not result.difference:
            held = result.ending.attributes
            same = [
                n for n, each in held.items() if each.is_generator and each == self._held.get(n)
            ]
            self._report.findings.append(
                findings.ignored_seed((len(self._runs.all) + 1) // 2, same)
            )

    def _state_across_resets(self) -> None:
        runs, report, used = self._runs, self._report, None
        if self._uses_generators:
            report.not_tried.append(f"{_USED}, since a global generator outlives any reset")
        else:
            try:
                result = runs.compare(Setting(), self._backwards(_MOST_NEW_ENVS))
            except (NotPossible, Crashed):  # some simulators start only once in a process
                result = runs.compare(Setting(), self._backwards(1))
            used = self._confirmed(result)
            if result.of_info and self._infos_repeat and not used:
                report.findings.append(findings.info(result.of_info, on_a_used_env=True))
        suspect = used.difference.place.episode if used and used.difference else None
        outlook = recovery.outlook(runs, suspect)
        report.recovery, report.recovery_reason = outlook.recovery, outlook.reason
        if not self._uses_generators:
            is_saved, report.reusable = outlook.recovery == "quick", not used
            self._conclude(_USED, used, partial(findings.hidden_state, is_saved=is_saved))
            if outlook.names and not used:
                report.findings.append(findings.lasting_state(outlook.names))

    def _backwards(self, new_envs: int) -> list[Turn]:
        """The last trial comes first, in a new process, and the next ones each get a new env."""
        turns = self._runs.all
        trials = [turns[first : first + 2] for first in range(0, len(turns), 2)][::-1]
        for trial in trials[1:new_envs]:
            trial[0] = replace(trial[0], on_new_env=True)
        # The first trial has only ever had a new env, so it comes once more.
        return [turn for trial in trials for turn in trial] + turns[:2]

    def _neighbour(self) -> None:
        if self._uses_generators or self._runs.description.is_batch:  # a client has only one batch
            return
        with self._if_possible(_NEIGHBOUR):
            result = self._differs(Setting(has_neighbour=True), self._runs.brief)
            self._conclude(_NEIGHBOUR, result, findings.shared_state)

    def _render(self) -> None:
        made = self._runs.description
        if made.render_mode == "human":
            self._report.not_tried.append(f"{_RENDER}, since its steps render by themselves")
            return
        modes = [mode for mode in _UNSEEN_MODES if mode in made.render_modes]
        with self._if_possible(_RENDER):
            result = self._rendered(modes[0] if modes and not made.render_mode else None)
            self._uses_generators |= bool(result.draw)
            if self._confirmed(result):
                self._report.findings.append(findings.render(*self._traced(result), result.draw))
            elif result.draw:
                self._report.findings.append(findings.render(None, NO_CLUES, result.draw))
            elif result.render_mode:
                self._report.tried.append(_RENDER)
            else:  # so its render() may have had nothing to do
                raise NotPossible("It has no render_mode, and could not be made with one.")

    def _rendered(self, mode: str | None) -> Result:
        """With that `render_mode` for the factory, unless it takes none."""
        try:
            return self._runs.compare(Setting(renders=True, render_mode=mode), self._runs.brief)
        except NotPossible as error:
            if not mode or "keyword argument 'render_mode'" not in str(error):
                raise
        return self._rendered(None)

    def _unreached_draws(self) -> None:
        """Random actions do not reach every branch."""
        ending, found = self._runs.recorded.ending, self._report.findings
        if ending and ending.written_draws and not self._uses_generators:
            found.append(findings.written_draws(ending.written_draws))

    def _callers_process(self) -> None:
        """It comes last, and only for an env that was seen to leave a process as it is."""
        if not self._has_script or not self._report.passed:
            return
        outcomes = self._runs.recorded.outcomes
        if any(each.fingerprint and each.fingerprint.shared for each in outcomes):
            self._report.not_tried.append(
                f"{_CALLER}, since the env changes its classes or modules"
            )
            return
        with self._if_possible(_CALLER):
            result = self._runs.compare(Setting(is_callers=True), self._runs.brief)
            self._conclude(_CALLER, result if result.difference else None, findings.callers_state)
