"""Lives episodes of a recording again, the quickest way whose results pass the check."""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

from stepwire import _compat
from stepwire._client.making import EnvSource
from stepwire._client.saving import global_generators
from stepwire._client.serving.own_generators import OwnGenerators
from stepwire._errors import Diverged
from stepwire._progress import progress_bar
from stepwire._recordings.episodes import EpisodeFinder, RecordedEpisode, episodes_of
from stepwire._recordings.file import RecordingFile
from stepwire._recordings.repeating import Maker, RepeatedEnv
from stepwire._records.recording_format import Asked, Client
from stepwire._wire import messages as m
from stepwire._wording import name_slots, printable


class Take(Protocol):
    """What is kept of one episode while it is lived. Either `finish` or `discard` ends it."""

    def add_action(self, step: int, action: Any) -> None:
        """A chunk may take an env on past the step with which its episode ends."""

    def add_result(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None: ...
    def finish(self, episode: RecordedEpisode) -> Any: ...
    def discard(self) -> None: ...


class Purpose(NamedTuple):
    """What episodes are lived for."""

    # From the env, the episode if it was chosen, the reset's arguments and its observation.
    new_take: Callable[[RepeatedEnv, Any, Mapping[str, Any], Any], Take]
    may_skip: bool  # other episodes, which is exact only if a take keeps nothing that is unchecked
    of_whole_envs: bool = False  # an env with agents has one take, which follows its first slot


class _Way(NamedTuple):
    firsts: tuple[int, ...]  # the first slot of each env that takes part
    skips: bool  # whether they leave out the episodes that nobody wants


class _Task(NamedTuple):
    """The work in one client's slots."""

    slots: range
    # By the slot of its take and its start, each that is left. None stands for all.
    chosen: dict[tuple[int, int], RecordedEpisode] | None
    last_step: int


class Living:
    """It chooses the way for each client's slots."""

    def __init__(
        self,
        file: RecordingFile,
        env: EnvSource,
        kwargs: Mapping[str, Any],
        trust: bool,
        purpose: Purpose,
    ) -> None:
        self.file, self.trust, self.purpose = file, trust, purpose
        self.maker, self.size = Maker(env, kwargs, file.header), file.header.slots_per_env

    def slot_of_take(self, slot: int) -> int:
        return slot - slot % self.size if self.purpose.of_whole_envs else slot

    def live(self, episodes: Collection[RecordedEpisode] | None) -> Generator[Any, None, None]:
        """What each take finishes with, client by client. None stands for all episodes."""
        first, last_step = 0, 0
        if episodes is None:
            last_step = max((each.step for each in episodes_of(self.file)), default=0)
        for client in self.file.header.clients:
            task = _Task(range(first, first := first + client.num_envs), None, last_step)
            if episodes is not None:
                own = [each for each in episodes if each.slot in task.slots]
                chosen = {(self.slot_of_take(each.slot), each.start): each for each in own}
                task = _Task(task.slots, chosen, max((each.step for each in own), default=0))
            if task.last_step:
                yield from _with_own_generators(self._try_each_way(task, client))

    def _try_each_way(self, task: _Task, client: Client) -> Generator[Any, None, None]:
        ways = [_Way(tuple(task.slots[:: self.size]), False)]  # a process's envs may share state
        if task.chosen:
            own = tuple(sorted({slot - slot % self.size for slot, _ in task.chosen}))
            alone = [_Way(own, True)] * self.purpose.may_skip + [_Way(own, False)]
            ways = list(dict.fromkeys([*alone, *ways]))
        for way in ways:
            try:
                with contextlib.closing(_Pass(self, task, way)) as one:
                    yield from one.run()
                return
            except Diverged as error:
                if way is ways[-1]:
                    error.args = (f"{error} {_advice(client)}",)
                    raise


def _advice(client: Client) -> str:
    others = [
        f" The run had {name} {printable(client.runs_on[name], 64)}, and this process has {ours}."
        for name, ours in _compat.runs_on().items()
        if client.runs_on.get(name, ours) != ours
    ]
    return (
        "Either the env has been changed, so make it with the run's arguments and wrappers, or it "
        f"is not deterministic, which `stepwire audit` can show.{''.join(others)}"
    )


def _with_own_generators(lived: Generator[Any, None, None]) -> Iterator[Any]:
    """The envs get their client's global generators, and the caller keeps its own."""

    def swap(states: dict[str, Any]) -> dict[str, Any]:
        present = global_generators.states()
        for name, state in states.items():
            global_generators.set_state(name, state)
        return present

    others: dict[str, Any] = {}
    with contextlib.closing(lived):
        while True:
            others = swap(others)
            try:
                result = next(lived, None)
            finally:
                others = swap(others)
            if result is None:
                return
            yield result


class _TakeFailed(BaseException):
    """Carries a take's error through the client's code, which would blame the env's step."""


class _Slot:
    """The `Watcher` of one slot. It owns the takes of its present episode and of the one before."""

    def __init__(self, begin: Callable[[Mapping[str, Any], Any], tuple[int, Take] | None]) -> None:
        self._begin = begin
        self._takes: dict[int, Take] = {}  # by start
        self.present: Take | None = None
        self.step = 0

    def saw_reset(self, arguments: Mapping[str, Any], observation: Any) -> None:
        self.discard(but=self.present)  # whose end may be told only after this autoreset
        self.present = None
        if begun := _guarded(self._begin, arguments, observation):
            start, self.present = begun
            self._takes[start] = begun[1]

    def saw_action(self, action: Any) -> None:
        self.step += 1
        if self.present:
            _guarded(self.present.add_action, self.step, action)

    def saw_result(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        if self.present:
            _guarded(self.present.add_result, observation, reward, terminated, truncated)

    def pop(self, start: int) -> Take:
        take = self._takes.pop(start)
        self.present = None if take is self.present else self.present
        return take

    def discard(self, but: Take | None = None) -> None:
        for start in [start for start, take in self._takes.items() if take is not but]:
            self.pop(start).discard()


def _guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception as error:
        raise _TakeFailed(error) from None


class _Pass:
    """One reading of the recording, with new envs. It owns those, and their takes."""

    def __init__(self, living: Living, task: _Task, way: _Way) -> None:
        self._living, self._task, self._way = living, task, way
        self._finder, self._envs = EpisodeFinder(), dict[int, RepeatedEnv]()
        self._generators = OwnGenerators(living.size)
        self._global_seeds: dict[int, int | None] = {}  # by first slot, for the next env there
        self._spans = {first: range(first, first + living.size) for first in way.firsts}
        self._slots = {
            slot: _Slot(partial(self._begin_take, first, slot))
            for first, span in self._spans.items()
            for slot in span
        }

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for env in self._envs.values():
                closing.callback(env.close)
            for slot in self._slots.values():
                closing.callback(slot.discard)

    def run(self) -> Iterator[Any]:
        task, title = self._task, f"Repeating {name_slots(list(self._slots))}"
        with progress_bar(title, task.last_step) as reached:
            for events in self._living.file.frames():
                for event in events:
                    episode = self._finder.add(event)
                    if isinstance(event, Asked):
                        if own := event.narrowed(task.slots):
                            self._repeat(own)
                            reached(min(own.after_of(0), task.last_step))
                    elif episode and (take := self._take_of(episode)):
                        yield take.finish(episode)
                        if task.chosen == {}:
                            return
        if task.chosen:
            raise ValueError(f"{next(iter(task.chosen.values()))} is not of this recording")

    def _take_of(self, episode: RecordedEpisode) -> Take | None:
        slot, chosen = self._living.slot_of_take(episode.slot), self._task.chosen
        if slot not in self._slots:
            return None
        if chosen is not None:
            wanted = chosen.get((slot, episode.start))
            if not wanted or wanted[:3] != episode[:3]:
                return None
            del chosen[slot, episode.start]
        return self._slots[slot].pop(episode.start)

    def _is_wanted(self, slot: int) -> bool:
        """Of an episode that begins with the present event."""
        return self._task.chosen is None or (slot, self._finder.events) in self._task.chosen

    def _begin_take(
        self, first: int, slot: int, arguments: Mapping[str, Any], observation: Any
    ) -> tuple[int, Take] | None:
        if not self._is_wanted(slot):
            return None
        start = self._finder.events
        episode = (self._task.chosen or {}).get((slot, start))
        return start, self._living.purpose.new_take(
            self._envs[first], episode, arguments, observation
        )

    def _repeat(self, whole: Asked) -> None:
        try:
            for first, span in self._spans.items():
                if self._concerns(whole, span) and (event := whole.narrowed(span)) and event.envs():
                    self._repeat_in(first, span, event)
        except _TakeFailed as failure:
            raise failure.args[0] from None

    def _concerns(self, event: Asked, span: range) -> bool:
        if not (self._way.skips and isinstance(event.request, m.Advance)):
            return True
        env = self._envs.get(span.start)
        is_awaited = span.start in self._finder.begun and any(map(self._is_wanted, span))
        return not env or env.is_new or is_awaited or self._has_takes(span)

    def _has_takes(self, span: range) -> bool:
        return any(self._slots[slot].present for slot in span)

    def _repeat_in(self, first: int, span: range, event: Asked) -> None:
        self._generators.give_turn(first)
        if isinstance(event.request, m.Rebuild):
            self._global_seeds[first] = next(iter(event.request.global_seeds), None)
            if first in self._envs:
                self._envs.pop(first).close()
            return
        env = self._envs.get(first) or self._make(first, span)
        for at, slot in enumerate(span):
            self._slots[slot].step = event.after_of(at)
        # A new env meets a step only if the recording begins at a checkpoint, in mid-episode.
        is_there = not event.steps() if env.is_new else not self._way.skips or self._has_takes(span)
        if is_there or isinstance(event.request, m.Call):
            env.repeat(event)
        elif first in self._finder.begun:
            env.skip_to(event)

    def _make(self, first: int, span: range) -> RepeatedEnv:
        living, watchers = self._living, [self._slots[slot] for slot in span]
        leads = first == self._task.slots.start
        self._generators.begin(first, self._global_seeds.pop(first, None))
        envs = living.maker.make(first)
        env = self._envs[first] = RepeatedEnv(
            envs, living.file.header, leads, living.trust, watchers
        )
        return env
