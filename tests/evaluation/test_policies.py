"""Chunks, SB3's models and openpi's protocol, each against a plain loop over fresh envs."""

import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from stepwire import BridgeError
from stepwire.evaluation import OpenPI, evaluate
from stepwire.evaluation._sb3 import load_model
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.evaluated import (
    Kitchen,
    PolicyServer,
    Worn,
    by_chunks,
    in_process,
    infer,
    rows_of,
    served,
    steer,
    to_request,
)

SEEDS = range(7)
TASKS = [{"task": task} for task in ["open the café"] * 4 + ["stir"] * 3]


def test_a_chunk_never_passes_to_the_next_episode():
    ramp, reused = np.float32([[1], [0.5], [0.25], [-1]]), np.empty((3, 4, 1), np.float32)

    def chunks(observations, rows):
        assert not (rows.steps % 4).any()
        return np.multiply(steer(observations)[:, None], ramp, out=reused[: len(rows)])

    def act(seed):
        queue = []

        def choose(observation):
            queue[:] = queue or list(steer(observation) * ramp)
            return queue.pop(0)

        return choose

    with served(Worn, [3]) as server:
        assert rows_of(evaluate(server, chunks, SEEDS)) == in_process(Worn, act, SEEDS)


@pytest.mark.parametrize("as_rows", [False, True])
def test_actions_may_be_dicts(as_rows):
    def make():
        space = spaces.Dict(push=Worn.action_space, sign=spaces.Discrete(2))
        return gymnasium.wrappers.TransformAction(Worn(), lambda a: a["push"] * a["sign"], space)

    def policy(observations, rows):
        if as_rows:
            return [{"push": steer(each), "sign": 1} for each in rows.split(observations)]
        return {"push": steer(observations), "sign": np.ones(len(rows), int)}

    with served(make, [3]) as server:
        assert rows_of(evaluate(server, policy, SEEDS)) == in_process(Worn, lambda _: steer, SEEDS)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "given 2 row.*returned a NoneType"),
        (np.zeros((3, 1)), "given 2 row.*returned 3"),
        (np.zeros((2, 2)), r"shape \(2,\).*needs \(1,\), or \(steps, 1\)"),
        (np.zeros((2, 0, 1)), r"shape \(0, 1\)"),
        ([np.float32([0.1]), np.float64([0.1])], "one dtype"),
    ],
)
def test_a_wrong_answer_is_the_policy_s_fault(answer, message):
    with served(Worn, [2]) as server, pytest.raises(ValueError, match=message):
        evaluate(server, lambda observations, rows: answer, SEEDS)


def predicting(model, prepare=lambda observation: observation):
    def act(seed):
        state = None

        def choose(observation):
            nonlocal state
            action, state = model.predict(prepare(observation), state, deterministic=True)
            return action

        return choose

    return act


@pytest.mark.parametrize(
    "make",
    [
        partial(PPO, "MlpPolicy", use_sde=True),
        partial(SAC, "MlpPolicy", buffer_size=1, policy_kwargs={"net_arch": [16]}),
        partial(RecurrentPPO, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8}),
    ],
    ids=["PPO", "SAC", "RecurrentPPO"],
)
def test_a_model_and_its_file_give_the_same_rows_on_any_slots(make, tmp_path):
    model = make(Worn(), seed=0)
    model.save(tmp_path / "model.zip")
    expected = in_process(Worn, predicting(model), SEEDS)
    for policy, sizes in (
        (model, [1]),
        (model, [5]),
        (load_model(tmp_path / "model.zip", None), [2]),
    ):
        with served(Worn, sizes) as server:
            assert rows_of(evaluate(server, policy, SEEDS)) == expected


@pytest.mark.parametrize("kind", [PPO, DQN])
def test_a_model_may_choose_among_discrete_actions(kind):
    model = kind("MlpPolicy", "CartPole-v1", seed=0)
    with served("CartPole-v1", [3]) as server:
        result = evaluate(server, model, SEEDS)
    assert rows_of(result) == in_process(
        partial(gymnasium.make, "CartPole-v1"), predicting(model), SEEDS
    )


def test_a_model_for_other_actions_is_refused():
    with served(Worn, [1]) as server, pytest.raises(ValueError, match="model's action space"):
        evaluate(server, PPO("MlpPolicy", "Pendulum-v1"), SEEDS)


