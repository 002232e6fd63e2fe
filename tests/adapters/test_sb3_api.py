"""BridgeVecEnv has the public members, arguments and forms of action of SB3's own classes."""

import inspect
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from stepwire.sb3 import BridgeVecEnv, PlugRLVecEnv, _vec_env
from tests.helpers.manual import sections
from tests.helpers.support import log_rows
from tests.helpers.threads import Threads

DIGIT, POINT = spaces.Discrete(9), spaces.Box(-9, 9, (2,))
PAIR, NAMED = spaces.Tuple([DIGIT, DIGIT]), spaces.Dict(a=DIGIT, b=POINT)


class Echo(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, action_space=DIGIT):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {"took": numbers(action)}


def numbers(action):
    if isinstance(action, dict):
        return {key: numbers(part) for key, part in action.items()}
    if isinstance(action, str) or not np.iterable(action):
        return np.asarray(action).item()
    return list(map(numbers, action))


def objects(*items):
    return np.fromiter(items, object, len(items))


def taken(env, actions):
    env.reset()
    return [info["took"] for info in env.step(actions)[3]]


@pytest.fixture
def bridge(closing):
    def make(space=DIGIT, count=2, **options):
        return closing(BridgeVecEnv(count, launcher=Threads(partial(Echo, space)), **options))

    return make


def signature(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_public_member_is_there_or_in_the_manual_s_list(bridge, closing):
    method = "fork" if sys.platform == "linux" else None  # it is the quickest
    ours, listed = bridge(), dict(sections("trainers/sb3.md"))["What differs"]
    for stock in (closing(SubprocVecEnv([Echo], method)), DummyVecEnv([Echo])):
        stock.reset(), stock.step([0])
        for name in [name for name in dir(stock) if not name.startswith("_")]:
            assert hasattr(ours, name) or f"`{name}`" in listed, name
            if inspect.ismethod(theirs := getattr(stock, name)):
                assert signature(getattr(ours, name)) == signature(theirs), name


@pytest.mark.parametrize("kind", [BridgeVecEnv, PlugRLVecEnv])
def test_the_constructor_takes_subproc_vec_env_s_arguments(monkeypatch, kind):
    def stop(server, options, mode):
        raise LookupError(options.get("env_fns", server), options.get("start_method"))

    monkeypatch.setattr(_vec_env, "open_server", stop)
    given = dict(zip(inspect.signature(SubprocVecEnv).parameters, ([Echo], "fork"), strict=True))
    for make in (partial(kind, *given.values()), partial(kind, **given)):
        with pytest.raises(LookupError) as info:
            make()
        assert info.value.args == ([Echo], "fork")


def test_waiting_and_closed_follow_a_step_which_close_lets_finish(bridge, tmp_path):
    env = bridge(episode_log=tmp_path / "log")
    env.reset()
    begin, states = partial(env.step_async, [0, 0]), []
    for act in (begin, env.step_wait, begin, env.close, env.close):
        act()
        states.append((env.waiting, env.closed))
    assert states == [(True, False), (False, False), (True, False), (False, True), (False, True)]
    assert len(log_rows(tmp_path / "log")) == 4


@pytest.mark.parametrize(
    ("space", "forms"),
    [
        (DIGIT, [[1, 2], (1, 2), objects(1, 2), {0: 1, 1: 2}, range(2)]),
        (POINT, [[[1, 2], [3.5, 4]], objects(np.ones(2), np.zeros(2))]),
        (spaces.Text(3), [["ab", "c"], np.array(["ab", "c"])]),
        (PAIR, [[(1, 2), (3, 4)], np.array([[1, 2], [3, 4]]), objects((1, 2), (3, 4))]),
        (PAIR, [(np.array([1, 2]), np.array([3, 4]))]),
        (NAMED, [[{"a": 1, "b": [2, 3]}, {"b": [5, 6], "a": 4}]]),
        (
            spaces.Tuple([PAIR, NAMED]),
            [objects(((1, 2), {"a": 3, "b": [4, 5]}), ((6, 7), {"a": 8, "b": [0, 1]}))],
        ),
    ],
)
def test_each_env_takes_the_action_that_dummy_vec_env_gives_it(bridge, space, forms):
    ours, theirs = bridge(space), DummyVecEnv([partial(Echo, space)] * 2)
    for actions in forms:
        assert taken(ours, actions) == taken(theirs, actions)


def test_a_batch_that_cannot_be_misread_is_taken_too(bridge):
    batch = {"a": np.array([1, 2]), "b": np.array([[3, 4], [5, 6]])}
    assert taken(bridge(NAMED), batch) == [{"a": 1, "b": [3, 4]}, {"a": 2, "b": [5, 6]}]
    assert taken(bridge(PAIR, 3), (np.arange(3), np.arange(3, 6))) == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("space", "actions", "complaint"),
    [
        (PAIR, [(1, 2)], "1 actions for 2 envs"),
        (PAIR, [(1, 2, 3), (4, 5, 6)], "3 parts"),
        (PAIR, 3, "one for each of 2 envs"),
        (NAMED, [{"a": 1}, {"a": 2}], r"action\['b'\] is missing"),
        (POINT, [np.ones(2, np.float32), np.ones(2)], "one dtype"),
    ],
)
def test_actions_that_would_not_arrive_as_they_are_are_refused(bridge, space, actions, complaint):
    env = bridge(space)
    with pytest.raises(ValueError, match=complaint):
        taken(env, actions)
    assert not env.waiting
    assert len(taken(env, [space.sample()] * 2)) == 2
