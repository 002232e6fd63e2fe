"""`BridgeServer.step_chunk` and `RLinfEnv.chunk_step` against the same envs in-process."""

import functools
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from stepwire import BridgeServer, Diverged, RemoteError, Unsupported
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.rlinf import RLinfEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import plugrl_client
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.faults import Client
from tests.helpers.proxy import Proxy
from tests.helpers.support import address, assert_same, log_rows, pids
from tests.helpers.threads import Threads

SLOTS = 4
Rare = functools.partial(Sampler, ends=0.08)


class Oracle:
    """The loop of RLinf's ManiSkill env: run the whole chunk, then reset whatever ended in it."""

    def __init__(self, make, seed, auto_reset=True, limit=None, ignore=False):
        self.envs = [make() for _ in range(SLOTS)]
        self.auto_reset, self.limit, self.ignore = auto_reset, limit, ignore
        self.step, self.rows, self.counts = 0, [], [0] * SLOTS
        self.seen = [env.reset(seed=seed + slot)[0] for slot, env in enumerate(self.envs)]
        self.elapsed, self.rewards = [0] * SLOTS, [[] for _ in range(SLOTS)]
        self.over = [False] * SLOTS

    def chunk(self, actions):
        """Rewards, terminated, truncated, the last infos, and the final observations by slot."""
        outcomes, infos = np.zeros((3, *actions.shape[:2])), [{}] * SLOTS
        for at in range(actions.shape[1]):
            self.step += 1
            for slot, env in enumerate(self.envs):
                self.seen[slot], reward, ended, cut, infos[slot] = env.step(actions[slot, at])
                self.elapsed[slot] += 1
                cut = cut or self.elapsed[slot] >= (self.limit or np.inf)
                outcomes[:, slot, at] = reward, ended, cut
                if not self.over[slot]:
                    self._count(slot, reward, cut or (ended and not self.ignore))
        self.totals = [(sum(rewards), len(rewards)) for rewards in self.rewards]
        finals = {}
        for slot, env in enumerate(self.envs):
            if self.over[slot] and self.auto_reset:
                finals[slot], self.seen[slot] = self.seen[slot], env.reset()[0]
                self.elapsed[slot], self.rewards[slot], self.over[slot] = 0, [], False
        return outcomes[0], outcomes[1] > 0, outcomes[2] > 0, infos, finals

    def _count(self, slot, reward, ends):
        rewards = self.rewards[slot]
        rewards.append(reward)
        if ends:
            self.over[slot] = True
            self.counts[slot] += 1
            total = float(f"{sum(rewards):.6f}")
            self.rows.append((self.step, slot, self.counts[slot], total, len(rewards)))


def chunks(lengths, dim=3):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, (SLOTS, n, dim)).astype(np.float32) for n in lengths]


def check_chunk(env, oracle, actions):
    observations, rewards, terminations, truncations, infos = env.chunk_step(actions)
    paid, ended, cut, last_infos, finals = oracle.chunk(actions)
    length = actions.shape[1]
    assert observations[:-1] == [None] * (length - 1) and len(infos) == length
    assert_same(observations[-1]["states"].numpy(), np.stack(oracle.seen))
    assert_same(rewards.numpy(), paid.astype(np.float32))
    for ours, theirs in ((terminations, ended & (not oracle.ignore)), (truncations, cut)):
        if oracle.auto_reset or oracle.ignore:
            assert not ours[:, :-1].any()
            assert_same(ours[:, -1].numpy(), theirs.any(axis=1))
        else:
            assert_same(ours.numpy(), theirs)

    info = infos[-1]
    assert ("final_observation" in info) == ("final_info" in info) == bool(finals)
    if finals:
        mask = [slot in finals for slot in range(SLOTS)]
        assert info["_final_observation"].tolist() == info["_final_info"].tolist() == mask
        whole = [finals.get(slot, oracle.seen[slot]) for slot in range(SLOTS)]
        assert_same(info["final_observation"]["states"].numpy(), np.stack(whole))
        assert not info["episode"]["episode_len"][mask].any()
        info = info["final_info"]
    returns, lengths = map(np.array, zip(*oracle.totals, strict=True))
    assert_same(info["episode"]["return"].numpy(), returns.astype(np.float32))
    assert_same(info["episode"]["episode_len"].numpy(), lengths)
    assert_same(info["episode"]["reward"].numpy(), (returns / lengths).astype(np.float32))
    assert_same(info["client_infos"], last_infos)


