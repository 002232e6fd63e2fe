import contextlib
import sys

import pytest

from tests.helpers.hosts import DRIFT, Host
from tests.helpers.support import until

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]


@pytest.fixture(scope="session")
def shared_host():
    allowed = [f"--allow-kwarg={name}" for name in ("size", "label", "fail")]
    with contextlib.closing(Host(DRIFT, "--max-envs", 8, *allowed)) as host:
        yield host


@pytest.fixture
def host(shared_host):
    """One that other tests have used, and whose room is all free."""
    until(lambda: not shared_host.status()["runs"])
    return shared_host
