"""on_client_lost="truncate": lost episodes end on their last real observation, and are marked."""

import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from websockets.sync.client import connect

from stepwire import RemoteError, Unsupported
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import plugrl_client
from tests.helpers.envs import Counter
from tests.helpers.faults import (
    LARGE,
    MODES,
    Client,
    Crash,
    Truncating,
    Walk,
    begin,
    each_client,
    kill,
)
from tests.helpers.raw import RawClient
from tests.helpers.support import ROOT, assert_same, log_rows, pids, until

LOST = {"client_lost": True}


@pytest.mark.parametrize("mode", MODES)
def test_each_lost_episode_is_cut_once_under_masks_and_not_logged(link, mode, truncating, tmp_path):
    server = truncating(4, link, verify=True)
    mirror = Truncating(server, mode=mode, size=LARGE if mode == "disabled" else 3)
    for turn in range(1, 90):
        if turn % 7 == 0 and not mirror.owed:
            for fuse in (mirror.fuses[:1], mirror.fuses[1:], mirror.fuses)[turn % 3]:
                fuse[:] = [Crash]
        mirror.move()
    assert mirror.cut >= 10
    assert [(row[1], row[3]) for row in log_rows(tmp_path / "log.csv")] == mirror.episodes


def test_sb3_bootstraps_from_the_last_real_observation_after_a_sigkill(truncating, tmp_path):
    env = BridgeVecEnv(truncating(1, launcher=Local(Counter), verify=True))
    env.set_attr("reward", 2.0)
    env.reset()
    env.step(np.zeros((1, 1)))
    kill(*pids(env.server))
    assert env.get_attr("reward") == [2.0]  # a call finds the loss, and the next step shows it
    observations, rewards, dones, (info,) = env.step(np.zeros((1, 1)))
    assert (observations.item(), rewards.item(), dones.item()) == (0, 0, True)
    assert info == {**LOST, "TimeLimit.truncated": True, "terminal_observation": [1]}
    for _ in range(3):
        env.step(np.zeros((1, 1)))
    assert log_rows(tmp_path / "log.csv") == [(5, 0, 1, 6.0, 3)]


def test_a_chunk_is_cut_at_its_end_even_where_the_step_limit_falls(truncating):
    server = truncating(1)
    Client(partial(Walk, ends=0, fuse=(fuse := [])), server.addresses[0])
    server.reset()
    chunk = partial(server.step_chunk, np.zeros((1, 2, 2)), max_episode_steps=4)
    last = chunk().observations[0]
    fuse.append(Crash)
    batch = chunk()
    assert (batch.rewards.tolist(), batch.truncated.tolist()) == ([[0, 0]], [[False, True]])
    assert_same(batch.finals, {0: (last, LOST)})
    assert not chunk().truncated.any()
    assert each_client(server, "restarts") == [1]


def test_a_cut_does_not_outlive_another_client_s_error(truncating):
    mirror = Truncating(server := truncating(4))
    mirror.fuses[0].append(Crash)
    mirror.fuses[1].append(ValueError)
    with pytest.raises(RemoteError):
        server.step(np.zeros((4, 2)))
    mirror.reset(seed=1)
    mirror.step()


def test_a_vector_env_that_takes_no_mask_is_cut_whole(truncating):
    fuse, server = [], truncating(2, verify=True)
    same_step = gymnasium.vector.AutoresetMode.SAME_STEP
    makers = [partial(Walk, ends=0, fuse=fuse)] * 2
    factory = partial(gymnasium.vector.SyncVectorEnv, makers, autoreset_mode=same_step)
    Client(factory, server.addresses[0])
    last = server.reset(0).observations
    fuse.append(Crash)
    batch = server.step(np.zeros((2, 2)))
    assert_same(dict(sorted(batch.finals.items())), {0: (last[0], LOST), 1: (last[1], LOST)})
    assert server.step(np.zeros((2, 2))).rewards.all()


def test_a_replacement_must_be_able_to_do_what_the_lost_client_could(truncating, closing):
    server = truncating(1, "ws")
    join = partial(RawClient, server.addresses[0])
    first = closing(join(features=["same_step", "seed", "call", "lz4"]))
    begin(server, first)
    first.close()
    until(lambda: each_client(server, "state") == ["lost"])
    assert "needs the feature 'call'" in closing(join()).answer["reason"]
    assert closing(join(features=["same_step", "seed", "call"])).answer["type"] == "welcome"


