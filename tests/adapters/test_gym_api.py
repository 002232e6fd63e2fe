"""`BridgeVectorEnv` has the API of Gymnasium's own vector envs, and their default mode."""

import inspect
import multiprocessing
import re
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import error, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from stepwire import BridgeError, BridgeServer, BridgeTimeout
from stepwire.gym import BridgeVectorEnv, PlugRLVectorEnv
from stepwire.launch import Local
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.manual import prose
from tests.helpers.simulators import Unnamed
from tests.helpers.support import address, assert_same, log_rows, pids, until
from tests.helpers.threads import Threads
from tests.helpers.trainers import plugrl_server, rollout

pytestmark = pytest.mark.filterwarnings("ignore:.*(use of fork|Calling `close` while)")

STILL = np.zeros((2, 1), np.float32)
# They are the stock classes' own processes, pipes and envs. The manual must say so.
ABSENT = {"processes", "parent_pipes", "error_queue", "envs"}


@pytest.fixture
def stock():
    envs = AsyncVectorEnv([Counter] * 2)
    yield envs
    envs.close(terminate=True)


@pytest.fixture
def bridge(closing):
    return lambda env=Counter, **options: closing(
        BridgeVectorEnv(2, launcher=Threads(env, 2), **options)
    )


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_public_member_of_the_stock_classes_is_there(closing, stock):
    factories = stock.env_fns
    ours = closing(BridgeVectorEnv(factories))
    assert (public(stock) | public(SyncVectorEnv(factories))) - public(ours) == ABSENT
    assert set(re.findall(r"`(\w+)`", prose("trainers/gymnasium.md"))) >= ABSENT
    for name in public(stock) - ABSENT - {"np_random", "np_random_seed", "unwrapped"}:
        if not inspect.ismethod(value := getattr(stock, name)):
            assert_same(getattr(ours, name), value, name)
    assert_same(rollout(ours), rollout(stock))
    assert_same(ours.observations, stock.observations)


@pytest.mark.parametrize("kind", [AsyncVectorEnv, SyncVectorEnv, VectorEnv])
def test_every_method_takes_the_stock_arguments_in_their_places(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name.startswith("_") and name != "__init__":
            continue
        theirs = list(inspect.signature(method).parameters.values())
        ours = inspect.signature(getattr(BridgeVectorEnv, name)).parameters
        for place, each in enumerate(theirs):
            if each.name == "env_fns":  # which is `server`, and is taken by its name too
                continue
            mine = ours[each.name]
            assert mine.kind == each.kind, f"{name}({each})"
            if each.name != "autoreset_mode":  # whose default depends on the clients
                assert mine.default == each.default, f"{name}({each})"
            if each.kind == each.POSITIONAL_OR_KEYWORD and method is not SyncVectorEnv.__init__:
                assert list(ours).index(each.name) == place, f"{name}({each})"


def test_the_constructor_takes_positions_and_an_iterator_of_factories(closing):
    arguments = False, False, "spawn", False, None, "different", "SameStep", 1
    envs = closing(BridgeVectorEnv(iter([Counter]), *arguments))
    assert (envs.env_fns, envs.copy, envs.context) == ([Counter], False, "spawn")
    assert envs.autoreset_mode is AutoresetMode.SAME_STEP


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"worker": print}, ValueError),
        ({"max_concurrency": 0}, ValueError),
        ({"max_concurrency": 1.5}, ValueError),
        ({"observation_mode": (1, 2)}, TypeError),
        ({"observation_mode": "other"}, ValueError),
        ({"copy": "different"}, TypeError),  # where SyncVectorEnv has its observation_mode
    ],
)
def test_a_wrong_argument_is_refused_by_name(arguments, kind):
    with pytest.raises(kind, match=next(iter(arguments))):
        BridgeVectorEnv([Counter], **arguments)


def test_the_default_mode_is_gymnasium_s_wherever_the_envs_run(closing, client):
    expected = rollout(SyncVectorEnv([Counter] * 2))
    server = closing(BridgeServer(2, listen=address("tcp")))
    client("tests.helpers.envs:Counter", server.addresses[0], "--num-envs", 2)
    for envs in (
        BridgeVectorEnv(launcher=Threads([Counter] * 2)),
        BridgeVectorEnv(2, launcher=Threads(Counter, 2)),
        BridgeVectorEnv(server),
    ):
        assert_same(rollout(closing(envs)), expected)


