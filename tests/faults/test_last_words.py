"""What a client sends just before it hangs up is heard, and only then is its link down."""

import pytest

from stepwire import _links
from stepwire._links.address import Address
from stepwire._links.base import LinkSettings
from stepwire._links.poller import Poller
from tests.helpers.support import until

SETTINGS = LinkSettings("test")
DOWN = "down"


def poll_until(poller, condition):
    def poll_and_look():
        poller.poll(0)
        return condition()

    until(poll_and_look)


class Listening:
    """A tcp:// server that notes what happens on each link. It reads only when it is polled."""

    def __init__(self):
        self.poller, self.heard = Poller(), []
        where = Address.parse("tcp://127.0.0.1:0")
        self.router = _links.listen(where, self.poller, SETTINGS, self.accept)

    def accept(self, link):
        self.heard.append(Heard())
        return self.heard[-1]

    def close(self):
        self.router.close()
        self.poller.close(0)


class Heard(list):
    def on_message(self, parts):
        self.append(bytes(parts[0]))

    def on_closed(self, reason):
        self.append(DOWN)


@pytest.mark.parametrize("noticed_by", ["the timer", "a new client"])
def test_zeromq_may_report_a_peer_gone_while_its_messages_lie_unread(noticed_by, closing):
    server, poller = closing(Listening()), Poller()
    first = _links.dial(server.router.address, poller, SETTINGS, Heard())
    first.send(b"hello")
    poll_until(server.poller, lambda: server.heard)
    poll_until(poller, lambda: first._greeted)
    (identity,) = server.router.peers
    words = [b"result", b"leave"] * 4
    for word in words:
        first.send(word)
    first.close()
    until(lambda: not server.router.send(identity, b""))

    server.router._probed_at = 0
    if noticed_by == "the timer":
        server.poller.check_timers(float("inf"))
    else:
        closing(_links.dial(server.router.address, poller, SETTINGS, Heard())).send(b"hello")
        poll_until(server.poller, lambda: DOWN in server.heard[0])
    assert server.heard[0] == [b"hello", *words, DOWN]
