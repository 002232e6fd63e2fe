"""The file: never overwritten, whole after a kill, and in step with checkpoints."""

import gzip
import sys
from functools import partial

import msgspec
import pytest
from gymnasium import spaces

from stepwire import BridgeError, BridgeServer, Recording, Unsupported
from stepwire.launch import Local
from tests.helpers import plugrl_client
from tests.helpers.faults import Ageing, Course, Walk
from tests.helpers.recorded import Diary, assert_lived, bridge, diff, drive, in_process, record
from tests.helpers.support import log_rows

saving = partial(bridge, checkpoints=True)


def test_a_file_is_never_overwritten(tmp_path):
    before = record(path := tmp_path / "new folder" / "run.rec").read_bytes()
    with pytest.raises(BridgeError, match="exists, and a run never overwrites one"):
        bridge(path)
    with saving(path) as server:  # which might yet load a checkpoint
        server.call("set", "gain", [2] * 4)
        with pytest.raises(BridgeError, match="exists, and a run never overwrites one"):
            server.reset()
    assert path.read_bytes() == before


def test_a_run_that_never_began_does_not_stand_in_the_way(tmp_path):
    with bridge(path := tmp_path / "run.rec") as server:
        server.call("get", "gain")
        with pytest.raises(BridgeError, match="Another run is writing"):
            bridge(path)
    assert list(Recording(record(path)).episodes())


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(BridgeError, match=r"Cannot write the recording.*folder"):
        bridge(tmp_path)
    with pytest.raises(TypeError, match="recording must be a path"):
        bridge(True)


def test_plugrl_clients_are_refused_at_the_start(tmp_path):
    plugrl = {"port": 0, "action_space": spaces.Box(-1, 1, (2,)), "state_keys": "t"}
    with BridgeServer(1, recording=tmp_path / "run.rec", **plugrl) as server:
        plugrl_client.start_client(server.bound_port, plugrl_client.Probe(0))
        with pytest.raises(Unsupported, match=r"A recording needs envs that can be seeded.*PlugRL"):
            server.wait()


TRAINER = """
import os, resource, signal, sys
from stepwire import BridgeError
from tests.helpers.recorded import bridge, drive
server = bridge(sys.argv[1])
server.reset(3)
drive(server, 30)
"""


def test_a_killed_trainer_loses_no_step(tmp_path, spawn, capsys):
    path = tmp_path / "killed.rec"
    assert spawn(sys.executable, "-c", TRAINER + "os.kill(os.getpid(), 9)", path).wait() == -9
    assert diff(path, record(tmp_path / "whole.rec"), capsys) is None


def test_a_full_disk_stops_the_run_and_leaves_whole_steps(tmp_path, spawn, capsys):
    fill = """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 50, -1))
drive(server, 1)
"""
    trainer = spawn(sys.executable, "-c", TRAINER + fill, path := tmp_path / "full.rec")
    assert "Cannot write to the recording" in trainer.stdout.read()
    assert not Recording(path).torn
    assert diff(path, record(tmp_path / "whole.rec"), capsys) is None


@pytest.mark.parametrize("padding", [b"", bytes(5000)])
def test_a_torn_file_is_read_up_to_its_last_whole_step(tmp_path, caplog, capsys, padding):
    make = partial(Walk, ends=0)
    shorter, longer = (record(tmp_path / f"{steps}.rec", make, steps) for steps in (5, 6))
    start, data, torn = shorter.stat().st_size, longer.read_bytes(), tmp_path / "torn.rec"
    for size in range(start + 1, len(data) - 20, 7):
        caplog.clear()
        torn.write_bytes(data[:size] + padding)
        assert Recording(torn).torn
        assert "read up to its last whole step" in caplog.text
        assert diff(torn, shorter, capsys) is None


def test_any_changed_byte_is_noticed(tmp_path):
    data, path = record(tmp_path / "run.rec", steps=3).read_bytes(), tmp_path / "bad.rec"
    for at in range(0, len(data) - 400, 11):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :])
        with pytest.raises(BridgeError, match=r"is damaged at byte|is not a recording"):
            Recording(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.replace(b"recording 1", b"recording 2", 1), "version 2.*upgrade"),
        (lambda data: b"step,slot,episode,return,length\n", "is not a recording"),
        (gzip.compress, "may have been compressed"),
        (lambda data: data.replace(b"\n", b"\r\n"), "copied as text"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:40], "before its first step"),
    ],
)
def test_other_files_get_a_clear_error(tmp_path, change, words):
    path = record(tmp_path / "run.rec", steps=1)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(BridgeError, match=words):
        Recording(path)


