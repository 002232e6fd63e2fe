"""`stepwire video`, against the frames that the env renders in-process."""

import sys
from functools import partial

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics

from stepwire import Recording
from stepwire._cli import main, replay_flags
from stepwire._video import VideoWriter
from tests.helpers.agents import Skirmish
from tests.helpers.recorded import Painter, bridge, drive, in_process, record
from tests.helpers.support import assert_same

PAINTER = "tests.helpers.recorded:Painter"


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    monkeypatch.setattr(replay_flags, "unwind_on_sigterm", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def frames(monkeypatch):
    """By file name, the frames that were given to the encoder."""
    given, add = {}, VideoWriter.add

    def note(video, frame):
        add(video, frame)
        given.setdefault(video.path.name, []).append(frame.copy())

    monkeypatch.setattr(VideoWriter, "add", note)
    return given


@pytest.fixture
def run(tmp_path):
    return record(tmp_path / "run.rec", Painter, 50)


def video(*words):
    return main(["video", *map(str, words)])


def videos(folder):
    return sorted(path.name for path in folder.glob("*.mp4"))


def name(episode):
    return f"run-slot-{episode.slot}-episode-{episode.number}.mp4"


def test_a_late_episode_has_the_frames_of_the_env_in_process(run, frames):
    films = in_process(partial(Painter, "rgb_array"), 4, 50, films=True)[3]
    assert video(run, PAINTER, "--slot", 3, "--episode", len(films)) == 0
    (written,) = run.parent.glob("*.mp4")
    assert_same(np.stack(frames[written.name]), films[-1]["frames"])
    about, *decoded = imageio_ffmpeg.read_frames(written)
    pixels = np.frombuffer(b"".join(decoded), np.uint8).reshape(films[-1]["frames"].shape)
    assert about["fps"] == 10
    assert np.abs(pixels.astype(int) - films[-1]["frames"]).mean() < 3


@pytest.mark.parametrize("flags", [[], ["--quick"]])
def test_a_registered_env_needs_neither_a_render_mode_nor_the_run_s_statistics(
    tmp_path, frames, flags
):
    make = partial(gymnasium.make, "CartPole-v1")
    run = record(tmp_path / "run.rec", lambda: RecordEpisodeStatistics(make()), 70, count=2)
    film = in_process(partial(make, render_mode="rgb_array"), 1, 70, films=True)[0][1]
    assert video(run, "CartPole-v1", "--slot", 0, "--episode", 2, *flags) == 0
    assert_same(np.stack(frames["run-slot-0-episode-2.mp4"]), film["frames"])


def test_the_best_and_the_worst(run, tmp_path):
    ranked = sorted(Recording(run).episodes(), key=lambda each: (each.reward, each.step))
    assert video(run, PAINTER, "--best", 2, "-o", tmp_path / "best") == 0
    assert videos(tmp_path / "best") == sorted(map(name, ranked[-2:]))
    assert video(run, PAINTER, "--worst", 1, "--slot", 2) == 0
    assert videos(tmp_path) == [name(next(each for each in ranked if each.slot == 2))]


def test_a_video_ends_with_its_episode_and_not_with_its_chunk(tmp_path, frames):
    with bridge(tmp_path / "run.rec", Painter, 1, 1) as server:
        server.reset(0)
        (episode,) = server.step_chunk(np.ones((1, 40), int)).episodes.values()
    assert video(tmp_path / "run.rec", PAINTER, "--episode", 1) == 0
    assert len(frames["run-slot-0-episode-1.mp4"]) == episode.length + 1 < 40


class Filmed(Skirmish):
    def render(self):
        return np.full((16, 16, 3), self.time, np.uint8)


def test_agents_share_their_env_s_video(tmp_path, frames):
    with bridge(tmp_path / "run.rec", Filmed, 1, 3) as server:
        server.reset(0)
        drive(server, 20)
    assert video(tmp_path / "run.rec", f"{__name__}:Filmed", "--best", 100) == 0
    lengths = [each.length for each in Recording(tmp_path / "run.rec").episodes() if not each.slot]
    times = [[frame[0, 0, 0] for frame in film] for film in frames.values()]
    assert times == [list(range(length + 1)) for length in lengths]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--best", 1, "--env-kwargs", '{"gain": 2}'], "the observation differs. Either the env"),
        (["--best", 1, "--env-kwargs", '{"draws": true}'], "rendering changes the env"),
        (["--best", 1, "--env-kwargs", '{"render_mode": null}'], 'render_mode="rgb_array"'),
        (["--best", 1, "--env-kwargs", '{"colour": 1}'], "TypeError"),
        (["--slot", 1, "--episode", 99], "Its episodes there are 1 to"),
        (["--slot", 4, "--episode", 1], "slots are 0 to 3"),
        (["--episode", 1], "needs --slot"),
    ],
)
def test_an_error_says_what_is_wrong_and_leaves_no_video(run, capsys, flags, words):
    assert video(run, PAINTER, *flags) == 1
    assert words in capsys.readouterr().err
    assert videos(run.parent) == []


def test_only_a_quick_video_can_be_made_without_the_run_s_beginning(tmp_path, capsys):
    with bridge(None, Painter, checkpoints=True) as server:
        server.reset(0)
        state = server.state_dict()
    with bridge(run := tmp_path / "run.rec", Painter, checkpoints=True) as server:
        server.load_state_dict(state)
        drive(server, 20)
    assert video(run, PAINTER, "--best", 1) == 1
    assert "pass --quick" in capsys.readouterr().err
    assert video(run, PAINTER, "--best", 1, "--quick") == 0
    assert len(videos(tmp_path)) == 1


def test_a_video_is_never_overwritten(run, capsys):
    (mine := run.with_name("run-slot-0-episode-1.mp4")).write_text("mine")
    assert video(run, PAINTER, "--slot", 0, "--episode", 1) == 1
    assert ("exists already" in capsys.readouterr().err, mine.read_text()) == (True, "mine")


def test_export_names_its_extra(run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    assert main(["export", str(run), PAINTER, "--minari", "paint-v0"]) == 1
    assert "minari extra" in capsys.readouterr().err
