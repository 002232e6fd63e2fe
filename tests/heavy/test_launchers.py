"""`Ray` on a real two-node cluster, and `OpenSandbox` with the real SDK against a stand-in server.

Run by `make test-launch`.
"""

import itertools
import json
import os
import re
import runpy
import signal
import sys
import threading
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import gymnasium
import psutil
import pytest
import ray
import zmq.auth
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from ray.cluster_utils import Cluster
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire.launch import Local, OpenSandbox, Ray, _ray
from stepwire.launch._remote import own_requirements
from stepwire.sb3 import BridgeVecEnv
from tests.heavy.opensandbox_server import API_KEY, Refusal, StandIn
from tests.heavy.pythons import make_python
from tests.helpers.launching import Holder, certificate, gone, started_by
from tests.helpers.manual import example
from tests.helpers.support import ROOT, until, warnings_in, weights

assert os.environ.get("STEPWIRE_ISOLATED"), "Ray must be started through tests/heavy/isolated.sh"

USUAL_IMAGE = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
IMAGES = {USUAL_IMAGE: ["pip"], "ready": ["pip", *own_requirements()], "no-pip": own_requirements()}
PATIENCE = 120
TOLD = [
    "CUDA_VISIBLE_DEVICES",
    *(f"STEPWIRE_{name}" for name in ("CLIENT_INDEX", "FIRST_SLOT", "NUM_ENVS", "SLOT")),
]


def train(env, midway=lambda: None):
    """The one training script."""
    try:
        model = PPO("MlpPolicy", env, n_steps=128, n_epochs=2, seed=3, device="cpu").learn(512)
        midway()
        return weights(model.learn(1024, reset_num_timesteps=False))
    finally:
        env.close()


@pytest.fixture(scope="module")
def in_process():
    return train(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")] * 4))


def load_hidden_state(launcher):
    """The quick way fails, so the launcher must exchange a client that is alive and well."""

    def make():
        env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: r + add())
        add = itertools.count().__next__
        return env

    def go_on(server):
        return [server.step([[0.0]]).rewards.tolist() for _ in range(210)]

    with BridgeServer(1, launcher=Local(make), checkpoints=True) as server:
        server.reset(0), go_on(server)
        state, expected = server.state_dict(), go_on(server)
    with BridgeServer(1, launcher=launcher(make), checkpoints=True) as server:
        server.wait()
        first = server.status()["clients"][0]["name"]
        server.load_state_dict(state)
        assert go_on(server) == expected
        return first, server.status()["clients"][0]["name"]


def test_local_gives_the_weights_of_a_run_in_process(in_process):
    assert train(BridgeVecEnv(4, launcher=Local("Pendulum-v1", 2))) == in_process


# OpenSandbox


@pytest.fixture
def sandboxes(tmp_path, closing, monkeypatch):
    wheels = Path(sys.prefix, "wheels")
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_COMPILE": "0"}
    pip["PIP_CONFIG_FILE"] = os.devnull
    server = closing(StandIn(tmp_path / "sandboxes", IMAGES, pip))
    monkeypatch.setenv("OPEN_SANDBOX_DOMAIN", server.domain)
    monkeypatch.setenv("OPEN_SANDBOX_API_KEY", API_KEY)
    before = set(psutil.Process().children())
    yield server
    assert not server.running()
    assert gone(child.pid for child in set(psutil.Process().children()) - before)


def refusing(route, *, skip=0):
    """A hook that lets `skip` such requests through, and fails the rest."""
    passes = threading.Semaphore(skip)

    def hook(asked):
        if asked == route and not passes.acquire(blocking=False):
            raise Refusal(500, "INTERNAL_ERROR", "the disk is full")

    return hook


def test_bare_sandboxes_give_the_weights_of_a_run_in_process(sandboxes, in_process):
    assert train(BridgeVecEnv(4, launcher=OpenSandbox("Pendulum-v1", 2))) == in_process
    assert len(sandboxes.sandboxes) == 2
    for sandbox in sandboxes.sandboxes.values():
        assert list(sandbox.folder.glob(f"python/lib/*/*/gymnasium-{gymnasium.__version__}.*"))


