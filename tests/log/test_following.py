"""The episode log and the order file follow a checkpoint back, and forward again."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import gymnasium
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire import BridgeError, BridgeServer
from stepwire._records.log_reader import read_log
from stepwire._records.log_writer import EpisodeLog
from stepwire._records.order import OrderFiles
from stepwire._records.position import LogPosition
from tests.helpers.support import log_rows
from tests.helpers.threads import Threads
from tests.log.test_log_file import CONTINUABLE, EPISODES, HEADER, SAMPLE, posix

POLE = partial(gymnasium.make, "CartPole-v1")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bridge(clients=2, **options):
    return BridgeServer(4, launcher=Threads(POLE, clients), checkpoints=True, **options)


def lockstep(log, state, steps, action=0):
    with bridge(episode_log=log) as server:
        server.load_state_dict(state) if state else server.reset(0)
        for _ in range(steps):
            server.step(np.full(4, action))
        return server.state_dict()


def test_the_log_follows_an_older_checkpoint_and_then_the_newest(tmp_path):
    log, undisturbed = tmp_path / "log.csv", tmp_path / "undisturbed.csv"
    older = lockstep(log, None, 30)
    newest = lockstep(log, older, 50)
    lockstep(log, older, 25, action=1)
    lockstep(log, newest, 30)
    lockstep(undisturbed, None, 110)
    assert log.read_bytes() == undisturbed.read_bytes() and len(log_rows(log)) > 40


def test_another_run_s_log_is_refused_before_the_envs_change(tmp_path):
    state = lockstep(tmp_path / "log.csv", None, 30)
    lockstep(tmp_path / "other.csv", None, 60, action=1)
    before = contents(tmp_path)
    with bridge(episode_log=tmp_path / "other.csv") as server:
        with pytest.raises(BridgeError, match="does not hold the episodes of the checkpoint's run"):
            server.load_state_dict(state)
        assert (server.reset(7).observations[0] == POLE().reset(seed=7)[0]).all()
    assert contents(tmp_path) == before


def test_a_log_that_lacks_a_checkpoint_s_past_says_so(tmp_path, caplog):
    lockstep(tmp_path / "whole.csv", None, 60)
    state, log = lockstep(tmp_path / "first.csv", None, 30), tmp_path / "new.csv"
    for _ in range(2):
        caplog.clear()
        lockstep(log, state, 30)
        assert "lacks episodes from before the checkpoint" in caplog.text
        assert log_rows(tmp_path / "first.csv") + log_rows(log) == log_rows(tmp_path / "whole.csv")
    lockstep(log, lockstep(False, None, 30), 0)
    assert "kept no episode log" in caplog.text


def rollout(server, count=6):
    """The slots of some first-ready batches. Nothing is in flight at its end."""
    batches = [[0, 1, 2, 3]]
    for _ in range(count):
        server.send(np.zeros(len(batches[-1]), int), slots=batches[-1])
        batches.append(server.recv(1).slots.tolist())
    server.recv()
    return batches[1:]


def test_a_followed_order_goes_on_from_the_checkpoint(tmp_path):
    (order := tmp_path / "order").write_text("stepwire order 1\nclients 2 2\n0\n0\n0\n1\n1\n0\n")
    with bridge(follow_order=order) as server:
        server.reset(0)
        rollout(server, 3)
        state = server.state_dict()
    with bridge(follow_order=order) as server:
        server.load_state_dict(state)
        assert rollout(server, 3) == [[2, 3], [2, 3], [0, 1]]
    order.write_text(order.read_text().replace("0\n0\n", "0\n1\n", 1))
    with bridge(follow_order=order) as server, pytest.raises(BridgeError, match="that run's 3"):
        server.load_state_dict(state)


@pytest.mark.parametrize(("clients", "name"), [(2, "order"), (4, "order"), (2, "new")])
def test_a_resumed_script_records_an_order_that_can_be_followed(tmp_path, clients, name):
    with bridge(record_order=tmp_path / "order") as server:
        server.reset(0)
        first, state = rollout(server), server.state_dict()
        rollout(server, 9)
    with bridge(clients, record_order=tmp_path / name) as server:
        server.call("set", "note", [1] * 4)
        server.load_state_dict(state)
        second = rollout(server)
    with bridge(clients, follow_order=tmp_path / name) as server:
        server.load_state_dict(state)
        assert rollout(server) == second
    stop = {(4, "order"): "has 'clients 1 1 1 1', and", (2, "new"): "begins at a checkpoint"}
    with bridge(follow_order=tmp_path / name) as server:
        server.reset(0)
        with pytest.raises(BridgeError, match=stop.get((clients, name), "line 14: the file ends")):
            for expected in first, second, None:
                assert rollout(server) == expected


def test_only_a_checkpoint_of_its_own_run_changes_an_order_file(tmp_path):
    with bridge(record_order=tmp_path / "order") as server:
        server.reset(0)
        rollout(server)
        with pytest.raises(BridgeError, match="Another run is writing"):
            bridge(record_order=tmp_path / "order")
    with bridge(4) as server:
        server.reset(0)
        rollout(server, 2)
        state = server.state_dict()
    before = contents(tmp_path)
    with bridge(record_order=tmp_path / "order") as server:
        with pytest.raises(BridgeError, match="does not hold the batches"):
            server.load_state_dict(state)
        with pytest.raises(BridgeError, match="never overwrites"):
            server.reset(0), rollout(server)
    with pytest.raises(BridgeError, match="never overwrites"):
        bridge(record_order=tmp_path / "order", follow_order=tmp_path / "order")
    assert contents(tmp_path) == before


def test_a_checkpoint_of_the_first_release_starts_an_order_at_its_beginning(tmp_path):
    (old := tmp_path / "old").write_text("stepwire order 1\nclients 1 1\n1\n0\n")
    with contextlib.ExitStack() as files:
        with pytest.raises(BridgeError, match="never overwrites"):
            OrderFiles(old, None, True, files).plan(None)
        order = OrderFiles(tmp_path / "new", old, True, files)
        move = order.plan(None)
        order.begin([1, 1])
        move()
        for _ in range(2):
            order.add(order.read())
    assert (tmp_path / "new").read_bytes() == old.read_bytes()


class Files:
    """A run's two files, without its envs."""

    def __init__(self, folder, state=None, sizes=(1, 1, 1)):
        self.paths = folder / "log.csv", folder / "order"
        with contextlib.ExitStack() as files:
            self.log = files.enter_context(contextlib.closing(EpisodeLog(self.paths[0])))
            self.order = OrderFiles(self.paths[1], None, True, files)
            moves = [self.log.plan(state[0]), self.order.plan(state[1])] if state else []
            self.order.begin(sizes)
            for move in moves:
                move()
            self.close = files.pop_all().close

    def add(self, step, slot, reward=0.5):
        self.log.write([(step, slot, reward, 1)])
        self.order.add([slot])

    def save(self):
        """A checkpoint, and what the files hold there."""
        return (self.log.position(), self.order.position()), self.held()

    def held(self):
        return [path.read_bytes() for path in self.paths]


