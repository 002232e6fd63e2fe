"""A sweep on a warm host, and a host after many runs. `make soak-network` has the full sizes."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Remote
from tests.helpers.faults import assert_flat, footprint
from tests.helpers.hosts import DRIFT, Host, Twins
from tests.helpers.support import until

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("start", [pytest.param(1, id="short"), pytest.param(5, id="soak")])
def test_a_sweep_s_trials_run_side_by_side_on_envs_that_were_ready(closing, start):
    host = closing(Host(DRIFT, "--warm", 6, "--env-kwargs", f'{{"start": {start}}}'))

    def trial(size, gain):
        began = time.monotonic()
        with contextlib.closing(BridgeVectorEnv(size, launcher=Remote(host.address))) as envs:
            twins = Twins(envs)
            print(f"\n{size} envs were reset after {time.monotonic() - began:.2f} s", end="")
            twins.step(20)  # which would show an earlier trial's gain
            twins.set_attr("gain", gain)
            twins.step(200)
            return max(envs.get_attr("made_at")) < began

    with ThreadPoolExecutor(2) as pool:
        for sizes, gains in [((4, 2), (2.0, 3.0)), ((1, 3), (0.5, -1.0)), ((5, 1), (7.0, 0.0))]:
            until(lambda: host.status()["warm_ready"] == 6, 120)
            assert list(pool.map(trial, sizes, gains)) == [True, True]
        # Two that find too few ready still get the right results.
        assert False in list(pool.map(trial, (7, 1), (2.0, 3.0)))


@pytest.mark.parametrize("runs", [pytest.param(30, id="short"), pytest.param(200, id="soak")])
def test_a_host_stays_flat(closing, runs):
    host = closing(Host(DRIFT, "--warm", 1))

    def after(count):
        for index in range(count):
            envs = BridgeVectorEnv(1 + index % 3, launcher=Remote(host.address))
            with contextlib.closing(envs):
                Twins(envs).step(2)
        until(lambda: (now := host.status())["warm_ready"] and not now["runs"])
        # The template, and the warm client with its supervisor.
        until(lambda: len(host.family()) == 3)
        process = psutil.Process(host.process.pid)
        until(lambda: len(process.net_connections()) == 1)
        return [footprint(each.pid) for each in (process, *process.children())], footprint()

    (before, ours), (later, ours_later) = after(10), after(runs)
    for who, *figures in zip(("the host", "its template"), before, later, strict=True):
        assert_flat(who, *figures)
    assert ours_later[1:] == ours[1:]