def test_same_step_is_the_default_where_nothing_else_can_be_had(closing):
    batch = partial(SyncVectorEnv, [Counter] * 2, autoreset_mode="SameStep")
    for envs in (
        BridgeVectorEnv(plugrl_server("CartPole-v1", 2, 0)),
        BridgeVectorEnv(2, launcher=Threads(batch)),
        BridgeVectorEnv(2, launcher=Threads(Unnamed)),
        PlugRLVectorEnv(2, launcher=Threads(Counter)),
    ):
        assert closing(envs).metadata["autoreset_mode"] is AutoresetMode.SAME_STEP


def test_the_halves_give_what_the_stock_ones_do(bridge, stock):
    def run(envs):
        envs.reset_async(3, {"level": 1})
        results = [envs.reset_wait(30)]
        envs.step_async(STILL)
        results.append(envs.step_wait(timeout=30))
        envs.call_async("get_wrapper_attr", name="last_seed")
        results.append(envs.call_wait())
        envs.reset_async(options={"reset_mask": np.array([False, True])})
        return [*results, envs.reset_wait()]

    assert_same(run(bridge()), run(stock))


STARTS = {
    "reset": lambda envs: envs.reset_async(),
    "step": lambda envs: envs.step_async(STILL),
    "call": lambda envs: envs.call_async("t"),
}
USES = [
    *STARTS.values(),
    *(lambda envs, kind=kind: getattr(envs, f"{kind}_wait")() for kind in STARTS),
    lambda envs: envs.reset(),
    lambda envs: envs.step(STILL),
    lambda envs: envs.get_attr("t"),
    lambda envs: envs.set_attr("t", 0),
    lambda envs: envs.render(),
]


@pytest.mark.parametrize("state", [*STARTS, "idle", "closed"])
def test_a_call_out_of_order_raises_the_stock_error_and_loses_nothing(bridge, stock, state):
    ours, wait = bridge(), f"{state}_wait"
    for envs in (ours, stock):
        envs.reset()
        STARTS.get(state, lambda envs: state == "closed" and envs.close())(envs)
    right = USES[3 + list(STARTS).index(state)] if state in STARTS else None
    for use in USES[3:6] if state == "idle" else (use for use in USES if use is not right):
        with pytest.raises(Exception, match=r"Calling|close") as theirs:
            use(stock)
        with pytest.raises(theirs.type) as raised:
            use(ours)
        assert isinstance(raised.value, BridgeError)
        assert getattr(raised.value, "name", None) == getattr(theirs.value, "name", None)
    assert ours.closed == stock.closed
    if state in STARTS:
        assert_same(getattr(ours, wait)(), getattr(stock, wait)())


@pytest.mark.parametrize(
    "mistake",
    [
        lambda envs: envs.reset(seed=[1]),
        lambda envs: envs.reset(seed=1.5),
        lambda envs: envs.reset(seed=-5),
        lambda envs: envs.reset(seed=["a", "b"]),
        lambda envs: envs.reset(options={"reset_mask": 1}),
        lambda envs: envs.reset(options={"reset_mask": np.array([1, 0])}),
        lambda envs: envs.reset(options={"reset_mask": np.array([True])}),
        lambda envs: envs.set_attr("length", [1, 2, 3]),
        lambda envs: envs.step(0.5),
        lambda envs: envs.step(np.zeros((3, 1))),
    ],
)
def test_a_wrong_argument_raises_the_stock_class_and_a_value_error(bridge, mistake):
    ours, theirs = bridge(), SyncVectorEnv([Counter] * 2)
    for envs in (ours, theirs):
        envs.reset()
    with pytest.raises((TypeError, ValueError, error.Error)) as expected:
        mistake(theirs)
    with pytest.raises(expected.type) as raised:
        mistake(ours)
    assert isinstance(raised.value, ValueError)
    assert ours.step(STILL)[0].tolist() == [[1], [1]]