def test_the_manual_s_sandbox_example_trains(sandboxes, tmp_path, monkeypatch):
    """The stand-in has no index, so the requirement is one that it has a wheel for."""
    monkeypatch.chdir(tmp_path)
    Path("my_env.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('Pendulum-v1')")
    code = example("running/opensandbox.md").replace("pillow", "xxhash").replace("4096", "1")
    exec(code, names := {})
    assert names["env"].server.episode_lengths.tolist() == [56] * 8  # after 256 steps


def test_a_lost_sandbox_is_replaced_under_replay(sandboxes, in_process):
    launcher = OpenSandbox("Pendulum-v1", 2, image="no-pip")
    env = BridgeVecEnv(4, launcher=launcher, on_client_lost="replay")
    assert train(env, lambda: sandboxes.running()[0].end("runtime_error")) == in_process
    assert len(sandboxes.sandboxes) == 3


def test_a_new_sandbox_repeats_the_whole_history(sandboxes):
    load_hidden_state(lambda env: OpenSandbox(env, image="no-pip"))
    assert len(sandboxes.sandboxes) == 2


NOTES = """
import os, sys, gymnasium, physics, stepwire
from pathlib import Path

def make(note):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.found = [note, physics.G, Path("a b; c/level").read_text(), stepwire.__file__]
    env.unwrapped.told = [os.environ["NOTE"], sys.flags.optimize, os.environ["STEPWIRE_NUM_ENVS"]]
    return env
"""


def test_files_requirements_and_text_arrive_as_they_are(sandboxes, tmp_path, caplog):
    text = "$(touch /tmp/ran) `touch /tmp/ran`; 'x\" \n ${HOME} é"
    folder = tmp_path / "a b; c"
    folder.mkdir()
    (folder / "level").write_text("one")
    (tmp_path / "notes.py").write_text(NOTES)
    with zipfile.ZipFile(folder / "physics-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("physics.py", "G = 9.8")
        info = "physics-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: physics\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    launcher = OpenSandbox(
        "notes:make",
        env_kwargs={"note": text},
        environ=lambda index: {"NOTE": text, "PYTHONOPTIMIZE": 1},
        image="ready",
        files=[tmp_path / "notes.py", folder],
        requirements=["physics>0.5; python_version>'3'"],
        sandbox_options={
            "env": {"PIP_FIND_LINKS": "file:///tmp/stepwire/work/a%20b%3B%20c"},
            "resource": {"cpu": "2"},
            "metadata": {"team": "rl"},
        },
    )
    keys = zmq.auth.create_certificates(tmp_path, "server")
    caplog.set_level("DEBUG")
    with BridgeServer(1, launcher=launcher, curve_key=keys[1], token="an open secret") as server:
        copy = "/tmp/stepwire/lib/stepwire/__init__.py"
        assert server.call("get", "found") == [[text, 9.8, "one", copy]]
        assert server.call("get", "told") == [[text, 1, "1"]]
        commands = [" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True)]
    (sandbox,) = sandboxes.sandboxes.values()
    assert sandbox.request["resourceLimits"] == {"cpu": "2"}
    assert sandbox.request["metadata"]["team"] == "rl"
    assert not (sandbox.folder / "tmp/ran").exists()
    kept = [path.read_bytes() for path in sandbox.folder.glob("tmp/stepwire/*/*") if path.is_file()]
    kept += [path.read_bytes() for path in sandbox.folder.glob("*.log")]
    assert "an open secret" not in str([commands, caplog.text, sandbox.request, kept])


@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        ("NoSuchEnv-v0", {"image": "no-pip"}, "status 1 in sandbox .*Cannot make 'NoSuchEnv-v0'"),
        (Holder, {"image": "no-pip"}, "factory cannot be loaded: No module named 'tests'"),
        (
            "CartPole-v1",
            {"image": "ready", "requirements": "absent-simulator"},
            "No matching distribution found for absent-simulator.*pip could not install",
        ),
        ("CartPole-v1", {"image": "unheard-of"}, "made no sandbox.*no image unheard-of"),
    ],
)
def test_a_sandbox_that_fails_shows_why(sandboxes, env, options, said):
    with pytest.raises(BridgeError, match=f"(?s){said}"):
        BridgeServer(1, launcher=OpenSandbox(env, **options), timeout=None).wait()


