"""Python 3.13 and conda-forge's 3.14, each as the trainer and as the client."""

import sys

import pytest

from tests.heavy.pythons import passed_checks, run_python
from tests.helpers.support import ROOT

PYTHONS = {
    "main": sys.executable,
    "3.13": ROOT / ".venv-3.13" / "bin" / "python",
    "3.14": ROOT / ".venv-conda" / "bin" / "python",
}

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("version", ["3.13", "3.14"])
def test_local_shares_memory(version):
    script = """if True:
        import platform
        from stepwire import BridgeServer
        from stepwire.launch import Local

        with BridgeServer(2, launcher=Local("tests.heavy.stack:Walk", 1)) as server:
            server.reset(0)
            mapped = "memfd:stepwire" in open("/proc/self/maps").read()
            print(platform.python_version(), *server.addresses, mapped)
    """
    its_version, address, mapped = run_python(PYTHONS[version], "-c", script).split()
    assert (its_version[:4], address[:6], mapped) == (version, "shm://", "True")


@pytest.mark.parametrize(
    ("trainer", "client", "checks"),
    [
        ("3.13", "3.14", "local,vector,masks,calls"),
        ("3.14", "3.13", "local,vector,masks,calls"),
        ("3.14", "main", "vector"),
        ("main", "3.14", "vector,replaced"),
    ],
)
def test_every_link_gives_the_in_process_results(trainer, client, checks):
    assert passed_checks(PYTHONS[trainer], PYTHONS[client], checks) == checks.split(",")