# Steps are in no order, as in first-ready batches, and rows often agree in all but the return.
rows = st.tuples(st.integers(1, 3), st.integers(0, 2), st.sampled_from([0.5, -0.0, np.nan]))
visits = st.tuples(st.integers(0, 99), st.booleans(), st.lists(rows, max_size=4))


@settings(max_examples=40, deadline=None)
@given(st.lists(visits, min_size=8, max_size=14))
def test_any_checkpoint_of_any_branch_gets_its_own_files_back(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("run")
    with contextlib.closing(Files(folder)) as run:
        saved = [run.save()]
    for choice, other_clients, added in script:
        state, held = saved[-1 - choice % len(saved)]
        with contextlib.closing(Files(folder, state, (1, 1, 1 + other_clients))) as run:
            assert run.held() == held
            for row in added:
                run.add(*row)
                saved.append(run.save())


def two_branches(folder):
    """The checkpoints at the fork and on the abandoned branch. The files are on the other."""
    saved = []
    for slots in [0, 1], [1, 2, 0] * 60, [2, 1] * 60:
        with contextlib.closing(Files(folder, saved[0][0] if saved else None)) as run:
            for step, slot in enumerate(slots, 1):
                run.add(step, slot)
            saved.append(run.save())
    return saved


def assert_whole(folder, saved):
    """Every line of every file is one that a run wrote, or marks a branch."""
    known = {line for _, held in saved for data in held for line in data.splitlines()}
    for name in "log.csv", "order", "log.csv.undone", "order.undone":
        *lines, rest = (folder / name).read_bytes().replace(b"\r", b"").split(b"\n")
        assert rest == b"" and all(line in known or line.startswith(b"undone") for line in lines)


def assert_all_load(folder, saved):
    for state, held in saved[::-1] + saved:
        with contextlib.closing(Files(folder, state)) as run:
            assert run.held() == held
    assert sorted(contents(folder)) == ["log.csv", "log.csv.undone", "order", "order.undone"]


@posix
@pytest.mark.parametrize("which", [0, 1], ids=["log", "order"])
@pytest.mark.parametrize(("at", "room"), [(2, 1.3), (0, 0.5)], ids=["leaving", "returning"])
def test_a_full_disk_gives_a_clear_error_and_whole_files(tmp_path, which, at, room):
    import resource

    saved, limits = two_branches(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    Files(tmp_path, saved[at][0]).close()
    state, held = saved[1]
    with contextlib.closing(Files(tmp_path)) as run:
        move = (run.log, run.order)[which].plan(state[which])
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * len(held[which])), limits[1]))
        try:
            with pytest.raises(BridgeError, match=r"File too large.*Nothing is lost. Make room"):
                move()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_whole(tmp_path, saved)
    assert_all_load(tmp_path, saved)


