"""Python for Windows under Wine, as the trainer and as the client. Run by `make test-wine`."""

import re
import sys

import pytest

from stepwire import BridgeServer
from tests.heavy.pythons import passed_checks, run_python
from tests.heavy.stack import client_of
from tests.helpers.support import ROOT, address

WINDOWS = ROOT / "tests" / "heavy" / "wine-python.sh"

pytestmark = pytest.mark.timeout(900)


def test_windows_alone_gives_the_in_process_results():
    checks = "local,vector,masks,replaced,modes,single,calls,batched"
    output = run_python(WINDOWS, "-m", "tests.heavy.stack", checks)
    assert re.findall(r"(\w+) passed", output) == checks.split(",")


def test_a_linux_trainer_is_served_by_a_windows_client():
    checks = "vector,replaced"
    assert passed_checks(sys.executable, WINDOWS, checks, "tcp,ws") == checks.split(",")


TRAINER = """
import sys
from tests.heavy.stack import *

with BridgeServer(2, listen=address(sys.argv[1]), verify=True, timeout=120) as server:
    print(*server.addresses, flush=True)
    env = BridgeVectorEnv(server, autoreset_mode=OWN_MODE)
    assert_same(plain(rollout(env)), plain(rollout(in_step())))
"""


@pytest.mark.parametrize("link", ["tcp", "ws"])
def test_a_windows_trainer_is_served_by_a_linux_client(spawn, client, link):
    trainer = spawn(WINDOWS, "-c", TRAINER, link, cwd=ROOT)
    served = client("tests.heavy.stack:Walk", trainer.stdout.readline().strip(), "--num-envs", 2)
    assert trainer.wait() == 0, trainer.stdout.read()
    assert served.wait() == 0, served.stdout.read()


def test_the_trainer_is_warned_of_the_client_s_platform(caplog):
    with (
        BridgeServer(1, listen=address("tcp"), verify=True) as server,
        client_of(server, WINDOWS, "Walk"),
    ):
        assert "has platform Windows AMD64 where the trainer has Linux" in caplog.text