@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("limit", [None, 6])
@pytest.mark.parametrize("auto_reset", [True, False])
def test_chunks_match_in_process(closing, tmp_path, auto_reset, limit, ignore):
    cfg = {
        "launcher": Threads(Rare, 2),
        "seed": 5,
        "auto_reset": auto_reset,
        "max_episode_steps": limit,
        "ignore_terminations": ignore,
        "episode_log": tmp_path / "log.csv",
        "verify": True,
    }
    env, oracle = closing(RLinfEnv(cfg, SLOTS)), Oracle(Rare, 5, auto_reset, limit, ignore)
    assert_same(env.reset()[0]["states"].numpy(), np.stack(oracle.seen))
    for actions in chunks([1, 4, 4, 1, 7, 2, 3, 3, 1, 1, 13, 5] * 2):
        check_chunk(env, oracle, actions)
    assert len(oracle.rows) >= SLOTS
    assert log_rows(tmp_path / "log.csv") == oracle.rows


@pytest.mark.parametrize(("coefficient", "relative"), [(5, False), (1, True), (-0.3, True)])
@pytest.mark.parametrize(("auto_reset", "ignore"), [(True, False), (False, False), (True, True)])
def test_rlinf_gets_converted_rewards_and_the_log_the_client_s(
    closing, tmp_path, coefficient, relative, auto_reset, ignore
):
    cfg = {"launcher": Threads(Rare, 2), "episode_log": tmp_path / "log.csv", "verify": True}
    cfg |= {"auto_reset": auto_reset, "ignore_terminations": ignore}
    env = closing(RLinfEnv({**cfg, "reward_coef": coefficient, "use_rel_reward": relative}, SLOTS))
    for rollout in range(2):
        oracle = Oracle(Rare, 0, auto_reset, ignore=ignore)
        env.reset()
        converted, previous = [[] for _ in range(SLOTS)], [0.0] * SLOTS
        for actions in chunks([1, 4, 7, 2, 1, 5] * 2):
            _, rewards, _, _, (*_, info) = env.chunk_step(actions)
            paid, *_, finals = oracle.chunk(actions)
            for slot, (_, length) in enumerate(oracle.totals):
                for scaled in paid[slot] * coefficient:
                    converted[slot].append(scaled - previous[slot] if relative else scaled)
                    previous[slot] = scaled
                assert_same(rewards[slot].numpy(), np.float32(converted[slot][-len(paid[slot]) :]))
                total = info.get("final_info", info)["episode"]["return"][slot].item()
                assert total == pytest.approx(sum(converted[slot][:length]), rel=1e-6)
                if slot in finals:
                    assert info["episode"]["return"][slot] == 0
                    converted[slot], previous[slot] = [], 0.0
        if rollout == 0:
            assert oracle.rows and log_rows(tmp_path / "log.csv") == oracle.rows


def test_an_evaluation_finds_every_end_in_the_last_column_too(closing):
    class EndsOnce(Counter):
        def step(self, action):
            return *super().step(action)[:2], self.t == 2, False, {}

    for is_eval, flags in ((False, [0, 1, 0, 0]), (True, [0, 1, 0, 1])):
        cfg = {"launcher": Threads(EndsOnce), "auto_reset": False, "is_eval": is_eval}
        env = closing(RLinfEnv(cfg))
        env.reset()
        assert env.chunk_step(np.zeros((1, 4, 1), np.float32))[2].tolist() == [flags]


def test_the_server_gives_each_sub_step_its_own_reward_and_flags(closing, link):
    server = closing(BridgeServer(SLOTS, launcher=Threads(Rare, 3), listen=address(link)))
    oracle = Oracle(Rare, 1)
    server.reset(1)
    ends_inside = 0
    for actions in chunks([5] * 10):
        batch = server.step_chunk(actions)
        *outcomes, _, finals = oracle.chunk(actions)
        assert_same([batch.rewards, batch.terminated, batch.truncated], outcomes)
        assert_same({slot: final[0] for slot, final in batch.finals.items()}, finals)
        ends_inside += batch.terminated[:, :-1].sum()
    assert ends_inside


def test_a_chunk_is_one_request(closing):
    server = closing(BridgeServer(1, listen=address("ws"), keepalive=600))
    proxy, replies = closing(Proxy(server.addresses[0])), []
    Client(Counter, proxy.address, reconnect_timeout=0)  # the proxy may close before the stop
    env = closing(RLinfEnv(server=server))
    env.reset()
    proxy.change = lambda data: replies.append(data) or data  # each request has one reply
    env.chunk_step(np.zeros((1, 50, 1), np.float32))
    assert len(replies) == 1
    assert env.server.call("get", "steps") == [50]


