"""replay_from="auto": the quick way where a fingerprint proves it, and else the whole history."""

import csv
import random
from functools import partial, reduce

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from stepwire import BridgeServer, ClientLost, Diverged
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import hiding
from tests.helpers.faults import Ageing, Client, Crash, Walk, each_client, kill
from tests.helpers.hiding import Hider, Tallied
from tests.helpers.support import assert_same, pids
from tests.helpers.threads import Threads

WHOLE = "is repeating its envs' whole history"
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (200, 2, 2)).astype(np.float32)


def steps(envs, start, stop):
    return [envs.step(actions[: envs.num_envs])[:4] for actions in ACTIONS[start:stop]]


def in_process(makers, stop, meddle=lambda envs: None):
    hiding.forget()
    envs = SyncVectorEnv(makers)
    envs.reset(seed=0)
    results = steps(envs, 0, 14)
    meddle(envs)
    results += steps(envs, 14, stop)
    envs.close()
    hiding.forget()
    return results


def through_a_checkpoint(makers, launcher=Threads, meddle=lambda envs: None, **options):
    """Saved at step 30, and loaded into new clients, which go on to step 120."""
    with_checkpoints = partial(BridgeVectorEnv, checkpoints=True, **options)
    envs = with_checkpoints(launcher=launcher(makers, 1))
    envs.reset(seed=0)
    results = steps(envs, 0, 14)
    meddle(envs)
    results += steps(envs, 14, 30)
    state = envs.state_dict()
    envs.close()
    envs = with_checkpoints(launcher=launcher(makers, 1))
    try:
        envs.load_state_dict(state)
        return results + steps(envs, 30, 120)
    finally:
        envs.close()


@pytest.mark.parametrize("place", hiding.OF_THE_ENV)
def test_state_in_an_env_that_shows_only_much_later_is_restored(place, caplog):
    makers = [partial(Hider, place, shows_at=50)] * 2
    assert_same(through_a_checkpoint(makers), in_process(makers, 120))
    assert (WHOLE in caplog.text) == (place not in hiding.RESTORED)


def test_the_same_state_gives_another_run_if_the_episode_is_taken_on_trust():
    makers = [partial(Hider, "an_attribute", shows_at=50)]
    with pytest.raises(AssertionError):
        assert_same(through_a_checkpoint(makers, replay_from="episode"), in_process(makers, 120))


@pytest.mark.parametrize(
    ("place", "named"),
    [("a_global", "hiding.TOTAL"), ("numpys_generator", "global generator of numpy.random")],
)
def test_state_in_a_process_is_restored_in_a_new_one_and_named(place, named, closing, caplog):
    makers = [partial(Hider, place, shows_at=50)]
    expected = in_process(makers, 120)
    envs = closing(BridgeVectorEnv(makers, on_client_lost="replay", max_restarts=1))
    envs.reset(seed=0)
    results = steps(envs, 0, 30)
    kill(*pids(envs.server))
    assert_same(results + steps(envs, 30, 120), expected)
    assert each_client(envs.server, "restarts") == [1]
    assert f"{named} differs" in caplog.text and "state_dict()" in caplog.text