def test_a_client_that_crashes_in_mid_run_shows_its_log(sandboxes):
    def make():
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.step = lambda action: [print("the solver blew up"), os._exit(9)]
        return env

    with BridgeServer(1, launcher=OpenSandbox(make, image="no-pip")) as server:
        server.reset()
        with pytest.raises(ClientLost, match=r"(?s)status 9 .*the solver blew up"):
            server.step([0])


def test_a_sandbox_that_cannot_be_renewed_is_warned_of_and_then_missed(sandboxes, caplog):
    sandboxes.shortest_timeout, options = 1, {"timeout": timedelta(seconds=20)}

    def too_late(route):
        if route == "renew":
            for sandbox in sandboxes.running():
                if sandbox.commands:
                    sandbox.end("ttl_expiry")
        elif route == "get":  # from which the launcher would learn of the end before the renewal
            until(lambda: "was not renewed" in caplog.text, PATIENCE)

    sandboxes.before = too_late
    launcher = OpenSandbox(lambda: time.sleep(600), image="no-pip", sandbox_options=options)
    with pytest.raises(BridgeError, match=r"its sandbox \w+ has ended \(ttl_expiry\)"):
        BridgeServer(1, launcher=launcher).wait()
    assert re.search("was not renewed.*not running", caplog.text)


def test_a_wrong_key_or_server_is_named_once(sandboxes, caplog):
    for given, said in [({"api_key": "stale"}, "key is wrong"), ({"domain": "127.0.0.1:1"}, ":1 ")]:
        connection = ConnectionConfigSync(**given, disable_metrics=True)
        with pytest.raises(BridgeError, match=f"could not start: the OpenSandbox server.*{said}"):
            BridgeServer(2, launcher=OpenSandbox("CartPole-v1", 2, connection=connection)).wait()
    assert warnings_in(caplog) == []


def test_bad_options_are_refused_before_any_request():
    with pytest.raises(TypeError, match=r"cannot hold 'resources'.* resource,"):
        OpenSandbox("CartPole-v1", sandbox_options={"resources": {}})
    with pytest.raises(TypeError, match="must be a datetime"):
        OpenSandbox("CartPole-v1", sandbox_options={"timeout": 600})
    with pytest.raises(TypeError, match="ConnectionConfigSync, not a str"):
        OpenSandbox("CartPole-v1", connection="localhost:8080")


@pytest.mark.parametrize(
    ("when", "route"),
    [("before", "create"), ("after", "create"), ("before", "upload"), ("before", "run")],
)
def test_a_start_that_fails_halfway_leaves_no_sandbox(sandboxes, when, route):
    """After a create, the sandbox exists, and the trainer has not been told its id."""
    setattr(sandboxes, when, refusing(route, skip=2))
    with pytest.raises(BridgeError, match=r"could not start: .*(disk is full|500)"):
        BridgeServer(3, launcher=OpenSandbox("CartPole-v1", 3, image="no-pip")).wait()
    assert len(sandboxes.sandboxes) >= 2 and not sandboxes.running()


def test_closing_while_sandboxes_are_not_ready_kills_them_and_no_others(sandboxes):
    other = SandboxSync.create(
        "no-pip", connection_config=ConnectionConfigSync(disable_metrics=True)
    )
    sandboxes.before = refusing("ping")
    with BridgeServer(2, launcher=OpenSandbox("CartPole-v1", 2, image="no-pip")):
        until(lambda: len(sandboxes.running()) == 3)
    assert [sandbox.id for sandbox in sandboxes.running()] == [other.id]
    other.destroy()


