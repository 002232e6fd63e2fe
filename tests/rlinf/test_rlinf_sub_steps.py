"""Every sub-step of a chunk, from clients with the feature `sub_steps` and from those without."""

import contextlib
import copy
import functools
import os
import queue
import runpy
import signal
import threading

import numpy as np
import pytest

from stepwire import BridgeError, BridgeServer, ClientLost, Diverged, run_client
from stepwire._client.serving.envs import EnvList
from stepwire._wire import messages as m
from stepwire.launch import Local
from stepwire.rlinf import RLinfEnv
from tests.helpers.envs import Counter
from tests.helpers.faults import Client
from tests.helpers.proxy import Proxy
from tests.helpers.support import ONE_FILE_CLIENT, address, assert_same, pids
from tests.helpers.threads import Threads
from tests.helpers.trials import FlyBy, Robot

SLOTS = 3
VIDEO = {"video_cfg": {"save_video": True}}


@pytest.fixture
def without_the_feature(monkeypatch):
    """From now on, new clients in this process are as the released one."""
    return lambda: monkeypatch.setattr(EnvList, "features", EnvList.features - {"sub_steps"})


def ones(length, slots=SLOTS, dim=1):
    return np.ones((slots, length, dim), np.float32)


def check_against_in_process(env, lengths, auto_reset=True, limit=np.inf):
    twins = [Robot() for _ in range(SLOTS)]
    for seed, twin in enumerate(twins):
        twin.reset(seed=seed)
    env.reset()
    figures, over, finished = np.zeros((SLOTS, 3)), np.zeros(SLOTS, bool), 0
    for length in lengths:
        observations, rewards, _, _, infos = env.chunk_step(ones(length, dim=3))
        assert len(observations) == len(infos) == length
        for at, (seen, info) in enumerate(zip(observations, infos, strict=True)):
            seen, info = info.get("final_observation", seen), info.get("final_info", info)
            for slot, twin in enumerate(twins):
                sent, reward, terminated, truncated, told = twin.step(np.ones(3, np.float32))
                assert_same(seen["states"][slot].numpy(), sent["arm"])
                assert_same(seen["main_images"][slot].numpy(), sent["camera"])
                assert (seen["task_descriptions"][slot], info["client_infos"][slot]) == (
                    sent["task"],
                    told,
                )
                assert rewards[slot, at] == np.float32(reward)
                if not over[slot]:
                    figures[slot] += reward, 1, told.get("success", False)
                    over[slot] = terminated or truncated or figures[slot, 1] >= limit
            episode = info["episode"]
            assert episode["return"].numpy() == pytest.approx(figures[:, 0], abs=1e-5)
            assert episode["episode_len"].tolist() == figures[:, 1].tolist()
            won = episode["success_once"].tolist() if "success" in info else [False] * SLOTS
            assert won == (figures[:, 2] > 0).tolist()
        finished += over.sum()
        for slot in np.flatnonzero(over & auto_reset):
            assert_same(observations[-1]["states"][slot].numpy(), twins[slot].reset()[0]["arm"])
            figures[slot], over[slot] = 0, False
    assert finished


def test_a_recording_config_gets_every_sub_step(closing, link):
    cfg = {"launcher": Threads(Robot, 2), "listen": address(link), "verify": True, **VIDEO}
    env = closing(RLinfEnv({**cfg, "compression": "lz4"}, SLOTS))
    check_against_in_process(env, [5, 1, 8, 2, 5])


@pytest.mark.parametrize("auto_reset", [True, False])
@pytest.mark.parametrize("way", ["at once", "an older client", "too large for a message"])
def test_a_chunk_tells_the_same_however_it_travels(closing, without_the_feature, way, auto_reset):
    cfg = {"launcher": Threads(Robot, 2), "verify": True, "data_collection": {"enabled": True}}
    if way == "an older client":
        without_the_feature()
    elif way == "too large for a message":
        cfg["max_message_bytes"] = 1 << 16
    env = closing(RLinfEnv({**cfg, "auto_reset": auto_reset, "max_episode_steps": 7}, SLOTS))
    check_against_in_process(env, [5, 1, 8, 2, 5], auto_reset, limit=7)