@pytest.fixture
def probe(truncating, spawn):
    """A run with a PlugRL client of two envs, whose episodes have 3 and 5 steps."""
    server = truncating(2, "ws", action_space=spaces.Box(-1, 1, (2,)), state_keys="t")
    command = (
        sys.executable,
        ROOT / "tests/helpers/plugrl_client.py",
        server.addresses[0],
        "--num-envs",
        2,
    )
    return server, partial(spawn, *command)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_a_plugrl_client_is_replaced(probe, mode, tmp_path):
    server, start = probe
    first, env, actions = start(), BridgeVectorEnv(server, autoreset_mode=mode), np.zeros((2, 2))
    env.reset()
    env.step(actions), env.step(actions)
    first.kill()
    until(lambda: each_client(server, "state") == ["lost"])
    start()
    observations, rewards, terminated, truncated, infos = env.step(actions)
    assert [rewards.tolist(), terminated.tolist(), truncated.tolist()] == [[0, 0], [0, 0], [1, 1]]
    assert infos["client_lost"].all()
    if mode == "SameStep":
        assert np.stack(infos["final_obs"]).tolist() == [[2], [2]]
    else:
        assert observations.tolist() == [[2], [2]]
        observations, _ = env.reset()
    assert observations.tolist() == [[0], [0]]
    assert [env.step(actions)[0][1].item() for _ in range(3)] == [1, 2, 3]
    assert log_rows(tmp_path / "log.csv") == [(6, 0, 1, 3.0, 3)]


@pytest.mark.parametrize("mode", ["same_step", "disabled"])
def test_an_episode_that_a_plugrl_client_s_last_feedback_ends_is_not_cut(probe, mode, tmp_path):
    server, start = probe
    envs = plugrl_client.Batch(plugrl_client.make_envs("probe", 2), 0, "")

    def serve_three_steps():
        with connect(server.addresses[0], proxy=None) as peer:
            peer.recv()
            for _ in range(3):
                peer.send(plugrl_client.pack(envs.infer()))
                action = plugrl_client.unpack(peer.recv())["data"]["action"]
                peer.send(plugrl_client.pack(envs.step(action)[0]))
        start()

    threading.Thread(target=serve_three_steps, daemon=True).start()
    server.reset()
    *_, batch = [server.step(np.zeros((2, 2)), autoreset=mode) for _ in range(3)]
    outcome = [batch.rewards.tolist(), batch.terminated.tolist(), batch.truncated.tolist()]
    assert outcome == [[1, 0], [1, 0], [0, 1]]
    if mode == "same_step":
        seen, infos = zip(batch.finals[0], batch.finals[1], strict=True)
    else:
        seen, infos = batch.observations, (batch.infos[0], batch.infos[1])
    assert np.array(seen).tolist() == [[3], [2]]
    assert ["client_lost" in info for info in infos] == [False, True]
    assert log_rows(tmp_path / "log.csv") == [(3, 0, 1, 3.0, 3)]


def test_a_plugrl_client_cannot_serve_next_step(probe):
    server, start = probe
    start()
    with pytest.raises(Unsupported, match=r"NEXT_STEP.*PlugRL"):
        BridgeVectorEnv(server, autoreset_mode="NextStep")


def test_the_new_episode_comes_with_its_reset_s_info(closing):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    options = {"on_client_lost": "truncate", "autoreset_mode": "SameStep"}
    envs = closing(BridgeVectorEnv(1, launcher=Local(taxi), **options))
    envs.reset(seed=0)
    kill(*pids(envs.server))
    observations, _, _, truncated, infos = envs.step(np.zeros(1, int))
    assert truncated.all()
    assert_same(infos["action_mask"][0], gymnasium.make(taxi).unwrapped.action_mask(*observations))


def test_a_cut_episode_ends_on_what_the_env_gave_whatever_the_trainer_did_to_it(truncating):
    class Listing(Walk):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.observation_space = spaces.Sequence(spaces.Box(-9, 9))

        def _observe(self):
            if self.fuse:
                raise self.fuse.pop()
            return (np.ones(1, np.float32),)

    server = truncating(1)
    Client(partial(Listing, fuse=(fuse := [])), server.addresses[0])
    server.reset().observations[0][0][:] = 7
    fuse.append(Crash)
    assert_same(server.step(np.zeros((1, 2))).finals[0][0], (np.ones(1, np.float32),))