def test_a_sandbox_that_never_answers_is_given_up(sandboxes):
    sandboxes.before, options = refusing("ping"), {"ready_timeout": timedelta(seconds=3)}
    with pytest.raises(BridgeError, match="was not ready in 3 s"):
        BridgeServer(
            1, launcher=OpenSandbox(Holder, image="no-pip", sandbox_options=options)
        ).wait()


def test_sandboxes_are_renewed_and_steps_go_on_while_the_server_hangs(sandboxes):
    sandboxes.shortest_timeout = 1
    options = {"timeout": timedelta(seconds=20)}
    launcher = OpenSandbox("CartPole-v1", image="no-pip", sandbox_options=options)
    with BridgeServer(1, launcher=launcher) as server:
        server.reset(0)
        (sandbox,), asked, back = sandboxes.running(), threading.Event(), threading.Event()

        def outage(route):
            asked.set()
            assert back.wait(PATIENCE)
            raise Refusal(500, "INTERNAL_ERROR", "restarting")

        sandboxes.before = outage
        assert asked.wait(PATIENCE)
        for _ in range(50):
            server.step([0])
        sandboxes.before, renewals, expires = lambda route: None, sandbox.renewals, sandbox.expires
        back.set()
        until(lambda: sandbox.renewals >= renewals + 2)
        assert sandbox.expires > expires
        server.step([0])


def test_a_sandbox_is_renewed_while_a_status_poll_and_a_renewal_hang(sandboxes):
    sandboxes.shortest_timeout, options = 1, {"timeout": timedelta(seconds=10)}
    hung, back = set(), threading.Event()

    def hang(route):
        if route == "status" or (route == "renew" and route not in hung):
            hung.add(route)
            back.wait(PATIENCE)
            raise Refusal(500, "INTERNAL_ERROR", "too late")

    sandboxes.before = hang
    launcher = OpenSandbox("CartPole-v1", image="no-pip", sandbox_options=options)
    with BridgeServer(1, launcher=launcher) as server:
        try:
            server.reset(0)
            (sandbox,) = sandboxes.running()
            until(lambda: len(hung) == 2)
            renewals = sandbox.renewals
            until(lambda: sandbox.renewals >= renewals + 2)
            server.step([0])
        finally:
            sandboxes.before = lambda route: None
            back.set()


@pytest.mark.parametrize("has_address", [False, True])
@pytest.mark.parametrize(
    ("state", "seconds", "said"),
    [("Failed", 600, r"did not start \(no such GPU\)"), ("Pending", 3, "pending: no such GPU")],
)
def test_a_sandbox_that_does_not_start_shows_the_server_s_reason(
    sandboxes, has_address, state, seconds, said
):
    sandboxes.first_state, sandboxes.pending_has_address = "Pending", has_address

    def go_wrong(route):
        for sandbox in sandboxes.sandboxes.values() if route == "create" else ():
            sandbox.state, sandbox.reason = state, "no such GPU"

    sandboxes.after, options = go_wrong, {"ready_timeout": timedelta(seconds=seconds)}
    launcher = OpenSandbox("CartPole-v1", image="no-pip", sandbox_options=options)
    with pytest.raises(BridgeError, match=said):
        BridgeServer(1, launcher=launcher, timeout=60).wait()


