import pytest

from stepwire import BridgeServer
from tests.helpers.support import LINKS, address


@pytest.fixture
def replaying(closing):
    def start(num_envs, link=LINKS[0], **options):
        options = {"listen": address(link), "on_client_lost": "replay", "timeout": 60, **options}
        return closing(BridgeServer(num_envs, **options))

    return start