def test_large_observations_survive_later_chunks(closing):
    make = functools.partial(Sampler, spaces.Box(0, 255, (128, 128, 3), np.uint8), ends=0.1)
    env, oracle = closing(RLinfEnv({"launcher": Threads(make, 2)}, SLOTS)), Oracle(make, 0)
    env.reset()
    kept = []
    for actions in chunks([2] * 6):
        images = env.chunk_step(actions)[0][-1]["main_images"]
        oracle.chunk(actions)
        kept.append((images, np.stack(oracle.seen)))
    for ours, theirs in kept:
        assert_same(ours.numpy(), theirs)


def test_a_killed_client_is_replayed_through_its_chunks(closing):
    cfg = {"launcher": Local(Rare, 2), "on_client_lost": "replay", "max_episode_steps": 9}
    env, oracle = closing(RLinfEnv({**cfg, "verify": True}, SLOTS)), Oracle(Rare, 0, limit=9)
    env.reset()
    for number, actions in enumerate(chunks([2, 3, 1, 2] * 3)):
        if number == 8:
            assert oracle.rows and any(oracle.elapsed[2:])  # after a reset, and in mid-episode
            os.kill(pids(env.server)[1], signal.SIGKILL)
        # The infos count an env's steps since it was made, which a replacement cannot repeat.
        observations, rewards, *_ = env.chunk_step(actions)
        assert_same(rewards.numpy(), oracle.chunk(actions)[0].astype(np.float32))
        assert_same(observations[-1]["states"].numpy(), np.stack(oracle.seen))


def test_a_lost_episode_is_truncated_and_not_logged(closing, tmp_path):
    cfg = {
        "launch": {"env": "tests.helpers.envs:Counter", "clients": 1, "env_kwargs": {"length": 6}},
        "on_client_lost": "truncate",
        "episode_log": tmp_path / "log.csv",
        "verify": True,
    }
    env, actions = closing(RLinfEnv(cfg, 1)), np.zeros((1, 2, 1), np.float32)
    env.reset()
    env.chunk_step(actions)
    os.kill(pids(env.server)[0], signal.SIGKILL)
    observations, rewards, _, truncations, (_, info) = env.chunk_step(actions)
    assert (rewards.tolist(), truncations.tolist()) == ([[0, 0]], [[False, True]])
    assert (info["final_observation"]["states"].item(), observations[-1]["states"].item()) == (2, 0)
    assert info["final_info"]["client_infos"] == [{"client_lost": True}]
    assert info["final_info"]["episode"]["return"].tolist() == [2]
    for _ in range(3):
        env.chunk_step(actions)
    assert log_rows(tmp_path / "log.csv") == [(10, 0, 1, 6.0, 6)]


@pytest.mark.parametrize("auto_reset", [True, False])
def test_a_lost_client_costs_no_relative_reward(closing, auto_reset):
    cfg = {"launcher": Local(Counter), "on_client_lost": "truncate", "auto_reset": auto_reset}
    env = closing(RLinfEnv({**cfg, "use_rel_reward": True}))
    actions = np.zeros((1, 2, 1), np.float32)
    env.reset()
    assert env.chunk_step(actions)[1].tolist() == [[1, 0]]
    os.kill(pids(env.server)[0], signal.SIGKILL)
    _, rewards, _, truncations, (_, info) = env.chunk_step(actions)
    assert (rewards.tolist(), truncations.tolist()) == ([[0, 0]], [[False, True]])
    assert info.get("final_info", info)["episode"]["return"].tolist() == [1]


def test_a_lost_episode_is_not_logged_for_reaching_the_limit(closing, tmp_path):
    make = functools.partial(Counter, length=99)
    options = {"on_client_lost": "truncate", "episode_log": tmp_path / "log.csv"}
    server = closing(BridgeServer(1, launcher=Local(make), **options))
    server.reset()
    server.step_chunk(np.zeros((1, 2, 1)), max_episode_steps=3)
    os.kill(pids(server)[0], signal.SIGKILL)
    batch = server.step_chunk(np.zeros((1, 2, 1)), max_episode_steps=3)
    assert list(batch.finals) == [0] and not batch.episodes
    assert log_rows(tmp_path / "log.csv") == []


