"""The events of a recording, without the steps that a checkpoint has taken back."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepwire._errors import BridgeError
from stepwire._records.recording_format import AnyEvent, Asked, Header, Jump
from stepwire._records.recording_frames import FrameReader, Kind, Place
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wording import printable

logger = logging.getLogger("stepwire")

_HEADER, _JUMP = msgspec.msgpack.Decoder(Header), msgspec.msgpack.Decoder(Jump)
_EVENTS = msgspec.msgpack.Decoder(list[AnyEvent])


class RecordingFile:
    """It checks the whole file once, and owns the list of the stretches that make up the run.

    What is added to the file after that is not read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.name = Path(path).expanduser().absolute(), printable(path)
        jumps: list[tuple[int, Place, Jump]] = []  # with where each begins and ends
        with self._reading() as reader:
            frames = reader.frames(Place())
            if not (first := next(frames, None)):
                raise BridgeError(f"The recording {self.name} was cut short before its first step.")
            self.header: Header = reader.decode(first, _HEADER)
            end = first.end
            for frame in frames:
                if frame.kind == Kind.JUMP:
                    jumps.append((end.offset, frame.end, reader.decode(frame, _JUMP)))
                end = frame.end
            self.torn = end.offset < reader.size
        self._stretches, stop = list[tuple[Place, int]](), end.offset
        self.begins: list[int] = []  # each slot's steps before it, if it begins at a checkpoint
        for start, place, jump in reversed(jumps):
            if start < stop:
                self._stretches.append((place, stop))
                stop = jump.to
                self.begins = jump.steps if stop == first.end.offset else []
        self._stretches.append((first.end, stop))
        if self.torn:
            logger.warning(
                "The recording %s ends in the middle of a step, as when its run was killed or is "
                "still going on. It is read up to its last whole step.",
                self.name,
            )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[FrameReader]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise OSError(0, "it is a folder, pipe or device, not a file")
            file = self.path.open("rb", 1 << 18)
        except OSError as error:
            raise BridgeError(f"Cannot read the recording {self.name}: {error.strerror}.") from None
        with file:
            yield FrameReader(file, self.name)

    def frames(self) -> Iterator[list[AnyEvent]]:
        """Each frame's events. Those of one step are in one frame."""
        count = self.header.num_envs
        with self._reading() as reader:
            for place, stop in reversed(self._stretches):
                offset = place.offset
                for frame in reader.frames(place, stop):
                    events: list[AnyEvent] = reader.decode(frame, _EVENTS)
                    if not all(_is_whole(event, count) for event in events):
                        raise reader.damaged(offset)
                    offset = frame.end.offset
                    yield events
                if offset < stop:
                    raise BridgeError(f"The recording {self.name} was cut while it was being read.")


def _is_whole(event: AnyEvent, num_envs: int) -> bool:
    if not isinstance(event, Asked):
        return 0 <= event.slot < num_envs
    size = digests.HASHES.size + m.length_of(event.request) * digests.SUB_STEP.size
    fits = 0 <= event.first < event.first + event.count <= num_envs
    return fits and len(event.digests) in (0, event.count * size)
