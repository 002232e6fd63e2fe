"""`stepwire plot`: what the picture shows, where it goes, and what a mistake is told."""

import argparse
import math
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import pytest

from stepwire._cli import plot
from stepwire._errors import BridgeError
from stepwire._records.log_writer import EpisodeLog


def make_log(path, returns):
    """Two slots, whose episodes all last 10 steps."""
    log = EpisodeLog(path)
    log.write([(10 * (i // 2 + 1), i % 2, value, 10) for i, value in enumerate(returns)])
    log.close()
    return path


def command(*words):
    parser = argparse.ArgumentParser()
    plot.add_arguments(parser)
    return plot.run(parser.parse_args(map(str, words)))


@pytest.fixture
def log(tmp_path):
    return make_log(tmp_path / "episodes.csv", range(40))


@pytest.fixture
def figures(monkeypatch):
    """The figures that were drawn."""
    drawn, real = [], plot._figure
    monkeypatch.setattr(plot, "_figure", lambda curves: drawn.append(real(curves)) or drawn[-1])
    return drawn


def test_the_picture_is_a_png_beside_the_first_log(log, tmp_path, capsys, figures):
    other = make_log(tmp_path / "other" / "run.csv", [5.0, 7.0])
    assert command(log, other) == 0
    assert str(tmp_path / "episodes.png") in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "episodes.png").shape[1] == 1200
    assert len(figures[0].axes[0].lines) == 2


def test_dots_are_episodes_and_the_line_is_their_trailing_mean(log, figures):
    plot.draw([log])
    axes = figures[0].axes[0]
    assert axes.collections[0].get_offsets().tolist() == [[20 * (i // 2 + 1), i] for i in range(40)]
    means = [[20, 0.5]] + [[20 * (k + 1), 2 * k - 0.5] for k in range(1, 20)]
    assert axes.lines[0].get_xydata().tolist() == means
    assert figures[0].legends[0].texts[0].get_text() == "episodes.csv (mean of last 4)"


def test_a_resaved_log_gives_the_same_picture(log):
    original = plot.draw([log]).read_bytes()
    header, *rows = log.read_text().replace(",", ";").replace(".", ",").splitlines()
    lines = ["\ufeffMy run;;;;", ";;;;", header.title(), *reversed(rows), ""]
    log.write_bytes("\r\n".join(lines).encode())
    assert plot.draw([log]).read_bytes() == original


def test_a_live_log_is_plotted_without_its_half_written_line(log, figures, caplog):
    writer = EpisodeLog(log)
    with log.open("a") as file:
        file.write("210,0,21,-99")
    before = log.read_bytes()
    plot.draw([log])
    writer.close()
    assert len(figures[0].axes[0].collections[0].get_offsets()) == 40
    assert "left out the last line" in caplog.text
    assert log.read_bytes() == before


def test_what_cannot_be_drawn_is_left_out_with_a_warning(tmp_path, figures, caplog):
    odd = make_log(tmp_path / "odd.csv", [1.0, math.nan, -math.inf, 3.0])
    plot.draw([odd, make_log(tmp_path / "new.csv", [])])
    assert [line.get_xydata().tolist() for line in figures[0].axes[0].lines] == [[[20, 1], [40, 3]]]
    assert "odd.csv: left out 2 episode" in caplog.text
    assert "new.csv has no finished episode" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids these names")
@pytest.mark.filterwarnings("error")
def test_file_names_stay_text(tmp_path, figures):
    folders = ["_$\\broken{$", "<b>&\x1b\u65e5"]
    logs = [make_log(tmp_path / folder / "e.csv", [1.0]) for folder in folders]
    with matplotlib.rc_context({"text.usetex": True}):
        ElementTree.parse(plot.draw(logs, tmp_path / "new" / "curves.svg"))
    assert [text.get_text() for text in figures[0].legends[0].texts] == [
        "_$\\broken{$/e.csv (mean of last 1)",
        "<b>&\\x1b\\u65e5/e.csv (mean of last 1)",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.csv"], "absent.csv: No such file"),
        (["."], "Cannot read the episode log"),
        (["empty.csv"], "nothing to plot yet"),
        (["episodes.csv", "--output", "empty.csv"], "must end in .png"),
        (["episodes.csv", "--output", "empty.csv/a.png"], "Cannot write"),
        (["log.png"], "it is one of the logs"),
    ],
)
def test_a_mistake_is_explained_and_changes_no_file(log, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    make_log(tmp_path / "empty.csv", [])
    make_log(tmp_path / "log.png", [1.0])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(BridgeError, match=message):
        command(*words)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_matplotlib_names_the_extra(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    with pytest.raises(BridgeError, match="plot extra"):
        plot.draw([log])
