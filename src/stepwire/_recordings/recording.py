"""`Recording`: a run's episodes, and each of them again from an env."""

import copy
import os
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from stepwire._client.making import EnvSource, check_source
from stepwire._recordings.episodes import RecordedEpisode, episodes_of
from stepwire._recordings.file import RecordingFile
from stepwire._recordings.living import Living, Purpose
from stepwire._recordings.repeating import RepeatedEnv
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout


@dataclass(frozen=True)
class Trajectory:
    """One episode of T steps. Observations and actions are batched as by a vector env."""

    episode: RecordedEpisode
    seed: int | None  # and the options, of the reset that began it
    options: Any
    observations: Any  # T + 1
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    observation_space: Space[Any]
    action_space: Space[Any]


class Recording:
    """The file that a run with `recording=` has written, as far as it goes now.

    If the run gave it a new path when it loaded a checkpoint, it begins at that checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = RecordingFile(path)

    @property
    def num_envs(self) -> int:
        """The number of slots."""
        return self._file.header.num_envs

    @property
    def torn(self) -> bool:
        """Whether the file ends in the middle of a step, which is left out."""
        return self._file.torn

    def episodes(self) -> Iterator[RecordedEpisode]:
        """The finished episodes, in the order of the episode log. It needs no env."""
        return episodes_of(self._file)

    def replay(
        self,
        env: EnvSource,
        episodes: Iterable[RecordedEpisode] | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> Generator[Trajectory, None, None]:
        """Live those episodes again, or all, and give each one once it has passed the check.

        `env` is what a client takes. It raises Diverged if the env does not give what the run's
        did. With `trust`, pickles in the run's calls and options are loaded.
        """
        check_source(env)
        chosen = None if episodes is None else list(episodes)
        for each in chosen or ():
            if not isinstance(each, RecordedEpisode):
                raise TypeError(
                    f"episodes must be a list of what episodes() gives, not of {each!r}"
                )
            if each.slot not in range(self.num_envs):
                raise ValueError(f"{each} is not of this recording")
        purpose = Purpose(_Collecting, may_skip=True)
        return Living(self._file, env, env_kwargs or {}, trust, purpose).live(chosen)


class _Collecting:
    """The take that makes a `Trajectory`. It copies everything, since envs reuse their arrays."""

    def __init__(
        self, env: RepeatedEnv, chosen: object, arguments: Mapping[str, Any], observation: Any
    ) -> None:
        self._layouts, self._arguments = (env.observations, env.actions), arguments
        self._observations: list[list[Any]] = []
        self._actions: list[list[Any]] = []
        self._outcomes: list[tuple[float, bool, bool]] = []
        self._steps: list[int] = []
        self._add_observation(observation)

    def _add_observation(self, observation: Any) -> None:
        layout = self._layouts[0]
        pairs = zip(layout.leaves, layout.split(observation), strict=True)
        self._observations.append(
            [
                leaf.conform(part).copy() if leaf.fixed else copy.deepcopy(part)
                for leaf, part in pairs
            ]
        )

    def add_action(self, step: int, action: Any) -> None:
        self._steps.append(step)
        self._actions.append(list(map(copy.deepcopy, self._layouts[1].split(action))))

    def add_result(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        self._add_observation(observation)
        self._outcomes.append((float(reward), bool(terminated), bool(truncated)))

    def finish(self, episode: RecordedEpisode) -> Trajectory:
        length = bisect_right(self._steps, episode.step)
        rewards, terminated, truncated = map(np.array, zip(*self._outcomes[:length], strict=True))
        truncated[-1] |= not terminated[-1]  # then the trainer's own limit has ended it
        return Trajectory(
            episode,
            self._arguments.get("seed"),
            self._arguments.get("options"),
            _batch(self._layouts[0], self._observations[: length + 1]),
            _batch(self._layouts[1], self._actions[:length]),
            rewards,
            terminated,
            truncated,
            *(layout.space for layout in self._layouts),
        )

    def discard(self) -> None:
        pass


def _batch(layout: Layout, rows: list[list[Any]]) -> Any:
    pairs = zip(layout.leaves, zip(*rows, strict=True), strict=True)
    return layout.join([np.stack(column) if leaf.fixed else column for leaf, column in pairs])
