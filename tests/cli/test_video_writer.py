"""The writer of MP4 files, against what ffmpeg reads back."""

import sys

import imageio_ffmpeg
import numpy as np
import pytest

from stepwire import BridgeError
from stepwire._video import VideoWriter


def grey(level, height=30, width=50):
    return np.full((height, width, 3), level, np.uint8)


@pytest.mark.parametrize(("height", "width"), [(30, 50), (31, 49)])
def test_frames_come_back_in_order_and_are_not_resized(tmp_path, height, width):
    path, levels = tmp_path / "new folder" / "-a: b.mp4", [20, 120, 220]
    with VideoWriter(path, fps=12.5) as video:
        for level in levels:
            video.add(grey(level, height, width)[::-1])
    about, *frames = imageio_ffmpeg.read_frames(path)
    assert (about["fps"], about["size"]) == (12.5, (50, height + height % 2))
    pictures = [np.frombuffer(frame, np.uint8).reshape(-1, 50, 3) for frame in frames]
    assert [p[:height, :width].mean() for p in pictures] == pytest.approx(levels, abs=3)


def test_a_file_that_exists_is_left_alone(tmp_path):
    (path := tmp_path / "a.mp4").write_text("mine")
    with pytest.raises(BridgeError, match="exists already"):
        VideoWriter(path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("frame", "words"),
    [(None, "not None.*rgb_array"), (grey(0) / 255, "not float64"), (grey(0, 8), "one shape")],
)
def test_a_wrong_frame_is_named_and_leaves_no_file(tmp_path, frame, words):
    with pytest.raises(BridgeError, match=words), VideoWriter(tmp_path / "a.mp4") as video:
        video.add(grey(0))
        video.add(frame)
    assert not list(tmp_path.iterdir())


def test_a_video_without_frames_is_not_kept(tmp_path):
    VideoWriter(tmp_path / "a.mp4").close()
    assert not list(tmp_path.iterdir())


def test_a_failure_of_the_encoder_is_an_error(tmp_path):
    with (
        pytest.raises(BridgeError, match="ffmpeg ended with status"),
        VideoWriter(tmp_path / "a.mp4") as video,
    ):
        video.add(grey(0, 2, 40_000))  # wider than H.264 allows
    assert not list(tmp_path.iterdir())


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(BridgeError, match="video extra"):
        VideoWriter(tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())
