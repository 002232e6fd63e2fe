"""Real ManiSkill and EnvPool. With one seed, two runs are the same and two clients differ."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import ClipReward
from stable_baselines3 import PPO

from stepwire import BridgeServer, Unsupported, adapt
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import manual, simulators
from tests.helpers.real_simulators import maniskill, pool, pool_seeded_by_slot
from tests.helpers.support import address, assert_same, weights
from tests.helpers.threads import Threads
from tests.helpers.trainers import rollout

pytestmark = pytest.mark.timeout(300)
COPIES = r"repeat each other's episodes.*STEPWIRE_SLOT"


@pytest.fixture(autouse=True)
def unseeded_torch():
    torch.seed()


def outcomes(results):
    """Without the infos. The bridge's rewards are float64."""
    steps = [(seen, np.float64(paid), *flags) for seen, paid, *flags, _ in results[1:]]
    return [results[0][0], *steps]


def goals(results):
    """Of every episode of every slot. They are the last three numbers of an observation."""
    return np.concatenate([result[0][:, -3:] for result in results[::3]])


def all_differ(rows):
    return len(np.unique(rows, axis=0)) == len(rows)


def test_maniskill_gives_what_it_gives_in_process(closing):
    torch.manual_seed(3)
    ours = rollout(closing(BridgeVectorEnv(1, launcher=Local(maniskill), verify=True)))
    torch.manual_seed(3)
    theirs = rollout(closing(adapt(maniskill())))
    assert_same(outcomes(ours), outcomes(theirs))
    for (*_, our_info), (*_, their_info) in zip(ours[3::3], theirs[3::3], strict=True):
        assert_same(our_info["final_obs"][0], their_info["final_observation"][0])
        assert_same(our_info["final_info"]["success"], their_info["final_info"]["success"])


# ManiSkill draws a seeded reset from torch's stream of that seed. So with a slot's seed as torch's,
# it would repeat that slot's first episode, in-process too.
@pytest.mark.parametrize("torch_seed", [None, 100])
def test_maniskill_under_local_repeats_its_run_and_its_clients_differ(closing, torch_seed):
    def run():
        torch.seed() if torch_seed is None else torch.manual_seed(torch_seed)
        return rollout(closing(BridgeVectorEnv(2, launcher=Local(maniskill, clients=2))))

    first = run()
    assert_same(first, run())
    assert all_differ(goals(first))


def test_maniskill_clients_that_were_started_by_hand_do_so_too(closing, client):
    def run(server):
        envs = BridgeVectorEnv(server)
        results = rollout(envs)
        envs.close()
        return results

    server = closing(BridgeServer(2, listen=address("tcp"), timeout=200))
    where = server.addresses[0]
    for slot in range(2):
        client("tests.helpers.real_simulators:maniskill", where, "--first-slot", slot, "--stay")
    first = run(server)
    assert_same(first, run(closing(BridgeServer(2, listen=where))))
    assert all_differ(goals(first))


def test_maniskill_clients_whose_factory_seeds_torch_alike_are_refused(closing):
    envs = closing(BridgeVectorEnv(2, launcher=Local(partial(maniskill, 0), clients=2)))
    with pytest.raises(Unsupported, match=COPIES):
        envs.reset(seed=0)


def test_sb3_trains_on_maniskill_to_the_same_weights_twice(closing):
    def run():
        torch.seed()
        envs = closing(BridgeVecEnv(1, launcher=Local(maniskill)))
        return weights(PPO("MlpPolicy", envs, n_steps=16, batch_size=16, seed=0).learn(32))

    assert run() == run()


@pytest.mark.parametrize("task", ["CartPole-v1", "Pong-v5", "Hopper-v4"])
def test_pools_that_are_seeded_by_slot_are_one_large_pool(closing, task):
    launcher = Local(partial(pool_seeded_by_slot, task, max_episode_steps=15), clients=2)
    ours = rollout(closing(BridgeVectorEnv(4, launcher=launcher, verify=True)), 40)
    theirs = rollout(closing(adapt(pool(task, 4, seed=0, max_episode_steps=15))), 40)
    assert_same(outcomes(ours), outcomes(theirs))
    assert np.any([step[2] | step[3] for step in ours[1:]])


@pytest.mark.parametrize(
    "make",
    [
        pool,
        partial(pool, "Pong-v5"),
        partial(pool, seed=[3, 9]),
        lambda: ClipReward(pool(), 0, 1),
        lambda: ClipReward(adapt(pool()), 0, 1),
    ],
    ids=["default", "atari", "listed", "wrapped", "adapted"],
)
def test_pools_from_one_factory_are_refused_as_copies(closing, make):
    with pytest.raises(Unsupported, match=COPIES):
        closing(BridgeVectorEnv(4, launcher=Threads(make, 2))).reset(seed=7)


def test_pools_of_different_games_may_share_their_seeds(closing):
    games = ["Pong-v5", "Breakout-v5"]
    launcher = Threads(lambda: pool(games.pop(), 1, full_action_space=True), 2)
    assert all_differ(closing(BridgeVectorEnv(2, launcher=launcher)).reset(seed=7)[0])


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: ClipReward(env, 0, 1)])
def test_a_pool_draws_a_frame_for_each_slot(closing, wrap):
    launcher = Local(lambda: wrap(pool_seeded_by_slot("CartPole-v1")), clients=2)
    ours, theirs = closing(BridgeVectorEnv(4, launcher=launcher)), closing(pool(num_envs=4, seed=0))
    ours.reset(), theirs.reset()
    frames = np.array(ours.render())
    assert_same(frames, theirs.render(env_ids=range(4)))
    assert len({frame.tobytes() for frame in frames}) == 4


def test_the_manual_s_pools_differ(spawn, tmp_path):
    (tmp_path / "example.py").write_text(manual.example("envs/batched.md", "EnvPool"))
    process = spawn(sys.executable, "example.py", cwd=tmp_path, stderr=None)
    output = process.communicate()[0]
    assert process.returncode == 0 and output.endswith("4 different starts\n"), output


@pytest.mark.parametrize("make", [pool, simulators.EnvPool], ids=["real", "stand-in"])
def test_envpool_s_stand_in_has_its_habits(make):
    env = make(seed=5)
    with pytest.warns(UserWarning, match="seeds are fixed"):
        starts = env.reset(seed=0)[0]
    assert_same(starts[1], make(seed=6).reset()[0][0])
    assert env.metadata["autoreset_mode"].name == "NEXT_STEP"
    assert env.observation_space.shape == env.single_observation_space.shape == (4,)
    assert (len(env.render()), len(env.render(env_ids=[0, 1]))) == (1, 2)


@pytest.mark.parametrize(
    "make", [maniskill, partial(simulators.ManiSkill, 1)], ids=["real", "stand-in"]
)
def test_maniskill_s_stand_in_has_its_habits(closing, make):
    env = closing(make())
    before = torch.get_rng_state()
    env.reset(seed=0, options=None)
    assert torch.equal(before, torch.get_rng_state())
    *_, truncated, infos = [env.step(env.action_space.sample()) for _ in range(3)][-1]
    assert not torch.equal(before, torch.get_rng_state())
    assert env.metadata["autoreset_mode"].name == "SAME_STEP"
    assert torch.is_tensor(truncated) and truncated.all()
    masks = {"_final_observation", "_final_info", "_elapsed_steps"}
    assert {"final_observation", "final_info", *masks} <= infos.keys()
