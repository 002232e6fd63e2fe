"""`stepwire audit` and `stepwire.audit`. tests/heavy/test_audit.py has more envs, and real ones."""

import json
import random
import subprocess
import sys

import numpy as np
import psutil
import pytest

import stepwire
from stepwire._audit.lab.fields import contrast, shown
from stepwire._cli import main
from tests.helpers import planted
from tests.helpers.audits import found, real_recovery, short_audit, source_at
from tests.helpers.support import client_environment, without_wait_notices


def test_a_sound_env_passes_and_leaves_this_process_as_it_was(monkeypatch, caplog):
    children, state = set(psutil.Process().children()), random.getstate()
    report = short_audit(monkeypatch, "CartPole-v1")
    assert set(psutil.Process().children()) <= children and random.getstate() == state
    assert report and report.reusable and not report.findings and not report.not_tried
    assert (report.episodes, len(report.tried)) == (6, 7)
    assert "no proof" in str(report) and "reuse_envs=True" in str(report)
    assert report.recovery == "quick" == real_recovery("CartPole-v1", caplog)


def test_a_counter_is_named_and_recovery_is_as_foretold(monkeypatch, caplog):
    report = short_audit(monkeypatch, planted.Counter)
    assert found(report) == [("fault", "hidden state")] and not report and not report.reusable
    (finding,) = report.findings
    assert (finding.episode, finding.step, finding.field) == (5, 1, "observation")
    assert finding.size == pytest.approx(0.5)
    assert finding.names == ("Counter.episodes",) and "(1, not 5)" in finding.cause
    assert report.recovery == "whole history" == real_recovery(planted.Counter, caplog)


def test_a_clock_is_named_with_its_line_and_recovery_is_as_foretold(monkeypatch, caplog):
    report = short_audit(monkeypatch, planted.Clock)
    assert found(report) == [("fault", "clock")]
    assert (report.findings[0].episode, report.findings[0].step) == (1, 4)
    assert "time.perf_counter()" in source_at(report.findings[0], planted)
    assert report.recovery == "diverges" == real_recovery(planted.Clock, caplog)


def test_a_global_generator_in_a_rare_branch_is_named_with_its_line(monkeypatch):
    report = short_audit(monkeypatch, planted.RareDraw)
    assert found(report) == [("fault", "global generator")]
    assert report.findings[0].step == 15 and "numpy.random" in report.findings[0].names
    assert "np.random.normal()" in source_at(report.findings[0], planted)


def test_the_order_of_a_set_is_named(monkeypatch):
    report = short_audit(monkeypatch, planted.SetOrder, episodes=2)
    assert found(report) == [("fault", "set order")]
    assert report.findings[0].names[0] == "SetOrder.fruit"


def test_a_reset_that_never_seeds_is_named(monkeypatch):
    report = short_audit(monkeypatch, planted.NeverSeeded)
    assert found(report) == [("fault", "unseeded")]
    assert (report.findings[0].step, report.findings[0].names[0]) == (0, "NeverSeeded._np_random")


def test_a_render_that_draws_is_named_though_the_factory_was_given_no_render_mode(monkeypatch):
    report = short_audit(monkeypatch, planted.DrawingRender, episodes=2)
    assert found(report) == [("fault", "render")]
    assert report.findings[0].names == ("DrawingRender._np_random",)


def test_the_command_finds_an_env_in_its_folder_and_keeps_its_prints_out_of_the_json(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.helpers.planted import Raising\n"
        "def make(word):\n"
        "    print(word)\n"
        "    return Raising()\n"
    )
    program = tmp_path / "bin/stepwire"  # in another folder, as an installed one is
    program.parent.mkdir()
    program.write_text("from stepwire._cli import main\nraise SystemExit(main())")
    command = [
        *without_wait_notices(program),
        "audit",
        "mine:make",
        "--env-kwargs",
        '{"word": "hello"}',
        "--json",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=client_environment(), capture_output=True, text=True
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], done.stderr.split()) == (1, False, ["hello"])
    (finding,) = report["findings"]
    assert (finding["kind"], finding["step"]) == ("error", 6)
    assert "ZeroDivisionError" in finding["seen"] and "1 / (self.steps - 6)" in finding["seen"]


def test_an_env_that_cannot_be_made_is_a_wrong_call(capsys, monkeypatch):
    monkeypatch.setattr("stepwire._cli.audit.unwind_on_sigterm", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["audit", "Pendulam-v1"]) == 2
    assert "Did you mean: `Pendulum`" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "Pendulum-v1", "--episodes", "1"])


@pytest.mark.parametrize("env", [planted.Sound(), [planted.Sound]])
def test_an_env_or_a_list_in_place_of_a_factory_is_refused(env):
    with pytest.raises(TypeError, match="one callable that makes an env"):
        stepwire.audit(env)


@pytest.mark.parametrize(
    ("one", "other", "words", "size"),
    [
        (np.uint8([1, 0]), np.uint8([1, 200]), "1 of 2 numbers: [1] is 0, not 200", 200),
        (np.array([np.nan, 1]), np.array([np.nan, 3]), "1 of 2 numbers: [1] is 1.0, not 3.0", 2),
        (np.nan, 1.0, "is nan, not 1.0", None),
        (0.0, -0.0, "other bits", 0),
        (True, False, "is True, not False", None),
        ("left", "right", "is 'left', not 'right'", None),
        (np.zeros(2), np.zeros(3), "is float64(2,), not float64(3,)", None),
    ],
)
def test_a_difference_is_put_in_words(one, other, words, size):
    said, gap = contrast(shown(one), shown(other))
    assert words in said and gap == size


def test_neither_the_package_nor_a_client_imports_the_audit():
    code = "import sys, stepwire._cli.client; sys.exit('stepwire._audit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
