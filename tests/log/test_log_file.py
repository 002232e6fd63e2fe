"""The episode log as a file: its format, continuing it, its faults, and reading resaved copies."""

import math
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire._errors import BridgeError
from stepwire._records import log_reader
from stepwire._records.log_reader import read_log
from stepwire._records.log_writer import EpisodeLog

HEADER = "step,slot,episode,return,length\n"
SAMPLE = HEADER + "200,0,1,-1234.500000,200\n200,1,1,0.250000,200\n1400,0,2,7.000000,1200\n"
EPISODES = [(200, 0, 1, -1234.5, 200), (200, 1, 1, 0.25, 200), (1400, 0, 2, 7.0, 1200)]
GERMAN = SAMPLE.replace(",", ";").replace(".", ",")

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "episodes.csv"


@pytest.fixture
def spawn(path):
    """Runs code in another process, in which `log` is an open writer of `path`."""
    processes = []

    def start(code):
        prelude = (
            "import os, sys\nfrom stepwire._errors import BridgeError\n"
            "from stepwire._records.log_writer import EpisodeLog\nlog = EpisodeLog(sys.argv[1])\n"
        )
        command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(code), path]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def append(path, *rows):
    log = EpisodeLog(path)
    log.write(rows)
    log.close()


def test_rows_are_in_the_file_when_write_returns(tmp_path):
    log = EpisodeLog(tmp_path / "new" / "folders" / "episodes.csv")
    assert log.path.read_bytes() == HEADER.encode()
    log.write([(200, 0, -1234.5, 200), (200, 1, 0.25, 200)])
    log.write([(1400, 0, 7, 1200)])
    assert log.path.read_bytes() == SAMPLE.encode()
    assert read_log(log.path).episodes == EPISODES
    log.close()
    log.close()
    with pytest.raises(BridgeError, match="closed"):
        log.write([(1500, 0, 1.0, 100)])


