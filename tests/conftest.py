import contextlib
import gc
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers.support import LINKS, STEPWIRE, client_environment

# A shell's background job ignores Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Networks this small are quicker on one thread, and tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
for name in [name for name in os.environ if name.startswith(("STEPWIRE_", "PLUGRL_"))]:
    if name != "STEPWIRE_ISOLATED":
        del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


frozen_modules = 0


def pytest_runtest_logstart():
    """Searching all that has been imported for garbage would stop every thread for 0.5 s."""
    global frozen_modules
    if len(sys.modules) > frozen_modules + 100:
        gc.collect()
        gc.freeze()
        frozen_modules = len(sys.modules)


@pytest.fixture(params=LINKS)
def link(request):
    return request.param


@pytest.fixture
def closing():
    """`closing(thing)` returns the thing, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def spawn():
    """`spawn(*command, **variables)` starts a process, which is killed after the test.

    Its output, both streams, is text on `.stdout`. With `stderr=None` that has only what it prints,
    and so none of the notices of a wait that a busy machine brings about.
    """
    processes = []

    def start(*command, cwd=None, stderr=subprocess.STDOUT, **variables):
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=client_environment(**variables),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def client(spawn):
    """`client(env, address, *flags, **variables)` runs `stepwire client`."""
    return lambda env, address, *flags, **variables: spawn(
        *STEPWIRE, "client", env, "--connect", address, *flags, **variables
    )
