"""`stepwire check` passes sound clients, and fails exactly the rule that a planted fault breaks."""

import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import msgpack
import psutil
import pytest

from stepwire._check import harness
from stepwire._cli import main
from tests.helpers.support import ROOT, STEPWIRE, address, until

PYTHON = shlex.quote(sys.executable)
PLAIN = "same_step seed"
EVERYTHING = (
    f"{PLAIN} reset_mask disabled next_step no_autoreset mask chunk call any_dtype lz4 digest "
    "sub_steps replay fingerprint rebuild resume"
)
REPLAY = "digest mask reset_mask replay"
PROBE = "--action-space", "box:2", "--state-keys", "t", "a"


class Report:
    def __init__(self, status, text):
        self.status, self.text = status, text
        self.words = " ".join(text.split())
        line = r"^(passed|FAILED|not supported|not checked) +(.+?)(?: \(.*)?$"
        self.rules = {rule: verdict for verdict, rule in re.findall(line, text, re.M)}

    def all(self, verdict):
        return [rule for rule, its in self.rules.items() if its == verdict]

    def assert_only_failure(self, rule, found):
        assert (self.status, self.all("FAILED")) == (1, [rule]), self.text
        assert re.search(f"Found: .*{found}.* Fix: ", self.words), self.text


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)

    def run(command, *flags):
        return Report(main(["check", "--client", command, *flags]), capsys.readouterr().out)

    return run


def faulty(fault, arguments=PLAIN, module="faulty_client"):
    """From bytecode and without `site`, since starting is most of what these clients cost."""
    packages = Path(msgpack.__file__).parents[1]
    variables = f"PYTHONDONTWRITEBYTECODE= PYTHONPATH={shlex.quote(str(packages))}"
    program = f"'import tests.helpers.{module}'"
    return f"{variables} exec {PYTHON} -Sc {program} {shlex.quote(fault)} {arguments}"


@pytest.mark.parametrize(
    ("link", "env"), [("ws", "Blackjack-v1"), ("tcp", "Pendulum-v1"), ("shm", "FrozenLake-v1")]
)
def test_our_own_client_passes_every_rule(check, link, env):
    report = check(f"{PYTHON} -m stepwire client {env} --num-envs 2", "--listen", address(link))
    assert report.status == 0 and report.all("passed") == list(report.rules), report.text
    assert set(EVERYTHING.split()[2:]) < set(report.rules)


@pytest.mark.parametrize("more", ["", "columns"])
def test_the_client_that_carries_the_faults_is_otherwise_sound(check, monkeypatch, more):
    monkeypatch.setenv("STEPWIRE_TOKEN", "one of the user's own")
    report = check(faulty("none", f"{EVERYTHING} {more}"))
    passed = [rule for rule in report.rules if rule not in ("table", "" if more else "columns")]
    assert report.status == 0 and report.all("passed") == passed, report.text


