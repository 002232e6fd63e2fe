"""`Local`, and what the other launchers do without Ray or OpenSandbox's SDK."""

import errno
import functools
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import gymnasium
import psutil
import pytest
import zmq.auth

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire._processes import cores
from stepwire.launch import Local, OpenSandbox, Ray, _jobs, _opensandbox, _remote
from tests.helpers.envs import Counter
from tests.helpers.faults import kill
from tests.helpers.launching import Holder, certificate, gone, started_by
from tests.helpers.support import ROOT, pids, reserved_address, until

THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_uneven_shares_fill_the_slots_in_order_from_a_list_of_factories():
    factories = [functools.partial(Counter, reward=slot) for slot in range(5)]
    with BridgeServer(launcher=Local(factories, 2, env_kwargs={"length": 7})) as server:
        assert server.call("get", "reward") == [0, 1, 2, 3, 4]
        assert server.call("get", "length") == [7] * 5
        first, second = pids(server)
        assert server.call("get", "pid") == [first] * 3 + [second] * 2


def test_one_launcher_serves_two_servers_and_limits_their_threads(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 6)
    for name in THREAD_LIMITS:
        monkeypatch.delenv(name, raising=False)
    launcher = Local(Holder)
    with BridgeServer(2, launcher=launcher) as first:
        monkeypatch.setenv("MKL_NUM_THREADS", "5")
        with BridgeServer(1, launcher=launcher) as second:
            assert [first.call("call", "getenv", [n]) for n in THREAD_LIMITS] == [["3", "3"]] * 3
            theirs = [second.call("call", "getenv", [name])[0] for name in THREAD_LIMITS]
            assert theirs == [None, None, "5"]  # the user has chosen
        assert first.reset().observations.shape == (2, 1)


MAIN = """
import sys
sys.path.insert(0, sys.argv[1])
import gymnasium
from stepwire import BridgeServer
from stepwire.launch import Local
from tests.helpers.envs import Counter

class Mine(Counter):
    pass

def factory():
    return [Mine(reward=1), gymnasium.make("Mine-v0"), gymnasium.make("CartPole-v1")][next(turns)]

turns = iter(range(3))
gymnasium.register("Mine-v0", "__main__:Mine", kwargs={"reward": 2})
gymnasium.register("CartPole-v1", Mine, kwargs={"reward": 3})
for env, count in ("__main__:factory", 3), ("Mine", 1):
    with BridgeServer(count, launcher=Local(env, 1)) as server:
        print("rewards", server.call("get", "reward"))
"""


def test_what_main_defines_registers_or_puts_on_the_path_reaches_the_client(spawn, tmp_path):
    (tmp_path / "train.py").write_text(MAIN)
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd/numpy.py").write_text("raise SystemExit('not on the path of the trainer')")
    trainer = spawn(
        sys.executable, tmp_path / "train.py", ROOT, cwd=tmp_path / "cwd", PYTHONPATH=""
    )
    output = trainer.communicate()[0]
    assert re.findall("rewards (.*)", output) == ["[1, 2, 3]", "[2]"], output


def broken():
    threading.Thread(target=threading.Event().wait).start()  # it would keep the process alive
    raise ZeroDivisionError("no licence for the simulator")


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ("NoSuchEnv-v0", "Cannot make 'NoSuchEnv-v0'"),
        (
            "tests.helpers.envs:Countre",
            "Nor has the module tests.helpers.envs a factory named 'Countre'",
        ),
        ("./tests/helpers/envs.py:Counter", "not a file, as in 'envs:Counter'"),
        (broken, "(?s)in broken.*ZeroDivisionError: no licence"),
    ],
)
def test_a_client_that_cannot_start_is_reported_with_its_own_error(env, said):
    server = BridgeServer(1, launcher=Local(env), timeout=None)
    with pytest.raises(BridgeError, match=said):
        server.wait()


def test_an_unpicklable_factory_ends_the_clients_before_it():
    lock = threading.Lock()
    with pytest.raises(BridgeError, match=r"cannot be sent to a client: .*lock.*module:factory"):
        BridgeServer(launcher=Local([Counter, lambda: lock], 2))


def test_a_process_that_cannot_start_ends_the_clients_before_it(monkeypatch):
    started = []

    def only_once(*args, start=subprocess.Popen, **kwargs):
        if started:
            raise OSError(errno.EAGAIN, "no more processes")
        started.append(start(*args, **kwargs))
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", only_once)
    with pytest.raises(BridgeError, match=r"Cannot start a client process.*no more processes"):
        BridgeServer(2, launcher=Local(Counter, 2, environ={"GPU": "{index}"}))  # two templates
    assert started[0].returncode is not None


