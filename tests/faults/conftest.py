import pytest

from stepwire import BridgeServer
from tests.helpers.support import LINKS, address

# On tcp://, a client's `leave` can be lost as its link closes. A client that is a thread has no
# process whose end would tell the server, so it is then lost only after reconnect_timeout.
PATIENCE = {"timeout": 60, "reconnect_timeout": 15}


@pytest.fixture
def replaying(closing):
    def start(num_envs, link=LINKS[0], **options):
        usual = {"listen": address(link), "on_client_lost": "replay", **PATIENCE}
        return closing(BridgeServer(num_envs, **usual | options))

    return start


@pytest.fixture
def truncating(closing, tmp_path):
    def start(num_envs, link=LINKS[0], **options):
        usual = {"on_client_lost": "truncate", "episode_log": tmp_path / "log.csv", **PATIENCE}
        return closing(BridgeServer(num_envs, listen=address(link), **usual | options))

    return start