def test_a_log_is_continued_with_its_counters(path):
    path.write_bytes(SAMPLE.encode())
    append(path, (5, 0, 1.0, 5), (5, 1, 2.0, 5), (5, 2, 3.0, 5))
    added = "1405,0,3,1.000000,5\n1405,1,2,2.000000,5\n1405,2,1,3.000000,5\n"
    assert path.read_text() == SAMPLE + added


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), max_size=5))
def test_any_return_survives_to_six_decimals(tmp_path_factory, returns):
    path = tmp_path_factory.mktemp("log") / "episodes.csv"
    returns = [*returns, math.nan, math.inf, -math.inf]
    append(path, *((1, slot, value, 1) for slot, value in enumerate(returns)))
    resaved = path.with_name("resaved.csv")
    resaved.write_text(path.read_text().replace(",", ";").replace(".", ","))
    for file in (path, resaved):
        read = [episode.reward for episode in read_log(file).episodes]
        assert read == pytest.approx(returns, rel=0, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_log_cut_at_any_byte_keeps_its_whole_rows_and_gains_no_wrong_one(
    tmp_path, caplog, newline
):
    data = SAMPLE.replace("\n", newline).encode()
    for size in range(len(data) + 1):
        path = tmp_path / f"{size}.csv"
        path.write_bytes(data[:size])
        lines = data[:size].splitlines()[1:]
        whole = [line for line in lines if line in data.splitlines()]
        expected = EPISODES[: len(whole)]
        assert read_log(path).episodes == expected

        caplog.clear()
        append(path, (3, 9, 1.0, 3))
        last_step = expected[-1][0] if expected else 0
        assert read_log(path).episodes == [*expected, (last_step + 3, 9, 1, 1.0, 3)]
        assert path.read_text().count("step") == 1
        if lines == whole:
            assert not caplog.records
        else:
            assert f"'{lines[-1].decode()}'" in caplog.text
            assert (tmp_path / f"{size}.csv.torn").read_bytes() == lines[-1] + b"\n"


def test_the_zeros_that_a_power_cut_leaves_are_set_aside(path, caplog):
    path.write_bytes(SAMPLE.encode() + bytes(4096))
    append(path, (5, 0, 1.0, 5))
    assert path.read_text() == SAMPLE + "1405,0,3,1.000000,5\n"
    assert "cut short" in caplog.text
    assert "\0" not in caplog.text


def test_a_second_writer_in_this_process_is_refused_until_the_first_closes(path):
    first = EpisodeLog(path)
    for _ in range(2):  # a refusal must not release the first writer's lock
        with pytest.raises(BridgeError, match="Another run is writing"):
            EpisodeLog(path)
    first.close()
    append(path, (1, 0, 1.0, 1))
    assert len(read_log(path).episodes) == 1


def test_a_killed_writer_loses_no_row_and_frees_the_log(path, spawn):
    writer = spawn("""
        for step in range(1, 10**9):
            log.write([(step, 0, 0.5, 1), (step, 1, 1.5, 1)])
            if step == 500:
                print("written")
    """)
    assert writer.stdout.readline() == "written\n"
    with pytest.raises(BridgeError, match="Another run is writing"):
        EpisodeLog(path)
    assert len(read_log(path).episodes) >= 1000
    writer.kill()
    writer.wait()
    append(path, (1, 0, 0.5, 1))
    first_slot = [episode for episode in read_log(path).episodes if episode.slot == 0]
    assert len(first_slot) > 500
    assert first_slot == [(n, 0, n, 0.5, 1) for n in range(1, len(first_slot) + 1)]


@posix
def test_a_forked_child_neither_frees_the_lock_nor_keeps_it(path, spawn):
    writer = spawn("""
        if os.fork() == 0:
            log.close()
            print("closed in the child")
        elif os.fork() == 0:
            print("alive")
        sys.stdin.read()
    """)
    assert all(writer.stdout.readline() for _ in range(2))
    with pytest.raises(BridgeError, match="Another run is writing"):
        EpisodeLog(path)
    writer.kill()
    assert writer.wait() == -signal.SIGKILL
    append(path, (1, 0, 1.0, 1))


@posix
def test_close_frees_the_lock_while_a_child_holds_the_descriptor(path):
    log = EpisodeLog(path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[log._file.fileno()]):
        log.close()
        append(path, (1, 0, 1.0, 1))
    assert len(read_log(path).episodes) == 1


# Room for the header, the first row and half of the second.
FILL_THE_DISK = """
    import resource
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (70, limits[1]))
    for rows in [(200, 0, -1234.5, 200), (200, 1, 0.25, 200)], [(1400, 0, 7.0, 1200)]:
        try:
            log.write(rows)
        except BridgeError as error:
            print(error)
"""


@posix
def test_a_full_disk_tears_no_row_and_reports_the_unwritten_ones(path, spawn):
    out, err = spawn(FILL_THE_DISK + "    log.close()").communicate(timeout=60)
    lines = SAMPLE.splitlines(keepends=True)
    assert path.read_text() == "".join(lines[:2])
    assert out.count("Make room") == 2
    assert out.endswith("".join(lines[2:]))
    assert err.endswith("Append these rows to it:\n" + "".join(lines[2:]))


@posix
@pytest.mark.parametrize("then", ["log.close()", "log.write([])"])
def test_unwritten_rows_follow_once_the_disk_has_room(path, spawn, then):
    code = f"{FILL_THE_DISK}    resource.setrlimit(resource.RLIMIT_FSIZE, limits); {then}"
    out, err = spawn(code).communicate(timeout=60)
    assert (out.count("Make room"), err) == (2, "")
    assert path.read_text() == SAMPLE


@posix
def test_a_log_that_an_editor_replaces_in_mid_run_continues_in_a_copy(path, caplog):
    log = EpisodeLog(path)
    log.write([(200, 0, -1234.5, 200)])
    path.with_name("saved").write_text("edited")
    path.with_name("saved").replace(path)
    log.write([(200, 1, 0.25, 200)])
    log.write([(1400, 0, 7.0, 1200)])
    log.close()
    assert (path.read_text(), log.path.read_text()) == ("edited", SAMPLE)
    assert len(caplog.records) == 1
    assert str(log.path) in caplog.text


# Enough rows that the log's spare copy moves from memory to a temporary file.
LONG = "log.write([(step, 0, 0.5, 1) for step in range(1, 20_001)]); log.write([(20_001, 0, 0, 1)])"


@posix
def test_a_long_log_is_rescued_whole_after_a_fork_has_exited(path, spawn):
    out, err = spawn(f"""
        {LONG}
        if os.fork() == 0:
            sys.exit()
        os.wait()
        log.write([(20_002, 0, 0, 1)])
        print(log.path)
        os.remove(log.path)
        log.close()
        print(log.path)
    """).communicate(timeout=60)
    first, rescued = out.splitlines()
    assert (first, err.count("\n")) == (str(path), 1)
    assert [row.step for row in read_log(rescued).episodes] == list(range(1, 20_003))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_goes_on_when_its_spare_copy_has_no_room(path, spawn):
    out, err = spawn(f"""
        import tempfile
        tempfile.TemporaryFile = lambda **options: open("/dev/full", "w+b")
        {LONG}
        log.close()
    """).communicate(timeout=60)
    assert (out, err.count("\n")) == ("", 1)
    assert "No space left" in err and "TMPDIR" in err
    assert [row.step for row in read_log(path).episodes] == list(range(1, 20_002))


@pytest.mark.parametrize("name", [".", "file/episodes.csv", "x" * 300])
def test_an_unwritable_path_says_what_to_do(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(BridgeError, match=r"Cannot write the episode log .*Give episode_log"):
        EpisodeLog(tmp_path / name)


def reordered(text, order):
    rows = (line.split(",") for line in text.splitlines())
    return "".join(",".join(row[i] for i in order) + "\n" for row in rows)


CONTINUABLE = {
    "bom and crlf": "\ufeff" + SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "letter case": SAMPLE.upper(),
    "title and empty rows": "Run 7: return by step,,,,\n\n" + SAMPLE.replace("\n", "\n,,,,\n"),
    "quoted": '"' + SAMPLE.replace(",", '","').replace("\n", '"\n"')[:-1],
    "padded": SAMPLE.replace(",", " , "),
    "thousands": SAMPLE.replace("1400", '"1,400"').replace("-1234.500000", '"(1,234.50)"'),
    "counts with decimals": SAMPLE.replace("200\n", "200.00\n"),
    "scientific": SAMPLE.replace("-1234.500000", "\u22121.2345E+03"),
    "sorted by return": "".join(SAMPLE.splitlines(keepends=True)[i] for i in (0, 3, 2, 1)),
    "fenced": f"```csv\n{SAMPLE}```\n",
}
READ_ONLY = {
    "semicolons": (GERMAN.encode(), "semicolons"),
    "no last line end": (GERMAN.rstrip().encode(), "semicolons"),
    "dots for thousands": (GERMAN.replace("1400", "1.400").encode(), "semicolons"),
    "cp1252": (("L\xe4ufe\n" + GERMAN.replace("1400", "1\xa0400")).encode("cp1252"), "semicolons"),
    "tabs": (SAMPLE.replace(",", "\t").encode(), "tabs"),
    "utf-16": (SAMPLE.encode("utf-16"), "UTF-16"),
    "moved": (reordered(SAMPLE, (4, 3, 2, 1, 0)).encode(), "added or moved"),
    "added": (SAMPLE.replace("\n", ",note\n").encode(), "added or moved"),
    "decimal commas": (
        (HEADER + '200,0,1,"-1234,5",200\n200,1,1,"0,25",200\n1400,0,2,7,1200\n').encode(),
        "decimal commas",
    ),
}
UNREADABLE = {
    "other csv": ("r,l,t\n1,2,3\n", "not an episode log"),
    "one line": ("my notes", "not an episode log"),
    "workbook": ("PK\x03\x04\0\0", "save as CSV"),
    "missing column": (reordered(SAMPLE, range(4)), "no column named length"),
    "column twice": (reordered(SAMPLE, (0, 1, 2, 3, 4, 3)), "two columns named return"),
    "joined logs": (SAMPLE * 2, "line 5 repeats the header"),
    "short row": (SAMPLE.replace(",0.250000", ""), "line 3 has 4 cell"),
    "bare decimal comma": (SAMPLE.replace("0.25", "0,25"), "line 3 has 6 cell"),
    "text": (SAMPLE.replace("0.250000", "\x1b[2Jx"), r"line 3 has '\\x1b\[2Jx' as its return"),
    "empty cell": (SAMPLE.replace("0.250000", ""), "line 3 has '' as its return"),
    "fraction": (SAMPLE.replace("1400", "1400.5"), "'1400.5' as its step"),
    "negative": (SAMPLE.replace("1400", "-1400"), "'-1400' as its step"),
    "huge": (SAMPLE.replace("1400", "9" * 400), "as its step"),
    "ambiguous": (HEADER.replace(",", ";") + "9;0;1;1.234;9\n", "'1.234'.*decimal or a thousands"),
    "mixed marks": (GERMAN.replace("0,25", "0.25"), "mixes number formats"),
    "point lost": (HEADER.replace(",", ";") + "9;0;1;-123.456.789;9\n", "taken the decimal point"),
}


@pytest.mark.parametrize("text", CONTINUABLE.values(), ids=CONTINUABLE)
def test_a_resaved_log_is_continued_where_new_rows_fit(path, text):
    path.write_bytes(text.encode())
    append(path, (5, 0, -1.5, 5))
    assert path.read_bytes().startswith(text.encode())
    assert sorted(read_log(path).episodes) == [*EPISODES, (1405, 0, 3, -1.5, 5)]


@pytest.mark.parametrize(("data", "cause"), READ_ONLY.values(), ids=READ_ONLY)
def test_a_log_in_another_layout_is_read_but_not_continued(path, data, cause):
    path.write_bytes(data)
    assert read_log(path).episodes == EPISODES
    with pytest.raises(BridgeError, match=f"Cannot continue.*{cause}"):
        EpisodeLog(path)
    assert path.read_bytes() == data


def test_it_does_not_matter_where_the_reader_s_blocks_end(path, monkeypatch):
    noted = SAMPLE.replace("\n", ',"a\nnote"\n').replace('"a\nnote"', "note", 1)
    samples = [text.encode() for text in (noted, *CONTINUABLE.values())]
    for size in range(48, 80):
        monkeypatch.setattr(log_reader, "_BLOCK", size)
        for data in samples + [data for data, _ in READ_ONLY.values()]:
            path.write_bytes(data)
            assert sorted(read_log(path).episodes) == EPISODES
        path.write_bytes((SAMPLE + "1500,0,3,1.5,100\r\n" * 5 + '1600,0,4,"1,5",100\n').encode())
        with pytest.raises(BridgeError, match=r"mixes number formats: line 2 has .* line 10 has"):
            read_log(path)


@posix
def test_a_log_is_read_from_a_pipe():
    source, sink = os.pipe()
    with open(source), open(sink, "w") as file:
        file.write(SAMPLE)
        file.close()
        assert read_log(f"/dev/fd/{source}").episodes == EPISODES


@pytest.mark.parametrize(("text", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_file_is_refused_with_the_cause_and_left_alone(path, text, cause):
    path.write_bytes(text.encode())
    for use in (read_log, EpisodeLog, EpisodeLog):  # a refusal leaves no lock behind
        with pytest.raises(BridgeError, match=cause):
            use(path)
    assert path.read_bytes() == text.encode()