@pytest.mark.parametrize(
    ("make", "error", "said"),
    [
        (lambda: Local(Counter()), TypeError, "not <tests.helpers.envs.Counter"),
        (lambda: Local([]), TypeError, "a list of such callables"),
        (lambda: Local(Counter, 0), ValueError, "clients must be"),
        (lambda: BridgeServer(2, launcher=Local(Counter, 3)), ValueError, "3 clients cannot"),
        (lambda: BridgeServer(3, launcher=Local([Counter] * 2)), ValueError, "2 factories"),
        (lambda: Ray(Counter, resources={"num_gpus": 1}), ValueError, "Ray calls 'GPU'"),
        (lambda: Ray(Counter, resources={"CPU": -1}), ValueError, "at least 0"),
        (lambda: Ray(Counter, trainer_host="tcp://a:1"), ValueError, "no scheme or port"),
        (lambda: Ray(Counter, trainer_host="a:8800"), ValueError, "no scheme or port"),
        (lambda: OpenSandbox(Counter, requirements=["-r x"]), ValueError, "not a requirement"),
        (lambda: OpenSandbox(Counter, requirements="stepwire"), ValueError, "trainer's copy"),
        (lambda: OpenSandbox(Counter, files=["no/such"]), FileNotFoundError, "no.such"),
    ],
)
def test_bad_arguments_are_refused(make, error, said):
    with pytest.raises(error, match=said):
        make()


