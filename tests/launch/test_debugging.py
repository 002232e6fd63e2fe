"""An env is debugged where it runs: its log records, its breakpoints and its coverage."""

import json
import logging
import os
import subprocess
import sys

import pytest

from stepwire import BridgeServer
from stepwire.launch import Local
from tests.helpers.support import NO_WAIT_NOTICES, client_environment

START_METHODS = [None, "fork"] if sys.platform == "linux" else [None]

CHATTY = """
import logging, numpy
from tests.helpers.envs import Counter

log = logging.getLogger("chatty")
log.addHandler(logging.FileHandler(__file__ + ".log", "w"))  # in the trainer, and in each client

class Chatty(Counter):
    def step(self, action):
        log.debug("too quiet")
        log.info("took %s", action, extra={"level_id": numpy.int8(7)})
        try:
            1 / 0
        except ZeroDivisionError:
            log.exception("100% wrong")
        return super().step(action)
"""


@pytest.mark.parametrize("start_method", START_METHODS)
def test_records_reach_each_of_the_trainer_s_handlers_once_before_the_step_returns(
    write, caplog, tmp_path, start_method
):
    write(chatty=CHATTY)
    chatty = __import__("chatty")
    caplog.set_level(logging.INFO, "chatty")
    chatty.log.handlers[0].stream.write("the trainer's line\n")
    chatty.log.handlers[0].flush()
    with BridgeServer(2, launcher=Local(chatty.Chatty, 2, start_method=start_method)) as server:
        server.reset()
        server.step([[1.0], [1.0]])
        records = sorted((r for r in caplog.records if r.name == "chatty"), key=lambda r: r.levelno)
        assert [r.getMessage() for r in records] == ["took [1.]"] * 2 + ["100% wrong"] * 2
        assert (records[0].level_id, records[0].funcName) == (7, "step")
        assert caplog.text.count("ZeroDivisionError: division by zero") == 2
        written = (tmp_path / "chatty.py.log").read_text()
        assert written.startswith("the trainer's line") and written.count("took") == 2
    chatty.log.handlers.pop().close()


def test_an_env_s_own_basic_config_works_and_a_warning_without_a_handler_is_shown(spawn, tmp_path):
    program = """if True:
        import logging
        from stepwire import BridgeServer
        from stepwire.launch import Local
        from tests.helpers.envs import Counter

        def make():
            logging.getLogger("env").warning("first")
            logging.basicConfig(filename="own.log")
            logging.getLogger("env").warning("second")
            return Counter()

        BridgeServer(1, launcher=Local(make)).wait()
    """
    trainer = spawn(sys.executable, "-c", NO_WAIT_NOTICES + program, cwd=tmp_path)
    assert trainer.stdout.read() == "first\n"
    assert (tmp_path / "own.log").read_text() == "WARNING:env:second\n"


STOPPING = """
import os, sys
from stepwire import BridgeServer
from stepwire.launch import Local
from tests.helpers.envs import Counter

class Stopping(Counter):
    def reset(self, **arguments):
        import pdb  # now, while no short timeout is running
        return super().reset(**arguments)

    def step(self, action):
        answer = 6 * int(action[0])
        breakpoint()
        return super().step(action)

launcher = Local(Stopping, 2, start_method=eval(sys.argv[1]))
with BridgeServer(2, launcher=launcher) as server:
    server.reset()
    server._run.options["step_timeout"] = server._run.options["timeout"] = 2.0
    print("stepped", server.step([[7], [8]]).observations.tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a terminal")
@pytest.mark.parametrize("start_method", START_METHODS)
def test_breakpoints_take_turns_at_the_trainer_s_terminal_and_no_timeout_runs(start_method):
    import fcntl
    import pty
    import termios

    def read_until(text):
        shown = ""
        while text not in shown:
            shown += os.read(keyboard, 4096).decode()
        return shown

    def own_the_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = sys.executable, "-c", STOPPING, repr(start_method)
    trainer = subprocess.Popen(
        command, env=client_environment(), preexec_fn=own_the_terminal, **streams
    )
    os.close(terminal)
    try:
        answers = set()
        for pause in (2.5, 0):  # longer than both timeouts
            assert read_until("(Pdb) ").count("(Pdb) ") == 1
            os.write(
                keyboard, f"import time; time.sleep({pause}); print(f'={{answer}}=')\n".encode()
            )
            answers.add(read_until("(Pdb) ").split("=")[-2])
            os.write(keyboard, b"continue\n")
        assert answers == {"42", "48"}
        read_until("stepped [[1.0], [1.0]]")
        assert trainer.wait() == 0
    finally:
        trainer.kill()
        os.close(keyboard)


MEASURED = """\
from tests.helpers.envs import Counter

class Measured(Counter):
    def step(self, action):
        if action[0] > 5:
            self.never = True
        return super().step(action)
"""
TRAIN = """
import sys, measured
from stepwire import BridgeServer
from stepwire.launch import Local

server = BridgeServer(2, launcher=Local(measured.Measured, 2, start_method=sys.argv[1] or None))
server.reset(), server.step([[0], [0]])
if sys.argv[2] == "close":
    server.close()
"""


@pytest.mark.parametrize(
    ("start_method", "ending"), [(None, "exit"), *((each, "close") for each in START_METHODS)]
)
def test_coverage_run_counts_the_lines_that_only_clients_ran(spawn, tmp_path, start_method, ending):
    pytest.importorskip("coverage")
    (tmp_path / "measured.py").write_text(MEASURED)
    (tmp_path / "train.py").write_text(TRAIN)
    for words in (
        ["run", "--branch", "--source=.", "train.py", start_method or "", ending],
        ["json"],
    ):
        command = spawn(sys.executable, "-m", "coverage", *words, cwd=tmp_path)
        output = command.stdout.read()
        assert command.wait() == 0 and "Warning" not in output, output
    report = json.loads((tmp_path / "coverage.json").read_text())["files"]["measured.py"]
    assert (report["missing_lines"], report["missing_branches"]) == ([6], [[5, 6]])
