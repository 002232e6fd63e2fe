"""The command env, and the runtime that drives it across a bridge."""

import os
import shlex
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil
import pytest

from stepwire import BridgeServer, ClientLost, Unsupported
from stepwire.launch import Local
from stepwire.sandbox import BridgeRuntime, CommandEnv
from tests.helpers.support import address, pids, until
from tests.helpers.threads import Threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="daemons are ended only on Linux")

NAME = "stepwire.sandbox:CommandEnv"
# A plain job, one in a group of its own, and a daemon that ignores SIGTERM. Each notes its id.
STRAYS = """
: > ids
sleep 600 & echo $! >> ids
(set -m; sleep 600 & echo $! >> ids)
(setsid bash -c 'trap "" TERM; sleep 600 & echo $! >> ids; wait' &)
until [ $(wc -l < ids) = 3 ]; do sleep 0.01; done
mv ids strays
"""


def strays_alive(folder):
    ids = (folder / "strays").read_text().split()
    assert len(ids) == 3
    return [pid for pid in ids if psutil.pid_exists(int(pid))]


@pytest.fixture
def runtime(closing):
    def make(listen=None, **env_kwargs):
        return closing(BridgeRuntime(launcher=Threads(NAME, 1, env_kwargs), listen=listen))

    return make


def test_output_and_exit_codes(runtime, link):
    shell = runtime(address(link))
    assert shell.demux_run("echo out; echo é >&2") == ("out\n", "é\n", "0")
    assert shell.run("echo err >&2; echo out; exit 3") == ("out\nerr\n", "Error: Exit code 3")
    assert shell.run(r"printf 'a\0b\377\r\n'") == ("a\0b\ufffd\r\n", "0")


def test_commands_behave_as_under_bash_with_no_input(runtime):
    shell = runtime()
    assert shell.run("") == ("", "0")
    assert shell.run("cat\nread line || echo nothing") == ("nothing\n", "0")
    assert shell.run("yes | head -1") == ("y\n", "0")
    assert shell.run("cat <<'E'\n$HOME `x` \\\nE") == ("$HOME `x` \\\n", "0")
    assert shell.run("kill 0") == ("", "Error: Exit code 143")
    assert shell.run("no-such-program")[1] == "Error: Exit code 127"


def test_files_last_until_a_reset_and_the_folder_is_removed(runtime):
    shell = runtime()
    first = shell.run("mkdir sub; echo kept > sub/file; pwd; cd sub")[0].strip()
    assert shell.run("cat sub/file") == shell.run("cat file", workdir="sub") == ("kept\n", "0")
    shell.reset()
    assert shell.run('ls; rmdir "$PWD"') == ("", "0")
    second = shell.run("pwd")[0].strip()
    assert os.path.isdir(second)
    shell.close()
    assert not os.path.exists(first) and not os.path.exists(second)


def test_a_given_workdir_is_made_and_never_cleared(runtime, tmp_path):
    shell = runtime(workdir=str(tmp_path / "work"))
    shell.run("echo kept > file")
    shell.reset()
    assert shell.run("ls", workdir=tmp_path) == ("work\n", "0")
    shell.close()
    assert (tmp_path / "work/file").read_text() == "kept\n"


def test_a_command_of_a_megabyte_runs(runtime):
    text = "it's " + "é line\n" * 125_000
    assert runtime().run(f"printf %s {shlex.quote(text)}") == (text, "0")


@pytest.mark.parametrize(
    ("command", "workdir", "reason"),
    [
        ("touch ran; \0", None, "NUL"),
        ("touch ran #" + "x" * 502, None, "513 bytes, and the limit is 512"),
        ("touch ran # \ud800", None, "surrogates"),
        ("touch ran", "missing", "No such file"),
        (["touch", "ran"], None, "must be a string"),
    ],
    ids=["NUL", "long", "surrogate", "workdir", "list"],
)
def test_a_command_that_cannot_run_is_a_result(runtime, command, workdir, reason):
    shell = runtime(max_output_bytes=1024)
    stdout, stderr, code = shell.demux_run(command, workdir=workdir)
    assert (stdout, code) == ("", "Error: Exit code 126") and reason in stderr
    assert shell.run("ls") == ("", "0")