@pytest.mark.parametrize(("launcher", "extra"), [(Ray, "ray"), (OpenSandbox, "opensandbox")])
def test_a_missing_extra_is_named(monkeypatch, launcher, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(BridgeError, match=f"pip install {extra}$"):
        launcher(Counter)


def test_close_ends_a_stuck_env_and_what_the_envs_started(tmp_path):
    with BridgeServer(2, launcher=Local(Holder, 2, env_kwargs={"folder": tmp_path})) as server:
        processes = server.call("get", "pid") + server.call("call", "start_helper")
        server.call("call", "ignore_sigterm", slots=[1])
        server.reset()
        server.call("set", "trouble", [str(tmp_path / "stuck")], slots=[1])
        server.send([[0.0], [0.0]])
        until((tmp_path / "stuck").exists)
    until(lambda: gone(processes))
    assert (tmp_path / f"closed {processes[0]}").exists()


def test_close_waits_for_every_env_and_tells_of_one_that_fails(tmp_path, monkeypatch, caplog):
    class Slow(Counter):
        def close(self):
            until((tmp_path / "go").exists)
            (tmp_path / f"closed {self.reward}").touch()
            assert self.reward != 0, "the video was not written"

    monkeypatch.setattr(_jobs, "GRACE", 0.01)
    server = BridgeServer(launcher=Local([functools.partial(Slow, reward=n) for n in (0, 1)], 1))
    server.reset()
    closer = threading.Thread(target=server.close)
    closer.start()
    until(lambda: "for clients to close their envs" in caplog.text)
    (tmp_path / "go").touch()
    closer.join()
    assert sorted(path.name for path in tmp_path.glob("closed *")) == ["closed 0", "closed 1"]
    assert re.search(r"(?s)slot 0 did not close: .*the video was not written", caplog.text)


def test_a_client_that_never_finishes_closing_is_ended_with_a_warning(monkeypatch, caplog):
    class Stuck(Counter):
        def close(self):
            threading.Event().wait()

    monkeypatch.setattr(_jobs, "GRACE", 0.01)
    monkeypatch.setattr(_jobs, "CLOSING", 0.01)
    with BridgeServer(1, launcher=Local(Stuck)) as server:
        server.reset()
    assert "may lose their envs' files" in caplog.text


def test_clients_and_what_they_started_end_when_the_trainer_is_killed(spawn, tmp_path):
    launcher = f"Local(Holder, 2, env_kwargs={{'folder': {str(tmp_path)!r}}})"
    trainer, processes = started_by(spawn, launcher, stuck=tmp_path / "stuck")
    assert len(processes) == 4
    trainer.kill()
    until(lambda: gone(processes))
    assert len(list(tmp_path.glob("closed *"))) == 2


def test_a_client_that_is_sent_sigterm_closes_its_env_and_is_not_said_to_have_succeeded(tmp_path):
    with BridgeServer(1, launcher=Local(Holder, env_kwargs={"folder": tmp_path})) as server:
        server.reset()
        (pid,) = pids(server)
        child = server._run.clients.fleet._running[0]
        os.kill(pid, signal.SIGTERM)
        until(child.has_ended)
        assert child.code == 143
        with pytest.raises(ClientLost, match="SIGTERM"):
            server.step([[0.0]])
    assert (tmp_path / f"closed {pid}").exists()


def test_a_replacement_starts_in_the_folder_of_the_first(tmp_path, monkeypatch):
    with BridgeServer(1, launcher=Local(Holder), on_client_lost="replay") as server:
        server.reset(1)
        folder, (pid,) = os.getcwd(), pids(server)
        monkeypatch.chdir(tmp_path)
        kill(pid)
        assert server.step([[0.0]]).observations.tolist() == [[1.0]]
        assert pids(server) != [pid]
        assert psutil.Process(*pids(server)).cwd() == folder


class Elsewhere(_remote.RemoteLauncher):
    """Runs in threads what would be sent to other machines, with the trainer's keys removed."""

    def __init__(self, keys, trainer_host=None):
        super().__init__(Counter, 1, None, trainer_host)
        self.keys = keys

    def _own_host(self):
        return "127.0.0.1"

    def start(self, plan):
        self.token, self.jobs = plan.token, self._packed_jobs(plan, 1)
        for path in self.keys:
            Path(path).unlink()
        return _remote.SupervisedFleet(
            lambda slots, _: _jobs.run_packed(self.jobs[slots].packed), self.jobs
        )


def test_other_machines_get_a_token_and_the_public_curve_key_only(tmp_path):
    keys = zmq.auth.create_certificates(tmp_path, "server")
    public, secret = zmq.auth.load_certificate(keys[1])
    launcher = Elsewhere(keys)
    with BridgeServer(1, launcher=launcher, curve_key=keys[1]) as server:
        assert server.reset().observations.tolist() == [[0.0]]
    ((packed, _),) = launcher.jobs.values()
    assert public in packed and secret not in packed
    assert len(launcher.token) >= 32


def test_other_machines_get_the_certificate_without_its_key(tmp_path):
    both = certificate(tmp_path / "server.pem", "localhost")
    launcher = Elsewhere([both], trainer_host="localhost")
    listen = ["shm://" + tmp_path.name] * (sys.platform == "linux") + ["wss://127.0.0.1:0"]
    with BridgeServer(1, launcher=launcher, listen=listen, tls_cert=both) as server:
        assert server.reset().observations.tolist() == [[0.0]]
    ((packed, _),) = launcher.jobs.values()
    assert b"BEGIN CERTIFICATE" in packed and b"PRIVATE KEY" not in packed


@pytest.mark.skipif(sys.platform != "linux", reason="shm:// needs Linux")
def test_other_machines_cannot_use_shared_memory():
    with pytest.raises(ValueError, match="cannot reach shm://"):
        BridgeServer(1, launcher=Elsewhere([]), listen="shm://test-launch-elsewhere")


def test_a_failure_that_the_server_never_collected_is_logged(caplog):
    def supervise(slots, dismissed):
        dismissed.wait()
        return "its log: \x1b[2Jout of memory"

    fleet = _remote.SupervisedFleet(supervise, [range(2, 4)])
    fleet.restart(2)
    until(lambda: fleet.exits() or caplog.messages)
    fleet.stop()
    assert caplog.messages == [r"The client of slots 2-3: its log: \x1b[2Jout of memory"]


@pytest.mark.parametrize(
    ("env", "said"), [(lambda: Counter(), "the trainer's Python 3.9"), ("CartPole-v9", "v9")]
)
def test_only_code_needs_the_trainers_python(env, said):
    job = _jobs.Job(env, range(1), {"env_kwargs": {"other": "CartPole-v1"}})
    _, work = pickle.loads(job.pack())
    assert said in _jobs.run_packed(pickle.dumps(("3.9", work)))


def test_a_client_that_cannot_reach_the_trainer_suggests_trainer_host(closing):
    options = {"connect": reserved_address(closing), "connect_timeout": 0}
    options |= {"env_kwargs": {}, "tls_ca": None, "curve_key": None}
    packed = _remote._for_elsewhere(_jobs.Job(Counter, range(1), options)).pack()
    assert re.match("No stepwire server answered.*trainer_host", _jobs.run_packed(packed))


def test_sandboxes_install_what_pyproject_lists():
    listed = re.search(r"(?s)\ndependencies = \[(.*?)\]\n", (ROOT / "pyproject.toml").read_text())
    assert re.findall('"(.*)"', listed[1]) == _remote.own_requirements()


def test_a_copy_that_was_never_installed_is_refused_before_a_sandbox_is_made(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(BridgeError, match=r"never installed.*Install it with pip"):
        _opensandbox._requirements([], pin=False)


def test_the_usual_image_gets_the_trainers_versions_unless_the_user_chose():
    chosen = _opensandbox._requirements(["gymnasium[mujoco]", "NumPy<2"], pin=True)
    assert f"gymnasium=={gymnasium.__version__}" in chosen
    assert not any(each.startswith("numpy==") for each in chosen)
    assert _opensandbox._requirements([], pin=False) == _remote.own_requirements()


def test_the_trainers_copy_is_found_in_a_zip_file_too(spawn, tmp_path):
    sources = _remote.own_sources()
    with zipfile.ZipFile(tmp_path / "copy.zip", "w") as archive:
        for name, content in {**sources, "stepwire/_marker.py": b""}.items():
            archive.writestr(name, content)
    program = "from stepwire.launch._remote import own_sources; print(*sorted(own_sources()))"
    output = spawn(sys.executable, "-c", program, PYTHONPATH=str(tmp_path / "copy.zip"))
    assert output.communicate()[0].split() == sorted([*sources, "stepwire/_marker.py"])


def test_files_past_the_limit_are_refused_before_they_are_read(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(ValueError, match="more than 256 MiB"):
        _opensandbox._archive({}, {"assets": tmp_path})
