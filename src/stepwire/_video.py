"""An MP4 file that is written a frame at a time."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from stepwire._errors import BridgeError
from stepwire._wording import last_lines, printable

DEFAULT_FPS = 30.0


def find_ffmpeg() -> str:
    """The encoder's path. Call it before long work, to learn early that the extra is missing."""
    try:
        from imageio_ffmpeg import get_ffmpeg_exe  # type: ignore[import-untyped, unused-ignore]

        return str(get_ffmpeg_exe())
    except (ImportError, RuntimeError) as error:
        raise BridgeError(
            f"Writing a video needs imageio-ffmpeg ({error}). Install stepwire with its video "
            "extra, or run: pip install imageio-ffmpeg"
        ) from None


class VideoWriter:
    """A new MP4 file, and the ffmpeg process that fills it from the first frame on.

    `close` keeps the video, and `discard` removes it. A `with` block does the first, or the
    second if it raises. A video without frames is never kept. Frames are not resized: H.264
    needs even sides, so an odd side gets one black line.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float | None = None) -> None:
        self.path = Path(path).absolute()
        self.frames = 0
        self._program = find_ffmpeg()
        self._fps = float(fps or DEFAULT_FPS)
        self._shape: tuple[int, ...] = ()
        self._encoder: subprocess.Popen[bytes] | None = None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(exist_ok=False)
        except OSError as error:
            reason = "it exists already" if self.path.exists() else error.strerror
            raise BridgeError(f"Cannot write the video {printable(path)}: {reason}.") from None
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def add(self, frame: object) -> None:
        """Append what an env with render_mode="rgb_array" has rendered."""
        pixels = np.asarray(frame)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            got = "None" if frame is None else f"{pixels.dtype} of shape {pixels.shape}"
            raise BridgeError(
                f"A video's frame must be a uint8 array of shape (height, width, 3), not {got}. "
                'Make the env with render_mode="rgb_array".'
            )
        if self._encoder is None:
            self._shape = pixels.shape
            self._encoder = self._start()
        elif pixels.shape != self._shape:
            raise BridgeError(
                f"The frames of a video must have one shape, but {self._shape} was followed by "
                f"{pixels.shape}."
            )
        assert self._encoder.stdin is not None
        try:
            self._encoder.stdin.write(pixels.tobytes())
        except OSError:
            raise self._failure() from None
        self.frames += 1

    def close(self) -> None:
        if self._encoder is None:
            self.discard()
        elif self._finish():
            raise self._failure()
        self._complaints.close()

    def discard(self) -> None:
        if self._complaints.closed:
            return
        if self._encoder is not None:
            self._encoder.kill()
            self._finish()
            self._encoder = None
        self._complaints.close()
        self.path.unlink(missing_ok=True)

    def _start(self) -> "subprocess.Popen[bytes]":
        # Not through imageio, which takes no notice when ffmpeg fails, as on a full disk.
        height, width, _ = self._shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        target = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -crf 18 -pix_fmt yuv420p -f mp4"
        return subprocess.Popen(
            [self._program, "-y", "-v", "error", *source.split(), *target.split(), str(self.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._complaints,
        )

    def _finish(self) -> int:
        """Let the encoder end, and return its exit status."""
        assert self._encoder is not None and self._encoder.stdin is not None
        with contextlib.suppress(OSError):  # it has ended already, and its status says why
            self._encoder.stdin.close()
        return self._encoder.wait()

    def _failure(self) -> BridgeError:
        status = self._finish()
        self._complaints.seek(0)
        words = last_lines(self._complaints.read().decode(errors="replace"), 5)
        self.discard()
        return BridgeError(
            f"Cannot write the video {printable(self.path)}: ffmpeg ended with status {status}.\n"
            f"{words}".rstrip()
        )