def test_sandboxes_that_share_a_container_each_run_their_own_job(sandboxes, caplog):
    def make(number):
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.found = [number, os.getcwd()]
        return env

    sandboxes.host_network, all_uploaded = True, threading.Barrier(3, timeout=PATIENCE)
    sandboxes.before = lambda route: route == "run" and all_uploaded.wait()
    launcher = OpenSandbox([lambda n=n: make(n) for n in range(3)], 3, image="ready")
    with BridgeServer(launcher=launcher) as server:
        numbers, folders = zip(*server.call("get", "found"), strict=True)
    assert numbers == (0, 1, 2) and len(set(folders)) == 3
    assert caplog.text.count("their clients run in one container") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_trainer_that_is_stopped_leaves_no_sandbox(sandboxes, spawn, number):
    # Its env touches a file in the sandbox's own /tmp.
    class Stuck:
        def __str__(self):
            return "/tmp/stuck"

        def exists(self):
            return any(sandboxes.folder.glob("*/tmp/stuck"))

    launcher = f"OpenSandbox(Holder, 2, image='no-pip', files={str(ROOT / 'tests')!r})"
    trainer, _ = started_by(spawn, launcher, Stuck())
    processes = [each.pid for each in psutil.Process().children(recursive=True)]
    assert len(sandboxes.running()) == 2
    trainer.send_signal(number)
    trainer.wait(PATIENCE)
    if number == signal.SIGINT:
        assert not sandboxes.running()
    until(lambda: not sandboxes.running() and gone(processes), PATIENCE)


def test_the_dqn_example_learns_and_writes_its_results(sandboxes, tmp_path, monkeypatch):
    arguments = "--steps", "6000", "--episodes", "5", "--image", "no-pip", "--output", tmp_path
    monkeypatch.setattr(sys, "argv", ["opensandbox_dqn.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/opensandbox_dqn.py"), run_name="__main__")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["steps"] >= 6000 and len(summary["returns"]) == 5
    assert summary["mean_return"] > 40  # a random policy has 22, and a constant one 9
    assert DQN.load(summary["checkpoint"]).num_timesteps == summary["steps"]
    (events,) = tmp_path.glob("tensorboard/*/events.*")
    assert b"rollout/ep_rew_mean" in events.read_bytes()


# Ray


def test_without_a_cluster_none_is_started():
    assert not ray.is_initialized(), "this test must come before those that start the cluster"
    with pytest.raises(BridgeError, match="No Ray cluster was found"):
        BridgeServer(1, launcher=Ray("CartPole-v1"))


NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 2, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def two_nodes():
    head = {"include_dashboard": False, "temp_dir": f"{os.environ['RAY_TMPDIR']}/ray"}
    cluster = Cluster(initialize_head=True, head_node_args=NODE | head)
    cluster.add_node(**NODE, resources={"simulator": 2})
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def actors():
    """Those that live or wait for a place. Ray's public list needs its dashboard."""
    return [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]


@pytest.fixture
def cluster(two_nodes):
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], PATIENCE)
    yield two_nodes
    until(lambda: not actors())


def test_ray_gives_the_weights_of_a_run_in_process(cluster, in_process):
    assert train(BridgeVecEnv(4, launcher=Ray("Pendulum-v1", 2))) == in_process


def test_the_manual_s_ray_example_trains(cluster):
    exec(example("running/ray.md").replace("4096", "1"), names := {})
    assert names["env"].server.episode_lengths.tolist() == [56] * 8  # after 256 steps


def test_resources_and_runtime_env_reach_a_node_without_stepwire(cluster, tmp_path):
    python = make_python(tmp_path / "python", ["ray", *own_requirements()])

    def make():
        import stepwire

        env = gymnasium.make("CartPole-v1")
        held = ray.get_runtime_context().get_assigned_resources()
        env.unwrapped.found = [held, os.environ["LEVEL"], sys.prefix, stepwire.__file__]
        env.unwrapped.told = [os.environ[name] for name in TOLD]
        return env

    resources = {"CPU": 0.5, "simulator": 1}
    runtime_env = {"py_executable": str(python), "env_vars": {"LEVEL": "7"}}
    launcher = Ray(
        make,
        resources=resources,
        runtime_env=runtime_env,
        trainer_host="localhost",
        environ={"CUDA_VISIBLE_DEVICES": "{index}"},
    )
    both = certificate(tmp_path / "server.pem", "localhost")
    with BridgeServer(3, launcher=launcher, listen="wss://0.0.0.0:0", tls_cert=both) as server:
        found = [resources, "7", str(tmp_path / "python"), "(trainer)/stepwire/__init__.py"]
        assert server.call("get", "found") == [found] * 3
        assert ["".join(each) for each in server.call("get", "told")] == ["00020", "00021", "11212"]
        assert len(server.status()["clients"]) == 2  # as many as there are simulators


