"""Films episodes as they run, and keeps those that were asked for."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from stepwire._errors import BridgeError
from stepwire._video import VideoWriter, find_ffmpeg
from stepwire.evaluation._episodes import Planned
from stepwire.evaluation._paths import unused_path
from stepwire.server import BridgeServer


def check_videos(videos: Any) -> None:
    is_count = isinstance(videos, Integral) and not isinstance(videos, bool) and int(videos) >= 0
    if not is_count and videos not in (None, "failures", "all"):
        raise ValueError(
            f"videos must be 'failures', 'all', a number of episodes or None, not {videos!r}"
        )


class Videos:
    """It owns the unfinished video of each slot."""

    def __init__(self, server: BridgeServer, wanted: Any, folder: str | os.PathLike[str]) -> None:
        self._server, self._wanted = server, wanted or 0
        self._folder = Path(os.path.expanduser(folder))
        self._writers: dict[int, VideoWriter] = {}
        if wanted:
            find_ffmpeg()
            server.require("call", "Videos need the envs' frames")
            if server.render_mode != "rgb_array":
                raise BridgeError(
                    "Videos need envs that are made with render_mode='rgb_array', and these have "
                    f"{server.render_mode!r}. For Local, pass that in env_kwargs."
                )

    def begin(self, slot: int, planned: Planned) -> None:
        if isinstance(self._wanted, str) or planned.number < self._wanted:
            # It has its real name only once it is whole, even if this process is killed.
            path = unused_path(self._folder / f"{_name(planned)}.unfinished")
            self._writers[slot] = VideoWriter(path, self._server.metadata.get("render_fps"))

    def films(self, slot: int) -> bool:
        return slot in self._writers

    def add_frames(self, slots: Sequence[int]) -> None:
        if filmed := [slot for slot in slots if slot in self._writers]:
            frames = self._server.call("call", "render", slots=filmed)
            for slot, frame in zip(filmed, frames, strict=True):
                self._writers[slot].add(frame)

    def finish(self, slot: int, planned: Planned, success: bool | None) -> None:
        writer = self._writers.get(slot)
        if writer and writer.frames and not (success and self._wanted == "failures"):
            writer.close()
            writer.path.rename(unused_path(self._folder / f"{_name(planned)}.mp4"))
        self.discard(slot)

    def discard(self, slot: int) -> None:
        if writer := self._writers.pop(slot, None):
            writer.discard()

    def close(self) -> None:
        for slot in list(self._writers):
            self.discard(slot)


def _name(planned: Planned) -> str:
    return f"episode-{planned.number:04}-seed-{planned.seed}"
