"""step_timeout and on_env_error: a simulator that hangs or raises need not end the run."""

import threading
from functools import partial

import numpy as np
import psutil
import pytest

from stepwire import ClientLost, Unsupported
from stepwire.launch import Local
from tests.helpers.faults import Client, Walk, each_client, time_the_next_hang
from tests.helpers.raw import RawClient
from tests.helpers.support import assert_same, log_rows, pids, until

STILL = np.zeros((1, 2), np.float32)


class Hanging(Walk):
    """Hangs in the step that finds the file `trap`."""

    def __init__(self, trap):
        super().__init__()
        self.trap = trap

    def step(self, action):
        if self.trap.exists():
            self.trap.unlink()
            threading.Event().wait()
        return super().step(action)


def test_a_launched_client_that_hangs_is_killed_and_replayed(replaying, tmp_path, caplog):
    server = replaying(1, launcher=Local(partial(Hanging, tmp_path / "trap")))
    local = Walk()
    server.reset(0), local.reset(seed=0)
    (hung,) = pids(server)
    for turn in range(30):
        if turn == 20:
            (tmp_path / "trap").touch()
            time_the_next_hang(server, 2)
        observation, _, *flags, _ = local.step(STILL[0])
        assert_same(
            server.step(STILL).observations[0], local.reset()[0] if any(flags) else observation
        )
    assert "longer than 2 s over a request (step_timeout)" in caplog.text
    until(lambda: not psutil.pid_exists(hung))


def stalling(stalls, release):
    class Stalling(Walk):
        def step(self, action):
            if stalls:
                stalls.pop()
                release.wait(60)
            return super().step(action)

    return partial(Stalling, ends=0)


def test_a_hang_is_a_loss_so_by_default_it_stops_the_run(replaying):
    server = replaying(1, on_client_lost="raise", step_timeout=1)
    Client(stalling([1], release := threading.Event()), server.addresses[0])
    server.reset()
    with pytest.raises(ClientLost, match="step_timeout"):
        server.step(STILL)
    release.set()


def test_a_client_that_was_replaced_cannot_come_back(replaying, link):
    server, local = replaying(1, link), Walk(ends=0)
    make = stalling(stalls := [1], release := threading.Event())
    hung = Client(make, server.addresses[0])
    server.reset(0), local.reset(seed=0)
    server.send(STILL), local.step(STILL[0])
    until(lambda: not stalls)
    time_the_next_hang(server, 0.1)
    until(lambda: each_client(server, "state") == ["lost"])
    Client(make, server.addresses[0])
    server.recv()
    release.set()
    until(lambda: server.status() and not hung.is_alive())
    assert "step_timeout" in str(hung.error)
    assert_same(server.step(STILL).observations[0], local.step(STILL[0])[0])


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_an_env_that_raises_ends_its_own_episode_and_no_other(replaying, mode, tmp_path, caplog):
    options = {"on_env_error": "truncate", "verify": True, "episode_log": tmp_path / "log.csv"}
    server, fuse = replaying(2, on_client_lost="raise", **options), []
    Client([partial(Walk, ends=0, fuse=fuse), partial(Walk, ends=0)], server.addresses[0])
    failing, other = Walk(ends=0), Walk(ends=0)
    server.reset(0), failing.reset(seed=0), other.reset(seed=1)
    step = partial(server.step, np.zeros((2, 2), np.float32), autoreset=mode)
    last = step().observations[0]
    failing.step(STILL[0]), other.step(STILL[0])

    fuse.append(ValueError("the solver failed"))
    batch = step()
    assert_same(batch.observations[1], other.step(STILL[0])[0])
    assert (batch.truncated.tolist(), batch.rewards[0]) == ([True, False], 0)
    ended_on = batch.finals[0] if mode == "same_step" else (batch.observations[0], batch.infos[0])
    assert_same(ended_on[0], last)
    assert ended_on[1] == {"client_lost": True, "env_error": "ValueError: the solver failed"}
    first = batch if mode == "same_step" else step()
    assert_same(first.observations[0], failing.reset()[0])
    assert log_rows(tmp_path / "log.csv") == []
    assert "in slot 0" in caplog.text and "raise self.fuse.pop()" in caplog.text


def test_a_client_that_cannot_contain_errors_is_refused_at_the_start(replaying, closing):
    server = replaying(1, "ws", on_client_lost="raise", on_env_error="truncate")
    closing(RawClient(server.addresses[0]))
    with pytest.raises(Unsupported, match="on_env_error"):
        server.reset()