def test_a_node_without_the_dependencies_says_how_to_get_them(cluster, tmp_path):
    python = make_python(tmp_path / "python", ["ray", "gymnasium"])
    launcher = Ray("CartPole-v1", runtime_env={"py_executable": str(python)})
    with pytest.raises(BridgeError, match=r"lacks a package .*runtime_env=\{'pip': \['cloudpickle"):
        BridgeServer(1, launcher=launcher).wait()


def test_a_client_that_fails_takes_the_other_actors_with_it(cluster):
    def broken():
        raise ZeroDivisionError("no licence")

    launcher = Ray([lambda: time.sleep(600), broken], 2)
    with pytest.raises(BridgeError, match=r"(?s)slot 1 could not start.*in broken.*no licence"):
        BridgeServer(launcher=launcher, timeout=None).wait()


def test_a_client_that_has_no_place_is_reported_and_withdrawn(cluster, monkeypatch, caplog):
    monkeypatch.setattr(_ray, "_SLOW_START", 0.1)
    with BridgeServer(1, launcher=Ray("CartPole-v1", resources={"GPU": 1})):
        until(lambda: re.search("has not started the client of slot 0.*'GPU': 1", caplog.text))
        assert len(until(actors, PATIENCE)) == 1


def test_loopback_is_refused_if_a_node_is_elsewhere(cluster, monkeypatch):
    nodes = [*ray.nodes(), {"Alive": True, "NodeManagerAddress": "another-host"}]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    with pytest.raises(ValueError, match=r"node another-host cannot reach ws://127\.0\.0\.1"):
        BridgeServer(1, launcher=Ray("CartPole-v1"), port=0)


def test_a_bad_runtime_env_is_refused_at_once(cluster, tmp_path):
    with pytest.raises(ValueError, match=r"Ray refuses.*job level"):
        BridgeServer(1, launcher=Ray("CartPole-v1", runtime_env={"working_dir": str(tmp_path)}))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_trainer_that_is_stopped_leaves_no_actor(cluster, spawn, tmp_path, number):
    launcher = f"Ray(Holder, 2, runtime_env={{'env_vars': {{'PYTHONPATH': {str(ROOT)!r}}}}})"
    trainer, processes = started_by(spawn, launcher, tmp_path / "stuck")
    assert len(actors()) == 2
    trainer.send_signal(number)
    trainer.wait(PATIENCE)
    until(lambda: gone(processes), PATIENCE)


def test_a_new_actor_repeats_the_whole_history(cluster):
    first, second = load_hidden_state(lambda env: Ray(env, resources={"CPU": 0.5}))
    assert first != second


def test_a_node_is_killed_under_replay(cluster, in_process, caplog):
    """Last, since it leaves the cluster with one node."""
    (doomed,) = cluster.worker_nodes

    def kill_the_node():
        there = [each["Pid"] for each in actors() if each["Address"]["NodeID"] == doomed.node_id]
        assert len(actors()) == 4 and there
        cluster.remove_node(doomed, allow_graceful=False)
        # That kills only Ray's own processes. Its actors notice seconds later, and step till then.
        until(lambda: gone(there), PATIENCE)

    launcher = Ray("Pendulum-v1", 4, resources={"CPU": 0.5})
    env = BridgeVecEnv(4, launcher=launcher, on_client_lost="replay")
    assert train(env, kill_the_node) == in_process
    assert "has taken the lost client's place" in caplog.text
    # The run can be over before Ray's health checks have given the node up.
    until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, PATIENCE)
