"""The episodes of a recording, and where in it each one begins."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from stepwire._recordings.file import RecordingFile
from stepwire._records.recording_format import AnyEvent, Asked, Finished


class RecordedEpisode(NamedTuple):
    """A finished episode. All but `start` are as in its row of the episode log."""

    step: int
    slot: int
    number: int
    reward: float
    length: int
    start: int  # the number of the event with which it begins


class EpisodeFinder:
    """It is given a recording's events in order, and owns each slot's latest beginnings."""

    def __init__(self) -> None:
        self.events = 0  # so far
        self.begun: list[int] = []  # the slots that begin an episode with the latest
        # The event and the step of each. An autoreset comes before the word of the episode's end.
        self._starts: dict[int, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=2))

    def add(self, event: AnyEvent) -> RecordedEpisode | None:
        """Returns the episode that it finishes, if the recording holds all of that."""
        self.events, self.begun = self.events + 1, []
        if isinstance(event, Finished):
            for start, step in reversed(self._starts[event.slot]):
                if step < event.step:
                    row = event.step, event.slot, event.number, event.reward, event.length
                    return RecordedEpisode(*row, start)
        elif _leaves_no_check(event):
            for env in event.envs():
                self._starts[event.first + env].clear()
        else:
            for env in event.begun():
                self.begun.append(slot := event.first + env)
                self._starts[slot].append((self.events, event.after_of(env) + event.steps()))
        return None


def _leaves_no_check(event: Asked) -> bool:
    """Whether it is a step that has no digests, since an env of the same client raised in it."""
    return not event.digests and event.steps() > 0


def episodes_of(file: RecordingFile) -> Iterator[RecordedEpisode]:
    finder = EpisodeFinder()
    for events in file.frames():
        yield from filter(None, map(finder.add, events))
