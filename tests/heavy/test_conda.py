"""conda-forge's Python, as the trainer and as the client."""

import sys

import pytest

from tests.heavy.pythons import passed_checks, run_python
from tests.helpers.support import ROOT

CONDA = ROOT / ".venv-conda" / "bin" / "python"

pytestmark = pytest.mark.timeout(600)


def test_local_shares_memory():
    script = """if True:
        from stepwire import BridgeServer
        from stepwire.launch import Local

        with BridgeServer(2, launcher=Local("tests.heavy.stack:Walk")) as server:
            server.reset(0)
            print(*server.addresses, "memfd:stepwire" in open("/proc/self/maps").read())
    """
    address, mapped = run_python(CONDA, "-c", script).split()
    assert (address[:6], mapped) == ("shm://", "True")


@pytest.mark.parametrize(
    ("trainer", "client"), [(CONDA, CONDA), (CONDA, sys.executable), (sys.executable, CONDA)]
)
def test_every_link_gives_the_in_process_results(trainer, client):
    assert passed_checks(trainer, client, "vector,calls") == ["vector", "calls"]
