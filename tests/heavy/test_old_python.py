"""The one-file client on Python 3.7 and 3.8, and the real old gym under today's client.

The oracle is a SyncVectorEnv whose envs run in the old Python with no bridge between.
"""

import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeServer, ClientLost, RemoteError
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Command
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import manual
from tests.helpers.launching import certificate
from tests.helpers.proxy import Proxy
from tests.helpers.support import (
    ONE_FILE_CLIENT,
    ROOT,
    STEPWIRE,
    address,
    assert_same,
    pids,
    until,
    weights,
)
from tests.helpers.trainers import rollout, small
from tests.helpers.users import ALICE, User, needs_root, train

pytestmark = pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")

GYM_26, GYM_23 = ROOT / ".venv-3.7/bin/python", ROOT / ".venv-3.8/bin/python"
CLIENT, ENVS = ONE_FILE_CLIENT, ROOT / "tests/heavy/old_envs.py"
SAME = AutoresetMode.SAME_STEP


def named(value):
    return {GYM_26: "3.7", GYM_23: "3.8"}.get(value)


def command(python, name, *flags):
    return [python, CLIENT, f"tests.heavy.old_envs:{name}", *flags]


def launcher(python, name, clients=1):
    return Command(command(python, name), clients, environ={"PYTHONPATH": str(ROOT)})


def as_lists(value):
    """An old numpy cannot unpickle a new one's arrays."""
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return value.tolist(), value.dtype.str


class Piped(gymnasium.Env):
    def __init__(self, process, observation_space, action_space):
        self.process = process
        self.observation_space, self.action_space = observation_space, action_space

    def _ask(self, method, argument):
        pickle.dump((id(self), method, argument), self.process.stdin, 4)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def reset(self, *, seed=None, options=None):
        return self._ask("reset", seed)

    def step(self, action):
        return self._ask("step", as_lists(action))


@pytest.fixture
def local_env():
    """`local_env(python, name, observation_space, action_space)` gives a factory of such envs."""
    processes = []

    def start(python, name, *both_spaces):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([python, ENVS, name], **pipes))
        return partial(Piped, processes[-1], *both_spaces)

    yield start
    for process in processes:
        process.communicate()


@pytest.fixture
def local(local_env):
    """`local(python, name, bridge)` gives the vector env that the bridge must equal."""

    def make(python, name, bridge):
        env = local_env(python, name, bridge.single_observation_space, bridge.single_action_space)
        mode = bridge.metadata["autoreset_mode"]
        return SyncVectorEnv([env] * bridge.num_envs, autoreset_mode=mode)

    return make


def kill_at(env, *steps):
    """Before each of those steps, the env's first client gets SIGKILL."""
    step, taken = env.step, []

    def killing_step(actions):
        taken.append(pids(env.server)[0])
        if len(taken) in steps:
            os.kill(taken[-1], signal.SIGKILL)
        return step(actions)

    env.step = killing_step
    return taken


def test_the_pythons_are_old_and_lack_stepwire():
    script = (
        "import sys, gym, importlib.util as u; print(sys.version[:3], gym.__version__, end=' ')"
    )
    script += "; print(u.find_spec('stepwire'))"
    found = [subprocess.check_output([each, "-c", script], text=True) for each in (GYM_26, GYM_23)]
    assert found == ["3.7 0.26.2 None\n", "3.8 0.23.1 None\n"]


@pytest.mark.parametrize(
    ("python", "name", "mode"),
    [
        *((GYM_23, "Robot", mode) for mode in AutoresetMode),
        (GYM_23, "cartpole", SAME),
        (GYM_26, "pendulum", SAME),
        (GYM_26, "Talker", SAME),
        (GYM_26, "newest", AutoresetMode.NEXT_STEP),
    ],
    ids=named,
)
def test_an_env_gives_its_own_local_trajectory(closing, local, python, name, mode):
    options = {"launcher": launcher(python, name, 2), "autoreset_mode": mode, "verify": True}
    env = closing(BridgeVectorEnv(3, **options))
    expected = rollout(local(python, name, env), 60)
    assert_same(rollout(env, 60), expected)
    assert any((step[2] | step[3]).any() for step in expected if len(step) == 5)


