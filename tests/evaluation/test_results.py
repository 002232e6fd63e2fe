"""The result's figures, the comparison, the results file and the videos."""

import csv
import io
import math
from functools import partial

import imageio_ffmpeg
import numpy as np
import pytest

from stepwire import BridgeError, _progress
from stepwire.evaluation import _intervals, compare, evaluate
from tests.helpers.evaluated import Worn, in_process, rows_of, served, steer
from tests.helpers.faults import Crash

SEEDS = range(8)
TASKS = ['=HYPERLINK("x")', "pick, then\nplace;=1", "1-2", "café"]
OPTIONS = [{"task": TASKS[seed % 4], "raise_at": 1 if seed == 6 else None} for seed in SEEDS]


@pytest.fixture(scope="module")
def server():
    with served(partial(Worn, render_mode="rgb_array"), [3], on_env_error="truncate") as opened:
        yield opened


@pytest.fixture
def run(server, tmp_path):
    return partial(
        evaluate, server, policy=steer, seeds=SEEDS, options=OPTIONS, results=tmp_path / "eval.csv"
    )


def never(observations, rows):
    raise AssertionError("no episode is left to run")


def figures(result):
    return repr((rows_of(result), result.errors))


def test_the_intervals_are_those_of_the_textbooks():
    assert _intervals.of_a_rate(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert _intervals.of_a_rate(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    for freedom, quantile in (1, 12.7062), (2, 4.3027), (30, 2.0423), (999_999, 1.96):
        assert _intervals._t_quantile(freedom) == pytest.approx(quantile, abs=1e-4)
    assert _intervals.of_a_mean([1.0, 2.0, 3.0]) == pytest.approx((-0.4841, 4.4841), abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "pairs"), [(0.2, 0.1, 50), (0.05, 0, 20), (0.4, 0.4, 200)]
)
def test_the_paired_interval_covers_the_truth(first, second, pairs):
    draws = np.random.default_rng(0).multinomial(pairs, [first, second, 1 - first - second], 2000)
    spans = [_intervals.of_paired_rates(a, b, pairs) for a, b, _ in draws.tolist()]
    covered = np.mean([low <= first - second <= high for low, high in spans])
    assert 0.935 <= covered <= (0.975 if second else 1)


def test_each_task_has_its_own_figures(server):
    options = [{"level": seed % 2, "arm": "left"} for seed in SEEDS]
    result = evaluate(server, steer, SEEDS, options=options)
    odd = result.tasks["arm=left, level=1"]
    assert (odd.seeds, rows_of(odd)) == ([1, 3, 5, 7], rows_of(result)[1::2])
    assert odd.success_interval == _intervals.of_a_rate(sum(odd.successes), 4)
    assert f"  arm=left, level=1: 4 episodes, success {odd.success_rate:.1%} (" in str(result)


def test_a_comparison_pairs_episodes_in_any_order(server):
    def push(observations, rows):
        return np.ones((len(rows), 1), np.float32)

    a = evaluate(server, push, SEEDS, options=OPTIONS)
    b = evaluate(server, steer, SEEDS[::-1], options=OPTIONS[::-1])
    gains = np.delete(np.subtract(a.returns, b.returns[::-1]), 6)
    difference = compare(a, b)
    assert (difference.pairs, difference.return_difference) == (7, gains.mean())
    assert difference.return_interval == _intervals.of_a_mean(list(gains))
    assert difference.success_difference == pytest.approx(a.success_rate - b.success_rate)
    assert difference.success_difference > 0 and str(difference).startswith("7 pairs, success +")
    assert compare(a, a).return_interval == (0, 0)
    with pytest.raises(ValueError, match="not of the same episodes"):
        compare(a, evaluate(server, steer, SEEDS))


def test_the_bar_shows_the_rate_so_far(run, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_DELAY", 0)
    result = run()
    shown = capsys.readouterr().err
    assert "8/8" in shown and f"success {result.success_rate:.1%}, errors 1" in shown


def test_the_file_is_the_same_on_any_slots_and_its_text_stays_text(run, tmp_path):
    result = run()
    with served(Worn, [1]) as alone:
        evaluate(alone, steer, SEEDS, options=OPTIONS, results=tmp_path / "new/alone.csv")
    data = (tmp_path / "eval.csv").read_bytes()
    assert data == (tmp_path / "new/alone.csv").read_bytes()
    rows = list(csv.DictReader(io.StringIO(data.decode())))
    assert [row["task"] for row in rows[:4]] == [
        f"'{TASKS[0]}",
        r"pick, then\nplace; =1",
        "'1-2",
        "café",
    ]
    assert [float(row["return"]) for row in rows[:6]] == result.returns[:6]
    assert (rows[6]["return"], rows[6]["success"], rows[6]["error"]) == ("", "", result.errors[6])
    assert figures(run(policy=never)) == figures(result)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["eval.csv", "new"]


def test_a_file_that_is_cut_anywhere_is_finished_as_it_would_have_been(server, tmp_path):
    path = tmp_path / "eval.csv"
    run = partial(
        evaluate, server, steer, [3, 4], options={"task": "é, 1", "length": 1}, results=path
    )
    run()
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        run()
        assert path.read_bytes() == whole, size
    assert list(tmp_path.iterdir()) == [path]


def _respelled(text, delimiter, mark="."):
    rows, saved = list(csv.reader(io.StringIO(text))), io.StringIO()
    for row in rows:
        row[3] = row[3].replace(".", mark)
    csv.writer(saved, delimiter=delimiter).writerows(["note", *row[::-1]] for row in rows)
    return saved.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: _respelled(text, ";", ",").encode("cp1252"),
        lambda text: _respelled(text, "\t").encode("utf-16"),
        lambda text: text.replace(",1,,v", ",1.0,,v").replace(",0,,v", ",FALSE,,v").encode(),
        lambda text: f"My results\n\n{text}\n,,,,,,,\n".encode(),
    ],
)
def test_a_file_from_a_spreadsheet_goes_on_and_is_kept(save, run, tmp_path):
    expected, path = figures(run()), tmp_path / "eval.csv"
    whole = path.read_text("utf-8")
    path.write_bytes(save(whole))
    assert (figures(run(policy=never)), path.read_bytes()) == (expected, save(whole))
    lines = whole.splitlines(keepends=True)
    path.write_bytes(edited := save("".join(lines[:2] + lines[3:])))
    assert (figures(run()), path.read_text("utf-8")) == (expected, whole)
    assert (tmp_path / "eval-edited.csv").read_bytes() == edited


