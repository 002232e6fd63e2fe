"""`stepwire diff` names the first difference, however the two runs were laid out."""

import sys
from functools import partial

import numpy as np
import pytest

from stepwire import BridgeServer, RemoteError
from stepwire._cli import main
from stepwire._recordings import comparing
from stepwire.gym import BridgeVectorEnv
from tests.helpers.faults import Client, Course, Crash, Walk
from tests.helpers.recorded import actions_at, bridge, diff, drive, record
from tests.helpers.support import address


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return record(tmp_path_factory.mktemp("usual") / "usual.rec", Course, 20)


def changed(path, at, change, make=Course, **options):
    """The usual run, in which `change(server, actions)` comes before one step."""
    with bridge(path, make, **options) as server:
        server.reset(3)
        drive(server, at - 1)
        actions = np.stack(actions_at(at, server.action_space, 4))
        server.step(actions, change(server, actions))
        drive(server, 20 - at, at + 1)
    return path


def words(a, b, capsys):
    main(["diff", str(a), str(b)])
    return capsys.readouterr().out


def test_other_clients_links_and_options_make_no_difference(usual, tmp_path, link, capsys):
    options = {"clients": 4, "listen": address(link), "verify": True, "checkpoints": True}
    other = record(tmp_path / "b.rec", Course, 20, **options)
    assert diff(usual, other, capsys) is None
    assert "are the same" in words(usual, other, capsys)


def test_another_adapter_and_its_looks_at_the_envs_make_no_difference(usual, tmp_path, capsys):
    server = bridge(tmp_path / "b.rec", Course)
    envs = BridgeVectorEnv(server, autoreset_mode="Disabled")
    envs.reset(seed=3)
    for step in range(1, 21):
        _, _, terminated, truncated, _ = envs.step(np.stack(actions_at(step, Walk.action_space, 4)))
        envs.get_attr("level")
        if (ended := terminated | truncated).any():
            server.reset(mask=ended)
    envs.close()
    assert diff(usual, tmp_path / "b.rec", capsys) is None


def test_an_action_that_differs_in_its_last_bit(usual, tmp_path, capsys):
    shown = []

    def nudge(server, actions):
        shown.append(actions[2, 1])
        actions[2, 1] = np.nextafter(actions[2, 1], np.float32(2))
        shown.append(actions[2, 1])

    other = changed(tmp_path / "b.rec", 13, nudge, clients=1)
    assert diff(usual, other, capsys) == (13, 2, "action")
    said = words(usual, other, capsys)
    assert "step 13, in slot 2: in the trainer's action" in said
    assert all(f"{value!s}]" in said for value in shown)


class Fickle(Course):
    """Changes one part of its step's result, once."""

    def __init__(self, part, at):
        super().__init__()
        self.part, self.left = part, at

    def step(self, action):
        result, self.left = list(super().step(action)), self.left - 1
        if not self.left:
            old = result[self.part]
            result[self.part] = (not old) if self.part > 1 else old + 1
        return tuple(result)


@pytest.mark.parametrize("at", range(7, 11))
@pytest.mark.parametrize("what", ["observation", "reward", "terminated", "truncated"])
def test_each_part_of_a_result(usual, tmp_path, capsys, what, at):
    part = ["observation", "reward", "terminated", "truncated"].index(what)
    other = record(tmp_path / "b.rec", [Course, partial(Fickle, part, at), Course, Course], 20)
    assert diff(usual, other, capsys) == (at, 1, what)
    assert f"in the env's {what}" in words(usual, other, capsys)


def test_an_action_comes_before_the_results_of_its_step(usual, tmp_path, capsys):
    make = [partial(Fickle, 1, 5), Course, Course, Course]
    other = changed(tmp_path / "b.rec", 5, lambda _, actions: actions[3].fill(0), make)
    assert diff(usual, other, capsys) == (5, 3, "action")


def test_an_env_s_error_is_not_blamed_on_the_trainer(usual, tmp_path, capsys):
    make = [Course, partial(Course, fuse=(fuse := [])), Course, Course]
    with bridge(tmp_path / "b.rec", make, 1) as server:
        server.reset(3)
        drive(server, 4)
        fuse.append(ValueError("it fell over"))
        with pytest.raises(RemoteError):
            drive(server, 1, 5)
        server.reset()
    assert diff(usual, tmp_path / "b.rec", capsys) == (5, 1, "observation")
    assert "an error" in words(usual, tmp_path / "b.rec", capsys)


def ignoring(action):
    return lambda server, actions: action(server) and None


@pytest.mark.parametrize(
    ("change", "found", "shown"),
    [
        (ignoring(lambda s: s.call("set", "level", [4], slots=[3])), (5, 3, "call"), "level = 4"),
        (
            ignoring(lambda s: s.call("call", "promote", [9], {"by": 2})),
            (5, 0, "call"),
            "(9, by=2)",
        ),
        (ignoring(lambda s: s.reset(mask=np.arange(4) == 2)), (5, 2, "call"), "a reset"),
        (lambda *_: np.arange(4) != 1, (6, 1, "action"), "none"),
    ],
)
def test_what_only_one_trainer_did(usual, tmp_path, capsys, change, found, shown):
    other = changed(tmp_path / "b.rec", 6, change)
    assert diff(usual, other, capsys) == found
    assert shown in words(usual, other, capsys)