def die_at(moment):
    """Before the call that changes a file, counted from 0."""
    calls = itertools.count()

    def watch(frame, event, function):
        changes = ("write", "writelines", "flush", "truncate", "replace", "unlink")
        if event == "c_call" and function.__name__ in changes and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def load_with_a_kill_at_each_moment(folder):
    for moment in itertools.count():
        saved = two_branches(here := folder / str(moment))
        if (child := os.fork()) == 0:
            die_at(moment)
            Files(here, saved[1][0])
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert_whole(here, saved)
        assert_all_load(here, saved)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and moment > 15


@posix
def test_a_kill_at_any_moment_of_a_load_leaves_whole_files_and_every_checkpoint(tmp_path):
    code = f"import sys, pathlib, {__name__} as t; "  # a process without threads, which can fork
    code += "t.load_with_a_kill_at_each_moment(pathlib.Path(sys.argv[1]))"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", ["log.csv.undone", "order.undone"])
@pytest.mark.parametrize("old", [b"\n2", b"\n1"])
def test_lines_that_were_changed_while_undone_are_refused(tmp_path, name, old):
    saved = two_branches(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, b"\n0", 1))
    before = contents(tmp_path)
    with pytest.raises(BridgeError, match=f"cannot be found in .*{name}"):
        Files(tmp_path, saved[1][0])
    assert contents(tmp_path) == before


def test_an_undone_file_that_is_deleted_begins_again(tmp_path):
    fork, abandoned, newest = two_branches(tmp_path)
    for name in "log.csv.undone", "order.undone":
        (tmp_path / name).unlink()
    assert_all_load(tmp_path, [fork, newest])
    with pytest.raises(BridgeError, match="cannot be found"):
        Files(tmp_path, abandoned[0])