def test_an_error_in_a_chunk_keeps_the_episodes_that_others_finished(closing, tmp_path):
    cfg = {"launcher": Threads(Troubled, 2), "episode_log": tmp_path / "log.csv"}
    env = closing(RLinfEnv(cfg, SLOTS))
    env.reset()
    env.server.call("set", "trouble", ["raise"], slots=[3])
    with pytest.raises(RemoteError, match="the simulator fell over") as caught:
        env.chunk_step(np.zeros((SLOTS, 4, 1), np.float32))
    assert caught.value.slots == (3,)
    assert log_rows(tmp_path / "log.csv") == [(3, slot, 1, 3.0, 3) for slot in range(3)]


MIXED = spaces.Dict(
    joints=spaces.Box(-1, 1, (2, 2), np.float64),
    mode=spaces.Discrete(3),
    main_images=spaces.Box(0, 255, (4, 4, 3), np.uint8),
    extra_view_images=spaces.Box(0, 255, (2, 2, 3), np.uint8),
)


@pytest.mark.parametrize("part", [None, "states", "main_images", "extra_view_images"])
@pytest.mark.parametrize("final", [False, True])
def test_verify_reads_the_tensors_that_rlinf_is_handed(closing, monkeypatch, part, final):
    make = functools.partial(Sampler, MIXED, ends=1)
    env = closing(RLinfEnv({"launcher": Threads(make), "verify": True}, SLOTS))
    env.reset()
    convert = env._observations.convert

    def faulty(batch, finals=None):
        result = convert(batch, finals)
        if part and bool(finals) == final:
            result[part] = result[part].clone()
            result[part][2].view(-1)[0] += 1
        return result

    monkeypatch.setattr(env._observations, "convert", faulty)
    if part is None:
        assert env.chunk_step(chunks([2])[0])[2][:, -1].all()
        return
    with pytest.raises(Diverged, match=f"the {'final ' * final}observation") as caught:
        env.chunk_step(chunks([2])[0])
    assert caught.value.slots == (2,)


def test_the_three_adapters_write_the_same_log(closing, tmp_path):
    def options(name):
        make = functools.partial(gymnasium.make, "Hopper-v5", max_episode_steps=25)
        return {"launcher": Threads(make, 2), "episode_log": tmp_path / name}

    sb3 = closing(BridgeVecEnv(SLOTS, **options("sb3")))
    gym = closing(BridgeVectorEnv(SLOTS, autoreset_mode="SameStep", **options("gym")))
    rlinf = closing(RLinfEnv({"seed": 7, **options("rlinf")}, SLOTS))
    sb3.seed(7)
    sb3.reset()
    gym.reset(seed=7)
    rlinf.reset()
    for actions in chunks([1] * 150):
        sb3.step(actions[:, 0])
        gym.step(actions[:, 0])
        rlinf.chunk_step(actions)
        rlinf.update_reset_state_ids()  # as RLinf does after each rollout
    lengths = [row[4] for row in log_rows(tmp_path / "rlinf")]
    assert len(lengths) > 20 and min(lengths) < max(lengths) == 25
    logs = {(tmp_path / name).read_bytes() for name in ("sb3", "gym", "rlinf")}
    assert len(logs) == 1


@pytest.fixture
def plugrl(closing):
    """`plugrl(cfg, *sizes)` gives an RLinfEnv with a PlugRL client of each size."""

    def start(cfg, *sizes, env="probe"):
        opened = BridgeServer.__init__

        def join_when_open(server, **options):
            opened(server, **options)
            closing(server)
            for number, size in enumerate(sizes):
                seated = threading.Event()
                envs = plugrl_client.make_envs(env, size, sum(sizes[:number]))
                plugrl_client.start_client(server.bound_port, *envs, on_first_infer=seated.set)
                assert seated.wait(30)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BridgeServer, "__init__", join_when_open)
            return RLinfEnv({"port": 0, "action_dim": 2, "timeout": 30, **cfg}, sum(sizes))

    return start


def test_a_plugrl_chunk_ends_with_its_episode(plugrl, tmp_path):
    cfg = {"state_keys": ["t", "a"], "action_horizon": 4, "episode_log": tmp_path / "log.csv"}
    env = plugrl({**cfg, "action_low": -1, "action_high": [9, 2]}, 1, 1)
    assert env.reset()[0]["states"].tolist() == [[0, 0, 0]] * 2
    actions = torch.arange(4.0).reshape(1, 4, 1).expand(2, 4, 2)
    observations, rewards, terminations, _, infos = env.chunk_step(actions)
    assert rewards.tolist() == [[0, 0, 3, 0], [0, 0, 0, 4]]
    assert terminations.tolist() == [[False, False, False, True], [False] * 4]
    assert observations[-1]["states"].tolist() == [[0, 0, 0], [4, 3, 2]]
    assert infos[-1]["final_observation"]["states"].tolist() == [[3, 2, 2], [4, 3, 2]]
    assert infos[-1]["final_info"]["episode"]["success_once"].tolist() == [False, False]
    env.chunk_step(actions)
    rows = [(3, 0, 1, 3.0, 3), (5, 1, 1, 5.0, 5), (7, 0, 2, 3.0, 3)]
    assert log_rows(tmp_path / "log.csv") == rows


