"""Third-party envs and trainers, as released, give under `Local` what they give in-process."""

import re
import sys
from contextlib import closing
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO

import stepwire.gym
from stepwire import BridgeServer
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from tests.helpers.envs import Counter
from tests.helpers.manual import example
from tests.helpers.support import assert_same, warnings_in, weights

pytestmark = pytest.mark.timeout(300)

# Each with enough steps for an episode to end. The Fetch tasks do not start on MuJoCo 4.2.
ENVS = [
    ("minigrid:MiniGrid-Fetch-5x5-N2-v0", 130, AutoresetMode.NEXT_STEP),
    ("minigrid:MiniGrid-Fetch-5x5-N2-v0", 130, AutoresetMode.SAME_STEP),
    ("highway_env:highway-fast-v0", 32, AutoresetMode.NEXT_STEP),
    ("gymnasium_robotics:PointMaze_UMaze-v3", 305, AutoresetMode.SAME_STEP),
    ("LunarLander-v3", 200, AutoresetMode.NEXT_STEP),
    ("shimmy:dm_control/cartpole-balance-v0", 1005, AutoresetMode.SAME_STEP),
]


def without_random_actions(infos):
    """highway-env's reset reports an action that no seed decides, in-process too."""
    assert infos["action"].dtype.kind == "i"
    return {**infos, "action": infos["action"].shape}


@pytest.mark.parametrize(("name", "steps", "mode"), ENVS)
def test_an_env_gives_what_it_gives_in_process(name, steps, mode, caplog):
    factories = [partial(gymnasium.make, name)] * 2
    with (
        closing(SyncVectorEnv(factories, autoreset_mode=mode)) as theirs,
        closing(BridgeVectorEnv(factories, autoreset_mode=mode)) as ours,
    ):
        assert ours.observation_space == theirs.observation_space
        assert ours.action_space == theirs.action_space
        theirs.action_space.seed(0)
        results = [(ours.reset(seed=7), theirs.reset(seed=7))]
        for _ in range(steps):
            actions = theirs.action_space.sample()
            results.append((ours.step(actions), theirs.step(actions)))
    for step, pair in enumerate(results):
        if "highway" in name:
            pair = [(*result[:-1], without_random_actions(result[-1])) for result in pair]
        assert_same(*pair, f"step {step}")
    assert any((result[2] | result[3]).any() for result, _ in results[1:])
    assert warnings_in(caplog) == []


def test_rl_zoo3_ends_with_the_in_process_weights(spawn, tmp_path):
    flags = (
        "--algo ppo --env CartPole-v1 --seed 1 -n 1024 --eval-freq 512 -params n_envs:2 n_epochs:2"
    )
    counting = "\nimport psutil\nprint('Children:', len(psutil.Process().children()))"
    scripts = {
        "bridged": example("trainers/sb3.md", "rl_zoo3"),
        "stock": "from rl_zoo3.train import train\ntrain()",
    }
    for name, script in scripts.items():
        (tmp_path / f"{name}.py").write_text(script + counting)
    runs = {
        name: spawn(sys.executable, f"{name}.py", *flags.split(), "-f", name, cwd=tmp_path)
        for name in scripts
    }
    ends = {}
    for name, run in runs.items():
        output = run.communicate()[0]
        assert run.returncode == 0, output
        folder = tmp_path / name / "ppo" / "CartPole-v1_1"
        # A Monitor's file is written where its env is, and its last column is a time.
        episodes = re.findall(r"(?m)^(\d.*),", (folder / "0.monitor.csv").read_text())
        scores = re.findall(r"Eval num_timesteps.*", output)
        assert episodes
        assert scores
        assert ("Children: 0" in output) == (name == "stock"), output
        ends[name] = weights(PPO.load(folder / "CartPole-v1.zip")), episodes, scores
    assert ends["bridged"] == ends["stock"]


def test_torchrl_collects_the_in_process_tensors(monkeypatch):
    def collect():
        names = {}
        torch.manual_seed(0)
        exec(example("trainers/gymnasium.md", "TorchRL"), names)
        return type(names["envs"]), dict(names["batch"].items(True, True))

    kind, ours = collect()
    monkeypatch.setattr(stepwire.gym, "BridgeVectorEnv", SyncVectorEnv)
    other_kind, theirs = collect()
    assert (kind, other_kind) == (BridgeVectorEnv, SyncVectorEnv)
    assert ours["next", "done"].any()
    assert_same(*({key: each[key].numpy() for key in each} for each in (ours, theirs)))


def test_torchs_settings_arrive_when_the_env_imports_it():
    def make():
        import torch

        env = Counter()
        env.dtype = str(torch.zeros(1).dtype)
        return env

    torch.set_default_dtype(torch.float64)
    try:
        with BridgeServer(1, launcher=Local(make)) as server:
            assert server.call("get", "dtype") == ["torch.float64"]
    finally:
        torch.set_default_dtype(torch.float32)