def go_to(path, position):
    with contextlib.closing(EpisodeLog(path)) as log:
        log.plan(position)()
        return log.position()


@pytest.mark.parametrize("name", CONTINUABLE)
def test_a_resaved_log_follows_a_checkpoint_unless_it_was_sorted(tmp_path, name):
    path, positions = tmp_path / "log.csv", []
    with contextlib.closing(EpisodeLog(path)) as log:
        for step, slot, _, reward, length in EPISODES:
            log.write([(step, slot, reward, length)])
            positions.append(log.position())
    path.write_bytes(CONTINUABLE[name].encode())
    go_to(path, positions[2])
    if name == "sorted by return":
        with pytest.raises(BridgeError, match="Sort it by step"):
            go_to(path, positions[0])
    else:
        for count in 1, 3, 2:
            go_to(path, positions[count - 1])
            assert read_log(path).episodes == EPISODES[:count]


@posix
def test_a_log_that_is_edited_while_the_envs_are_restored_follows_in_its_copy(tmp_path):
    fork, _, newest = two_branches(tmp_path)
    with contextlib.closing(EpisodeLog(tmp_path / "log.csv")) as log:
        move = log.plan(fork[0][0])
        log.path.write_text("edited")
        move()
        assert log.path.read_bytes() == fork[1][0]
        log.plan(newest[0][0])()
    assert (log.path.read_bytes(), (tmp_path / "log.csv").read_text()) == (newest[1][0], "edited")


def test_a_position_of_the_first_release_takes_the_log_back(tmp_path, caplog):
    (path := tmp_path / "log.csv").write_text(SAMPLE)
    stored = [msgspec.msgpack.encode([0, episodes]) for episodes in ({0: 1, 1: 1}, {0: 2, 1: 1})]
    older, newer = (msgspec.msgpack.decode(each, type=LogPosition) for each in stored)
    go_to(path, older)
    assert (log_rows(path), log_rows(f"{path}.undone")) == (EPISODES[:2], EPISODES[2:])
    assert "lacks" not in caplog.text
    assert go_to(path, newer).episodes == {0: 2, 1: 1} and "lacks episodes" in caplog.text


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_log_is_continued_and_follows_checkpoints_in_flat_memory(tmp_path):
    def peak(count):
        path, reward = tmp_path / f"{count}.csv", f"{1e100:.6f}"  # long rows, to be quick
        path.write_text(f"{HEADER}1,0,1,0.500000,1\n")
        older = go_to(path, LogPosition(0, {0: 1}))
        with path.open("a") as file:
            file.writelines(f"{n},0,{n},{reward},1\n" for n in range(2, count + 1))
        whole, newest = path.read_bytes(), go_to(path, LogPosition(0, {0: count}))
        used = peak_memory(lambda: (go_to(path, older), go_to(path, newest)))
        assert path.read_bytes() == whole
        return used

    assert peak(32_000) < peak(8000) + (200 << 10)  # the logs have 4 MB and 1 MB


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/thread-self/io")
def test_saving_does_not_read_the_log(tmp_path):
    def bytes_read():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    with contextlib.closing(EpisodeLog(tmp_path / "log.csv")) as log:
        log.write([(step, 0, 0.5, 1) for step in range(1, 10_000)])
        before = bytes_read()
        assert log.position().tally.rows == 9999 and bytes_read() - before < 4096


@pytest.mark.parametrize(("start", "cause"), [("", "not an episode log"), (SAMPLE, "line 5 has")])
def test_an_unrelated_file_of_3_gb_is_refused_from_its_beginning(tmp_path, start, cause):
    (path := tmp_path / "disk.img").write_text(start)
    os.truncate(path, 3 << 30)

    def refuse():
        with pytest.raises(BridgeError, match=cause):
            EpisodeLog(path)

    assert peak_memory(refuse) < 32 << 20 and path.stat().st_size == 3 << 30
    path.unlink()