@pytest.mark.parametrize(
    ("arguments", "found", "shown"),
    [
        (([3, 4, 8, 6],), (0, 2, "seed"), "b.rec: 8"),
        ((3, {"x": 0.0}), (0, 0, "options"), "{'x': 0.0}"),
        ((3, {"x": "\x1b[2J"}, np.ones(4, bool)), (0, 0, "options"), "\\x1b[2J"),
    ],
)
def test_a_reset_s_arguments(usual, tmp_path, capsys, monkeypatch, arguments, found, shown):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Course, "_observe", lambda self: np.zeros(3, np.float32))
    with bridge("b.rec", Course) as server:
        server.reset(*arguments)
    assert diff(usual, "b.rec", capsys) == found
    assert shown in " ".join(words(usual, "b.rec", capsys).split())


def test_a_run_that_is_shorter_or_narrower(usual, tmp_path, capsys):
    assert diff(usual, record(tmp_path / "b.rec", Course, 12), capsys) == (13, 0, "length")
    assert diff(usual, record(tmp_path / "c.rec", Course, 20, count=2), capsys) == (0, 2, "length")


@pytest.mark.parametrize(("policy", "found"), [("replay", None), ("truncate", (8, 2, "truncated"))])
def test_a_lost_client(usual, tmp_path, capsys, policy, found):
    options = {"listen": address("ws"), "on_client_lost": policy, "recording": tmp_path / "b.rec"}
    with BridgeServer(4, **options) as server:
        for first, fuse in zip((0, 2), fuses := ([], []), strict=True):
            Client(partial(Course, fuse=fuse), server.addresses[0], num_envs=2, first_slot=first)
        server.reset(3)
        drive(server, 7)
        fuses[1].append(Crash)
        drive(server, 13, 8)
    assert diff(usual, tmp_path / "b.rec", capsys) == found


def test_the_sub_step_of_a_chunk(tmp_path, capsys):
    for name, value in ("a", 0), ("b", 1):
        with bridge(tmp_path / name, partial(Walk, ends=0), 1 + value) as server:
            server.reset(0)
            server.step_chunk(actions := np.zeros((4, 5, 2)))
            actions[3, 1], actions[0, 4] = value, value
            server.step_chunk(actions)
    assert diff(tmp_path / "a", tmp_path / "b", capsys) == (7, 3, "action")


@pytest.mark.parametrize("most_waiting", [100_000, 3])
@pytest.mark.parametrize("wrong", [None, 9])
def test_slots_that_were_stepped_in_another_order(
    usual, tmp_path, capsys, monkeypatch, most_waiting, wrong
):
    monkeypatch.setattr(comparing, "_MOST_WAITING", most_waiting)
    with bridge(tmp_path / "b.rec", Course, 4) as server:
        server.reset(3)
        for slot in (3, 1, 0, 2):
            for step in range(1, 21):
                action = actions_at(step, Walk.action_space, 4)[slot]
                server.send(action[None] + ((slot, step) == (1, wrong)), slots=[slot])
                server.recv()
    assert diff(usual, tmp_path / "b.rec", capsys) == (wrong and (9, 1, "action"))


def test_an_error_has_its_own_exit_status(usual, tmp_path, capsys):
    assert main(["diff", str(usual), str(tmp_path / "gone.rec")]) == 2
    assert "gone.rec: No such file" in capsys.readouterr().err


SENDING = """if True:
    import sys, gymnasium
    from stepwire.gym import BridgeVectorEnv

    class Level:
        pass

    envs = BridgeVectorEnv([lambda: gymnasium.make("CartPole-v1")], recording=sys.argv[1])
    envs.reset(seed=0, options={"tags": [frozenset("abcdefgh")]})
    envs.step([0])
    envs.set_attr("level", eval(sys.argv[2]))
    envs.step([int(sys.argv[3])])
    envs.close()
"""


def test_a_set_s_order_and_a_pickle_s_bytes_make_no_difference(spawn, tmp_path, capsys):
    runs = [("set('abcdefgh')", 0)] * 2 + [("set('abcdefgX')", 0)]
    runs += [("Level()", 0), ("Level()", 0), ("Level()", 1)]
    paths = [tmp_path / f"{number}.rec" for number in range(len(runs))]
    trainers = [
        spawn(sys.executable, "-c", SENDING, path, *run, PYTHONHASHSEED=path.stem)
        for path, run in zip(paths, runs, strict=True)
    ]
    assert [trainer.wait() for trainer in trainers] == [0] * len(runs)
    letters, same_letters, other_letters, level, same_level, other_action = paths
    assert words(letters, same_letters, capsys).endswith("and the envs gave.\n")
    assert diff(letters, other_letters, capsys) == diff(letters, level, capsys) == (1, 0, "call")
    assert diff(level, same_level, capsys) is None
    assert diff(level, other_action, capsys) == (2, 0, "action")
    for other in same_level, other_action:
        assert "is in the trainer's call at step 1, in slot 0" in words(level, other, capsys)
