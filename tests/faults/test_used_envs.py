"""A run that keeps a record never begins on envs that something else has used."""

from functools import partial

import numpy as np
import pytest

from stepwire import BridgeServer, Diverged
from stepwire._client import session
from stepwire._wire.features import Feature
from tests.helpers import hiding
from tests.helpers.faults import Ageing, Client, Course, Crash, Walk
from tests.helpers.support import LINKS, address, assert_same
from tests.helpers.threads import Threads

ONES = np.ones((2, 2))


@pytest.fixture
def staying(closing):
    """`staying(env)` starts a client that stays, and gives the function that starts a run."""
    first = BridgeServer(2, listen=address(LINKS[0]))
    where = first.addresses[0]
    first.close()

    def start(env):
        Client([env] * 2, where, stay=True, connect_timeout=3)
        return lambda **options: BridgeServer(2, listen=where, timeout=30, **options)

    return start


@pytest.fixture(params=["today's", "released"])
def either_client(request, monkeypatch):
    """The released client has neither feature, and does not say whether its envs are used."""
    introduce = session.introduction

    def as_released(*arguments):
        join = introduce(*arguments)
        join.features = sorted(set(join.features) - {Feature.FINGERPRINT, Feature.REBUILD})
        join.used, join.remade = None, False
        return join

    if request.param == "released":
        monkeypatch.setattr(session, "introduction", as_released)


def go_on(server):
    return [server.step(ONES).observations for _ in range(20)]


def test_a_checkpoint_is_loaded_onto_new_envs_of_a_client_that_stays(staying, either_client):
    run = staying(Course)
    with run(checkpoints=True) as first:
        first.reset(0), first.call("call", "promote"), go_on(first)
        state, expected = first.state_dict(), go_on(first)
        first.call("set", "ends", [0.5, 0.5])
    with run(checkpoints=True) as second:
        second.load_state_dict(state)
        assert_same(go_on(second), expected)


@pytest.mark.parametrize("keeps_a_record", [False, True])
def test_only_a_run_that_keeps_a_record_has_used_envs_made_again(staying, keeps_a_record):
    run = staying(Ageing)
    with run() as first:
        first.reset(0), go_on(first)
    with run(checkpoints=keeps_a_record) as second:
        assert second.call("get", "age") == [0 if keeps_a_record else 20] * 2


def test_what_old_envs_did_to_their_module_stops_the_load_by_name(staying):
    hiding.forget()
    run = staying(partial(hiding.Hider, "a_global", shows_at=1000))
    with run(checkpoints=True) as first:
        first.reset(0), go_on(first)
        state = first.state_dict()
    with run(checkpoints=True) as second, pytest.raises(Diverged, match=r"TOTAL differs.*anew"):
        second.load_state_dict(state)
    hiding.forget()


def test_what_the_new_run_has_set_before_it_loads_is_undone(closing):
    def start():
        return closing(BridgeServer(2, launcher=Threads(Walk), checkpoints=True))

    saved, loaded = start(), start()
    saved.reset(0)
    loaded.call("set", "gain", [5, 5])
    loaded.load_state_dict(saved.state_dict())
    assert_same(go_on(loaded), go_on(saved))


def test_a_replacement_without_fingerprints_repeats_the_whole_history(
    replaying, monkeypatch, caplog
):
    server, fuse, local = replaying(2), [], replaying(2)
    Client([partial(Walk, fuse=fuse)] * 2, server.addresses[0])
    Client([Walk] * 2, local.addresses[0])
    server.reset(0), local.reset(0), go_on(server), go_on(local)
    monkeypatch.setattr(session, "sorted", lambda names: list(names - {"fingerprint"}), False)
    fuse.append(Crash)
    assert_same(go_on(server), go_on(local))
    assert "whole history. It sends no fingerprints" in caplog.text
