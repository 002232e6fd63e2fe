"""Videos of a recording's episodes."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stepwire._client.making import find_factory
from stepwire._errors import BridgeError, Diverged
from stepwire._recordings.episodes import RecordedEpisode
from stepwire._recordings.file import RecordingFile
from stepwire._recordings.living import Living, Purpose
from stepwire._recordings.repeating import RepeatedEnv
from stepwire._video import VideoWriter, find_ffmpeg
from stepwire._wording import printable


def write_videos(
    file: RecordingFile,
    env: str,
    kwargs: Mapping[str, Any],
    episodes: Collection[RecordedEpisode],
    folder: Path,
    *,
    quick: bool,
    trust: bool,
) -> Iterator[tuple[Path, RecordedEpisode]]:
    """Each video, once it is whole and its episode has passed the check.

    No digest covers a frame, so unless it is to be `quick`, an env repeats its whole history.
    """
    find_ffmpeg()
    if file.begins and not quick:
        raise BridgeError(
            f"The recording {file.name} begins at a checkpoint, so the episodes before that cannot "
            "be repeated. If the env's picture does not depend on them, pass --quick."
        )
    for episode in episodes:
        if (path := _path(folder, file, episode)).exists():
            raise BridgeError(
                f"The video {printable(path)} exists already. Delete it, or name another folder "
                "with --output."
            )
    factory = find_factory(env)
    with contextlib.suppress(TypeError, ValueError):  # then the factory must choose it itself
        inspect.signature(factory).bind_partial(render_mode="rgb_array")
        kwargs = {"render_mode": "rgb_array", **kwargs}
    purpose = Purpose(partial(_Filming, folder, file), may_skip=quick, of_whole_envs=True)
    try:
        yield from Living(file, factory, kwargs, trust, purpose).live(episodes)
    except Diverged as error:
        if any(each.step - each.length < error.step <= each.step for each in episodes):
            error.args = (f"{error} It may also be that rendering changes the env.",)
        raise


def _path(folder: Path, file: RecordingFile, episode: RecordedEpisode) -> Path:
    return folder / f"{file.path.stem}-slot-{episode.slot}-episode-{episode.number}.mp4"


class _Filming:
    """The take that renders the env after its reset and after each step."""

    def __init__(
        self, folder: Path, file: RecordingFile, env: RepeatedEnv, episode: RecordedEpisode, *_: Any
    ) -> None:
        self._env, self._last_step, self._is_over = env.env, episode.step, False
        self._path, first = _path(folder, file, episode), self._render()
        fps = (getattr(env.env, "metadata", None) or {}).get("render_fps")
        with contextlib.ExitStack() as undo:
            self._video = VideoWriter(self._path, fps)
            undo.callback(self._video.discard)
            self._video.add(first)
            undo.pop_all()

    def _render(self) -> Any:
        try:
            return self._env.render()
        except Exception as error:
            raise BridgeError(
                f"The env's render raised {type(error).__name__}: {printable(error)}"
            ) from error

    def add_action(self, step: int, action: Any) -> None:
        self._is_over = step > self._last_step

    def add_result(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        if not self._is_over:
            self._video.add(self._render())

    def finish(self, episode: RecordedEpisode) -> tuple[Path, RecordedEpisode]:
        self._video.close()
        return self._path, episode

    def discard(self) -> None:
        self._video.discard()
