"""All that the library says goes through its logger."""

import sys

import pytest

TRAINER = """
import logging, sys
from stepwire import BridgeServer, BridgeTimeout

if sys.argv[1]:
    logging.getLogger("stepwire").setLevel(sys.argv[1])
with BridgeServer(1, port=0, timeout=0) as server:
    try:
        server.wait()
    except BridgeTimeout:
        pass
"""


@pytest.mark.parametrize(("level", "is_shown"), [("", True), ("ERROR", False)])
def test_the_logger_s_level_decides_whether_waiting_is_shown(spawn, level, is_shown):
    process = spawn(sys.executable, "-c", TRAINER, level)
    output = process.stdout.read()
    assert process.wait() == 0
    assert output.startswith("Waiting for clients at ws://") if is_shown else not output
