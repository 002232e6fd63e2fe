"""`Command` with stepwire's own clients, and the manual's examples of it.

Run by `make test-command`.
"""

import os
import sys
from functools import partial

import gymnasium
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeServer
from stepwire.launch import Command
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import faults, manual
from tests.helpers.support import LINKS, ROOT, address, assert_same, pids, weights


def test_ppo_through_a_polling_program_that_is_killed_ends_with_the_in_process_weights(link):
    def train(env, midway=lambda: None):
        model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=3, device="cpu").learn(128)
        midway()
        model.learn(128, reset_num_timesteps=False)
        env.close()
        return weights(model)

    command = [sys.executable, "-m", "tests.helpers.own_loop", "CartPole-v1", "{num_envs}"]
    launcher = Command(command, environ={"PYTHONPATH": ROOT})
    env = BridgeVecEnv(
        2, launcher=launcher, listen=address(link), on_client_lost="replay", verify=True
    )
    ours = train(env, lambda: faults.kill(*pids(env.server)))
    assert ours == train(DummyVecEnv([partial(gymnasium.make, "CartPole-v1")] * 2))


def test_the_manuals_clients_give_the_run_in_process_with_no_path_set(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    exec(manual.example("running/command.md"), names := {})
    local = gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 5)
    assert_same(names["observations"], local.reset(seed=0)[0])


@pytest.mark.parametrize("link", [each for each in LINKS if each != "ws"])
def test_run_client_needs_no_arguments_on_any_link(link):
    program = "import stepwire, tests.helpers.envs as e; stepwire.run_client(e.Counter)"
    launcher = Command([sys.executable, "-c", program], environ={"PYTHONPATH": ROOT})
    with BridgeServer(3, launcher=launcher, listen=address(link)) as server:
        assert server.reset().observations.shape == (3, 1)


def test_the_manuals_environ_function_runs():
    exec(manual.example("running/command.md", "A GPU or a port for each client"), names := {})
    assert names["batch"].observations.shape == (4, 3)


def test_the_manuals_simulator_gives_the_same_run_when_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulator, trainer = manual.blocks("envs/own-loop.md", "python")[:2]
    (tmp_path / "engine.py").write_text(simulator)
    exec(trainer, names := {})
    assert names["observations"].shape == (4, 1)

    def run(kill_at):
        launcher = Command([sys.executable, "engine.py"])
        with BridgeServer(2, launcher=launcher, on_client_lost="replay", verify=True) as server:
            seen = [server.reset(0).observations]
            for step in range(60):
                if step == kill_at:
                    faults.kill(*pids(server))
                seen.append((batch := server.step([[1.0], [-0.5]])).observations)
                seen.append(batch.finals)
            return seen

    undisturbed = run(None)
    assert any(undisturbed[2:90:2])
    assert_same(run(45), undisturbed)


def test_the_manuals_launcher_runs():
    exec(manual.example("running/command.md", "Write a launcher"), names := {})
    assert names["batch"].observations.shape == (2, 4)