def test_statistics_are_used_as_they_are_and_never_left_out(closing, tmp_path):
    trained = VecNormalize(DummyVecEnv([Worn]))
    model = PPO("MlpPolicy", trained, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(16)
    model.save(path := tmp_path / "model.zip")
    trained.save(statistics := tmp_path / "statistics.pkl")
    expected = in_process(Worn, predicting(model, trained.normalize_obs), SEEDS)
    assert expected != in_process(Worn, predicting(model), SEEDS)
    envs, loaded = closing(BridgeVecEnv(served(Worn, [3]))), PPO.load(path)
    results = tmp_path / "eval.csv"
    assert rows_of(evaluate(envs, model, SEEDS, results=results)) == expected
    assert rows_of(evaluate(envs, load_model(path, statistics), SEEDS)) == expected
    wrapped = VecNormalize.load(statistics, VecMonitor(envs))
    assert rows_of(evaluate(wrapped, loaded, SEEDS)) == expected
    assert rows_of(evaluate(wrapped, loaded, SEEDS, results=results)) == expected
    with pytest.raises(BridgeError, match="needs its statistics"):
        evaluate(envs, loaded, SEEDS)
    with pytest.raises(BridgeError, match="--vec-normalize"):
        load_model(path, None)
    with pytest.raises(TypeError, match="cannot go through a VecFrameStack"):
        evaluate(VecFrameStack(envs, 2), model, SEEDS)
    with pytest.raises(BridgeError, match="another model"):
        evaluate(envs, model.learn(16), SEEDS, results=results)


def test_a_maskable_model_gets_its_masks():
    class OneWay(gymnasium.ActionWrapper):
        action_space = spaces.Discrete(9)

        def action_masks(self):
            return np.arange(9) == self.unwrapped.steps % 9

        def action(self, action):
            return np.float32([action == self.unwrapped.steps % 9])

    model = MaskablePPO("MlpPolicy", OneWay(Worn()), seed=0)
    with served(lambda: OneWay(Worn()), [3]) as server:
        result = evaluate(server, model, SEEDS)
    assert rows_of(result) == in_process(Worn, lambda _: lambda _: np.float32([1]), SEEDS)


@pytest.mark.parametrize(("sizes", "used"), [([1], None), ([2, 1], 3)])
def test_two_cameras_and_a_task_go_through_openpi(sizes, used, link, closing):
    host = closing(PolicyServer())
    policy = OpenPI(f"{host.address}/v1/robot", to_request, used, api_key="key")
    with served(Kitchen, sizes, link) as server:
        result = evaluate(server, policy, SEEDS, options=TASKS)
    assert rows_of(result) == in_process(Kitchen, by_chunks(infer, used), SEEDS, TASKS)
    assert {task: len(each) for task, each in result.tasks.items()} == {
        "open the café": 4,
        "stir": 3,
    }
    (handshake,) = host.handshakes
    assert (handshake.path, handshake.headers["Authorization"]) == ("/v1/robot", "Api-Key key")


def test_a_server_that_goes_away_loses_no_episode(closing, tmp_path):
    def with_options(observation, options):
        return to_request(observation) | {"prompt": options["task"]}

    expected = in_process(Kitchen, by_chunks(infer, None), SEEDS, TASKS)
    host = closing(
        PolicyServer(lambda request: None if request["prompt"] == "stir" else infer(request))
    )
    policy = OpenPI(f"127.0.0.1:{host.port}", with_options)
    with served(Kitchen, [1]) as server:
        run = partial(evaluate, server, policy, SEEDS, options=TASKS, results=tmp_path / "a.csv")
        with pytest.raises(
            BridgeError, match=f"server at 127.0.0.1:{host.port} cannot be reached"
        ) as caught:
            run()
        assert rows_of(caught.value.result_so_far) == expected[:4]
        host.answer = infer
        assert rows_of(run()) == expected


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _: {}["\x1b[2J"], r"(?s)has raised:\nTraceback.*KeyError: '\\x1b"),
        (lambda _: b"\xc1", "no msgpack"),
        (lambda _: [1], "without an array of numbers"),
        (lambda _: {"actions": np.array(["up"])}, "without an array of numbers"),
        (lambda _: {"actions": {b"data": bytes(8), b"dtype": "O", b"shape": [1]}}, "without an"),
        (lambda _: {"actions": np.zeros((2, 1))}, "2 actions, which is fewer"),
    ],
)
def test_a_server_s_fault_is_named(answer, message, closing):
    policy = OpenPI(closing(PolicyServer(answer)).address, lambda x: {"x": x}, 3)
    with served(Worn, [1]) as server, pytest.raises(BridgeError, match=message):
        evaluate(server, policy, SEEDS)


def test_a_silent_server_is_given_up(closing):
    over = threading.Event()
    host = closing(PolicyServer(lambda _: over.wait() and None))
    with served(Worn, [1]) as server, pytest.raises(BridgeError, match=r"timeout of 0\.05 s"):
        evaluate(server, OpenPI(host.address, lambda x: {"x": x}, timeout=0.05), SEEDS)
    over.set()


def test_a_wrong_address_is_refused_at_once():
    with pytest.raises(ValueError, match="is like ws://"):
        OpenPI("http://127.0.0.1:8000", dict)
