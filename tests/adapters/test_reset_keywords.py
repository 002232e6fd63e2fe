"""Each adapter calls an env's `reset` with the keywords that its library's class passes."""

from functools import partial

import gymnasium
import msgspec
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeServer, Unsupported, adapt
from stepwire._client.serving.envs import EnvList
from stepwire.gym import BridgeEnv, BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.callers import ONE_FILE, Demanding, Witness, launcher
from tests.helpers.faults import Client, Crash
from tests.helpers.support import address, assert_same
from tests.helpers.threads import Threads

CALLS = [{}, {"seed": 3}, {"seed": None}, {"options": None}, {"seed": 0, "options": {}}]
STAY = np.zeros(2, int)


@pytest.fixture
def crashing(closing):
    """`crashing(kind, fuse)` is a server whose two envs' client is replaced after a crash."""

    def make(kind, fuse, **options):
        server = closing(BridgeServer(2, listen=address("tcp"), **options))
        Client(partial(kind, fuse), server.addresses[0], num_envs=2)
        return server

    return make


@pytest.mark.parametrize("client", ["stranger", ONE_FILE])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_the_gymnasium_vector_env(closing, mode, client):
    def run(envs):
        results = [envs.reset(**given) for given in CALLS]
        results += [envs.step(STAY)[::4] for _ in range(3)]
        results.append(envs.reset(options={"reset_mask": np.array([False, True])}))
        return [(seen, list(infos.get("reset", ()))) for seen, infos in results]

    ours = BridgeVectorEnv(2, launcher=launcher(client, "Witness"), autoreset_mode=mode)
    assert_same(run(closing(ours)), run(SyncVectorEnv([Witness] * 2, autoreset_mode=mode)))


@pytest.mark.parametrize("client", ["stranger", ONE_FILE])
def test_the_sb3_vec_env(closing, client):
    def run(env):
        results = [(env.reset(), list(env.reset_infos))]
        env.seed(4), env.set_options([{}, {"hard": True}])
        results.append((env.reset(), list(env.reset_infos)))
        return results + [(env.step(STAY)[0], list(env.reset_infos)) for _ in range(2)]

    ours = closing(BridgeVecEnv(2, launcher=launcher(client, "Witness")))
    assert_same(run(ours), run(DummyVecEnv([Witness] * 2)))


@pytest.mark.parametrize("client", ["stranger", ONE_FILE])
def test_the_single_env(closing, client):
    def run(env):
        return [env.reset(**given) for given in [*CALLS, {"level": (1, 2)}]]

    assert_same(run(closing(BridgeEnv(launcher=launcher(client, "Witness")))), run(Witness()))


def test_a_client_s_own_vector_env_gets_the_trainer_s_call(closing):
    class Batch(SyncVectorEnv):
        def reset(self, **given):
            return super().reset()[0], {"reset": np.array([repr(sorted(given.items()))] * 2)}

    def run(envs):
        return [str(envs.reset(**given)[1]["reset"][0]) for given in CALLS]

    make = partial(Batch, [Witness] * 2, autoreset_mode="SameStep")
    ours = closing(BridgeVectorEnv(2, launcher=Threads(make), autoreset_mode="SameStep"))
    assert run(ours) == run(make())
    with pytest.raises(TypeError, match="level"):
        ours.reset(level=1)


def test_an_env_of_the_old_gym_gets_none_only_where_it_names_the_keyword():
    assert adapt(Demanding(), "gym").reset(seed=None, options=None)[0].tolist() == [1, 1, 0, 0]
    assert adapt(Witness(), "gym").reset(seed=None, options=None)[0].tolist() == [0, 0, 0, 0]


def test_a_client_that_would_drop_a_keyword_is_not_sent_it(closing, monkeypatch):
    monkeypatch.setattr(EnvList, "features", EnvList.features - {"keywords"})
    env = closing(BridgeEnv(launcher=Threads(Witness)))
    with pytest.raises(Unsupported, match="keyword 'level'"):
        env.reset(level=1)
    assert env.reset(seed=1)[0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("replay_from", ["episode", "start"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_replay_and_a_checkpoint_repeat_each_reset_as_it_was_made(crashing, mode, replay_from):
    def make():
        options = {"on_client_lost": "replay", "checkpoints": True, "replay_from": replay_from}
        return BridgeVectorEnv(crashing(Witness, fuse, **options), autoreset_mode=mode)

    fuse = []
    ours, theirs = make(), SyncVectorEnv([Witness] * 2, autoreset_mode=mode)
    ours.reset(), theirs.reset()
    for step in range(5):
        fuse += [Crash()] if step in (1, 4) else []  # after an explicit and an automatic reset
        assert_same(ours.step(STAY)[0], shown := theirs.step(STAY)[0])
    assert not fuse
    assert_same(make().load_state_dict(ours.state_dict())[0], shown)


def test_a_checkpoint_that_names_no_keywords_passes_the_seed_alone(crashing):
    """The server's own `reset` names none, and neither did the last release."""
    first, second = (crashing(Witness, [], checkpoints=True) for _ in range(2))
    first.reset()
    state = first.state_dict()
    assert "keywords" not in str(msgspec.msgpack.decode(state["data"]))
    restored = BridgeVectorEnv(second).load_state_dict(state)[0]
    assert restored.tolist() == [[1, 0, 0, 0]] * 2


@pytest.mark.parametrize(
    ("kind", "mode", "shown"), [(Demanding, "Disabled", 1), (Witness, "SameStep", 0)]
)
def test_a_replacement_after_truncating_is_reset_as_the_lost_envs_would_be(
    crashing, kind, mode, shown
):
    fuse = []
    envs = BridgeVectorEnv(crashing(kind, fuse, on_client_lost="truncate"), autoreset_mode=mode)
    envs.reset()
    fuse.append(Crash())
    seen, _, _, truncated, _ = envs.step(STAY)
    assert truncated.all()
    assert seen.tolist() == [[shown, shown, 0, 0]] * 2


def test_wrappers_in_the_trainer_pass_what_they_would_in_process(closing):
    def run(env):
        return gymnasium.wrappers.TimeLimit(env, 3).reset()

    assert_same(run(closing(BridgeEnv(launcher=Threads(Demanding)))), run(Demanding()))
