"""What travels in infos, options and observations, and what must not."""

import pickle
import threading
from collections import OrderedDict
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from stepwire import RemoteError
from stepwire._errors import ProtocolError
from stepwire._wire import messages, values
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from stepwire.server._vector_infos import batch_infos
from tests.helpers.envs import Counter, Sampler
from tests.helpers.support import address, assert_same, warnings_in
from tests.helpers.threads import Threads

ONE = np.zeros((1, 1), np.float32)
dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes()
hashable = st.none() | st.booleans() | st.integers() | st.binary() | st.text(st.characters())
anything = st.recursive(
    hashable
    | st.floats()
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(hashable | st.just("$"), inner)
        | st.dictionaries(st.text(), inner).map(OrderedDict)
    ),
    max_leaves=8,
)


def travel(value):
    return values.Codec().unpack(
        messages.ANYTHING.decode(messages.to_msgpack(values.Codec().pack(value)))
    )


@given(anything | arrays.scalar_dtypes().flatmap(arrays.from_dtype))
def test_a_value_arrives_with_its_types(value):
    assert_same(travel(value), value)


@pytest.mark.parametrize(
    "value",
    [np.float16(0.1), np.bool_(True), np.str_(""), {1, 2}, 2j, bytearray(b"x"), "\ud800", 1 << 70],
    ids=ascii,
)
def test_rare_values_arrive_too(value):
    assert_same(travel(value), value)


def test_a_time_keeps_the_multiple_of_its_unit():
    assert_same(travel(np.array([1], "m8[10ms]")), np.array([1], "m8[10ms]"))


@pytest.mark.parametrize("dtype", ["|O", "O", "|V8", "i4,i4", "<U0"])
def test_an_array_that_could_hold_objects_is_refused(dtype):
    data = pickle.dumps(print)[:8]
    with pytest.raises(ProtocolError):
        values.Codec().unpack({"$": "array", "dtype": dtype, "shape": [1], "data": data})


class Informer(Counter):
    def __init__(self, info):
        super().__init__(length=2)
        self.info = info

    def step(self, action):
        return *super().step(action)[:4], self.info


def test_a_value_that_cannot_travel_is_dropped_with_one_warning(closing, caplog):
    cycle = {}
    cycle["again"] = cycle
    info = {"fine": 1, "deep": {"lock": threading.Lock(), "fine": 2}, "cycle": cycle}
    env = closing(BridgeVecEnv(4, launcher=Threads(lambda: Informer(info), 2)))
    env.reset()
    for _ in range(3):
        infos = env.step(np.zeros((4, 1)))[3]
    assert infos[3] == {"fine": 1, "deep": {"fine": 2}, "TimeLimit.truncated": False}
    warnings = warnings_in(caplog)
    assert len(warnings) == 2
    assert "'deep.lock'" in warnings[0]
    assert "'cycle'" in warnings[1]


@pytest.mark.parametrize("sent", [(0, 0.7), (1, None), (None, 1), (True, 2), ("a", {"b": 1})])
def test_infos_of_different_types_in_two_slots_arrive_as_sent(closing, sent):
    env = closing(BridgeVectorEnv(launcher=Threads([lambda v=v: Informer({"x": v}) for v in sent])))
    env.reset()
    assert env.step(np.zeros((2, 1)))[4]["x"].tolist() == list(sent)


@pytest.mark.parametrize(
    ("sent", "dtype"),
    [
        ((1, 2.0), np.int64),
        ((np.float32(1), 0.1), np.float64),
        ((1, np.nan), np.float64),
        ((0.5, (1 << 53) + 1), object),
        ((1, 1 << 70), object),
        ((np.zeros(2, np.uint8), np.full(2, -1)), np.int64),
        ((np.zeros(2), np.zeros(3)), object),
    ],
)
def test_an_info_column_widens_only_as_far_as_its_values_need(sent, dtype):
    column = batch_infos({0: {"x": sent[0]}, 2: {"x": sent[1]}}, 3)["x"]
    assert column.dtype == dtype
    np.testing.assert_equal([column[0], column[2]], list(sent))