def test_long_output_keeps_its_ends(runtime):
    shell, whole = runtime(max_output_bytes=1024), "".join(f"{n}\n" for n in range(1, 100_001))
    cut = f"{whole[:512]}\n[{len(whole) - 1024} bytes left out]\n{whole[-512:]}"
    assert shell.demux_run("seq 100000; seq 100000 >&2") == (cut, cut, "0")
    assert shell.run("seq 100000 | head -c 1024") == (whole[:1024], "0")


def test_a_flood_of_output_takes_little_memory(closing):
    env = closing(CommandEnv(max_output_bytes=1024))
    tracemalloc.start()
    try:
        action = {"command": "head -c 50000000 /dev/zero", "timeout": 60, "workdir": ""}
        result = env.step(action)[0]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "[49998976 bytes left out]" in result["stdout"]
    assert peak < 5_000_000


@pytest.mark.parametrize(("asked", "allowed"), [(0.2, 300), (300, 0.2)])
def test_the_shorter_time_limit_holds(runtime, asked, allowed):
    shell = runtime(max_seconds=allowed)
    ended = "", "The command was ended after 0.2 s.\n", "Error: Exit code 124"
    assert shell.demux_run("exec >&- 2>&-; sleep 600", asked) == ended


def test_what_a_command_started_ends_with_it(runtime, tmp_path):
    assert runtime(workdir=str(tmp_path)).run(STRAYS + "echo done") == ("done\n", "0")
    assert not strays_alive(tmp_path)


def test_what_a_command_started_ends_at_the_time_limit(runtime, tmp_path):
    shell = runtime(workdir=str(tmp_path))
    for seconds in (0.5, 3, 20):  # a busy machine may not get that far in the shorter times
        stdout, _, code = shell.demux_run(f"echo so far\n{STRAYS}sleep 600", seconds)
        if (tmp_path / "strays").exists():
            break
    assert (stdout, code) == ("so far\n", "Error: Exit code 124")
    assert not strays_alive(tmp_path)


def test_what_a_command_started_ends_when_the_client_is_killed(closing, tmp_path):
    shell = closing(BridgeRuntime(launcher=Local(NAME, env_kwargs={"workdir": tmp_path})))
    [client] = pids(shell.server)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(shell.run, STRAYS + "sleep 600")
        until((tmp_path / "strays").exists)
        assert len(strays_alive(tmp_path)) == 3
        os.kill(client, signal.SIGKILL)
        with pytest.raises(ClientLost):
            running.result()
    until(lambda: not strays_alive(tmp_path))


def test_a_lost_client_is_not_answered_for_with_old_output(closing, tmp_path):
    launcher = Local(NAME, env_kwargs={"workdir": tmp_path})
    shell = closing(BridgeRuntime(launcher=launcher, on_client_lost="truncate"))
    shell.run("echo old")
    os.kill(pids(shell.server)[0], signal.SIGKILL)
    stdout, stderr, code = shell.demux_run("echo new")
    assert (stdout, code) == ("", "Error: Exit code -1") and "was lost" in stderr
    assert shell.run("echo new") == ("new\n", "0")


def test_commands_get_the_client_s_variables_but_not_the_token(closing, client):
    server = closing(BridgeServer(1, listen=address("tcp"), token="open-sesame", verify=True))
    process = client(NAME, server.addresses[0], STEPWIRE_TOKEN="open-sesame", SIDE="client")
    with BridgeRuntime(server) as shell:
        assert shell.run('echo "$SIDE:$STEPWIRE_TOKEN"') == ("client:\n", "0")
    assert process.wait(30) == 0


def test_the_env_needs_no_torch_and_has_no_id():
    code = "import sys, stepwire.sandbox, stepwire.trl; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not any("CommandEnv" in str(spec.entry_point) for spec in gymnasium.registry.values())


def test_bad_arguments_are_refused(runtime):
    with pytest.raises(Unsupported, match="runs no commands"):
        BridgeRuntime(launcher=Threads("CartPole-v1"))
    with pytest.raises(ValueError, match="one runtime for each agent"):
        BridgeRuntime(num_envs=2)
    with pytest.raises(ValueError, match="timeout must be a number"):
        runtime().run("true", timeout=float("nan"))
    for limit in ({"max_seconds": 0}, {"max_output_bytes": 10}):
        with pytest.raises(ValueError, match=next(iter(limit))):
            CommandEnv(**limit)