@pytest.mark.parametrize(
    ("arguments", "edit", "message"),
    [
        ({"seeds": range(1, 9)}, str, "line 2 is of an evaluation with other seeds"),
        ({"options": OPTIONS[::-1]}, str, "other seeds, options"),
        ({"max_steps": 3}, str, "or max_steps"),
        ({}, lambda text: text.replace(",v1-", ",v2-"), "the format v2.*upgrade"),
        ({}, lambda text: text + text.splitlines()[1], "line 10 repeats episode 0"),
        ({}, lambda text: text.replace("\n7,7,", "\n8,7,"), "line 9 has '8' as its episode"),
        ({}, lambda text: text.replace("\n7,7,", "\nx,7,"), "line 9 has 'x' as its episode"),
        ({}, lambda text: text.replace("\n7,7,", "\n7,"), r"line 9 has 7 cell\(s\)"),
        ({}, lambda text: "step,slot,episode,return,length\n", "no column named seed"),
        ({}, lambda text: text + "ask Ann", r"line 10 has 1 cell"),
        ({}, lambda text: "My thesis", "it is not a results file"),
    ],
)
def test_another_file_is_refused_and_left_as_it_is(arguments, edit, message, run, tmp_path):
    run()
    path = tmp_path / "eval.csv"
    path.write_bytes(data := edit(path.read_text("utf-8")).encode())
    with pytest.raises(BridgeError, match=f"Cannot use the results file .*{message}"):
        run(**arguments)
    assert path.read_bytes() == data


def test_options_are_the_same_however_they_are_spelled(run):
    run(options={"a": (1, np.int64(2)), "b": np.arange(3)})
    run(options=[{"b": np.arange(3), "a": [1, 2]}] * 8, policy=never)


def test_a_file_has_one_writer_and_survives_an_editor(run, tmp_path):
    def meddling(observations, rows):
        if 7 in rows.episodes[rows.first]:
            with pytest.raises(BridgeError, match="another evaluation is writing it"):
                run()
            (tmp_path / "eval.csv").write_text("mine")
        return steer(observations)

    assert figures(run(policy=meddling)) == figures(run(policy=never))
    assert (tmp_path / "eval-edited.csv").read_text() == "mine"
    with pytest.raises(BridgeError, match="it is not a file"):
        run(results=tmp_path)


def steps_shown(path):
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [round(frame[0] / 10) for frame in frames]


def test_the_chosen_episodes_are_filmed_and_no_video_is_overwritten(server, tmp_path):
    seeds, folder = [0, 4, 4], tmp_path / "eval-videos"
    expected = in_process(Worn, lambda seed: steer, seeds)
    assert [row[2] for row in expected] == [True, False, False]
    result = evaluate(server, steer, seeds, videos="failures", results=tmp_path / "eval.csv")
    assert rows_of(result) == expected
    failures = {"episode-0001-seed-4.mp4", "episode-0002-seed-4.mp4"}
    assert {each.name for each in folder.iterdir()} == failures
    evaluate(server, steer, seeds, videos=2, video_folder=folder)
    later = {"episode-0000-seed-0.mp4", "episode-0001-seed-4-2.mp4"}
    assert {each.name for each in folder.iterdir()} == failures | later
    assert steps_shown(folder / "episode-0002-seed-4.mp4") == list(range(expected[2][1] + 1))


def test_a_crash_in_the_last_frame_leaves_a_true_video(tmp_path):
    crashes, fuse = [Crash()], []

    class Fragile(Worn):
        def render(self):
            if self.steps == self.length and crashes:
                fuse.append(crashes.pop())
            return super().render()

    make = partial(Fragile, fuse=fuse, render_mode="rgb_array")
    with served(make, [1], on_client_lost="truncate") as server:
        result = evaluate(
            server, steer, [1], options={"length": 3}, videos="all", video_folder=tmp_path
        )
    assert not crashes and not math.isnan(result.mean_return)
    assert [steps_shown(each) for each in tmp_path.iterdir()] == [[0, 1, 2, 3]]


def test_videos_need_frames():
    with served(Worn, [1]) as server, pytest.raises(BridgeError, match="render_mode='rgb_array'"):
        evaluate(server, steer, SEEDS, videos="all")
