"""Short audits, and what a real recovery does."""

import contextlib
import re

import stepwire
from stepwire import Diverged
from stepwire._audit import probes
from stepwire._audit.lab.running import Subject
from stepwire._audit.labs import Labs
from stepwire._audit.recovery import outlook
from stepwire._audit.runs import Runs
from stepwire.launch import Local
from stepwire.server import BridgeServer
from tests.helpers.faults import kill
from tests.helpers.support import pids


def short_audit(monkeypatch, env, **options):
    """With one other hash seed, since each takes a new interpreter."""
    monkeypatch.setattr(probes, "_HASH_SEEDS", range(2, 3))
    return stepwire.audit(env, **{"episodes": 6} | options)


def found(report):
    return [(each.severity, each.kind) for each in report.findings]


def source_at(finding, module):
    """The line of that module which the finding's cause names first."""
    with open(module.__file__) as file:
        return file.readlines()[int(re.search(r"\.py:(\d+)", finding.cause)[1]) - 1]


def foretold_recovery(env, max_steps=100):
    """The audit's verdict, without its other probes."""
    with contextlib.closing(Labs(Subject(env, {}), has_script=True)) as labs:
        runs = Runs(labs)
        runs.record(6, max_steps)
        return outlook(runs, None).recovery


def real_recovery(env, caplog, episodes=4):
    """What happens when its client is killed after so many episodes."""
    caplog.clear()
    options = {"on_client_lost": "replay", "count_whole_envs": True}
    with BridgeServer(1, launcher=Local(env, 1), **options) as server:
        server.action_space.seed(0)
        server.reset(0)

        def step():
            return server.step([server.action_space.sample() for _ in range(server.num_envs)])

        while episodes:
            batch = step()
            episodes -= bool(batch.terminated[0] or batch.truncated[0])
        for _ in range(5):
            step()
        kill(*pids(server))
        try:
            step()
        except Diverged as error:
            assert "stepwire audit" in str(error)
            return "diverges"
    assert "has taken the lost client's place" in caplog.text
    return "whole history" if "is repeating its envs' whole history" in caplog.text else "quick"
