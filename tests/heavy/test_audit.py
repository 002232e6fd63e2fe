"""`stepwire.audit` on real envs and on more planted ones, and against real recoveries."""

import subprocess
import sys
from functools import partial

import gymnasium
import pytest

from tests.helpers import hiding, planted
from tests.helpers.agents import Skirmish, unlike
from tests.helpers.audits import foretold_recovery, found, real_recovery, short_audit
from tests.helpers.manual import blocks, example
from tests.helpers.support import STEPWIRE, client_environment

pytestmark = pytest.mark.timeout(400)
FAULT, WARNING = "fault", "warning"


@pytest.mark.parametrize(
    ("env", "recovery"),
    [("LunarLander-v3", "whole history"), ("Hopper-v5", "quick"), ("ALE/Pong-v5", "quick")],
)
def test_real_envs_pass_and_recover_as_foretold(env, recovery, monkeypatch, caplog):
    def make():
        if env.startswith("ALE"):
            import ale_py  # noqa: F401
        return gymnasium.make(env, max_episode_steps=30)

    report = short_audit(monkeypatch, make, episodes=4)
    assert report.passed and report.reusable, report
    assert report.recovery == recovery == real_recovery(make, caplog)


def test_bipedal_walker_s_world_is_found(monkeypatch):
    report = short_audit(monkeypatch, "BipedalWalker-v3", episodes=20, max_steps=60)
    (fault,) = [each for each in report.findings if each.severity == FAULT]
    assert fault.kind == "hidden state" and "BipedalWalker.world" in fault.names
    assert report.recovery == "whole history" and not report.reusable


@pytest.mark.parametrize(
    "env",
    [
        *(pytest.param(partial(hiding.Hider, place, 10**6), id=place) for place in hiding.PLACES),
        planted.Numbered,
        planted.DrawWhenMade,
        Skirmish,
    ],
)
def test_the_verdict_on_recovery_is_what_a_real_one_does(env, caplog):
    hiding.forget()
    assert foretold_recovery(env) == real_recovery(env, caplog)


@pytest.mark.parametrize(
    ("env", "findings", "named"),
    [
        (planted.Deadline, [(FAULT, "clock")], "monotonic() at planted.py"),
        (planted.Calendar, [(FAULT, "clock")], "now() at planted.py"),
        (planted.ClockAtImport, [(FAULT, "unrepeatable")], "planted.IMPORTED_AT"),
        (planted.Timed, [(WARNING, "info")], "info['took']"),
        (planted.UnreachedDraw, [(WARNING, "global generator")], "normal() at planted.py"),
        (planted.DrawWithNoEffect, [(FAULT, "global generator")], "generator of random"),
        (planted.DrawWhenMade, [(FAULT, "global generator")], "DrawWhenMade.wind"),
        (planted.SeedsTheGlobal, [(FAULT, "global generator")], "With a second env"),
        (planted.SetOrderAtImport, [(FAULT, "set order")], "planted.ORDERED_AT_IMPORT"),
        (partial(planted.Counter, 10**6), [(WARNING, "hidden state")], "Counter.episodes"),
        (planted.TidiesAtTheEnd, [(FAULT, "hidden state")], "TidiesAtTheEnd.tired (0, not 5)"),
        (planted.ClassCounter, [(FAULT, "hidden state"), (FAULT, "shared state")], "Counter.total"),
        (planted.SharedList, [(FAULT, "shared state")], "SharedList.trail"),
        (planted.UnseededWithoutASeed, [(FAULT, "unseeded")], "episode 2 (no new seed)"),
        (planted.SamplesItsSpace, [(FAULT, "unseeded")], "of SamplesItsSpace.action_space"),
        (planted.FixedSeed, [(WARNING, "ignored seed")], "not reach FixedSeed._np_random"),
        (planted.GloballyDrawingRender, [(FAULT, "render")], "np.random"),
        (planted.OutOfBounds, [(WARNING, "space")], "is 8.0 at [0], outside 0.0 to 7.0"),
        (planted.OneArray, [(FAULT, "reused array")], "OneArray.seen"),
        (planted.OneArrayAnEpisode, [(WARNING, "reused array")], "OneArrayAnEpisode.seen"),
        (planted.Exiting, [(FAULT, "error")], "exited with status 3"),
        (partial(planted.batch, "Counter"), [(FAULT, "hidden state")], "SyncVectorEnv.envs"),
    ],
    ids=lambda value: getattr(value, "__name__", "-"),
)
def test_a_planted_fault_is_found_and_nothing_else(env, findings, named, monkeypatch):
    report = short_audit(monkeypatch, env)
    assert found(report) == findings
    assert named in f"{report.findings[0].seen} {report.findings[0].cause}"
    assert report.passed == (findings[0][0] == WARNING)


def test_saved_state_passes_but_the_report_advises_against_reuse(monkeypatch, caplog):
    report = short_audit(monkeypatch, planted.SavedCounter)
    assert found(report) == [(WARNING, "saved state")] and report.passed and not report.reusable
    assert "Do not set reuse_envs" in str(report)
    assert report.recovery == "quick" == real_recovery(planted.SavedCounter, caplog)


def test_a_counter_with_the_name_of_a_class_s_value_is_not_hidden_by_it(caplog):
    assert foretold_recovery(planted.Shadowing) == "whole history"
    assert real_recovery(planted.Shadowing, caplog) == "whole history"


def test_a_simulator_that_starts_only_once_in_a_process_passes(monkeypatch):
    monkeypatch.setenv("SIMULATOR_OF", "nobody")  # so that it is taken back afterwards
    report = short_audit(monkeypatch, planted.OncePerProcess, episodes=4)
    assert report.passed and report.reusable and report.recovery == "quick", report
    assert "already been started" in report.not_tried[0]


def test_what_the_script_has_set_and_no_client_gets_is_found(monkeypatch):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(2 * usual)
    try:
        assert found(short_audit(monkeypatch, planted.ReadsASetting)) == [(FAULT, "script state")]
    finally:
        sys.setswitchinterval(usual)


def test_a_render_that_ends_its_process_is_reported_as_not_tried(monkeypatch):
    report = short_audit(monkeypatch, planted.CrashingRender, episodes=2)
    assert report.passed and "exited with status 3" in report.not_tried[0]


@pytest.mark.parametrize(
    ("env", "recovery"),
    [
        (planted.Masked, "quick"),
        (unlike, "quick"),
        (partial(planted.batch, "Sound"), "unsupported"),
    ],
)
def test_masks_agents_and_batches_pass(env, recovery, monkeypatch):
    report = short_audit(monkeypatch, env, episodes=4)
    assert report.passed and report.recovery == recovery, report


def test_the_manual_s_example_prints_what_the_page_shows(tmp_path):
    page = "envs/audit.md"
    (tmp_path / "maze.py").write_text(example(page))
    command = [*STEPWIRE, *blocks(page, "sh")[0].split()[1:]]
    done = subprocess.run(
        command, cwd=tmp_path, env=client_environment(), capture_output=True, text=True
    )
    assert done.returncode == 1 and blocks(page, "text")[0].strip() in done.stdout
    subprocess.run([sys.executable, "-c", example(page, "In Python")], check=True)
