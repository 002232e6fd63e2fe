"""Writes a recording, and takes it to a checkpoint."""

import contextlib
import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from stepwire._errors import BridgeError
from stepwire._records import lock
from stepwire._records.recording_format import AnyEvent, Header, Jump
from stepwire._records.recording_frames import FIRST_LINE, FrameReader, Kind, Place, framed
from stepwire._wire.messages import to_msgpack
from stepwire._wording import printable

logger = logging.getLogger("stepwire")

_JUMP = msgspec.msgpack.Decoder(Jump)


class RecordingWriter:
    """The only writer of one recording. It adds to an existing one only from a checkpoint.

    No whole frame is ever removed. A load adds a frame that says where the run has gone back to.
    """

    def __init__(self, path: str | os.PathLike[str], may_resume: bool) -> None:
        self._path, self._name = Path(path).expanduser().absolute(), printable(path)
        self._place = Place()
        self.has_begun = False
        try:
            if self._path.exists() and not self._path.is_file():
                raise OSError("it is a folder, pipe or device, not a file")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self._path, "a")
        except OSError as error:
            raise BridgeError(
                f"Cannot write the recording {self._name}: {printable(error)}. Give recording the "
                "path of a file that you can write."
            ) from None
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if not lock.acquire(self._file, f"recording {self._name}"):
                raise BridgeError(
                    f"Another run is writing the recording {self._name}. Give this run's "
                    "recording another path."
                )
            if not may_resume:
                self._check_is_empty()
            undo.pop_all()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        with contextlib.suppress(OSError):
            return not self._file.closed and self._path.samefile(os.path.expanduser(path))
        return False

    def _check_is_empty(self) -> None:
        if self._size():
            raise BridgeError(
                f"The recording {self._name} exists, and a run never overwrites one. Load a "
                "checkpoint of the run that recorded it, delete it, or give recording another path."
            )

    def begin(self, header: Header) -> None:
        """For a run that starts from a reset."""
        self._check_is_empty()
        self._append(Kind.HEADER, to_msgpack(header), FIRST_LINE)
        self.has_begun = True

    def write(self, events: Sequence[AnyEvent]) -> None:
        """They reach the operating system at once, so a killed trainer loses none."""
        self._append(Kind.EVENTS, to_msgpack(events))

    def _append(self, kind: int, data: bytes, before: bytes = b"") -> None:
        frame, end = framed(kind, data, self._place)
        frame, done = before + frame, 0
        try:
            while done < len(frame):
                done += self._file.write(frame[done:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size() - done)
            self.has_begun = False  # or a later frame would hide the gap
            raise BridgeError(
                f"Cannot write to the recording {self._name}: {error.strerror}. Make room on its "
                "disk. It holds the run up to the step before this one."
            ) from None
        self._place = end

    def place(self) -> Place:
        """For a checkpoint. The file is synced, so that a power cut cannot leave that ahead."""
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(self._file.fileno())
        return self._place

    def plan(
        self, goal: Place | None, checkpoint: str, steps: list[int], header: Header
    ) -> Callable[[], None]:
        """Refuse a checkpoint that it cannot follow, or return the call that takes it there."""
        if not self._size():
            return partial(self._begin_at, checkpoint, steps, header)
        end, to = Place(), None
        with self._reading() as reader:
            for frame in reader.frames(end):
                end = frame.end
                if end == goal:
                    to = end.offset
                elif frame.kind == Kind.JUMP:  # the file may have begun at that checkpoint
                    jump = reader.decode(frame, _JUMP)
                    to = jump.to if jump.checkpoint == checkpoint else to
        if to is None:
            raise BridgeError(
                f"The recording {self._name} cannot follow the checkpoint, since it does not hold "
                "the steps of the checkpoint's run. Put that run's recording back, or give "
                "recording another path."
            )
        return partial(self._jump, end, Jump(to, checkpoint, steps))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[FrameReader]:
        try:
            with self._path.open("rb") as file:
                yield FrameReader(file, self._name)
        except OSError as error:
            raise BridgeError(
                f"Cannot read the recording {self._name}: {error.strerror}."
            ) from None

    def _begin_at(self, checkpoint: str, steps: list[int], header: Header) -> None:
        self.begin(header)
        self._jump(self._place, Jump(self._place.offset, checkpoint, steps))
        logger.warning("The recording %s lacks the steps from before the checkpoint.", self._name)

    def _jump(self, end: Place, jump: Jump) -> None:
        self._file.truncate(end.offset)  # less a frame that is torn
        self._place, self.has_begun = end, True
        self._append(Kind.JUMP, to_msgpack(jump))

    def close(self) -> None:
        self.has_begun = False
        if not self._file.closed:
            with self._file:
                lock.release(self._file)
