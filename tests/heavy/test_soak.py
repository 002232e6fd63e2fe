"""The long forms of the fault tests, for `make soak`. Each prints what it measured."""

import contextlib

import numpy as np
import pytest

from stepwire import BridgeServer
from stepwire._records.log_writer import EpisodeLog
from tests.helpers import ordeals
from tests.helpers.faults import assert_flat, footprint, joins_and_leaves
from tests.helpers.support import LINKS, address, pids

pytestmark = pytest.mark.timeout(3600)


def test_100_cuts(link):
    cuts = ordeals.survive_cuts(link, cuts=100, steps=2048)
    print(f"\n{link}: the same weights after cuts {dict(cuts)}")
    assert len(cuts) == 4


def test_10_kills(link, tmp_path):
    ordeals.survive_kills(link, kills=10, steps=1024, log=tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("steps", "links", "options"),
    [
        pytest.param(20_000, LINKS, {"on_client_lost": "replay", "verify": True}, id="recording"),
        pytest.param(1_000_000, LINKS[:1], {}, id="million"),
    ],
)
def test_flat_over_many_steps(closing, client, tmp_path, steps, links, options):
    listen, log = list(map(address, links)), tmp_path / "log.csv"
    # A long log's spare copy is a file. Starting with one keeps that descriptor out of the growth.
    with contextlib.closing(EpisodeLog(log)) as earlier_run:
        earlier_run.write([(step, 0, 0.0, 1) for step in range(1, 20_000)])
    server = closing(BridgeServer(len(links), listen=listen, episode_log=log, **options))
    for slot, each in enumerate(server.addresses):
        client(
            "tests.helpers.envs:Counter",
            each,
            "--first-slot",
            slot,
            "--env-kwargs",
            '{"length": 99}',
        )
    server.reset()
    actions, marks = np.zeros((len(links), 1), np.float32), []
    for count in (1000, steps):
        for _ in range(count):
            server.step(actions)
        marks.append([footprint(pid) for pid in (None, *pids(server))])
    for who, *pair in zip(["trainer", *links], *marks, strict=True):
        assert_flat(who, *pair)


def test_flat_over_a_thousand_joins(link):
    """The warm-up outlasts the history's first block, for which its one file is opened."""
    joins_and_leaves(link, warm_up=200, count=1000)
