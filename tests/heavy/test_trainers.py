"""CleanRL and rl-template, as released, learn through the bridge what they learn in-process."""

import re
import runpy
import shlex
import sys
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwire.gym
from tests.helpers.support import ROOT, address, log_rows
from tests.helpers.trainers import listening

CLEANRL = ROOT / "examples" / "cleanrl" / "run.py"
TEMPLATE = ROOT / "examples" / "rl_template_ppo.py"
PLUGRL = sys.executable, ROOT / "tests" / "helpers" / "plugrl_client.py"
SHORT = shlex.split(
    "--num-envs 4 --steps 2048 --num-steps 128 --num-minibatches 4 --update-epochs 2"
)

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def serve(spawn, client, request):
    """Start a client of the test's dialect. A PlugRL client has to be told the trainer's seed."""

    def start(env, where, count, seed):
        if request.param == "native":
            return client(env, where, "--num-envs", count)
        return spawn(*PLUGRL, where, "--env", env, "--num-envs", count, "--seed", seed)

    return start


def as_bytes(state):
    return b"".join(value.numpy().tobytes() for value in state.values())


def cleanrl(*flags):
    return runpy.run_path(str(CLEANRL))["main"](list(flags))


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["run.py"])


@pytest.mark.parametrize("serve", ["native", "plugrl"], indirect=True)
def test_cleanrl_logs_the_episodes_of_the_episode_log(spawn, serve, tmp_path):
    flags = "--listen", address("ws"), "--episode-log", "log", "--action-box", -2, 2, 1
    trainer = spawn(sys.executable, CLEANRL, *SHORT, *flags, cwd=tmp_path)
    process = serve("Pendulum-v1", listening(trainer), 4, 1)
    output = trainer.stdout.read()
    assert (trainer.wait(), process.wait()) == (0, 0), output

    rows = [(4 * step, reward, length) for step, _, _, reward, length in log_rows(tmp_path / "log")]
    assert len(rows) == 8
    printed = re.findall(r"global_step=(\d+), episodic_return=(\S+)", output)
    assert [(int(step), round(float(text), 6), 200) for step, text in printed] == rows
    board = EventAccumulator(str(next(tmp_path.glob("runs/*")))).Reload()
    returns, lengths = (board.Scalars(f"charts/episodic_{key}") for key in ("return", "length"))
    assert [each.value for each in returns] == pytest.approx([row[1] for row in rows])
    assert [(each.step, each.value) for each in lengths] == [(row[0], row[2]) for row in rows]


def test_cleanrl_ends_with_the_weights_that_sync_vector_env_gives(client, scratch, monkeypatch):
    where = address("shm")
    client("Pendulum-v1", where, "--num-envs", 4)
    remote = cleanrl(*SHORT, "--listen", where)["agent"]

    def local(num_envs, autoreset_mode, **options):
        factories = [partial(gymnasium.make, "Pendulum-v1")] * num_envs
        envs = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=autoreset_mode)
        return RecordEpisodeStatistics(envs)

    monkeypatch.setattr(stepwire.gym, "BridgeVectorEnv", local)
    assert as_bytes(remote.state_dict()) == as_bytes(cleanrl(*SHORT)["agent"].state_dict())
    with pytest.raises(SystemExit, match="one rollout is 512 --steps"):
        cleanrl(*SHORT, "--steps", "511")


def test_a_wheel_that_is_not_the_release_is_not_run(tmp_path):
    fetch = runpy.run_path(str(CLEANRL))["fetch"]
    fetch.__globals__["WHEEL"] = wheel = tmp_path / "cleanrl.whl"
    wheel.write_bytes(b"cut short")
    with pytest.raises(SystemExit, match="not CleanRL's release"):
        fetch()


def test_rl_template_ends_with_the_weights_that_a_local_env_gives(spawn, client, tmp_path):
    flags = "--listen", address("ws"), "--steps", 1024, "--save", "weights", "--episode-log", "log"
    trainer = spawn(sys.executable, TEMPLATE, *flags, cwd=tmp_path)
    process = client("CartPole-v1", listening(trainer))
    output = trainer.stdout.read()
    assert (trainer.wait(), process.wait()) == (0, 0), output

    train = runpy.run_path(str(TEMPLATE))["train"]
    local = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"), 999, "local")
    assert as_bytes(torch.load(tmp_path / "weights")) == as_bytes(
        train(local, 1024, 0).state_dict()
    )
    assert [row[4] for row in log_rows(tmp_path / "log")] == list(local.length_queue) != []