def test_the_one_file_client_gives_every_sub_step(closing):
    serve = runpy.run_path(str(ONE_FILE_CLIENT))["serve"]
    server = closing(BridgeServer(SLOTS, listen=address("ws"), verify=True))
    threading.Thread(target=serve, args=(Robot, SLOTS, server.addresses[0]), daemon=True).start()
    check_against_in_process(closing(RLinfEnv(VIDEO, server=server)), [4, 8, 4])


def through_a_proxy(closing, make, **options):
    server = closing(BridgeServer(1, listen=address("tcp"), keepalive=600, **options))
    proxy = closing(Proxy(server.addresses[0]))
    Client(make, proxy.address, reconnect_timeout=0)  # the proxy may close before the stop passes
    server.reset(0)
    return server, proxy


@pytest.mark.parametrize(
    ("cfg", "frames"),
    [({}, 1), (VIDEO, 8), ({**VIDEO, "skip_intermediate_obs_in_chunk": True}, 1)],
)
def test_only_the_frames_that_are_read_travel(closing, cfg, frames):
    server, proxy = through_a_proxy(closing, Robot)
    env, sent = closing(RLinfEnv({**cfg, "auto_reset": False}, server=server)), []
    proxy.change = lambda data: sent.append(data) or data
    observations = env.chunk_step(ones(8, 1, 3))[0]
    assert sum(each is not None for each in observations) == frames
    assert sum(map(len, sent)) // (40 * 40 * 3) == frames


@pytest.mark.parametrize("part", ["observation", "success"])
def test_verify_notices_a_changed_sub_step(closing, part):
    server, proxy = through_a_proxy(closing, FlyBy, verify=True)
    twin = FlyBy()
    goal = int(twin.reset(seed=0)[0][1])
    right, wrong = {
        "observation": (twin.step([1])[0].tobytes(), bytes(12)),
        "success": (m.to_msgpack(bytes(goal - 1) + b"\2"), m.to_msgpack(bytes(goal))),
    }[part]
    proxy.change = lambda data: data.replace(right, wrong)
    with pytest.raises(Diverged, match="earlier sub-step that arrived is not"):
        server.step_chunk(ones(goal + 1, 1), success_keys=["success"], every_step=True)


def test_a_killed_client_is_replayed_to_the_same_trials_and_sub_steps(closing):
    cfg = {"is_eval": True, "max_episode_steps": 6, "verify": True, **VIDEO}
    calm = closing(RLinfEnv({**cfg, "launcher": Threads(FlyBy)}, SLOTS))
    env = closing(RLinfEnv({**cfg, "launcher": Local(FlyBy, 2), "on_client_lost": "replay"}, SLOTS))
    calm.reset(), env.reset()
    for number in range(6):
        if number == 3:  # in the second trial
            os.kill(pids(env.server)[-1], signal.SIGKILL)
        ours, theirs = (each.chunk_step(ones(3))[0] for each in (env, calm))
        assert_same(*([seen["states"].numpy() for seen in each] for each in (ours, theirs)))


class Glitching(Counter):
    """Its second observation, or that step's success, is not what `Counter` gives."""

    def __init__(self, part):
        super().__init__(length=99)
        self.part = part

    def step(self, action):
        seen, *outcome, _ = super().step(action)
        glitch = self.part if self.t == 2 else None
        return seen + (glitch == "observation"), *outcome, {"success": glitch == "success"}


