"""The released RLinf, and Ray. Run with `make test-rlinf`, which gives it a network of its own."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import rlinf
import torch
from gymnasium import spaces
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stepwire import BridgeError
from stepwire.rlinf import PlugRLEnv, RLinfEnv
from stepwire.rlinf._config import Config
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import ROOT, log_rows, until
from tests.helpers.threads import Threads
from tests.helpers.trials import LIMIT, FlyBy, in_process

pytestmark = pytest.mark.timeout(1200)

EXAMPLES = ROOT / "examples" / "rlinf"
# Two epochs, each of one 10-step episode in every slot, and then an evaluation.
SHORT = [
    "env.train.max_episode_steps=10",
    "env.train.max_steps_per_rollout_epoch=10",
    "runner.max_epochs=2",
    "runner.val_check_interval=2",
    "algorithm.update_epoch=1",
    "actor.global_batch_size=40",
]
# A PlugRL client cannot be told to end an episode, so its env needs that limit itself.
SHORT_MODULE = """
import gymnasium
gymnasium.register("Short-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=10)
def register():
    pass
"""


@pytest.fixture(autouse=True)
def isolated():
    assert os.environ.get("STEPWIRE_ISOLATED"), "run this through tests/heavy/isolated.sh"


def succeed(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output[-8000:]


def check_training(folder, train_rows, eval_rows):
    """PPO has updated, and RLinf's own figures are those of the bridge's logs."""
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    scalars = {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    norms = scalars["train/actor/grad_norm"]
    assert len(norms) == 2 and all(0 < norm < np.inf for norm in norms)
    by_epoch = [np.mean([row[3] for row in train_rows if row[0] == step]) for step in (10, 20)]
    assert scalars["env/return"] == pytest.approx(by_epoch, rel=1e-5)
    assert scalars["eval/return"] == pytest.approx([np.mean([r[3] for r in eval_rows])], rel=1e-5)
    assert scalars["eval/num_trajectories"] == [len(eval_rows)]


@pytest.fixture
def site(tmp_path):
    """A folder with a copy of the rlinf package."""
    shutil.copytree(Path(rlinf.__file__).parent, tmp_path / "site" / "rlinf")
    return tmp_path / "site"


def apply_patch(site):
    patch = ROOT / "patches" / "rlinf-plugrl-env-type.patch"
    applied = subprocess.check_output(
        ["patch", "-p1", "--fuzz=0", "-i", patch], cwd=site, text=True
    )
    assert applied == "patching file rlinf/envs/__init__.py\n"


ENV_CLASSES = """
import sys, rlinf.envs, stepwire.rlinf
if sys.argv[1] == "register":
    stepwire.rlinf.register()
print(*(rlinf.envs.get_env_cls(name).__name__ for name in ("plugrl", "stepwire")))
"""


@pytest.mark.parametrize("way", ["register", "patch"])
def test_each_env_type_has_its_class(site, way):
    if way == "patch":
        apply_patch(site)
    printed = subprocess.check_output([sys.executable, "-c", ENV_CLASSES, way], cwd=site, text=True)
    assert printed.splitlines()[-1] == "PlugRLEnv RLinfEnv"


def test_the_driver_finds_the_actor_where_rlinfs_main_branch_has_it(site):
    """The training runs show that it finds 0.3.0's. Main cannot be installed, so this is moved."""
    actors = site / "rlinf" / "workers" / "actor"
    (actors / "fsdp_actor_worker.py").write_text("")
    (actors / "embodied_fsdp_actor_worker.py").write_text("class EmbodiedFSDPActor: pass")
    script = f"import sys; sys.path.append({str(EXAMPLES)!r}); import train; "
    script += "print(train.actor_class().__module__)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert printed.splitlines()[-1] == "rlinf.workers.actor.embodied_fsdp_actor_worker"


def test_patched_rlinf_trains_on_plugrl_clients_in_two_ranks_of_two_stages(spawn, tmp_path, site):
    apply_patch(site)
    (site / "short.py").write_text(SHORT_MODULE)
    command = (
        sys.executable,
        ROOT / "tests" / "helpers" / "plugrl_client.py",
        "--env",
        "short:Short-v0",
    )
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    clients = [
        spawn(*command, f"ws://127.0.0.1:{port}", "--num-envs", count, "--seed", port, **path)
        for base, count in ((8000, 2), (8900, 1))
        for port in range(base, base + 4)
    ]
    # The keys of a config that was written for the plugrl-bridges package.
    keys = "env_type=plugrl host=0.0.0.0 port=8000 insecure=true state_keys=[obs] image_key=null"
    keys += " action_dim=1 action_horizon=1 action_low=-2 action_high=2 timeout=900"
    trainer = spawn(
        *(sys.executable, EXAMPLES / "train.py", EXAMPLES / "pendulum.yaml", *SHORT),
        *(f"env.train.{key}" for key in keys.split()),
        *("launch=null", "env.train.total_num_envs=8", "env.eval.total_num_envs=4"),
        *("rollout.pipeline_stage_num=2", "cluster.component_placement.env='0:0-1'"),
        f"runner.logger.log_path={tmp_path}",
        # With this set, registering could not reach the workers: only the patch can.
        RLINF_EXT_MODULE="short",
        **path,
    )
    succeed(trainer)
    assert [client.wait(30) for client in clients] == [0] * 8  # never told, they would retry

    train, evaluation = (
        [row for number in range(4) for row in log_rows(tmp_path / f"episodes{role}-{number}.csv")]
        for role in ("", "-eval")
    )
    assert (len(train), len(evaluation)) == (16, 4)
    check_training(tmp_path, train, evaluation)


def test_stock_rlinf_trains_on_native_clients(spawn, tmp_path):
    assert "stepwire" not in (Path(rlinf.__file__).parent / "envs" / "__init__.py").read_text()
    trainer = spawn(
        *(sys.executable, EXAMPLES / "run.py", "rlinf", "--episode-log", tmp_path / "episodes.csv"),
        *SHORT,
        *("env.train.verify=true", "env.train.auto_reset=false", "env.train.enable_offload=true"),
        *("env.eval.group_size=2", "env.eval.total_num_envs=4"),
        f"runner.logger.log_path={tmp_path}",
    )
    succeed(trainer)  # and so have its 16 clients
    train, evaluation = (log_rows(tmp_path / f"episodes{role}.csv") for role in ("", "-eval"))
    assert (len(train), len(evaluation)) == (32, 4)
    check_training(tmp_path, train, evaluation)
    # The policy is deterministic in evaluation, so a group that starts alike ends alike.
    returns = [row[3] for row in evaluation]
    assert returns[::2] == pytest.approx(returns[1::2], rel=1e-4)
    assert returns[0] != pytest.approx(returns[2], rel=1e-4)


@pytest.mark.parametrize("trainer", ["sb3", "cleanrl"])
def test_the_script_runs_other_trainers_with_clients_elsewhere(spawn, tmp_path, trainer):
    script = sys.executable, EXAMPLES / "run.py"
    shared = {"cwd": tmp_path, "STEPWIRE_TOKEN": "the same on both sides"}
    flags = "--steps", 4096, "--no-clients", "--address", "tcp://0.0.0.0:8700"
    training = spawn(*script, trainer, *flags, **shared)
    clients = spawn(*script, "clients", "--address", "tcp://127.0.0.1:8700", **shared)
    succeed(training)
    succeed(clients)
    rows = log_rows(tmp_path / "runs" / f"{trainer}-pendulum" / "episodes.csv")
    assert [row[:2] for row in rows] == [(200, slot) for slot in range(16)]


BUSY_WORKERS = """
import os, sys, numpy, ray
from stepwire.rlinf import RLinfEnv, close_at_exit

@ray.remote(num_cpus=0)
class Worker:
    def pid(self):
        return os.getpid()

    def run(self, offset):
        env = RLinfEnv({"listen": "tcp://127.0.0.1:8600", "episode_log": "log.csv"}, 1, offset, 2)
        env.reset()
        while True:
            env.chunk_step(numpy.zeros((1, 3, 1)))

close_at_exit()
ray.init(address="local", num_cpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
workers = [Worker.remote(), Worker.remote()]
open("pid", "w").write(str(ray.get(workers[0].pid.remote())))
running = [worker.run.remote(offset) for offset, worker in enumerate(workers)]
ray.get(running[1])
"""


def test_clients_end_when_a_worker_is_killed_or_the_script_is_interrupted(spawn, client, tmp_path):
    flags = "--reconnect-timeout", 1
    clients = [
        client("tests.helpers.envs:Counter", f"tcp://127.0.0.1:{p}", *flags) for p in (8600, 8601)
    ]
    script = spawn(sys.executable, "-c", BUSY_WORKERS, cwd=tmp_path)
    logs = [tmp_path / f"log-{number}.csv" for number in range(2)]
    until(lambda: all(log.exists() and log.stat().st_size > 1000 for log in logs), 600)

    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert clients[0].wait(120) != 0
    assert clients[1].poll() is None
    script.send_signal(signal.SIGINT)
    assert clients[1].wait(120) == 0
    script.communicate()
    for log in logs:
        rows = log_rows(log)
        assert rows == [(3 * n, 0, n, 3.0, 3) for n in range(1, len(rows) + 1)]


def tree(model=None, **env):
    model = {"model_type": "mlp_policy", "action_dim": 1, "obs_dim": 3, **(model or {})}
    roles = {"train": {"foreign": "${nowhere}", **env}, "eval": env}
    return OmegaConf.create({"env": roles, "actor": {"model": model}}).env


def test_a_config_knows_its_role_and_its_model():
    cfg = tree({"num_action_chunks": 4}, state_keys=["a", 0])
    train, evaluation = (Config(role, 1, 1, 2).server_options() for role in (cfg.train, cfg.eval))
    assert train["listen"] + evaluation["listen"] == ["ws://127.0.0.1:8801", "ws://127.0.0.1:8901"]
    assert (train["action_horizon"], train["default_action_space"].shape) == (4, (1,))
    assert train["state_keys"] == ["a", "0", "text"]


def test_env_eval_is_an_evaluation_whatever_is_eval_says():
    cfg = tree(is_eval=False, episode_log="episodes.csv", action_space="12d")
    train, evaluation = (Config(role, 1, 0, 1).server_options() for role in (cfg.train, cfg.eval))
    assert train["listen"] + evaluation["listen"] == ["ws://127.0.0.1:8800", "ws://127.0.0.1:8900"]
    assert str(evaluation["episode_log"]) == "episodes-eval.csv"


def test_online_dagger_gets_every_sub_step_of_training(closing):
    cfg = tree({"num_action_chunks": 10}, launch="Pendulum-v1")
    cfg._get_root().algorithm = {"dagger": {"online_lerobot": {"enabled": True}}}
    for role, frames in ((cfg.train, 10), (cfg.eval, 1)):
        env, twin = closing(RLinfEnv(role)), gymnasium.make("Pendulum-v1")
        env.reset(), twin.reset(seed=0)
        actions = np.ones((1, 10, 1), np.float32)
        seen = [each["states"][0] for each in env.chunk_step(actions)[0] if each]
        assert np.array_equal(seen, [twin.step(action)[0] for action in actions[0]][-frames:])


def test_rlinfs_data_collection_stores_every_step(closing, tmp_path):
    from rlinf.envs.wrappers import CollectEpisode

    cfg = {"launcher": Threads(FlyBy), "max_episode_steps": LIMIT, "is_eval": True}
    env = closing(RLinfEnv({**cfg, "data_collection": {"enabled": True}}, 2))
    collector = CollectEpisode(env, str(tmp_path), num_envs=2)
    collector.reset()
    for _ in range(2 * LIMIT // 8):
        collector.chunk_step(np.ones((2, 8, 1), np.float32))
    collector.close()
    stored = [pickle.loads(path.read_bytes()) for path in tmp_path.glob("*.pkl")]
    assert {episode["success"] for episode in stored} == {False, True} and len(stored) == 4
    for episode in stored:
        (_, *rest), won = in_process(2 * episode["episode_id"] + episode["env_idx"])
        states = [seen["states"].tolist() for seen in episode["observations"]]
        assert states == [[place, *rest] for place in range(LIMIT + 1)]
        assert episode["success"] == won


def test_an_ignored_key_is_named_even_if_it_does_not_resolve(caplog):
    cfg = tree(task_suite_name="${nowhere}", init_params={}, task_id_filter=[], reward_mode="raw")
    Config(cfg.train, 1, 0, 1)
    (warning,) = caplog.messages
    assert "'task_suite_name'" in warning


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"action_dim": 2}, "the model's action_dim is 2, but the clients take 1"),
        ({"obs_dim": 5}, r"obs_dim is 5, but state_keys gives 3.*'obs' float32 \(3,\)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, said):
    cfg = tree(model, launch="Pendulum-v1")
    with pytest.raises(BridgeError, match=said):
        RLinfEnv(cfg.train)


def test_the_halfcheetah_config_fits_its_env(closing, tmp_path):
    base, own = (OmegaConf.load(EXAMPLES / f"{name}.yaml") for name in ("pendulum", "halfcheetah"))
    cfg = OmegaConf.merge(base, own, {"runner": {"logger": {"log_path": str(tmp_path)}}})
    env = closing(RLinfEnv(cfg.env.eval))
    assert env.reset()[0]["states"].shape == (1, 17)
    info = env.chunk_step(np.full((1, 1000, 6), 9, np.float32))[4][-1]["final_info"]
    assert info["client_infos"][0]["reward_ctrl"] == pytest.approx(-0.6)  # for actions of 1
    assert info["episode"]["episode_len"].tolist() == [1000]


class SparseSuccess(Counter):
    """Succeeds at the step after its seed's number, and pays 1 for `holds` steps from then."""

    def __init__(self, holds):
        super().__init__()
        self.holds = holds

    def step(self, action):
        observation = super().step(action)[0]
        success = 0 < self.t - self.last_seed <= self.holds
        return observation, float(success), success, False, {"success": success}


@pytest.mark.parametrize("holds", [1, 99])
@pytest.mark.parametrize("rewards", [{}, {"reward_coef": 5, "use_rel_reward": True}])
def test_returns_under_rlinfs_loss_mask_are_the_log_s(closing, tmp_path, holds, rewards):
    """A slot succeeds at each sub-step of three chunks, but for the last few, which time out."""
    from rlinf.utils.metric_utils import compute_loss_mask

    slots, limit, log = 24, 21, tmp_path / "log.csv"
    cfg = {"launcher": Threads(SparseSuccess, 2, {"holds": holds}), "episode_log": log}
    env = closing(
        RLinfEnv({**cfg, "auto_reset": False, "max_episode_steps": limit, **rewards}, slots)
    )
    env.reset()
    chunks = [env.chunk_step(np.zeros((slots, 8, 1), np.float32)) for _ in range(3)]
    # RLinf's env worker puts the reset's flags first.
    dones = [torch.zeros(slots, 8, dtype=bool), *(chunk[2] | chunk[3] for chunk in chunks)]
    mask, lengths = compute_loss_mask(torch.stack(dones))
    returns = (torch.stack([chunk[1] for chunk in chunks]) * mask).sum(dim=(0, 2))

    logged = [row[3:] for row in sorted(log_rows(log), key=lambda row: row[1])]
    assert logged == [(1, step) for step in range(1, limit + 1)] + [(0, limit)] * (slots - limit)
    assert returns.tolist() == [rewards.get("reward_coef", 1) * total for total, _ in logged]
    assert lengths[0, :, 0].tolist() == [length for _, length in logged]
    assert torch.equal(chunks[-1][4][-1]["episode"]["return"], returns)


def camera():
    return Sampler(spaces.Box(0, 255, (16, 16, 3), np.uint8), ends=1)


@pytest.mark.parametrize("kind", [RLinfEnv, PlugRLEnv])
def test_rlinfs_video_wrapper_takes_chunks(closing, kind):
    from rlinf.envs.utils import get_env_attr
    from rlinf.envs.wrappers import RecordVideo

    env = closing(kind({"launcher": Threads(camera)}))
    recorder = RecordVideo(env, OmegaConf.create({"info_on_video": False}))
    assert get_env_attr(recorder, "offload") == env.offload
    assert get_env_attr(recorder, "no_such_thing") is None
    first = recorder.reset()[0]
    observations, *_, infos = recorder.chunk_step(np.zeros((1, 3, 3), np.float32))
    shown = first, infos[-1]["final_observation"], observations[-1]
    assert np.array_equal(recorder.render_images, [each["main_images"][0] for each in shown])