def test_a_fork_that_exits_or_raises_leaves_the_run_alone(closing, local):
    env = closing(BridgeVectorEnv(1, launcher=launcher(GYM_26, "Forking")))
    assert_same(rollout(env, 20), rollout(local(GYM_26, "cartpole", env), 20))


@pytest.mark.parametrize(
    ("python", "name", "count"),
    [
        (GYM_23, "cartpole", 3),
        (GYM_23, "normalized", 2),
        (GYM_23, "GlobalRobot", 1),
        (GYM_26, "Talker", 3),
    ],
    ids=named,
)
def test_it_does_so_across_sigkills_with_replay(closing, local, python, name, count):
    env = closing(
        BridgeVectorEnv(
            count, launcher=launcher(python, name), on_client_lost="replay", autoreset_mode=SAME
        )
    )
    clients = kill_at(env, 2, 47)
    assert_same(rollout(env, 70), rollout(local(python, name, env), 70))
    assert len(set(clients)) == 3


def test_it_does_so_across_dropped_links(closing, local, spawn):
    server = closing(BridgeServer(3, listen=address("ws"), token="\N{KEY} secret", verify=True))
    proxy = closing(Proxy(server.addresses[0]))
    flags = "--connect", proxy.address, "--num-envs", 3
    client = spawn(*command(GYM_23, "cartpole", *flags), STEPWIRE_TOKEN="\N{KEY} secret")
    env = BridgeVectorEnv(server)
    proxy.cuts_left = 20
    assert_same(rollout(env, 300), rollout(local(GYM_23, "cartpole", env), 300))
    assert proxy.cuts.total() == 20
    env.close()
    assert client.wait(30) == 0


def test_sb3_ends_with_the_same_weights(closing, local_env):
    env = closing(BridgeVecEnv(2, launcher=launcher(GYM_23, "cartpole")))
    make = local_env(GYM_23, "cartpole", env.observation_space, env.action_space)
    ours, theirs = (weights(small(A2C, each).learn(200)) for each in (env, DummyVecEnv([make] * 2)))
    assert ours == theirs


def test_spaces_calls_and_rendering_arrive_and_calls_are_replayed(closing):
    def run(*kills):
        env = BridgeVectorEnv(
            2, launcher=launcher(GYM_23, "Robot"), on_client_lost="replay", autoreset_mode=SAME
        )
        kill_at(closing(env), *kills)
        env.set_attr("gain", [0.5, 2.0])
        results = rollout(env, 2)
        results.append(env.call("draw"))
        results += [env.step(env.action_space.sample()) for _ in range(8)]
        return env, results

    (env, expected), (_, results) = run(), run(3)
    assert_same(results, expected)
    check_robot(env)


def check_robot(env):
    space = env.single_observation_space
    assert list(space) == ["joints", "camera", "arm"]
    assert space["joints"] == spaces.Box(np.float32([-9, -99]), np.float32([9, 99]))
    assert space["arm"] == spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(3)])
    assert env.single_action_space["grip"] == spaces.MultiDiscrete([2, 3])
    assert env.get_attr("slot") == ("0", "1")
    assert env.render_mode == "rgb_array"
    assert [frame[0, 0, 0] for frame in env.render()] == list(env.get_attr("t"))


def test_values_keep_their_types_both_ways(closing):
    env = closing(BridgeVectorEnv(1, launcher=launcher(GYM_26, "Robot")))
    value = [np.float32(1), np.array(2), np.eye(2)[:, ::-1], np.array([None, [1]], object), 1j]
    value += [{"$": -(2**70), 3: (b"x", bytearray(b"y"))}, frozenset("a"), "\ud800", np.str_("é")]
    env.set_attr("gain", [value])
    assert_same(env.get_attr("gain"), (value,))


def test_an_info_that_cannot_travel_loses_only_its_key(closing, caplog):
    env = closing(BridgeVectorEnv(1, launcher=launcher(GYM_23, "Careless")))
    infos = rollout(env, 1)[-1][-1]
    assert list(infos) == ["kept", "_kept"]
    assert "'handle'" in caplog.text and "'loop'" in caplog.text