def test_plugrl_clients_give_states_images_and_text(plugrl):
    cfg = {
        "state_keys": ["joint_angles", "robot_state"],
        "image_key": "base",
        "wrist_image_key": "wrist",
        "extra_view_image_keys": ["base"],
        "use_fixed_reset_state_ids": True,
    }
    env = plugrl(cfg, 2, env="reference")
    env.reset()
    seen = env.chunk_step(np.ones((2, 1, 2), np.float32))[0][-1]
    twin = plugrl_client.Reference(1)
    twin.reset()
    sent = twin.step(np.ones(2))[0]
    states = np.concatenate([sent["states"][key] for key in cfg["state_keys"]], dtype=np.float32)
    assert_same(seen["states"][1].numpy(), states)
    assert_same(seen["main_images"][1].numpy(), sent["images"]["base"])
    assert_same(seen["wrist_images"][1].numpy(), sent["images"]["wrist"])
    assert_same(seen["extra_view_images"][1].numpy(), sent["images"]["base"][None])
    assert seen["task_descriptions"] == ["do the task"] * 2


@pytest.mark.parametrize(
    ("cfg", "said"),
    [
        ({"state_keys": ["q"]}, r"state_keys names 'q'.*'t' \(1,\), 'a' \(2,\)"),
        ({"image_key": "top"}, "image_key names 'top'.*images are: none"),
        ({"wrist_image_key": "hand"}, "wrist_image_key names 'hand'.*images are: none"),
        ({"action_dim": None}, "Set action_dim"),
        ({"group_size": 2}, "group_size is 2, but .* PlugRL client"),
        ({"auto_reset": False}, "auto_reset is false, but .* PlugRL client"),
        ({"ignore_terminations": True}, "ignore_terminations is true, but .* PlugRL client"),
        ({"action_horizon": 3}, "action_horizon of 3, a PlugRL client must hold one env"),
    ],
)
def test_what_plugrl_clients_cannot_serve_is_refused_at_the_start(plugrl, cfg, said):
    with pytest.raises(RuntimeError, match=said):
        plugrl({"state_keys": ["t"], **cfg}, 2)


def test_plugrl_chunks_cannot_be_recorded(plugrl):
    cfg = {"state_keys": "t", "action_horizon": 2, "video_cfg": {"save_video": True}}
    with pytest.raises(Unsupported, match=r"save_video needs every sub-step.*set skip_interm"):
        plugrl(cfg, 1)
    cfg["skip_intermediate_obs_in_chunk"] = True
    with pytest.raises(Unsupported, match=r"data_collection\.enabled needs every sub-step"):
        plugrl({**cfg, "data_collection": {"enabled": True}}, 1)
    env = plugrl(cfg, 1)
    env.reset()
    assert env.chunk_step(np.zeros((1, 2, 2)))[0][0] is None


def test_a_limit_inside_a_plugrl_chunk_is_refused(plugrl):
    with pytest.raises(RuntimeError, match=r"max_episode_steps \(2\) falls inside a chunk of 4"):
        plugrl({"state_keys": "t", "max_episode_steps": 2, "action_horizon": 4}, 1)


def test_a_plugrl_chunk_s_sum_can_be_scaled_but_not_made_relative(plugrl):
    cfg = {"state_keys": "t", "action_horizon": 2}
    env = plugrl({**cfg, "reward_coef": 5}, 1)
    env.reset()
    assert env.chunk_step(np.zeros((1, 2, 2)))[1].tolist() == [[0, 10]]
    with pytest.raises(RuntimeError, match="use_rel_reward needs each sub-step's reward"):
        plugrl({**cfg, "use_rel_reward": True}, 1)


def test_a_plugrl_episode_cannot_be_cut_short(plugrl):
    env = plugrl({"state_keys": "t", "max_episode_steps": 2}, 1)
    env.reset()
    env.chunk_step(np.zeros((1, 1, 2)))
    with pytest.raises(Unsupported, match="Raise max_episode_steps"):
        env.chunk_step(np.zeros((1, 1, 2)))
