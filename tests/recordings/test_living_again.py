"""Whatever a run does, its recording gives the episodes that the envs had in-process."""

import pickle
import random
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from stepwire import BridgeError, BridgeServer, Diverged, Recording, RemoteError
from stepwire.launch import Local
from tests.helpers.agents import Skirmish, Slots
from tests.helpers.envs import Counter, Sampler, Troubled
from tests.helpers.faults import MODES, Ageing, Client, Course, Crash, Mirror, Truncating, Walk
from tests.helpers.recorded import Diary, assert_lived, bridge, drive, in_process, record
from tests.helpers.support import LINKS, address, assert_same, log_rows


def with_diaries(mirror):
    """A Mirror whose in-process envs keep `diaries`."""

    class Kept(mirror):
        def start_clients(self, *arguments):
            self.diaries, make = [[], [], [], []], self.make
            self.make = lambda slot: Diary(make(slot), self.diaries[slot])
            return super().start_clients(*arguments)

    return Kept


def keeping(make, count):
    """Factories for a run whose clients are threads, and the diaries of its own envs."""
    diaries = [[] for _ in range(count)]
    return [lambda diary=diary: Diary(make(), diary) for diary in diaries], diaries


def assert_both_ways(path, make, diaries, **options):
    """All episodes in one go, and then a few by themselves."""
    recording = Recording(path)
    assert_lived(recording.replay(make, **options), diaries)
    few = list(recording.episodes())[1::5]
    assert_lived(recording.replay(make, few, **options), diaries, len(few))


def assert_as_in_the_log(path, log):
    rows = [(*each[:3], round(each.reward, 6), each.length) for each in Recording(path).episodes()]
    assert rows == log_rows(log)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("policy", "mirror"), [("raise", Mirror), ("replay", Mirror), ("truncate", Truncating)]
)
@pytest.mark.parametrize("link", [LINKS[0], "ws"])
def test_masks_resets_modes_and_lost_clients(tmp_path, link, mode, policy, mirror):
    files = {"recording": tmp_path / "run.rec", "episode_log": tmp_path / "log.csv"}
    with BridgeServer(4, listen=address(link), on_client_lost=policy, **files) as server:
        run = with_diaries(mirror)(server, mode=mode)
        for turn in range(120):
            if policy != "raise" and turn % 25 == 10:
                run.fuses[turn % 2].append(Crash)
                run.step(~np.isin(range(4), list(run.over if mode == "disabled" else ())))
            run.move()
    assert_both_ways(files["recording"], Walk, run.diaries)
    assert_as_in_the_log(*files.values())


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4),
        spaces.Dict(a=spaces.Box(0, 255, (70, 70), np.uint8), b=spaces.MultiBinary(3)),
        spaces.Tuple([spaces.Text(5), spaces.Box(-1, 1, (2,), np.float64)]),
    ],
)
def test_any_space(tmp_path, space):
    make = partial(Sampler, space, space)
    assert_both_ways(record(tmp_path / "run.rec", make), make, in_process(make, 4, 30))


def test_a_run_without_a_seed(tmp_path):
    make = partial(gymnasium.make, "CartPole-v1")
    factories, diaries = keeping(make, 4)
    assert_both_ways(record(tmp_path / "run.rec", factories, 80, None), "CartPole-v1", diaries)


def test_a_late_episode_costs_only_its_own_steps(tmp_path):
    recording, made = Recording(record(tmp_path / "run.rec", Counter, 60)), []
    *_, last = recording.episodes()
    (lived,) = recording.replay(lambda: made.append(Counter()) or made[-1], [last])
    assert (lived.episode, [env.steps for env in made]) == (last, [3])


def test_state_that_outlives_a_reset_is_reached_through_the_whole_history(tmp_path):
    assert_both_ways(record(tmp_path / "run.rec", Ageing), Ageing, in_process(Ageing, 4, 30))