def test_an_env_s_error_is_raised_or_ends_its_own_episode(closing):
    def run(policy):
        env = BridgeVectorEnv(
            2, launcher=launcher(GYM_23, "Robot"), on_env_error=policy, autoreset_mode=SAME
        )
        first, _ = closing(env).reset(seed=0)
        env.set_attr("breaks", [False, True])
        return first, env.step(env.action_space.sample())

    with pytest.raises(RemoteError, match="the arm is stuck"):
        run("raise")
    first, (_, _, _, truncated, infos) = run("truncate")
    assert truncated.tolist() == [False, True]
    assert_same(infos["final_obs"][1]["camera"], first["camera"][1])
    assert infos["final_info"]["env_error"][1] == "RuntimeError: the arm is stuck"


def test_its_death_is_noticed_without_waiting_for_it_to_reconnect(spawn, closing):
    server = closing(BridgeServer(1, listen=address("ws"), timeout=30, reconnect_timeout=600))
    client = spawn(*command(GYM_26, "Robot"), STEPWIRE_CONNECT=server.addresses[0])
    server.reset([0])
    client.kill()
    with pytest.raises(ClientLost):
        server.reset()


def test_on_sigterm_it_closes_its_envs_and_says_that_it_leaves(spawn, closing):
    server = closing(BridgeServer(1, listen=address("ws")))
    client = spawn(*command(GYM_26, "Careless"), STEPWIRE_CONNECT=server.addresses[0])
    server.reset([0])
    client.terminate()
    assert client.communicate()[0].endswith("closed\n")
    with pytest.raises(ClientLost, match="SystemExit"):
        server.reset()


def test_it_leaves_a_silent_link_but_not_a_trainer_that_is_only_busy(spawn, closing):
    server = closing(BridgeServer(1, listen=address("ws")))
    proxy, pings = closing(Proxy(server.addresses[0])), []
    proxy.change = lambda data: pings.append(data[0] == 0x89) or data
    script = (
        "import logging, stepwire_client as client; logging.basicConfig(level='INFO')\n"
        f"client.SILENCE = 1.5; client.serve('tests.heavy.old_envs:Robot', 1, {proxy.address!r})"
    )
    client = spawn(GYM_26, "-c", script, cwd=CLIENT.parent)
    first = server.reset([0]).observations
    until(lambda: sum(pings) >= 2)
    proxy.silent = True
    assert "gone silent" in next(line for line in client.stdout if "is down" in line)
    proxy.silent = False
    assert_same(server.reset([0]).observations["joints"], first["joints"])


@pytest.mark.parametrize("python", [GYM_26, GYM_23], ids=named)
def test_over_tls_it_serves_only_a_server_that_it_trusts(spawn, closing, tmp_path, python):
    both = certificate(tmp_path / "both.pem", "localhost")
    server = closing(BridgeServer(1, listen=address("wss"), tls_cert=both))
    words = command(python, "Robot", "--connect", server.addresses[0])
    words[-1] = words[-1].replace("127.0.0.1", "localhost")
    assert "is not trusted" in spawn(*words).communicate()[0]
    client = spawn(*words, "--tls-ca", both)
    assert server.reset([0]).observations["camera"].shape == (1, 8, 8, 3)
    server.close()
    assert client.wait(30) == 0


