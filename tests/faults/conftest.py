import pytest

from stepwire import BridgeServer
from tests.helpers.support import LINKS, address


@pytest.fixture
def replaying(closing):
    def start(num_envs, link=LINKS[0], **options):
        usual = {"listen": address(link), "on_client_lost": "replay", "timeout": 60}
        return closing(BridgeServer(num_envs, **usual | options))

    return start


@pytest.fixture
def truncating(closing, tmp_path):
    def start(num_envs, link=LINKS[0], **options):
        usual = {"on_client_lost": "truncate", "episode_log": tmp_path / "log.csv", "timeout": 60}
        return closing(BridgeServer(num_envs, listen=address(link), **usual | options))

    return start