def test_episodes_have_the_numbers_of_a_log_that_is_continued(tmp_path):
    for name in "ab":
        path = record(tmp_path / name, episode_log=tmp_path / "log.csv")
    numbers = [(each.slot, each.number) for each in Recording(path).episodes()]
    assert numbers == [row[1:3] for row in log_rows(tmp_path / "log.csv")][-len(numbers) :]


def checkpoints_of(path, make=Ageing, **options):
    """At steps 10, 20 and 30."""
    with saving(path, make, **options) as server:
        server.reset(3)
        return {n: drive(server, 10, n - 9) or server.state_dict() for n in (10, 20, 30)}


def resume(path, state, first, steps, make=Ageing, **options):
    with saving(path, make, **options) as server:
        server.call("get", "gain")
        server.load_state_dict(state)
        drive(server, steps, first)
        return server.state_dict()


def test_it_follows_checkpoints_back_and_forth_and_loses_nothing(tmp_path, capsys):
    path, log = tmp_path / "run.rec", {"episode_log": tmp_path / "log.csv"}
    states, whole = checkpoints_of(path, **log), record(tmp_path / "whole.rec", Ageing, 40)
    before = path.read_bytes()
    path.write_bytes(before + b"\2\xff")  # as a kill may leave it

    astray = resume(path, states[10], 500, 5, clients=1, **log)
    assert diff(path, whole, capsys) == (11, 0, "action")
    resume(path, states[30], 31, 10, clients=4, **log)
    assert diff(path, whole, capsys) is None
    assert_lived(Recording(path).replay(Ageing), in_process(Ageing, 4, 40))

    resume(path, astray, 505, 20, **log)
    assert diff(path, whole, capsys) == (11, 0, "action")
    lived = sorted(each.episode[:3] for each in Recording(path).replay(Ageing))
    assert lived == [row[:3] for row in log_rows(log["episode_log"])]
    assert path.read_bytes().startswith(before)


def test_a_checkpoint_of_another_run_changes_nothing(tmp_path):
    states, path = checkpoints_of(tmp_path / "a.rec"), record(tmp_path / "b.rec", Ageing, seed=4)
    before = path.read_bytes()
    with pytest.raises(BridgeError, match="does not hold the steps of the checkpoint's run"):
        resume(path, states[10], 11, 1)
    assert path.read_bytes() == before


@pytest.mark.parametrize("first_path", [None, "first.rec"])
def test_a_new_recording_begins_at_the_checkpoint(tmp_path, caplog, capsys, first_path):
    log, path = {"episode_log": tmp_path / "log.csv"}, tmp_path / "run.rec"
    state = checkpoints_of(first_path and tmp_path / first_path, Walk, **log)[20]
    assert ("recording" in msgspec.msgpack.decode(state["data"])) == bool(first_path)
    for _ in range(2):  # the second time, as if it had been killed before its next checkpoint
        resume(path, state, 21, 30, Walk, **log)
    assert "lacks the steps from before the checkpoint" in caplog.text
    later = [row for row in log_rows(log["episode_log"]) if row[0] - row[4] > 20]
    assert_lived(Recording(path).replay(Walk), in_process(Walk, 4, 50), len(later))
    assert diff(path, whole := record(tmp_path / "whole.rec", steps=50), capsys) == (0, 0, "length")
    resume(path, state, 500, 1, Walk)
    assert diff(path, whole, capsys) == (21, 0, "action")


def test_a_load_that_starts_new_episodes(tmp_path):
    diaries = [[] for _ in range(4)]
    factories = [lambda diary=diary: Diary(Course(), diary) for diary in diaries]
    with saving(tmp_path / "run.rec", factories) as server:
        server.reset(3)
        server.call("call", "promote", kwargs={"by": 2})
        drive(server, 20)
        state = server.state_dict()
    with saving(tmp_path / "run.rec", factories) as server:
        server.load_state_dict(state, envs="reset")
        drive(server, 20)
    assert_lived(Recording(tmp_path / "run.rec").replay(Course), diaries)


def test_a_notebook_s_cell_may_be_run_again_from_a_checkpoint(tmp_path, capsys):
    with saving(path := tmp_path / "run.rec") as older:
        older.reset(3)
        drive(older, 10)
        resume(path, older.state_dict(), 11, 20, Walk)
        with pytest.raises(BridgeError, match="taken over its recording"):
            drive(older, 1)
    assert diff(path, record(tmp_path / "whole.rec"), capsys) is None


def test_clients_take_no_fingerprints_and_the_global_generators_are_kept_once(tmp_path):
    path = tmp_path / "run.rec"
    with BridgeServer(1, launcher=Local(partial(Walk, ends=1)), recording=path) as server:
        server.reset(0)
        start = path.stat().st_size
        drive(server, 20)
        assert server._run.core.seats[0].last.fingerprints is None
    assert start > 5000
    assert path.stat().st_size - start < 20 * 1000
