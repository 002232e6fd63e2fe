"""A client whose link drops carries on, and nothing is lost or run twice."""

import os

import numpy as np
import pytest

from stepwire import BridgeServer, BridgeTimeout, ClientLost
from tests.helpers import ordeals
from tests.helpers.envs import Troubled
from tests.helpers.faults import LARGE, MODES, Client, Mirror, Walk, begin, each_client
from tests.helpers.proxy import Proxy
from tests.helpers.raw import RawClient
from tests.helpers.support import address, until

RESUMING = ["same_step", "seed", "resume"]


def test_ppo_through_cuts_ends_with_the_in_process_weights(link):
    cuts = ordeals.survive_cuts(link, cuts=16, steps=256)
    assert {("up", "within"), ("down", "within")} <= cuts.keys()


@pytest.mark.parametrize("mode", MODES)
def test_masked_steps_resets_and_calls_run_exactly_once(link, mode, closing):
    size = LARGE if mode == "same_step" else 3
    server = closing(BridgeServer(4, listen=address(link), verify=True))
    proxy = closing(Proxy(server.addresses[0], seed=MODES.index(mode)))
    mirror = Mirror(server, proxy.address, mode, size)
    mirror.move_through_cuts(proxy, 12)
    mirror.move()
    assert sum(each_client(server, "reconnects")) > 0


def test_cuts_in_the_first_handshakes_only_delay_the_start(link, closing):
    server = closing(BridgeServer(4, listen=address(link)))
    proxy = closing(Proxy(server.addresses[0], within=60))
    proxy.cuts_left = 8
    Mirror(server, proxy.address).step()
    assert not proxy.cuts_left


def test_a_client_resumes_while_its_env_is_busy(link, closing, tmp_path):
    server = closing(BridgeServer(1, listen=address(link)))
    proxy = closing(Proxy(server.addresses[0]))
    Client(Troubled, proxy.address, keepalive=0.5)
    server.reset()
    server.call("set", "trouble", [str(frozen := tmp_path / "frozen")])
    server.send([[0]])
    until(frozen.exists)
    proxy.hang_up()
    until(lambda: each_client(server, "reconnects")[0])
    frozen.unlink()
    assert server.recv().observations.tolist() == [[1]]
    assert server.call("get", "steps") == [1]


@pytest.fixture
def joined(closing):
    """A run that has started, with a raw client that can resume."""

    def start(**options):
        server, identity = closing(BridgeServer(1, port=0, **options)), os.urandom(16)
        raw = closing(RawClient(server.addresses[0], id=identity, features=RESUMING))
        begin(server, raw)
        return server, raw, {"id": identity, "features": RESUMING, "run": raw.answer["run"]}

    return start


@pytest.mark.parametrize("away", [False, True])
def test_another_process_cannot_take_a_client_s_slots(joined, closing, away):
    server, raw, again = joined()
    if away:
        raw.close()
        until(lambda: each_client(server, "state") == ["away"])
    for claim, code in (({}, "full"), ({"run": again["run"]}, "refused")):
        other = closing(RawClient(server.addresses[0], features=RESUMING, first_slot=0, **claim))
        assert other.answer["code"] == code
    back = closing(RawClient(server.addresses[0], **again))
    server.send([[0]])
    back.reply(back.receive())
    assert server.recv().rewards.tolist() == [1]


def test_a_client_of_an_earlier_run_cannot_resume_into_this_one(link, closing):
    first = closing(BridgeServer(1, listen=address(link)))
    proxy = closing(Proxy(first.addresses[0]))
    client = Client(Walk, proxy.address)
    first.reset()
    second = closing(BridgeServer(1, listen=address(link)))
    proxy.aim(second.addresses[0])
    proxy.hang_up()
    assert "an earlier run" in str(client.outcome())
    assert second.status()["filled"] == 0


def test_a_client_that_stays_away_is_lost_and_cannot_come_back(joined, closing):
    server, raw, again = joined(reconnect_timeout=0.1)
    raw.close()
    until(lambda: each_client(server, "state") == ["lost"])
    assert "reconnect_timeout" in closing(RawClient(server.addresses[0], **again)).answer["reason"]
    with pytest.raises(ClientLost, match=r"slot 0.* at step 1: .*not back within 0.1 s"):
        server.step(np.zeros((1, 1)))


def test_a_timeout_says_whose_link_is_down(joined):
    server, raw, _ = joined(timeout=1)
    raw.close()
    with pytest.raises(BridgeTimeout, match=r"\(slot 0\), whose link is down"):
        server.step(np.zeros((1, 1)))
