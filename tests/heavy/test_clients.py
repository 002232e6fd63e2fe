"""The C++ and JavaScript clients against the real server. `make test-clients` builds them."""

import contextlib
import shlex
import subprocess
from statistics import fmean

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO

from stepwire import BridgeServer, ClientLost
from stepwire._presets import PENDULUM_PPO
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Command
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.c_programs import PENDULUM as CPP
from tests.helpers.support import ROOT, STEPWIRE, address, log_rows, reserved_address

JS = ["node", str(ROOT / "clients/js/client.js")]
TOKEN = "a token that is not ASCII: \N{KEY}"
CORE = {"join", "messages", "shapes", "dtypes", "bounds", "terminal observations", "seeding"}
CORE |= {"resync", "stop", "retry", "refusal", "token"}
CORE |= {"reset_mask", "disabled", "next_step", "mask", "resume"}
both = pytest.mark.parametrize("command", [CPP, JS], ids=["cpp", "js"])


@pytest.mark.parametrize(
    ("command", "more"),
    [
        (CPP, {"columns", "table", "no_autoreset", "chunk", "any_dtype", "digest", "replay"}),
        (JS, set()),
    ],
    ids=["cpp", "js"],
)
def test_it_passes_the_check(command, more):
    words = [*STEPWIRE, "check", "--client", shlex.join([*command, "3"])]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = [line[15:] for line in done.stdout.splitlines() if line.startswith("passed")]
    assert {rule.partition(" (")[0] for rule in passed} == CORE | more


@both
def test_it_waits_for_the_server_and_takes_its_slots(spawn, closing, command):
    listen = reserved_address(closing)
    variables = {"STEPWIRE_CONNECT": listen, "STEPWIRE_TOKEN": TOKEN}
    clients = [spawn(*command, *slots, **variables) for slots in ((1, 2), (2, 0))]
    for client in clients:
        assert "waiting for" in client.stdout.readline()
    server = closing(BridgeServer(3, listen=listen, token=TOKEN))
    # Seeds that a float64 cannot tell apart.
    first = server.reset([2**63, 2**63 + 1, 2**63]).observations
    assert first[0].tolist() == first[2].tolist() != first[1].tolist()
    server.close()
    assert [client.wait(30) for client in clients] == [0, 0]


@both
def test_a_launcher_need_not_pass_it_its_slots(closing, command):
    server = closing(BridgeServer(5, launcher=Command(command, 2)))
    server.reset(0)
    assert [client["num_envs"] for client in server.status()["clients"]] == [3, 2]


@both
def test_its_death_is_noticed_without_waiting_for_it_to_reconnect(spawn, closing, command):
    server = closing(BridgeServer(1, listen=address("ws"), timeout=30, reconnect_timeout=600))
    client = spawn(*command, STEPWIRE_CONNECT=server.addresses[0])
    server.reset()
    client.kill()
    with pytest.raises(ClientLost):
        server.reset()


@both
@pytest.mark.parametrize("arguments", [["0"], ["many"], ["1", "-1"], ["1", "2", "3"]])
def test_it_refuses_bad_arguments(spawn, command, arguments):
    assert spawn(*command, *arguments, STEPWIRE_CONNECT="ws://127.0.0.1:0").wait(30) == 1


@pytest.mark.parametrize(("command", "env_id"), [(CPP, "Pendulum-v1"), (JS, "CartPole-v1")])
def test_its_env_is_gymnasiums(spawn, closing, command, env_id):
    server = closing(BridgeServer(1, listen=address("ws")))
    spawn(*command, STEPWIRE_CONNECT=server.addresses[0])
    ours, theirs = BridgeVectorEnv(server, autoreset_mode="SameStep"), gymnasium.make(env_id)
    assert ours.single_observation_space == theirs.observation_space
    assert ours.single_action_space == theirs.action_space
    (seen,), _ = ours.reset(seed=0)
    theirs.reset(seed=0)
    ours.action_space.seed(0)
    for _ in range(450):
        theirs.unwrapped.state = [np.arctan2(seen[1], seen[0]), seen[2]] if command is CPP else seen
        actions = ours.action_space.sample()
        right, reward, *flags, _ = theirs.step(actions[0])
        (seen,), rewards, terminated, truncated, infos = ours.step(actions)
        assert [terminated[0], truncated[0]] == flags
        assert rewards[0] == pytest.approx(reward, abs=1e-4)
        assert (infos["final_obs"][0] if any(flags) else seen) == pytest.approx(right, abs=1e-4)
        if any(flags):
            theirs.reset()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("command", "settings", "steps", "least"),
    [
        (CPP, PENDULUM_PPO, 102_400, 700),
        (JS, {"n_steps": 32, "batch_size": 256, "learning_rate": 1e-3}, 16_384, 60),
    ],
    ids=["cpp", "js"],
)
def test_ppo_learns(spawn, tmp_path, command, settings, steps, least):
    log = tmp_path / "episodes.csv"
    with contextlib.closing(BridgeServer(16, listen=address("ws"), episode_log=log)) as server:
        client = spawn(*command, 16, STEPWIRE_CONNECT=server.addresses[0])
        PPO("MlpPolicy", BridgeVecEnv(server), seed=0, device="cpu", **settings).learn(steps)
    assert client.wait(30) == 0
    returns = [row[3] for row in log_rows(log)]
    first, last = fmean(returns[:16]), fmean(returns[-16:])
    print(f"Mean return of the first 16 episodes: {first:.0f}; of the last 16: {last:.0f}")
    assert last - first >= least