@pytest.mark.parametrize(
    ("python", "env"),
    [(GYM_23, "CartPole-v1"), (GYM_26, "tests.heavy.old_envs:Forgetful")],
    ids=named,
)
def test_it_passes_every_rule_of_the_check_but_those_of_speed(spawn, python, env):
    client = shlex.join([str(python), str(CLIENT), env, "--num-envs", "3"])
    check = spawn(*STEPWIRE, "check", "--client", client)
    output = check.communicate()[0]
    assert check.returncode == 0, output
    for_speed = "columns", "table", "lz4", "fingerprint", "rebuild", "sub_steps"
    others = [line for line in output.splitlines() if line.startswith("not ")]
    assert {line[15:].partition(" (")[0] for line in others} <= {*for_speed, "lost link"}
    assert "passed         replay\n" in output


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        (["CartPole-v1"], {}, "Write gym:CartPole-v1 or gymnasium:CartPole-v1"),
        (["absent:make"], {}, "No module named 'absent'"),
        (["os:getcwd"], {}, "returned a str, which has no reset"),
        (["tests.heavy.old_envs:batch"], {}, "which is a batch of envs"),
        (["tests.heavy.old_envs:Team"], {}, "which has several agents"),
        (["x", "--num-envs", "0"], {}, "num_envs must be a whole number of at least 1"),
        (["x"], {"STEPWIRE_FIRST_SLOT": "one"}, "STEPWIRE_FIRST_SLOT must be"),
        (["x"], {"STEPWIRE_CONNECT": "shm://run"}, "It takes ws://HOST:PORT"),
        (["x", "--tls-ca", "ca.pem"], {}, "would not protect"),
        (["x", "--connect", "wss://127.0.0.1:0", "--tls-ca", "absent"], {}, "Cannot load"),
        (["gym:CartPole-v1", "--connect-timeout", "0"], {}, "raise --connect-timeout"),
    ],
)
def test_bad_input_gets_a_clear_error(spawn, words, variables, complaint):
    client = spawn(GYM_26, CLIENT, *words, **{"STEPWIRE_CONNECT": address("ws"), **variables})
    output = client.communicate()[0]
    assert client.returncode == 1 and complaint in output and "Traceback" not in output, output


def test_the_manual_s_examples_run(spawn, tmp_path):
    page = "envs/old-python.md"
    shutil.copy(CLIENT, tmp_path)
    (tmp_path / "old").symlink_to(GYM_23.parents[1])
    (tmp_path / "my_sim.py").write_text(manual.example(page, "Your own simulator"))
    for env in ("CartPole-v1", "my_sim:Simulator"):
        (tmp_path / "train.py").write_text(manual.example(page).replace("CartPole-v1", env))
        trainer = spawn(sys.executable, "train.py", cwd=tmp_path)
        output = trainer.communicate()[0]
        assert trainer.returncode == 0 and "[1. 1. 1. 1.]" in output, output


@pytest.fixture
def todays_client(tmp_path):
    """A launcher of `stepwire client`, which finds that old Python's gym, and no more of it."""

    def make(python, name):
        (site,) = {each.resolve() for each in python.parents[1].glob("lib/python*/site-packages")}
        for package in ("gym", "gym_notices"):
            (tmp_path / package).symlink_to(site / package)
        words = [*STEPWIRE, "client", f"tests.heavy.old_envs:{name}", "--num-envs", "{num_envs}"]
        words += ["--first-slot", "{first_slot}"]
        return Command(words, environ={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"})

    return make


@pytest.mark.parametrize(
    ("python", "name"),
    [(GYM_23, "cartpole"), (GYM_23, "Robot"), (GYM_26, "cartpole"), (GYM_26, "Talker")],
    ids=named,
)
def test_today_s_client_serves_the_old_gym_too(closing, local, todays_client, python, name):
    env = closing(
        BridgeVectorEnv(
            2, launcher=todays_client(python, name), on_client_lost="replay", autoreset_mode=SAME
        )
    )
    clients = kill_at(env, 47)
    assert_same(rollout(env, 60), rollout(local(python, name, env), 60))
    assert len(set(clients)) == 2
    if name == "Robot":
        check_robot(env)
    elif name == "cartpole":  # an attribute beneath gym's wrappers
        env.set_attr("force_mag", 0.0)
        first = env.reset(seed=0)[0]
        assert np.abs(env.step([1, 1])[0] - first).max() < 0.05


def test_today_s_client_serves_the_old_gym_s_vector_env(closing, local, todays_client):
    env = closing(BridgeVectorEnv(2, launcher=todays_client(GYM_26, "batch")))
    assert_same(rollout(env, 60), rollout(local(GYM_26, "cartpole", env), 60))


@needs_root
def test_it_serves_another_user_only_if_it_is_insecure(spawn, closing):
    trainer = closing(User(ALICE, train))
    words = [GYM_26, CLIENT, "gym:CartPole-v1", "--connect", trainer.hear()]
    wary = spawn(*words)
    assert f"belongs to another user (uid {ALICE})" in wary.stdout.read()
    assert wary.wait(30) == 1
    assert spawn(*words, "--insecure").wait(30) == 0
    assert trainer.hear()