class Unseeded(Walk):
    """Nobody seeds the generator that it draws on, which it first does late."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (random.random() if self.gain > 1 else 0), *rest


@pytest.mark.parametrize("draws_from", [0, 30])
def test_a_checkpoint_holds_global_generators_that_nobody_has_seeded(closing, draws_from):
    def bridge():
        return closing(BridgeVectorEnv([Unseeded], checkpoints=True))

    first = bridge()
    first.reset(seed=0)
    steps(first, 0, draws_from)
    first.set_attr("gain", 2)
    steps(first, draws_from, 30)
    (second := bridge()).load_state_dict(first.state_dict())
    assert_same(steps(second, 30, 40), steps(first, 30, 40))


class Drawing(Walk):
    render_mode, metadata = "ansi", {"render_modes": ["ansi"]}
    looks = 0

    def render(self):
        return str(self.np_random.random())

    @property
    def noise(self):
        return self.np_random.random()

    def peek(self):
        self.looks += 1

    def step(self, action):
        return super().step(action + self.looks)


@pytest.mark.parametrize("replay_from", ["auto", "start"])
@pytest.mark.parametrize("ends", [0, 0.2])
@pytest.mark.parametrize("name", ["render", "noise", "peek"])
def test_a_read_that_changes_an_env_is_repeated(name, ends, replay_from):
    makers, read = [partial(Drawing, ends=ends)] * 2, lambda envs: envs.call(name)
    options = {"read_only_calls": ["peek"], "replay_from": replay_from}
    assert_same(through_a_checkpoint(makers, meddle=read, **options), in_process(makers, 120, read))


def test_a_read_that_changes_nothing_is_not_kept(closing):
    class Shown(Drawing):
        def render(self):
            return "a picture"

    envs = closing(BridgeVectorEnv(launcher=Threads([Shown]), checkpoints=True))
    envs.reset(seed=0)
    before = envs.state_dict()
    envs.render(), envs.get_attr("x"), envs.get_attr("spec"), envs.server.call("has", "nothing")
    assert envs.state_dict() == before
    envs.get_attr("noise")
    assert envs.state_dict() != before


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("CartPole-v1", {}, 150),
        ("HalfCheetah-v5", {"env_kwargs": {"max_episode_steps": 40}}, 150),
        (
            "ale_py:PongNoFrameskip-v4",
            {"env_kwargs": {"max_episode_steps": 200}, "wrapper_class": AtariWrapper},
            130,
        ),
    ],
)
def test_stock_envs_under_make_vec_env_repeat_only_their_present_episodes(
    name, options, count, closing, tmp_path
):
    def make(kind, path):
        inner = options.get("wrapper_class", lambda env: env)
        given = options | {"wrapper_class": lambda env: Tallied(inner(env), path)}
        return closing(make_vec_env(name, 2, seed=0, vec_env_cls=kind, **given))

    def bridge(makers):
        return BridgeVecEnv(launcher=Threads(makers), checkpoints=True)

    theirs, ours = make(None, tmp_path / "theirs"), make(bridge, tmp_path / "ours")
    theirs.action_space.seed(0)
    actions = [np.array([theirs.action_space.sample() for _ in "ab"]) for _ in range(count + 20)]
    theirs.reset(), ours.reset()
    for each in actions[:count]:
        theirs.step(each), ours.step(each)
    present = ours.server.episode_lengths.sum()
    loaded = make(bridge, tmp_path / "loaded")
    loaded.load_state_dict(ours.state_dict())
    assert 0 < len((tmp_path / "loaded").read_bytes()) == present < count
    for each in actions[count:]:
        assert_same(list(loaded.step(each)[:3]), list(theirs.step(each)[:3]))
    assert loaded.env_method("get_episode_rewards") == theirs.env_method("get_episode_rewards")


def monitor_rows(path):
    header, *lines = path.with_suffix(".monitor.csv").read_text().splitlines()
    assert header.startswith('#{"t_start"')
    return [(row["r"], row["l"]) for row in csv.DictReader(lines)]


@pytest.mark.parametrize(("env", "is_quick"), [(Walk, True), (Ageing, False)])
def test_a_monitors_file_is_that_of_an_undisturbed_run(env, is_quick, replaying, tmp_path, caplog):
    def make(name, fuse=()):
        return Monitor(env(fuse=fuse), str(tmp_path / name))

    def run(first_step, state=None):
        server = replaying(1)
        client = Client(partial(make, "ours", fuse), server.addresses[0])
        envs = BridgeVectorEnv(server)
        envs.load_state_dict(state) if state else envs.reset(seed=0)
        for step in range(first_step, 120):
            fuse[:] = [Crash] * (step % 25 == 24)
            state = envs.state_dict() if step == 60 else state
            steps(envs, step, step + 1)
        envs.close(), client.outcome()
        assert monitor_rows(tmp_path / "ours") == monitor_rows(tmp_path / "theirs")
        return state

    fuse = []
    in_process([partial(make, "theirs")], 120)
    run(60, run(0))
    assert len(monitor_rows(tmp_path / "ours")) > 10
    assert (WHOLE not in caplog.text) == is_quick


class Diary(gymnasium.Wrapper):
    """It empties a file when it is made, and adds a line for each episode."""

    def __init__(self, path, keeps_it_open):
        super().__init__(Walk())
        self.path, self.file = path, path.open("w") if keeps_it_open else path.write_text("")

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        with self.path.open("a") as reopened:
            print(observation, file=self.file or reopened, flush=True)
        return observation, info

    def close(self):
        self.file and self.file.close()


@pytest.mark.parametrize("keeps_it_open", [False, True])
def test_a_file_that_an_env_writes_itself_is_whole(tmp_path, keeps_it_open):
    through_a_checkpoint([partial(Diary, tmp_path / "ours", keeps_it_open)])
    in_process([partial(Diary, tmp_path / "theirs", keeps_it_open)], 120)
    assert (tmp_path / "ours").read_text() == (tmp_path / "theirs").read_text()


class Declaring(Hider):
    def state_dict(self):
        return {"count": self.pointer[0]}

    def load_state_dict(self, state):
        self.pointer[0] = state["count"]


class Forgetful(Declaring):
    def step(self, action):
        self.total += 1
        return super().step(action)


@pytest.mark.parametrize(("env", "is_quick"), [(Declaring, True), (Forgetful, False)])
def test_state_dict_answers_only_for_what_cannot_be_seen(env, is_quick, caplog):
    makers = [partial(env, "c_memory", shows_at=50)]
    assert_same(through_a_checkpoint(makers), in_process(makers, 120))
    assert ("Forgetful.total differs" not in caplog.text) == (WHOLE not in caplog.text) == is_quick


@pytest.mark.parametrize("place", ["nothing", "an_attribute", "c_memory"])
def test_past_the_historys_limit_only_a_quick_way_that_passes_the_check_is_left(
    place, closing, caplog
):
    launcher = Local([partial(Hider, place, shows_at=1000)])
    options = {"on_client_lost": "replay", "max_history_bytes": 1000}
    server = closing(BridgeServer(1, launcher=launcher, **options))
    server.reset(0)
    for _ in range(300):
        server.step(ACTIONS[0, :1])
    assert caplog.text.count("outgrown max_history_bytes") == 1
    kill(*pids(server))
    if place == "nothing":
        server.step(ACTIONS[0, :1])
        assert each_client(server, "restarts") == [1]
        return
    kind, named = (Diverged, "total") if place == "an_attribute" else (ClientLost, "pointer")
    with pytest.raises(kind, match=rf"Hider\.{named} .*max_history_bytes"):
        server.step(ACTIONS[0, :1])


class Unreadable(type):
    def __getattribute__(cls, name):
        if name == "__bases__":
            raise ValueError("no")
        return super().__getattribute__(name)


class Odd(Ageing):
    def __init__(self, held):
        super().__init__()
        self.held = held()


def ring():
    items = [{}]
    items[0]["all"] = items
    return items


@pytest.mark.parametrize(
    ("held", "said"),
    [
        (lambda: Unreadable("Secretive", (), {})(), "holds something that cannot be read"),
        (lambda: np.zeros(65 << 20, np.uint8), "holds more than 64 MiB"),
        (lambda: [[number] for number in range(60_000)], "holds more than 50,000 objects"),
        (lambda: reduce(lambda inner, _: [inner], range(5000), []), "nested too deeply"),
        (ring, "Odd.age differs"),
    ],
)
def test_whatever_an_env_holds_its_run_goes_on(held, said, caplog):
    makers = [partial(Odd, held)]
    assert_same(through_a_checkpoint(makers), in_process(makers, 120))
    assert said in caplog.text