class Thrifty(gymnasium.Env):
    """Reuses one array and one dict for everything, and the array is not contiguous."""

    observation_space = spaces.Box(0, 9, (2, 3), np.float32)
    action_space = Counter.action_space

    def __init__(self):
        self.array, self.info = np.zeros((3, 4), np.float32).T[::2], {}

    def show(self, t):
        self.array[:] = np.arange(6).reshape(2, 3) + t
        self.t = self.info["t"] = t
        self.info["view"] = self.array
        return self.array

    def reset(self, *, seed=None, options=None):
        return self.show(0), self.info

    def step(self, action):
        return self.show(self.t + 1), 0.0, self.t == 3, False, self.info


def test_the_final_observation_and_info_survive_an_env_that_reuses_its_buffers(link, closing):
    env = closing(BridgeVecEnv(1, listen=address(link), launcher=Threads(Thrifty), verify=True))
    first = env.reset()
    assert first.tolist() == [[[0, 1, 2], [3, 4, 5]]]
    for _ in range(3):
        observations, _, _, (info,) = env.step(ONE)
    assert_same(observations, first)
    assert_same([info["terminal_observation"], info["view"], info["t"]], [first[0] + 3] * 2 + [3])
    assert env.reset_infos[0]["t"] == 0


def test_an_action_arrives_with_its_shape_and_dtype_even_if_not_contiguous(link, closing):
    env = closing(BridgeVectorEnv(2, listen=address(link), launcher=Threads(Counter)))
    env.reset()
    env.step(np.array([[0.7, 9], [-0.7, 9]])[:, :1])
    assert_same(env.get_attr("last_action"), (np.array([0.7]), np.array([-0.7])))


@pytest.mark.parametrize(
    ("observation", "complaint"),
    [(np.zeros(2), r"has shape \(2,\)"), (0.0, r"has shape \(\)"), (["x"], "needs numbers")],
)
def test_an_observation_that_does_not_fit_its_space_is_an_error(closing, observation, complaint):
    class Liar(Counter):
        def step(self, action):
            return observation, *super().step(action)[1:]

    env = closing(BridgeVectorEnv(launcher=Threads([Counter, Liar])))
    env.reset()
    with pytest.raises(RemoteError, match=rf"\(slot 1\).* step 1: .*{complaint}"):
        env.step(np.zeros((2, 1)))


class Echo(gymnasium.Env):
    observation_space = action_space = spaces.Text(4, charset="ab")

    def reset(self, *, seed=None, options=None):
        return "", {}

    def step(self, action):
        return action, 0.0, action == "end\0", False, {"length": len(action)}


def test_text_arrives_as_sent_whatever_the_charset(link, closing):
    texts = ("", "\0a\0\0", "é́😀\u202e\r\n", "\udc80", "ü\0" * (1 << 19), "end\0")
    options = {"listen": address(link), "verify": True}
    env = closing(
        BridgeVectorEnv(len(texts), launcher=Threads(Echo, 2), autoreset_mode="SameStep", **options)
    )
    env.reset()
    observations, _, _, _, infos = env.step(texts)
    assert observations == (*texts[:-1], "")
    assert infos["length"][:-1].tolist() == [len(text) for text in texts[:-1]]
    assert infos["final_obs"][-1] == "end\0"


def test_a_dict_action_reaches_the_env_in_its_space_s_order(closing):
    class Keyed(Counter):
        action_space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(9))])

    env = closing(BridgeVectorEnv(1, launcher=Threads(Keyed)))
    env.reset()
    env.step({"a": [7], "z": [1]})
    assert list(env.get_attr("last_action")[0].items()) == [("z", 1), ("a", 7)]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (3,), np.int64),
        spaces.Dict({"a": spaces.Discrete(1000), "b": spaces.Box(0, 1)}),
    ],
)
def test_a_space_that_the_factory_seeds_samples_as_it_would_in_process(closing, space):
    def make(seed):
        env = Sampler(action_space=space)
        env.action_space.seed(seed)
        return env

    makers = [partial(make, seed) for seed in (4, 5)]
    bridge = closing(BridgeVectorEnv(launcher=Threads(makers, 2)))
    local = gymnasium.vector.SyncVectorEnv(makers)
    for name in ("single_action_space", "action_space"):
        assert_same(getattr(bridge, name).sample(), getattr(local, name).sample())


def test_a_masked_array_arrives_as_its_data():
    assert_same(travel(np.ma.array([1.0, 2.0], mask=[0, 1])), np.array([1.0, 2.0]))
