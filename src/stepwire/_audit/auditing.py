"""`stepwire.audit`: records some episodes, runs the probes, and returns the report."""

import contextlib
from collections.abc import Mapping
from typing import Any

from stepwire._audit import findings
from stepwire._audit.lab.running import NotPossible, Subject
from stepwire._audit.labs import Crashed, Labs
from stepwire._audit.probes import Probes
from stepwire._audit.report import Report
from stepwire._audit.runs import Runs
from stepwire._client.making import Factory
from stepwire._errors import BridgeError
from stepwire._numbers import check_number
from stepwire._wording import printable

MAX_STEPS = 2000
FEWEST_EPISODES = 2  # one with a seed, and one without


def audit(
    env: str | Factory,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    max_steps: int = MAX_STEPS,
) -> Report:
    """Test whether an env gives the same run every time. The report is true if it has passed.

    `env` is a Gymnasium id, "module:factory" or a callable that makes an env. It takes random
    actions for `episodes`, by default at least 10 and enough for 10,000 steps. An episode is cut
    at `max_steps`. It raises BridgeError if the env cannot be made.

    Every second episode begins without a seed, as most do in training. Actions obey
    `action_masks()`, or an `action_mask` in the info or observation. The env may be of any API that
    a client serves, a vector env or one with several agents.
    """
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(
            "env must be a Gymnasium id, 'module:factory' or one callable that makes an env, since "
            f"an audit makes many. It is {printable(repr(env), 100)}"
        )
    check_number("episodes", episodes, FEWEST_EPISODES, whole=True, optional=True)
    check_number("max_steps", max_steps, 1, whole=True)
    return run_audit(Subject(env, dict(env_kwargs or {})), episodes, max_steps, has_script=True)


def run_audit(subject: Subject, episodes: int | None, max_steps: int, has_script: bool) -> Report:
    """With `has_script`, this process may have set something up for the env."""
    source = subject.source
    report = Report(source if isinstance(source, str) else "The env")
    with contextlib.closing(Labs(subject, has_script)) as labs:
        runs = Runs(labs)
        try:
            runs.record(episodes, max_steps)
            report.env = source if isinstance(source, str) else runs.description.name
            _probe(runs, report, has_script)
        except NotPossible as error:
            raise BridgeError(f"The env cannot be audited. {error}") from None
        except Crashed as error:
            report.findings.append(findings.crash(str(error)))
    return report


def _probe(runs: Runs, report: Report, has_script: bool) -> None:
    recorded = runs.recorded
    assert recorded.ending
    report.episodes, report.steps = len(runs.all), runs.steps_of(runs.all)
    report.findings += recorded.ending.habits
    if recorded.difference:
        report.findings.append(findings.error(recorded.difference))
        return
    probes = Probes(runs, report, has_script)
    with runs.progress("Auditing", probes.expected_steps()):
        probes.run()