@pytest.mark.parametrize("replay_from", ["episode", "start"])
def test_a_replay_compares_each_sub_step(closing, without_the_feature, replay_from):
    def run(part, clients=1):
        launcher = Threads(functools.partial(Glitching, part), clients)
        options = {"launcher": launcher, "checkpoints": True, "replay_from": replay_from}
        return closing(BridgeServer(2, **options))

    first = run(None)
    first.reset(0)
    first.step_chunk(ones(4, 2), success_keys=["success"], every_step=True)
    saved = first.state_dict()
    assert run(None, clients=2).load_state_dict(copy.deepcopy(saved)).observations.max() == 4
    for part in ("observation", "success"):
        with pytest.raises(Diverged, match="diverged at step"):
            run(part).load_state_dict(copy.deepcopy(saved))
    without_the_feature()
    with pytest.raises(ClientLost, match="lacks the feature 'sub_steps'"):
        run(None).load_state_dict(saved)


def test_a_lost_env_stands_still_in_each_sub_step(closing):
    cfg = {"launcher": Local(Robot), "on_client_lost": "truncate", "verify": True, **VIDEO}
    env = closing(RLinfEnv(cfg))
    first = env.reset()[0]
    os.kill(pids(env.server)[0], signal.SIGKILL)
    observations, *_, infos = env.chunk_step(ones(3, 1, 3))
    for seen in (*observations[:-1], infos[-1]["final_observation"]):
        assert_same(seen["main_images"].numpy(), first["main_images"].numpy())
        assert seen["task_descriptions"] == first["task_descriptions"]


class Quitting(Counter):
    """The first one to be made takes its client with it, in its second step."""

    def __init__(self, made):
        super().__init__(length=99)
        self.quits = not made
        made.append(self)

    def step(self, action):
        if self.quits and self.t == 1:
            raise SystemExit
        return super().step(action)


def test_an_episode_that_is_lost_between_parts_ends_on_its_own_observation(
    closing, without_the_feature
):
    without_the_feature()
    server = closing(BridgeServer(1, listen=address("ws"), on_client_lost="truncate", verify=True))
    make = functools.partial(Quitting, [])

    def serve_twice():
        try:
            run_client(make, 1, server.addresses[0])
        except SystemExit:
            run_client(make, 1, server.addresses[0])

    threading.Thread(target=serve_twice, daemon=True).start()
    env = closing(RLinfEnv(server=server))
    env.reset()
    observations, rewards, _, truncations, infos = env.chunk_step(ones(5, 1))
    assert rewards.tolist() == [[1, 0, 0, 0, 0]] and truncations[0, -1]
    assert infos[-1]["final_observation"]["states"].item() == 1
    assert observations[-1]["states"].item() == 0


@pytest.mark.parametrize("used", [False, True])
def test_a_replacement_needs_the_feature_only_once_the_run_has_used_it(
    closing, without_the_feature, used
):
    server = closing(BridgeServer(1, listen=address("ws"), on_client_lost="replay"))
    make, errors = functools.partial(Quitting, []), queue.Queue()

    def serve_twice():
        with contextlib.suppress(SystemExit):
            run_client(make, 1, server.addresses[0])
        without_the_feature()
        try:
            run_client(make, 1, server.addresses[0])
        except BridgeError as error:
            errors.put(error)

    threading.Thread(target=serve_twice, daemon=True).start()
    server.reset(0)
    if not used:
        assert server.step_chunk(ones(3, 1)).observations.item() == 3
        return

    def step():
        with contextlib.suppress(BridgeError):  # as the server is closed
            server.step_chunk(ones(3, 1), every_step=True)

    threading.Thread(target=step, daemon=True).start()
    assert "needs the feature 'sub_steps'" in str(errors.get(timeout=30))


def test_wrong_success_keys_lose_nothing(closing):
    server = closing(BridgeServer(1, launcher=Threads(Counter)))
    server.reset()
    with pytest.raises(TypeError, match="success_keys must be a list of str"):
        server.step_chunk(ones(2, 1), success_keys=[3])
    assert server.step_chunk(ones(2, 1)).observations.item() == 2