def test_envs_that_share_their_process_s_generator(tmp_path):
    class Careless(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, random.random() + np.random.random(), *rest

    with BridgeServer(4, launcher=Local(Careless, 2), recording=tmp_path / "run.rec") as server:
        server.reset(0)
        rewards = np.array([server.step(np.zeros((4, 1))).rewards for _ in range(12)])
    recording, before = Recording(tmp_path / "run.rec"), pickle.dumps(random.getstate())
    *_, last = recording.episodes()
    assert_same(next(recording.replay(Careless, [last])).rewards, rewards[-3:, 3])
    assert pickle.dumps(random.getstate()) == before
    for lived in recording.replay(Careless):
        assert_same(lived.rewards, rewards[: lived.episode.step, lived.episode.slot][-3:])
        np.random.seed(0)  # the caller's own use of it reaches no env


def test_calls_are_repeated_even_if_they_failed(tmp_path):
    factories, diaries = keeping(Course, 4)
    with bridge(tmp_path / "run.rec", factories) as server:
        server.call("set", "level", [2, 3], slots=[3, 0])
        server.reset(1)
        for turn in range(8):
            drive(server, 5, 5 * turn)
            server.call("call", "promote", slots=[turn % 4])
            server.call("call", "nudge")
            server.call("get", "level")
            with pytest.raises(RemoteError):
                server.call("call", "promote", [0], slots=[0, 1, 2])
        server.call("call", "reset", kwargs={"seed": 9}, slots=[1])
        drive(server, 20)
    assert_both_ways(tmp_path / "run.rec", Course, diaries)


@pytest.mark.parametrize("told", [{}, {"every_step": True}, {"success_keys": ["won"]}])
def test_an_episode_ends_in_the_middle_of_a_chunk(tmp_path, told):
    files = {"recording": tmp_path / "run.rec", "episode_log": tmp_path / "log.csv"}
    factories, diaries = keeping(Walk, 4)
    with bridge(files["recording"], factories, episode_log=files["episode_log"]) as server:
        server.reset(1)
        for turn in range(15):
            actions = np.random.default_rng(turn).normal(size=(4, 3, 2))
            server.step_chunk(actions, seeds=4 * turn if turn % 2 else None, **told)
    assert_both_ways(files["recording"], Walk, diaries)
    assert_as_in_the_log(*files.values())


def test_the_trainer_s_own_limit_truncates(tmp_path):
    with bridge(tmp_path / "run.rec", partial(Counter, 100)) as server:
        server.reset()
        for _ in range(4):
            server.step_chunk(np.zeros((4, 2, 1)), max_episode_steps=3)
    lived = list(Recording(tmp_path / "run.rec").replay(partial(Counter, 100)))
    assert [each.truncated.tolist() for each in lived] == [[False, False, True]] * 8
    assert lived[-1].observations.tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_first_ready_batches(tmp_path, mode):
    files = {"recording": tmp_path / "run.rec", "episode_log": tmp_path / "log.csv"}
    (factories, diaries), draw = keeping(Walk, 6), np.random.default_rng(0)
    with bridge(files["recording"], factories, 3, 6, episode_log=files["episode_log"]) as server:
        server.reset(1)
        for _ in range(3):
            server.send(draw.normal(size=(6, 2)), autoreset=mode)
            for _ in range(25):
                slots = server.recv(2).slots
                server.send(draw.normal(size=(2, 2)), autoreset=mode, slots=slots)
            server.recv()
            server.step(draw.normal(size=(6, 2)), autoreset=mode)
    assert_both_ways(files["recording"], Walk, diaries)
    assert_as_in_the_log(*files.values())


@pytest.mark.parametrize("way", ["chunks", "first-ready", "calls"])
def test_a_replacement_that_truncates_has_its_own_history(tmp_path, way):
    files = {"recording": tmp_path / "run.rec", "episode_log": tmp_path / "log.csv"}
    diaries, fuses, actions = [[], []], ([], []), np.ones((2, 2))
    with BridgeServer(2, listen=address("ws"), on_client_lost="truncate", **files) as server:
        for slot in (0, 1):
            make = partial(lambda at: Diary(Course(fuse=fuses[at]), diaries[at]), slot)
            Client(make, server.addresses[0], first_slot=slot)
        server.reset(1)
        for turn in range(40):
            if turn % 10 == 0:
                server.call("call", "promote")
            if turn % 10 == 5:
                fuses[turn // 10 % 2].append(Crash)
            if way == "calls" and any(fuses):  # so that the client is lost in a call
                server.call("call", "step", [actions[0]], slots=[turn // 10 % 2])
            if way == "first-ready":
                server.send(actions)
                server.recv(1)
                server.recv()
            elif way == "chunks":
                server.step_chunk(np.ones((2, 2, 2)))
            else:
                server.step(actions)
    assert_as_in_the_log(*files.values())
    lived = list(Recording(files["recording"]).replay(Course))
    assert len(lived) == len(log_rows(files["episode_log"])) > 5
    for each in lived if way != "calls" else ():  # a Diary cannot tell a call from a step
        assert_lived([each], diaries, 1)


def test_actions_are_recorded_as_they_were_sent(tmp_path):
    make = partial(Sampler, None, spaces.Text(3), ends=1)
    with bridge(tmp_path / "run.rec", make, 1, 1) as server:
        server.reset(0)
        server.send(actions := ["yes"])
        actions[0] = "no"
        server.recv()
    assert next(Recording(tmp_path / "run.rec").replay(make)).actions == ("yes",)


def test_each_agent_has_the_rows_of_its_slot(tmp_path):
    own, draw = Slots(Skirmish, 2), np.random.default_rng(0)
    episodes = [[[seen["place"]]] for seen, _ in own.reset(5)]
    with bridge(tmp_path / "run.rec", Skirmish, 1, 6, episode_log=tmp_path / "log.csv") as server:
        server.reset(5)
        for _ in range(40):
            server.step(actions := draw.integers(3, size=6))
            rows, finals = own.step(actions)
            for slot, (seen, *_) in enumerate(rows):
                if slot in finals:
                    episodes[slot][-1].append(finals[slot][0]["place"])
                    episodes[slot].append([])
                episodes[slot][-1].append(seen["place"])
    assert_as_in_the_log(tmp_path / "run.rec", tmp_path / "log.csv")
    recording = Recording(tmp_path / "run.rec")
    listed = list(recording.episodes())
    lived = [*recording.replay(Skirmish), *recording.replay(Skirmish, listed[-2:])]
    assert len(lived) == len(own.episodes) + 2
    for each in lived:
        ends = np.cumsum([len(rows) - 1 for rows in episodes[each.episode.slot]]).tolist()
        real = episodes[each.episode.slot][ends.index(each.episode.step)]
        assert_same(each.observations["place"], np.stack(real))


@pytest.mark.parametrize("on_env_error", ["raise", "truncate"])
def test_a_run_goes_on_after_an_env_s_error(tmp_path, on_env_error):
    factories, diaries = keeping(Troubled, 4)
    with bridge(tmp_path / "run.rec", factories, on_env_error=on_env_error) as server:
        server.reset(1)
        drive(server, 4)
        server.call("set", "trouble", ["raise"], slots=[1])
        try:
            drive(server, 1)
        except RemoteError:
            server.reset()
        drive(server, 7)
    assert_both_ways(tmp_path / "run.rec", Troubled, diaries)


def test_an_episode_whose_last_step_has_no_digest_is_left_out(tmp_path):
    with bridge(tmp_path / "run.rec", Troubled) as server:
        server.reset(1)
        drive(server, 2)
        server.call("set", "trouble", ["raise"], slots=[1])
        with pytest.raises(RemoteError):
            drive(server, 1)
    assert [each.episode.slot for each in Recording(tmp_path / "run.rec").replay(Troubled)] == [
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("changed", "step", "field"),
    [({"reward": 2.0}, 1, "reward"), ({"length": 2}, 2, "observation")],
)
def test_an_env_that_has_changed_is_stopped(tmp_path, changed, step, field):
    recording = Recording(record(tmp_path / "run.rec", Counter))
    with pytest.raises(Diverged, match=f"step {step}, the {field} differs.*stepwire audit") as told:
        next(recording.replay(Counter, env_kwargs=changed))
    assert (told.value.step, told.value.slots, told.value.field) == (step, (0,), field)


def test_wrong_envs_and_episodes_are_named(tmp_path):
    recording = Recording(record(tmp_path / "run.rec"))
    with pytest.raises(BridgeError, match=r"has observation float32 \(4,\).*had .*\(3,\)"):
        next(recording.replay("CartPole-v1"))
    with pytest.raises(ValueError, match="2 factories, and the run had 4"):
        recording.replay([Walk, Walk])
    with pytest.raises(TypeError, match="what episodes"):
        recording.replay(Walk, [1])
    with pytest.raises(ValueError, match="not of this recording"):
        next(recording.replay(Walk, [next(recording.episodes())._replace(number=99)]))


class Task:
    loads = 0

    def __reduce__(self):
        return load_task, ()


def load_task():
    Task.loads += 1
    return Task()


class Hoarder(Counter):
    """Only a pickle can carry its saved state."""

    def state_dict(self):
        return {"task": Task()}

    def load_state_dict(self, state):
        pass


def test_only_the_run_s_own_calls_put_pickles_in_it_and_those_are_never_loaded_unasked(
    tmp_path, capsys
):
    path = tmp_path / "run.rec"
    with BridgeServer(2, launcher=Local(Hoarder, 1), recording=path) as server:
        server.reset()
        drive(server, 7)
        assert b"pickle" not in path.read_bytes()
        assert len(list(Recording(path).replay(Hoarder))) == 4
        server.reset(options={"task": Task()})
        drive(server, 3)
    recording, Task.loads = Recording(path), 0
    with pytest.raises(BridgeError, match=r"At step 7 .* a pickled value.*trust=True"):
        list(recording.replay(Hoarder))
    assert Task.loads == 0
    *_, last = recording.replay(Hoarder, trust=True)
    assert type(last.options["task"]) is Task


def test_reading_takes_flat_memory(tmp_path):
    make, peaks = partial(Walk, ends=0.05), []
    for steps in (20, 50, 400):
        path = record(tmp_path / f"{len(peaks)}.rec", make, steps, clients=1, count=2)
        tracemalloc.start()
        assert sum(1 for _ in Recording(path).replay(make)) > steps / 40
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < path.stat().st_size / 2