def test_a_step_before_the_first_reset_raises_the_stock_class(bridge):
    make = partial(gymnasium.make, "CartPole-v1")
    for envs in (SyncVectorEnv([make] * 2), bridge(make)):
        with pytest.raises(error.ResetNeeded):
            envs.step([0, 0])


ROWS = list(np.array([[0.25, 0.5], [0.75, 1.0]], np.float32))
PAIR = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (PAIR, lambda: ROWS),
        (PAIR, lambda: tuple(ROWS)),
        (PAIR, lambda: iter(ROWS)),
        (PAIR, lambda: dict(enumerate(ROWS)).values()),
        (PAIR, lambda: np.fromiter(ROWS, object)),
        (spaces.Discrete(3), lambda: map(np.int64, (2, 1))),
        (spaces.Tuple([spaces.Discrete(3), PAIR]), lambda: [np.array([2, 1]), iter(ROWS)]),
        (spaces.Dict(a=PAIR), lambda: {"a": (row for row in ROWS)}),
    ],
)
def test_every_form_of_action_reaches_the_envs_as_in_process(bridge, space, actions):
    def run(envs):
        envs.reset(seed=0)
        return envs.step(actions()), envs.get_attr("history")

    make = partial(Sampler, None, space)
    assert_same(run(bridge(make)), run(SyncVectorEnv([make] * 2)))


def test_a_wait_times_out_as_the_stock_one_and_a_reset_goes_on(bridge, tmp_path):
    frozen, log = tmp_path / "frozen", tmp_path / "log.csv"
    envs = bridge(partial(Troubled, 1), episode_log=log)
    envs.reset()
    envs.set_attr("trouble", [None, str(frozen)])
    envs.step_async(STILL)
    until(frozen.exists)
    with pytest.raises(multiprocessing.TimeoutError, match=r"within 0.3 s from: .*slot 1") as late:
        envs.step_wait(timeout=0.3)
    assert isinstance(late.value, BridgeTimeout)
    with pytest.raises(error.NoAsyncCallError):
        envs.step_wait()
    with pytest.raises(error.ResetNeeded):
        envs.step(STILL)
    for kind in ("reset", "call"):
        STARTS[kind](envs)
        with pytest.raises(multiprocessing.TimeoutError):
            getattr(envs, f"{kind}_wait")(0)
    frozen.unlink()
    assert envs.reset()[0].tolist() == [[0], [0]]
    assert [row[1] for row in log_rows(log)] == [0, 1]


@pytest.mark.parametrize("how", [{"terminate": True}, {"timeout": 0.1}])
def test_closing_by_force_ends_a_stuck_client(tmp_path, how):
    launcher = Local(Troubled, 1)
    envs = BridgeVectorEnv(2, launcher=launcher)
    fleet, (pid,), calls = envs.server._run.clients.fleet, pids(envs.server), []
    terminate = fleet.terminate
    fleet.terminate = lambda: calls.append(terminate())
    envs.set_attr("trouble", str(tmp_path / "frozen"))
    envs.reset_async()
    envs.close(**how)
    assert (envs.closed, len(calls), psutil.pid_exists(pid)) == (True, 1, False)


def test_closing_with_a_timeout_lets_the_pending_step_finish(bridge, tmp_path):
    envs = bridge(partial(Counter, 1), episode_log=tmp_path / "log.csv")
    envs.reset()
    envs.step_async(STILL)
    envs.close(timeout=30)
    assert len(log_rows(tmp_path / "log.csv")) == 2


@pytest.mark.parametrize("limit", [1, 2])
def test_no_more_envs_step_at_once_than_max_concurrency(closing, limit):
    permits = threading.BoundedSemaphore(limit)

    class Licensed(Sampler):
        def step(self, action):
            assert permits.acquire(blocking=False)
            time.sleep(0.005)
            permits.release()
            return super().step(action)

    envs = closing(BridgeVectorEnv(4, launcher=Threads(Licensed, 4), max_concurrency=limit))
    assert_same(rollout(envs), rollout(SyncVectorEnv([Sampler] * 4)))