IN_A_TABLE = {
    "ends its turn wrongly": ("table_view.ANSWERED = 7", "must write 2 or 3"),
    "writes no rows": ("sheets.TableSheet.put = lambda *_: True", "wrong final observation"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="shm:// needs Linux")
@pytest.mark.parametrize("fault", IN_A_TABLE)
def test_a_fault_in_the_table_fails_its_rule_alone(check, fault):
    planted, found = IN_A_TABLE[fault]
    program = (
        "import stepwire; from stepwire._client import table_view; "
        "from stepwire._client.serving import sheets; "
        f"{planted}; stepwire.run_client('FrozenLake-v1', 2)"
    )
    check(f"{PYTHON} -c {shlex.quote(program)}").assert_only_failure("table", found)


def test_what_a_client_lacks_is_not_a_failure(check):
    report = check(faulty("has no token", "next_step"))
    assert report.status == 0, report.text
    assert {"seeding", "token", "terminal observations", "chunk"} < set(report.all("not supported"))
    assert "next_step (in form only" in report.text


def test_a_rule_that_was_not_reached_is_not_passed(check):
    report = check(faulty("none"), "--steps", "2")
    assert report.status == 0 and report.all("not checked") == ["terminal observations"]
    assert "raise --steps" in report.text


@pytest.mark.parametrize(
    ("fault", "features", "rule", "found"),
    [
        ("a malformed space", "", "join", "malformed space"),
        ("answers twice", "", "messages", "request 1 when 2 was due"),
        ("an element too many", "", "shapes", "has 24 bytes"),
        ("float64 observations", "", "dtypes", "has 32 bytes"),
        ("float32 rewards", "", "dtypes", "float64 `rewards`"),
        ("integer rewards", "", "dtypes", "5e-324"),
        ("leaves its bounds", "", "bounds", "102"),
        ("no finals", "", "terminal observations", r"due for envs \[0\]"),
        ("the final is the reset's", "", "terminal observations", "next episode's first"),
        ("a stale final", "", "terminal observations", "the one before it"),
        ("ignores seeds", "mask", "seeding", "at the first reset"),
        ("seeds with its pid", "", "seeding", "in a new process"),
        ("one seed for all", "", "seeding", "started alike"),
        ("reseeds every episode", "", "seeding", "without a seed"),
        ("fails on done", "", "stop", "status 3"),
        ("rejoins on done", "", "stop", "connected again"),
        ("fails on resync", "", "resync", "status 3"),
        ("keeps its id", "", "resync", "old `id`"),
        ("dials once", "", "retry", "second connection"),
        ("fails on wait", "", "retry", "code wait"),
        ("fails on full", "", "refusal", "code full"),
        ("succeeds when refused", "", "refusal", "status 0"),
        ("succeeds when cut off", "", "lost link", "status 0"),
        ("swaps the nonces", "", "token", "its proof is wrong"),
        ("trusts any server", "", "token", "proof was wrong"),
        ("sends no frame", "columns", "columns", "no frame"),
        ("announces no shape", "columns", "columns", "named schema 1"),
        ("swaps its rows", "columns", "columns", "infos .* differ .* at request 2"),
        ("pads its frames", "columns", "columns", "must end with 16 bytes"),
        ("ignores byte 0 in a step", "columns mask", "mask", "not to step"),
        ("runs a request twice", "columns resume", "resume", "another reply"),
        ("ignores byte 0 in a reset", "reset_mask disabled", "reset_mask", "not to be touched"),
        ("always autoresets", "disabled", "disabled", "final observations"),
        ("steps on byte 2", "next_step", "next_step", "not to step"),
        ("cannot step past the end", "disabled no_autoreset", "no_autoreset", "is over"),
        ("ignores byte 0 in a step", "mask digest", "mask", "not to step"),
        ("reads chunks time first", "chunk digest", "chunk", "in its reward at step 2"),
        ("lists sub-steps time first", "chunk sub_steps", "sub_steps", "in its observation"),
        ("digests no sub-step", "chunk digest sub_steps", "sub_steps", "earlier sub-step"),
        ("tells no success", "chunk sub_steps", "sub_steps", "not what its `infos` say"),
        ("tells success only with every_step", "chunk sub_steps", "sub_steps", "not the same"),
        ("serves private names", "call", "call", "underscore"),
        ("assumes float32", "any_dtype", "any_dtype", "<f8"),
        ("a size prefix", "lz4", "lz4", "corrupt"),
        ("digests no final", "digest", "digest", "wrong final observation"),
        ("restores no generator", REPLAY, "replay", "at the reset"),
        ("has one fingerprint", f"call {REPLAY} fingerprint", "fingerprint", "stayed the same"),
        ("rebuilds nothing", "call rebuild", "rebuild", r"the old ones were \[0, 1\]"),
        ("rebuilds all", "call rebuild", "rebuild", r"the old ones were \[\]"),
        ("runs a request twice", "resume", "resume", "another reply"),
        ("forgets its run on wait", "resume", "resume", "another `id`"),
        ("resumes without the run", "resume", "resume", "without the `run`"),
    ],
)
def test_a_native_fault_fails_its_own_rule(check, fault, features, rule, found):
    check(faulty(fault, f"{PLAIN} {features}"), "--steps", "24").assert_only_failure(rule, found)


@pytest.mark.parametrize(
    ("arguments", "flags", "lacks"),
    [
        ("--reuse --api-key-env STEPWIRE_TOKEN", PROBE, ["seeding"]),
        (
            "--env atari-like --num-envs 2",
            ("--action-space", "discrete:4", "--image-key", "0", "3"),
            ["reuse-feedback-obs", "seeding", "chunk", "token"],
        ),
        (
            "--env depth --action-dim 1",
            ("--action-space", "discrete:4", "--image-key", "eye", "--flat-actions"),
            ["reuse-feedback-obs", "seeding", "token"],
        ),
    ],
)
def test_the_plugrl_client_passes(check, arguments, flags, lacks):
    report = check(f"{PYTHON} tests/helpers/plugrl_client.py $STEPWIRE_CONNECT {arguments}", *flags)
    assert report.status == 0 and not report.all("not checked"), report.text
    assert report.all("not supported") == lacks


@pytest.mark.parametrize(
    ("fault", "rule", "found"),
    [
        ("leaves an env out", "messages", "all its 2 envs"),
        ("a column of rewards", "shapes", r"\(2, 1\)"),
        ("one row", "shapes", "not 2 rows"),
        ("float flags", "dtypes", "float64"),
        ("feeds back the reset", "terminal observations", "next episode's first"),
        ("reuses a terminal observation", "reuse-feedback-obs", "had ended"),
        ("reuses after a resync", "resync", "before any feedback"),
        ("rejoins on stop", "stop", "connected again"),
        ("dials once", "retry", "second connection"),
        ("feeds back every sub-step", "chunk", "while its infer was due"),
        ("a bearer token", "token", "Authorization"),
    ],
)
def test_a_plugrl_fault_fails_its_own_rule(check, fault, rule, found):
    command = faulty(fault, 1 if rule == "chunk" else 2, "faulty_plugrl_client")
    report = check(command, "--action-space", "discrete:2", "--steps", "24")
    report.assert_only_failure(rule, found)


def test_a_plugrl_client_needs_its_flags(check, capsys):
    command = f"{PYTHON} tests/helpers/plugrl_client.py $STEPWIRE_CONNECT"
    check(command).assert_only_failure("join", r"states are: 't' \(1,\).*--state-keys")
    assert main(["check", "--client", command, "--state-keys", "t"]) == 1
    assert "--action-space" in capsys.readouterr().err


def test_output_is_shown_as_text(check, monkeypatch):
    monkeypatch.setattr(harness, "_LAST_WORDS", 30)  # that wait ends when the client does
    report = check(faulty("refuses unknown keys"))
    report.assert_only_failure("messages", "the answer to a `reset`")
    assert r"| \x1b[2J\x1b]0;title\x07an unknown key" in report.text and "\x1b" not in report.text


def test_a_missing_program_fails_at_once(check):
    report = check("./no-such-program", "--timeout", "3600")
    report.assert_only_failure("join", "status 127")
    assert "no-such-program" in report.text


def test_a_frozen_client_does_not_hang_the_check(check):
    report = check(faulty("freezes"), "--timeout", "4")
    assert report.all("FAILED")[0] == "messages"
    assert "the answer to a `step` did not come within 4 s" in report.words


def test_endless_output_is_cut_short(check):
    report = check("yes", "--timeout", "0.2")
    report.assert_only_failure("join", "within 0.2 s")
    assert len(report.text) < 1000


def stubborn(path):
    """Never connects, ignores SIGTERM, and has a child."""
    return f"trap '' TERM; sleep 600 & echo $$ $! > {path}.new; mv {path}.new {path}; wait"


def ended(path):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(gone(int(pid)) for pid in path.read_text().split())


def test_no_process_outlives_a_failure(check, tmp_path, monkeypatch):
    def start_fully(*arguments, start=harness.Harness.start):
        start(*arguments)
        until((tmp_path / "pids").exists)

    monkeypatch.setattr(harness.Harness, "start", start_fully)
    check(stubborn(tmp_path / "pids"), "--timeout", "1").assert_only_failure("join", "within 1 s")
    until(lambda: ended(tmp_path / "pids"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_check(spawn, tmp_path, number):
    path = tmp_path / "pids"
    process = spawn(*STEPWIRE, "check", "--client", stubborn(path))
    until(path.exists)
    assert not ended(path)
    process.send_signal(number)
    assert process.wait(30) in (130, -signal.SIGKILL)
    until(lambda: ended(path))


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(
            ("--action-space", v)
            for v in ("7", "box:0", "box:1:2:1", "box:99999x99999", "discrete:x")
        ),
        ("--listen", "ws://0.0.0.0:0"),
        ("--listen", "wss://127.0.0.1:0"),
        ("--timeout", "nan"),
    ],
)
def test_a_bad_flag_is_refused(capsys, flag, value):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--client", "true", flag, value])
    assert f"argument {flag}: " in capsys.readouterr().err


def test_an_address_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"ws://127.0.0.1:{taken.getsockname()[1]}"
        assert main(["check", "--client", "true", "--listen", listen]) == 1
    assert f"Cannot listen on {listen}" in capsys.readouterr().err
